"""Delivery to a GPU, against the CPU path. The same logic runs on the CPU in tests/execution/test_transfer.py."""

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

from ocldata import WebdatasetDataModule
from ocldata import transforms as T
from ocldata.transforms import Normalize, RandomHorizontalFlip, SimpleTransform
from tests.support.encoders import CountingEncoder, write_images
from tests.support.tars import write_shards

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def create_members(number):
    rng = np.random.default_rng(number)
    image, mask = rng.integers(0, 256, (96, 80, 3), np.uint8), rng.integers(0, 2, (3, 96, 80), np.uint8)
    return {"image.npy": image, "mask.npy": mask, "ids.npy": rng.integers(0, 999, 5, np.int16)}


@pytest.fixture
def create_datamodule(tmp_path):
    shards = write_shards(tmp_path, [100, 60], create_members)

    def create_datamodule(has_user_transform=False, **options):
        transforms = {
            "a": SimpleTransform({"ids": np.negative}) if has_user_transform else None,
            "b": RandomHorizontalFlip(masks="mask"),
            "c": Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225]),
        }
        options = {"fields": "ids", "dtypes": {"ids": "int64", "mask": "bfloat16"}, **options}
        return WebdatasetDataModule(shards, shards, None, 16, None, transforms, transforms, **options)

    return create_datamodule


def assert_same_on_gpu(actual, expected):
    assert [batch["__key__"] for batch in actual] == [batch["__key__"] for batch in expected]
    for batch, reference in zip(actual, expected, strict=True):
        for field in ("image", "mask", "ids"):
            assert batch[field].is_cuda and batch[field].is_contiguous()
            torch.testing.assert_close(batch[field].cpu(), reference[field], rtol=0, atol=0)


@pytest.mark.parametrize(("workers", "has_user_transform"), [(0, False), (4, False), (4, True)])
def test_values_equal_the_cpu_path(create_datamodule, workers, has_user_transform):
    on_cpu = create_datamodule(has_user_transform, num_workers=0, cache="off").train_dataloader()
    on_gpu = create_datamodule(has_user_transform, num_workers=workers).train_dataloader(device="cuda")
    for _ in range(2):
        assert_same_on_gpu(list(on_gpu), list(on_cpu))


def test_a_batch_is_not_overwritten_while_the_gpu_lags(create_datamodule):
    expected = [batch["image"].double().sum() for batch in create_datamodule(num_workers=0).train_dataloader()]
    sums = []
    for batch in create_datamodule(num_workers=4).train_dataloader(device="cuda"):
        torch.cuda._sleep(50_000_000)
        sums.append(batch["image"].double().sum())
    torch.testing.assert_close(torch.stack(sums).cpu(), torch.stack(expected))


def test_lightning_needs_no_setting(create_datamodule):
    class Recorder(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, batch):
            self.seen.append(batch)
            return (batch["image"] * self.weight).mean()

        def validation_step(self, batch):
            self.log("mean", batch["image"].mean())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    model, data = Recorder(), create_datamodule()
    pl.Trainer(accelerator="gpu", devices=1, max_epochs=1, barebones=True).fit(model, data)
    assert data.loaders["train"].device.type == "cuda"
    assert_same_on_gpu(model.seen, list(create_datamodule().train_dataloader()))


@pytest.mark.parametrize("mix", [T.MixUp, T.CutMix])
def test_erasing_mixing_and_views_equal_the_cpu_path(tmp_path, mix):
    shards = write_shards(tmp_path, [48], lambda number: create_members(number) | {"label.cls": number % 5})
    view = {"count": 2, "transforms": {"a": T.RandomResizedCrop(32), "b": Normalize()}}
    transforms = {
        "a": T.DuplicateFields({"image": "copy"}),
        "b": T.MultiView({"views": view}, field="copy"),
        "c": Normalize(),
        "d": T.RandomErasing(value="random"),
        "e": mix(num_classes=5),
    }
    on_cpu, on_gpu = (
        WebdatasetDataModule(shards, batch_size=16, train_transforms=transforms).train_dataloader(device=device)
        for device in ("cpu", "cuda")
    )
    assert [node.name for node in on_gpu.plan.get_stage("device").nodes] == ["e"]
    for expected, actual in zip([*on_cpu, *on_cpu], [*on_gpu, *on_gpu], strict=True):
        for field in ("image", "views", "label"):
            assert actual[field].is_cuda
            torch.testing.assert_close(actual[field].cpu(), expected[field], rtol=0, atol=0)


def test_a_users_transform_on_the_device_is_seeded_and_leaves_the_generator(create_datamodule):
    def load_images():
        datamodule = create_datamodule()
        datamodule.train_transforms["d"] = SimpleTransform({"image": torch.rand_like}, True, on_device=True)
        return torch.stack([batch["image"] for batch in datamodule.train_dataloader(device="cuda")])

    state, images = torch.cuda.get_rng_state(), load_images()
    assert torch.equal(torch.cuda.get_rng_state(), state) and not torch.equal(images[0], images[1])
    torch.cuda.manual_seed(1)
    assert images.is_cuda and torch.equal(load_images(), images)


@pytest.mark.parametrize("model_device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("executor", "later"), [("threads", None), ("processes", None), ("threads", SimpleTransform({"features": abs}))]
)
def test_model_features_are_cached_and_follow_the_weights(tmp_path, model_device, executor, later):
    model, log_path = CountingEncoder(str(tmp_path / "calls")).to(model_device), tmp_path / "calls"
    chain = {"a": RandomHorizontalFlip(), "b": Normalize(), "c": T.ModelFeatures(model), "d": later}
    shards = write_images(tmp_path / "images")
    datamodule = WebdatasetDataModule(shards, batch_size=4, train_transforms=chain, executor=executor)
    loader, images = datamodule.train_dataloader(device="cuda"), set()

    def check_batch(batch):
        torch.cuda._sleep(10_000_000)
        expected = model.compute_features(batch["image"].to(model_device)).half().cuda()
        assert torch.equal(batch["features"], expected.abs() if later else expected)
        images.update(image.cpu().numpy().tobytes() for image in batch["image"])

    with torch.autocast("cuda"):
        for _ in range(8):
            for batch in loader:
                check_batch(batch)
    assert log_path.stat().st_size == len(images)
    for batch in loader:
        check_batch(batch)
        model.weight.detach().mul_(2)
    assert (model.weight.device.type, model.training) == (model_device, True)
    datamodule.close()


def test_model_features_leave_the_cuda_generator_alone(tmp_path):
    class NoisyEncoder(torch.nn.Module):
        def forward(self, images):
            assert images.is_cuda
            return torch.rand_like(images)

    chain = {"a": T.RandomCrop(4), "b": Normalize(), "c": T.ModelFeatures(NoisyEncoder())}
    datamodule = WebdatasetDataModule(write_images(tmp_path), batch_size=4, train_transforms=chain)
    state = torch.cuda.get_rng_state()
    assert all(batch["features"].is_cuda for batch in datamodule.train_dataloader(device="cuda"))
    assert torch.equal(torch.cuda.get_rng_state(), state)
