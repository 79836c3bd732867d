"""Resolution of keys to the rows of a side table."""

import logging
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from ocldata.errors import DataError, import_extra
from ocldata.sources.base import Source
from ocldata.sources.codecs import IMAGE_EXTENSIONS
from ocldata.sources.shards.strings import hash_strings
lazy from ocldata.sources.arrow import ArrowSource

log = logging.getLogger(__name__)

KeyReader = Callable[[np.ndarray], list[str]]

_CHUNK_ROWS = 2**16
# Only known extensions, so that the key "john" does not match "john.smith".
_OTHER_EXTENSIONS = (
    "mp4 m4v mov mkv webm avi mpg mpeg flv wmv wav flac mp3 ogg opus m4a aac npy npz pt pth pkl h5 hdf5 mat bin txt"
    " json xml pdf dcm nii exr heic ply pcd obj off las laz"
)
_EXTENSION = rf"(?i)\.({'|'.join([*IMAGE_EXTENSIONS, *_OTHER_EXTENSIONS.split()])})(\.gz)?$"


def match_keys(
    source: Source,
    side: Source,
    *,
    required: bool = True,
    read_keys: KeyReader | None = None,
    read_side_keys: KeyReader | None = None,
    column: str | None = None,
) -> np.ndarray:
    """Return the row of `side` for each row of `source`, or -1 where it has none.

    Equal keys match. Of the remaining keys, a file name matches the same name without its extension.
    Then the same is tried with keys whose backslashes are slashes, and then also with whitespace and Unicode form
    normalized.

    Args:
        source: The samples.
        side: The table or shards to join.
        required: Whether a key that `side` lacks raises `DataError`.
        read_keys, read_side_keys: The keys of given rows. They default to `get_keys` of `source` and of `side`.
        column: A field of `source` that is matched in place of its keys. Its values may repeat.
    """
    import_extra("pyarrow", "arrow")
    keys, side_keys = _collect_keys(source, read_keys, column), _collect_keys(side, read_side_keys)
    side_rows, is_unclaimed = np.full(len(source), -1, np.int64), np.ones(len(side), bool)
    for attempt, (candidates, side_candidates) in enumerate(_iterate_spellings(keys, side_keys)):
        rows, free_rows = np.flatnonzero(side_rows < 0), np.flatnonzero(is_unclaimed)
        all_ids = _assign_ids(pa.concat_arrays([candidates.take(rows), side_candidates.take(free_rows)]))
        (ids, side_ids), id_count = np.split(all_ids, [len(rows)]), 2 * len(all_ids)
        # Two file names with one stem are a repeated key only if a sample has that stem as its key.
        is_used = np.bincount(ids, minlength=id_count)[side_ids] > 0 if attempt else slice(None)
        _check_unique(side, side_candidates, free_rows[is_used], side_ids[is_used])
        if not attempt and column is None:
            _check_unique(source, keys, rows, ids)
        row_by_id = np.full(id_count, -1)
        row_by_id[side_ids] = free_rows
        side_rows[rows] = row_by_id[ids]
        if column is None:
            is_unclaimed[side_rows[side_rows >= 0]] = False
        if side_rows.min() >= 0 or not is_unclaimed.any():
            break
    if len(rows := np.flatnonzero(side_rows < 0)) and (required or len(rows) == len(source)):
        row = int(rows[0])
        message = (
            f"{len(rows)} of {len(source)} samples have no row to join, such as the key {_format_key(keys[row])}"
            f" ({source.describe_row(row)}). Keys are compared as text; the first to join is"
            f" {_format_key(side_keys[0])} ({side.describe_row(0)})."
        )
        if required:
            raise DataError(f"{message} To keep such samples, set required: false.")
        log.warning("%s", message)
    return side_rows


def _iterate_spellings(keys: Any, side_keys: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the forms in which the keys of both sides are compared, in order of precedence."""
    yield from _iterate_file_name_forms(keys, side_keys)
    for normalize in (partial(pc.replace_substring, pattern="\\", replacement="/"), _normalize_keys):
        normalized, side_normalized = normalize(keys), normalize(side_keys)
        if not (normalized.equals(keys) and side_normalized.equals(side_keys)):
            keys, side_keys = normalized, side_normalized
            yield from _iterate_file_name_forms(keys, side_keys)


def _normalize_keys(keys: Any) -> Any:
    """Compose accents, which macOS decomposes, replace whitespace by spaces, and trim each component of a path."""
    is_selected = pc.match_substring_regex(keys, "[^ -~]|(^|/) | (/|$)")
    names = (unicodedata.normalize("NFC", os.fsdecode(key)) for key in keys.filter(is_selected).to_pylist())
    trimmed = ("/".join(map(str.strip, re.sub(r"\s", " ", name).split("/"))) for name in names)
    return pc.replace_with_mask(keys, is_selected, pa.array(map(os.fsencode, trimmed), keys.type))


def _iterate_file_name_forms(keys: Any, side_keys: Any) -> Iterator[tuple[Any, Any]]:
    yield keys, side_keys
    side_names = _remove_current_directory(side_keys)
    side_stems = _remove_extensions(side_names)
    yield keys, side_stems
    # The keys of a directory's files have their dots escaped.
    names = pc.replace_substring(pc.replace_substring_regex(keys, "%2E|%_", "."), "%25", "%")
    if not (names := _remove_current_directory(names)).equals(keys) or not side_names.equals(side_keys):
        yield names, side_names
        yield names, side_stems
    yield _remove_extensions(names), side_names


def _remove_current_directory(names: Any) -> Any:
    return pc.replace_substring_regex(names, r"^\./", "") if pc.starts_with(names, "./").true_count else names


def _remove_extensions(names: Any) -> Any:
    """Most tables have one extension throughout. Slicing it off is ten times as fast as the regex."""
    match = re.search(_EXTENSION.encode(), names[0].as_py())
    if match and not pc.ends_with(names, match[0]).false_count:
        return pc.binary_slice(names, 0, -len(match[0]))
    return pc.replace_substring_regex(names, _EXTENSION, "")


def _collect_keys(source: Source, read_keys: KeyReader | None, column: str | None = None) -> Any:
    """Return all keys as one binary array."""
    if read_keys is None and isinstance(source, ArrowSource):
        return source.get_key_array(column)
    if column is not None:
        read_keys = partial(source.read_join_keys, field=column)
    row_count, chunks = len(source), []
    for start in range(0, row_count, _CHUNK_ROWS):
        keys = (read_keys or source.get_keys)(np.arange(start, min(start + _CHUNK_ROWS, row_count)))
        try:
            chunks.append(pa.array(keys, pa.large_binary()))
        except UnicodeEncodeError:  # A file name that is not UTF-8.
            chunks.append(pa.array(map(os.fsencode, keys), pa.large_binary()))
    return pa.chunked_array(chunks, pa.large_binary()).combine_chunks()


def _assign_ids(keys: Any) -> np.ndarray:
    """Return ids below `2 * len(keys)` that are equal where the keys are.

    `assign_string_ids` and `dictionary_encode` wait for one cache miss after another. So this hash table is filled at
    once, and only the keys that collide in it are encoded.
    """
    _, offsets, text = keys.buffers()
    bounds, table = np.frombuffer(offsets, np.int64, len(keys) + 1), np.empty(4 * len(keys), np.int32)
    slots = (hash_strings(np.frombuffer(text, np.uint8), bounds[:-1], bounds[1:]) % len(table)).view(np.int64)
    table[slots] = np.arange(len(keys))
    ids = table[slots]
    collisions = np.flatnonzero(pc.not_equal(keys, keys.take(ids)))
    ids[collisions] = len(keys) + keys.take(collisions).dictionary_encode().indices.to_numpy()
    return ids


def _check_unique(source: Source, keys: Any, rows: np.ndarray, ids: np.ndarray) -> None:
    """Raise if two of `rows` have the same value in `ids`."""
    for repeated_id in np.flatnonzero(np.bincount(ids) > 1)[:1]:
        first, second = rows[ids == repeated_id][:2].tolist()
        raise DataError(
            f"The key {_format_key(keys[first])} is repeated, in {source.describe_row(first)} and in"
            f" {source.describe_row(second)}. A join needs unique keys."
        )


def _format_key(key: Any) -> str:
    return repr(os.fsdecode(key.as_py()))
