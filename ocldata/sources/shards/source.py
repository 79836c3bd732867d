"""Tar shards as numbered samples."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba import int64, uint16

from ocldata.core.batch import ColumnBatch
from ocldata.core.columns import MISSING, EncodedColumn
from ocldata.core.jit import kernel, readonly
from ocldata.errors import ConfigError, DataError, SampleError
from ocldata.sources import codecs
from ocldata.sources.base import Source, check_rows, decode_missing
from ocldata.sources.codecs.frames import FrameSequence, parse_frame_field
from ocldata.sources.patterns import Locations
from ocldata.sources.shards.entries import decode_name
from ocldata.sources.shards.files import ShardFiles
from ocldata.sources.shards.index_cache import load_split_index
from ocldata.sources.shards.locate import locate_shards
from ocldata.sources.shards.members import OFFSET, SIZE, SUFFIX, MemberReader
from ocldata.sources.shards.shard import compute_digest
from ocldata.sources.shards.strings import join_terminated
lazy from ocldata.sources.codecs.gpu_jpegs import GpuJpegDecoder

_ABSENT, _REPEATED = -1, -2
_SEARCH_MEMBERS = 2**16


class NoSamplesError(DataError):
    """The shards are valid, and empty."""


class SuffixTotals(NamedTuple):
    field: str
    members: int
    stored_bytes: int


class ShardSource(Source):
    """The samples of tar shards in webdataset's layout. Creating one locates, checks and indexes every shard.

    The members `video.0.jpg`, `video.1.jpg`, ... are the fields `video.0`, `video.1`, ... Reading `video`, which is
    then among `sequence_fields`, gives them as one `FrameSequence`. `decode` may name either.

    Args:
        shards: Paths, patterns, directories, URLs or `pipe:` commands.
        decode: Another decoding for some fields, such as `{mask: labels}`.
        allow_pickle: Whether pickles and object arrays are loaded.
        lane_count: How many fetched shards are interleaved in a shuffle.
    """

    shares_values = False

    def __init__(
        self,
        shards: Locations,
        *,
        decode: Mapping[str, Any] | None = None,
        allow_pickle: bool = False,
        lane_count: int | None = None,
    ) -> None:
        self._creation_time = time.time()
        self._shards = locate_shards(shards)
        self._modes, self._allow_pickle, self.lane_count = dict(decode or {}), allow_pickle, lane_count
        self._load_index()
        if not len(self):
            others = f" and {len(self._shards) - 1} more" if len(self._shards) > 1 else ""
            raise NoSamplesError(
                f"No samples in shard {self.shards[0]}{others}. A sample's files are named KEY.EXTENSION."
            )

    def _load_index(self) -> None:
        self.index = load_split_index(self._shards, self._creation_time)
        metadata = self.index.metadata
        self.shard_bounds = np.cumsum([0, *metadata["samples"]])
        self._field_by_suffix = [codecs.field_name(suffix) for suffix in metadata["suffixes"]]
        self.fields = tuple(sorted(set(self._field_by_suffix) - {"__key__"}))
        self._group_suffixes()
        locations = [shard.location for shard in self._shards]
        self.gpu_fields = tuple(field for field in self.fields if self._modes.get(field) == "gpu")
        decoding: list[Any] = [sorted(self._modes.items()), self._allow_pickle]
        if self.gpu_fields:
            self._gpu = GpuJpegDecoder(self.gpu_fields[0])
            decoding.append(self._gpu.identity)
        self.identity = compute_digest(locations, metadata["stamp"], metadata["contents"], *decoding)
        self.shard_sizes = np.diff(self.shard_bounds) if any(metadata["contents"]) else None
        self._files = ShardFiles(self._shards, self.index)
        self._reader, self._size_limit = MemberReader(self._shards, self._files), codecs.get_size_limit()
        self._decoders: dict[int, Callable[[bytes], Any]] = {_ABSENT: decode_missing}
        self._frame_decoders: dict[str, Callable[[bytes], Any]] = {}
        self._column_maps: dict[tuple[str, ...], np.ndarray] = {}

    def _group_suffixes(self) -> None:
        """Find the suffixes of each field and of each frame sequence, and each suffix's frame number."""
        suffixes, stored = self.index.metadata["suffixes"], set(self._field_by_suffix)
        self._suffix_ids: dict[str, list[int]] = defaultdict(list)
        self._sequence_by_field: dict[str, str] = {}
        self._sequence_ids: dict[str, int] = {}
        self._sequence_id_by_suffix, self._frame_numbers = np.full((2, len(suffixes)), _ABSENT)
        for suffix, field in enumerate(self._field_by_suffix):
            self._suffix_ids[field].append(suffix)
            name, number = parse_frame_field(field)
            if name and name not in stored and field != suffixes[suffix]:  # In `video.264`, 264 is an extension.
                self._suffix_ids[name].append(suffix)
                self._sequence_by_field[field], self._frame_numbers[suffix] = name, number
                self._sequence_id_by_suffix[suffix] = self._sequence_ids.setdefault(name, len(self._sequence_ids))
        self.sequence_fields = tuple(self._sequence_ids)
        for name in self.sequence_fields:
            if self._modes.get(name) == "gpu":
                raise ConfigError(f"decode.{name}: 'gpu' is for single images, but '{name}' holds numbered frames.")

    def _get_mode(self, field: str) -> Any:
        return self._modes.get(field, self._modes.get(self._sequence_by_field.get(field, field)))

    def __getstate__(self) -> tuple:
        return self._shards, self._modes, self._allow_pickle, self.lane_count, self._creation_time, self.identity

    def __setstate__(self, state: tuple) -> None:
        self._shards, self._modes, self._allow_pickle, self.lane_count, self._creation_time, identity = state
        self._load_index()
        if self.identity != identity:
            raise DataError(f"Shard {self.shards[0]} or one beside it changed while it was in use. Start again.")

    def __len__(self) -> int:
        return len(self.index)

    @property
    def shards(self) -> list[str]:
        """The shards' names, without credentials. Shard i holds the rows from `shard_bounds[i]` on."""
        return [shard.name for shard in self._shards]

    def suffix_totals(self) -> dict[str, SuffixTotals]:
        metadata = self.index.metadata
        totals = map(SuffixTotals, self._field_by_suffix, metadata["counts"], metadata["stored_bytes"], strict=True)
        return dict(zip(metadata["suffixes"], totals, strict=True))

    def get_signature(self) -> str:
        return self.index.metadata["signature"]

    def estimate_row_bytes(self, fields: Sequence[str]) -> int:
        suffixes = {suffix for field in fields for suffix in self._suffix_ids.get(field, ())}
        return sum(map(self.index.metadata["stored_bytes"].__getitem__, suffixes)) // len(self)

    def get_keys(self, rows: np.ndarray) -> list[str]:
        rows, bounds = check_rows(rows, len(self)), self.index.key_bounds
        return decode_name(join_terminated(self.index.keys, bounds[rows], bounds[1:][rows] - 1)).split("\0")[:-1]

    def get_shard_name(self, row: int) -> str:
        return self._shards[self._get_shard_indexes(np.array([row]))[0]].name

    def describe_row(self, row: int) -> str:
        return f"shard {self.get_shard_name(row)}, key {self.get_keys(np.array([row]))[0]!r}"

    def read_rows(self, rows: np.ndarray, fields: tuple[str, ...]) -> ColumnBatch:
        rows, names = check_rows(rows, len(self)), dict.fromkeys(fields)
        fields = tuple(name for name in names if name != "__key__" and name not in self._sequence_ids)
        shard_indexes = self._get_shard_indexes(rows)
        columns: dict[str, Any] = {"__key__": self.get_keys(rows)}
        for name in filter(self._sequence_ids.__contains__, names):
            create_sequence = partial(self._create_sequence, name)
            columns[name] = list(map(create_sequence, rows.tolist(), shard_indexes.tolist(), strict=True))
        if not fields:
            return ColumnBatch(columns, rows)
        members = self._find_members(rows, fields)
        self._check_members(rows, fields, members)
        payloads = self._reader.read(members, shard_indexes)
        for position, (field, suffixes) in enumerate(zip(fields, members[:, :, SUFFIX].T.tolist(), strict=True)):
            for suffix in set(suffixes).difference(self._decoders):
                self._decoders[suffix] = self._create_decoder(self.index.metadata["suffixes"][suffix], field)
            decoders = list(map(self._decoders.__getitem__, suffixes))
            batch_decoder = partial(self._gpu.decode_files, field) if field in self.gpu_fields else None
            columns[field] = EncodedColumn(payloads[position :: len(fields)], decoders, batch_decoder)
        return ColumnBatch(columns, rows)

    def peek_shape(self, row: int, field: str) -> tuple[int, ...] | None:
        rows = check_rows(np.array([row]), len(self))
        suffix, offset, size = self._find_members(rows, (field,))[0, 0].tolist()
        if suffix < 0 or self._get_mode(field) is not None:
            return None
        shard_index = int(self._get_shard_indexes(rows)[0])
        return codecs.read_stored_shape(
            self.index.metadata["suffixes"][suffix],
            lambda head_size: self._reader.read_spans(shard_index, [(offset, min(head_size, size))])[0],
        )

    def prefetch(self, rows: np.ndarray) -> None:
        if self.shard_sizes is not None:
            self._files.prefetch(self._get_shard_indexes(rows).tolist())

    def check_unchanged(self) -> None:
        self._files.check_next_shards()

    def close(self) -> None:
        self._files.close()

    def _check_members(self, rows: np.ndarray, fields: tuple[str, ...], members: np.ndarray) -> None:
        is_invalid = (members[:, :, SIZE] > self._size_limit) | (members[:, :, SUFFIX] == _REPEATED)
        for position, column in np.argwhere(is_invalid)[:1].tolist() if is_invalid.any() else ():
            location = f"{self.describe_row(int(rows[position]))}: field {fields[column]!r}"
            if members[position, column, SUFFIX] == _REPEATED:  # In an index that an earlier release published.
                raise DataError(f"{location} has two members. Rename one of them.")
            try:
                codecs.check_size("the member", int(members[position, column, SIZE]), self._size_limit)
            except ValueError as error:
                raise SampleError(f"{location} cannot be read: {error}") from error

    def _get_shard_indexes(self, rows: np.ndarray) -> np.ndarray:
        return self.shard_bounds[1:].searchsorted(rows, "right")

    def _find_members(self, rows: np.ndarray, fields: tuple[str, ...]) -> np.ndarray:
        if (columns := self._column_maps.get(fields)) is None:
            positions = {field: position for position, field in enumerate(fields)}
            columns = self._column_maps[fields] = np.array([positions.get(one, -1) for one in self._field_by_suffix])
        index = self.index
        return _gather_members(
            rows, index.member_bounds, index.suffix_ids, index.offsets, index.sizes, columns, len(fields)
        )

    def _create_sequence(self, name: str, row: int, shard_index: int) -> Any:
        start, stop = self.index.member_bounds[row : row + 2].tolist()
        suffixes = self.index.suffix_ids[start:stop]
        positions = np.flatnonzero(self._sequence_id_by_suffix[suffixes] == self._sequence_ids[name])
        if not len(positions):
            return MISSING
        order = (numbers := self._frame_numbers[suffixes[positions]]).argsort(kind="stable")
        members = start + positions[order]
        return FrameSequence(name, numbers[order], lambda indices: self._read_frames(shard_index, members[indices]))

    def _read_frames(self, shard_index: int, members: np.ndarray) -> EncodedColumn:
        index, table = self.index, np.empty((len(members), 1, 3), np.int64)
        suffixes, offsets, sizes = table[:, 0].T
        suffixes[:], offsets[:], sizes[:] = (one[members] for one in (index.suffix_ids, index.offsets, index.sizes))
        try:
            codecs.check_size("the member", int(sizes[largest := sizes.argmax()]), self._size_limit)
        except ValueError as error:
            raise SampleError(f"field {self._field_by_suffix[suffixes[largest]]!r} cannot be read: {error}") from error
        payloads = self._reader.read(table, np.full(len(members), shard_index))
        return EncodedColumn(payloads, list(map(self._get_frame_decoder, suffixes.tolist())))

    def _get_frame_decoder(self, suffix_id: int) -> Callable[[bytes], Any]:
        """The frames of a sequence share a decoder, and so a dtype, unless `decode` names them."""
        field = self._field_by_suffix[suffix_id]
        owner = field if field in self._modes else self._sequence_by_field[field]
        suffix = owner + self.index.metadata["suffixes"][suffix_id].removeprefix(field)
        if suffix not in self._frame_decoders:
            self._frame_decoders[suffix] = self._create_decoder(suffix, owner)
        return self._frame_decoders[suffix]

    def _create_decoder(self, suffix: str, field: str) -> Callable[[bytes], Any]:
        own_names = map(self.index.metadata["suffixes"].__getitem__, self._suffix_ids[field])
        # JPEGs have 8 bits, which spares fetching the first shard to learn the field's depth.
        members = (
            () if all(name.lower().endswith(("jpg", "jpeg")) for name in own_names) else self._iterate_members(field)
        )
        return codecs.decoder(suffix, self._get_mode(field), self._allow_pickle, field_members=members)

    def _iterate_members(self, field: str) -> Iterator[tuple[str, bytes]]:
        index = self.index
        for start in range(0, len(index.sizes), _SEARCH_MEMBERS):
            is_own = np.isin(index.suffix_ids[start : start + _SEARCH_MEMBERS], self._suffix_ids[field])
            for member in start + np.flatnonzero(is_own):
                if (size := int(index.sizes[member])) <= self._size_limit:
                    shard_index = self._get_shard_indexes(index.member_bounds[1:].searchsorted([member], "right"))[0]
                    (data,) = self._reader.read_spans(shard_index, [(int(index.offsets[member]), size)])
                    yield index.metadata["suffixes"][index.suffix_ids[member]], data


_INTS = readonly(int64)


@kernel(int64[:, :, ::1](_INTS, _INTS, readonly(uint16), _INTS, _INTS, _INTS, int64), holds_gil=True)
def _gather_members(
    rows: np.ndarray,
    member_bounds: np.ndarray,
    suffix_ids: np.ndarray,
    offsets: np.ndarray,
    sizes: np.ndarray,
    column_by_suffix: np.ndarray,
    column_count: int,
) -> np.ndarray:
    """Return, for each row and field, the member's suffix id, offset and size."""
    out = np.zeros((len(rows), column_count, 3), np.int64)
    out[:, :, SUFFIX] = _ABSENT
    for position, row in enumerate(rows):
        for member in range(member_bounds[row], member_bounds[row + 1]):
            column = column_by_suffix[suffix_ids[member]]
            if column >= 0:
                entry = out[position, column]
                entry[SUFFIX] = suffix_ids[member] if entry[SUFFIX] == _ABSENT else _REPEATED
                entry[OFFSET], entry[SIZE] = offsets[member], sizes[member]
    return out
