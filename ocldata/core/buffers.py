"""A pool of memory blocks for batches. Mapping new pages costs more than filling a batch."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

_MIN_POOLED_BYTES = 2**17  # The allocator already reuses smaller blocks.
_ALIGNMENT = 64

# By the bit length of their size. There is no lock: blocks are returned by finalizers, which can interrupt any line.
_free_blocks: dict[int, deque[np.ndarray]] = defaultdict(lambda: deque(maxlen=128))


class Lease:
    """Exports the memory of `block`, and calls `release` with it once no array refers to that memory."""

    __slots__ = ("block", "release")

    def __init__(self, block: np.ndarray, release: Callable[[np.ndarray], object]) -> None:
        self.block, self.release = block, release

    def __buffer__(self, flags: int) -> memoryview:
        return self.block.data

    def __del__(self) -> None:
        self.release(self.block)


def allocate_array(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Like `np.empty`. The memory is reused once the array and all its views and tensors are released."""
    count = int(math.prod(shape))
    size = count * np.dtype(dtype).itemsize
    if size < _MIN_POOLED_BYTES:
        return np.empty(shape, dtype)
    blocks = _free_blocks[size_class := (size - 1).bit_length()]
    try:
        block = blocks.pop()  # The newest is the likeliest to be in the CPU cache.
    except IndexError:
        block = np.empty((1 << size_class) + _ALIGNMENT, np.uint8)  # Untouched pages cost nothing.
        block = block[-block.ctypes.data % _ALIGNMENT :]
    return np.frombuffer(Lease(block, blocks.append), dtype, count).reshape(shape)


def release_unused() -> None:
    """Return the free blocks to the operating system."""
    for blocks in list(_free_blocks.values()):
        blocks.clear()
