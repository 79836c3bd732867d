"""Seconds from starting Python to the first training step of one small model.

The minimal Lightning script trains on tensors in memory. `python -m ocldata.train` reads COCO's shards, in its first
run with an empty cache directory. After an installation it also compiles its numba kernels, which is timed once.
"""

import tempfile
from collections.abc import Iterator
from functools import partial

from .harness import Options, Row, measure_in_turns, time_first_output, use_environment
from .shards import write_shards

ROUNDS = 2
SCRIPT = f"{__package__}.minimal_lightning"


def measure_rows(options: Options) -> Iterator[Row]:
    write_shards(options, "coco2017")
    overrides = [f"dataset.{key}={value}" for key, value in options.batching.items()]
    overrides += ["+dataset=coco", f"model._target_={SCRIPT}.Model", "trainer.max_steps=1"]
    caches = []

    def time_training(is_first_run: bool) -> float:
        if is_first_run:
            caches.append(tempfile.mkdtemp(dir=options.root))
        with use_environment(OCLDATA_CACHE=caches[-1]):
            run_directory = f"hydra.run.dir={tempfile.mkdtemp(dir=options.root)}"
            return time_first_output("-m", "ocldata.train", *overrides, "trainer.limit_val_batches=0", run_directory)

    measurements = {
        "Minimal Lightning script": partial(time_first_output, "-m", SCRIPT, str(options.root)),
        "`ocldata.train`, first run": partial(time_training, True),
        "`ocldata.train`, later runs": partial(time_training, False),
    }
    with use_environment(NUMBA_CACHE_DIR=str(options.root / "kernels")):
        after_installation = time_training(True)
        seconds = measure_in_turns(options.rounds, *measurements.values())
    yield dict(zip(measurements, seconds, strict=True)) | {"After an installation": after_installation}
