"""Configs that read from `$DATASET_PREFIX`: when their data is missing, say which command makes it."""

import copy
import logging
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, read_write

from ocldata.config.hydra_adapter import resolve_string
from ocldata.errors import MissingDataError
from ocldata.io.redaction import redact_location
from ocldata.options import SPLITS
lazy from ocldata.prepare.catalog import RECIPES
lazy from ocldata.prepare.manifest import Manifest
lazy from ocldata.sources.shards.locate import locate_shards

log = logging.getLogger(__name__)

_UNDER_PREFIX = re.compile(r"\$\{oc\.env:DATASET_PREFIX\}/([^/]*)(.*)")


def get_dataset_prefix() -> str | None:
    return os.environ.get("DATASET_PREFIX") or None


def select_available_splits(dataset: DictConfig, required_splits: Collection[str] = ()) -> DictConfig:
    """Return a copy without the splits under the prefix that may be absent. Raise if a directory has no split at all.

    A split may be absent if `ocldata prepare` had no samples for it. If another split has the user's own shards, any
    split but the `required_splits` may. Any other missing split is an error when it is used.
    """
    dataset = copy.deepcopy(dataset)
    shard_options = list(_iterate_shard_options(dataset, OmegaConf.to_container(dataset)))
    for node, shards in shard_options:
        if not all(map(_find_prefixed_paths, shards.values())):
            optional_splits = shards.keys() - set(required_splits)
            missing_splits = [split for split in optional_splits if _describe_missing_data(shards[split], dataset)]
            _remove_splits(node, missing_splits)
    if message := _describe_missing_data(OmegaConf.to_container(dataset), dataset):
        raise MissingDataError(message)
    for node, shards in shard_options:
        if node is not dataset:  # A mixture must not train without one of its datasets.
            shards.pop("train", None)
        _remove_splits(node, [split for split in shards if _is_unprepared_split(shards[split])])
    return dataset


def warn_if_dataset_is_partial(dataset: DictConfig) -> None:
    for name in _find_prefixed_paths(OmegaConf.to_container(dataset)):
        directory = f"{get_dataset_prefix()}/{name}"
        if (manifest := Manifest.read(Path(directory).expanduser())) and not manifest.complete:
            log.warning(f"{directory} holds {manifest.format_summary()}.")


@contextmanager
def add_prepare_hint(dataset: DictConfig) -> Iterator[None]:
    """Add the command to the error about a missing split."""
    try:
        yield
    except MissingDataError as error:
        prefix_name = Path(redact_location(get_dataset_prefix() or "")).expanduser().name
        directories = _find_prefixed_paths(OmegaConf.to_container(dataset))
        missing = [name for name in directories if f"{prefix_name}/{name}/" in str(error).replace("//", "/")]
        raise MissingDataError(str(error) + "".join(_format_prepare_hint(name, dataset) for name in missing)) from None


def _find_prefixed_paths(unresolved: Any) -> dict[str, list[str]]:
    """For each directory under the prefix that an unresolved config value names, the rest of each path in it."""
    directories: dict[str, list[str]] = {}
    for match in filter(None, map(_UNDER_PREFIX.fullmatch, _iterate_strings(unresolved))):
        directories.setdefault(match[1], []).append(match[2])
    return directories


def _iterate_shard_options(node: DictConfig, unresolved: Any) -> Iterator[tuple[DictConfig, dict[str, Any]]]:
    """Yield `node` and each mapping in it, such as a mixture's datasets, with its unresolved shards by split."""
    yield node, {split: shards for split in SPLITS if (shards := unresolved.get(f"{split}_shards"))}
    for key, value in unresolved.items():
        if isinstance(value, dict):
            yield from _iterate_shard_options(node[key], value)


def _remove_splits(node: DictConfig, splits: list[str]) -> None:
    with read_write(node):
        node.update({f"{split}_shards": None for split in splits})


def _describe_missing_data(unresolved: Any, dataset: DictConfig) -> str | None:
    for directory, paths in _find_prefixed_paths(unresolved).items():
        if (prefix := get_dataset_prefix()) is None:
            hint = _format_prepare_hint(directory, dataset)
            return f"DATASET_PREFIX is not set. Set it to the directory of your datasets.{hint}"
        has_shards = any(_has_shards(f"{prefix}/{directory}{path}") for path in paths)
        if not has_shards and (hint := _format_prepare_hint(directory, dataset)):
            return f"There are no shards at {redact_location(prefix)}/{directory}{paths[0]}.{hint}"
    return None


def _format_prepare_hint(directory: str, dataset: DictConfig) -> str:
    """If several recipes write `directory`, prefer the root key `prepare_name`, then the one that wrote it before."""
    recipes = {recipe.name: recipe for recipe in RECIPES if recipe.directory == directory}
    manifest = Manifest.read(Path(f"{get_dataset_prefix()}/{directory}").expanduser())
    names = (resolve_string("${oc.select:prepare_name,null}", dataset), manifest and manifest.dataset, *recipes)
    if (name := next((name for name in map(str, names) if name in recipes), None)) is None:
        return ""
    options = " --source PATH" if recipes[name].required_source else ""
    if name == "scenes":  # They need a prefix of their own.
        options = " --output data/scenes && export DATASET_PREFIX=data/scenes"
    return f"\nTo get the data, run: ocldata prepare {name}{options}"


def _is_unprepared_split(unresolved: Any) -> bool:
    """Whether a location is in a split that `ocldata prepare` had no samples for. A lost split stays an error."""
    if not (isinstance(unresolved, str) and (match := _UNDER_PREFIX.fullmatch(unresolved))):
        return False
    directory = Path(f"{get_dataset_prefix()}/{match[1]}").expanduser()
    manifest, split = Manifest.read(directory), match[2].lstrip("/").partition("/")[0]
    is_empty = manifest is not None and not manifest.counts.get(split)
    return is_empty and split in ("train", "trainaug", "val", "validation", "test") and not (directory / split).exists()


def _has_shards(pattern: str) -> bool:
    try:
        return bool(locate_shards(pattern))
    except MissingDataError:
        return False


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)
