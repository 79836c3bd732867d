"""Train a small DINOSAUR on a few COCO images, compare it with fixed grids, and measure the feature cache.

ocldata prepare coco --limit 50 --output DIRECTORY
python -m examples.benchmarks.dinosaur DIRECTORY [--encoder facebook/dinov2-small] [--steps 300] [OVERRIDE ...]

It makes four runs of `ocldata.train` on the CPU: the training run with an empty cache, a short run with another seed
and a run that scores the untrained model, both on that cache, and a short run without a cache. The trained model's
scores are those after the last step.
"""

import argparse
import csv
import os
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

from ocldata.config.datamodules import compose_datamodule
from ocldata.metrics import ForegroundARI, MeanBestOverlap
from ocldata.models import Dinosaur, PatchEncoder
from ocldata.train import main as train

SETTINGS = [
    "+experiment=dinosaur/coco",
    *("model.slot_size=192", "model.decoder_width=512", "model.decoder_depth=1", "model.mask_source=attention"),
    *("model.learning_rate=4e-4", "model.warmup_steps=20", "model.half_life_steps=1000"),
    *("dataset.global_batch_size=5", "dataset.num_workers=0", "dataset.test_shards=null"),
    *("trainer.accelerator=cpu", "trainer.check_val_every_n_epoch=1000000", "trainer.enable_progress_bar=false"),
]
BLOCKS_PER_STRIP = [
    (7,),
    (3, 4),
    (4, 3),
    (2, 3, 2),
    (3, 2, 2),
    (2, 2, 3),
]  # Each has as many blocks as there are slots.


class ForwardObserver:
    """Counts the encoder's calls for each image, flipped or not, and records the CPU time of each training step."""

    def __init__(self):
        self.call_counts, self.step_times = Counter(), []

    def __call__(self, module, arguments):
        if isinstance(module, PatchEncoder):
            self.call_counts.update(hash((image + image.flip(-1)).numpy().tobytes()) for image in arguments[0])
        elif isinstance(module, Dinosaur) and module.training:
            self.step_times.append(time.process_time())


def run_training(run_directory, overrides):
    """Return the encoder's calls for each image, and the mean CPU seconds of a step."""
    with torch.nn.modules.module.register_module_forward_pre_hook(observer := ForwardObserver()):
        train([*overrides, f"hydra.run.dir={run_directory}"])
    return observer.call_counts, (observer.step_times[-1] - observer.step_times[0]) / (len(observer.step_times) - 1)


def read_scores(run_directory):
    with next(run_directory.glob("logs/*/metrics.csv")).open() as file:
        *_, row = (row for row in csv.DictReader(file) if row["val/mbo"])
    return float(row["val/mbo"]), float(row["val/ari"])


def create_grid(blocks_per_strip, size=320):
    positions = torch.arange(size)
    strips = positions * len(blocks_per_strip) // size
    return strips[:, None] * size + positions * torch.tensor(blocks_per_strip)[strips, None] // size


def score_best_grid(overrides):
    """The mBO and foreground ARI of the layout, in rows or in columns, with the highest mBO on the validation split."""
    grids = [grid for rows in map(create_grid, BLOCKS_PER_STRIP) for grid in (rows, rows.T)]
    grids = [(grid.unique(return_inverse=True)[1], MeanBestOverlap(), ForegroundARI()) for grid in grids]
    datamodule = compose_datamodule([*overrides, "dataset.eval_transforms.t95_features=null"])
    for batch in datamodule.val_dataloader():
        for objects in batch["instance_mask"]:
            objects = objects[objects.flatten(1).any(dim=1).bool()]
            for grid, *metrics in grids:
                for metric in metrics:
                    metric.update(grid[None], objects[None])
    datamodule.close()
    return max((mbo.compute().item(), ari.compute().item()) for _, mbo, ari in grids)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="laid out like $DATASET_PREFIX")
    parser.add_argument("overrides", nargs="*", help="such as model.mask_source=decoder")
    parser.add_argument("--encoder", default="facebook/dinov2-small")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--output", type=Path, help="a new directory that keeps the runs and the cache")
    options = parser.parse_intermixed_args()
    overrides = [*SETTINGS, f"encoder={options.encoder}", *options.overrides]
    with tempfile.TemporaryDirectory() as temporary_directory:
        output = options.output or Path(temporary_directory)
        os.environ.update(DATASET_PREFIX=str(options.directory), OCLDATA_CACHE=str(output / "cache"))
        first_calls, _ = run_training(output / "first", [*overrides, f"trainer.max_steps={options.steps}"])
        second_calls, cached_seconds = run_training(
            output / "second", [*overrides, f"trainer.max_steps={min(options.steps, 40)}", "seed=1"]
        )
        _, uncached_seconds = run_training(
            output / "uncached", [*overrides, "trainer.max_steps=6", "trainer.limit_val_batches=0", "dataset.cache=off"]
        )
        train([*overrides, "mode=validate", f"hydra.run.dir={output / 'untrained'}"])
        scores = {"DINOSAUR": read_scores(output / "first"), "Untrained": read_scores(output / "untrained")}
        scores["Best grid"] = score_best_grid(overrides)
    calls = first_calls + second_calls
    for name, (mbo, ari) in scores.items():
        print(f"{name}: mBO {mbo:.3f}, foreground ARI {ari:.3f}")
    print(
        f"Encoder: {first_calls.total()} and {second_calls.total()} calls in two runs, "
        f"at most {max(calls.values())} for each of {len(calls)} images"
    )
    print(
        f"CPU time of a step: {cached_seconds * 1e3:.0f} ms with the cache, {uncached_seconds * 1e3:.0f} ms without, "
        f"{uncached_seconds / cached_seconds:.1f} times"
    )


if __name__ == "__main__":
    main()
