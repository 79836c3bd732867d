"""Milliseconds for a generated lidar sweep: voxelizing it, and a sparse U-Net's step on a GPU if there is one."""

import copy
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from examples.point_clouds.streets import generate_sweep
from ocldata.models import SparseSegmenter
from ocldata.sparse import SparseTensor, sparse_collate, sparse_quantize, tune

from .harness import Options, Row, measure_in_turns, time_call

ROUNDS = 7
VOXEL_SIZE = 0.1


def quantize_by_hashing(points: np.ndarray) -> list[np.ndarray]:
    """torchsparse's method, which cannot be installed without compiling its CUDA package."""
    cells = np.floor(points / np.full(3, VOXEL_SIZE)).astype(np.int32)
    shifted = (cells - cells.min(axis=0)).astype(np.uint64)
    _, depth, height = shifted.max(axis=0) + 1
    hashes = (shifted[:, 0] * depth + shifted[:, 1]) * height + shifted[:, 2]
    _, index, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    return [cells[index], index, inverse]


def measure_rows(options: Options) -> Iterator[Row]:
    def compare_calls(title: str, peer_title: str, *calls: partial) -> Row:
        own, peer = measure_in_turns(options.rounds, *(partial(time_call, call) for call in calls))
        return {"What": title, "ocldata": 1000 * own, "Peer": 1000 * peer, "The peer is": peer_title}

    points, _ = generate_sweep(0, 2 * options.samples)
    quantize = partial(sparse_quantize, points[:, :3], VOXEL_SIZE, return_index=True, return_inverse=True)
    coords, index, _ = quantize()
    title = f"Voxelizing {len(points):,} points"
    yield compare_calls(title, "torchsparse's method", quantize, partial(quantize_by_hashing, points[:, :3]))

    device = "cuda" if torch.cuda.is_available() else "cpu"
    voxels = sparse_collate([SparseTensor(points[index], coords)]).to(device)
    tuned = copy.deepcopy(untuned := SparseSegmenter().to(device))
    tune(tuned, [{"input": voxels}], save_dir=options.root / "tuning")

    def run_step(model: SparseSegmenter) -> None:
        model(voxels.detach()).mean().backward()  # A copy, so that kernel maps are built as for a new batch.
        torch.get_device_module(device).synchronize()

    title = f"Forward and backward on {len(coords):,} voxels, {device}, tuned"
    yield compare_calls(title, "untuned", partial(run_step, tuned), partial(run_step, untuned))
