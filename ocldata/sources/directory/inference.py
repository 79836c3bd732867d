"""Infer from conventional names which directories are wrappers, splits, classes and masks."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import permutations
from typing import NamedTuple

from ocldata.sources.directory.names import (
    JPEG_EXTENSIONS,
    find_split_directories,
    get_extension,
    parse_directory_name,
    remove_stem_affix,
)
from ocldata.sources.directory.patterns import Entry, create_ambiguity_error, format_options, generalize_split_name


@dataclass(slots=True)
class _Directory:
    files: list[str] = field(default_factory=list)
    children: dict[str, _Directory] = field(default_factory=lambda: defaultdict(_Directory))

    def iterate_files(self) -> Iterator[str]:
        pending = [self]
        for directory in pending:
            yield from directory.files
            pending += directory.children.values()


class _Context(NamedTuple):
    """What the ancestors of a directory have determined."""

    path: str = ""
    pattern: str = ""
    """`path` as a layout pattern, for error messages."""
    split: str | None = None
    directories: tuple[str, ...] = ()
    is_mask: bool = False


def infer_entries(
    paths: Sequence[str], *, is_mask: bool = False, has_explicit_masks: bool = False
) -> tuple[list[Entry], list[Entry]]:
    """Return the entries in sample directories and those in mask directories, or raise if names are ambiguous."""
    root, files_by_directory = _Directory(), defaultdict(list)
    for path in paths:
        files_by_directory[path.rpartition("/")[0]].append(path)
    for path, files in files_by_directory.items():
        directory = root
        for name in filter(None, path.split("/")):
            directory = directory.children[name]
        directory.files = files

    groups: dict[tuple[bool, str | None], list[tuple[_Context, list[str]]]] = defaultdict(list)
    pending = [(root, _Context(is_mask=is_mask))]
    for directory, context in pending:
        if directory.files:
            groups[context.is_mask, context.split].append((context, directory.files))
        if directory.children:
            pending += _visit_children(directory, context, has_explicit_masks)

    top_names = ({name for context, _ in group for name in context.directories[:1]} for group in groups.values())
    class_names = {name.casefold() for names in top_names if len(names) > 1 for name in names}
    entries: tuple[list[Entry], list[Entry]] = [], []
    for (holds_masks, split), group in groups.items():
        depth = _count_wrappers([context.directories for context, _ in group], class_names)
        for context, files in group:
            names, start = context.directories[depth:], len(context.path)
            class_name = names[0] if names else None
            entries[holds_masks].extend(
                Entry(path, split, class_name, names, path[start : path.rindex(".")]) for path in files
            )
    return entries


def _count_wrappers(directories: list[tuple[str, ...]], class_names: set[str]) -> int:
    """Count the leading levels of one split that consist of a single directory, which is no class in another split."""
    depth, maximum = 0, min(map(len, directories)) - 1
    while depth < maximum and len(names := {names[depth] for names in directories}) == 1:
        if names.pop().casefold() in class_names:
            break
        depth += 1
    return depth


def _visit_children(
    directory: _Directory, context: _Context, has_explicit_masks: bool
) -> Iterator[tuple[_Directory, _Context]]:
    masks = _find_mask_directories(directory, context)
    if not (masks or has_explicit_masks or context.is_mask):
        _check_unnamed_masks(directory, context)
    splits = _find_splits(directory, context, masks)
    samples = _find_sample_directories(directory, context, masks, splits)
    _check_unique_roles(directory, context, splits, set() if has_explicit_masks else masks)
    is_only_child = len(directory.children) == 1 and not directory.files
    for name, child in directory.children.items():
        is_wrapper = is_only_child and child.children and not (context.directories or context.split or context.is_mask)
        component, directories = name, context.directories
        if name in splits:
            component = generalize_split_name(name)
        elif not (name in masks or name in samples or is_wrapper):
            component, directories = "*" if directories else "{class}", (*directories, name)
            if len(directory.children) > 1 and re.search(r"\{class\}.*\{split\}", context.pattern):
                readings = {
                    "classes are above the splits": format_options(context.pattern),
                    "classes are below the splits": format_options(context.pattern.replace("{class}", "*") + "{class}"),
                }
                raise create_ambiguity_error(f"{context.path + name!r} has two levels that may be classes", readings)
        path, pattern = f"{context.path}{name}/", f"{context.pattern}{component}/"
        split, is_mask = splits.get(name, context.split), context.is_mask or name in masks
        yield child, _Context(path, pattern, split, directories, is_mask)


def _get_class_pattern(context: _Context) -> str:
    """The pattern under which the children of a directory have no special meaning."""
    return context.pattern if context.directories else context.pattern + "{class}"


def _get_split_pattern(directory: _Directory, context: _Context, name: str) -> str:
    child = directory.children[name]
    has_classes = len(child.children) > 1 and not context.directories
    if has_classes and any(parse_directory_name(name).is_sample_directory for name in child.children):
        has_classes = False
    return context.pattern.replace("{split}", "*") + generalize_split_name(name) + "/{class}" * has_classes


def _find_mask_directories(directory: _Directory, context: _Context) -> set[str]:
    """A name such as `masks` denotes masks only where there are samples for them. Otherwise it is a class."""
    children = directory.children
    candidates = {name for name in children if parse_directory_name(name).suggests_masks}
    others = [name for name in children if name not in candidates]
    if not candidates or context.is_mask:
        return set() if others or len(candidates) > 1 else candidates
    if directory.files or any(parse_directory_name(name).is_sample_directory for name in others):
        return candidates
    if others and len(find_split_directories(others)) == len(others):
        return candidates
    files = [path for name in candidates for path in children[name].iterate_files()]
    has_jpegs = any(get_extension(path) in JPEG_EXTENSIONS for path in files)
    if any(parse_directory_name(name).suggests_samples for name in others) and (len(others) == 1 or not has_jpegs):
        return candidates
    if has_jpegs or not others:
        return set()
    if any(children[name].children.keys() & set(others) for name in candidates):
        return candidates
    stems = [_get_pairing_stem(path) for name in others for path in children[name].iterate_files()]
    if set(stems).isdisjoint(map(_get_pairing_stem, files)):
        return set()
    if len(others) > 1 and len(set(stems)) < len(stems):  # Each class numbers its files, so they are not pairs.
        return set()
    name, sample_pattern = min(candidates), context.pattern + others[0]
    readings = {
        "it is a class": format_options(_get_class_pattern(context)),
        "it holds masks": format_options(
            sample_pattern if len(others) == 1 else _get_class_pattern(context), context.pattern + name
        ),
    }
    raise create_ambiguity_error(
        f"{context.path + name!r} has the file names of {context.path + others[0]!r}", readings
    )


def _check_unnamed_masks(directory: _Directory, context: _Context) -> None:
    """Refuse the likes of `photos` beside `mattes`: two directories with the same stems, of which one is lossless."""
    if len(directory.children) != 2 or find_split_directories(directory.children):
        return
    files = {name: list(child.iterate_files()) for name, child in directory.children.items()}
    is_lossy = {name: any(get_extension(path) in JPEG_EXTENSIONS for path in paths) for name, paths in files.items()}
    for name, other in permutations(files):
        if is_lossy[other] or not (is_lossy[name] or parse_directory_name(name).suggests_samples):
            continue
        if sorted(map(_get_pairing_stem, files[name])) == sorted(map(_get_pairing_stem, files[other])):
            readings = {
                "they are classes": format_options(_get_class_pattern(context)),
                f"{other!r} holds masks": format_options(context.pattern + name, context.pattern + other),
            }
            cause = f"{context.path + other!r} has the file names of {context.path + name!r}"
            raise create_ambiguity_error(cause, readings)


def _get_pairing_stem(path: str) -> str:
    return remove_stem_affix(path.rpartition("/")[2].rpartition(".")[0])[0]


def _find_splits(directory: _Directory, context: _Context, masks: set[str]) -> dict[str, str]:
    splits = find_split_directories(directory.children)
    others = [name for name in directory.children if name not in splits and name not in masks]
    if not splits and not context.split:
        _check_split_words(directory, context, others)
    if not splits or (others and (context.split or (context.directories and len(splits) == 1))):
        return {}  # Here "train" is a vehicle.
    name = min(splits)
    if context.split and set(splits.values()) != {context.split}:
        cause = f"{context.path + name!r} is named as a split, inside the {context.split} split"
        readings = {
            "the inner directories are the splits": format_options(_get_split_pattern(directory, context, name)),
            "they are classes": format_options(_get_class_pattern(context)),
        }
    elif others and not context.split:
        cause = f"{context.path + name!r} is named as a split, but {context.path + others[0]!r} is not"
        readings = {
            f"{name!r} is a split and {others[0]!r} is skipped": format_options(
                _get_split_pattern(directory, context, name)
            ),
            "there are no splits, only classes": format_options(_get_class_pattern(context)),
        }
    else:
        return splits
    raise create_ambiguity_error(cause, readings)


def _check_split_words(directory: _Directory, context: _Context, names: list[str]) -> None:
    """Refuse the likes of `cars_train` beside `holdout_test`: every name has a split's word, and they differ."""
    names_by_split = {parse_directory_name(name).split: name for name in sorted(names)}
    if len(names_by_split) > 1 and None not in names_by_split:
        patterns = [
            f"{split}={context.pattern}{name}" + "/{class}" * (len(directory.children[name].children) > 1)
            for split, name in names_by_split.items()
        ]
        readings = {
            "they are splits": format_options(patterns),
            "they are classes": format_options(_get_class_pattern(context)),
        }
        first, second, *_ = (context.path + name for name in names_by_split.values())
        raise create_ambiguity_error(f"{first!r} and {second!r} have the words of different splits", readings)


def _find_sample_directories(
    directory: _Directory, context: _Context, masks: set[str], splits: dict[str, str]
) -> set[str]:
    """Find the likes of `images`, which say what their files are and not which class they have."""
    names = {name: parse_directory_name(name) for name in directory.children.keys() - masks - splits.keys()}
    if context.directories and not masks:
        return set()
    samples = {
        name for name, parsed in names.items() if (parsed.suggests_samples if masks else parsed.is_sample_directory)
    }
    if samples and len(names) > 1:
        name = min(samples)
        other = min(names.keys() - {name})
        own, role = context.pattern + name, "is skipped" if masks else "holds their masks"
        readings = {
            "they are classes": format_options(_get_class_pattern(context)),
            f"{name!r} holds the samples and {other!r} {role}": format_options(
                own, context.pattern + min(masks, default=other)
            ),
        }
        if not masks:
            readings[f"{other!r} is skipped"] = format_options(own)
        raise create_ambiguity_error(f"{context.path + name!r} is beside {context.path + other!r}", readings)
    return samples


def _check_unique_roles(directory: _Directory, context: _Context, splits: dict[str, str], masks: set[str]) -> None:
    """Refuse siblings with the same meaning, such as `val` and `dev`, or two directories of masks."""
    names_by_role: dict[tuple[str | None, bool], str] = {}
    for name in sorted(masks | {name for name in splits if not parse_directory_name(name).suggests_masks}):
        if (first := names_by_role.setdefault((splits.get(name), name in masks), name)) == name:
            continue
        readings = {}
        for choice in (first, name):
            if name in masks:
                nested = find_split_directories(directory.children[choice].children)
                pattern = context.pattern + (generalize_split_name(choice) if choice in splits else choice)
                options = format_options([], pattern + (f"/{generalize_split_name(min(nested))}" if nested else ""))
            else:
                chosen = {split: other for other, split in splits.items()} | {splits[name]: choice}
                suffix = "/{class}" if _get_split_pattern(directory, context, choice).endswith("{class}") else ""
                options = format_options(
                    [f"{split}={context.pattern}{other}{suffix}" for split, other in chosen.items()]
                )
            readings[f"use {choice!r}"] = options
        meaning = "masks" if name in masks else f"the {splits[name]} split"
        raise create_ambiguity_error(
            f"{context.path + first!r} and {context.path + name!r} are both {meaning}", readings
        )
