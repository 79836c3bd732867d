"""Explicit layouts: patterns such as "{split}/images/{class}", "val=holdout" or "{split}/*_labelIds.png"."""

import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from ocldata.errors import ConfigError, DataError
from ocldata.sources.directory.names import FIELD_BY_EXTENSION, SPLIT_BY_WORD, SPLIT_REGEX, SPLITS, get_extension

_PLACEHOLDERS = {"{split}": rf"(?P<split>{SPLIT_REGEX})\d*", "{class}": "(?P<class>[^/]+)", "*": "([^/]*)"}


class Entry(NamedTuple):
    """A file with its position in the layout."""

    path: str
    split: str | None
    class_name: str | None
    directories: tuple[str, ...]
    """The directories that distinguish samples: all but wrappers, splits and the likes of `images` and `masks`."""
    stem: str


class LayoutPattern:
    """Matches the leading directories of a path, and its file name too if the pattern ends with an extension."""

    def __init__(self, text: str) -> None:
        self.split = next((split for split in SPLITS if text.startswith(f"{split}=")), None)
        pattern = text.partition("=")[2] if self.split else text
        components = [component for component in pattern.split("/") if component not in ("", ".")]
        self.file_regex = None
        if components and get_extension(components[-1]) in FIELD_BY_EXTENSION:
            prefix, wildcard, suffix = components.pop().partition("*")
            self.file_regex = re.compile(f"{re.escape(prefix)}({wildcard and '.*'}){re.escape(suffix)}", re.I | re.S)
        tokens = re.split(r"(\{\w*\}|\*)", "".join(f"{component}/" for component in components))
        if not set(tokens[1::2]) <= set(_PLACEHOLDERS) or max(map(tokens.count, ("{split}", "{class}"))) > 1:
            raise ConfigError(f"The layout pattern {text!r} may contain '*', and {{split}} and {{class}} once each.")
        self.regex = re.compile("".join(_PLACEHOLDERS.get(token) or re.escape(token) for token in tokens))

    def match_path(self, path: str) -> Entry | None:
        if not (match := self.regex.match(path)):
            return None
        *subdirectories, name = path[match.end() :].split("/")
        stem = name.rpartition(".")[0]
        if self.file_regex:
            if not (file_match := self.file_regex.fullmatch(name)):
                return None
            stem = file_match[1] or "sample"
        named, split_index = match.groupdict(), self.regex.groupindex.get("split")
        captured = [group for index, group in enumerate(match.groups(), 1) if group and index != split_index]
        split = self.split or SPLIT_BY_WORD.get(named.get("split", "").casefold())
        return Entry(path, split, named.get("class"), (*captured, *subdirectories), stem)


def match_patterns(paths: Sequence[str], patterns: Sequence[str]) -> list[Entry]:
    """Return an entry for each path that matches one of `patterns`. The first match applies."""
    compiled = list(map(LayoutPattern, patterns))
    matches = (next(filter(None, (pattern.match_path(path) for pattern in compiled)), None) for path in paths)
    return list(filter(None, matches))


def generalize_split_name(name: str) -> str:
    return re.sub(rf"{SPLIT_REGEX}\d*", "{split}", name, count=1)


def format_options(layout: str | Sequence[str], mask_layout: str | None = None) -> str:
    patterns = [layout] if isinstance(layout, str) else layout
    options = [f"--layout {shlex.quote(pattern.strip('/') or '.')}" for pattern in patterns]
    return " ".join(options + ([f"--mask-layout {shlex.quote(mask_layout.strip('/'))}"] if mask_layout else []))


def create_ambiguity_error(cause: str, readings: dict[str, str]) -> DataError:
    """`readings` maps each description to the options that select it."""
    lines = "".join(f"\n  {description}: {options}" for description, options in readings.items())
    return DataError(f"The layout is ambiguous: {cause}. Select one reading with its option:{lines}")
