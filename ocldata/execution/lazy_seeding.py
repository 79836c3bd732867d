"""Per-row seeding of only those generators that users' code draws from. Seeding all takes 25 us per row."""

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ocldata.core.seeding import (
    GLOBAL_GENERATORS,
    compute_splitmix64,
    get_generator_state,
    is_generator,
    seed_generator,
    set_generator_state,
)
from ocldata.execution.calls import find_generators

_MIN_DATA_ITEMS = 256
_TABLE_MODULES = ("pyarrow", "pandas", "polars", "datasets.table", "PIL")


class LazySeeder:
    """Gives the results of seeding every generator for each row.

    A generator that has not been used is not seeded. If its state changes during a call, the call is repeated with it.

    Args:
        owner: The object whose generators are seeded besides the global ones.
        seeds_all: Seed every generator, for code that reads a generator's state or seed without changing it.
    """

    def __init__(self, owner: Any, seeds_all: bool = False) -> None:
        self._owner, self._seeds_all = owner, seeds_all
        self._generators: list[Any] = []
        self._used: set[int] = set()

    def map_rows(self, function: Callable[[list[int]], list[Any]], rows: list[int], seeds: list[int]) -> list[Any]:
        """Return `function(rows)`, which is called with one row at a time if it draws random numbers."""
        if self._generators:
            return self._call_until_seeded(function, rows, seeds)
        # The first call may create a generator. Its draws were then not seeded, so it is repeated.
        self._find_generators()
        count, first = len(self._generators), self._call_until_seeded(function, rows[:1], seeds[:1])
        self._find_generators()
        if len(self._generators) != count:
            return self._call_until_seeded(function, rows, seeds)
        return first + (self._call_until_seeded(function, rows[1:], seeds[1:]) if rows[1:] else [])

    def _find_generators(self) -> None:
        owned = find_generators(self._owner, lambda value: is_generator(value) or _is_data(value))
        self._generators = [*GLOBAL_GENERATORS, *owned]
        if self._seeds_all:
            self._used = set(range(len(self._generators)))

    def _call_until_seeded(self, function: Callable[..., list[Any]], rows: list[int], seeds: list[int]) -> list[Any]:
        while True:
            states = list(map(get_generator_state, self._generators))
            try:
                results = self._call_seeded(function, rows, seeds) if self._used else function(rows)
            except Exception:
                if not self._mark_used_generators(states):
                    raise
            else:
                if not self._mark_used_generators(states):
                    return results
            finally:  # The training loop may draw from the owned generators too.
                for index in self._used.difference(range(len(GLOBAL_GENERATORS))):
                    set_generator_state(self._generators[index], states[index])

    def _call_seeded(self, function: Callable[..., list[Any]], rows: list[int], seeds: list[int]) -> list[Any]:
        used = [(self._generators[index], index - len(GLOBAL_GENERATORS)) for index in self._used]
        results = []
        for row, seed in zip(rows, seeds, strict=True):
            for generator, counter in used:
                own_seed = seed if counter < 0 else int(compute_splitmix64(np.uint64(seed), np.uint64(counter)))
                seed_generator(generator, own_seed)
            results += function([row])
        return results

    def _mark_used_generators(self, states: list[Any]) -> bool:
        """Return whether a generator that was not seeded has changed."""
        changed = [
            index
            for index, generator in enumerate(self._generators)
            if index not in self._used and not _are_equal(states[index], get_generator_state(generator))
        ]
        self._used.update(changed)
        return bool(changed)


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor):
        return torch.equal(first, second)
    is_python_state = isinstance(first, tuple) and isinstance(first[1], tuple)
    return first == second if is_python_state else pickle.dumps(first, 5) == pickle.dumps(second, 5)


def _is_data(value: Any) -> bool:
    """Whether `value` holds samples rather than code, so that a search for generators would be slow and find none."""
    if type(value) in (list, tuple, set, dict) and len(value) >= _MIN_DATA_ITEMS:
        first = next(iter(value.values() if type(value) is dict else value))
        return not (isinstance(first, torch.utils.data.Dataset) or is_generator(first) or callable(first))
    return str(type(value).__module__).startswith(_TABLE_MODULES)
