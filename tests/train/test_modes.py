"""`mode=predict`, `load_weights`, and evaluation with a run's saved config."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from omegaconf import OmegaConf

import ocldata
from ocldata.train import main, predictions
from ocldata.train.weights import WeightLoader
from tests.support.training import TINY_RUN, MeanModel, read_last_checkpoint, train_mean_model


def read_predictions(run_directory):
    return [sample for path in sorted(Path(run_directory, "predictions").iterdir()) for sample in torch.load(path)]


def compute_expected(weight, *overrides):
    samples = ocldata.load_datamodule("dummy", overrides).test_data_iterator()
    return {sample["__key__"]: pytest.approx(weight * float(sample["image"][0, 0, 0])) for sample in samples}


class LateModel(MeanModel):
    def setup(self, stage):
        if not hasattr(self, "head"):
            self.head = torch.nn.Linear(1, 1)


class WiderModel(MeanModel):
    def __init__(self, is_strict: bool = True):
        super().__init__(rate=0.0)
        self.head, self.strict_loading = torch.nn.Linear(2, 1), is_strict


class ScalarModel(pl.LightningModule):
    def predict_step(self, batch, batch_idx):
        return {"mean": batch["image"].mean()}


def test_predict_writes_each_sample_once_in_bounded_parts(monkeypatch, capsys):
    _, weight = train_mean_model("run", "trainer.max_steps=2", "dataset.test_size=9", "dataset.batch_size=2", "seed=3")
    monkeypatch.setattr(predictions, "_MAX_PART_SAMPLES", 4)
    main(["mode=predict", "load_checkpoint=run", "hydra.run.dir=out"])
    samples = read_predictions("out")
    assert {one["__key__"]: one["scaled"].item() for one in samples} == compute_expected(
        weight, "dataset.test_size=9", "seed=3"
    )
    assert len(samples) == 9 and len(list(Path("out/predictions").iterdir())) == 3
    assert "9 samples in" in capsys.readouterr().out
    main(["mode=predict", "load_checkpoint=run/checkpoints/last.ckpt", "dataset.test_size=3", "hydra.run.dir=out"])
    assert [sample["__key__"] for sample in read_predictions("out")] == ["0", "1", "2"]


@pytest.mark.usefixtures("warm_subprocesses")
def test_predict_on_two_ranks_when_one_has_an_empty_batch():
    sizes = ["dataset.test_size=5", "dataset.batch_size=1"]
    _, weight = train_mean_model("run", "trainer.max_steps=1", *sizes)
    overrides = ["mode=predict", "load_checkpoint=run", "hydra.run.dir=out", "trainer.devices=2"]
    command = [sys.executable, "-m", "ocldata.train", *overrides, "trainer.strategy=ddp_fork"]
    subprocess.run(command, check=True, timeout=300)
    samples = read_predictions("out")
    assert len(samples) == 5
    assert {one["__key__"]: one["scaled"].item() for one in samples} == compute_expected(weight, *sizes)


def test_predict_with_the_default_model_and_with_a_scalar_output():
    main(["+dataset=dummy", "trainer.accelerator=cpu", "mode=predict", "hydra.run.dir=out"])
    height, width = next(ocldata.load_datamodule("dummy").test_data_iterator())["image"].shape[-2:]
    sample = read_predictions("out")[0]
    assert sample["segments"].shape == (height, width) and sample["slots"].shape == (7, 32)
    with pytest.raises(SystemExit, match=r"output\['mean'\] is a Tensor of shape \[\]"):
        main([*TINY_RUN, f"model._target_={__name__}.ScalarModel", "mode=predict"])


def test_load_weights_starts_a_new_run_on_other_data():
    _, weight = train_mean_model("first", "trainer.max_steps=3")
    other_data = ["dataset.train_size=20", "seed=1"]
    with pytest.raises(SystemExit, match="load_weights"):
        train_mean_model("resumed", "load_checkpoint=first", "trainer.max_steps=4", *other_data)
    assert train_mean_model("frozen", "load_weights=first", "model.rate=0", "trainer.max_steps=1", *other_data) == (
        1,
        weight,
    )
    expected = train_mean_model("whole", "load_weights=first", "trainer.max_steps=2")
    train_mean_model("split", "load_weights=first", "trainer.max_steps=1")
    assert train_mean_model("split", "load_weights=first", "trainer.max_steps=2") == expected
    with pytest.raises(SystemExit, match="Changed: load_weights"):
        train_mean_model("split", "load_weights=frozen", "trainer.max_steps=3")
    with pytest.raises(SystemExit, match="either load_checkpoint"):
        train_mean_model("both", "load_weights=first", "load_checkpoint=first")
    with pytest.raises(SystemExit, match=r"load_weights: .*absent does not exist"):
        train_mean_model("none", "load_weights=absent")


def test_load_weights_into_late_and_mismatched_layers():
    late = [f"model._target_={__name__}.LateModel", "trainer.max_steps=1"]
    _, weight = train_mean_model("first", *late)
    assert train_mean_model("late", *late, "model.rate=0", "seed=1", "load_weights=first")[1] == weight
    wider = [f"model._target_={__name__}.WiderModel", "trainer.max_steps=1", "load_weights=first"]
    with pytest.raises(SystemExit, match=r"1 of another shape, such as head\.weight"):
        train_mean_model("strict", *wider)
    assert train_mean_model("lenient", *wider, "model.is_strict=false")[1] == weight


def test_evaluation_takes_the_saved_config_with_overrides_on_top(capsys):
    train_mean_model("run", "trainer.max_steps=2", "model.label=saved", "dataset.batch_size=3", "seed=5")
    main(["mode=validate", "load_checkpoint=run", "dataset.batch_size=2", "hydra.run.dir=out"])
    assert f"{read_last_checkpoint('run')[1]:.4g}" in capsys.readouterr().out
    config = OmegaConf.load("out/.hydra/config.yaml")
    assert (config.model.label, config.seed, config.dataset.batch_size) == ("saved", 5, 2)
    main(["mode=test", "load_checkpoint=run", "hydra.run.dir=run"])
    main(["mode=test", "load_checkpoint=run"])
    assert [path.name.rpartition("_")[2] for path in Path("outputs").iterdir()] == ["test"]
    with pytest.raises(SystemExit, match="Did you mean 'batch_size'"):
        main(["mode=test", "load_checkpoint=run", "dataset.batchsize=2"])
    Path("run/checkpoints/last.ckpt").rename("moved.ckpt")
    with pytest.raises(SystemExit, match="not in a run directory"):
        main(["mode=test", "load_checkpoint=moved.ckpt"])


@dataclasses.dataclass
class CountConfig:
    sample_count: int = 6


def test_saved_config_of_a_registered_dataset_kind():
    def create_datamodule(sample_count):
        return ocldata.DummyDataModule({"image": [1, 1, 1]}, {"image": "uniform"}, test_size=sample_count)

    ocldata.register_dataset("count", CountConfig, create_datamodule)
    main([*TINY_RUN[1:], "+dataset=base_count", "dataset.sample_count=7", "trainer.max_steps=1", "hydra.run.dir=run"])
    main(["mode=predict", "load_checkpoint=run", "hydra.run.dir=out"])
    assert len(read_predictions("out")) == 7


def test_names_of_skipped_weights_are_escaped(caplog):
    model = WiderModel(is_strict=False)
    torch.save(model.state_dict() | {"\x1b[2J": torch.zeros(1)}, "weights.pt")
    WeightLoader("weights.pt").load_if_complete(model)
    assert caplog.messages[-1].endswith(r"1 unexpected, such as \x1b[2J.")
