import io
import json
import unicodedata

import numpy as np
import pytest
from PIL import Image, ImageOps
from pycocotools import mask as run_lengths
from pycocotools.coco import COCO

import ocldata
from ocldata.errors import DataError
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

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")


def create_coco_files(split="train", number=1, image=None, **changes):
    squares = np.asfortranarray(np.kron(np.eye(3, 4), np.ones((2, 2))).astype(np.uint8))
    segmentations = [
        [[1, 1, 5, 1, 5, 3, 1, 3], [6, 4, 8, 4, 7.5, 6]],
        {"size": [6, 8], "counts": [7, 10, 31]},
        {"size": [6, 8], "counts": run_lengths.encode(squares)["counts"].decode()},
    ]
    annotations = [
        {"id": index, "image_id": number, "category_id": 90 - index, "bbox": [1, 1, 4, 2], "area": 8.5}
        | {"segmentation": segmentation, **changes}
        for index, segmentation in enumerate(segmentations)
    ]
    images = [{"id": number + extra, "file_name": f"é {extra}.JPG", "height": 6, "width": 8} for extra in (0, 1)]
    return {
        f"annotations/instances_{split}2017.json": {"images": images, "annotations": annotations},
        f"annotations/captions_{split}2017.json": {"annotations": [{"image_id": number, "caption": "Café"}]},
        **{
            f"{split}2017/{entry['file_name']}": image or encode_image(generate_noise(number), "JPEG")
            for entry in images
        },
    }


def assert_equals_pycocotools(source, output, split):
    reference, samples = COCO(source / f"annotations/instances_{split}2017.json"), read_split(output / split)
    assert set(samples) == set(map(str, reference.imgs))
    for number, image in reference.imgs.items():
        sample, instances = samples[str(number)], reference.imgToAnns[number]
        assert sample["image.jpg"] == (source / f"{split}2017" / image["file_name"]).read_bytes()
        if not instances:
            assert set(sample) == {"image.jpg", "caption"}
            continue
        expected = {
            "instance_mask": np.stack([reference.annToMask(instance) for instance in instances])[..., None],
            "instance_bbox": np.float32([instance["bbox"] for instance in instances]),
            "instance_category": np.uint8([instance["category_id"] for instance in instances]),
            "instance_area": np.float32([instance["area"] for instance in instances]),
            "instance_is_crowd": np.bool([instance.get("iscrowd", 0) for instance in instances]),
        }
        for name, values in expected.items():
            assert sample[name].dtype == values.dtype and np.array_equal(sample[name], values), (number, name)


def test_directory_and_zip_sources_give_equal_shards(tmp_path):
    files = (
        create_coco_files()
        | create_coco_files("val", 11)
        | {"test2017/000000000021.jpg": encode_image(generate_noise(0), "JPEG")}
    )
    source = write_files(tmp_path / "in", files)
    assert prepare_dataset("coco", tmp_path / "a", source=source).counts == {"train": 2, "val": 2, "test": 1}
    assert_equals_pycocotools(source, tmp_path / "a/coco2017", "val")
    assert read_split(tmp_path / "a/coco2017/train")["1"]["caption"] == ["Café"]
    assert list(read_split(tmp_path / "a/coco2017/test")) == ["21"]

    zips = {top: top for top in ("train2017", "val2017", "test2017")} | {"annotations": "annotations_trainval2017"}
    packed = {f"{zips[top]}.zip": create_zip({k: v for k, v in files.items() if k.startswith(top)}) for top in zips}
    prepare_dataset("coco", tmp_path / "b", source=write_files(tmp_path / "zips", packed))
    assert read_shard_bytes(tmp_path / "a") == read_shard_bytes(tmp_path / "b")


def test_real_coco_equals_pycocotools(shared_data, tmp_path):
    assert not prepare_dataset("coco", tmp_path, source=shared_data / "coco").complete
    for split in ("train", "val"):
        assert_equals_pycocotools(shared_data / "coco", tmp_path / "coco2017", split)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_annotations_follow_exif_orientation(tmp_path, orientation):
    pixels = np.zeros((6, 8), np.uint8)
    pixels[1:3, 1:5] = 255
    image = encode_image(pixels, "JPEG", orientation)
    source = write_files(tmp_path / "in", create_coco_files(image=image, segmentation=[[1, 1, 5, 1, 5, 3, 1, 3]]))
    prepare_dataset("coco", tmp_path, source=source)
    sample = (read_split(tmp_path / "coco2017/train") | read_split(tmp_path / "coco2017/val"))["1"]
    displayed = ImageOps.exif_transpose(Image.open(io.BytesIO(sample["image.jpg"]))).point(lambda value: value > 128)
    np.testing.assert_array_equal(sample["instance_mask"][0, ..., 0], displayed)
    left, top, right, bottom = displayed.getbbox()
    assert sample["instance_bbox"][0].tolist() == [left, top, right - left, bottom - top]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_encoding_and_number_types_do_not_change_shards(tmp_path, encoding):
    files = create_coco_files(image_id="1", category_id=3.0)
    listing = json.dumps(files["annotations/instances_train2017.json"], ensure_ascii=False, indent=1)
    files["annotations/instances_train2017.json"] = listing.replace("\n", "\r\n").encode(encoding)
    prepare_dataset("coco", tmp_path / "a", source=write_files(tmp_path / "saved", files))
    prepare_dataset("coco", tmp_path / "b", source=write_files(tmp_path / "clean", create_coco_files(category_id=3)))
    assert read_shard_bytes(tmp_path / "a") == read_shard_bytes(tmp_path / "b")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"category_id": -1}, "annotation 0 of image 1: 'category_id' is -1"),
        ({"bbox": [1, 2]}, "'bbox' is"),
        ({"area": "N/A"}, "'area' is 'N/A'"),
        ({"area": float("nan")}, "'area' is nan"),
        ({"segmentation": "none"}, "not polygons or run lengths"),
        ({"segmentation": [1, 1, 5, 1, 5, 3]}, "not a list of polygons"),
        ({"segmentation": [[1, 1, 5, 1, 5, 1e12]]}, "x, y pairs"),
        ({"segmentation": {"size": [6, 8], "counts": [7, 10]}}, "do not add up"),
        ({"segmentation": {"size": [8, 6], "counts": [48]}}, r"are for size \[8, 6\]"),
        ({"image": encode_image(generate_noise(0, 3, 4, 3))}, "is 4 x 3 pixels, but its annotation is for 8 x 6"),
    ],
)
def test_invalid_annotation_raises(tmp_path, changes, message):
    with pytest.raises(DataError, match=message):
        prepare_dataset("coco", tmp_path, source=write_files(tmp_path / "in", create_coco_files(**changes)))


def test_annotation_of_an_unlisted_image_is_skipped_as_in_pycocotools(tmp_path, caplog):
    files = create_coco_files() | create_coco_files("val", 11)
    files["annotations/instances_train2017.json"]["annotations"][1]["image_id"] = 9
    prepare_dataset("coco", tmp_path, source=write_files(tmp_path / "in", files))
    assert_equals_pycocotools(tmp_path / "in", tmp_path / "coco2017", "train")
    assert "Skipped 1 annotations whose image_id, such as 9, is not listed" in caplog.text


def test_decomposed_unicode_file_names_match(tmp_path):
    decomposed = {unicodedata.normalize("NFD", name): data for name, data in create_coco_files().items()}
    prepare_dataset("coco", tmp_path / "a", source=write_files(tmp_path / "mac", decomposed))
    prepare_dataset("coco", tmp_path / "b", source=write_files(tmp_path / "clean", create_coco_files()))
    assert read_shard_bytes(tmp_path / "a") == read_shard_bytes(tmp_path / "b")


def test_duplicate_file_and_null_caption_raise(tmp_path):
    files = create_coco_files()
    files["annotations/instances_train2017.json"]["images"][1]["file_name"] = "elsewhere/é 0.JPG"
    with pytest.raises(DataError, match="would both be the image"):
        prepare_dataset("coco", tmp_path, source=write_files(tmp_path / "names", files))
    files = create_coco_files()
    files["annotations/captions_train2017.json"]["annotations"][0] |= {"id": 7, "caption": None}
    with pytest.raises(DataError, match="annotation 7 has no text"):
        prepare_dataset("coco", tmp_path, source=write_files(tmp_path / "captions", files))


def create_export_listing(file_name, **changes):
    annotation = {"id": 1, "image_id": 1, "category_id": 1203, "bbox": [2, 1, 4, 3], "segmentation": []}
    return {
        "images": [{"id": 1, "file_name": file_name, "height": 6, "width": 8}],
        "annotations": [annotation | changes],
    }


@pytest.mark.parametrize(
    ("annotation_path", "image_directory"),
    [
        ("{}/_annotations.coco.json", "{}"),
        ("export/{}/labels.json", "export/{}/data"),
        ("annotations/instances_{}.json", "images/{}"),
        ("annotations/instances_{}2014.json", "{}2014"),
        ("{}.json", "images"),
    ],
)
def test_export_with_restarting_ids_and_boxes_only_equals_pycocotools(tmp_path, annotation_path, image_directory):
    files = {"notes.json": {"tool": "labeler"}}
    for seed, name in enumerate(("train", "valid", "test")):
        files[annotation_path.format(name)] = create_export_listing(f"{seed}.jpg", category_id=1203 - 600 * seed)
        files[f"{image_directory.format(name)}/{seed}.jpg"] = encode_image(generate_noise(seed), "JPEG")
    source = write_files(tmp_path / "in", files)
    assert prepare_dataset("coco", tmp_path, source=source).counts == {"train": 1, "val": 1, "test": 1}
    for seed, (split, name) in enumerate({"train": "train", "val": "valid", "test": "test"}.items()):
        (expected,) = COCO(source / annotation_path.format(name)).imgToAnns[1]
        sample = read_split(tmp_path / "coco2017" / split)[f"{split}_1"]
        assert sample["image.jpg"] == encode_image(generate_noise(seed), "JPEG")
        arrays = {
            "instance_category": np.int64([expected["category_id"]]),
            "instance_bbox": np.float32([expected["bbox"]]),
            "instance_area": np.float32([12]),
            "instance_mask": np.zeros((1, 6, 8, 1), np.uint8),
        }
        assert_arrays_equal(sample, arrays)


def test_single_annotation_file_with_string_ids_and_no_boxes_converts(tmp_path):
    polygon = [[1, 1, 5, 1, 5, 3, 1, 3]]
    listing = create_export_listing("/home/user/b/0.png", image_id="a.1", bbox=[], segmentation=polygon)
    listing["images"][0]["id"] = "a.1"
    files = {"result.json": listing, "a/0.png": b"", "b/0.png": encode_image(generate_noise(0))}
    prepare_dataset("coco", tmp_path / "out", source=write_files(tmp_path / "in", files))
    assert read_split(tmp_path / "out/coco2017/train")["a%2E1"]["instance_bbox"].tolist() == [[1, 1, 4, 2]]
    with pytest.raises(DataError, match=r"other.json and .*result.json annotate train"):
        prepare_dataset("coco", tmp_path / "two", source=write_files(tmp_path / "in", {"other.json": listing}))


def test_shipped_config_delivers_large_categories_and_drops_crowds(tmp_path, monkeypatch):
    files = create_coco_files() | create_coco_files("val")
    annotations = files["annotations/instances_val2017.json"]["annotations"]
    annotations[0]["category_id"], annotations[1]["iscrowd"], annotations[2]["iscrowd"] = 1203, 1, "0"
    prepare_dataset("coco", tmp_path, source=write_files(tmp_path / "in", files))
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))

    def load_annotated_sample(*overrides):
        overrides = [f"dataset.eval_transforms.t05_instances.{override}" for override in overrides]
        datamodule = ocldata.load_datamodule("coco", ["dataset.num_workers=0", *overrides])
        (batch,) = datamodule.val_dataloader()
        return {name: batch[name][batch["__key__"].index("val_1")] for name in batch if name.startswith("instance")}

    sample = load_annotated_sample("drop_crowds=false")
    assert sample["instance_category"].tolist() == [1203, 89, 88]
    assert load_annotated_sample("is_crowd=instance_is_crowd")["instance_is_crowd"].tolist() == [False, True, False]
    remaining = load_annotated_sample()
    assert remaining.keys() == sample.keys() == {"instance_mask", "instance_bbox", "instance_category"}
    assert remaining["instance_category"].tolist() == [1203, 88]
    assert remaining["instance_mask"].equal(sample["instance_mask"][[0, 2]])


def test_shipped_config_delivers_captions_and_crowd_flags_beside_an_image_without_instances(tmp_path, monkeypatch):
    files = create_coco_files() | create_coco_files("val")
    for split in ("train", "val"):
        files[f"annotations/instances_{split}2017.json"]["annotations"][1]["iscrowd"] = 1
        captions = [{"image_id": 1 + index % 2, "caption": str(index)} for index in range(11)]
        files[f"annotations/captions_{split}2017.json"] = {"annotations": captions}
    prepare_dataset("coco", tmp_path, source=write_files(tmp_path / "in", files))
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    overrides = ["num_workers=0", "batch_size=2", "fields=[caption,instance_is_crowd,instance_area]"]
    datamodule = ocldata.load_datamodule("coco", [f"dataset.{override}" for override in overrides])
    for (batch,) in (datamodule.train_dataloader(), datamodule.val_dataloader()):
        rows = np.argsort(batch["__key__"])
        assert batch["instance_is_crowd"][rows].tolist() == [[False, True, False], [False] * 3]
        assert batch["instance_area"].shape == (2, 3)
        assert [batch["caption"][row] for row in rows] == [list(map(str, range(start, 11, 2))) for start in (0, 1)]


@pytest.mark.parametrize("segmentation", [None, {}, "", [[]]])
def test_empty_segmentation_gives_an_empty_mask(tmp_path, segmentation):
    files = create_coco_files(segmentation=segmentation) | create_coco_files("val")
    prepare_dataset("coco", tmp_path, source=write_files(tmp_path / "in", files), workers=0)
    masks = read_split(tmp_path / "coco2017/train")["train_1"]["instance_mask"]
    np.testing.assert_array_equal(masks, np.zeros((3, 6, 8, 1), np.uint8), strict=True)
