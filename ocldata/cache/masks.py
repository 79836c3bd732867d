"""Masks stored as bits. A mask is an array that holds zeros and one other value, its mask value."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import boolean, int8, int16, int32, int64, void
from numba.extending import intrinsic

from ocldata.core import buffers
from ocldata.core.columns import Column, DeferredColumn, RaggedColumn
from ocldata.core.copying import copy_rows
from ocldata.core.dtypes import NUMPY_DTYPES
from ocldata.core.jit import byte_pointer, kernel, readonly

_CACHE_LINE = 64
_MIN_STREAMED_BYTES = 2**23  # A larger output does not stay in the CPU caches.


def pack_mask(array: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the bits and the mask value of a mask. For any other array, return its bytes and 0."""
    flat = np.ravel(array)
    # Compared as integers, so that -0.0 and NaN are preserved.
    if flat.itemsize in (1, 4) and (value := _find_mask_value(words := flat.view(f"i{flat.itemsize}"))):
        return np.packbits(words if flat.itemsize == 1 else words != 0, bitorder="little"), value
    return flat.view(np.uint8), 0


@dataclass(slots=True)
class PackedMaskColumn(DeferredColumn):
    """Arrays as `pack_mask` returns them. `packed` has the addresses of the bits, and the arrays' shapes and dtype."""

    packed: RaggedColumn
    mask_values: np.ndarray

    def __len__(self) -> int:
        return len(self.packed)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.to_ragged())

    def __reduce__(self) -> tuple[Any, ...]:
        counts, dtype = self.packed.shapes.prod(axis=1), self.packed.dtype
        sizes = np.where(self.mask_values, -(-counts // 8), counts * dtype.itemsize)
        copy_rows(self.packed.addresses, sizes, buffer := np.empty(sizes.sum(), np.int8))
        layout = self.packed.shapes, dtype, self.packed.tensor_type
        return self._restore, (buffer, sizes.cumsum() - sizes, *layout, self.mask_values)

    @classmethod
    def _restore(cls, buffer: Any, offsets: Any, shapes: Any, dtype: Any, tensor_type: Any, mask_values: Any) -> Self:
        return cls(RaggedColumn(buffer.ctypes.data + offsets, shapes, dtype, buffer, tensor_type), mask_values)

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes

    @property
    def is_uniform(self) -> bool:
        return self.packed.get_max_shape()[1]

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.packed.dtype.name)

    def take(self, indices: np.ndarray) -> PackedMaskColumn:
        return PackedMaskColumn(self.packed.take(indices), self.mask_values[indices])

    @classmethod
    def concatenate(cls, columns: Sequence[Self]) -> Column:
        if len({(c.packed.dtype, c.packed.shapes.shape[1], c.packed.tensor_type) for c in columns}) > 1:
            return Column.concatenate(columns)
        packed = RaggedColumn.concatenate([column.packed for column in columns]).to_ragged()
        return cls(packed, np.concatenate([column.mask_values for column in columns]))

    def to_ragged(self) -> RaggedColumn:
        values = self._get_values()
        return RaggedColumn.from_buffer(self._unpack(values, False), self.packed.shapes, self.packed.tensor_type)

    def materialize(self, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
        values = self._get_values()
        # Only 0 and 1 are exact in every dtype. A GPU gets the stored dtype, which is less to copy.
        if device.type == "cpu" and dtype in NUMPY_DTYPES and (values == 1).all():
            values = values.astype(NUMPY_DTYPES[dtype])
        unpacked = self._unpack(values, may_stream=device.type == "cpu")
        return torch.from_numpy(unpacked.reshape(len(self), *self.packed.shapes[0].tolist()))

    def _get_values(self) -> np.ndarray:
        return self.mask_values.astype(f"i{self.packed.dtype.itemsize}").view(self.packed.dtype)

    def _unpack(self, values: np.ndarray, may_stream: bool) -> np.ndarray:
        counts, word = self.packed.shapes.prod(axis=1), f"i{values.itemsize}"
        out = buffers.allocate_array([int(counts.sum())], values.dtype)
        streams = may_stream and out.nbytes >= _MIN_STREAMED_BYTES
        _unpack_masks(self.packed.addresses, counts, values.view(word), streams, out.view(word))
        return out


@kernel([int64(readonly(word)) for word in (int8, int32)], holds_gil=True)
def _find_mask_value(words: np.ndarray) -> int:
    """Return the one value besides zero, or 0 if there are several."""
    value = words.dtype.type(0)
    for start in range(0, len(words), 4096):  # In blocks, so that a photograph is rejected at once.
        block, has_others = words[start : start + 4096], False
        if not value:
            for index in range(len(block)):
                value |= block[index]  # Wrong only if there are several.
        for index in range(len(block)):
            has_others |= (block[index] != 0) & (block[index] != value)
        if has_others:
            return 0
    return value if value else 1


def _define_line_expansion(streams: bool) -> Any:
    """An intrinsic that fills one cache line from bits. A streaming store does not read the line that it replaces."""

    def expand_line(_typing: Any, source: Any, value: Any, target: Any) -> Any:
        lanes = _CACHE_LINE * 8 // value.bitwidth

        def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
            source, value, target = arguments
            line, index = ir.VectorType(value.type, lanes), ir.IntType(32)
            bits = builder.load(builder.inttoptr(source, ir.IntType(lanes).as_pointer()), align=1)
            first = builder.insert_element(line(None), value, index(0))
            values = builder.shuffle_vector(first, first, ir.VectorType(index, lanes)(None))
            values = builder.select(builder.bitcast(bits, ir.VectorType(ir.IntType(1), lanes)), values, line(None))
            address = builder.inttoptr(target, line.as_pointer())
            store = builder.store(values, address, align=_CACHE_LINE if streams else 1)
            if streams:
                store.set_metadata("nontemporal", builder.module.add_metadata([index(1)]))

        return void(int64, value, int64), emit

    return intrinsic(expand_line)


def _define_fence(_typing: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, _arguments: Any) -> None:
        builder.fence("seq_cst")

    return void(), emit


_store_line, _stream_line = _define_line_expansion(streams=False), _define_line_expansion(streams=True)
_fence: Any = intrinsic(_define_fence)
_WORDS = (int8, int16, int32, int64)


@kernel([void(readonly(int64, 1, "A"), readonly(int64), readonly(word), boolean, word[::1]) for word in _WORDS])
def _unpack_masks(
    addresses: np.ndarray, counts: np.ndarray, values: np.ndarray, streams: bool, out: np.ndarray
) -> None:
    lanes = _CACHE_LINE // out.itemsize
    for row, count in enumerate(counts):
        value, address, target = values[row], addresses[row], np.int64(out.ctypes.data)
        source = numba.carray(byte_pointer(address), count * out.itemsize)
        if not value:
            target_bytes = out[:count].view(np.int8)
            for index in range(len(target_bytes)):
                target_bytes[index] = source[index]
        else:
            if streams and target % _CACHE_LINE == 0:
                for line in range(count // lanes):
                    _stream_line(address + line * (lanes // 8), value, target + line * _CACHE_LINE)
            else:
                for line in range(count // lanes):
                    _store_line(address + line * (lanes // 8), value, target + line * _CACHE_LINE)
            for index in range(count // lanes * lanes, count):
                out[index] = value if source[index // 8] >> index % 8 & 1 else 0
        out = out[count:]
    _fence()
