"""Compiled operations on many short byte strings in one array, each given by its start and end."""

import numpy as np
from numba import int64, types, uint8, uint64

from ocldata.core.jit import kernel, readonly

Bytes, Bounds = readonly(uint8), readonly(int64)


@kernel(uint64(Bytes, int64, int64))
def _hash_string(text: np.ndarray, start: int, end: int) -> np.uint64:
    value = np.uint64(0xCBF29CE484222325)  # FNV-1a
    for index in range(start, end):
        value = (value ^ np.uint64(text[index])) * np.uint64(0x100000001B3)
    return value ^ (value >> np.uint64(32))


@kernel(uint64[::1](Bytes, Bounds, Bounds))
def hash_strings(text: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    out = np.empty(len(starts), np.uint64)
    for item in range(len(starts)):
        out[item] = _hash_string(text, starts[item], ends[item])
    return out


@kernel(types.UniTuple(int64[::1], 2)(Bytes, Bounds, Bounds))
def assign_string_ids(text: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give distinct strings ids in order of appearance. Returns each string's id, and each id's first index."""
    capacity = 2
    while capacity < 2 * len(starts):
        capacity *= 2
    slots = np.zeros(capacity, np.int32)  # An id plus one, or 0 where free.
    ids, first_indexes = np.empty(len(starts), np.int64), np.empty(len(starts), np.int64)
    count = 0
    for item in range(len(starts)):
        start, length = starts[item], ends[item] - starts[item]
        slot = np.int64(_hash_string(text, start, start + length) & np.uint64(capacity - 1))
        while slots[slot]:
            other = first_indexes[slots[slot] - 1]
            if ends[other] - starts[other] == length:
                matched = 0
                while matched < length and text[start + matched] == text[starts[other] + matched]:
                    matched += 1
                if matched == length:
                    break
            slot = (slot + 1) & (capacity - 1)
        if not slots[slot]:
            first_indexes[count] = item
            count += 1
            slots[slot] = count
        ids[item] = slots[slot] - 1
    return ids, first_indexes[:count]


@kernel(uint8[::1](Bytes, Bounds, Bounds))
def join_terminated(text: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The strings one after another, with a zero byte after each."""
    size = 0
    for item in range(len(starts)):
        size += ends[item] - starts[item] + 1
    out = np.empty(size, np.uint8)
    offset = 0
    for item in range(len(starts)):
        for index in range(starts[item], ends[item]):
            out[offset] = text[index]
            offset += 1
        out[offset] = 0
        offset += 1
    return out
