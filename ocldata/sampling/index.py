"""The samples that exist after subsets, filters and expansions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from ocldata.core.seeding import derive_stream_key
from ocldata.errors import ConfigError, format_suggestion
from ocldata.sampling.permutations import FeistelPermutation

_SUBSET_KEYS = ("skip", "first", "fraction", "seed")


@dataclass(frozen=True, eq=False)
class SampleIndex:
    """Maps sample ids to source rows. Ids follow the stored order, so the samples of one row are consecutive.

    Args:
        size: The number of samples.
        rows: The row of each sample. None stands for all rows, once each, and takes no memory.
        parts: For each expansion, which of its outputs each sample descends from.
        has_draws: Whether `sample_id + size * draw` is an id too. It is the same sample with other seeds.
    """

    size: int
    rows: np.ndarray | None = None
    parts: tuple[np.ndarray, ...] = ()
    has_draws: bool = False

    def remove_draws(self, sample_ids: np.ndarray) -> np.ndarray:
        return sample_ids % self.size if self.has_draws else sample_ids

    def get_rows(self, sample_ids: np.ndarray) -> np.ndarray:
        sample_ids = self.remove_draws(sample_ids)
        return sample_ids if self.rows is None else self.rows[sample_ids]

    def count_before(self, rows: np.ndarray) -> np.ndarray:
        """Return the number of samples that precede each of `rows`."""
        return rows if self.rows is None else np.searchsorted(self.rows, rows)

    def get_expansion_groups(self, sample_ids: np.ndarray) -> list[range]:
        """Return, for each sample, the ids of all samples of its row."""
        rows = self.get_rows(sample_ids)
        return list(map(range, self.count_before(rows).tolist(), self.count_before(rows + 1).tolist(), strict=True))

    def get_children(self, sample_id: int, depth: int) -> dict[int, int]:
        """Map the outputs that are kept of an input to expansion number `depth` to the ids that represent them.

        Before the last expansion, a sample is represented by the id of its first descendant.
        """
        (group,) = self.get_expansion_groups(np.array([sample_id]))
        if len(self.parts) == 1:
            return dict(zip(self.parts[0][group.start : group.stop].tolist(), group, strict=True))
        sample_ids = np.arange(sample_id, group.stop)
        for parts in self.parts[:depth]:
            sample_ids = sample_ids[parts[sample_ids] == parts[sample_id]]
        outputs, first_indices = np.unique(self.parts[depth][sample_ids], return_index=True)
        return dict(zip(outputs.tolist(), sample_ids[first_indices].tolist(), strict=True))

    def get_seed_counters(self, sample_ids: np.ndarray, depth: int) -> np.ndarray:
        """Return what seeds are derived from after `depth` expansions. Filters and subsets do not change it."""
        counters = self.get_rows(sample_ids).view(np.uint64)
        for parts in self.parts[:depth]:
            counters = counters * np.uint64(0xD1342543DE82EF95) + parts[self.remove_draws(sample_ids)].astype(np.uint64)
        if self.has_draws:
            counters = counters + (sample_ids // self.size).astype(np.uint64) * np.uint64(0xA0761D6478BD642F)
        return counters

    def select(self, sample_ids: np.ndarray) -> SampleIndex:
        return SampleIndex(len(sample_ids), self.get_rows(sample_ids), tuple(parts[sample_ids] for parts in self.parts))

    def expand(self, counts: np.ndarray) -> SampleIndex:
        repeated = self.select(np.repeat(np.arange(self.size), counts))
        parts = np.arange(repeated.size) - np.repeat(np.cumsum(counts) - counts, counts)
        return SampleIndex(repeated.size, repeated.rows, (*repeated.parts, parts.astype(np.int32)))

    @cached_property
    def digest(self) -> str:
        """Stored in checkpoints."""
        if self.rows is None:
            return "all"
        return xxhash.xxh64_hexdigest(b"".join(array.tobytes() for array in (self.rows, *self.parts)))


def select_subset(row_count: int, subset: Mapping[str, Any] | None, name: str) -> SampleIndex:
    """Return the rows that the option `name` keeps: `skip`, then `first`, then a seeded `fraction` of those."""
    subset = {key: value for key, value in (subset or {}).items() if value is not None}
    for key, value in subset.items():
        if key not in _SUBSET_KEYS:
            raise ConfigError(f"Unknown key {name}.{key}. {format_suggestion(key, _SUBSET_KEYS)}")
        if key != "fraction" and (not isinstance(value, int) or value < 0):
            raise ConfigError(f"{name}.{key} must be a whole number, not {value!r}.")
    if not subset:
        return SampleIndex(row_count)
    rows = np.arange(row_count)[subset.get("skip", 0) :][: subset.get("first")]
    if (fraction := subset.get("fraction")) is not None:
        bounds = list(fraction) if isinstance(fraction, Sequence) else [0, fraction]
        are_numbers = len(bounds) == 2 and all(isinstance(bound, int | float) for bound in bounds)
        if not (are_numbers and 0 <= bounds[0] < bounds[1] <= 1):
            raise ConfigError(f"{name}.fraction must be a number or [low, high] within 0 and 1, not {fraction!r}.")
        permutation = FeistelPermutation(len(rows), derive_stream_key(subset.get("seed", 0), 0, "subset"))
        rows = np.sort(rows[permutation.get_sample_ids(np.arange(*(round(bound * len(rows)) for bound in bounds)))])
    return SampleIndex(len(rows), rows)
