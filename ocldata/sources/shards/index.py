"""The offsets of each sample's members, for one shard or for a whole split, and the file format that holds it.

Version 1, little-endian: the magic, the version (uint32) and the size of the JSON (uint32); the JSON, padded with
spaces to a multiple of 8; the arrays of `_COLUMNS`; and the XXH3-64 digest of everything before it.
"""

import fcntl
import json
import mmap
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ocldata.errors import DataError

VERSION = 1
PUBLISHED_SUFFIX = ".ocldata-index"

_MAGIC = b"OCLINDEX"
_PREAMBLE = struct.Struct("<8sII")
_DIGEST_SIZE = 8
_COLUMNS = {
    "key_bounds": "<i8",
    "member_bounds": "<i8",
    "offsets": "<i8",
    "sizes": "<i8",
    "suffix_ids": "<u2",
    "keys": "u1",
}
_MAX_SUFFIXES = 2**16


class UnusableIndexError(DataError):
    """The message completes "the index ..."."""


@dataclass
class Index:
    metadata: dict[str, Any]  # "suffixes", and whatever else the writer adds
    key_bounds: np.ndarray  # [samples + 1], into `keys`
    member_bounds: np.ndarray  # [samples + 1], into the three arrays below
    offsets: np.ndarray
    sizes: np.ndarray
    suffix_ids: np.ndarray
    keys: np.ndarray  # UTF-8, with a zero byte after each key

    def __len__(self) -> int:
        return len(self.key_bounds) - 1

    @property
    def nbytes(self) -> int:
        return sum(getattr(self, name).nbytes for name in _COLUMNS)

    def compute_layout_digest(self) -> str:
        """A digest of the names, offsets and sizes of all members."""
        digest = xxhash.xxh3_64(json.dumps(self.metadata["suffixes"]).encode())
        for name in _COLUMNS:
            digest.update(getattr(self, name).data)
        return digest.hexdigest()

    def encode(self) -> Iterator[bytes]:
        columns = {name: getattr(self, name) for name in _COLUMNS}
        lengths = [len(column) for column in columns.values()]
        return _encode_columns(self.metadata, lengths, {name: [column] for name, column in columns.items()})

    @classmethod
    def decode(cls, data: bytes | mmap.mmap) -> Index:
        """An index whose arrays are views of `data`."""
        if len(data) < _PREAMBLE.size + _DIGEST_SIZE or data[: len(_MAGIC)] != _MAGIC:
            raise UnusableIndexError("is not an ocldata index")
        _, version, json_size = _PREAMBLE.unpack_from(data)
        if version > VERSION:
            raise UnusableIndexError(f"has format version {version}, which needs a newer ocldata")
        if xxhash.xxh3_64_digest(memoryview(data)[:-_DIGEST_SIZE]) != data[-_DIGEST_SIZE:]:
            raise UnusableIndexError("is damaged")
        try:
            position = _PREAMBLE.size + json_size
            metadata = json.loads(data[_PREAMBLE.size : position])
            columns = {}
            for (name, dtype), length in zip(_COLUMNS.items(), metadata.pop("lengths"), strict=True):
                columns[name] = np.frombuffer(data, dtype, length, position)
                position += columns[name].nbytes
        except ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError:
            raise UnusableIndexError("is damaged") from None
        return cls(metadata, **columns)

    @classmethod
    def map(cls, path: Path) -> Index:
        """An index in memory that all processes share. Its file has a shared lock for as long as it is mapped."""
        with path.open("rb") as file:
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_SH)
            return cls.decode(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.read(1) else b"")

    def validate(self) -> None:
        """Check that a published index has no out-of-range value: compiled loops do not check bounds."""
        suffixes, tar_size = self.metadata.get("suffixes"), self.metadata.get("tar_size")
        if not (
            isinstance(suffixes, list)
            and all(isinstance(suffix, str) for suffix in suffixes)
            and isinstance(tar_size, int)
            and 0 <= tar_size < 2**62
            and len(self.key_bounds) == len(self.member_bounds) > 0
            and self.key_bounds[0] == self.member_bounds[0] == 0
            and self.key_bounds[-1] == len(self.keys)
            and np.array_equal(self.key_bounds[1:], np.flatnonzero(self.keys == 0) + 1)
            and (self.member_bounds[1:] > self.member_bounds[:-1]).all()
            and self.member_bounds[-1] == len(self.offsets) == len(self.sizes) == len(self.suffix_ids)
            and (self.suffix_ids < len(suffixes)).all()
            and ((self.offsets >= 0) & (self.sizes >= 0) & (self.sizes <= tar_size - self.offsets)).all()
        ):
            raise UnusableIndexError("is damaged")


def check_suffix_count(count: int, owner: str) -> None:
    if count > _MAX_SUFFIXES:
        raise DataError(
            f"{owner} has {count} different suffixes, and the limit is {_MAX_SUFFIXES}. A key ends at the first dot "
            "of a file's name, so keys may not contain dots. Frame numbers are suffixes too: restart them in each clip."
        )


def encode_concatenated(parts: Sequence[Index], metadata: dict[str, Any]) -> Iterator[bytes]:
    """The index of shards read one after another, in chunks, with precomputed totals."""
    suffixes = sorted({suffix for part in parts for suffix in part.metadata["suffixes"]})
    check_suffix_count(len(suffixes), "This split")
    id_by_suffix = {suffix: position for position, suffix in enumerate(suffixes)}
    id_mappings = [
        np.array([id_by_suffix[suffix] for suffix in part.metadata["suffixes"]], np.uint16) for part in parts
    ]
    counts, stored_bytes = np.zeros((2, len(suffixes)), np.int64)
    keys, sizes = xxhash.xxh3_128(), xxhash.xxh3_128()
    for part, suffix_ids in zip(parts, id_mappings, strict=True):
        counts[suffix_ids] += np.bincount(part.suffix_ids, minlength=len(suffix_ids))
        stored_bytes[suffix_ids] += np.bincount(part.suffix_ids, part.sizes, len(suffix_ids)).astype(np.int64)
        keys.update(part.keys.data)
        sizes.update(np.add.reduceat(part.sizes, part.member_bounds[:-1]).astype("<i8").data)
    metadata = metadata | {
        "suffixes": suffixes,
        "counts": counts.tolist(),
        "stored_bytes": stored_bytes.tolist(),
        "signature": xxhash.xxh3_128_hexdigest(keys.digest() + sizes.digest()),
    }
    samples, members = sum(map(len, parts)), sum(len(part.offsets) for part in parts)
    lengths = [samples + 1, samples + 1, members, members, members, sum(len(part.keys) for part in parts)]
    columns: dict[str, Iterable[np.ndarray]] = {
        "key_bounds": _concatenate_bounds(part.key_bounds for part in parts),
        "member_bounds": _concatenate_bounds(part.member_bounds for part in parts),
        "offsets": (part.offsets for part in parts),
        "sizes": (part.sizes for part in parts),
        "suffix_ids": (suffix_ids[part.suffix_ids] for part, suffix_ids in zip(parts, id_mappings, strict=True)),
        "keys": (part.keys for part in parts),
    }
    return _encode_columns(metadata, lengths, columns)


def _concatenate_bounds(all_bounds: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    yield np.zeros(1, np.int64)
    total = 0
    for bounds in all_bounds:
        yield bounds[1:] + total
        total += bounds[-1]


def _encode_columns(
    metadata: dict[str, Any], lengths: list[int], columns: dict[str, Iterable[np.ndarray]]
) -> Iterator[bytes]:
    text = json.dumps(metadata | {"lengths": lengths}, sort_keys=True, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    arrays = (np.asarray(chunk, dtype).tobytes() for name, dtype in _COLUMNS.items() for chunk in columns[name])
    digest = xxhash.xxh3_64()
    for chunk in chain([_PREAMBLE.pack(_MAGIC, VERSION, len(text)), text], arrays):
        digest.update(chunk)
        yield chunk
    yield digest.digest()
