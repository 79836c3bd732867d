"""The share of a recipe's CPU time in which a thread holds the GIL, which bounds how many threads can help.

`py-spy record --gil --nonblocking` samples this process, which needs permission to trace it.
"""

import os
import subprocess
import sysconfig
import time
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from .harness import Options, Row, measure_in_turns, measure_rate
from .recipes import RECIPES, create_transforms
from .shards import write_shards
from .workloads import WORKLOADS

ROUNDS = 1
SAMPLES_PER_SECOND = 200
CASES = {name: (name, "auto") for name in RECIPES} | {"uncached": ("jitter", "off")}


def measure_gil_share(loader: Iterable, seconds: int, output_path: Path) -> float:
    command = [Path(sysconfig.get_path("scripts"), "py-spy"), "record", "--gil", "--nonblocking", "--format=raw"]
    command += [f"--rate={SAMPLES_PER_SECOND}", f"--duration={seconds}", f"--pid={os.getpid()}", "-o", output_path]
    start, cpu_start = time.perf_counter(), time.process_time()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as profiler:
        while profiler.poll() is None:
            deque(loader, maxlen=0)
        if profiler.returncode:
            raise SystemExit(f"py-spy failed: {profiler.stderr.read()}")
    core_count = (time.process_time() - cpu_start) / (time.perf_counter() - start)
    sample_count = sum(int(line.split()[-1]) for line in output_path.read_text().splitlines())
    return sample_count / SAMPLES_PER_SECOND / seconds / core_count


def measure_rows(options: Options) -> Iterator[Row]:
    write_shards(options, "coco2017")
    for recipe, cache in options.select_rows(CASES):
        datamodule = WORKLOADS["coco"].create_datamodule(cache=cache, **options.batching)
        datamodule.train_transforms = create_transforms(recipe)
        measure_rate(loader := datamodule.train_dataloader())  # Fills the cache.
        measure = partial(measure_gil_share, loader, max(round(30 * options.seconds), 1), options.root / "profile.txt")
        (share,) = measure_in_turns(options.rounds, measure)
        datamodule.close()
        yield {"Recipe": RECIPES[recipe][0], "Cache": cache, "GIL, %": 100 * share}
