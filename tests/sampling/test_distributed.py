"""Collectives between ranks."""

import json
import os
import sys

import pytest
import torch
import torch.distributed as dist

from ocldata.errors import DataError
from ocldata.loading import build_loader
from ocldata.operators import Filter
from ocldata.sampling.distributed import get_collective_device
from ocldata.sources.shards import ShardSource
from tests.support.tars import write_shards


@pytest.mark.parametrize(
    ("backend", "expected"),
    [("gloo", "cpu"), ("nccl", "cuda"), ("cuda:nccl", "cuda"), ("cuda:nccl,cpu:gloo", "cpu"), ("xpu:xccl", "xpu")],
)
def test_collective_device_follows_the_backend_config(monkeypatch, backend, expected):
    monkeypatch.setattr(dist, "get_backend_config", lambda: str(dist.BackendConfig(backend)))
    assert get_collective_device() == expected


def _build_filtered_loaders(rank, directory):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    dist.init_process_group("gloo", init_method=f"file://{directory}/store", rank=rank, world_size=2)
    outcomes = []
    predicates = lambda n: n % 2, lambda n: n % 2 == rank, lambda n: n < 8 + 2 * rank, lambda n: n % 3
    for key, predicate in zip("abcd", predicates, strict=True):
        transforms = {key: Filter(predicate, "number")}
        try:
            loader = build_loader(ShardSource(directory / "data"), train_transforms=transforms, batch_size=1)
            outcomes.append(len(loader))
        except DataError as error:
            outcomes.append(str(error))
        dist.barrier()
    (directory / f"{rank}.json").write_text(json.dumps(outcomes))


def test_a_predicate_that_differs_between_ranks_is_refused(tmp_path):
    write_shards(tmp_path / "data", [12])
    torch.multiprocessing.start_processes(_build_filtered_loaders, (tmp_path,), 2, start_method="fork")
    equal, disjoint, unequal, equal_again = zip(
        *(json.loads(p.read_text()) for p in tmp_path.glob("*.json")), strict=True
    )
    assert (equal, equal_again) == ((3, 3), (4, 4))
    for outcomes in (disjoint, unequal):
        assert any("keeps other samples on rank" in str(outcome) for outcome in outcomes)
