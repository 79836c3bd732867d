"""Group the entries of a tar into samples."""

import os
import posixpath

import numpy as np
from numba import boolean, int64, types, uint8

from ocldata.core.jit import kernel, readonly
from ocldata.errors import DataError
from ocldata.sources.codecs import field_name
from ocldata.sources.shards.entries import Entries, decode_name, list_entries
from ocldata.sources.shards.index import Index, check_suffix_count
from ocldata.sources.shards.strings import assign_string_ids, join_terminated
from ocldata.sources.shards.tar import ARCHIVE, FILE, HARD_LINK, KIND, NAME_SIZE, OFFSET, OTHER, SIZE

# Files and directories that are not data, in any letter case. Nor are hidden files, and files without a dot.
_IGNORED_NAMES = (
    *(b"__macosx", b".appledouble", b".fseventsd", b".spotlight-v100", b".temporaryitems", b".trashes", b".trash-1000"),
    *(b"thumbs.db", b"ehthumbs.db", b"desktop.ini", b"$recycle.bin", b"system volume information", b"@eadir"),
    *(b".git", b".ipynb_checkpoints", b"__pycache__", b"readme.md", b"readme.rst", b"readme.txt"),
)
_IGNORED_TEXT = np.array(_IGNORED_NAMES).view(np.uint8).reshape(len(_IGNORED_NAMES), -1)
_IGNORED_SIZES = np.array([len(name) for name in _IGNORED_NAMES])
_IGNORED_INITIALS = np.isin(np.arange(256), [*_IGNORED_TEXT[:, 0], *_IGNORED_TEXT[:, 0].tobytes().upper()])
_ZONE_SUFFIX = ":Zone.Identifier"  # Windows leaves one beside each downloaded file that is copied to Linux.
_MAX_LINK_DEPTH = 40


def scan_tar(descriptor: int, shard_name: str) -> Index:
    """Index an uncompressed tar. Samples come in the order of their first members."""
    tar_size = os.fstat(descriptor).st_size
    entries = list_entries(descriptor, shard_name, tar_size)
    table, text = entries.table, entries.text
    ends = entries.starts + table[:, NAME_SIZE]
    key_starts, dots = _split_names(text, entries.starts, ends)
    members = np.flatnonzero((dots >= 0) & (table[:, KIND] != OTHER))
    if (table[members, KIND] != FILE).any():
        members = _follow_links(entries, members, shard_name)

    while True:
        suffix_ids, first_indexes = assign_string_ids(text, dots[members] + 1, ends[members])
        check_suffix_count(len(first_indexes), f"Shard {shard_name}")
        suffixes = [decode_name(text[dots[entry] + 1 : ends[entry]]) for entry in members[first_indexes]]
        if not any(is_zone_file := [suffix.endswith(_ZONE_SUFFIX) for suffix in suffixes]):
            break
        members = members[~np.array(is_zone_file)[suffix_ids]]

    samples, first_indexes = assign_string_ids(text, key_starts[members], dots[members])
    if len(archives := table[members, ARCHIVE]) and archives[0] != archives[-1]:
        # Tars that were joined with `cat` may use the same keys, as two shards may.
        pairs = np.stack([archives, samples], axis=1)
        _, first_indexes, samples = np.unique(pairs, axis=0, return_index=True, return_inverse=True)
        first_indexes, samples = np.sort(first_indexes), np.argsort(np.argsort(first_indexes))[samples]
    fields = np.unique([field_name(suffix) for suffix in suffixes], return_inverse=True)[1]
    sort_keys = samples * len(suffixes) + fields[suffix_ids]
    order = np.argsort(sort_keys, kind="stable")
    if len(repeats := np.flatnonzero(np.diff(sort_keys[order]) == 0)):
        raise _create_duplicate_error(entries, members[order[repeats[0] :][:2]], dots, shard_name)

    first_members, members = members[first_indexes], members[order]
    return Index(
        metadata={"suffixes": suffixes, "tar_size": tar_size},
        key_bounds=_compute_bounds(dots[first_members] - entries.starts[first_members] + 1),
        member_bounds=_compute_bounds(np.bincount(samples)),
        offsets=table[members, OFFSET],
        sizes=table[members, SIZE],
        suffix_ids=suffix_ids[order].astype(np.uint16),
        keys=join_terminated(text, entries.starts[first_members], dots[first_members]),
    )


def _compute_bounds(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths)])


def _create_duplicate_error(entries: Entries, pair: np.ndarray, dots: np.ndarray, shard_name: str) -> DataError:
    first, second = map(entries.get_name, pair)
    key = decode_name(entries.text[entries.starts[pair[0]] : dots[pair[0]]])
    description = f"{first!r} twice" if first == second else f"both {first!r} and {second!r}"
    field = field_name(first[len(key) + 1 :])
    return DataError(f"Shard {shard_name} holds {description}, so key {key!r} has two values for field {field!r}.")


def _normalize_path(path: str) -> str:
    return posixpath.normpath(path).lstrip("/")


def _follow_links(entries: Entries, members: np.ndarray, shard_name: str) -> np.ndarray:
    """Give the links among `members` their targets' bytes, and leave out those that lead to directories."""
    table = entries.table
    paths = [_normalize_path(entries.get_name(entry)) for entry in range(len(table))]
    entry_by_path = {
        (archive, paths[entry]): entry
        for entry, (archive, kind) in enumerate(table[:, [ARCHIVE, KIND]].tolist())
        # GNU tar stores a file that it meets again as a hard link to its own name.
        if kind != HARD_LINK or _normalize_path(entries.get_link_target(entry)) != paths[entry]
    }
    directories = {
        "/".join(parts[:depth]) for path in paths for parts in [path.split("/")] for depth in range(len(parts))
    }

    def resolve_path(archive: int, path: str) -> str | None:
        """The path without links. None if it leaves the tar or has a cycle."""
        resolved: list[str] = []
        remaining, depth = path.split("/")[::-1], 0
        while remaining:
            part = remaining.pop()
            if part == "..":
                if not resolved:
                    return None
                resolved.pop()
            elif part not in ("", "."):
                resolved.append(part)
                entry = entry_by_path.get((archive, "/".join(resolved)))
                if entry is None or table[entry, KIND] in (FILE, OTHER):
                    continue
                target, hard, depth = entries.get_link_target(entry), table[entry, KIND] == HARD_LINK, depth + 1
                if depth > _MAX_LINK_DEPTH or (target.startswith("/") and not hard):
                    return None
                resolved = [] if hard else resolved[:-1]
                remaining += target.split("/")[::-1]
        return "/".join(resolved)

    directory_links = []
    for link in members[table[members, KIND] != FILE].tolist():
        path = resolve_path(archive := int(table[link, ARCHIVE]), paths[link])
        entry = None if path is None else entry_by_path.get((archive, path))
        if entry is not None and table[entry, KIND] == FILE:
            table[link, OFFSET], table[link, SIZE] = table[entry, OFFSET], table[entry, SIZE]
        elif entry is not None or path in directories:
            directory_links.append(link)
        else:
            raise DataError(
                f"Shard {shard_name}: {entries.get_name(link)!r} is a link to "
                f"{entries.get_link_target(link)!r}, which is not a file in the shard. "
                "Write the shard with `tar --dereference`."
            )
    return np.setdiff1d(members, np.array(directory_links, np.int64))


@kernel(boolean(readonly(uint8), int64, int64))
def _is_ignored(text: np.ndarray, start: int, end: int) -> bool:
    for word in range(len(_IGNORED_SIZES)):
        if _IGNORED_SIZES[word] == end - start:
            matched = 0
            while matched < end - start and text[start + matched] | 32 == _IGNORED_TEXT[word, matched] | 32:
                matched += 1
            if matched == end - start:
                return True
    return False


@kernel(types.UniTuple(int64[::1], 2)(readonly(uint8), readonly(int64), readonly(int64)))
def _split_names(text: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each name starts after any "./", and where its base name's first dot is: -1 if it is not a sample's."""
    key_starts, dots = np.empty(len(starts), np.int64), np.empty(len(starts), np.int64)
    for entry in range(len(starts)):
        start, end = starts[entry], ends[entry]
        while end - start > 2 and text[start] == ord(".") and text[start + 1] == ord("/"):
            start += 2
        part, dot, ignored = start, -1, False
        for index in range(start, end):
            if text[index] == ord("/"):
                ignored |= _IGNORED_INITIALS[text[part]] and _is_ignored(text, part, index)
                part, dot = index + 1, -1
            elif text[index] == ord(".") and dot < 0:
                dot = index
        if dot <= part or ignored or (_IGNORED_INITIALS[text[part]] and _is_ignored(text, part, end)):
            dot = -1
        key_starts[entry], dots[entry] = start, dot
    return key_starts, dots
