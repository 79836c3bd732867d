"""What the name of a file or a directory says about its contents."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from ocldata.sources.codecs import IMAGE_EXTENSIONS

SPLITS = ("train", "val", "test")
SPLIT_BY_WORD = {
    **dict.fromkeys(("training", "train", "trn"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "evaluation", "eval"), "val"),
    **dict.fromkeys(("testing", "test", "tst"), "test"),
}
SPLIT_REGEX = f"(?i:{'|'.join(SPLIT_BY_WORD)})"
FIELD_BY_EXTENSION = {
    **dict.fromkeys(IMAGE_EXTENSIONS, "image"),
    **dict.fromkeys(("mp4", "m4v", "mov", "mkv", "webm", "avi"), "video"),
    **dict.fromkeys(("npy", "npz"), "array"),
}
METADATA_NAMES = ("metadata.csv", "metadata.jsonl")
IMAGE_REGEX = f"(?:{'|'.join(sorted(IMAGE_EXTENSIONS))})"
JPEG_EXTENSIONS = ("jpg", "jpeg", "jpe", "jfif")
IGNORED_NAMES = re.compile(
    r"(^|/)(\.|(__macosx|@eadir|\$recycle\.bin|system volume information|__pycache__|thumbs\.db|desktop\.ini)(/|\Z))",
    re.IGNORECASE,
)

_SAMPLE_WORDS = r"(?:jpeg)?images?|imgs?|videos|arrays"
_WEAK_SAMPLE_WORDS = r"photos?|pictures?|rgb|frames?|inputs?|originals?|raw|data"  # Also plausible as class names.
_MASK_WORDS = r"masks?|labels?|ann(?:s|ots?|otations?)?|seg(?:s|maps?|mentations?)?|trimaps?"
_MASK_WORDS += r"|gts?|(?:ground)?truths?|targets?"
_FILLER_WORDS = r"(?:data)?sets?|data|split|dir|jpe?g|png"
_ANY_WORD = f"{_SAMPLE_WORDS}|{_MASK_WORDS}|{_FILLER_WORDS}"
_WORD_BOUNDARY = re.compile(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_JOINED_SPLIT = re.compile(rf"({SPLIT_REGEX})({_ANY_WORD})")
_AFFIX = f"(?:(?P<mask>{_MASK_WORDS})|{_SAMPLE_WORDS})"
_STEM_AFFIX = re.compile(rf"(?:^|[-_. ]){_AFFIX}$|^{_AFFIX.replace('<mask>', '<prefix>')}(?:[-_. ]|(?=\d))", re.I)


class DirectoryName(NamedTuple):
    """The words of a directory's name, such as "train2017", "JPEGImages" or "val_masks"."""

    split: str | None
    other_words: tuple[str, ...]

    def contains_word(self, regex: str) -> bool:
        return any(re.fullmatch(regex, word) for word in self.other_words)

    @property
    def is_conventional(self) -> bool:
        """False for names such as "train_station", which contain a word that is not about the layout."""
        return all(re.fullmatch(_ANY_WORD, word) for word in self.other_words)

    @property
    def suggests_masks(self) -> bool:
        return self.contains_word(f"{_MASK_WORDS}|.*mask.*")

    @property
    def suggests_samples(self) -> bool:
        return self.contains_word(f"{_SAMPLE_WORDS}|{_WEAK_SAMPLE_WORDS}")

    @property
    def is_sample_directory(self) -> bool:
        return self.is_conventional and self.contains_word(_SAMPLE_WORDS) and not self.suggests_masks


def parse_directory_name(name: str) -> DirectoryName:
    words: list[str] = []
    for word in filter(None, map(str.lower, _WORD_BOUNDARY.split(name))):
        words += match.groups() if word not in SPLIT_BY_WORD and (match := _JOINED_SPLIT.fullmatch(word)) else [word]
    splits = {SPLIT_BY_WORD[word] for word in words if word in SPLIT_BY_WORD}
    if len(splits) != 1:
        return DirectoryName(None, tuple(words))
    return DirectoryName(splits.pop(), tuple(word for word in words if word not in SPLIT_BY_WORD))


def find_split_directories(siblings: Collection[str]) -> dict[str, str]:
    """Map the names that denote splits to their split. "cats_train" is one only beside the likes of "cats_test"."""
    names = {name: parsed for name in siblings if (parsed := parse_directory_name(name)).split}
    splits_by_words: dict[tuple[str, ...], set[str | None]] = {}
    for parsed in names.values():
        splits_by_words.setdefault(parsed.other_words, set()).add(parsed.split)
    return {
        name: str(parsed.split)
        for name, parsed in names.items()
        if parsed.is_conventional or len(splits_by_words[parsed.other_words]) > 1
    }


def find_path_splits(paths: Iterable[str]) -> dict[str, str | None]:
    """Map each file's path to the split of its innermost split directory, for converters of fixed formats."""
    directories = {path: path.rpartition("/")[0] for path in paths}
    components = {directory: directory.split("/") for directory in set(directories.values())}
    splits = find_split_directories({name for names in components.values() for name in names})
    innermost = {
        directory: next((splits[name] for name in reversed(names) if name in splits), None)
        for directory, names in components.items()
    }
    return {path: innermost[directory] for path, directory in directories.items()}


def remove_stem_affix(stem: str) -> tuple[str, bool]:
    """Remove an affix such as "_mask" or "img_". Returns the rest, and whether the affix denotes a mask."""
    if match := _STEM_AFFIX.search(stem):
        return stem[: match.start()] + stem[match.end() :], bool(match["mask"] or match["prefix"])
    return stem, False


def get_extension(path: str) -> str:
    _, dot, extension = path.rpartition(".")
    return extension.lower() if dot else ""


def get_member_suffix(extension: str) -> str:
    """Return the suffix that selects the field and the codec of a sample's file: "image.jpg" for "jpg"."""
    return f"{FIELD_BY_EXTENSION[extension]}.{extension}"


def escape_key(path: str) -> str:
    """Return a key that is unique to `path`. Keys cannot contain dots, so "v1.2" is percent-encoded as "v1%2E2"."""
    return re.sub(r"[%.\udc80-\udcff]", lambda match: f"%{ord(match[0]) & 0xFF:02X}", path)
