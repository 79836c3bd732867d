"""Runs whose ranks are started by torchrun or spawned."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.training import TINY_RUN, read_last_checkpoint, train_mean_model

OVERRIDES = ["dataset.global_batch_size=4", "dataset.train_size=12", "trainer.max_steps=5"]


@pytest.mark.usefixtures("warm_subprocesses")
def test_every_torchrun_rank_gets_the_swept_values():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    arguments = ["--multirun", *TINY_RUN, *OVERRIDES, "trainer=ddp_cpu", "seed=1,2"]
    result = subprocess.run([*torchrun, *rendezvous, "-m", "ocldata.train", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Finished") == result.stdout.count("Running fit") == 2
    (sweep_directory,) = Path("multirun").iterdir()
    for job_index, seed in enumerate([1, 2]):
        expected = train_mean_model(f"seed{seed}", *OVERRIDES, f"seed={seed}")
        assert read_last_checkpoint(sweep_directory / f"{job_index}_dummy") == pytest.approx(expected, abs=1e-6)


@pytest.mark.usefixtures("warm_subprocesses")
def test_ddp_spawn_spawns_once_and_prints_the_summary(capfd, monkeypatch):
    start_processes, spawn_calls = torch.multiprocessing.start_processes, []
    monkeypatch.setattr(
        torch.multiprocessing,
        "start_processes",
        lambda *args, **kwargs: spawn_calls.append(args) or start_processes(*args, **kwargs),
    )
    overrides = [*OVERRIDES, "trainer.check_val_every_n_epoch=9"]  # Only the validation after `fit` runs.
    result = train_mean_model("spawned", *overrides, "trainer.strategy=ddp_spawn")
    summary = [line.split() for line in capfd.readouterr().out.rpartition("Finished")[2].splitlines()]
    assert len(spawn_calls) == 1 and ["steps", "5"] in summary and ["weight", f"{result[1]:.4g}"] in summary
    assert result == train_mean_model("single", *overrides)
