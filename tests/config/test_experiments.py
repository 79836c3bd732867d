"""The shipped Slot Attention experiments."""

import csv

import pytest
import torch
from hydra.types import RunMode
from hydra.utils import instantiate

from ocldata.config import compose_datamodule
from ocldata.config.composer import Composer
from ocldata.errors import MissingDataError
from ocldata.prepare.scenes import write_scenes
from ocldata.train import main as train


@pytest.mark.parametrize(("name", "slots", "filtered"), [("clevr6", 7, True), ("clevr10", 11, False)])
def test_the_clevr_experiments_have_the_papers_settings(name, slots, filtered):
    config = Composer().load_configuration("config", [f"+experiment=slot_attention/{name}"], RunMode.RUN)
    assert (config.dataset.global_batch_size, config.trainer.max_steps) == (64, 500_000)
    assert ("t00_filter" in config.dataset.train_transforms) == filtered
    with torch.device("meta"):
        model = instantiate(config.model)
        features = model.encoder(torch.empty(2, 3, 128, 128))
        assert features.shape == (2, 128 * 128, 64)
        assert model.decoder(torch.empty(2, model.attention.num_slots, 64)).shape == (2, slots, 4, 128, 128)

    # Counted from the layers of the authors' code.
    convolutions = (3 * 25 + 1) * 64 + 8 * (64 * 25 + 1) * 64 + (64 * 9 + 1) * 4
    positions, norms, start, gru = 2 * 5 * 64, 4 * 2 * 64, 2 * 64, 6 * 65 * 64
    dense = 2 * 65 * 64 + 3 * 64 * 64 + 65 * 128 + 129 * 64
    assert sum(p.numel() for p in model.parameters()) == convolutions + positions + norms + start + gru + dense


def test_scenes_experiment_trains_and_logs_metrics(tmp_path, monkeypatch):
    write_scenes(tmp_path / "clevr_with_masks", {"train": 8, "val": 6, "test": 1})
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    small = ["dataset.global_batch_size=2", "dataset.num_workers=0", "model.width=8", "trainer.max_steps=2"]
    train(["+experiment=slot_attention/scenes", "trainer.accelerator=cpu", f"hydra.run.dir={tmp_path}/run", *small])
    with next(tmp_path.glob("run/logs/*/metrics.csv")).open() as file:
        metrics = list(csv.DictReader(file))[-1]
    assert -1 < float(metrics["val/ari"]) < 1
    assert 0 < float(metrics["val/mbo"]) < 1

    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path / "empty"))
    with pytest.raises(SystemExit, match="ocldata prepare scenes"):
        train(["mode=test", f"load_checkpoint={tmp_path}/run"])
    with pytest.raises(MissingDataError, match="ocldata prepare scenes"):
        compose_datamodule(["+experiment=slot_attention/scenes"])


@pytest.mark.parametrize("override", ["dataset=coco", "+dataset=coco"])
def test_the_command_line_replaces_the_dataset_of_every_experiment(override):
    composer = Composer()
    for name in composer.list_choices("experiment"):
        config = composer.load_configuration("config", [f"+experiment={name}", override], RunMode.RUN)
        assert config.hydra.runtime.choices.dataset == "coco", name


def test_the_scenes_experiment_resizes_another_dataset():
    config = Composer().load_configuration("config", ["+experiment=slot_attention/scenes", "dataset=coco"], RunMode.RUN)
    assert instantiate(config.dataset.train_transforms.t20_resize).size == 32
