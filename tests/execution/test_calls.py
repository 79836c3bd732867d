"""Random draws belong to a sample or batch, the epoch and the seed, whichever generator they come from."""

import multiprocessing
import random

import numpy as np
import pytest
import torch

from ocldata import MixedDataModule, WebdatasetDataModule
from ocldata import transforms as T
from tests.support.batches import assert_same, create_image
from tests.support.generators import OwnedGenerators
from tests.support.tars import write_shards


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "data", [16], lambda n: {"image.npy": create_image(0, 12, 12), "number.cls": n})


class RandomCollate(OwnedGenerators):
    def __call__(self, samples):
        return {"number": torch.from_numpy(super().__call__(0))[None]}


def load_draws(loader, epoch_count=2):
    return torch.cat([batch["number"] for _ in range(epoch_count) for batch in loader])


def assert_distinct(draws):
    assert len(draws.unique()) == draws.numel()


USAGES = {
    "unseeded": lambda: {"train_transforms": {"a": T.SimpleTransform({"number": OwnedGenerators(None)})}},
    "seeded": lambda: {"train_transforms": {"a": T.SimpleTransform({"number": OwnedGenerators()})}},
    "lazy": lambda: {"train_transforms": {"a": T.SimpleTransform({"number": OwnedGenerators(first_number=0)})}},
    "late": lambda: {"train_transforms": {"a": T.SimpleTransform({"number": OwnedGenerators(first_number=6)})}},
    "collate": lambda: {"collate": RandomCollate(first_number=0)},
}


@pytest.mark.parametrize("usage", USAGES)
def test_owned_generators_give_distinct_draws_that_follow_the_seed(shards, usage):
    def load(**options):
        datamodule = WebdatasetDataModule(shards, batch_size=4, shuffle_train=False, **USAGES[usage](), **options)
        return load_draws(datamodule.train_dataloader())

    expected = load(num_workers=0)
    assert_distinct(torch.cat([expected, load(num_workers=0, seed=1)]))
    for executor in ("threads", "processes"):
        assert_same(load(executor=executor), expected)


@pytest.mark.usefixtures("warm_subprocesses")
def test_spawned_workers_seed_owned_and_global_generators_alike(shards, monkeypatch):
    def load(worker_count):
        transforms = {
            "a": T.RandomCrop(8),
            "b": T.Normalize(),
            "c": T.SimpleTransform({"image": torch.randn_like, "number": OwnedGenerators(None)}),
        }
        datamodule = WebdatasetDataModule(shards, batch_size=4, train_transforms=transforms, num_workers=worker_count)
        return list(datamodule.train_dataloader())

    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none=False: "spawn")
    assert_same(load(1), load(0))


def test_loading_preserves_a_generator_that_the_training_loop_shares(shards):
    generator = np.random.default_rng(0)
    transforms = {"a": T.SimpleTransform({"number": lambda _: generator.random()})}
    loader = WebdatasetDataModule(shards, batch_size=4, train_transforms=transforms, num_workers=0).train_dataloader()
    assert [generator.random() for _ in loader] == np.random.default_rng(0).random(4).tolist()


@pytest.mark.filterwarnings("ignore")
def test_albumentations_draws_follow_the_seed(shards, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    albumentations = pytest.importorskip("albumentations")

    def load(**options):
        augment = albumentations.Compose([albumentations.RandomCrop(8, 8), albumentations.GaussNoise(p=1)])
        transforms = {"a": T.SimpleTransform({"image": lambda image: augment(image=image)["image"]})}
        loader = WebdatasetDataModule(shards, batch_size=4, train_transforms=transforms, **options).train_dataloader()
        return torch.cat([batch["image"] for _ in range(2) for batch in loader])

    expected = load(num_workers=0)
    assert len(torch.cat([expected, load(num_workers=0, seed=1)]).unique(dim=0)) == 64
    assert_same(load(num_workers=2), expected)


def draw_number(_):
    return np.random.rand()


def test_the_datasets_of_a_mixture_draw_independently(shards):
    transforms = {"a": T.SimpleTransform({"number": draw_number}), "b": T.RandomResizedCrop(4)}
    datasets = {name: WebdatasetDataModule(shards, train_transforms=transforms) for name in "ab"}
    loader = MixedDataModule(datasets, {"a": 3, "b": 1}, 64, batch_size=8, num_workers=0).train_dataloader()
    assert_distinct(load_draws(loader))
    crops = {"a": set(), "b": set()}
    for batch in MixedDataModule(datasets, batch_size=1, num_workers=0).train_dataloader():
        crops[batch["__dataset__"][0]].add((batch["__key__"][0], batch["image"].numpy().tobytes()))
    assert len(crops["a"] & crops["b"]) <= 1


@pytest.mark.parametrize("seed", [None, 0])
def test_batch_transforms_draw_independently_under_poisson_sampling(shards, seed):
    transforms = {"a": T.Map(lambda batch: {"number": torch.rand(1, dtype=torch.float64)}, batch_transform=True)}
    options = {"batch_size": 4, "sampling": "poisson", "seed": seed, "num_workers": 0}
    draws = load_draws(WebdatasetDataModule(shards, train_transforms=transforms, **options).train_dataloader(), 8)
    assert len(draws) > 24
    assert_distinct(draws)


class RandomStream(T.Transform):
    def __call__(self, samples):
        return (sample | {"noise": random.random()} for sample in samples)


@pytest.mark.parametrize(
    "transform",
    [
        T.RandomCrop(4),
        T.SampleSlices(2, "image", per_epoch=True),
        T.SimpleTransform({"image": lambda image: image + torch.rand(())}, batch_transform=True),
        RandomStream(),
    ],
    ids=["builtin", "expansion", "batch", "streaming"],
)
def test_evaluation_draws_are_the_same_in_every_epoch(shards, transform):
    transforms = {"a": T.SimpleTransform({"number": OwnedGenerators(None)}), "b": transform}
    datamodule = WebdatasetDataModule(None, shards, shards, 4, eval_transforms=transforms, fields="image")
    expected = list(loader := datamodule.val_dataloader())
    assert len(load_draws(expected, 1).unique()) == 16 * 5
    for batches in (loader, datamodule.val_dataloader(), datamodule.test_dataloader()):
        assert_same(list(batches), expected)
