"""Any map-style dataset."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from ocldata.cache.fingerprints import compute_fingerprint
from ocldata.core.batch import ColumnBatch
from ocldata.core.resources import choose_worker_count
from ocldata.core.schema import FieldSpec, Schema
from ocldata.core.seeding import seed_global_generators
from ocldata.datasets.base import DataModule, select_splits
from ocldata.errors import ConfigError, DataError, is_fatal
from ocldata.execution.calls import format_exception_summary, isolate_rng_and_threads
from ocldata.execution.lazy_seeding import LazySeeder
from ocldata.execution.processes import ProcessExecutor, can_fork
from ocldata.loading import DatasetSpec
from ocldata.operators.base import Operator, parse_field_names
from ocldata.operators.chain import Node
from ocldata.options import TorchConfig
from ocldata.sources.base import Source, find_column, format_join_key
from ocldata.sources.hugging_face import HuggingFaceSource, is_columnar, is_stored_column
from ocldata.sources.torch_dataset import ItemProperties, PendingColumn, TorchSource, convert_items, get_class_names
from ocldata.sources.wrapper import unwrap_source

_MAX_PROBED_ITEMS = 64
_KEY_CHUNK_ITEMS = 2048


class TorchDataModule(DataModule, config=TorchConfig, positional=("train_dataset", "val_dataset", "test_dataset")):
    """The items of map-style datasets. Keys are the indices. `__getitem__` is seeded per sample, and is not cached.

    Args:
        train_dataset, val_dataset, test_dataset: Objects with `__len__` and `__getitem__`, Hugging Face's too.
        field_names: The names of the values of items that are tuples, such as `["image", "label"]`.
        decode, allow_pickle: As for `ArrowDataModule`, for a Hugging Face `Dataset` that is read by column.

    The other arguments are those of `ocldata.options.DatasetConfig`.
    """

    @property
    def splits(self) -> dict[str, str]:
        datasets = select_splits(self, "dataset")  # Their own reprs may list every item.
        return {split: f"{type(dataset).__name__} at {id(dataset):#x}" for split, dataset in datasets.items()}

    def read_class_names(self, split: str) -> Sequence[str] | None:
        return get_class_names(getattr(self, f"{split}_dataset")) or (self.joins and super().read_class_names(split))

    def check_options(self) -> None:
        super().check_options()
        names = parse_field_names(self.field_names)
        if len({*names, "__key__"}) <= len(names):
            raise ConfigError(f"field_names must be distinct and not include '__key__', but is {list(names)}.")
        for split, dataset in select_splits(self, "dataset").items():
            _check_dataset(dataset, f"{split}_dataset")

    def open_source(self, split: str) -> Source:
        options, name = self.get_options(), f"{split}_dataset"
        dataset, field_names = getattr(self, name), parse_field_names(options.field_names)
        _check_dataset(dataset, name)
        if not len(dataset):
            raise DataError(f"{name} has no items.")
        if is_columnar(dataset):
            return HuggingFaceSource(dataset, name, decode=options.decode, allow_pickle=options.allow_pickle)
        if options.decode:
            raise ConfigError(f"decode has no effect on {name}, whose __getitem__ decodes its items.")
        (properties,) = _map_isolated(partial(_probe_items, dataset, field_names), [name], options)
        source = TorchSource(dataset, name, field_names, properties)
        key_fields = {find_column(join["key"], source.fields) for join in options.joins or ()}
        for field in key_fields.intersection(source.fields):
            rows = range(len(source))
            chunks = [rows[start : start + _KEY_CHUNK_ITEMS] for start in rows[::_KEY_CHUNK_ITEMS]]
            keys = _map_isolated(partial(_read_join_keys, source, field), chunks, options)
            source.join_keys[field] = list(chain.from_iterable(keys))
        return source

    def create_spec(self, split: str) -> DatasetSpec:
        spec = super().create_spec(split)
        source = unwrap_source(spec.source) if isinstance(spec.source, Source) else None
        if not isinstance(source, TorchSource):
            return spec
        names = [*parse_field_names(spec.options.sampling_field)]
        names += [name for node in spec.list_nodes() for name in parse_field_names(node.transform.fields)]
        prefixes = tuple(f"{field}." for field in source.properties.container_fields)
        operator = GetItem(source.computed_fields, any(name.startswith(prefixes) for name in names))
        return replace(spec, read_nodes=(Node(("__getitem__",), operator),))


class GetItem(Operator):
    """Replaces the pending columns of a `TorchSource` by the values of its items.

    Args:
        computed_fields: The fields of those columns.
        has_paths: Whether a transform or the sampler needs a dotted path into one, which `outputs` cannot list.
    """

    completes_read = adapts_torchvision = True
    mutates_input = False

    def __init__(self, computed_fields: tuple[str, ...], has_paths: bool = False) -> None:
        self.computed_fields, self.may_write_any_field = computed_fields, has_paths

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.computed_fields

    def infer_schema(self, schema: Schema) -> Schema:
        return schema

    def apply_batch(self, batch: ColumnBatch, seeds: np.ndarray) -> ColumnBatch:
        pending = {field: column for field, column in batch.columns.items() if isinstance(column, PendingColumn)}
        if not pending:
            return batch
        first = next(iter(pending.values()))
        source = first.source
        source.seeder = seeder = source.seeder or LazySeeder(source.dataset, source.properties.reads_generator_state)
        items = source.convert_items(seeder.map_rows(source.fetch_items, first.rows.tolist(), seeds.tolist()))
        columns = {
            field: pending[field].resolve(items) if field in pending else batch[field] for field in batch.columns
        }
        if all(map(batch.__contains__, source.fields)):  # Also the fields that the first item lacks.
            columns |= {field: column for field, column in items.columns.items() if field not in columns}
        return ColumnBatch({field: column for field, column in columns.items() if column is not None}, batch.sample_ids)


def _check_dataset(dataset: Any, name: str) -> None:
    kind = type(dataset).__name__
    if isinstance(dataset, IterableDataset) or kind == "IterableDataset":
        raise ConfigError(
            f"{name} is an IterableDataset, which has no indices to shuffle, divide among ranks or resume from."
            " Give a map-style dataset, or write its samples to shards with ocldata.ShardWriter."
        )
    is_split_mapping = isinstance(dataset, Mapping) and 0 not in dataset
    if isinstance(dataset, str) or is_split_mapping or not all(hasattr(dataset, m) for m in ("__len__", "__getitem__")):
        advice = " Give one of its splits." if kind == "DatasetDict" else ""
        raise ConfigError(f"{name} must have __len__ and take integers in __getitem__, but is a {kind}.{advice}")


def _map_isolated(function: Callable[[Any], Any], arguments: Sequence[Any], options: TorchConfig) -> list[Any]:
    """Use processes if the loader will: a file that `__getitem__` opens on first use must not be inherited by all."""
    if not (options.num_workers and options.executor in ("auto", "processes") and can_fork()):
        with isolate_rng_and_threads():
            return list(map(function, arguments))
    worker_count = max(min(choose_worker_count(options.num_workers), len(arguments)), 1)
    with closing(ProcessExecutor(function, worker_count)) as executor:
        return list(executor.map_ordered(arguments))


def _read_join_keys(source: TorchSource, field: str, rows: range) -> list[str]:
    if is_stored_column(source.dataset, field):  # The other columns need not be decoded.
        return list(map(format_join_key, source.dataset.with_format(None, [field])[rows.start : rows.stop][field]))
    return [format_join_key(sample.get(field)) for sample in source.read(np.array(rows), (field,))]


def _probe_items(dataset: Any, field_names: tuple[str, ...], name: str) -> ItemProperties:
    """Return the properties of the first item that can be loaded."""
    errors = []
    for index in range(min(len(dataset), _MAX_PROBED_ITEMS)):
        try:
            return _probe_item(dataset, field_names, index)
        except Exception as error:
            errors.append(f"{name} ({type(dataset).__name__}), index {index}: {format_exception_summary(error)}")
            if is_fatal(error):
                raise type(error)(errors[-1]) from error
    raise DataError(f"None of the first {len(errors)} items can be loaded. {errors[0]}")


def _probe_item(dataset: Any, field_names: tuple[str, ...], index: int) -> ItemProperties:
    def load_item(ambient_seed: int, fetch: Any = lambda rows: [dataset[rows[0]]]) -> ColumnBatch:
        seed_global_generators(ambient_seed << 32)
        return convert_items(seeder.map_rows(fetch, [index], [0]), field_names)

    def is_reproduced(*arguments: Any) -> bool:
        return compute_fingerprint(list(load_item(*arguments))) == compute_fingerprint(list(item))

    seeder = LazySeeder(dataset)
    item = load_item(1)
    try:
        has_getitems = hasattr(dataset, "__getitems__") and is_reproduced(1, dataset.__getitems__)
    except Exception:  # It may return a collated batch.
        has_getitems = False
    (sample,) = item
    schema = {field: _infer_field_spec(value) for field, value in sample.items()}
    containers = tuple(field for field, value in sample.items() if isinstance(value, Mapping | list | None))
    return ItemProperties(schema, containers, item.nbytes, has_getitems, not is_reproduced(2))


def _infer_field_spec(value: Any) -> FieldSpec:
    if not isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return FieldSpec()
    return FieldSpec(None if isinstance(value, torch.Tensor) else value.dtype, (None,) * value.ndim)
