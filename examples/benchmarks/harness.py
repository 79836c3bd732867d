"""Options, timing and table output for all benchmarks. It does not import ocldata, which `revisions` replaces."""

import gc
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from torch.utils.data import DataLoader

Row = dict[str, str | float]
PROJECT_ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Options:
    """`root` is a temporary directory, and also $DATASET_PREFIX. The others are the command's options."""

    root: Path
    data: Path | None = None
    rounds: int = 3
    samples: int = 1024
    batch_size: int = 64
    workers: int = 2
    seconds: float = 0.5
    only: list[str] | None = None
    baseline: Path | None = None

    @property
    def batching(self) -> dict[str, int]:
        return {"batch_size": self.batch_size, "num_workers": self.workers}

    @property
    def peer_batching(self) -> dict[str, Any]:
        """Forked workers share the parent's memory, and start without importing torch."""
        start_method = "fork" if sys.platform == "linux" else None
        return self.batching | {"persistent_workers": True, "multiprocessing_context": start_method}

    def select_rows[T](self, rows: Mapping[str, T], defaults: Iterable[str] | None = None) -> list[T]:
        if unknown := [name for name in self.only or () if name not in rows]:
            raise SystemExit(f"--only: this table has no row {unknown[0]!r}; choose from {', '.join(rows)}.")
        return [rows[name] for name in self.only or defaults or rows]

    def describe(self) -> str:
        names = ("rounds", "samples", "batch_size", "workers")
        flags = " ".join(f"--{name.replace('_', '-')} {getattr(self, name)}" for name in names)
        return f"`{flags}`, {'with' if self.data else 'without'} `--data`"


class Timing(NamedTuple):
    """The first batch and the first epoch include creating the loader. Rates are samples per second."""

    first_batch_seconds: float
    first_rate: float
    later_rate: float

    def to_row(self) -> Row:
        return dict(zip(("First batch, s", "First epoch", "Later epochs"), self, strict=True))


def use_environment(**variables: str) -> AbstractContextManager:
    return mock.patch.dict(os.environ, variables)


def count_samples(batch: Any) -> int:
    if isinstance(batch, dict):
        return batch.get("batch_size") or len(next(iter(batch.values())))
    return len(batch[0])


def time_call(function: Callable, *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def measure_rate(loader: Iterable, seconds: float = 0) -> float:
    """Return the median samples per second of as many epochs as take `seconds`, and at least one."""
    deadline, rates = time.perf_counter() + seconds, []
    while not rates or time.perf_counter() < deadline:
        start = time.perf_counter()
        rates.append(sum(map(count_samples, loader)) / (time.perf_counter() - start))
    return median(rates)


def close_loader(loader: Any) -> None:
    """Stop the workers of a DataLoader or of a datamodule."""
    if isinstance(loader, DataLoader):
        loader._iterator = None  # Left to the garbage collector, each worker would take 5 s.
    else:
        loader.close()


def time_loader(create: Callable[[], Any], seconds: float | None = None, cache: Path | None = None) -> Timing:
    """Time a new DataLoader or datamodule: its first epoch, and later ones for `seconds` unless that is None.

    The cache directory is empty unless `cache` is given.
    """
    with tempfile.TemporaryDirectory() as empty_cache, use_environment(OCLDATA_CACHE=str(cache or empty_cache)):
        start = time.perf_counter()
        owner = create()
        loader = owner if isinstance(owner, DataLoader) else owner.train_dataloader()
        counts, ends = zip(*((count_samples(batch), time.perf_counter() - start) for batch in loader), strict=True)
        timing = Timing(ends[0], sum(counts) / ends[-1], np.nan if seconds is None else measure_rate(loader, seconds))
        close_loader(owner)
    del owner, loader
    gc.collect()  # Unmaps the deleted cache.
    return timing


def measure_in_turns(rounds: int, *measurements: Callable[[], Any]) -> list[Any]:
    """Return the median result of each measurement, which is a number or a named tuple of numbers."""
    results = [[measure() for measure in measurements] for _ in range(rounds)]
    return [
        type(values[0])(*np.median(values, axis=0)) if isinstance(values[0], tuple) else median(values)
        for values in zip(*results, strict=True)
    ]


def compare_loaders(title: str, loaders: dict[str, Callable], options: Options) -> Iterator[Row]:
    measurements = (partial(time_loader, create, options.seconds) for create in loaders.values())
    for name, timing in zip(loaders, measure_in_turns(options.rounds, *measurements), strict=True):
        yield {"Workload": title, "Loader": name} | timing.to_row()


def time_first_output(*arguments: str) -> float:
    """Return the seconds until a new Python process first calls `print("TIME", time.time())`."""
    start = time.time()
    return float(run_python(*arguments).partition("TIME ")[2].split()[0]) - start


def run_python(*arguments: str) -> str:
    process = subprocess.run([sys.executable, *arguments], cwd=PROJECT_ROOT, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"python {' '.join(arguments)} failed:\n{process.stderr}")
    return process.stdout


def select_checkout(checkout: Path) -> None:
    """Make this spawned process import ocldata from `checkout`."""
    sys.path.insert(0, str(checkout.absolute()))
    multiprocessing.set_start_method(None, force=True)  # ocldata would take "spawn" for the user's choice.


def format_cell(value: str | float) -> str:
    """Numbers get three significant digits."""
    if isinstance(value, str):
        return value
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{rounded:#.3g}"


def print_rows(rows: Iterable[Row]) -> None:
    """Print each row when it has been measured. A row with other columns starts another table."""
    columns = None
    for row in rows:
        if list(row) != columns:
            columns = list(row)
            alignments = ("---" if isinstance(value, str) else "--:" for value in row.values())
            print(f"\n| {' | '.join(columns)} |\n|{'|'.join(alignments)}|")
        print(f"| {' | '.join(map(format_cell, row.values()))} |", flush=True)
