import io

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from ocldata import load_datamodule
from ocldata.prepare.run import prepare_dataset
from tests.support.prepared import (
    encode_image,
    encode_palette_png,
    generate_noise,
    read_split,
    write_files,
)
from tests.support.tars import write_tar


def test_sbd_extends_trainaug_without_validation_images(tmp_path):
    def encode_mat(record, ids):
        savemat(stream := io.BytesIO(), {record: {"Segmentation": ids}})
        return stream.getvalue()

    voc = {"ImageSets/Segmentation/train.txt": b"\xef\xbb\xbfa\r\n", "ImageSets/Segmentation/val.txt": b"b\n\n"}
    sbd = {"train.txt": b"a\nc\n", "val.txt": b"b\nd\n"}
    for seed, name in enumerate("abcd"):
        voc[f"JPEGImages/{name}.jpg"] = encode_image(generate_noise(seed), "JPEG")
        sbd[f"inst/{name}.mat"], sbd[f"cls/{name}.mat"] = (
            encode_mat("GTinst", generate_noise(2, 6, 8)),
            encode_mat("GTcls", generate_noise(3, 6, 8)),
        )
        if name in "ab":
            voc[f"SegmentationObject/{name}.png"] = encode_palette_png(generate_noise(0, 6, 8))
            voc[f"SegmentationClass/{name}.png"] = encode_palette_png(generate_noise(1, 6, 8))
    members = [(f"VOCdevkit/VOC2012/{name}", data) for name, data in voc.items()]
    write_tar(tmp_path / "in/VOCtrainval_11-May-2012.tar", [*members, ("VOCdevkit/VOC2007/JPEGImages/a.jpg", b"")])
    members = [(f"benchmark_RELEASE/dataset/{name}", data) for name, data in sbd.items()]
    members += [(f"benchmark_code_RELEASE/demo/datadir/{kind}/d.mat", b"") for kind in ("inst", "cls")]
    members += [(f"benchmark_RELEASE/dataset/img/{name}.jpg", voc[f"JPEGImages/{name}.jpg"]) for name in "abcd"]
    write_tar(tmp_path / "in/benchmark.tgz", members, mode="w:gz")
    prepare_dataset("voc2012_trainaug", tmp_path, source=tmp_path / "in")
    splits = {split: read_split(tmp_path / "voc2012" / split) for split in ("trainaug", "train", "val")}
    assert ["".join(samples) for samples in splits.values()] == ["acd", "a", "b"]
    for name, seeds in {"a": (0, 1), "d": (2, 3)}.items():
        for kind, seed in zip(("instance", "class"), seeds, strict=True):
            found = splits["trainaug"][name][f"segmentation-{kind}"]
            np.testing.assert_array_equal(found, generate_noise(seed, 6, 8)[..., None], strict=True)
    sbd_only = prepare_dataset("voc2012", tmp_path / "sbd", source=tmp_path / "in/benchmark.tgz")
    assert sbd_only.counts == {"train": 2, "trainaug": 2, "val": 2}


def test_real_voc_splits_are_disjoint(shared_data, tmp_path):
    prepare_dataset("voc2012", tmp_path, source=shared_data / "voc")
    assert list(read_split(tmp_path / "voc2012/trainaug")) == ["2011_003353"]
    sample = read_split(tmp_path / "voc2012/val")["2007_000063"]
    for kind, directory in {"class": "SegmentationClass", "instance": "SegmentationObject"}.items():
        mask = Image.open(shared_data / "voc/VOCdevkit/VOC2012" / directory / "2007_000063.png")
        np.testing.assert_array_equal(sample[f"segmentation-{kind}"][..., 0], mask)


@pytest.mark.parametrize(
    ("directories", "lists", "expected"),
    [
        (["", "", ""], {}, {"train": ["0", "2"], "val": ["1"]}),
        (["", "", ""], {"ImageSets/Segmentation/default.txt": b"0 1 2"}, {"train": ["0", "2"], "val": ["1"]}),
        (["", "", ""], {"ImageSets/Main/val.txt": b"2"}, {"train": ["0", "1"], "val": ["2"]}),
        (["test/", "train/", "valid/"], {}, {"train": ["1"], "val": ["2"], "test": ["0"]}),
    ],
)
@pytest.mark.parametrize("mask_directories", [["SegmentationClass"], ["SegmentationClass", "SegmentationObject"]])
def test_export_without_segmentation_lists_converts(tmp_path, directories, lists, expected, mask_directories):
    files = {f"{directories[0]}JPEGImages/unannotated.jpg": b"", **lists}
    for index, directory in enumerate(directories):
        files[f"{directory}JPEGImages/{index}.png"] = encode_image(generate_noise(index))
        for name in mask_directories:
            files[f"{directory}{name}/{index}.png"] = encode_palette_png(generate_noise(index, 6, 8))
    prepare_dataset("voc2012", tmp_path, source=write_files(tmp_path / "in", files))
    for split, keys in expected.items():
        samples = read_split(tmp_path / "voc2012" / split)
        assert list(samples) == keys and len(samples[keys[0]]) == 3
        np.testing.assert_array_equal(
            samples[keys[0]]["segmentation-class"][..., 0], generate_noise(int(keys[0]), 6, 8)
        )


def test_export_with_only_class_masks_needs_no_overrides(tmp_path, monkeypatch):
    files = {f"JPEGImages/{name}.jpg": encode_image(generate_noise(0), "JPEG") for name in "ab"}
    files |= {f"SegmentationClass/{name}.png": encode_palette_png(np.full((6, 8), 2, np.uint8)) for name in "ab"}
    prepare_dataset("voc2012", tmp_path, source=write_files(tmp_path / "in", files))
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    (batch,) = load_datamodule("voc2012_trainaug", ["dataset.num_workers=0"]).val_dataloader()
    assert batch["mask"].mean(dim=(2, 3)).tolist() == [[0, 0, 1]]
