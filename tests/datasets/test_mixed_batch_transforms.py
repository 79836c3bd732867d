import numpy as np
import pytest
import torch

from ocldata import WebdatasetDataModule
from ocldata import transforms as T
from ocldata.datasets import MixedDataModule
from ocldata.errors import ConfigError
from tests.support.configs import load_first_batch
from tests.support.tars import write_shards


@pytest.fixture
def create_mixture(tmp_path):
    shards = write_shards(tmp_path, [4], lambda n: {"image.npy": np.full((4, 4, 3), n, np.uint8), "label.cls": n})

    def create_mixture(first=None, second=None, **options):
        chains = {
            name: {"a": T.Normalize(mean=0, std=1 / 255), "m": mix} for name, mix in [("x", first), ("y", second)]
        }
        datasets = {name: WebdatasetDataModule(shards, train_transforms=chain) for name, chain in chains.items()}
        return MixedDataModule(datasets, batch_size=8, seed=0, **options)

    return create_mixture


def test_the_mixtures_transform_equals_the_datasets_shared_one(create_mixture):
    own = {"train_transforms": {"m": T.MixUp(num_classes=4)}}
    expected = load_first_batch(create_mixture(**own))
    assert (expected["label"] > 0).sum() > 8
    torch.testing.assert_close(expected["label"] @ torch.arange(4.0), expected["image"][:, 0, 0, 0])
    for module in (
        create_mixture(T.MixUp(num_classes=4), T.MixUp(num_classes=4)),
        create_mixture(T.CutMix(num_classes=9), None, **own),
        MixedDataModule({"inner": create_mixture(**own)}, batch_size=8, seed=0),
    ):
        batch = load_first_batch(module)
        assert batch["label"].max() == expected["label"].max()
        torch.testing.assert_close(batch["label"] @ torch.arange(4.0), batch["image"][:, 0, 0, 0])


def test_null_removes_the_datasets_transform(create_mixture):
    module = create_mixture(T.MixUp(num_classes=4), T.CutMix(num_classes=4), train_transforms={"m": None})
    assert load_first_batch(module)["label"].shape == (8,)


def test_disagreeing_and_sample_transforms_are_errors(create_mixture):
    for second in (None, T.MixUp(num_classes=5), T.CutMix(num_classes=4)):
        with pytest.raises(ConfigError, match=r"datasets\.x and datasets\.y differ in the batch transform 'm'"):
            create_mixture(T.MixUp(num_classes=4), second).train_dataloader()
    with pytest.raises(ConfigError, match=r"eval_transforms\.a: a mixture takes only batch transforms"):
        create_mixture(eval_transforms={"a": T.RandomCrop(2)})
