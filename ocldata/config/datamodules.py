"""Build a datamodule from a dataset config."""

import os
from collections.abc import Collection, Iterable
from typing import Any

from hydra.core.utils import env_override
from hydra.types import RunMode
from omegaconf import DictConfig

from ocldata.config.composer import Composer
from ocldata.config.objects import call_target, import_target
from ocldata.config.prepared import select_available_splits, warn_if_dataset_is_partial
from ocldata.config.registry import get_target
from ocldata.config.search_path import ROOT_CONFIG
from ocldata.errors import ConfigError
from ocldata.options import SPLITS


def load_datamodule(
    name: str, overrides: Iterable[str] = (), *, config_dir: str | os.PathLike[str] | None = None
) -> Any:
    """The datamodule of `python -m ocldata.train --config-dir CONFIG_DIR +dataset=NAME OVERRIDES...`."""
    overrides = [overrides] if isinstance(overrides, str) else overrides
    return compose_datamodule([f"dataset={name}", *overrides], config_dir)


def compose_datamodule(overrides: list[str], config_dir: str | os.PathLike[str] | None = None) -> Any:
    """The datamodule for overrides that choose a dataset or an experiment."""
    composer = Composer(config_dir)
    config = composer.load_configuration(ROOT_CONFIG, overrides, RunMode.RUN, from_shell=False)
    composer.require_dataset(config)
    # The root seed is passed as `seed_everything` passes it. As `dataset.seed` it would also fix the Poisson draws.
    with env_override({} if (seed := get_root_seed(config)) is None else {"PL_GLOBAL_SEED": str(seed)}):
        return make_checked_datamodule(config.dataset)


def make_datamodule(dataset: DictConfig, *, required_splits: Collection[str] = ()) -> Any:
    """Check and build a composed dataset config. `required_splits` is as in `select_available_splits`."""
    if get_target(dataset) is None:
        raise ConfigError(
            "dataset has no _target_. For tar shards, start it with `defaults: [base_webdataset, _self_]`."
        )
    dataset = select_available_splits(dataset, required_splits)
    warn_if_dataset_is_partial(dataset)
    return call_target(dataset, "dataset")


def make_checked_datamodule(dataset: DictConfig, *, required_splits: Collection[str] = ()) -> Any:
    """`make_datamodule`, which also refuses a `_target_` that is no datamodule: a class before it is called."""
    target = get_target(dataset)
    if target and isinstance(target := import_target(target, "dataset._target_"), type):
        _require_dataloader_methods(target)
    datamodule = make_datamodule(dataset, required_splits=required_splits)
    _require_dataloader_methods(type(datamodule))
    return datamodule


def _require_dataloader_methods(cls: type) -> None:
    if not any(hasattr(cls, f"{split}_dataloader") for split in SPLITS):
        raise ConfigError(
            f"dataset._target_ must build a datamodule, such as a LightningDataModule, not {cls.__name__}, "
            "which has no train_dataloader, val_dataloader or test_dataloader."
        )


def get_root_seed(config: DictConfig) -> int | None:
    seed = config.get("seed")
    if seed is not None and not (type(seed) is int and 0 <= seed < 2**32):
        raise ConfigError(f"seed: expected an integer from 0 to {2**32 - 1}, not {seed!r}.")
    return seed
