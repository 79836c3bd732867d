"""The samples of a directory as arrays. Each call lists the files, and the layout of a known listing is cached."""

import json
import os
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ocldata.errors import DataError
from ocldata.io.cache_directory import CacheDirectory, DiskBudget
from ocldata.io.storage import atomic_write, get_cache_directory
from ocldata.sources.directory.files import FileSnapshot, StringTable
from ocldata.sources.directory.holdout import hold_out_validation
from ocldata.sources.directory.layout import SampleFiles, resolve_layout
from ocldata.sources.directory.names import FIELD_BY_EXTENSION, METADATA_NAMES, get_extension
from ocldata.sources.directory.walk import DirectoryListing, walk_directory
from ocldata.sources.shards.shard import compute_digest

EXTENSIONS = tuple(FIELD_BY_EXTENSION)
_MIN_CACHED_FILES = 1000  # Resolving fewer takes milliseconds.
_OPTION_HINT = "\nIn a datamodule, --layout and --mask-layout are `layout` and `mask_layout`: a pattern or a list."


class DirectorySelection(NamedTuple):
    """Where the files are. All paths are absolute.

    Args:
        roots: Either `{"": root}`, or a directory for each split, by the prefix that it gets in paths: "train/".
        layout, mask_layout: As in `resolve_layout`.
        mask_directory: A separate directory of masks.
    """

    roots: dict[str, str]
    layout: tuple[str, ...] = ()
    mask_layout: tuple[str, ...] = ()
    mask_directory: str | None = None


class SplitIndex(NamedTuple):
    """One row for each sample. The first three arrays are the text of a `StringTable`."""

    keys: np.ndarray
    paths: np.ndarray
    mask_paths: np.ndarray  # Of the rows in `has_mask` only.
    has_mask: np.ndarray
    labels: np.ndarray  # -1 without a class.
    extension_ids: np.ndarray  # Into `EXTENSIONS`.


@dataclass(frozen=True)
class DirectoryIndex:
    """What `load_directory_index` found.

    Args:
        selection: Its argument.
        directories: The absolute paths of the directories that were listed.
        splits: The samples of each non-empty split.
        classes: The class name of each label.
        metadata_paths: The absolute paths of the files in `METADATA_NAMES`.
        file_count: The result of `count_supported_files`.
        has_holdout: Whether `val` was taken from `train`.
    """

    selection: DirectorySelection
    directories: list[str]
    splits: dict[str, SplitIndex]
    classes: list[str]
    metadata_paths: list[str]
    file_count: int
    has_holdout: bool


def load_directory_index(selection: DirectorySelection, trusts_timestamps: bool = False) -> DirectoryIndex:
    """List the files, and assign them to splits, classes and masks. No file is opened.

    With `trusts_timestamps`, a cached index is returned without listing if no directory's timestamp has changed.
    That is not enough for reading samples: some file systems do not update the timestamps of directories.
    """
    path = get_cache_directory("indexes") / f"{compute_digest(selection)}.split"
    listing_tag, timestamp_tag, index = _read_index(path, selection)
    if index and trusts_timestamps and timestamp_tag == _compute_timestamp_tag(index):
        return index
    listings = _list_roots(selection)
    masks = list(walk_directory(selection.mask_directory)) if selection.mask_directory else []
    digest, file_count = xxhash.xxh3_128(), 0
    for prefix, names in chain(*listings.values(), masks):
        digest.update(os.fsencode("\0".join([prefix, *names, "/"])))
        file_count += len(names)
    if index is None or listing_tag != digest.hexdigest():
        try:
            index = _build_index(selection, listings, masks)
        except DataError as error:
            hint = _OPTION_HINT if "-layout" in str(error) else ""
            raise DataError(f"{', '.join(selection.roots.values())}: {error}{hint}") from None
    if file_count >= _MIN_CACHED_FILES:
        tags = digest.hexdigest(), _compute_timestamp_tag(index)
        if tags != (listing_tag, timestamp_tag):
            _write_index(path, tags, index)
    return index


def count_supported_files(selection: DirectorySelection) -> int:
    """Return the current number of images, videos and arrays, whether or not the layout selects them."""
    return _count_supported(_list_roots(selection))


def _list_roots(selection: DirectorySelection) -> dict[str, list[DirectoryListing]]:
    return {root: list(walk_directory(directory)) for root, directory in selection.roots.items()}


def _count_supported(listings: Mapping[str, list[DirectoryListing]]) -> int:
    names = (name for listing in listings.values() for _, names in listing for name in names)
    return sum(get_extension(name) in FIELD_BY_EXTENSION and not name.startswith(".") for name in names)


def _map_locations(root: str, directory: str, listing: list[DirectoryListing]) -> dict[str, str]:
    """Map each path, as the layout rules see it, to its absolute path."""
    return {root + prefix + name: f"{directory}/{prefix}{name}" for prefix, names in listing for name in names}


def _build_index(
    selection: DirectorySelection, listings: Mapping[str, list[DirectoryListing]], masks: list[DirectoryListing]
) -> DirectoryIndex:
    locations: dict[str, str] = {}
    for root, listing in listings.items():
        locations |= _map_locations(root, selection.roots[root], listing)
    external = _map_locations("", selection.mask_directory, masks) if selection.mask_directory else None
    if mask_locations := set((external or {}).values()):  # The directory of masks may be inside a root.
        locations = {path: location for path, location in locations.items() if location not in mask_locations}
    layout = resolve_layout(locations, layout=selection.layout, mask_layout=selection.mask_layout, mask_paths=external)
    splits = hold_out_validation(layout.splits, "train", "val") if "" in selection.roots else layout.splits
    metadata = [path for path in layout.skipped_paths if path.rpartition("/")[2].lower() in METADATA_NAMES]
    indexes = {split: _index_split(rows, locations, external or locations) for split, rows in splits.items() if rows}
    walked = [*zip(selection.roots.values(), listings.values(), strict=True), (selection.mask_directory, masks)]
    return DirectoryIndex(
        selection,
        [f"{directory}/{prefix}" for directory, listing in walked for prefix, _ in listing],
        indexes,
        layout.classes,
        [locations[path] for path in metadata],
        _count_supported(listings),
        has_holdout="val" in indexes and "val" not in layout.splits,
    )


def _index_split(samples: Sequence[SampleFiles], locations: Mapping[str, str], masks: Mapping[str, str]) -> SplitIndex:
    id_by_extension = {extension: index for index, extension in enumerate(EXTENSIONS)}
    return SplitIndex(
        StringTable.from_strings(sample.key for sample in samples).text,
        StringTable.from_strings(locations[sample.path] for sample in samples).text,
        StringTable.from_strings(masks[sample.mask_path] for sample in samples if sample.mask_path).text,
        np.array([sample.mask_path is not None for sample in samples]),
        np.array([-1 if sample.label is None else sample.label for sample in samples], "<i8"),
        np.array([id_by_extension[get_extension(sample.path)] for sample in samples], np.uint8),
    )


def _compute_timestamp_tag(index: DirectoryIndex) -> str:
    snapshot = FileSnapshot(StringTable.from_strings(index.directories), has_stable_inodes=False)
    return xxhash.xxh3_128_hexdigest(snapshot.versions.tobytes())


@cache
def _compute_code_version() -> str:
    """Other layout rules invalidate the cached indexes."""
    return compute_digest(EXTENSIONS, [path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("*.py"))])


def _read_index(path: Path, selection: DirectorySelection) -> tuple[str, str, DirectoryIndex | None]:
    """Return the tags of the listing and of the timestamps, and the index, if there is a usable one."""
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), path.open("rb") as file:
        arrays = np.load(file)
        code_version, listing_tag, timestamp_tag, attributes = json.loads(arrays["header"].tobytes())
        if code_version == _compute_code_version():
            os.utime(path)
            attributes["splits"] = {
                split: SplitIndex(*(arrays[f"{split}_{name}"] for name in SplitIndex._fields))
                for split in attributes["splits"]
            }
            return listing_tag, timestamp_tag, DirectoryIndex(**attributes | {"selection": selection})
    return "", "", None


def _write_index(path: Path, tags: tuple[str, str], index: DirectoryIndex) -> None:
    arrays: dict[str, Any] = {
        f"{split}_{name}": array for split, rows in index.splits.items() for name, array in rows._asdict().items()
    }
    header = [_compute_code_version(), *tags, vars(index) | {"splits": list(index.splits)}]
    arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    with suppress(OSError):  # A full disk costs time only.
        budget = DiskBudget(CacheDirectory(path.parent), "OCLDATA_INDEX_LIMIT")
        if budget.reserve(sum(array.nbytes for array in arrays.values())):
            with atomic_write(path) as file:
                np.savez(file, **arrays)
