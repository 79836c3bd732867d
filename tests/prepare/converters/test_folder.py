import io
import os

import numpy as np
import pytest
from PIL import Image

import ocldata
from ocldata.errors import DataError
from ocldata.prepare.run import prepare_dataset
from ocldata.sources.shards import ShardSource
from tests.support.prepared import (
    encode_image,
    encode_palette_png,
    generate_noise,
    read_split,
    write_files,
)
from tests.support.tars import encode


def prepare_directory(tmp_path, files, **options):
    manifest = prepare_dataset("folder", tmp_path / "out", source=write_files(tmp_path / "in", files), **options)
    return manifest, {split: read_split(tmp_path / "out/folder" / split) for split in manifest.counts}


def test_each_file_name_gives_a_unique_key(tmp_path):
    names = ["a.png", "a.jpg", "a.b.png", "a.c.png", "a%2Eb.png", "a.jpg.png", "a b.PNG", "é.png", "x" * 200 + ".png"]
    names += ["README.png", os.fsdecode(b"caf\xe9.png")]
    files = {name: encode_image(generate_noise(seed)) for seed, name in enumerate(names)}
    ignored_files = {".DS_Store": b"", "._a.png": b"x", "__MACOSX/a.png": b"x", "notes.txt": b"x"}
    _, splits = prepare_directory(tmp_path, files | ignored_files)
    stored = [data for samples in splits.values() for sample in samples.values() for data in sample.values()]
    assert sorted(stored) == sorted(files.values())
    assert sum(len(ShardSource(str(tmp_path / "out/folder" / split))) for split in splits) == len(names)


@pytest.mark.parametrize("layout", ["{split}/{role}/{name}", "{role}/{split}/{name}"])
def test_directories_determine_splits_classes_and_masks(tmp_path, layout):
    files = {}
    for seed, (split, name) in enumerate([("train", "dog/1"), ("train", "cat/1"), ("Validation", "dog/1")]):
        files[layout.format(split=split, role="images", name=f"{name}.bmp")] = encode_image(generate_noise(seed), "BMP")
        files[layout.format(split=split, role="masks", name=f"{name}.png")] = encode_palette_png(
            generate_noise(seed, 6, 8)
        )
    manifest, splits = prepare_directory(tmp_path, files)
    assert (manifest.classes, manifest.counts, manifest.complete) == (["cat", "dog"], {"train": 2, "val": 1}, True)
    sample = splits["val"]["val/dog/1"]
    assert sample["label"] == 1
    np.testing.assert_array_equal(Image.open(io.BytesIO(sample["image.bmp"])), generate_noise(2))
    np.testing.assert_array_equal(sample["mask"][..., 0], generate_noise(2, 6, 8))


def test_external_masks_align_with_upright_image(tmp_path):
    ids = generate_noise(0, 6, 8)
    masks = write_files(tmp_path / "labels", {"0.png": encode_image(ids), "1.npy": encode(".npy", np.rot90(ids, -1))})
    _, splits = prepare_directory(
        tmp_path, {f"{name}.jpg": encode_image(generate_noise(0), "JPEG", 6) for name in "01"}, masks=masks
    )
    for sample in (splits["train"]["0"], splits["val"]["1"]):
        np.testing.assert_array_equal(sample["mask"][..., 0], np.rot90(ids, -1))


def test_limit_samples_every_class(tmp_path):
    files = {f"{name}/{number}.npy": encode(".npy", np.arange(3)) for name in "abc" for number in range(20)}
    manifest, splits = prepare_directory(tmp_path, files, limit=6)
    assert (manifest.complete, manifest.counts) == (False, {"train": 5, "val": 1})
    assert {sample["label"] for sample in splits["train"].values()} == {0, 1, 2}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.png", "b.mp4"], "different kinds"),
        (["train/a.png", "extra/b.png"], "ambiguous"),
        (["images/a.png", "images/b.png", "masks/a.png"], "b.png' has no mask"),
        (["images/a.png", "masks/a.png"], "holds colou?rs"),
        (["images/a.png", "masks/a.jpg"], "a.jpg' is a JPEG"),
        (["images/a.png", "masks/a.npz"], "a.npz' cannot be a mask"),
        (["a.txt"], "no image, video or array .* holds a.txt"),
    ],
)
def test_invalid_source_raises(tmp_path, names, message):
    with pytest.raises(DataError, match=message):
        prepare_directory(tmp_path, dict.fromkeys(names, encode_image(generate_noise(0))))


def test_pillow_pixel_limit_does_not_apply_to_masked_images(tmp_path, monkeypatch):
    ids = np.eye(8, dtype=np.uint8)
    write_files(
        tmp_path / "source",
        {"images/a.png": encode_image(generate_noise(0, 8, 8, 3)), "masks/a.png": encode_palette_png(ids)},
    )
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    prepare_dataset("folder", tmp_path, source=str(tmp_path / "source"))
    (sample,) = ShardSource(tmp_path / "folder/train").read(np.arange(1), ("image", "mask"))
    assert np.array_equal(sample["image"], generate_noise(0, 8, 8, 3)) and sample["mask"].any()


def test_each_image_format_loads_as_pillow_reads_it(tmp_path):
    formats = {"tif": "TIFF", "avif": "AVIF", "gif": "GIF", "tga": "TGA", "jfif": "JPEG", "jp2": "JPEG2000"}
    files = {f"val/{suffix}.{suffix}": encode_image(generate_noise(0), name) for suffix, name in formats.items()}
    prepare_directory(tmp_path, files)
    samples = ShardSource(tmp_path / "out/folder/val").read(np.arange(len(files)), ("image",))
    for sample, name in zip(samples, sorted(files), strict=True):
        np.testing.assert_array_equal(sample["image"], Image.open(io.BytesIO(files[name])).convert("RGB"))


def test_training_labels_load_when_validation_has_no_classes(tmp_path, monkeypatch):
    names = ["train/cat/0.png", "train/dog/0.png", "val/0.png"]
    prepare_directory(tmp_path, dict.fromkeys(names, encode_image(generate_noise(0))))
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path / "out"))
    datamodule = ocldata.load_datamodule("folder", ["dataset.batch_size=2", "dataset.num_workers=0"])
    (train,), (val,) = datamodule.train_dataloader(), datamodule.val_dataloader()
    assert dict(zip(train["__key__"], train["label"].tolist(), strict=True)) == {"train/cat/0": 0, "train/dog/0": 1}
    assert val["__key__"] == ["val/0"] and "label" not in val
