"""Building datamodules from dataset configs."""

import dataclasses

import numpy as np
import pytest
import torch

import ocldata
from ocldata import config, load_datamodule
from ocldata.errors import ConfigError
from tests.support.configs import load_first_batch, write_yaml
from tests.support.tars import write_shards


def test_public_names_exist():
    assert all(callable(getattr(ocldata, name)) for name in ocldata.__all__)
    assert ocldata.transforms.Map and not hasattr(ocldata, "nothing")


def test_the_root_seed_reaches_the_datamodule_unless_it_has_its_own():
    def load_images(*overrides):
        return load_first_batch(load_datamodule("dummy", overrides))["image"]

    assert torch.equal(load_images("seed=3"), load_images("dataset.seed=3"))
    assert torch.equal(load_images("seed=3", "dataset.seed=0"), load_images("seed=0"))
    assert not torch.equal(load_images("seed=3"), load_images("seed=0"))


def test_the_root_seed_does_not_fix_poisson_draws():
    overrides = ["seed=3", "dataset.sampling=poisson", "dataset.train_size=10000", "dataset.batch_size=16"]
    first, second = (load_first_batch(load_datamodule("dummy", overrides))["__key__"] for _ in range(2))
    assert first != second


def test_registered_kinds_and_collates(tmp_path):
    @dataclasses.dataclass
    class CountConfig:
        count: int = 2

    def make(**arguments):
        return ocldata.DummyDataModule({"x": [1]}, {"x": "uniform"}, arguments["count"], collate="keys")

    ocldata.register_dataset("count", CountConfig, make)
    ocldata.register_collate("keys", lambda samples: {"names": [sample["__key__"] for sample in samples]})
    write_yaml(tmp_path, "dataset/mine", "defaults: [base_count, _self_]\ncount: 3")
    assert load_first_batch(load_datamodule("mine", config_dir=tmp_path), "val")["names"] == ["0", "1", "2"]
    with pytest.raises(ConfigError, match="'count'"):
        load_datamodule("mine", ["+dataset.cont=1"], config_dir=tmp_path)


def test_mixing_from_yaml(tmp_path):
    text = """
        defaults: [base_mixed, dummy@datasets.a, dummy@datasets.b, _self_]
        weights: {a: 3, b: 1}
        batch_size: 8
        num_workers: 0
    """
    write_yaml(tmp_path, "dataset/both", text)
    datamodule = load_datamodule("both", ["dataset.datasets.b.train_size=50"], config_dir=tmp_path)
    assert load_first_batch(datamodule)["image"].shape == (8, 3, 64, 64)


def test_yaml_in_the_style_of_oclf(tmp_path, monkeypatch):
    def sample(number):
        image = np.full((8, 12, 3), number * 10, np.uint8)
        return {"image.npy.gz": image, "mask.npy.gz": image[None, ..., :1], "count.npy": np.float32([number])}

    write_shards(tmp_path / "toys/val", [3, 3], sample)
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    files = {
        "dataset/toys": """
            _target_: ocldata.datasets.WebdatasetDataModule
            val_shards: "${oc.env:DATASET_PREFIX}/toys/val/shard-{000000..000001}.tar"
            val_size: 6
            test_shards:
            use_autopadding: true
        """,
        "dataset/few_toys": """
            defaults:
              - toys
            eval_transforms:
              01_few:
                _target_: ocldata.transforms.Filter
                predicate: "${lambda_fn:'lambda count: count.item() != float(\\"1\\")'}"
                fields: [count]
        """,
        "experiment/toys/_steps": """
            # @package _global_
            dataset:
              eval_transforms:
                03a_steps:
                  _target_: ocldata.transforms.SimpleTransform
                  batch_transform: false
                  transforms:
                    mask: {_target_: ocldata.preprocessing.MaskToTensor}
                    image:
                      _target_: torchvision.transforms.Compose
                      transforms:
                        - _target_: torchvision.transforms.ToTensor
                        - _target_: torchvision.transforms.Resize
                          size: 4
                          interpolation: ${torchvision_interpolation_mode:BICUBIC}
                        - "${lambda_fn:'lambda image: image * 255'}"
        """,
        "experiment/toys/few": "# @package _global_\ndefaults: [/dataset: few_toys, /experiment/toys/_steps, _self_]",
    }
    for name, text in files.items():
        write_yaml(tmp_path / "conf", name, text)
    arguments = ["+experiment=toys/few", "dataset.batch_size=4"]
    batch = load_first_batch(config.compose_datamodule([*arguments, "dataset.num_workers=0"], tmp_path / "conf"), "val")
    torch.testing.assert_close(batch["image"], torch.tensor([0.0, 20, 30, 40]).view(4, 1, 1, 1).expand(4, 3, 4, 6))
    assert batch["mask"].mean(dim=(1, 2, 3)).tolist() == [0, 1, 1, 1]
    with pytest.raises(ConfigError, match="override /dataset"):
        config.compose_datamodule([*arguments, "+dataset=toys"], tmp_path / "conf")


def test_dummy_datamodule_accepts_a_webdataset_config(tmp_path):
    write_yaml(tmp_path, "dataset/mine", "defaults: [base_webdataset, _self_]\ntrain_shards: data\nunique_keys: true")
    overrides = ["_target_=ocldata.DummyDataModule", "data_shapes={x:[2]}", "data_types={x:uniform}"]
    datamodule = load_datamodule("mine", [f"dataset.{line}" for line in overrides], config_dir=tmp_path)
    assert load_first_batch(datamodule)["x"].shape == (32, 2)


@pytest.mark.parametrize("target", ["torch.nn.ReLU", "ocldata.transforms.Normalize", "os.getcwd"])
def test_target_that_is_no_datamodule_is_refused(tmp_path, target):
    write_yaml(tmp_path, "dataset/mine", f"_target_: {target}")
    with pytest.raises(ConfigError, match=r"dataset\._target_ must build a datamodule"):
        load_datamodule("mine", config_dir=tmp_path)
