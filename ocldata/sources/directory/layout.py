"""From relative paths to samples with keys, labels and masks. No file is opened."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from ocldata.errors import DataError
from ocldata.sources.directory.inference import infer_entries
from ocldata.sources.directory.names import (
    FIELD_BY_EXTENSION,
    IGNORED_NAMES,
    JPEG_EXTENSIONS,
    SPLITS,
    escape_key,
    find_split_directories,
    get_extension,
    remove_stem_affix,
)
from ocldata.sources.directory.patterns import (
    Entry,
    create_ambiguity_error,
    format_options,
    generalize_split_name,
    match_patterns,
)

_LISTED_CLASS_COUNT = 10


class SampleFiles(NamedTuple):
    """One sample. `path` and `mask_path` are among the paths that were given to `resolve_layout`."""

    key: str
    path: str
    label: int | None
    mask_path: str | None


@dataclass(frozen=True)
class DirectoryLayout:
    """The samples of a directory.

    Args:
        field: The field that holds the files: "image", "video" or "array".
        splits: The samples of each non-empty split, sorted by path. Without split directories, all are in "train".
        classes: The class name of each label.
        skipped_paths: The files that are neither samples nor their masks, apart from hidden and system files.
    """

    field: str
    splits: dict[str, list[SampleFiles]]
    classes: list[str]
    skipped_paths: list[str]

    def format_summary(self) -> str:
        lines = []
        for split, samples in self.splits.items():
            class_count = len({sample.label for sample in samples} - {None})
            mask_count = sum(sample.mask_path is not None for sample in samples)
            lines.append(f"{split}: {len(samples):,} {self.field}s, {class_count:,} classes, {mask_count:,} masks")
        names = [*map(repr, self.classes[:_LISTED_CLASS_COUNT]), *["..."] * (len(self.classes) > _LISTED_CLASS_COUNT)]
        lines.append(f"classes: {', '.join(names) or 'none'}")
        if self.skipped_paths:
            lines.append(f"skipped: {len(self.skipped_paths):,} files, such as {self.skipped_paths[0]!r}")
        return "\n".join(lines)


def resolve_layout(
    paths: Iterable[str],
    *,
    layout: Sequence[str] = (),
    mask_layout: Sequence[str] = (),
    mask_paths: Iterable[str] | None = None,
) -> DirectoryLayout:
    """Assign the files of a directory to splits, classes and masks.

    Args:
        paths: The files, relative to the directory, with "/" as the separator.
        layout: Patterns that select the samples, in place of inference from names.
        mask_layout: Patterns that select the masks, in place of inference from names.
        mask_paths: The files of a separate directory of masks, relative to that directory.

    Raises:
        DataError: If the layout is ambiguous or inconsistent.
    """
    visible = sorted(path for path in paths if not IGNORED_NAMES.search(path))
    candidates = _select_supported(visible)
    masks: list[Entry] = []
    if mask_paths is not None:
        external = _select_supported(sorted(path for path in mask_paths if not IGNORED_NAMES.search(path)))
        masks = match_patterns(external, mask_layout) if mask_layout else infer_entries(external, is_mask=True)[1]
    elif mask_layout:
        masks = match_patterns(candidates, mask_layout)
        candidates = sorted(set(candidates).difference(mask.path for mask in masks))
    has_explicit_masks = bool(mask_layout) or mask_paths is not None
    if layout:
        entries = match_patterns(candidates, layout)
    else:
        entries, inferred_masks = infer_entries(candidates, has_explicit_masks=has_explicit_masks)
        if not has_explicit_masks:
            entries, masks = (entries, inferred_masks) if inferred_masks else _separate_masks_by_name(entries)
    if not entries:
        raise DataError(
            f"There is no image, video or array {f'that matches {list(layout)}' if layout else 'in the directory'}. "
            f"It holds {', '.join(visible[:3]) or 'nothing'}{', ...' * (len(visible) > 3)}."
        )
    entries.sort()
    field = _get_common_field(entries)
    by_split = _group_by_split(entries)
    requires_masks = bool(masks) or (has_explicit_masks and list(mask_layout) != ["none"])
    mask_by_path = _pair_masks(entries, masks) if requires_masks else {}
    classes, labels = _assign_labels(by_split)
    keys = _create_keys(entries)
    splits = {
        split: [
            SampleFiles(keys[path], path, labels.get((split, class_name)), mask_by_path.get(path))
            for path, _, class_name, _, _ in split_entries
        ]
        for split, split_entries in by_split.items()
    }
    used_masks = set(mask_by_path.values() if mask_paths is None else ())
    return DirectoryLayout(
        field, splits, classes, [path for path in visible if not (path in keys or path in used_masks)]
    )


def _select_supported(paths: list[str]) -> list[str]:
    return [path for path in paths if get_extension(path) in FIELD_BY_EXTENSION]


def _get_directory(entry: Entry) -> str:
    return entry.path.rpartition("/")[0]


def _separate_masks_by_name(entries: list[Entry]) -> tuple[list[Entry], list[Entry]]:
    """Find the masks that are in their samples' directory, such as `a_mask.png` beside `a.jpg`."""
    pngs = [entry for entry in entries if get_extension(entry.path) == "png"]
    jpegs = {entry[1:]: entry for entry in entries if get_extension(entry.path) in JPEG_EXTENSIONS} if pngs else {}
    if len(pngs) > 1 and all(entry[1:] in jpegs for entry in pngs):
        pattern, extension = _format_pattern(pngs[0]), get_extension(jpegs[pngs[0][1:]].path)
        readings = {
            "the PNG files are masks": format_options(f"{pattern}/*.{extension}", f"{pattern}/*.png"),
            "they are samples": "--mask-layout none",
        }
        raise create_ambiguity_error("each PNG file has a JPEG file of the same name", readings)
    parsed = [remove_stem_affix(entry.stem) for entry in entries]
    if not any(is_mask for _, is_mask in parsed):
        return entries, []
    pairs = list(zip(entries, parsed, strict=True))
    stems_of_samples = {(_get_directory(entry), stem) for entry, (stem, is_mask) in pairs if not is_mask}
    separated: tuple[list[Entry], list[Entry]] = [], []
    for entry, (stem, is_mask) in pairs:
        is_paired = is_mask and (_get_directory(entry), stem) in stems_of_samples
        separated[is_paired and get_extension(entry.path) not in JPEG_EXTENSIONS].append(entry)
    counts = Counter((_get_directory(entry), is_mask) for entry, (_, is_mask) in pairs)
    if not separated[1] and all(counts[path, True] == counts[path, False] for path, _ in counts):
        raise DataError(
            f"Half of the files are named as masks, such as {next(e.path for e, (_, m) in pairs if m)!r}, but they are "
            "JPEGs or match no sample's name. Pair them with --layout and --mask-layout, or pass --mask-layout none."
        )
    return separated


def _format_pattern(entry: Entry) -> str:
    """Return a layout pattern for the directories of `entry`, down to its class."""
    components = entry.path.split("/")[:-1]
    splits = find_split_directories(components) if entry.split else {}
    if splits:
        index = components.index(next(iter(splits)))
        components[index] = generalize_split_name(components[index])
    if entry.class_name in components:
        index = len(components) - components[::-1].index(entry.class_name) - 1
        components[index] = "{class}"
        del components[index + 1 : index + len(entry.directories)]
    return "/".join(components)


def _get_common_field(entries: list[Entry]) -> str:
    paths = {FIELD_BY_EXTENSION[get_extension(entry.path)]: entry.path for entry in entries}
    if len(paths) > 1:
        raise DataError(
            f"{' and '.join(map(repr, paths.values()))} are of different kinds. A dataset holds images, videos or "
            "arrays: select one kind with a pattern such as --layout '{class}/*.jpg'."
        )
    return next(iter(paths))


def _group_by_split(entries: list[Entry]) -> dict[str, list[Entry]]:
    groups: dict[str | None, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(entry.split, []).append(entry)
    if None in groups and len(groups) > 1:
        inside = next(entry for entry in entries if entry.split)
        readings = {
            "files outside the splits are skipped": format_options(_format_pattern(inside)),
            "there are no splits": format_options(_format_pattern(groups[None][0])),
        }
        cause = f"{inside.path!r} is in a train, val or test directory, but {groups[None][0].path!r} is not"
        raise create_ambiguity_error(cause, readings)
    return {split or "train": groups[split] for split in (None, *SPLITS) if split in groups}


def _pair_masks(entries: list[Entry], masks: list[Entry]) -> dict[str, str]:
    """Map each sample's path to its mask's. The masks may omit the split and class directories of the samples."""
    exact: dict[tuple, Entry] = {}
    for mask in masks:
        if (extension := get_extension(mask.path)) in JPEG_EXTENSIONS:
            raise DataError(f"{mask.path!r} is a JPEG, whose compression changes a mask's ids. Use PNG or npy.")
        if FIELD_BY_EXTENSION[extension] != "image" and extension != "npy":
            raise DataError(f"{mask.path!r} cannot be a mask. Use a palette or gray image, or npy.")
        if (first := exact.setdefault((mask.split, mask.directories, mask.stem), mask)) is not mask:
            raise DataError(f"{first.path!r} and {mask.path!r} are masks of the same file: pass --mask-layout.")
    without_affix: dict[tuple, list[Entry]] = {}
    for mask in masks:
        without_affix.setdefault((mask.split, mask.directories, remove_stem_affix(mask.stem)[0]), []).append(mask)

    def find_masks(entry: Entry) -> Iterator[Entry]:
        for scope in product((entry.split, None), (entry.directories, ())):
            if mask := exact.get((*scope, entry.stem)):
                yield mask
            for stem in (entry.stem, remove_stem_affix(entry.stem)[0]):
                if len(matches := without_affix.get((*scope, stem), [])) > 1:
                    raise DataError(
                        f"{matches[0].path!r} and {matches[1].path!r} are masks of the same file: pass --mask-layout."
                    )
                yield from matches

    mask_by_path, owners = {}, dict[str, Entry]()
    for entry in entries:
        if found := next(find_masks(entry), None):
            if (owner := owners.setdefault(found.path, entry))[1:] != entry[1:]:
                raise DataError(f"{found.path!r} would be the mask of both {owner.path!r} and {entry.path!r}.")
            mask_by_path[entry.path] = found.path
    required = [entry for entry in entries if entry.split != "test"] or entries  # Test data may lack annotations.
    if unpaired := [entry.path for entry in required if entry.path not in mask_by_path]:
        raise DataError(
            f"{unpaired[0]!r} has no mask of the same name ({len(unpaired):,} of {len(required):,} files have none). "
            "Select the files with --layout and --mask-layout, or pass --mask-layout none."
        )
    return mask_by_path


def _normalize_class_name(name: str) -> str:
    return re.sub(r"[-_ ]", " ", unicodedata.normalize("NFC", name).casefold().strip())


def _assign_labels(splits: dict[str, list[Entry]]) -> tuple[list[str], dict[tuple[str, str | None], int]]:
    """Number the first split's classes in sorted order, as `ImageFolder` does. Later splits append theirs."""
    classes: list[str] = []
    labels: dict[tuple[str, str | None], int] = {}
    known: dict[str, dict[str, int]] = {}
    for split, entries in splits.items():
        examples = {entry.class_name: entry for entry in entries}
        if (unlabeled := examples.pop(None, None)) and examples:
            labeled = next(iter(examples.values()))
            readings = {
                "subdirectories are classes, and files outside them are skipped": format_options(
                    _format_pattern(labeled)
                ),
                "there are no classes": format_options(_format_pattern(unlabeled)),
            }
            raise create_ambiguity_error(f"{labeled.path!r} has a class, but {unlabeled.path!r} has none", readings)
        first_new_label = len(classes)
        for name in sorted(map(str, examples)):
            spellings = known.get(_normalize_class_name(name), {})
            label = spellings.get(unicodedata.normalize("NFC", name))
            if label is None and len(spellings) > 1:
                raise DataError(f"The class {name!r} of {split} may be any of {list(spellings)}: rename its directory.")
            if label is None and not spellings:
                if split == "test" and len(splits) > 1 and len(examples) == 1:  # As in `test/unknown`.
                    continue
                classes.append(name)
            labels[split, name] = next(iter(spellings.values()), len(classes) - 1) if label is None else label
        for label, name in enumerate(classes[first_new_label:], first_new_label):
            known.setdefault(_normalize_class_name(name), {})[unicodedata.normalize("NFC", name)] = label
    return classes, labels


def _create_keys(entries: list[Entry]) -> dict[str, str]:
    """Map each path to its key. Files that differ only in their extension have it appended."""
    stems = ["/".join(filter(None, (entry.split, *entry.directories, entry.stem))) for entry in entries]
    counts, paths = Counter(stems), dict[str, str]()
    for entry, stem in zip(entries, stems, strict=True):
        key = escape_key(stem) + (f"%_{entry.path.rpartition('.')[2]}" if counts[stem] > 1 else "")
        if key in paths:
            raise DataError(f"{paths[key]!r} and {entry.path!r} would both have the key {key!r}: rename one.")
        paths[key] = entry.path
    return {path: key for key, path in paths.items()}
