import os
import runpy
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from ocldata import WebdatasetDataModule, load_datamodule
from ocldata.models import SparseSegmenter
from ocldata.sparse import SparseTensor
from ocldata.transforms import Map, RandomRotatePoints, RandomScalePoints, RemapLabels, Voxelize
from tests.support.clouds import create_labeled_cloud, single_torch_thread  # noqa: F401
from tests.support.tars import write_shards

ROOT = Path(__file__).parents[2]
VOXELIZE = {"t30_classes": RemapLabels({0: -1, 40: 0, 50: 1}), "t40_voxelize": Voxelize(0.25, labels="labels")}
AUGMENT = {"t10_rotate": RandomRotatePoints(), "t20_scale": RandomScalePoints()}


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path, [5, 4], create_labeled_cloud)


def open_datamodule(shards, **options):
    defaults = {"batch_size": 2, "num_workers": 0, "train_transforms": AUGMENT | VOXELIZE, "eval_transforms": VOXELIZE}
    return closing(WebdatasetDataModule(shards, shards, collate="sparse", **defaults | options))


def extract_clouds(batches):
    """Each sample's key, and for each of its points the voxel's position and features and the point's label."""
    clouds = []
    for batch in batches:
        voxels, inverse = batch["input"], batch["inverse"]
        assert torch.equal(voxels.C[inverse.F, 0], inverse.C[:, 0])
        rows = np.column_stack([voxels.C[inverse.F, 1:], voxels.F[inverse.F], batch["point_labels"].F])
        clouds += [(key, rows[inverse.C[:, 0] == index].tolist()) for index, key in enumerate(batch["__key__"])]
    return clouds


@pytest.mark.parametrize("workers", [0, 2])
def test_evaluation_equals_the_stored_points_from_a_cold_and_a_warm_cache(shards, workers):
    expected = []
    for index in range(9):
        points, ids = create_labeled_cloud(index).values()
        cells = np.floor(points[:, :3] / 0.25)
        _, first, inverse = np.unique(cells, axis=0, return_index=True, return_inverse=True)
        labels = np.select([ids == 40, ids == 50], [0, 1], -1)
        expected.append((str(index), np.column_stack([cells, points[first][inverse], labels]).tolist()))
    for _ in range(2):
        with open_datamodule(shards, num_workers=workers) as data:
            loader = data.val_dataloader()
            assert extract_clouds(loader) == extract_clouds(loader) == expected


def test_training_is_the_same_with_workers_after_a_resume_and_on_two_ranks(shards, monkeypatch):
    with open_datamodule(shards, cache="off") as data:
        loader = data.train_dataloader()
        batches = iter(loader)
        head, state, tail = extract_clouds([next(batches)]), loader.state_dict(), extract_clouds(batches)
        assert not any(cloud in head + tail for cloud in extract_clouds(loader))
    user_transforms = {"t90_copy": Map(dict, ["input"], batch_transform=False)}  # It selects the process executor.
    with open_datamodule(shards, num_workers=2, train_transforms=AUGMENT | VOXELIZE | user_transforms) as data:
        loader = data.train_dataloader()
        loader.load_state_dict(state)
        assert extract_clouds(loader) == tail
    rank_clouds = []
    for rank in "01":
        monkeypatch.setenv("WORLD_SIZE", "2")
        monkeypatch.setenv("RANK", rank)
        with open_datamodule(shards, batch_size=1) as data:
            rank_clouds += extract_clouds(data.train_dataloader())
    assert sorted(rank_clouds) == sorted(head + tail)


def test_a_zero_length_batch_has_every_field_and_passes_through_the_model(shards):
    with open_datamodule(shards, batch_size=1, sampling="poisson", seed=0) as data:
        batch = next(batch for batch in data.train_dataloader() if batch["batch_size"] == 0)
    shapes = {name: (value.F.shape, value.C.shape) for name, value in batch.items() if isinstance(value, SparseTensor)}
    per_point = dict.fromkeys(["inverse", "point_labels"], ((0,), (0, 1)))
    assert shapes == {"input": ((0, 4), (0, 4)), "labels": ((0,), (0, 4)), **per_point}
    assert SparseSegmenter().training_step(batch, 0) == 0


def test_shipped_config_remaps_ids_of_a_real_sweep(shared_data, tmp_path, monkeypatch):
    points = np.fromfile(shared_data / "lidar/000000.bin", np.float32).reshape(-1, 4)
    ids = np.fromfile(shared_data / "lidar/000000.label", np.uint32).astype(np.uint16)
    write_shards(tmp_path / "semantic_kitti/val", [1], lambda _: {"points.npy": points, "labels.npy": ids})
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    with closing(load_datamodule("semantic_kitti", ["dataset.num_workers=0"])) as data:
        (batch,) = data.test_dataloader()
    labels = batch["point_labels"].F.numpy()
    for name, stored in {-1: [0, 1, 52, 99], 0: [10, 252], 5: [30, 254], 8: [40], 14: [70], 18: [81]}.items():
        np.testing.assert_array_equal(labels == name, np.isin(ids, stored))


@pytest.mark.usefixtures("warm_subprocesses")
def test_semantic_kitti_trains_from_the_command_line(tmp_path):
    for split in ("train", "val"):
        write_shards(tmp_path / "semantic_kitti" / split, [4], create_labeled_cloud)
    command = [sys.executable, "-m", "ocldata.train", "+dataset=semantic_kitti", "trainer.max_epochs=1"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "DATASET_PREFIX": str(tmp_path), "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "val/miou" in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("script", "arguments", "expected"),
    [
        ("point_clouds/segment.py", "--sweeps=2 --columns=4 --steps=2", "val/miou"),
    ],
)
def test_examples_run(script, arguments, expected, monkeypatch, capsys):
    path = ROOT / "examples" / script
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # Restores what seed_everything sets.
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    monkeypatch.syspath_prepend(path.parent)
    monkeypatch.setattr(sys, "argv", [script, *arguments.split()])
    runpy.run_path(str(path), run_name="__main__")
    assert expected in capsys.readouterr().out
