"""What every datamodule does: options in, loaders out."""

import copy
import inspect
import os
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, fields, replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar

lazy import pytorch_lightning as pl

from ocldata.cache.fingerprints import compute_state_digest
from ocldata.collate import resolve_collate
from ocldata.core.batch import Sample
from ocldata.core.dtypes import Dtypes
from ocldata.core.resources import choose_worker_count
from ocldata.datasets.lightning import adapter
from ocldata.datasets.lightning.evaluation import ExactLogging
from ocldata.datasets.lightning.loader import TrainerLoader
from ocldata.datasets.lightning.namespaces import LightningDataModule
from ocldata.datasets.lightning.trainer import (
    get_active_trainer,
    get_delivery_device,
    get_distributed_context,
    is_overfitting,
)
from ocldata.datasets.lookup import SampleLookup
from ocldata.errors import ConfigError, DataError, MissingDataError, format_suggestion
from ocldata.execution.transfer import Device
from ocldata.io.redaction import redact_location, redact_urls
from ocldata.loading import DatasetSpec, Loader, LoaderState, Mixture
from ocldata.loading.build import create_loader, get_default_seed, get_sampler_type
from ocldata.loading.field_checks import check_field_names, iterate_known_fields
from ocldata.operators.chain import sort_transforms
from ocldata.options import REQUIRED, SPLITS, BatchingConfig, DatasetConfig, check_count
from ocldata.planning import compile_plan
from ocldata.sampling.distributed import DistributedContext
from ocldata.sources.base import Source
from ocldata.sources.joins import apply_joins
from ocldata.terminal import escape_control_characters

SHARED_POSITIONAL = (
    *("batch_size", "eval_batch_size", "train_transforms", "eval_transforms", "num_workers"),
    *("train_size", "val_size", "test_size", "shuffle_train", "shuffle_buffer_size", "use_autopadding"),
)
_REMOTE_LOCATION = re.compile(r"(?<!file)://|pipe:")
_DATA_OPTION = re.compile(r"(_dataset|^datasets)$")


class DataModule(LightningDataModule):
    """The base of all datamodules. Its arguments are the fields of a config class, and become its attributes.

    A subclass is declared with `config=CLASS` and `positional=NAMES`, and implements `splits` and `open_source`.
    """

    config_type: ClassVar[type[BatchingConfig]] = DatasetConfig
    drops_last = True

    def __init_subclass__(cls, config: type[BatchingConfig] | None = None, positional: tuple[str, ...] = ()) -> None:
        super().__init_subclass__()
        if config is None:
            return

        def __init__(self: DataModule, *arguments: Any, **options: Any) -> None:
            for name in sorted(options.keys() - signature.parameters.keys()):
                suggestion = format_suggestion(name, list(signature.parameters)[1:])
                raise TypeError(f"{cls.__name__}() got an unexpected keyword argument '{name}'. {suggestion}")
            bound = signature.bind(self, *arguments, **options).arguments
            DataModule.__init__(self, config(**{name: value for name, value in bound.items() if name != "self"}))

        __init__.__signature__ = signature = _create_signature(config, positional)  # type: ignore[attr-defined]
        __init__.__qualname__, __init__.__module__ = f"{cls.__qualname__}.__init__", cls.__module__
        cls.config_type, cls.__init__ = config, __init__  # type: ignore[method-assign,assignment]

    def __init__(self, options: BatchingConfig) -> None:
        super().__init__()
        vars(self).update(vars(options.validate()))
        self.loaders: dict[str, TrainerLoader] = {}
        self._created_loaders: weakref.WeakSet[TrainerLoader] = weakref.WeakSet()
        self._default_seed = get_default_seed() if "PL_GLOBAL_SEED" in os.environ else None
        self._states = {split: LoaderState() for split in SPLITS}
        self._fetched_sources: dict[str, tuple[str, Source]] = {}
        self._lookups: dict[str, tuple[str, SampleLookup]] = {}
        self._restored: Mapping[str, Any] | None = None
        self.check_options()

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...  # The options.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"loaders": {}, "_created_loaders": None, "_fetched_sources": {}, "_lookups": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _created_loaders=weakref.WeakSet())

    def __repr__(self) -> str:
        arguments = [f"{split}={_format_location(location)}" for split, location in self._find_splits().items()]
        return f"<{type(self).__name__}: {', '.join(arguments)}>"

    def __str__(self) -> str:
        options = vars(self)
        size_name = "global_batch_size" if options["global_batch_size"] else "batch_size"
        lines = [f"{type(self).__name__}, {size_name}={options[size_name]}"]
        for split, location in self._find_splits().items():
            lines += [f"{split}: {_format_location(location)}", f"  {self._describe_samples(split)}"]
            transforms = options.get("train_transforms" if split == "train" else "eval_transforms") or {}
            lines += [f"  {key}: {transforms[key]!r}" for key in sorted(transforms, key=str) if transforms[key]]
        lines += [f"datasets.{name}: {member}".replace("\n", "\n  ") for name, member in self._members.items()]
        return escape_control_characters("\n".join(map(redact_urls, lines)))

    @property
    def class_names(self) -> list[str] | None:
        """The name of each label, or None if the data does not give them. Remote data is not fetched for this."""
        if self._members:
            first, *others = (member.class_names for member in self._members.values())
            return first if all(names == first for names in others) else None
        for split in self.splits:
            with suppress(MissingDataError):
                if not self._is_remote(split) and (names := self.read_class_names(split)):
                    return list(names)
        return None

    def read_class_names(self, split: str) -> Sequence[str] | None:
        return getattr(self.create_spec(split).source, "class_names", None)

    def get_sample(self, split: str, index_or_key: int | str, *, epoch: int = 0) -> Sample:
        """Return one sample after the sample transforms. No loader moves.

        Args:
            split: `train`, `val` or `test`.
            index_or_key: The sample's index in stored order, after filters, subsets and expansions, or its key.
            epoch: The training epoch whose random draws it gets.
        """
        lookup, epoch = self._get_lookup(split), check_count("epoch", epoch, minimum=0) if split == "train" else 0
        if isinstance(index_or_key, str):
            return lookup.load_by_key(index_or_key, epoch)
        return lookup.load_by_index(index_or_key, epoch)

    @property
    def splits(self) -> dict[str, Any]:
        """Where each split is that the dataset has."""
        raise NotImplementedError

    def open_source(self, split: str) -> Source | Mixture:
        raise NotImplementedError

    def check_options(self) -> None:
        """Raise now for what would fail in any loader."""
        if not self.splits:
            raise ConfigError(f"{type(self).__name__} needs at least one of the splits {', '.join(SPLITS)}.")
        options = self.get_options()
        resolve_collate(options.collate), Dtypes(options.dtypes), get_sampler_type(options.sampling)
        for name in ("train_transforms", "eval_transforms"):
            sort_transforms(getattr(options, name), name)

    def get_options(self) -> Any:
        """Return the current values of the attributes, validated."""
        return self.config_type(**{one.name: getattr(self, one.name) for one in fields(self.config_type)}).validate()

    def get_seed(self) -> int:
        seeds = (self.get_options().seed, self._default_seed, get_default_seed())
        return next(seed for seed in seeds if seed is not None)

    def create_spec(self, split: str) -> DatasetSpec:
        """Open a split. Local data is examined again each time; fetched shards are not, as that could fetch them."""
        self.require_split(split)
        options, trainer = self.get_options(), self._get_trainer()
        settings = repr([self.splits[split], *map(vars(options).get, ("decode", "allow_pickle", "download_lanes"))])
        source: Source | Mixture
        previous_settings, source = self._fetched_sources.get(split, ("", None))  # type: ignore[assignment]
        if settings != previous_settings:
            source = self.open_source(split)
        if isinstance(source, Source) and source.shard_sizes is not None and not source.gpu_fields:
            self._fetched_sources[split] = settings, source
        options = replace(options, shuffle_train=False) if is_overfitting(trainer) else options
        return DatasetSpec(apply_joins(source, options), options, split, self.get_seed())

    def require_split(self, split: str) -> None:
        if split not in self.splits:
            is_fitting = split == "val" and (trainer := adapter.find_calling_trainer()) and trainer.state.fn == "fit"
            advice = " To train without validating, give the Trainer limit_val_batches=0." if is_fitting else ""
            raise ConfigError(f"This dataset has no {split} split, only {' and '.join(self.splits)}.{advice}")

    def train_dataloader(self, device: Device = None) -> Loader:
        loader = self._get_loader("train", device)
        if self._restored is not None:
            loader.load_state_dict(self._restored)
            if loader.sampler is self._states["train"]:
                self._restored = None
        return loader

    def val_dataloader(self, device: Device = None) -> Loader:
        return self._get_loader("val", device)

    def test_dataloader(self, device: Device = None) -> Loader:
        return self._get_loader("test", device)

    def predict_dataloader(self, device: Device = None) -> Loader:
        """Return a loader over the test split."""
        if trainer := self._get_trainer():
            adapter.add_callback(trainer, ExactLogging())
        return self._get_loader("test", device)

    def train_data_iterator(self) -> Iterator[Sample]:
        return self._iterate_samples("train")

    def val_data_iterator(self) -> Iterator[Sample]:
        return self._iterate_samples("val")

    def test_data_iterator(self) -> Iterator[Sample]:
        return self._iterate_samples("test")

    def state_dict(self) -> dict[str, Any]:
        if self._restored is not None or "train" not in self.loaders:
            return dict(self._restored or {})
        return self.loaders["train"].get_shared_state(self._created_loaders)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        trainer = get_active_trainer(self.trainer)
        if state_dict and trainer is None and "train" in self.loaders:
            self.loaders["train"].load_state_dict(state_dict)
        elif state_dict and (trainer is None or trainer.state.fn == "fit"):
            self._restored = state_dict
            adapter.reset_train_dataloader(trainer)

    def teardown(self, stage: str) -> None:
        self.close()

    def on_exception(self, exception: BaseException) -> None:
        self.close()

    def close(self) -> None:
        """Stop all workers. Loaders start them again when they are next used."""
        for loader in list(self._created_loaders):
            loader.close()
        self._lookups.clear()

    @property
    def _members(self) -> dict[str, DataModule]:
        return vars(self).get("datasets", {})

    def _find_splits(self) -> dict[str, Any]:
        try:
            return self.splits
        except DataError:  # A directory that does not exist. Describing the split reports it.
            return {"train": vars(self).get("root", "?")}

    def _is_remote(self, split: str) -> bool:
        is_remote = _REMOTE_LOCATION.search(repr([self.splits.get(split), vars(self).get("joins")]))
        return bool(is_remote) or any(member._is_remote(split) for member in self._members.values())

    def _compute_settings_digest(self, split: str) -> str:
        """Hash what a split's samples depend on. `splits` stands for a dataset object, which is slow to hash."""
        options = [getattr(self, one.name) for one in fields(self.config_type) if not _DATA_OPTION.search(one.name)]
        members = [(name, member._compute_settings_digest(split)) for name, member in self._members.items()]
        return compute_state_digest([self.splits.get(split), self.get_seed(), options, members])

    def _get_lookup(self, split: str) -> SampleLookup:
        digest, lookup = self._lookups.get(split, ("", None))
        if lookup is not None and digest == self._compute_settings_digest(split) and not lookup.is_outdated():
            return lookup
        spec = self.create_spec(split)
        lookup = SampleLookup(compile_plan(spec, choose_worker_count(spec.options.num_workers)))
        self._lookups[split] = self._compute_settings_digest(split), lookup
        return lookup

    def _describe_samples(self, split: str) -> str:
        try:
            if not self._is_remote(split):
                plan = self._get_lookup(split).plan
            elif split in self.loaders:
                plan = self.loaders[split].plan
            else:
                return "remote, and not opened yet"
        except Exception as error:  # The other splits are still shown.
            return f"unavailable: {error}"
        names = dict.fromkeys(field for _, one in plan.iterate_source_plans() for field in one.fields)
        suffix = f" before the streaming transform '{plan.streaming_node.name}'" if plan.streaming_node else ""
        return f"{plan.order.size:,} samples{suffix}; fields: {', '.join(names)}"

    def _iterate_samples(self, split: str) -> Iterator[Sample]:
        """With a state of its own, so that looking at samples does not advance the training."""
        state = self._states.setdefault(f"{split} samples", LoaderState())
        return self._create_loader(split, "cpu", state, drop_last=False).iterate_samples()

    def _get_loader(self, split: str, device: Device) -> Loader:
        # A callback that looks at the data must not advance the Trainer's loader.
        is_for_callback = get_active_trainer(self.trainer) and not adapter.find_calling_trainer()
        state = copy.copy(self._states[split]) if is_for_callback else self._states[split]
        loader = self._create_loader(split, device, state, split == "train" and self.drops_last)
        check_field_names(loader, chain(iterate_known_fields(loader), self._iterate_other_fields(split)))
        self._created_loaders.add(loader)
        if not is_for_callback or split not in self.loaders:
            self.loaders[split] = loader
        return loader

    def _iterate_other_fields(self, split: str) -> Iterator[set[str]]:
        """An option may name a field that only another split has, even a split that is absent."""
        yield set(self._iterate_output_fields())
        for other in self.splits.keys() - {split}:
            with suppress(MissingDataError):
                yield from iterate_known_fields(self._create_loader(other, "cpu", LoaderState(), drop_last=False))

    def _iterate_output_fields(self) -> Iterator[str]:
        for name in ("train_transforms", "eval_transforms"):
            for node in sort_transforms(getattr(self.get_options(), name), name):
                yield from getattr(node.transform, "outputs", ())
        for member in self._members.values():
            yield from member._iterate_output_fields()

    def _get_trainer(self) -> pl.Trainer | None:
        return adapter.find_calling_trainer() or get_active_trainer(self.trainer)

    def _create_loader(self, split: str, device: Device, state: LoaderState, drop_last: bool) -> TrainerLoader:
        trainer = self._get_trainer()
        context = get_distributed_context(trainer) if trainer else DistributedContext.detect()
        device = get_delivery_device(trainer) if device is None else device
        fills_ranks = trainer is not None and split != "train"
        create_spec = partial(self.create_spec, split)
        return create_loader(create_spec, state, device, context, drop_last, fills_ranks, TrainerLoader)


def select_splits(datamodule: DataModule, suffix: str) -> dict[str, Any]:
    """Return the attributes `train_SUFFIX`, `val_SUFFIX` and `test_SUFFIX` that are set, by split."""
    return {split: value for split in SPLITS if (value := getattr(datamodule, f"{split}_{suffix}")) is not None}


def _format_location(location: Any) -> str:
    if isinstance(location, list | tuple):
        return ", ".join(map(_format_location, location[:3])) + f" and {len(location) - 3} more" * (len(location) > 3)
    return escape_control_characters(redact_location(str(location)))


def _create_signature(config: type[BatchingConfig], positional: tuple[str, ...]) -> inspect.Signature:
    options = {option.name: option for option in fields(config) if option.name != "_target_"}
    parameters = [inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)]
    for name in dict.fromkeys([*positional, *options]):
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD if name in positional else inspect.Parameter.KEYWORD_ONLY
        default = {MISSING: None, REQUIRED: inspect.Parameter.empty}.get(options[name].default, options[name].default)
        parameters.append(inspect.Parameter(name, kind, default=default, annotation=options[name].type))
    return inspect.Signature(parameters)
