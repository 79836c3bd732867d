"""The files of one split of a directory as numbered samples, read in place."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ocldata.core.batch import ColumnBatch
from ocldata.core.columns import EncodedColumn
from ocldata.core.resources import is_on_network
from ocldata.errors import ConfigError, SampleError
from ocldata.sources import codecs
from ocldata.sources.base import Source, check_rows, decode_missing
from ocldata.sources.directory.alignment import decode_mask
from ocldata.sources.directory.files import SIZE, FileSnapshot, StringTable
from ocldata.sources.directory.index import EXTENSIONS, DirectoryIndex, count_supported_files
from ocldata.sources.directory.names import get_extension, get_member_suffix
from ocldata.sources.shards.shard import compute_digest
lazy from ocldata.sources.codecs.gpu_jpegs import GpuJpegDecoder

log = logging.getLogger(__name__)


class DirectorySource(Source):
    """One split, with the fields and keys that `ocldata prepare folder` gives it.

    Args:
        index: The directory's samples.
        split: A key of `index.splits`.
        decode: Another decoding for some fields, such as `{image: uint8}`.
        allow_pickle: Whether object arrays are loaded.

    Attributes:
        class_names: The name of each `label`, or None without class directories.
        paths: The absolute path of each row's file.
    """

    shares_values = False

    def __init__(
        self, index: DirectoryIndex, split: str, *, decode: Mapping[str, Any] | None = None, allow_pickle: bool = False
    ) -> None:
        self._rows, self._selection, self._file_count = index.splits[split], index.selection, index.file_count
        self._keys, self.paths = StringTable(self._rows.keys), StringTable(self._rows.paths)
        self._modes, self._allow_pickle, self._size_limit = dict(decode or {}), allow_pickle, codecs.get_size_limit()
        if (mode := self._modes.get("mask")) not in (None, "labels", "bytes"):
            raise ConfigError(f"decode.mask cannot be {mode!r}: a directory's masks are ids, or with `bytes` raw.")
        self._mask_rows = np.cumsum(self._rows.has_mask) - 1
        self._directory_paths = StringTable.from_strings(index.directories)
        extension_ids = np.flatnonzero(np.bincount(self._rows.extension_ids)).tolist()
        self._suffixes = {one: get_member_suffix(EXTENSIONS[one]) for one in extension_ids}
        self._file_fields = {one: codecs.field_name(suffix) for one, suffix in self._suffixes.items()}
        optional = {"mask": self._rows.has_mask.any(), "label": self._rows.labels[0] >= 0}
        self.fields = tuple(sorted({*self._file_fields.values(), *filter(optional.get, optional)}))
        self.gpu_fields = tuple(field for field in self.fields if self._modes.get(field) == "gpu")
        self.class_names = tuple(index.classes) or None

    def __getstate__(self) -> dict[str, Any]:
        """Another process gets this one's snapshots, so that it reads the same versions."""
        return {name: value for name, value in vars(self).items() if name != "_gpu"} | {"_snapshots": self._snapshots}

    def __len__(self) -> int:
        return len(self._rows.labels)

    @cached_property
    def identity(self) -> str:  # type: ignore[override]
        files, masks, _ = self._snapshots
        contents = _hash_arrays(*self._rows, files.versions, masks.versions)
        decoding = [sorted(self._modes.items()), self._allow_pickle, self.gpu_fields and self._gpu.identity]
        return compute_digest(contents, *decoding)

    def get_signature(self) -> str:
        return self._signature

    def get_keys(self, rows: np.ndarray) -> list[str]:
        return self._keys.get_strings(check_rows(rows, len(self)))

    def describe_row(self, row: int) -> str:
        return f"file {self.paths[row]}"

    def estimate_row_bytes(self, fields: Sequence[str]) -> int:
        files, masks, _ = self._snapshots
        used = [files] * bool(set(fields) & {"mask", *self._file_fields.values()}) + [masks] * ("mask" in fields)
        return sum(int(snapshot.versions[:, SIZE].clip(0).sum()) for snapshot in used) // len(self)

    def read_rows(self, rows: np.ndarray, fields: tuple[str, ...]) -> ColumnBatch:
        rows, files = check_rows(rows, len(self)), None
        columns: dict[str, Any] = {"__key__": self._keys.get_strings(rows)}
        for field in filter(self.fields.__contains__, fields):
            if field == "label":
                columns[field] = self._rows.labels[rows].tolist()
                continue
            if files is None and (field != "mask" or "image" in self.fields):
                files = self._read_files(self._snapshots[0], rows)
            if field == "mask":
                columns[field] = self._read_masks(rows, files if "image" in self.fields else None)
                continue
            by_id = {one: self._decoders[one] for one, name in self._file_fields.items() if name == field}
            decoders = [by_id.get(one, decode_missing) for one in self._rows.extension_ids[rows].tolist()]
            batch_decoder = partial(self._gpu.decode_files, field) if field in self.gpu_fields else None
            columns[field] = EncodedColumn(files or [], decoders, batch_decoder)
        return ColumnBatch(columns, rows)

    def peek_shape(self, row: int, field: str) -> tuple[int, ...] | None:
        files, extension_id = self._snapshots[0], int(self._rows.extension_ids[row])
        if self._file_fields[extension_id] != field or self._modes.get(field) or files.versions[row, SIZE] <= 0:
            return None
        return codecs.read_stored_shape(self._suffixes[extension_id], partial(files.read_file, row))

    def check_unchanged(self) -> None:
        files, masks, directories = self._snapshots
        has_changed_directory = len(directories.find_changed_rows()) > 0
        # A new loader has just read the versions. A rewrite since then is detected like one during the epoch.
        if has_changed_directory or not files.is_recent():
            files.check_unchanged()
            masks.check_unchanged()
        if has_changed_directory:
            self._snapshots = files, masks, self._create_snapshot(self._directory_paths)
            if (file_count := count_supported_files(self._selection)) > self._file_count:
                log.warning(
                    "%d files were added to %s. This loader does not read them; a new one does.",
                    file_count - self._file_count,
                    ", ".join(self._selection.roots.values()),
                )
            self._file_count = file_count

    def is_outdated(self) -> bool:
        return any(len(snapshot.find_changed_rows()) for snapshot in self._snapshots)

    @cached_property
    def _snapshots(self) -> tuple[FileSnapshot, FileSnapshot, FileSnapshot]:
        """The files, masks and directories. Taken on first use, so that `fields` and `class_names` cost no `stat`."""
        masks = StringTable(self._rows.mask_paths)
        return tuple(map(self._create_snapshot, (self.paths, masks, self._directory_paths)))  # type: ignore[return-value]

    @cached_property
    def _signature(self) -> str:
        sizes = (snapshot.versions[:, SIZE].astype("<i8") for snapshot in self._snapshots[:2])
        return _hash_arrays(self._rows.keys, self._rows.labels, *sizes)

    @cached_property
    def _gpu(self) -> GpuJpegDecoder:
        return GpuJpegDecoder(self.gpu_fields[0])

    @cached_property
    def _decoders(self) -> dict[int, Callable[[bytes], Any]]:
        """By extension id. The first decodable image fixes the bit depth."""
        return {
            one: codecs.decoder(
                suffix, self._modes.get(self._file_fields[one]), self._allow_pickle, field_members=self._iterate_files()
            )
            for one, suffix in self._suffixes.items()
        }

    def _iterate_files(self) -> Iterator[tuple[str, bytes]]:
        files = self._snapshots[0]
        for row in np.flatnonzero((files.versions[:, SIZE] > 0) & (files.versions[:, SIZE] <= self._size_limit)):
            yield self._suffixes[self._rows.extension_ids[row]], files.read_file(int(row))

    def _create_snapshot(self, paths: StringTable) -> FileSnapshot:
        return FileSnapshot(paths, has_stable_inodes=not (len(paths) and is_on_network(Path(paths[0]))))

    def _read_files(self, snapshot: FileSnapshot, rows: np.ndarray) -> list[bytes]:
        sizes = snapshot.versions[rows, SIZE]
        for position in np.flatnonzero((sizes <= 0) | (sizes > self._size_limit))[:1].tolist():
            path, size = snapshot.paths[rows[position]], int(sizes[position])
            try:
                codecs.check_size(path, size, self._size_limit)
            except ValueError as error:
                raise SampleError(str(error)) from None
            raise SampleError(f"{path} is {'a broken link, or was removed' if size else 'empty'}.")
        return snapshot.read_files(rows)

    def _read_masks(self, rows: np.ndarray, images: list[bytes] | None) -> EncodedColumn:
        """A mask's decoder needs the bytes of its image, for the size and the EXIF orientation."""
        masks, positions = self._snapshots[1], np.flatnonzero(self._rows.has_mask[rows])
        mask_rows = self._mask_rows[rows[positions]]
        column = EncodedColumn([b""] * len(rows), [decode_missing] * len(rows))
        paths = masks.paths.get_strings(mask_rows), self.paths.get_strings(rows[positions])
        for position, data, mask_path, path in zip(positions, self._read_files(masks, mask_rows), *paths, strict=True):
            decode = partial(
                decode_mask, get_extension(mask_path), mask_path, images[position] if images else None, path
            )
            column.payloads[position] = data
            column.decoders[position] = bytes if self._modes.get("mask") == "bytes" else decode
        return column


def _hash_arrays(*arrays: np.ndarray) -> str:
    return compute_digest([xxhash.xxh3_128_hexdigest(array.ravel().view(np.uint8).data) for array in arrays])
