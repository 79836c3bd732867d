"""Seconds from starting Python to the first batch of a directory with very many small files."""

from collections.abc import Iterator
from functools import partial

from PIL import Image

from .harness import Options, Row, measure_in_turns, time_first_output

ROUNDS = 1
FIRST_BATCH = """
import sys, time, ocldata
next(iter(ocldata.load_datamodule("directory", sys.argv[1:]).train_dataloader()))
print("TIME", time.time())
"""


def measure_rows(options: Options) -> Iterator[Row]:
    for label in range(options.samples):
        (directory := options.root / f"files/train/class{label}").mkdir(parents=True)
        Image.new("RGB", (8, 8), label).save(directory / "0.jpg")
        for index in range(1, options.samples):
            (directory / f"{index}.jpg").hardlink_to(directory / "0.jpg")
    overrides = [f"dataset.{key}={value}" for key, value in (options.batching | {"root": directory.parents[1]}).items()]
    measure = partial(time_first_output, "-c", FIRST_BATCH, *overrides)
    first, (later,) = measure(), measure_in_turns(options.rounds, measure)
    yield {"Files": f"{options.samples**2:,}", "First run": first, "Later runs": later}
