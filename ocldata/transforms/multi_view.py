"""Several independently augmented views of one field."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any, Self

import numpy as np
import torch

from ocldata.core.batch import ColumnBatch, Sample, copy_sample
from ocldata.core.columns import Column, DeferredColumn, DenseColumn, ObjectColumn, concatenate_columns
from ocldata.core.schema import FieldSpec, Schema
from ocldata.core.seeding import compute_sample_seeds, derive_stream_keys
from ocldata.errors import ConfigError, SampleError
from ocldata.operators.base import Operator, parse_field_names
from ocldata.operators.chain import Node, fuse_nodes, sort_transforms
from ocldata.operators.torchvision_adapter import apply_torchvision_to_arrays
from ocldata.options import check_count
from ocldata.transforms.builtin import BuiltinOperator
from ocldata.transforms.model_features import ModelFeatures


@dataclass
class View:
    """`count` results of one chain of `transforms`, which run in the order of their keys."""

    count: int
    transforms: dict[str, Any]

    def list_nodes(self, name: str) -> list[Node]:
        return sort_transforms(self.transforms, f"views.{name}.transforms")


class MultiView(Operator):
    """Replace a field by one entry per view, `[count, ...]` in a sample. Its traits follow from the views' chains.

    Args:
        views: For each name, `{count, transforms}`. `count` defaults to 1. None is skipped.
        field: The field to transform. A chain that does not name it gets it as `image`.
    """

    mutates_input = False
    adapts_torchvision = True
    # Properties, so that they follow edits of the chains.
    is_deterministic = property(lambda self: all(t.is_deterministic for t in self._list_transforms()))  # type: ignore[assignment]
    is_worth_caching = property(lambda self: all(t.is_worth_caching for t in self._list_transforms()))  # type: ignore[assignment]
    releases_gil = property(lambda self: all(t.releases_gil for t in self._list_transforms()))  # type: ignore[assignment]
    random = property(lambda self: any(t.random for t in self._list_transforms()))  # type: ignore[assignment]
    uses_global_rng = property(  # type: ignore[assignment]
        lambda self: any(t.uses_global_rng and not t.is_deterministic for t in self._list_transforms())
    )

    def __init__(self, views: Mapping[str, Mapping[str, Any] | View | None], field: str = "image") -> None:
        (self.field,) = parse_field_names([field])
        if not isinstance(views, Mapping) or all(view is None for view in views.values()):
            raise ConfigError(f"MultiView needs 'views' that map names to {{count, transforms}}, not {views!r}.")
        self.views = {
            name: _parse_view(name, views[name]) for name in parse_field_names(views) if views[name] is not None
        }
        self.refresh_traits()

    def refresh_traits(self) -> None:
        fields, chains = [self.field], {}
        for name, view in self.views.items():
            alias = self._get_alias(nodes := view.list_nodes(name))
            for node in nodes:
                _check_node(node, f"views.{name}.transforms.{node.name}", alias)
                fields += [one for one in node.transform.fields if one != alias]
            # `is_batched` is read here, because its first use changes the node's fingerprint.
            chains[name] = alias, [(node, node.is_batched) for node in fuse_nodes(nodes)]
        self.fields, self._chains = tuple(dict.fromkeys(fields)), chains
        self._reads_any_field = self.accessed_fields is None

    @property
    def required_fields(self) -> tuple[str, ...]:
        return (self.field,)

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([self.field, *self.views]))

    @property
    def accessed_fields(self) -> tuple[str, ...] | None:
        return None if any(one.accessed_fields is None for one in self._list_transforms()) else self.fields

    def infer_schema(self, schema: Schema) -> Schema:
        result = {field: spec for field, spec in schema.items() if field != self.field}
        for name, view in self.views.items():
            alias = self._get_alias(nodes := view.list_nodes(name))
            inner = schema | {alias: schema.get(self.field, FieldSpec())}
            for node in nodes:
                inner = node.transform.infer_schema(inner)
            spec = inner.get(alias, FieldSpec())
            result[name] = FieldSpec(spec.dtype, None if spec.shape is None else (view.count, *spec.shape), "image")
        return result

    def apply(self, sample: Sample, seed: int) -> Sample:
        self.refresh_traits()  # Outside a loader, nothing else notices an edit.
        return super().apply(sample, seed)

    def apply_batch(self, batch: ColumnBatch, seeds: np.ndarray) -> ColumnBatch:
        columns = {field: column for field, column in batch.columns.items() if field != self.field}
        for name, view in self.views.items():
            if name in columns:
                raise ConfigError(f"views.{name} would overwrite the field '{name}'. Rename the view.")
            columns[name] = _stack_rows(name, self._apply_view(name, view, batch, seeds), view.count)
        return ColumnBatch(columns, batch.sample_ids)

    def _apply_view(self, name: str, view: View, batch: ColumnBatch, seeds: np.ndarray) -> Column:
        """Return `view.count` consecutive rows for each row of `batch`."""
        alias, chain = self._chains[name]
        inputs = {f: column for f, column in batch.columns.items() if self._reads_any_field or f in self.fields}
        inputs[alias] = inputs.pop(self.field)
        rows = ColumnBatch(inputs, batch.sample_ids).take(np.arange(len(batch)).repeat(view.count))
        counters = (seeds[:, None] + np.arange(view.count, dtype=np.uint64)).ravel()
        for node, is_batched in chain:
            streams = compute_sample_seeds(derive_stream_keys(0, 0, f"view {name} transform ", node.keys), counters)
            try:
                rows = _apply_node(node, is_batched, rows, streams[0] if len(streams) == 1 else streams)
            except Exception as error:
                error.add_note(f"in views.{name}.transforms.{node.name}")
                raise
        if alias not in rows:
            raise SampleError(f"the transforms of view '{name}' removed the field '{alias}'")
        return rows[alias]

    def _list_transforms(self) -> list[Any]:
        return [one for view in self.views.values() for one in view.transforms.values() if one is not None]

    def _get_alias(self, nodes: Sequence[Node]) -> str:
        named = {field for node in nodes for field in node.transform.fields}
        return "image" if "image" in named and self.field not in named else self.field


def _parse_view(name: str, view: Any) -> View:
    view = vars(view) if isinstance(view, View) else view
    if not isinstance(view, Mapping) or not view.keys() <= {"count", "transforms"}:
        raise ConfigError(f"views.{name} must be a mapping with the keys 'count' and 'transforms', not {view!r}.")
    nodes = sort_transforms(view.get("transforms"), f"views.{name}.transforms")
    return View(check_count(f"views.{name}.count", view.get("count", 1)), {node.name: node.transform for node in nodes})


def _check_node(node: Node, path: str, field: str) -> None:
    if not node.is_one_to_one or node.transform.is_batch_transform:
        raise ConfigError(f"{path} must map one sample to one sample. Put it before or after the MultiView.")
    if isinstance(node.transform, ModelFeatures):
        raise ConfigError(f"{path}: put ModelFeatures after the MultiView, with per_frame: true.")
    if isinstance(node.transform, BuiltinOperator) and (others := set(node.transform.outputs) - {field}):
        raise ConfigError(f"{path} transforms the field '{min(others)}', but a view delivers only '{field}'.")


def _apply_node(node: Node, is_batched: bool, batch: ColumnBatch, seeds: np.ndarray) -> ColumnBatch:
    """The loader has seeded the global generators for the sample if any node uses them, and the views draw in turn."""
    operator = node.transform
    operator.check_fields(batch.columns)
    samples = map(copy_sample, batch) if operator.mutates_input else iter(batch)
    is_adapted = operator.adapts_torchvision or (node.runs_in_threads and not operator.mutates_input)
    with nullcontext() if is_adapted else apply_torchvision_to_arrays():
        if not is_batched:
            results = list(map(operator.apply, samples, seeds.tolist(), strict=True))
            return ColumnBatch.from_samples(results, batch.sample_ids)
        if operator.mutates_input:
            batch = ColumnBatch.from_samples(list(samples), batch.sample_ids)
        return operator.apply_batch(batch, seeds)


def _stack_rows(name: str, column: Column, count: int) -> Column:
    """Return one row `[count, ...]` for every `count` rows."""
    if isinstance(column, DeferredColumn) and column.is_uniform:
        return StackedColumn(column, count)
    if isinstance(column, DenseColumn):
        return replace(column, array=column.array.reshape(len(column) // count, count, *column.array.shape[1:]))
    stacks: list[Any] = []
    for values in batched(column, count, strict=True):
        is_tensor = isinstance(values[0], torch.Tensor)
        if len(shapes := {np.shape(value) for value in values}) > 1:
            raise SampleError(
                f"view '{name}' has the shapes {sorted(map(list, shapes))} in one sample: crop or resize it"
            )
        stacks.append(torch.stack(values) if is_tensor else np.stack(values))
    return ObjectColumn(stacks)


@dataclass(slots=True)
class StackedColumn(DeferredColumn):
    """Each row is a stack of `count` consecutive rows of `items`, which have one shape."""

    items: DeferredColumn
    count: int

    def __len__(self) -> int:
        return len(self.items) // self.count

    def __iter__(self) -> Iterator[Any]:
        return map(torch.stack, batched(self.items, self.count, strict=True))

    @property
    def nbytes(self) -> int:
        return self.items.nbytes

    @property
    def is_uniform(self) -> bool:
        return self.items.is_uniform

    @property
    def torch_dtype(self) -> torch.dtype:
        return self.items.torch_dtype

    def take(self, indices: np.ndarray) -> StackedColumn:
        items: Any = self.items.take((indices[:, None] * self.count + np.arange(self.count)).ravel())
        return StackedColumn(items, self.count)

    @classmethod
    def concatenate(cls, columns: Sequence[Self]) -> Column:
        items = concatenate_columns([column.items for column in columns])
        if isinstance(items, DeferredColumn) and len({column.count for column in columns}) == 1:
            return cls(items, columns[0].count)
        return Column.concatenate(columns)

    def materialize(self, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self.items.materialize(device, dtype).unflatten(0, (len(self), self.count))
