"""Ctrl-C in training."""

import shlex
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from ocldata.train import interrupts, main
from tests.support.training import TINY_RUN, MeanModel, read_last_checkpoint, train_mean_model


class StalledModel(MeanModel):
    """Is interrupted while it blocks outside a training step, as in a read from a stalled server."""

    def validation_step(self, batch, batch_idx):
        signal.raise_signal(signal.SIGINT)
        threading.Event().wait()


def parse_resume_arguments(output):
    """Let a shell split the printed command, and return the arguments after `python -m ocldata.train`."""
    command = output.rpartition("To resume, run: ")[2].splitlines()[0]
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {command}"], text=True).splitlines()
    assert words == shlex.split(command) and words[1:3] == ["-m", "ocldata.train"]
    return words[3:]


def test_sigint_saves_after_the_optimizer_step_and_the_printed_command_resumes(monkeypatch, capsys):
    overrides = ["trainer.max_steps=7", "trainer.accumulate_grad_batches=2", "dataset.num_workers=1"]
    expected = train_mean_model("uninterrupted", *overrides)
    train_mean_model("start", *overrides, "trainer.max_steps=1")
    monkeypatch.setenv("SIGINT_AT_STEP", "2")
    with pytest.raises(SystemExit, match="130"):
        train_mean_model("$(touch x) it's", *overrides, "load_checkpoint=start")
    assert read_last_checkpoint("$(touch x) it's")[0] == 3
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    main(parse_resume_arguments(capsys.readouterr().out))
    assert read_last_checkpoint("$(touch x) it's") == expected and not Path("x").exists()


def test_sigint_aborts_a_blocked_run_and_saves(monkeypatch, capsys):
    monkeypatch.setattr(interrupts, "_DEBOUNCE_SECONDS", 0)
    monkeypatch.setattr(interrupts, "_TIMEOUT_SECONDS", 0.05)
    with pytest.raises(SystemExit, match="130"):
        train_mean_model("run", f"model._target_={__name__}.StalledModel")
    assert "To resume" in capsys.readouterr().out
    resumed = train_mean_model("resumed", "load_checkpoint=run", "trainer.max_steps=6")
    assert read_last_checkpoint("run")[0] == 4 and resumed == train_mean_model("uninterrupted", "trainer.max_steps=6")


def test_ignored_sigint_stays_ignored(monkeypatch):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    monkeypatch.setenv("SIGINT_AT_STEP", "0")
    assert train_mean_model("run", "trainer.max_steps=2")[0] == 2


@pytest.mark.usefixtures("warm_subprocesses")
def test_sigint_on_one_rank_stops_all_ranks_in_one_directory(tmp_path, monkeypatch):
    (working_directory := tmp_path / '${x} "y" it\'s').mkdir()
    monkeypatch.chdir(working_directory)
    monkeypatch.setenv("SIGINT_AT_STEP", "1")
    overrides = ["dataset.global_batch_size=4", "dataset.train_size=12", "trainer.max_steps=5"]
    command = [sys.executable, "-m", "ocldata.train", *TINY_RUN, *overrides, "trainer=ddp_cpu"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 130 and "Traceback" not in result.stderr, result.stderr
    (run_directory,) = Path("outputs").iterdir()
    assert result.stdout.count("Running fit") == result.stdout.count("To resume") == 1
    assert read_last_checkpoint(run_directory)[0] == 2

    monkeypatch.delenv("SIGINT_AT_STEP")
    main([*parse_resume_arguments(result.stdout), "trainer.devices=1", "trainer.strategy=auto"])
    assert read_last_checkpoint(run_directory) == pytest.approx(train_mean_model("single", *overrides), abs=1e-6)
