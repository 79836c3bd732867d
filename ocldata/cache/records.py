"""Serialization of a `ColumnBatch`, one column at a time.

Each row gets a record of int64 words. An integer or a NumPy scalar is one word. Any other value is an array,
given by its offset from the record, its mask value and its shape. An array with a mask value is stored as bits.
"""

import pickle
import pkgutil
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ocldata.cache.masks import PackedMaskColumn, pack_mask
from ocldata.core.batch import ColumnBatch
from ocldata.core.columns import Column, DenseColumn, ObjectColumn, RaggedColumn, view_tensor_as_array

ALIGNMENT = 64
_MIN_SEPARATE_BYTES = 2048  # Smaller arrays are joined, which costs less than handling each.
_TENSOR_MODULES = ("torch", "torchvision")


class FieldLayout(NamedTuple):
    name: str
    kind: str  # int, text, scalar, array, pickle, or the import path of a tensor class
    dtype: str = ""
    rank: int = 0

    @property
    def word_count(self) -> int:
        return 1 if self.kind in ("int", "scalar") else 2 + self.rank


Layout = tuple[FieldLayout, ...]


def pack_batch(batch: ColumnBatch, reserved_words: int) -> tuple[Layout, np.ndarray, list[Any]]:
    """Return the layout, the records, and the payloads to store directly after them."""
    columns = [_convert_to_arrays(name, column) for name, column in batch.columns.items()]
    layout = tuple(field for field, _ in columns)
    records = np.zeros((len(batch), reserved_words + sum(field.word_count for field in layout)), np.int64)
    record_offsets = np.arange(len(batch)) * records.strides[0]
    payloads: list[Any] = []
    word, end = reserved_words, records.nbytes
    for field, values in columns:
        words = records[:, word : word + field.word_count]
        if field.kind == "int":
            words[:, 0] = values
        elif field.kind == "scalar":
            words.view(field.dtype)[:, 0] = values
        else:
            payloads.append(bytes(-end % ALIGNMENT))
            end += len(payloads[-1])
            sizes = _pack_arrays(values, words[:, 1], words[:, 2:], payloads)
            words[:, 0] = end + np.cumsum(sizes) - sizes - record_offsets
            end += int(sizes.sum())
        word += field.word_count
    return layout, records, payloads


def unpack_columns(layout: Layout, records: np.ndarray, addresses: np.ndarray, owner: object) -> dict[str, Column]:
    """Return the columns whose `records`, without their reserved words, were read at `addresses`."""
    columns: dict[str, Column] = {}
    word = 0
    for field in layout:
        if field.kind == "int":
            columns[field.name] = ObjectColumn(records[:, word].tolist())
        elif field.kind == "scalar":
            columns[field.name] = DenseColumn(records[:, word, None].view(field.dtype)[:, 0].copy(), is_exclusive=True)
        else:
            shapes = records[:, word + 2 : word + field.word_count]
            arrays = RaggedColumn(addresses + records[:, word], shapes, np.dtype(field.dtype), owner)
            columns[field.name] = _convert_from_arrays(field.kind, arrays, records[:, word + 1])
        word += field.word_count
    return columns


def _convert_to_arrays(name: str, column: Column) -> tuple[FieldLayout, Any]:
    values: list[Any]
    if isinstance(column, DenseColumn | RaggedColumn) and column.tensor_type:
        values, value_types = list(replace(column, tensor_type=None)), {column.tensor_type}
    else:
        values = list(column)
        value_types = set(map(type, values))
    if value_types == {int} and min(values) >= -(2**63) and max(values) < 2**63:
        return FieldLayout(name, "int"), values
    # numpy's strings are as wide as the longest, and lose trailing zeros.
    if value_types == {str} and max(map(len, values)) <= 256 and "\0" not in "".join(values):
        return FieldLayout(name, "text", "<u4", 1), np.array(values)[:, None].view(np.uint32)
    value_type, *other_types = value_types
    arrays: list[Any] = values
    is_scalar = type(values[0]) is value_type and isinstance(values[0], np.generic) and values[0].itemsize <= 8
    kind = "array" if value_type is np.ndarray else "scalar" if is_scalar else ""
    if not kind and value_type.__module__.partition(".")[0] in _TENSOR_MODULES:
        arrays = [
            value if isinstance(value, np.ndarray | np.generic) else view_tensor_as_array(value) for value in values
        ]
        kind = f"{value_type.__module__}:{value_type.__name__}" if all(a is not None for a in arrays) else ""
    if kind and not other_types:
        (dtype, rank), *other_layouts = {(array.dtype, array.ndim) for array in arrays}
        if not other_layouts and dtype.kind in "biufc" and dtype.isnative:
            return FieldLayout(name, kind, dtype.str, rank), arrays
    return FieldLayout(name, "pickle", "|u1", 1), [np.frombuffer(pickle.dumps(value), np.uint8) for value in column]


def _pack_arrays(arrays: Any, mask_values: np.ndarray, shapes: np.ndarray, payloads: list[Any]) -> np.ndarray:
    shapes[:] = arrays.shape[1:] if isinstance(arrays, np.ndarray) else [array.shape for array in arrays]
    sizes = shapes.prod(axis=1) * arrays[0].itemsize
    if isinstance(arrays, np.ndarray) or sizes.max() < _MIN_SEPARATE_BYTES:
        payloads.append(arrays.tobytes() if isinstance(arrays, np.ndarray) else b"".join([a.tobytes() for a in arrays]))
        return sizes
    for row, array in enumerate(arrays):
        payload, mask_values[row] = pack_mask(array)
        payloads.append(payload)
        sizes[row] = len(payload)
    return sizes


def _convert_from_arrays(kind: str, arrays: RaggedColumn, mask_values: np.ndarray) -> Column:
    if kind == "text":
        (width,), _ = arrays.get_max_shape()
        characters = np.zeros((len(arrays), width), np.uint32)
        arrays.copy_to(characters)
        return ObjectColumn(characters.view(f"<U{width}").ravel().tolist())
    if ":" in kind:
        arrays.tensor_type = pkgutil.resolve_name(kind)
    column = PackedMaskColumn(arrays, mask_values) if np.count_nonzero(mask_values) else arrays
    return ObjectColumn([pickle.loads(array.tobytes()) for array in column]) if kind == "pickle" else column
