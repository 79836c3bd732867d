"""Several datasets, mixed by weight."""

import math
from typing import Any

from ocldata.collate import Collate, Pad, resolve_collate
from ocldata.core.dtypes import Dtypes
from ocldata.datasets.base import DataModule
from ocldata.errors import ConfigError, format_suggestion
from ocldata.loading import Mixture
from ocldata.operators.chain import sort_transforms
from ocldata.options import SPLITS, DatasetConfig, MixedConfig
from ocldata.planning.compiler import check_mixture_transforms


class MixedDataModule(DataModule, config=MixedConfig, positional=("datasets", "weights", "epoch_size")):
    """Interleaves datamodules, each with its own source, transforms and cache. `__dataset__` names each sample's.

    Args:
        datasets: The datamodules by name.
        weights: Their shares of a training epoch. Defaults to their sizes.
        epoch_size: The samples in a training epoch. Defaults to the sum of their sizes.
        train_transforms, eval_transforms: Batch transforms. They join those that all the datasets have, by key.

    The other arguments are those of `ocldata.options.BatchingConfig`.
    """

    datasets: dict[str, DataModule]
    weights: dict[str, float]
    collate: Any
    dtypes: Any

    @property
    def splits(self) -> dict[str, list[str]]:
        names = {split: [name for name, one in self.datasets.items() if split in one.splits] for split in SPLITS}
        return {split: members for split, members in names.items() if members}

    def get_options(self) -> DatasetConfig:
        shared = vars(super().get_options())
        return DatasetConfig(**{name: shared[name] for name in shared.keys() & vars(DatasetConfig()).keys()})

    def open_source(self, split: str) -> Mixture:
        members = {name: self.datasets[name].create_spec(split) for name in self.splits[split]}
        return Mixture(members, self.weights, self.epoch_size)

    def check_options(self) -> None:
        self.datasets = {name: dataset for name, dataset in self.datasets.items() if dataset is not None}
        for name, dataset in self.datasets.items():
            if not isinstance(dataset, DataModule):
                raise ConfigError(f"datasets.{name} is a {type(dataset).__name__}, not an ocldata datamodule.")
            if (sampling := dataset.get_options().sampling) == "bucketed":
                raise ConfigError(f"datasets.{name}: a mixture does not support sampling: bucketed.")
            if sampling not in ("shuffle", "weighted", "balanced", self.sampling):
                raise ConfigError(f"datasets.{name}.sampling has no effect. Set sampling: {sampling} on the mixture.")
            if dataset.get_options().seed is None:
                dataset.seed = self.seed  # type: ignore[attr-defined]
        super().check_options()
        self._check_weights()
        for name in ("train_transforms", "eval_transforms"):
            check_mixture_transforms(sort_transforms(getattr(self, name), name), name)
        self._inherit_dtypes()
        if self.collate is None and not self.get_options().use_autopadding:
            self._inherit_collate()

    def _check_weights(self) -> None:
        self.weights, names = dict(self.weights or {}), self.splits.get("train", [])
        for name, weight in self.weights.items():
            if name not in names:
                raise ConfigError(f"weights.{name} names no dataset that trains. {format_suggestion(name, names)}")
            if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
                raise ConfigError(f"weights.{name} must be a number of zero or more, not {weight!r}.")
        if self.weights and (len(self.weights) < len(names) or not any(self.weights.values())):
            raise ConfigError(f"weights needs an entry for each of {names}, and one above zero.")

    def _inherit_dtypes(self) -> None:
        own, inherited = Dtypes(self.dtypes).targets, {}  # type: ignore[var-annotated]
        for dataset in self.datasets.values():
            for field, dtype in Dtypes(dataset.get_options().dtypes).targets.items():
                if inherited.setdefault(field, dtype) != dtype and field not in own:
                    raise ConfigError(f"The datasets differ in dtypes.{field}. Set it on the mixture.")
        self.dtypes = inherited | own

    def _inherit_collate(self) -> None:
        options = (dataset.get_options() for dataset in self.datasets.values())
        collates = (resolve_collate(one.collate, one.use_autopadding) for one in options)
        chosen = [collate for collate in collates if collate is not resolve_collate("stack")]
        if any(_get_parameters(collate) != _get_parameters(chosen[0]) for collate in chosen):
            raise ConfigError("The datasets differ in their collate. Set collate on the mixture.")
        self.collate = chosen[0] if chosen else None


def _get_parameters(collate: Collate) -> object:
    """Equal for two `Pad`s that were made with the same arguments."""
    return (collate.values, collate.lengths, collate.shapes) if type(collate) is Pad else collate
