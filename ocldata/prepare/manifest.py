"""`prepared.json`, which records a dataset directory's contents and whether they are complete."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

FILE_NAME = "prepared.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Manifest:
    dataset: str
    complete: bool
    limit: int | None
    source: str
    """A fingerprint."""
    counts: dict[str, int]
    classes: list[str]
    files: dict[str, int]
    """The size of every other file in the directory."""
    mask_encoding: str | None = None
    """For `ocldata prepare folder`: the result of `detect_mask_encoding`."""
    overrides: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, directory: Path) -> Self | None:
        """None for a directory that `ocldata prepare` did not write, or wrote in a format that this version lacks."""
        try:
            entries = dict(json.loads((directory / FILE_NAME).read_bytes()))
            return cls(**entries) if entries.pop("format", None) == FORMAT_VERSION else None
        except OSError, ValueError, TypeError:
            return None

    def write(self, directory: Path) -> None:
        text = json.dumps({"format": FORMAT_VERSION, **asdict(self)}, indent=1)
        (directory / FILE_NAME).write_text(text + "\n", encoding="utf-8")

    def format_summary(self) -> str:
        counts = ", ".join(f"{count:,} {split}" for split, count in self.counts.items())
        if self.dataset == "scenes":
            return f"generated scenes, not the real CLEVR ({counts})"
        return f"{self.dataset} ({counts})" if self.complete else f"only a part of {self.dataset} ({counts})"


def list_file_sizes(directory: Path) -> dict[str, int]:
    paths = sorted(path for path in directory.rglob("*") if not path.is_dir() and path != directory / FILE_NAME)
    return {path.relative_to(directory).as_posix(): path.lstat().st_size for path in paths}
