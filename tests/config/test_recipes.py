"""The preprocessing configs of published training recipes."""

import numpy as np
import pytest
import torch
from PIL import Image

from ocldata import load_datamodule
from ocldata.cli import main as run_cli
from ocldata.errors import ConfigError
from tests.support.configs import load_first_batch
from tests.support.tars import write_shards

GLOBAL_SHAPE = (2, 1, 3, 224, 224)


@pytest.fixture
def source_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path / "prefix"))
    for index in range(12):
        path = tmp_path / "source" / ("train", "val")[index % 2] / ("cat", "dog", "fox")[index % 3] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(index).integers(0, 256, (30, 40, 3), np.uint8)).save(path)
    return tmp_path / "source"


def get_shapes(batch):
    return {field: value.shape for field, value in batch.items() if torch.is_tensor(value)}


def test_recipes_run_in_threads_on_prepared_classes(source_directory):
    run_cli(["prepare", "folder", "--source", str(source_directory)])
    for name, expected in {
        "deit": {"image": (2, 3, 224, 224), "label": (2, 3)},
        "simclr": {"views": (2, 2, 3, 224, 224), "label": (2,)},
        "dino_multi_crop": {
            "global_1": GLOBAL_SHAPE,
            "global_2": GLOBAL_SHAPE,
            "local": (2, 6, 3, 96, 96),
            "label": (2,),
        },
    }.items():
        module = load_datamodule("folder", [f"preprocessing={name}", "dataset.batch_size=2", "dataset.num_workers=2"])
        assert module.train_dataloader().plan.select_executor() == "threads"
        assert get_shapes(load_first_batch(module)) == expected
        assert get_shapes(load_first_batch(module, "val")) == {"image": (2, 3, 224, 224), "label": (2,)}


def test_deit_counts_the_classes_of_a_directory(source_directory):
    overrides = ["preprocessing=deit", f"dataset.root={source_directory}", "dataset.batch_size=2"]
    assert load_first_batch(load_datamodule("directory", overrides))["label"].shape == (2, 3)


def test_deit_needs_num_classes_without_class_names(tmp_path, monkeypatch):
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    shards = write_shards(
        tmp_path / "folder/train", [2], lambda n: {"image.npy": np.ones((9, 9, 3), np.uint8), "label.cls": n}
    )
    overrides = ["preprocessing=deit", f"dataset.train_shards={shards}", "dataset.batch_size=2"]
    with pytest.raises(ConfigError, match="needs 'num_classes'"):
        load_first_batch(load_datamodule("folder", overrides))
    module = load_datamodule("folder", [*overrides, "dataset.train_transforms.t99_mix.num_classes=7"])
    assert load_first_batch(module)["label"].shape == (2, 7)
