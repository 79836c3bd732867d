"""Dotted fields inside JSON members and structs."""

import json

import pytest

from ocldata import ArrowDataModule, WebdatasetDataModule
from ocldata.collate import Pad
from ocldata.errors import ConfigError, SampleError
from ocldata.transforms import DuplicateFields, Filter, Map, Rename, Select
from tests.support.tables import write_table
from tests.support.tars import write_shards, write_tar


def create_members(number):
    metadata = {"width": 10 + number, "exif": {"a.b": number}, "tokens": [1] * number, "objects": [{"id": number}] * 2}
    return {"json": json.dumps(metadata).encode(), "json.height.cls": -number, "number.cls": number}


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path, [4], create_members)


def load_batch(datamodule_type, location, **options):
    (batch,) = datamodule_type(None, location, num_workers=0, **options).val_dataloader()
    return {name: getattr(value, "tolist", lambda value=value: value)() for name, value in batch.items()}


def test_only_the_named_paths_are_delivered(shards):
    fields = ["json.width", "json.exif.a.b", "json.objects.id", "json.objects.1.id", "json.height"]
    for _ in range(2):  # The second batch comes from the sample cache.
        assert load_batch(WebdatasetDataModule, shards, fields=fields) == {
            "__key__": ["0", "1", "2", "3"],
            "json.width": [10, 11, 12, 13],
            "json.exif.a.b": [0, 1, 2, 3],
            "json.objects.id": [[0, 0], [1, 1], [2, 2], [3, 3]],
            "json.objects.1.id": [0, 1, 2, 3],
            "json.height": [0, -1, -2, -3],
            "batch_size": 4,
        }
    batch = load_batch(WebdatasetDataModule, shards, fields=["json", "json.width"])
    assert batch["json"]["width"].tolist() == batch["json.width"] == [10, 11, 12, 13]


def test_transforms_collates_and_dtypes_accept_paths(shards):
    transforms = {"a": Filter(lambda width: width > 11, "json.width"), "b": Rename({"json.exif.a.b": "label"})}
    options = {"fields": "json.tokens", "collate": Pad(lengths="json.tokens"), "dtypes": {"json.width": "float32"}}
    batch = load_batch(WebdatasetDataModule, shards, eval_transforms=transforms, **options)
    assert (batch["label"], batch["json.tokens_length"]) == ([2, 3], [2, 3])
    assert repr(batch["json.width"]) == "[12.0, 13.0]"


def test_sampling_field_accepts_a_path_that_is_not_delivered(shards):
    options = {"fields": "number", "sampling": "weighted", "sampling_field": "json.exif.a.b", "batch_size": 4}
    loader = WebdatasetDataModule(shards, num_workers=0, **options).train_dataloader()
    batches = [batch for _ in range(10) for batch in loader]
    assert batches[0].keys() == {"__key__", "number", "batch_size"}
    assert {key for batch in batches for key in batch["__key__"]} == {"1", "2", "3"}


@pytest.mark.parametrize(
    "transform",
    [DuplicateFields({"json.width": "json.new"}), Map(lambda s: s | {"json.new": s["json.width"]}, ["json.width"])],
)
def test_a_dotted_name_that_a_transform_creates_is_not_a_path(shards, transform):
    batch = load_batch(WebdatasetDataModule, shards, eval_transforms={"a": transform, "b": Select("json.new")})
    assert batch["json.new"] == [10, 11, 12, 13]


def test_a_missing_path_is_a_skippable_error(tmp_path):
    members = [("a.json", {"width": 1}), ("b.json", {"widht": 2}), ("c.cls", 3), ("d.json", {"width": 4})]
    shard = write_tar(tmp_path / "0.tar", members)
    with pytest.raises(SampleError, match=r"key 'b'.*'json.width'.*'json' has no key 'width'. Did you mean 'widht'"):
        load_batch(WebdatasetDataModule, shard, fields="json.width")
    assert load_batch(WebdatasetDataModule, shard, fields="json.width", on_error="skip")["json.width"] == [1, 4]


def test_a_path_into_a_scalar_is_an_unknown_field(shards):
    with pytest.raises(ConfigError, match=r"unknown field 'number\.x'"):
        load_batch(WebdatasetDataModule, shards, fields=["number.x", "number"])


def test_a_struct_member_is_read_without_its_siblings(tmp_path):
    columns = {
        "meta": [{"size": {"width": 3}, "age": None}, None, {"size": {"width": 5}, "age": 1}],
        "objects": [[{"id": 1}], [], [{"id": 2}, {"id": 3}]],
        "meta.age": [7, 8, 9],
    }
    table = write_table(tmp_path / "0.arrow", columns)
    with pytest.raises(SampleError, match=r"row 1, column 'meta.size.width': it holds a null"):
        load_batch(ArrowDataModule, table, fields="meta.size.width")
    fields = ["meta.size.width", "meta.age", "objects.id"]
    batch = load_batch(ArrowDataModule, table, fields=fields, on_error="skip", collate="pad")
    assert [batch[field] for field in fields] == [[3, 5], [7, 9], [[1, 0], [2, 3]]]
