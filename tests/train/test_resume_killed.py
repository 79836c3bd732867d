"""A killed and resumed run of the shipped model ends with the weights of an uninterrupted run."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from ocldata.train import main
from tests.support.tars import write_shards

DATASET = """
_target_: ocldata.WebdatasetDataModule
train_shards: {shards}
val_shards: {shards}
batch_size: 2
num_workers: 2
train_transforms:
  a: {{_target_: ocldata.transforms.RandomCrop, size: 16}}
  b: {{_target_: ocldata.transforms.Normalize}}
eval_transforms:
  b: {{_target_: ocldata.transforms.Normalize}}
"""


@pytest.mark.usefixtures("warm_subprocesses")
def test_resume_after_sigkill_is_bit_exact(tmp_path, monkeypatch):
    images = np.random.default_rng(0).integers(0, 256, (25, 20, 20, 3), np.uint8)
    shards = write_shards(tmp_path / "shards", [9, 16], lambda index: {"image.npy": images[index]})
    Path("conf/dataset").mkdir(parents=True)
    Path("conf/dataset/mine.yaml").write_text(DATASET.format(shards=shards))

    def build_arguments(name, kill_at="null"):
        model = ["model.width=8", "model.num_slots=2", "model.grid_size=2"]
        trainer = ["trainer.accelerator=cpu", "trainer.max_steps=16", "trainer.accumulate_grad_batches=2"]
        recorder = (
            f"+trainer.callbacks=[{{_target_:tests.support.training.BatchRecorder,path:{name}.txt,kill_at:{kill_at}}}]"
        )
        return ["--config-dir", "conf", "+dataset=mine", "seed=3", *model, *trainer, recorder, f"hydra.run.dir={name}"]

    threads = torch.get_num_threads()
    monkeypatch.setenv("OMP_NUM_THREADS", str(threads))  # Sums depend on it.
    killed = subprocess.run(
        [sys.executable, "-m", "ocldata.train", *build_arguments("killed", kill_at=13)], timeout=180
    )
    assert killed.returncode == -signal.SIGKILL
    main([*build_arguments("resumed"), "load_checkpoint=killed/checkpoints/last.ckpt"])
    main(build_arguments("uninterrupted"))

    killed, resumed, uninterrupted = (
        Path(f"{name}.txt").read_text().splitlines() for name in ("killed", "resumed", "uninterrupted")
    )
    assert killed == uninterrupted[:26] and resumed == uninterrupted[20:]
    weights = [torch.load(f"{name}/checkpoints/last.ckpt")["state_dict"] for name in ("resumed", "uninterrupted")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
