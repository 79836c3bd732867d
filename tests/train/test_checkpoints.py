"""Sharded checkpoints, and the optimizer settings of a resumed run."""

import shutil
from pathlib import Path

import pytest
import torch

from ocldata.train import main
from tests.support.training import TINY_RUN, train_mean_model

SHARDED = [
    "model._target_=tests.support.sharded_model.ShardedModel",
    "trainer.strategy._target_=pytorch_lightning.strategies.ModelParallelStrategy",
]


def test_sharded_checkpoint_is_replaced_and_resumes(capsys):
    def train(run_directory, max_steps, *overrides):
        main([*TINY_RUN, *SHARDED, f"hydra.run.dir={run_directory}", f"trainer.max_steps={max_steps}", *overrides])
        assert [path.name for path in Path(run_directory, "checkpoints").iterdir()] == ["last.ckpt"]
        assert torch.load(f"{run_directory}/checkpoints/last.ckpt/meta.pt")["global_step"] == max_steps
        return capsys.readouterr().out.rpartition("  weight")[2].split()[0]

    expected = train("uninterrupted", 13)
    train("first", 11)
    assert train("second", 13, "load_checkpoint=first/checkpoints/last.ckpt") == expected
    # The state after a kill between the two renames.
    shutil.copytree("first/checkpoints/last.ckpt", "first/checkpoints/last.ckpt.partial")
    Path("first/checkpoints/last.ckpt").rename("first/checkpoints/last.ckpt.previous")
    main([*TINY_RUN, *SHARDED, "mode=validate", "load_checkpoint=first"])
    assert "last.ckpt.previous" in capsys.readouterr().out
    assert train("first", 13) == expected
    with pytest.raises(SystemExit, match="it is sharded"):
        main([*TINY_RUN, "load_checkpoint=first"])


def test_resume_refuses_a_learning_rate_that_the_checkpoint_would_replace():
    train_mean_model("first", "trainer.max_steps=1")
    with pytest.raises(SystemExit, match=r"learning rate.*model\.rate"):
        train_mean_model("second", "load_checkpoint=first", "model.rate=0.2")
    assert train_mean_model("second", "load_checkpoint=first", "model.label=other", "trainer.max_steps=2")[0] == 2
