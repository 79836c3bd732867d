"""Write generated lidar sweeps as shards, tune a sparse U-Net on them, train it and evaluate it on every point.

python examples/point_clouds/segment.py [--sweeps 16] [--columns 256] [--steps 100]
"""

import argparse
import tempfile
from pathlib import Path

import pytorch_lightning as pl
from streets import BUILDING, CAR, POLE, ROAD, SIDEWALK, TERRAIN, generate_sweep

from ocldata import WebdatasetDataModule
from ocldata.models import SparseSegmenter
from ocldata.prepare import ShardWriter
from ocldata.sparse import tune
from ocldata.transforms import RandomRotatePoints, RandomScalePoints, RemapLabels, Voxelize

CLASSES = {CAR: 0, ROAD: 1, SIDEWALK: 2, BUILDING: 3, TERRAIN: 4, POLE: 5}


def write_sweeps(output_directory: Path, seeds: range, columns: int) -> str:
    with ShardWriter(output_directory) as writer:
        for seed in seeds:
            points, labels = generate_sweep(seed, columns)
            writer.write({"__key__": str(seed), "points.npy": points, "labels.npy": labels})
    return str(output_directory)


def train_and_evaluate(output_directory: Path, sweeps: int, columns: int, steps: int) -> None:
    pl.seed_everything(0)
    augment = {"t10_rotate": RandomRotatePoints(degrees=10), "t20_scale": RandomScalePoints()}
    voxelize = {"t30_classes": RemapLabels(CLASSES), "t40_voxelize": Voxelize(0.3, labels="labels")}
    datamodule = WebdatasetDataModule(
        train_shards=write_sweeps(output_directory / "train", range(sweeps), columns),
        val_shards=write_sweeps(output_directory / "val", range(sweeps, sweeps + 4), columns),
        batch_size=2,
        train_transforms=augment | voxelize,
        eval_transforms=voxelize,
        num_workers=0,
        collate="sparse",
    )
    model = SparseSegmenter(num_classes=len(CLASSES), widths=(16, 32))
    trainer = pl.Trainer(max_steps=steps, devices=1, num_sanity_val_steps=0, logger=False, enable_checkpointing=False)

    model.to(trainer.strategy.root_device)  # A tuning result is specific to its device.
    for layer, grouping in tune(model, datamodule.val_dataloader(), n_samples=2, save_dir=output_directory).items():
        print(f"{layer}: {grouping}")
    trainer.fit(model, datamodule)
    trainer.validate(model, datamodule)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sweeps", type=int, default=16)
    parser.add_argument("--columns", type=int, default=256, help="directions of a sweep, of 64 points each")
    parser.add_argument("--steps", type=int, default=100)
    with tempfile.TemporaryDirectory() as temporary_directory:
        train_and_evaluate(Path(temporary_directory), **vars(parser.parse_args()))
