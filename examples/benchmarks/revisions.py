"""Samples per second of this checkout and of `--baseline`, each in its own process."""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

from .harness import PROJECT_ROOT, Options, Row, Timing, measure_in_turns, select_checkout, time_loader
from .workloads import WORKLOADS

ROUNDS = 1


def start_process(checkout: Path) -> Executor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), select_checkout, (checkout,))


def time_workload(name: str, options: Options) -> Timing:
    torch.set_num_threads(1)
    return time_loader(partial(WORKLOADS[name].create_datamodule, **options.batching), options.seconds)


def time_in_process(process: Executor, name: str, options: Options) -> Timing:
    return process.submit(time_workload, name, options).result()


def measure_rows(options: Options) -> Iterator[Row]:
    from .shards import write_shards  # Not in the other process: it needs this checkout's internals.

    with start_process(PROJECT_ROOT) as current, start_process(options.baseline) as baseline:
        for index, name in enumerate(options.select_rows({name: name for name in WORKLOADS})):
            write_shards(options, WORKLOADS[name].dataset)
            measurements = [partial(time_in_process, process, name, options) for process in (current, baseline)]
            if index == 0:
                measure_in_turns(1, *measurements)  # Loads the modules and kernels.
            new, old = measure_in_turns(options.rounds, *measurements)
            yield {
                "Workload": WORKLOADS[name].title,
                "First epoch": new.first_rate,
                "Ratio to baseline, first": new.first_rate / old.first_rate,
                "Later epochs": new.later_rate,
                "Ratio to baseline, later": new.later_rate / old.later_rate,
            }
