"""Transforms that copy, rename and drop fields."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ocldata.core.batch import ColumnBatch, Sample, copy_value
from ocldata.core.columns import MISSING, Column, ObjectColumn
from ocldata.core.schema import FieldSpec, Schema
from ocldata.errors import ConfigError, SampleError
from ocldata.operators.base import Step, parse_field_names
from ocldata.transforms.builtin import BuiltinOperator


def _parse_field_mapping(owner: str, mapping: Any) -> dict[str, str]:
    if not isinstance(mapping, Mapping):
        raise ConfigError(f"{owner} needs a mapping from source fields to target fields, not {mapping!r}.")
    for source, target in mapping.items():
        if not isinstance(target, str):
            raise ConfigError(f"{owner}: the target of '{source}' must be one field name, not {target!r}.")
    return dict(mapping)


class DuplicateFields(BuiltinOperator, Step):
    """Copy fields.

    Args:
        mapping: The target field for each source field.
        batch_transform: Run on collated batches instead of samples.
    """

    def __init__(self, mapping: Mapping[str, str], batch_transform: bool = False) -> None:
        self.mapping = _parse_field_mapping("DuplicateFields", mapping)
        self.fields = parse_field_names(self.mapping)
        self.is_batch_transform = batch_transform
        if len(set(self.outputs)) < len(self.outputs):
            raise ConfigError(f"DuplicateFields copies several sources to one target: {self.mapping}.")

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(self.mapping.values())

    def infer_schema(self, schema: Schema) -> Schema:
        return schema | {target: schema.get(source, FieldSpec()) for source, target in self.mapping.items()}

    def apply(self, sample: Sample, seed: int) -> Sample:
        return sample | {target: copy_value(sample[source]) for source, target in self.mapping.items()}


class Rename(BuiltinOperator):
    """Rename fields, all at once.

    Args:
        mapping: The new name for each field. Of several fields with one new name, each sample must have exactly one.
    """

    def __init__(self, mapping: Mapping[str, str]) -> None:
        self.mapping = _parse_field_mapping("Rename", mapping)
        self.fields = parse_field_names(self.mapping)
        counts = Counter(self.mapping.values())
        self.alternatives = tuple(source for source, target in self.mapping.items() if counts[target] > 1)

    @property
    def required_fields(self) -> tuple[str, ...]:
        return tuple(field for field in self.fields if field not in self.alternatives)

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.mapping, *self.mapping.values()]))

    @property
    def accessed_fields(self) -> tuple[str, ...]:
        return self.alternatives

    def infer_schema(self, schema: Schema) -> Schema:
        groups = self._group_by_target(schema)
        return {target: specs[0] if len(set(specs)) == 1 else FieldSpec() for target, specs in groups.items()}

    def apply_batch(self, batch: ColumnBatch, seeds: np.ndarray) -> ColumnBatch:
        groups = self._group_by_target(batch.columns)
        merged = {self.mapping[source]: None for source in self.alternatives}
        columns = {
            target: self._merge_columns(batch, target, groups[target])
            if target in merged or len(groups[target]) > 1
            else groups[target][0]
            for target in groups | merged
        }
        return ColumnBatch(columns, batch.sample_ids, batch.errors)

    def _group_by_target[Value](self, values: Mapping[str, Value]) -> dict[Any, list[Value]]:
        groups = defaultdict(list)
        for field, value in values.items():
            groups[self.mapping.get(field, field)].append(value)
        return groups

    def _merge_columns(self, batch: ColumnBatch, target: str, columns: list[Column]) -> Column:
        rows = [[value for value in row if value is not MISSING] for row in zip(*columns, strict=True)]
        if not rows or not all(rows):
            sources = ", ".join(f"'{source}'" for source in self.mapping if self.mapping[source] == target)
            raise SampleError(f"none of the fields {sources} is present; the sample has: {', '.join(batch.columns)}")
        if any(len(row) > 1 for row in rows):
            raise SampleError(f"renaming {self.mapping} would overwrite one of: {', '.join(batch.columns)}")
        return ObjectColumn([row[0] for row in rows])


class Select(BuiltinOperator):
    """Drop fields.

    Args:
        fields: The fields to keep, besides `__key__`.
    """

    def __init__(self, fields: str | Iterable[str]) -> None:
        self.fields = parse_field_names(fields)

    @property
    def outputs(self) -> tuple[str, ...]:
        return ()

    @property
    def accessed_fields(self) -> tuple[str, ...]:
        return ()

    def infer_schema(self, schema: Schema) -> Schema:
        return self._select_fields(schema)

    def apply_batch(self, batch: ColumnBatch, seeds: np.ndarray) -> ColumnBatch:
        return ColumnBatch(self._select_fields(batch.columns), batch.sample_ids, batch.errors)

    def _select_fields[Value](self, values: Mapping[str, Value]) -> dict[str, Value]:
        return {field: value for field, value in values.items() if field == "__key__" or field in self.fields}
