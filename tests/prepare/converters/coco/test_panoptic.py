import json

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional

from ocldata import load_datamodule
from ocldata.errors import DataError
from ocldata.prepare.converters.coco import panoptic, splits
from ocldata.prepare.run import prepare_dataset
from tests.support.prepared import (
    assert_arrays_equal,
    create_zip,
    encode_image,
    generate_noise,
    read_shard_bytes,
    read_split,
    write_files,
)

SEGMENT_IDS = np.uint32([0, 7, 7 + 256, 7 + 65_536])[generate_noise(0, 6, 8) % 4]


def create_panoptic_files(split, number):
    """An image with a thing, a crowd and stuff, and one without segments."""
    segments = [
        {"id": 7, "category_id": 1, "iscrowd": 0, "bbox": [0, 0, 8, 6], "area": 1},
        {"id": 7 + 65_536, "category_id": 2, "iscrowd": 1, "bbox": [0, 0, 8, 6], "area": 2},
        {"id": 7 + 256, "category_id": 200, "iscrowd": 0, "bbox": [0, 0, 8, 6], "area": 3},
    ]
    listing, files = {"images": [], "annotations": []}, {}
    for index, (ids, info) in enumerate([(SEGMENT_IDS, segments), (SEGMENT_IDS * 0, [])], number):
        listing["images"].append({"id": index, "file_name": f"{index:012}.jpg", "height": 6, "width": 8})
        listing["annotations"].append({"image_id": index, "file_name": f"{index:012}.png", "segments_info": info})
        colors = np.stack([ids % 256, ids // 256 % 256, ids // 65_536], axis=-1).astype(np.uint8)
        files[f"annotations/panoptic_{split}2017/{index:012}.png"] = encode_image(colors)
        files[f"{split}2017/{index:012}.jpg"] = encode_image(generate_noise(index), "JPEG")
    return files | {f"annotations/panoptic_{split}2017.json": listing}


def test_directory_nested_zips_and_download_give_equal_shards(server, tmp_path, monkeypatch):
    files = create_panoptic_files("train", 1) | create_panoptic_files("val", 11)
    prepare_dataset("coco_panoptic", tmp_path / "a", source=write_files(tmp_path / "in", files))
    samples = read_split(tmp_path / "a/coco_panoptic/val")
    assert samples["11"]["image.jpg"] == files["val2017/000000000011.jpg"]
    expected = {
        "instance_mask": np.uint8([SEGMENT_IDS == 7, SEGMENT_IDS == 65_543, SEGMENT_IDS == 263])[..., None],
        "instance_category": np.int64([1, 2, 200]),
        "instance_is_crowd": np.bool([0, 1, 0]),
        "ignore_mask": np.uint8([np.isin(SEGMENT_IDS, [0, 65_543])]),
    }
    assert_arrays_equal(samples["11"], expected)
    assert samples["12"].keys() == {"image.jpg", "ignore_mask"} and samples["12"]["ignore_mask"].all()

    def pack(prefix, parent=""):
        return create_zip({name.removeprefix(parent): data for name, data in files.items() if name.startswith(prefix)})

    inner = {name: data for name, data in files.items() if name.endswith(".json")}
    archives = {}
    for split in ("train2017", "val2017"):
        inner[f"annotations/panoptic_{split}.zip"] = pack(f"annotations/panoptic_{split}/", "annotations/")
        archives[f"zips/{split}.zip"] = pack(split)
    archives["annotations/panoptic_annotations_trainval2017.zip"] = create_zip(inner)
    write_files(server.directory, archives)
    monkeypatch.setattr(panoptic, "ANNOTATIONS_URL", panoptic.ANNOTATIONS_URL.replace(splits.BASE_URL, server.url))
    monkeypatch.setattr(splits, "BASE_URL", server.url)
    prepare_dataset("coco_panoptic", tmp_path / "b")
    prepare_dataset("coco_panoptic", tmp_path / "c", limit=100)
    prepare_dataset("coco_panoptic", tmp_path / "d", source=write_files(tmp_path / "unzipped_once", archives | inner))
    assert all(read_shard_bytes(tmp_path / name) == read_shard_bytes(tmp_path / "a") for name in "bcd")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "no panoptic_val2017/000000000001.png"),
        (b"text", "Cannot read the mask .*000000000001.png"),
        (encode_image(generate_noise(0, 3, 4, 3)), "is 8 x 6 pixels, but its annotation is for 4 x 3"),
    ],
    ids=["missing", "damaged", "resized"],
)
def test_invalid_mask_raises(tmp_path, data, message):
    files = create_panoptic_files("val", 1) | {"annotations/panoptic_val2017/000000000001.png": data}
    source = write_files(tmp_path / "in", {name: value for name, value in files.items() if value})
    with pytest.raises(DataError, match=message):
        prepare_dataset("coco_panoptic", tmp_path, source=source)


def test_real_panoptic_masks_equal_the_png_ids(shared_data, tmp_path, monkeypatch):
    source = shared_data / "coco_panoptic"
    assert prepare_dataset("coco_panoptic", tmp_path, source=source).counts == {"val": 2}
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    (batch,) = load_datamodule("coco_panoptic", ["dataset.num_workers=0"]).val_dataloader()
    samples = read_split(tmp_path / "coco_panoptic/val")
    for annotation in json.loads((source / "annotations/panoptic_val2017.json").read_text())["annotations"]:
        ids = np.asarray(Image.open(source / "annotations/panoptic_val2017" / annotation["file_name"])) @ [
            1,
            256,
            65_536,
        ]
        segments, key = annotation["segments_info"], str(annotation["image_id"])
        masks = np.uint8([ids == segment["id"] for segment in segments])
        assert_arrays_equal(samples[key], {"instance_mask": masks[..., None]})
        assert masks.sum(axis=(1, 2)).tolist() == [segment["area"] for segment in segments]

        objects = torch.from_numpy(masks[[not segment["iscrowd"] for segment in segments]])
        objects = functional.center_crop(functional.resize(objects, [224], InterpolationMode.NEAREST_EXACT), [224])
        row = batch["__key__"].index(key)
        assert batch["instance_mask"][row, : len(objects)].equal(objects)
        assert (batch["instance_mask"][row].sum(dim=0) + batch["ignore_mask"][row, 0]).unique().tolist() == [1]
