"""Samples per second of a first epoch whose files were evicted from the page cache, and of one whose files are in it.

"Restarted" is a new datamodule whose cache on the disk is full. "Resident" is the share of the files' pages that
`mincore` still found after the eviction. A virtual machine's host may cache the disk too.
"""

import ctypes
import mmap
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .harness import Options, Row, measure_in_turns, time_loader
from .litdata_peer import convert_shards, create_litdata_loader
from .peers import create_webdataset_loader
from .shards import write_shards
from .workloads import WORKLOADS

ROUNDS = 1


class ColdTiming(NamedTuple):
    resident_percent: float
    first_batch_seconds: float
    cold_rate: float
    warm_rate: float


def find_resident_pages(path: Path) -> np.ndarray:
    data = np.memmap(path, mode="r")
    pages = np.empty(-(-len(data) // mmap.PAGESIZE), np.uint8)
    if ctypes.CDLL(None, use_errno=True).mincore(data.ctypes, ctypes.c_size_t(len(data)), pages.ctypes):
        raise OSError(ctypes.get_errno(), "mincore failed", str(path))
    return pages & 1


def evict_files(*directories: Path) -> float:
    """Evict the files below `directories` from the page cache, and return the percentage of pages that stayed."""
    paths = [path for directory in directories for path in directory.rglob("*")]
    paths = [path for path in paths if path.is_file() and path.stat().st_size]
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())  # Dirty pages cannot be evicted.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return 100 * np.concatenate(list(map(find_resident_pages, paths))).mean()


def time_cold_and_warm(create: Callable, directory: Path, cache: Path | None = None) -> ColdTiming:
    resident_percent = evict_files(directory, *filter(None, [cache]))
    cold, warm = (time_loader(create, cache=cache) for _ in range(2))
    return ColdTiming(resident_percent, cold.first_batch_seconds, cold.first_rate, warm.first_rate)


def measure_rows(options: Options) -> Iterator[Row]:
    for workload in options.select_rows(WORKLOADS, ["clevr", "coco", "tokens"]):
        chunks = convert_shards(workload, shards := write_shards(options, workload.dataset))
        create, cache = partial(workload.create_datamodule, **options.batching), chunks.with_suffix(".cache")
        time_loader(create, cache=cache)
        loaders = {
            "ocldata": (create, shards),
            "ocldata, restarted": (create, shards, cache),
            "webdataset": (partial(create_webdataset_loader, workload, options, shards), shards),
            "litdata": (partial(create_litdata_loader, workload, options, chunks), chunks),
        }
        timings = measure_in_turns(options.rounds, *(partial(time_cold_and_warm, *one) for one in loaders.values()))
        for name, timing in zip(loaders, timings, strict=True):
            columns = zip(("Resident, %", "First batch, s", "Cold", "Warm"), timing, strict=True)
            yield {"Workload": workload.title, "Loader": name} | dict(columns)
