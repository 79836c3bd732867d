"""Every dataset option, declared once: its type, default and check. docs/reference/datamodules.md gives the meanings.

These dataclasses are Hydra's schemas, the datamodules' signatures and the argument of `build_loader`.
"""

import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, Self

from ocldata.errors import ConfigError, format_suggestion
from ocldata.io.redaction import redact_urls

SPLITS = ("train", "val", "test")
FIELD_SAMPLINGS = ("weighted", "balanced", "bucketed")
REQUIRED: Any = "???"  # OmegaConf's mark of a mandatory value.


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ConfigError(f"{name} must be a whole number, not {value!r}.")
    if int(value) < minimum:
        raise ConfigError(f"{name} must be at least {minimum}, not {value}.")
    return int(value)


def _check_worker_count(name: str, value: Any) -> int | str:
    is_digits = isinstance(value, str) and value.isdecimal()  # As `${oc.env:SLURM_CPUS_PER_TASK}` gives it.
    return value if value == "auto" else check_count(name, int(value) if is_digits else value, minimum=0)


def _check_choice(choices: tuple[str, ...], name: str, value: Any) -> str:
    value = "off" if value is False else value  # YAML reads `off` as false.
    if value not in choices:
        raise ConfigError(f"{name} cannot be {value!r}. {format_suggestion(value, choices)}")
    return value


def _check_mapping(example: str, name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"{name} must be a mapping, such as {example}, not {value!r}.")
    return dict(value)


def _check_joins(name: str, value: Any) -> list[dict[str, Any]]:
    example = "{path: labels.csv, key: file_name}"
    if isinstance(value, str) or not isinstance(value, Sequence):
        raise ConfigError(f"{name} must be a list, such as [{example}], not {value!r}.")
    defaults = {"path": None, "key": "__key__", "required": True}
    joins = [defaults | _check_mapping(example, f"{name}.{index}", join) for index, join in enumerate(value)]
    for index, join in enumerate(joins):
        for key in join.keys() - defaults.keys():
            raise ConfigError(f"{name}.{index} has no option '{key}'. {format_suggestion(key, defaults)}")
        if not join["path"] or not isinstance(join["key"], str) or not isinstance(join["required"], bool):
            raise ConfigError(f"{name}.{index} needs a path; key must be a column name, and required true or false.")
    return joins


def _check_local_path(name: str, value: Any) -> str:
    is_path = isinstance(value, str | os.PathLike) or type(value) is int  # YAML reads a name such as 2017 as a number.
    if not is_path or not (path := str(value) if type(value) is int else os.fsdecode(value)) or "\0" in path:
        raise ConfigError(f"{name} must be the path of a directory, not {value!r}.")
    if "://" in path:
        raise ConfigError(f"{name} must be local, not a URL. Convert remote files with `ocldata prepare folder`.")
    return path


def _check_patterns(name: str, value: Any) -> tuple[str, ...]:
    patterns = [value] if isinstance(value, str) else value
    if not isinstance(patterns, Sequence) or not all(isinstance(pattern, str) for pattern in patterns):
        raise ConfigError(f"{name} must be a pattern in quotes, such as '{{class}}/*.jpg', or a list, not {value!r}.")
    return tuple(patterns)


def _option(default: Any, check: Callable[[str, Any], Any]) -> Any:
    return field(default=default, metadata={"check": check})


def _choice(*choices: str) -> Any:
    return _option(choices[0], partial(_check_choice, choices))


def _mapping(example: str) -> Any:
    """Typed `Any`, because OmegaConf cannot merge into a typed mapping that is null."""
    return _option(None, partial(_check_mapping, example))


@dataclass
class BatchingConfig:
    """The options of all datamodules."""

    batch_size: int = _option(32, check_count)
    eval_batch_size: int | None = _option(None, check_count)
    global_batch_size: int | None = _option(None, check_count)
    num_workers: int | str = _option(2, _check_worker_count)
    executor: str = _choice("auto", "inline", "threads", "processes")
    seed: int | None = _option(None, partial(check_count, minimum=-(2**63)))
    shuffle_train: bool = True
    sampling: str = "shuffle"
    sampling_field: str | None = None
    use_autopadding: bool = False
    collate: Any = None
    dtypes: Any = None

    def validate(self) -> Self:
        """Return a copy with normalized values. Raises `ConfigError` for an invalid one."""
        try:
            return replace(self, **self._check_values())
        except ConfigError as error:  # It quotes the value, which may be a URL.
            raise ConfigError(redact_urls(str(error))) from None

    def _check_values(self) -> dict[str, Any]:
        if self.sampling in FIELD_SAMPLINGS and not isinstance(self.sampling_field, str):
            raise ConfigError(
                f"sampling: {self.sampling} needs one name in sampling_field, not {self.sampling_field!r}."
            )
        return {
            option.name: option.metadata["check"](option.name, value)
            for option in fields(self)
            if "check" in option.metadata
            if (value := getattr(self, option.name)) is not None or option.default is not None
        }


@dataclass
class DatasetConfig(BatchingConfig):
    """The options of the datamodules that read one source."""

    # Keys of any type are accepted here, so that one that YAML read as a number gets a specific error.
    train_transforms: dict[Any, Any] | None = field(default_factory=dict)
    eval_transforms: dict[Any, Any] | None = field(default_factory=dict)
    fields: Any = None
    joins: Any = _option(None, _check_joins)
    shuffle_buffer_size: int | None = _option(None, partial(check_count, minimum=0))
    cache: str | bool = _choice("auto", "off")
    on_error: str = _choice("raise", "skip")
    train_size: int | None = None
    val_size: int | None = None
    test_size: int | None = None
    train_subset: Any = _mapping("{first: 100}")
    val_subset: Any = _mapping("{first: 100}")
    test_subset: Any = _mapping("{first: 100}")


@dataclass
class EncodedDatasetConfig(DatasetConfig):
    """The options of the datamodules that decode files."""

    decode: Any = _mapping("{mask: labels}")
    allow_pickle: bool = False


@dataclass
class WebdatasetConfig(EncodedDatasetConfig):
    _target_: str = "ocldata.datasets.WebdatasetDataModule"
    train_shards: Any = None
    val_shards: Any = None
    test_shards: Any = None
    unique_keys: bool = False
    download_lanes: int | None = _option(None, check_count)


@dataclass
class ArrowConfig(EncodedDatasetConfig):
    _target_: str = "ocldata.datasets.ArrowDataModule"
    train_files: Any = None
    val_files: Any = None
    test_files: Any = None


@dataclass
class DirectoryConfig(EncodedDatasetConfig):
    _target_: str = "ocldata.datasets.DirectoryDataModule"
    root: Any = _option(None, _check_local_path)
    train_directory: Any = _option(None, _check_local_path)
    val_directory: Any = _option(None, _check_local_path)
    test_directory: Any = _option(None, _check_local_path)
    mask_directory: Any = _option(None, _check_local_path)
    layout: Any = _option(None, _check_patterns)
    mask_layout: Any = _option(None, _check_patterns)
    metadata: str | bool = _choice("auto", "optional", "off")


@dataclass
class TorchConfig(EncodedDatasetConfig):
    _target_: str = "ocldata.datasets.TorchDataModule"
    train_dataset: Any = None
    val_dataset: Any = None
    test_dataset: Any = None
    field_names: Any = None


@dataclass
class DummyConfig(WebdatasetConfig):
    """It has the options of shards and ignores them, so that it can replace a dataset of shards."""

    _target_: str = "ocldata.datasets.DummyDataModule"
    data_shapes: dict[str, Any] = REQUIRED
    data_types: dict[str, Any] = REQUIRED
    batch_size: int = _option(4, check_count)
    num_workers: int | str = _option(0, lambda name, value: _check_worker_count(name, value or 0))
    use_autopadding: bool = True


@dataclass
class MixedConfig(BatchingConfig):
    _target_: str = "ocldata.datasets.MixedDataModule"
    datasets: dict[str, Any] = field(default_factory=dict)
    train_transforms: dict[Any, Any] | None = field(default_factory=dict)
    eval_transforms: dict[Any, Any] | None = field(default_factory=dict)
    weights: dict[str, float] | None = field(default_factory=dict)
    epoch_size: int | None = _option(None, check_count)
