"""The demo: without DATASET_PREFIX, the shipped CLEVR configs run briefly on generated scenes."""

import shutil
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from ocldata.config.overrides import quote_override_value
from ocldata.config.prepared import get_dataset_prefix
from ocldata.config.search_path import USER_PROVIDER, find_config_file
from ocldata.errors import DataError
from ocldata.io.storage import create_file_lock, get_cache_directory, get_cache_root
lazy from ocldata.prepare.scenes import write_scenes

REAL_DATA_HINT = "For the real data, set DATASET_PREFIX to a directory and run: ocldata prepare clevr"
NOTICE = f"This is a demo on generated scenes, because DATASET_PREFIX is not set. {REAL_DATA_HINT}"

LIMITS = {"max_steps": 512, "max_time": {"seconds": 170}}
"""The step limit makes results repeatable. The time limit only guards against a slow or busy machine."""

_SAMPLE_COUNTS = {"train": 1024, "val": 128, "test": 128}
_SHIPPED_SHARDS = "${oc.env:DATASET_PREFIX}/clevr_with_masks/SPLIT/shard-*.tar"
_CACHE_KIND, _NAME = "demo", "scenes-v1"


def list_overrides(config: DictConfig) -> list[str]:
    """Return the overrides that select the demo: none if `config` names the user's data or an experiment."""
    runtime = config.hydra.runtime
    name = runtime.choices.get("dataset")
    if get_dataset_prefix() or name not in ("clevr", "clevr6") or runtime.choices.get("experiment"):
        return []
    user_directories = [source.path for source in runtime.config_sources if source.provider == USER_PROVIDER]
    if any(find_config_file(path, f"dataset/{file}") for path in user_directories for file in ("clevr", name)):
        return []
    unresolved = cast(dict[str, Any], OmegaConf.to_container(config.dataset))
    splits = [split for split in _SAMPLE_COUNTS if split == "train" or unresolved.get(f"{split}_shards")]
    if any(unresolved.get(f"{split}_shards") != _SHIPPED_SHARDS.replace("SPLIT", split) for split in splits):
        return []
    locations = [f"dataset.{split}_shards={quote_override_value(_get_scene_directory() / split)}" for split in splits]
    batch_size = [] if unresolved.get("global_batch_size") else ["dataset.batch_size=8"]
    return [*locations, *batch_size, "trainer.log_every_n_steps=1"]


def is_demo(config: DictConfig) -> bool:
    train_shards = OmegaConf.select(config, "dataset.train_shards", throw_on_resolution_failure=False)
    return train_shards == str(_get_scene_directory() / "train")


def ensure_scenes() -> None:
    get_cache_directory(_CACHE_KIND)
    directory = _get_scene_directory()
    with create_file_lock(directory):
        if not directory.is_dir():
            partial = directory.with_name(f".{_NAME}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            try:
                write_scenes(partial, _SAMPLE_COUNTS)
                partial.rename(directory)
            except OSError as error:
                raise DataError(f"Cannot write the demo's scenes to {directory}: {error.strerror}.") from None


def _get_scene_directory() -> Path:
    return get_cache_root() / _CACHE_KIND / _NAME
