"""Write samples as numbered tar shards."""

import os
import re
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from ocldata.errors import ConfigError, DataError
from ocldata.prepare.staging import stage_directory
from ocldata.prepare.tar_blocks import create_archive_trailer, create_member_blocks
from ocldata.sources.codecs import encode, field_name
from ocldata.sources.shards import publish_index
from ocldata.sources.shards.index import Index

Sample = Mapping[str, Any]

_VALID_KEY = re.compile(r"([^/.\0][^/\0]*/)*[^/.\0]+")


class PackedSample(NamedTuple):
    """A sample as tar blocks."""

    key: str
    blocks: list[bytes]
    size: int
    """The size of the values in bytes, without headers and padding."""


def encode_sample(sample: Sample) -> dict[str, Any]:
    """Encode each value by its name's extensions. What is encoded already stays as it is."""
    encoded = {}
    for name, value in sample.items():
        try:
            encoded[name] = value if name == "__key__" else encode(name, value)
        except Exception as error:  # Pillow, pickle and torch each refuse a value with their own kinds of error.
            raise DataError(f"Cannot store field '{name}' of sample '{sample.get('__key__')}': {error}") from error
    return encoded


def pack_sample(sample: Sample) -> PackedSample:
    if not _VALID_KEY.fullmatch(key := str(sample["__key__"])):
        raise DataError(f"'{key}' cannot be a key: it must be a relative path whose last part has no dot.")
    if message := _find_suffix_error(suffixes := tuple(sorted(str(name) for name in sample if name != "__key__"))):
        raise DataError(f"Sample '{key}' {message}")
    values, blocks, size = encode_sample(sample), list[bytes](), 0
    for suffix in suffixes:
        blocks += create_member_blocks(f"{key}.{suffix}", values[suffix])
        size += len(values[suffix])
    return PackedSample(key, blocks, size)


@lru_cache
def _find_suffix_error(suffixes: tuple[str, ...]) -> str | None:
    if not suffixes:
        return "has no fields."
    if invalid := [suffix for suffix in suffixes if not re.fullmatch(r"[^/.\0][^/\0]*", suffix)]:
        return f"has '{invalid[0]}', which cannot end a file name. Use one like 'image.png'."
    if len(set(map(field_name, suffixes))) < len(suffixes):
        return f"stores a field twice: {', '.join(suffixes)}."
    return None


class ShardWriter:
    """Writes one split as `directory/shard-NNNNNN.tar`, each with its index.

    The directory appears when the `with` block ends without an error, and must not hold anything before.
    The same samples always give the same bytes.

        with ShardWriter("data/mine/train") as writer:
            writer.write({"__key__": "0", "image.png": image, "mask.npy.gz": mask, "label.cls": 3})

    Args:
        folder: The directory of the split.
        max_bytes: A shard is closed once its values have this size.
        max_samples: A shard is closed once it has this many samples.
    """

    def __init__(self, folder: str | os.PathLike, *, max_bytes: int = 256 * 2**20, max_samples: int = 10_000) -> None:
        if max_bytes < 1 or max_samples < 1:
            raise ConfigError(f"max_bytes and max_samples must be positive, not {max_bytes} and {max_samples}.")
        self.directory = Path(folder).expanduser()
        self.max_bytes = max_bytes
        self.max_samples = max_samples
        self._keys: set[str] = set()
        self._staging: Path | None = None
        self._file: IO[bytes] | None = None
        self._shard_count = self._bytes_in_shard = self._samples_in_shard = 0

    @property
    def count(self) -> int:
        """The samples written so far."""
        return len(self._keys)

    def __enter__(self) -> Self:
        self._exit_stack = ExitStack()
        self._staging = self._exit_stack.enter_context(stage_directory(self.directory))
        self._exit_stack.push(self._close_last_shard)
        return self

    def __exit__(self, *error: Any) -> None:
        self._staging = None
        self._exit_stack.__exit__(*error)

    def write(self, sample: Sample) -> None:
        """Append a sample: file suffixes with their values, and `__key__`, which defaults to the sample's number."""
        self.append(pack_sample({"__key__": self.count, **sample}))

    def append(self, sample: PackedSample) -> None:
        """Append a sample that was packed elsewhere, such as in a worker."""
        if self._staging is None:
            raise ConfigError("Write inside `with ShardWriter(directory) as writer:`.")
        if sample.key in self._keys:
            raise DataError(f"The key '{sample.key}' was already written to {self.directory}.")
        if self._file is None:
            self._file = (self._staging / f"shard-{self._shard_count:06d}.partial").open("wb", buffering=2**20)
            self._shard_count += 1
            self._bytes_in_shard = self._samples_in_shard = 0
        self._file.writelines(sample.blocks)
        self._bytes_in_shard += sample.size
        self._samples_in_shard += 1
        self._keys.add(sample.key)
        if self._bytes_in_shard >= self.max_bytes or self._samples_in_shard >= self.max_samples:
            self._close_shard(self._file)

    def _close_shard(self, file: IO[bytes]) -> None:
        self._file, partial = None, Path(file.name)
        with file:
            file.write(create_archive_trailer(file.tell()))
            file.flush()
            os.fsync(file.fileno())
        (index,) = publish_index(partial.rename(partial.with_suffix(".tar")))
        if (count := len(Index.decode(Path(index).read_bytes()))) != self._samples_in_shard:
            raise DataError(
                f"Only {count} of {self._samples_in_shard} samples in a shard of {self.directory} are indexed. "
                "Readers ignore names such as 'README.txt' and '__MACOSX/...': choose other keys."
            )

    def _close_last_shard(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self._file is not None and error is None:
            self._close_shard(self._file)
        elif self._file is not None:
            with suppress(OSError):  # A full disk must not hide the first error.
                self._file.close()
