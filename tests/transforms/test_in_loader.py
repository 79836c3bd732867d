"""Transforms together with the loader and its cache."""

import numpy as np
import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from ocldata import WebdatasetDataModule, preprocessing
from ocldata import transforms as T
from ocldata.core.columns import RaggedColumn
from ocldata.errors import SampleError
from tests.support.batches import assert_same, create_image
from tests.support.tars import write_shards

FLOATS = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.5])]
UINT8 = [v2.ToImage(), v2.Resize(90), v2.CenterCrop(80)]


def create_members(number):
    image = create_image(number, 100, 120 + number)
    return {"image.npy": image, "mask.npy": np.stack([image[..., :1] > 99, image[..., :1] <= 99]).astype(np.uint8)}


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "data", [8], create_members)


def test_edited_size_applies_from_the_next_epoch(shards):
    chain = {"a": T.SimpleTransform({"image": v2.Compose([v2.ToImage(), resize := v2.Resize([8, 8])])})}
    datamodule = WebdatasetDataModule(shards, batch_size=8, train_transforms=chain, num_workers=0)
    loader = datamodule.train_dataloader()
    for size in (9, 8, 9, 10):
        resize.size = [size, size]
        assert [batch["image"].shape[-1] for batch in loader] == [size]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "image",
    [
        v2.Compose([*UINT8, v2.ColorJitter(0.5, 0.5), v2.RandomHorizontalFlip(), *FLOATS]),
        v1.Compose([v1.ToTensor(), v1.Resize(90), v1.CenterCrop(80), v1.Normalize(0.5, 0.5)]),
        v1.Compose([v1.ToPILImage(), v1.Resize(90), v1.RandomCrop(80), v1.ToTensor()]),
        torch.nn.Sequential(*UINT8),
        v2.Compose([v2.ToImage(), v2.RandomResizedCrop(80), v2.ColorJitter(0.5, 0.5), *FLOATS]),
    ],
    ids=["v2", "v1", "PIL", "Sequential", "random crop"],
)
def test_split_chain_equals_unsplit_chain(shards, cache_dir, image):
    mask = v1.Compose([preprocessing.MultiMaskToTensor(), preprocessing.ResizeNearestExact([80, 80])])

    def collect_epochs(functions, **options):
        chain = {"a": T.SimpleTransform(functions)}
        datamodule = WebdatasetDataModule(shards, batch_size=4, train_transforms=chain, **options)
        loader = datamodule.train_dataloader()
        return [list(loader), list(loader), list(datamodule.train_data_iterator())]

    expected = collect_epochs({"image": lambda value: image(value), "mask": lambda value: mask(value)}, cache="off")
    assert_same(collect_epochs({"image": image, "mask": mask}, num_workers=0), expected)
    assert_same(collect_epochs({"image": image, "mask": mask}, num_workers=0, cache="off"), expected)
    (data_file,) = cache_dir.glob("samples/*/data")
    masks = 8 * 2 * 80 * 80 * 4
    assert data_file.stat().st_size < 8 * 80 * 80 * 3 * 4 + masks // 8


def test_steps_after_a_pure_one_see_the_same_layout_from_the_cache_and_without(shards):
    chain = {
        "a": T.SimpleTransform({"image": lambda image: torch.from_numpy(image[:9, :9]).permute(2, 0, 1)}, pure=True),
        "b": T.SimpleTransform({"image": lambda image: torch.tensor(image.stride())}),
    }
    loader = WebdatasetDataModule(shards, batch_size=8, train_transforms=chain, num_workers=0).train_dataloader()
    assert [batch["image"].unique(dim=0).tolist() for _ in range(2) for batch in loader] == [[[81, 9, 1]]] * 2


def test_cached_epochs_do_not_iterate_rows(tmp_path, monkeypatch):
    shards = write_shards(tmp_path, [16], lambda n: {"jpg.npy": create_image(n, 30 + n, 40), "n.cls": n})
    chain = {
        "a": T.RandomResizedCrop(20, images="jpg"),
        "b": T.Rename({"jpg": "image"}),
        "c": T.Resize(16),
        "d": T.RandomHorizontalFlip(),
        "e": T.Normalize(),
    }
    cached, plain = (
        WebdatasetDataModule(shards, batch_size=4, train_transforms=chain, fields="n", cache=cache).train_dataloader()
        for cache in ("auto", "off")
    )
    assert_same(list(cached), list(plain))
    expected = list(plain)
    monkeypatch.setattr(RaggedColumn, "__iter__", None)
    assert_same(list(cached), expected)


def test_an_error_in_a_cached_epoch_names_its_sample(tmp_path):
    shards = write_shards(tmp_path, [4], lambda n: {"image.npy": create_image(n, 9 if n == 2 else 30)})
    list(WebdatasetDataModule(shards, batch_size=4, train_transforms={"a": T.RandomCrop(8)}).train_dataloader())
    with pytest.raises(SampleError, match=r"key '2'.*too small"):
        list(WebdatasetDataModule(shards, batch_size=4, train_transforms={"a": T.RandomCrop(10)}).train_dataloader())
