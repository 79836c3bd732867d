"""Shards whose members differ in format, depth or structure, from the tar to the batch."""

import gzip
import io

import numpy as np
import pytest
import torch
from PIL import Image

from ocldata import WebdatasetDataModule, collate_with_autopadding, collate_with_batch_size, load_datamodule
from ocldata import transforms as T
from ocldata.errors import SampleError
from tests.support.batches import assert_same, create_image, get_keys
from tests.support.tars import write_shards, write_tar


def encode_image(pixels, image_format="PNG", **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def decode_with_pillow(payloads):
    return torch.from_numpy(np.stack([Image.open(io.BytesIO(payload)).convert("RGB") for payload in payloads]))


def load_batch(tmp_path, members, **options):
    """Return the only batch, which must be the same from the cache."""
    loader = WebdatasetDataModule(None, write_tar(tmp_path / "0.tar", members.items()), **options).val_dataloader()
    (batch,) = loader
    assert_same(list(loader), [batch])
    return batch


@pytest.mark.parametrize("collate", ["stack", "pad"])
def test_json_with_nulls_missing_keys_and_unequal_lists(tmp_path, collate):
    boxes = [[[1, 2, 3, 4], [5, 6, 7, 8]], [[1, 2, 3, 4]]]
    records = {
        "0.json": {"score": 0.3, "tags": ["a"], "pair": ["x", "y"], "size": [1, 2], "boxes": boxes[0], "note": "n"},
        "1.json": {"score": None, "tags": ["b", "c"], "pair": ["z", "w"], "size": [3, 4], "boxes": boxes[1]},
    }
    batch = load_batch(tmp_path, records, collate=collate)["json"]
    batch.pop("batch_size", None)
    expected = {
        "score": [0.3, None],
        "tags": [["a"], ["b", "c"]],
        "pair": [["x", "y"], ["z", "w"]],
        "size": torch.tensor([[1, 2], [3, 4]]),
        "boxes": boxes if collate == "stack" else torch.tensor([boxes[0], [*boxes[1], [0] * 4]]),
        "note": ["n", None],
    }
    assert_same(batch, expected)


@pytest.mark.parametrize("collate", ["stack", "pad"])
@pytest.mark.parametrize(
    "values",
    [[[1, None], [2, 3]], [[1], None], [[1], ["a"]], [[1], 2], [[[1]], [2]], [{"a": 1}, None], [[], ["a"]], [1, "a"]],
    ids=str,
)
def test_plain_values_that_form_no_tensor_stay_one_per_sample(tmp_path, collate, values):
    records = {f"{index}.json": {"x": value} for index, value in enumerate(values)}
    assert_same(load_batch(tmp_path, records, collate=collate, num_workers=0)["json"]["x"], values)


@pytest.mark.parametrize("collate", [collate_with_batch_size, collate_with_autopadding])
def test_the_named_collate_functions_transpose_lists_as_torch_does(tmp_path, collate):
    batch = load_batch(tmp_path, {"0.ids.json": [1, 2], "1.ids.json": [3, 4]}, collate=collate)
    assert_same(batch["ids"], torch.utils.data.default_collate([[1, 2], [3, 4]]))


def test_lists_of_arrays_are_transposed(tmp_path):
    transforms = {"a": T.SimpleTransform({"x": list})}
    batch = load_batch(tmp_path, {"0.x.npy": np.eye(2), "1.x.npy": -np.eye(2)}, eval_transforms=transforms)
    assert_same(batch["x"], torch.utils.data.default_collate([list(np.eye(2)), list(-np.eye(2))]))


def test_the_coco_config_loads_five_captions_beside_six(tmp_path, monkeypatch):
    captions, image = [list("abcde"), list("uvwxyz")], encode_image(create_image(0), "JPEG")
    write_shards(tmp_path / "coco2017/train", [2], lambda n: {"image.jpg": image, "caption.json": captions[n]})
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    (batch,) = load_datamodule("coco", ["dataset.fields=[caption]", "dataset.batch_size=2"]).train_dataloader()
    assert batch["caption"] == [captions[int(key)] for key in batch["__key__"]]


def test_images_of_any_format_and_metadata_form_one_batch(tmp_path):
    members = {
        "0.image.tif": encode_image(create_image(0), "TIFF"),
        "1.image.avif": encode_image(create_image(1), "AVIF"),
        "2.image.png": encode_image(create_image(2), exif=b"Exif\0\0invalid"),
        "3.image.png": encode_image(create_image(3), icc_profile=bytes(2**21)),
    }
    expected = decode_with_pillow([*members.values()][:2] + [encode_image(create_image(n)) for n in (2, 3)])
    assert_same(load_batch(tmp_path, members)["image"], expected)


@pytest.mark.parametrize("cache", ["auto", "off"])
def test_rename_joins_fields_that_are_named_by_format(tmp_path, cache):
    formats = {"0.jpg": "JPEG", "1.png": "PNG", "2.webp": "WEBP"}
    members = {name: encode_image(create_image(0), image_format) for name, image_format in formats.items()}
    transforms = {"a": T.Rename({"jpg": "image", "png": "image", "webp": "image"})}
    expected = {"__key__": ["0", "1", "2"], "image": decode_with_pillow(members.values()), "batch_size": 3}
    assert_same(load_batch(tmp_path, members, eval_transforms=transforms, cache=cache), expected)


@pytest.mark.parametrize("depths", [(8, 16), (16, 8)])
def test_images_of_8_and_16_bits_are_refused_until_they_get_one_scale(tmp_path, depths):
    gray = {8: np.full((4, 4), 200, np.uint8), 16: np.full((4, 4), 51400, np.uint16)}
    members = {f"{index}.image.png": encode_image(gray[depth]) for index, depth in enumerate(depths)}
    with pytest.raises(SampleError, match=r"key '1'.*scales differ.*decode: \{image: uint8\}"):
        load_batch(tmp_path, members, batch_size=1)
    options = {"decode": {"image": f"uint{depths[0]}"}, "eval_transforms": {"a": T.Normalize(mean=0, std=1)}}
    normalized = load_batch(tmp_path, members, **options)["image"]
    torch.testing.assert_close(normalized, torch.full_like(normalized, 200 / 255))


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_values_past_the_limits_are_errors_that_can_be_skipped(tmp_path, monkeypatch, executor):
    monkeypatch.setenv("OCLDATA_MEMBER_LIMIT", "1M")
    valid = {"note.json.gz": [1], "text.txt": "a", "image.npy": create_image(0, 4, 4)}
    invalid = {
        1: {"note.json.gz": gzip.compress(b"[" * 600 + b"]" * 600)},
        2: {"note.json.gz": [0] * 2**20},
        3: {"text.txt": "a" * 2**21},
        4: {"image.npy": create_image(0, 1, 60_000)},
    }
    members = [(f"{n}.{name}", value) for n in range(6) for name, value in (valid | invalid.get(n, {})).items()]
    shard = write_tar(tmp_path / "0.tar.gz", members, mode="w:gz")
    options = {"eval_transforms": {"a": T.Resize(224)}, "fields": ["note", "text"], "executor": executor}
    with pytest.raises(SampleError, match=r"0\.tar\.gz, key '\d'.*limit"):
        list(WebdatasetDataModule(None, shard, **options).val_dataloader())
    loader = WebdatasetDataModule(None, shard, on_error="skip", **options).val_dataloader()
    assert get_keys(loader) == get_keys(loader) == ["0", "5"] and loader.skipped == 8
