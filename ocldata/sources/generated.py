"""Random arrays of given shapes, made on demand."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import xxhash

from ocldata.core.batch import ColumnBatch
from ocldata.core.seeding import derive_stream_key
from ocldata.errors import ConfigError, format_suggestion
from ocldata.sources.base import Source

_TYPES = ("image", "binary", "uniform", "mask", "categorical_N", "categorical_LO_HI")
_CATEGORICAL = re.compile(r"categorical_(?:(-?\d+)_)?(-?\d+)")


class GeneratedSource(Source):
    """Each value is a function of `seed`, `split`, its field and its row."""

    has_encoded_fields = shares_values = False

    def __init__(
        self, shapes: Mapping[str, Sequence[int]], types: Mapping[str, str], size: int, seed: int, split: str
    ) -> None:
        if unmatched := set(shapes) ^ set(types):
            raise ConfigError(f"'{min(unmatched)}' must be in both data_shapes and data_types.")
        self.shapes = {field: tuple(shape) for field, shape in shapes.items()}
        self.types = dict(types)
        self.fields = tuple(self.shapes)
        self.size, self.seed, self.split = size, seed, split
        for field, kind in self.types.items():
            try:
                _generate_array(kind, (1,) * len(self.shapes[field]), np.random.default_rng(0))
            except (ValueError, IndexError) as error:
                raise ConfigError(f"data_types.{field}: cannot generate '{kind}'. {error}") from error

    def __len__(self) -> int:
        return self.size

    def read_rows(self, rows: np.ndarray, fields: tuple[str, ...]) -> ColumnBatch:
        columns = {field: [self._generate_value(field, row) for row in rows.tolist()] for field in fields}
        return ColumnBatch({"__key__": list(map(str, rows.tolist())), **columns})

    def _generate_value(self, field: str, row: int) -> np.ndarray:
        rng = np.random.default_rng([int(derive_stream_key(self.seed, 0, f"{self.split}.{field}")), row])
        return _generate_array(self.types[field], self.shapes[field], rng)

    def describe_row(self, row: int) -> str:
        return f"generated sample '{row}'"

    def get_signature(self) -> str:
        return xxhash.xxh64_hexdigest(repr((self.size, sorted(self.shapes.items()))).encode())


def _generate_array(kind: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    if kind == "image":
        return rng.integers(0, 256, shape, np.uint8)
    if kind == "binary":
        return rng.integers(0, 2, shape, np.bool_)
    if kind == "uniform":
        return rng.random(shape, np.float32)
    if kind == "mask":
        return np.equal.outer(np.arange(shape[0]), rng.integers(0, shape[0], shape[1:])).astype(np.uint8)
    if bounds := _CATEGORICAL.fullmatch(str(kind)):
        low, high = int(bounds[1] or 0), int(bounds[2])
        return rng.integers(low, high, shape, np.uint8 if low >= 0 and high <= 256 else np.int64)
    raise ValueError(format_suggestion(kind, _TYPES))
