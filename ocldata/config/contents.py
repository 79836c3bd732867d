"""Resolvers for the shipped configs that depend on the data.

Missing or invalid data gets a default here, and its message when the dataset is built.
"""

import copy
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import OmegaConfBaseException

from ocldata.config.objects import build_node
from ocldata.config.prepared import get_dataset_prefix
from ocldata.errors import MissingDataError, OcldataError
from ocldata.options import SPLITS, DirectoryConfig
lazy from ocldata.datasets.directory import DirectoryDataModule
lazy from ocldata.prepare.manifest import Manifest
lazy from ocldata.sources.directory.mask_encoding import detect_mask_encoding, detect_shard_mask_encoding
lazy from ocldata.sources.shards import ShardSource

_DIRECTORY_OPTIONS = [name for name in DirectoryConfig.__annotations__ if name != "_target_"]
_PREPROCESSING_OVERRIDE = re.compile(r"[+~]*dataset\.((train|eval)_transforms|dtypes)\b")
_compose_preview: ContextVar[Callable[[], DictConfig] | None] = ContextVar("compose_preview", default=None)


@contextmanager
def provide_config_preview(compose: Callable[[list[str]], DictConfig], overrides: list[str]) -> Iterator[None]:
    """Let a defaults list depend on `dataset.root`, which Hydra sets only later, by composing a second time."""
    independent = [line for line in overrides if not _PREPROCESSING_OVERRIDE.match(line)]
    with _compose_preview.set(lambda: compose(independent)):
        yield


def select_folder_preprocessing() -> str:
    """The preprocessing config that suits what `ocldata prepare folder` wrote."""
    return _select_preprocessing(_get_folder_fields(), _get_mask_encoding)


def list_folder_extra_fields() -> list[str]:
    """The stored fields that no transform declares."""
    return sorted(_get_folder_fields() & {"array", "label"})


def select_directory_preprocessing() -> str:
    """The preprocessing config that suits the files of `+dataset=directory`."""
    if (compose := _compose_preview.get()) is None:
        return "square"
    with _compose_preview.set(None):
        sources = _open_directory(_get_directory_options(compose().get("dataset") or DictConfig({})))
    fields = {field.partition(".")[0] for source in sources[:1] for field in source.fields}
    return _select_preprocessing(fields, lambda: detect_mask_encoding(sources))


def list_directory_extra_fields(*, _parent_: DictConfig) -> list[str]:
    """The fields of `+dataset=directory` that no transform declares. One config lists its directory once."""
    options = _get_directory_options(_parent_)
    root: Any = _parent_._get_root()
    fields_by_options = OmegaConf.get_cache(root)["ocldata.directory_extras"]
    if (key := repr(options)) not in fields_by_options:
        fields_by_options[key] = sorted({field for source in _open_directory(options) for field in source.fields})
    has_transforms = _parent_.get("train_transforms") or _parent_.get("eval_transforms")
    declared = ("image", "video", "mask") if has_transforms else ()
    return [field for field in fields_by_options[key] if field.partition(".")[0] not in declared]


def get_class_count(*, _parent_: DictConfig) -> int | None:
    """In a transform's argument, the number of its dataset's `class_names`, or None if they are unknown."""
    dataset = _parent_._get_parent()
    while dataset is not None and not (isinstance(dataset, DictConfig) and "train_transforms" in dataset):
        dataset = dataset._get_parent()
    if dataset is None:
        return None
    dataset = copy.deepcopy(dataset)
    with read_write(dataset):
        dataset.train_transforms = dataset.eval_transforms = None
    try:
        return len(build_node(dataset, "dataset").class_names or ()) or None
    except OcldataError, OmegaConfBaseException:  # Raised again, with its context, when the dataset is built.
        return None


def compute_cut_position(shards: str | None, position: int, total: int) -> int:
    """Where to cut a split of `total` samples. A part of it that ends earlier is cut in the same proportion."""
    count = _read_length_and_fields(shards)[0] if shards else 0
    return position if count > position else count * position // total


def _select_preprocessing(fields: Collection[str], get_mask_encoding: Callable[[], str]) -> str:
    if "image" in fields and "mask" in fields:
        return f"square_masks_{get_mask_encoding()}"
    return "video_windows" if "video" in fields else "none" if "array" in fields else "square"


def _get_directory_options(dataset: DictConfig) -> dict[str, Any]:
    return {name: value for name in _DIRECTORY_OPTIONS if (value := dataset.get(name)) is not None}


def _open_directory(options: dict[str, Any]) -> list[Any]:
    with suppress(OcldataError):
        return DirectoryDataModule(**options).preview_sources()
    return []


def _get_mask_encoding() -> str:
    directory = f"{get_dataset_prefix()}/folder"
    manifest = Manifest.read(Path(directory).expanduser())
    if manifest and manifest.mask_encoding:
        return manifest.mask_encoding
    return detect_shard_mask_encoding(f"{directory}/{split}/shard-*.tar" for split in SPLITS)


def _get_folder_fields() -> set[str]:
    prefix = get_dataset_prefix()
    shards = [f"{prefix}/folder/{split}/shard-000000.tar" for split in SPLITS if prefix]
    fields = next((fields for _, fields in map(_read_length_and_fields, shards) if fields), [])
    return {field.partition(".")[0] for field in fields}


def _read_length_and_fields(shards: str) -> tuple[int, Sequence[str]]:
    try:
        source = ShardSource(shards)
    except MissingDataError:
        return 0, []
    with closing(source):
        return len(source), source.fields
