"""The entries of a tar, or the reason why a file is not a valid one."""

import os
import re
from typing import NamedTuple

import numpy as np

from ocldata.errors import DataError
from ocldata.io.locations import TAR_NAME
from ocldata.sources.shards import tar
from ocldata.sources.shards.tar import ARCHIVE, BLOCK, NAME_SIZE, OFFSET, SIZE, TARGET_SIZE

_ENTRIES_PER_CALL = 2**16
_STATUS_MESSAGES = {
    tar.TRUNCATED: "is cut short: it ends at byte {size} without an end-of-archive marker. Copy or write it again",
    tar.DAMAGED: "has a damaged header at byte {position}",
    tar.UNREADABLE: "could not be read at byte {position}",
    tar.SPARSE: "holds a sparse or multi-volume member at byte {position}. Write it again: with GNU tar without "
    "`--sparse`, or with bsdtar (the tar of macOS) and `--no-read-sparse`",
    tar.TOO_LONG: "has a name over 64 KiB or an extended header over 4 MiB at byte {position}",
}
_TABLE_HINT = "Read it with ocldata.ArrowDataModule"
_FILES_HINT = "`ocldata prepare folder` converts a directory or a zip archive of files to shards"
_OTHER_FORMATS = {
    rb"PAR1": f"a Parquet file. {_TABLE_HINT}",
    rb"ARROW1|\xff{4}": f"an Arrow IPC file. {_TABLE_HINT}",
    rb"PK(\x03\x04|\x05\x06)": f"a zip archive. Name shards inside it as zip://*.tar::FILE. {_FILES_HINT}",
    rb"7z\xbc\xaf|Rar!|\x04\x22\x4d\x18": "a 7z, RAR or LZ4 file. Extract it first",
    rb"\xff\xd8\xff|\x89PNG|RIFF|....ftyp": f"an image, video or audio file. {_FILES_HINT}",
    rb"\x89HDF": "an HDF5 file",
    rb"\x93NUMPY": "a NumPy array",
    rb"OCLINDEX": "the index of a shard",
    rb"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
    rb"(?i)\s*<(!doctype|html|\?xml)": "an HTML or XML page, perhaps a server's login or error page",
}


class TruncatedTarError(DataError):
    """The tar ends before its end-of-archive marker."""


class Member(NamedTuple):
    offset: int
    size: int
    archive_offset: int


class Entries(NamedTuple):
    table: np.ndarray  # int64 [entries, 6], with the columns KIND to ARCHIVE
    text: np.ndarray  # uint8: each entry's name, then its link target
    starts: np.ndarray  # int64 [entries]: where each name starts in `text`

    def get_name(self, entry: int) -> str:
        return decode_name(self.text[self.starts[entry] :][: self.table[entry, NAME_SIZE]])

    def get_link_target(self, entry: int) -> str:
        start = self.starts[entry] + self.table[entry, NAME_SIZE]
        return decode_name(self.text[start:][: self.table[entry, TARGET_SIZE]])


def decode_name(text: np.ndarray) -> str:
    return str(text.data, "utf-8", "surrogateescape")


def list_entries(descriptor: int, shard_name: str, size: int) -> Entries:
    """The entries in the first `size` bytes of a file, which must be a whole tar."""
    status, position, table, text = _read_entries(descriptor, size, 0, 0)
    if status in (tar.DAMAGED, tar.TRUNCATED) and position == 0:
        if description := _describe_format(os.pread(descriptor, min(size, BLOCK), 0), shard_name):
            raise DataError(f"Shard {shard_name} is not a tar file but {description}.")
        if status == tar.DAMAGED:
            raise DataError(f"Shard {shard_name} is not a tar file, or its first header is damaged.")
    if status != tar.END:
        error_type = TruncatedTarError if status == tar.TRUNCATED else DataError
        raise error_type(f"Shard {shard_name} {_STATUS_MESSAGES[status].format(size=size, position=position)}.")
    lengths = table[:, NAME_SIZE] + table[:, TARGET_SIZE]
    return Entries(table, text, np.cumsum(lengths) - lengths)


def find_last_member(descriptor: int, size: int, previous: Member | None) -> Member | None:
    """The last member that starts in the first `size` bytes of an incomplete tar. The search resumes at `previous`."""
    offset, previous_size, archive_offset = previous or (0, 0, 0)
    _, _, table, _ = _read_entries(descriptor, size, offset + previous_size + -previous_size % BLOCK, archive_offset)
    return Member(*table[-1, [OFFSET, SIZE, ARCHIVE]].tolist()) if len(table) else previous


def _read_entries(
    descriptor: int, size: int, position: int, archive_offset: int
) -> tuple[int, int, np.ndarray, np.ndarray]:
    window = np.empty(tar.MAX_EXTENDED_HEADER + BLOCK, np.int8)
    tables, texts = [], []
    status, archive_start = tar.MORE, np.array([archive_offset], np.int64)
    while status == tar.MORE:
        table = np.empty((min(size // BLOCK + 1, _ENTRIES_PER_CALL), 6), np.int64)
        text = np.empty(len(table) * 32 + 4 * tar.MAX_NAME, np.int8)
        status, position, count, used = tar.parse_headers(
            descriptor, size, position, archive_start, window, table, text
        )
        tables.append(table[:count])
        texts.append(text[:used].view(np.uint8))
    return status, position, np.concatenate(tables), np.concatenate(texts)


def _describe_format(head: bytes, name: str) -> str | None:
    if head[257:262] == b"ustar":
        return None
    for signature, description in _OTHER_FORMATS.items():
        if re.match(signature, head, re.DOTALL):
            return description
    # The start of a tar is a member's name, so one line of text may be a truncated tar.
    if head and b"\0" not in head and (b"\n" in head or len(head) > 100 or not TAR_NAME.search(name)):
        return f"text, such as CSV or JSON. {_TABLE_HINT}"
    return None
