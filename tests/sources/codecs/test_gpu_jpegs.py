"""`decode: {image: gpu}`, on a GPU if there is one, and always with TorchCodec's CPU decoder as a substitute."""

import gzip
import io
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from ocldata import WebdatasetDataModule
from ocldata import transforms as T
from ocldata.errors import ConfigError, MissingExtraError, SampleError
from ocldata.sources.codecs import gpu_jpegs
from ocldata.sources.shards import ShardSource
from tests.support.batches import assert_same, create_image, get_keys
from tests.support.tars import read_all, write_shards, write_tar

GPU = {"image": "gpu"}
CHAIN = {"a": T.Resize(48), "b": T.RandomCrop(40), "c": T.RandomHorizontalFlip(), "d": T.Normalize()}


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    if not torch.version.cuda:
        pytest.skip("TorchCodec's wheel needs a CUDA build of torch")
    if request.param == "cpu":
        monkeypatch.setattr(gpu_jpegs, "_get_current_gpu", lambda _: (torch.device("cpu"), "stand-in"))
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


def encode_test_image(number, size=None, mode="RGB", image_format="JPEG", orientation=1, **options):
    image = Image.fromarray(create_image(number, 3, 4)).resize(size or (120 + number, 90 + number % 7), Image.BICUBIC)
    exif = Image.Exif()
    exif[0x0112] = orientation
    image.convert(mode).save(stream := io.BytesIO(), image_format, exif=exif, quality=92, **options)
    return stream.getvalue()


def write_image_shards(directory, replaced=None):
    return write_shards(
        directory, [30, 18], lambda n: {"image.jpg": (replaced or {}).get(n) or encode_test_image(n), "n.cls": n}
    )


def create_loader(shards, chain=CHAIN, decode=GPU, batch_size=8, **options):
    return WebdatasetDataModule(
        shards, None, None, batch_size, None, chain, decode=decode, **options
    ).train_dataloader()


def test_pixels_match_pillow_and_are_independent_of_batch(tmp_path, device):
    files = [
        *(encode_test_image(1, (333, 251), subsampling=subsampling) for subsampling in (0, 1, 2)),
        *(encode_test_image(2, orientation=orientation) for orientation in range(1, 9)),
        *(encode_test_image(3, mode=mode) for mode in ("L", "CMYK")),
        *(encode_test_image(4, size, subsampling=0) for size in [(1, 1), (7, 9), (20_000, 16)]),
        encode_test_image(5, progressive=True),
        encode_test_image(6, restart_marker_blocks=3),
        encode_test_image(7, keep_rgb=True, subsampling=0),
        encode_test_image(8, image_format="PNG"),
        encode_test_image(9) + b"\0\0",
    ]
    members = [(f"{number}.image.jpg", file) for number, file in enumerate(files)]
    others = [("zipped.image.jpg.gz", gzip.compress(files[0])), ("none.label.cls", 1)]
    source = ShardSource(write_tar(tmp_path / "all.tar", members + others), decode=GPU)
    *samples, zipped, imageless = read_all(source)
    for row, (sample, file) in enumerate(zip(samples, files, strict=True)):
        expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB"))
        assert sample["image"].shape == expected.shape and sample["image"].dtype == np.uint8, row
        assert np.abs(sample["image"].astype(int) - expected).mean() < 1.5, row
        assert_same(list(source.read(np.array([row]), source.fields)), [sample])
    assert_same(zipped["image"], samples[0]["image"])
    assert imageless == {"__key__": "none", "label": 1}


def test_batches_are_independent_of_cache_and_use_no_processes(tmp_path, device, monkeypatch):
    monkeypatch.setattr("ocldata.planning.passes.placement._MIN_FORKED_ROWS", 1)
    shards = write_image_shards(tmp_path)
    expected, loader = (create_loader(shards, batch_size=2, **one) for one in ({"cache": "off", "num_workers": 0}, {}))
    for _ in range(2):
        assert_same(list(loader), list(expected))
        assert loader.pipeline.executor_kind == "threads"
    assert loader.plan.stages[0].store.count_rows() == 48
    assert create_loader(shards, decode=None).plan.stages[0].store.count_rows() == 0


@pytest.mark.parametrize("damage", [lambda file: file[:-200], lambda file: file[:2] + bytes(99) + file[-2:]])
def test_a_damaged_file_is_named_and_can_be_skipped(tmp_path, device, damage):
    shards = write_image_shards(tmp_path, {17: damage(encode_test_image(17))})
    with pytest.raises(SampleError, match=r"shard-000000.tar, key '17': field 'image'"):
        list(create_loader(shards))
    assert sorted(map(int, get_keys(create_loader(shards, on_error="skip")))) == [n for n in range(48) if n != 17]


def test_only_rejected_file_falls_back_to_cpu(tmp_path, device, monkeypatch):
    shards = write_image_shards(tmp_path)
    on_cpu, source, on_gpu = (
        read_all(ShardSource(shards)),
        ShardSource(shards, decode=GPU),
        gpu_jpegs.GpuJpegDecoder._decode_on_gpu,
    )

    def decode_inverted(self, files):
        if encode_test_image(5) in files:
            raise RuntimeError("Failed to decode batch: 3")
        return [255 - image for image in on_gpu(self, files)]

    expected = [255 - sample["image"] for sample in read_all(source)]
    monkeypatch.setattr(gpu_jpegs.GpuJpegDecoder, "_decode_on_gpu", decode_inverted)
    assert_same([sample["image"] for sample in read_all(source)], [*expected[:5], on_cpu[5]["image"], *expected[6:]])


def test_an_image_past_the_size_limit_is_refused(tmp_path, device, monkeypatch):
    monkeypatch.setenv("OCLDATA_MEMBER_LIMIT", "20K")
    with pytest.raises(SampleError, match=r"key '0': field 'image'.*120 x 90"):
        read_all(ShardSource(write_image_shards(tmp_path), decode=GPU))


def test_user_transform_requires_zero_workers(tmp_path, device):
    shards, chain = write_image_shards(tmp_path), {"0": T.SimpleTransform({"image": np.flipud}, pure=True), **CHAIN}
    for _ in ("cold", "warm"):
        with pytest.raises(ConfigError, match=r"decode.image: 'gpu' cannot be combined.*num_workers=0"):
            list(create_loader(shards, chain))
        assert len(get_keys(create_loader(shards, chain, num_workers=0))) == 48
    assert len(list(WebdatasetDataModule(shards, decode=GPU).train_data_iterator())) == 48


def test_gpu_mode_rejects_non_image_member(tmp_path, device):
    with pytest.raises(ConfigError, match=r"'gpu' is for images, but the member is 'n.cls'"):
        read_all(ShardSource(write_image_shards(tmp_path), decode={"n": "gpu"}))


def test_the_missing_extra_is_named(tmp_path, device, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchcodec", None)
    with pytest.raises(MissingExtraError, match=r"\[gpu\]"):
        create_loader(write_image_shards(tmp_path))


@pytest.mark.usefixtures("warm_subprocesses")
@pytest.mark.usefixtures("warm_subprocesses")
def test_without_gpu_loader_raises_and_verify_decodes_on_cpu(tmp_path, monkeypatch):
    shards = write_image_shards(tmp_path, {17: encode_test_image(17)[:-200]})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ConfigError, match=r"decode.image: 'gpu' needs an NVIDIA GPU"):
        create_loader(shards)
    overrides = [f"dataset.{split}_shards={shards}" for split in ("train", "val", "test")]
    command = [sys.executable, "-m", "ocldata", "verify", "+dataset=coco", "+dataset.decode.image=gpu", *overrides]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "key '17'" in result.stdout and "Checked 48 samples. Bad samples: 1." in result.stdout, result.stderr
