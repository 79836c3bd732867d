"""The values of one field over the rows of a batch. All kinds of column share the interface of `Column`."""

import math
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, Self, TypeIs

import numpy as np
lazy import torch

from ocldata.core import buffers
from ocldata.core.copying import compute_addresses, copy_padded, copy_rows, count_elements, find_max_shape
from ocldata.errors import SampleError

type TensorType = type[torch.Tensor] | None  # Evaluated lazily: commands that only read data do not import torch.

MISSING = sentinel("MISSING")
"""In a column, the value of a row whose sample lacks the field."""


class Column:  # Not an ABC, whose `isinstance` is several times slower.
    """One field of a `ColumnBatch`. Iterating gives each row's value, as a per-sample transform sees it."""

    __slots__ = ()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __iter__(self) -> Iterator[Any]: ...

    @property
    def nbytes(self) -> int:
        """An estimate of the size of the arrays and encoded files in the column. Other values count as 0."""
        return 0

    def take(self, indices: np.ndarray) -> Column:
        """Return the rows at `indices`."""
        return ObjectColumn(list(self)).take(indices)

    @classmethod
    def concatenate(cls, columns: Sequence[Self]) -> Column:
        """Return the rows of all `columns`. Call `concatenate_columns` if their classes may differ."""
        return ObjectColumn([value for column in columns for value in column])

    def decode(self) -> Column:
        """Return the column with its encoded values decoded."""
        return self

    def to_ragged(self) -> RaggedColumn:
        """Return the rows as arrays of one dtype and rank, without a copy where they are C-contiguous."""
        return RaggedColumn.from_arrays(list(self))

    def to_numpy(self) -> np.ndarray:
        """Return the rows stacked in a new array. They must have one shape."""
        return self.to_ragged().to_numpy()


@dataclass(slots=True)
class ObjectColumn(Column):
    """Arbitrary Python values."""

    values: list[Any]

    def __len__(self) -> int:
        return len(self.values)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values)

    @property
    def nbytes(self) -> int:
        return len(self.values) and len(self.values) * get_value_size(self.values[-1])

    def take(self, indices: np.ndarray) -> ObjectColumn:
        return ObjectColumn(list(map(self.values.__getitem__, indices.tolist())))


@dataclass(slots=True)
class EncodedColumn(Column):
    """Stored values that are not decoded yet.

    Args:
        payloads: Each row's stored value, usually bytes.
        decoders: For each row, the function from its payload to its value.
        batch_decoder: A second pass over all values at once, such as decoding on a GPU.
    """

    payloads: list[Any]
    decoders: list[Callable[[Any], Any]]
    batch_decoder: Callable[[list[Any]], list[Any]] | None = None

    def __len__(self) -> int:
        return len(self.payloads)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.decode())

    def take(self, indices: np.ndarray) -> EncodedColumn:
        rows = indices.tolist()
        return replace(self, payloads=[self.payloads[i] for i in rows], decoders=[self.decoders[i] for i in rows])

    def decode(self) -> ObjectColumn:
        values = [decode(payload) for decode, payload in zip(self.decoders, self.payloads, strict=True)]
        return ObjectColumn(self.batch_decoder(values) if self.batch_decoder else values)


@dataclass(slots=True)
class DenseColumn(Column):
    """One array whose first axis is the row.

    Args:
        array: The values.
        tensor_type: If given, rows are tensors of this class instead of arrays.
        is_exclusive: Nothing else refers to `array`, so it can be delivered without a copy.
    """

    array: np.ndarray
    tensor_type: TensorType = None
    is_exclusive: bool = False

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[Any]:
        view = self.array.view()
        view.flags.writeable = False
        return _convert_rows(iter(view), self.tensor_type)

    @property
    def nbytes(self) -> int:
        return self.array.nbytes

    def take(self, indices: np.ndarray) -> Column:
        if self.array.ndim > 1:
            return self.to_ragged().take(indices)
        return DenseColumn(self.array[indices], self.tensor_type, is_exclusive=True)

    @classmethod
    def concatenate(cls, columns: Sequence[Self]) -> Column:
        if {(c.array.ndim, c.array.dtype, c.tensor_type) for c in columns} == {(1, columns[0].array.dtype, None)}:
            return DenseColumn(np.concatenate([column.array for column in columns]), is_exclusive=True)
        return _concatenate_arrays(columns)

    def to_ragged(self) -> RaggedColumn:
        shapes = np.empty((len(self.array), self.array.ndim - 1), np.int64)
        shapes[:] = self.array.shape[1:]
        return RaggedColumn.from_buffer(np.ascontiguousarray(self.array), shapes, self.tensor_type)


@dataclass(slots=True)
class RaggedColumn(Column):
    """C-contiguous arrays of one dtype and rank, each at its own address. Kernels read them without Python.

    Args:
        addresses: int64 `[rows]`.
        shapes: int64 `[rows, rank]`.
        dtype: The dtype of all arrays.
        owner: Keeps the memory at `addresses` alive.
        tensor_type: If given, rows are tensors of this class instead of arrays.
    """

    addresses: np.ndarray
    shapes: np.ndarray
    dtype: np.dtype
    owner: Any
    tensor_type: TensorType = None

    @classmethod
    def from_arrays(cls, values: Sequence[Any]) -> RaggedColumn:
        """Refer to arrays, tensors or lists of numbers. Raises `SampleError` unless they share a dtype and a rank."""
        arrays = [np.asarray(value, order="C") for value in values]
        layouts = {(array.dtype, array.ndim) for array in arrays}
        if len(layouts) != 1 or arrays[0].dtype.kind not in "biufc":
            raise SampleError(f"expected numeric arrays of one dtype and rank, got {type(values[0]).__name__} values")
        addresses = np.array([array.ctypes.data for array in arrays], np.int64)
        return cls(addresses, np.array([array.shape for array in arrays], np.int64), arrays[0].dtype, arrays)

    @classmethod
    def from_buffer(cls, buffer: np.ndarray, shapes: np.ndarray, tensor_type: TensorType = None) -> RaggedColumn:
        """Refer to arrays that are stored back to back in a C-contiguous `buffer`."""
        addresses = compute_addresses(buffer.ravel().view(np.int8), shapes, buffer.itemsize)
        return cls(addresses, shapes, buffer.dtype, buffer, tensor_type)

    @classmethod
    def allocate(cls, shapes: np.ndarray, dtype: np.dtype) -> RaggedColumn:
        """Return uninitialized rows. `owner` is the flat array that holds them back to back."""
        return cls.from_buffer(buffers.allocate_array([count_elements(shapes)], dtype), shapes)

    def __len__(self) -> int:
        return len(self.addresses)

    def __iter__(self) -> Iterator[Any]:
        return _convert_rows(
            map(self._view_row, self.addresses.tolist(), self.shapes.tolist(), strict=True), self.tensor_type
        )

    def __reduce__(self) -> tuple[Any, ...]:
        sizes = self.shapes.prod(axis=1) * self.dtype.itemsize
        buffer = buffers.allocate_array([int(sizes.sum())], np.int8)
        copy_rows(self.addresses, sizes, buffer)
        return RaggedColumn.from_buffer, (buffer.view(self.dtype), self.shapes, self.tensor_type)

    @property
    def nbytes(self) -> int:
        return count_elements(self.shapes) * self.dtype.itemsize

    def take(self, indices: np.ndarray) -> RaggedColumn:
        return RaggedColumn(self.addresses[indices], self.shapes[indices], self.dtype, self.owner, self.tensor_type)

    @classmethod
    def concatenate(cls, columns: Sequence[Self]) -> Column:
        if len({(column.dtype, column.shapes.shape[1], column.tensor_type) for column in columns}) > 1:
            return Column.concatenate(columns)
        addresses = np.concatenate([column.addresses for column in columns])
        shapes = np.concatenate([column.shapes for column in columns])
        return cls(addresses, shapes, columns[0].dtype, [column.owner for column in columns], columns[0].tensor_type)

    def to_ragged(self) -> RaggedColumn:
        return self

    def to_numpy(self) -> np.ndarray:
        stacked = buffers.allocate_array((len(self), *self.get_uniform_shape()), self.dtype)
        self.copy_to(stacked)
        return stacked

    def get_uniform_shape(self) -> list[int]:
        """Return the shape of every row. Raises `SampleError` if they differ."""
        shape, is_uniform = self.get_max_shape()
        if not is_uniform:
            raise SampleError(f"expected arrays of one shape, got {np.unique(self.shapes, axis=0)[:2].tolist()}")
        return shape

    def get_max_shape(self) -> tuple[list[int], bool]:
        """Return the maximum size along each axis, and whether every row has that shape."""
        max_shape = np.empty(self.shapes.shape[1], np.int64)
        is_uniform = find_max_shape(self.shapes, max_shape)
        return max_shape.tolist(), is_uniform

    def copy_to(self, out: np.ndarray) -> None:
        """Copy row i into the leading corner of `out[i]`. `out` is C-contiguous and large enough."""
        padded_shape = np.array(out.shape[1:], np.int64)
        copy_padded(self.addresses, self.shapes, padded_shape, out.itemsize, out.ravel().view(np.int8))

    def _view_row(self, address: int, shape: list[int]) -> np.ndarray:
        if not math.prod(shape):
            return np.empty(shape, self.dtype)
        interface = {"data": (address, True), "shape": tuple(shape), "typestr": self.dtype.str, "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner))


class DeferredColumn(Column):
    """Arrays in a compact form that is expanded on delivery, on the target device and in one pass."""

    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        # One allocation per row, so that holding or saving one does not keep the others.
        return (self.take(row).materialize(torch.device("cpu"))[0] for row in np.arange(len(self))[:, None])

    @property
    @abstractmethod
    def is_uniform(self) -> bool:
        """Whether all rows have one shape, which `materialize` requires."""

    @property
    @abstractmethod
    def torch_dtype(self) -> torch.dtype:
        """The dtype of the rows."""

    @abstractmethod
    def take(self, indices: np.ndarray) -> DeferredColumn:
        """Return the rows at `indices`, still deferred."""

    @abstractmethod
    def materialize(self, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Return the rows as one new tensor on `device`. It has the requested `dtype` if that is free to provide."""


def as_column(values: Column | np.ndarray | torch.Tensor | Sequence[Any]) -> Column:
    """Wrap an array or a tensor whose first axis is the row, or a list with one value per row."""
    if isinstance(values, Column):
        return values
    if is_tensor(values):
        array = view_tensor_as_array(values)
        return ObjectColumn(list(values)) if array is None else DenseColumn(array, type(values))
    if isinstance(values, np.ndarray):
        return DenseColumn(values) if values.dtype.kind in "biufc" else ObjectColumn(values.tolist())
    return ObjectColumn(list(values))


def concatenate_columns(columns: Sequence[Column]) -> Column:
    """Concatenate columns of any classes. Arrays are referenced, not copied."""
    column_types: set[Any] = set(map(type, columns))
    if column_types == {DenseColumn, RaggedColumn}:
        return _concatenate_arrays(columns)
    return (column_types.pop() if len(column_types) == 1 else Column).concatenate(columns)


def is_tensor(value: object) -> TypeIs[torch.Tensor]:
    return "torch" in sys.modules and isinstance(value, torch.Tensor)


def view_tensor_as_array(value: Any) -> np.ndarray | None:
    """Return a view of a tensor that has no state besides its values and class, or None for any other value."""
    if not is_tensor(value) or vars(value):
        return None
    try:
        return (value if type(value) is torch.Tensor else value.as_subclass(torch.Tensor)).numpy()
    except TypeError, RuntimeError:  # bfloat16, sparse, on a GPU, or part of a graph.
        return None


def get_value_size(value: Any) -> int:
    """Return the size in bytes of an array, a dense tensor or an encoded file, and 0 for any other value."""
    if isinstance(value, np.ndarray) or (is_tensor(value) and value.layout == torch.strided):
        return value.nbytes
    return len(value) if isinstance(value, bytes) else 0


def _concatenate_arrays(columns: Sequence[Any]) -> Column:
    if any(type(one) is DenseColumn and one.array.ndim == 1 and not one.tensor_type for one in columns):
        return Column.concatenate(columns)  # Ragged rows would be arrays of rank 0 instead of scalars.
    return RaggedColumn.concatenate([column.to_ragged() for column in columns])


def _convert_rows(rows: Iterator[np.ndarray], tensor_type: TensorType) -> Iterator[Any]:
    if tensor_type is None:
        return rows
    # Copies: a tensor cannot be read-only, and holding one row must not keep the others alive.
    return (torch.from_numpy(np.array(row)).as_subclass(tensor_type) for row in rows)
