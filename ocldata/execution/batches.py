"""Collated batches, which are any nesting of mappings, sequences and tensors."""

import copy
from collections import UserDict
from collections.abc import Callable, Container, Mapping
from typing import Any

import numpy as np
import torch

from ocldata.core.columns import DeferredColumn
from ocldata.sparse import SparseTensor

_LEAF_TYPES = (torch.Tensor, DeferredColumn, SparseTensor, np.ndarray)
_MAPPING_TYPES, _PLAIN_TYPES = (dict, frozendict, UserDict), {str, int, float}
CPU = torch.device("cpu")


def map_leaves(batch: Any, function: Callable[[str, Any], Any], field: str = "") -> Any:
    """Return a batch with `function(field, value)` for each array, tensor, sparse tensor and deferred column."""
    if type(batch) is int or (type(batch) is list and set(map(type, batch)) == {str}):  # The commonest.
        return batch
    if type(batch) is not dict and isinstance(batch, _LEAF_TYPES):
        return function(field, batch)
    if isinstance(batch, _MAPPING_TYPES):
        prefix = f"{field}." if field else ""
        mapped = {name: map_leaves(value, function, f"{prefix}{name}") for name, value in batch.items()}
        return mapped if type(batch) is dict else _rebuild_mapping(batch, mapped)
    if isinstance(batch, tuple) or (isinstance(batch, list) and not set(map(type, batch)) <= _PLAIN_TYPES):
        return _rebuild_sequence(batch, [map_leaves(value, function, field) for value in batch])
    return batch


def list_tensors(batch: Any) -> list[torch.Tensor]:
    leaves: list[Any] = []
    map_leaves(
        batch, lambda _, leaf: leaves.extend([leaf.feats, leaf.coords] if isinstance(leaf, SparseTensor) else [leaf])
    )
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def materialize_columns(batch: Any, fields: Container[str] | None = None) -> Any:
    """Return a batch in which the deferred columns of `fields`, by default of all, are tensors on the CPU."""

    def materialize(field: str, value: Any) -> Any:
        is_selected = isinstance(value, DeferredColumn) and (fields is None or field in fields)
        return value.materialize(CPU) if is_selected else value

    return map_leaves(batch, materialize)


def create_empty_batch(template: Any, size: int) -> Any:
    """Return a batch without samples that has the fields, dtypes and trailing shapes of one with `size` samples."""
    if isinstance(template, Mapping):
        return {
            name: 0 if name == "batch_size" else create_empty_batch(value, size) for name, value in template.items()
        }
    if isinstance(template, SparseTensor):
        return template.map_tensors(lambda part: part[:0].clone())
    if getattr(template, "ndim", 0):
        return template[:0].clone() if isinstance(template, torch.Tensor) else template[:0].copy()
    if isinstance(template, list | tuple):
        # A list holds either one value per sample, or the columns of a transposed sequence.
        are_columns = all(isinstance(value, torch.Tensor) and value.shape[:1] == (size,) for value in template)
        if isinstance(template, list) and len(template) == size and not are_columns:
            return []
        return _rebuild_sequence(template, [create_empty_batch(value, size) for value in template])
    return template


def is_empty_batch(batch: Any) -> bool:
    if isinstance(batch, Mapping) and "batch_size" in batch:
        return bool(batch["batch_size"] == 0)
    lengths = [len(tensor) for tensor in list_tensors(batch) if tensor.ndim]
    return bool(lengths) and not any(lengths)


def _rebuild_sequence(sequence: Any, values: list[Any]) -> Any:
    return type(sequence)(*values) if hasattr(sequence, "_fields") else type(sequence)(values)


def _rebuild_mapping(mapping: Any, values: dict[Any, Any]) -> Any:
    if isinstance(mapping, frozendict):
        return type(mapping)(values)
    copied = copy.copy(mapping)
    copied.update(values)
    return copied
