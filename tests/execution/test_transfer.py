"""Deferred normalization, and the transfer to a device."""

from collections import OrderedDict, UserDict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import v2

from ocldata import WebdatasetDataModule
from ocldata import transforms as T
from ocldata.core.columns import RaggedColumn
from ocldata.errors import SampleError
from tests.support.batches import assert_same, create_image
from tests.support.tars import write_shards

CPU = torch.device("cpu")
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def normalize_image(image, **options):
    return next(T.Normalize(**options)([{"image": image}]))["image"]


@pytest.mark.parametrize("ragged", [False, True])
def test_a_flip_before_normalize_moves_masks_and_boxes_too(tmp_path, ragged):
    def create_members(n):
        image = create_image(n, 8, 9 + n % 2 * ragged)
        return {"image.npy": image, "mask.npy": image[..., 0] > 99, "box.npy": np.float32([[1, 2, 3, 4]])}

    shards = write_shards(tmp_path, [16], create_members)
    fused = {"a": T.RandomHorizontalFlip(masks="mask", boxes="box"), "b": T.Normalize()}
    plain = {**fused, "c": T.Select(["image", "mask", "box"])}
    one, other = (WebdatasetDataModule(shards, None, None, 8, None, c, collate="pad") for c in (fused, plain))
    for _ in range(2):
        batches = list(one.train_dataloader())
        assert_same(batches, list(other.train_dataloader()))
        assert len(batches[0]["box"][:, 0, 0].unique()) > 1
        assert torch.equal(batches[0]["mask"][..., :9], batches[0]["image"][:, 0, :, :9] > 99.5 / 127.5 - 1)


def test_a_loader_without_a_trainer_takes_a_device(tmp_path):
    shards = write_shards(tmp_path, [4], lambda n: {"image.npy": create_image(n), "n.cls": n})
    data = WebdatasetDataModule(shards, None, None, 4, None, {"a": T.Normalize()}, fields="n", dtypes={"n": "int8"})
    (batch,) = data.train_dataloader(device="meta")
    assert batch["image"].is_meta and batch["image"].shape == (4, 3, 24, 32) and batch["n"].dtype == torch.int8


@pytest.mark.parametrize("mapping_type", [OrderedDict, UserDict, frozendict])
def test_a_collate_may_return_any_mapping_type(tmp_path, mapping_type):
    def collate(samples):
        return mapping_type(number=torch.tensor([sample["number"] for sample in samples], dtype=torch.int16))

    shards = write_shards(tmp_path, [4])
    datamodule = WebdatasetDataModule(None, shards, batch_size=4, collate=collate, dtypes={"number": "float32"})
    (batch,) = datamodule.val_dataloader()
    assert (
        type(batch) is mapping_type
        and batch["number"].dtype == torch.float32
        and batch["number"].tolist() == [0, 1, 2, 3]
    )


def test_normalize_equals_torchvision():
    expected = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])(
        create_image(0)
    )
    torch.testing.assert_close(normalize_image(create_image(0), mean=MEAN, std=STD), expected.as_subclass(torch.Tensor))
    assert normalize_image(np.array([[[0], [255]]], np.uint8)).tolist() == [[[-1, 1]]]
    assert normalize_image(np.array([[[0], [65535]]], np.uint16)).tolist() == [[[-1, 1]]]
    with pytest.raises(SampleError, match=r"'image' is float32 \[3, 24, 32\]"):
        normalize_image(expected)


def assert_deferred_equals_numpy(images, mean):
    flips, normalize = np.arange(len(images)) % 2 > 0, T.Normalize(mean=mean, std=0.23)
    flipped = np.stack([image[..., ::-1, :] if flip else image for image, flip in zip(images, flips, strict=True)])
    expected = torch.from_numpy((flipped - np.float32(mean * 255)) / np.float32(0.23 * 255)).movedim(-1, -3)
    column = normalize.normalize_column("image", RaggedColumn.from_arrays(list(images)), flips)
    assert_same(column.materialize(CPU), expected)
    assert_same(column._materialize_with_torch(CPU), expected)  # The path of a GPU.
    assert_same(torch.stack(list(column)), expected)


@given(st.lists(st.integers(1, 3), max_size=2), st.integers(1, 5), st.integers(1, 70), st.integers(1, 4))
def test_deferred_normalization_equals_numpy_on_every_path(frames, height, width, channels):
    images = np.random.default_rng(0).integers(0, 256, (2, *frames, height, width, channels), np.uint8)
    assert_deferred_equals_numpy(images, np.linspace(0.1, 0.6, channels))


@pytest.mark.parametrize("shape", [(2, 300, 320, 3), (600, 321, 3), (1000, 320, 2)])
def test_batches_larger_than_the_cpu_cache_have_the_same_values(shape):
    images = np.random.default_rng(0).integers(0, 256, (4, *shape), np.uint8)
    assert_deferred_equals_numpy(images, np.linspace(0.4, 0.6, shape[-1]))


@pytest.mark.parametrize(("field", "on_device"), [("n", False), ("image", True)])
def test_images_stay_uint8_until_the_transfer_despite_a_batch_transform(tmp_path, monkeypatch, field, on_device):
    transferred, move = [], torch.Tensor.to

    def record_transfer(tensor, *arguments, **options):
        if tensor.is_cpu and tensor.shape[0] == 4 and tensor.ndim == 4:
            transferred.append(tensor.dtype)
        return move(tensor, *arguments, **options)

    monkeypatch.setattr(torch.Tensor, "to", record_transfer)
    shards = write_shards(tmp_path, [4], lambda n: {"image.npy": create_image(n), "n.cls": n})
    transforms = {"a": T.Normalize(), "b": T.SimpleTransform({field: lambda x: x[:, None]}, True, on_device=on_device)}
    datamodule = WebdatasetDataModule(shards, batch_size=4, train_transforms=transforms, num_workers=0)
    (batch,) = datamodule.train_dataloader(device="meta")
    assert transferred == [torch.uint8] and batch[field].shape[:2] == (4, 1)
    assert batch["image"].is_meta and batch["image"].dtype == torch.float32
