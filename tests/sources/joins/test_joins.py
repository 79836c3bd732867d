"""The option `joins`."""

import pickle
import shutil

import numpy as np
import pandas as pd
import pytest

from ocldata import ArrowDataModule, WebdatasetDataModule
from ocldata.errors import ConfigError, DataError, MissingDataError, OcldataError
from ocldata.loading import build_loader
from ocldata.sources.arrow import ArrowSource
from ocldata.sources.joins import match_keys, matching
from ocldata.sources.shards import ShardSource
from ocldata.transforms import Filter
from tests.support.tables import write_table
from tests.support.tars import write_shards, write_tar


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "shards", [3, 3])


def load_frame(loader):
    batches = [{name: list(np.asarray(value)) for name, value in b.items() if name != "batch_size"} for b in loader]
    return pd.concat(map(pd.DataFrame, batches), ignore_index=True)


def join_shards(shards, *joins, **options):
    return WebdatasetDataModule(shards, shards, num_workers=0, batch_size=2, joins=list(joins), **options)


def write_labels(path, labels):
    path.write_text("__key__,label\n" + "".join(f"{key},{label}\n" for key, label in enumerate(labels)))
    return {"path": path}


@pytest.mark.parametrize("required", [True, False])
@pytest.mark.parametrize("name", ["side.csv", "side.jsonl", "side.parquet"])
def test_result_equals_a_pandas_merge(tmp_path, name, required):
    rng = np.random.default_rng(0)
    keys = [f"{number:0{width}d}" for number in range(10) for width in (1, 2, 3)]
    left = pd.DataFrame({"__key__": rng.permutation(keys)[:25], "number": range(25)})
    right = pd.DataFrame({"id": keys, "label": rng.integers(9, size=30), "score": rng.random(30), "text": "a, b"})
    right = right.sample(30 if required else 15, random_state=0)
    match (path := tmp_path / name).suffix:
        case ".csv":
            right.to_csv(path, index=False)
        case ".jsonl":
            right.to_json(path, orient="records", lines=True)
        case _:
            right.to_parquet(path, index=False)
    shard = write_tar(tmp_path / "0.tar", [(f"{key}.number.cls", number) for key, number in left.to_numpy()])
    joins = [{"path": path, "key": "id", "required": required}]
    actual = load_frame(build_loader(ShardSource(shard), "val", joins=joins, batch_size=4, num_workers=0))
    expected = left.merge(right.rename(columns={"id": "__key__"}), "left", "__key__")
    pd.testing.assert_frame_equal(actual.astype(expected.dtypes), expected)


@pytest.mark.parametrize(
    ("keys", "side_keys", "expected"),
    [
        (["a", "b/c", "d"], ["./b/c.JPG", "d.nii.gz", "a.png"], [2, 0, 1]),
        (["a.jpg", "b.jpg"], ["b.png", "a"], [1, -1]),
        (["a", "a.jpg", "john"], ["a.jpg", "john.smith"], [-1, 0, -1]),
        (["v1%2E2", "a%_png", "a%_jpg", "5%25"], ["a.jpg", "a.png", "v1.2.jpg", "5%.jpg"], [2, 1, 0, 3]),
        (["007", "7"], [7], [-1, 0]),
        (["é", "a b", "c/d", "e\u0301e"], ["ée", "c/ d.jpg ", "a\xa0b", "e\u0301.png"], [3, 2, 1, 0]),
        (["a", "a ", "é", "e\u0301", "B"], ["e\u0301", "é", "a ", "a", "b"], [3, 2, 1, 0, -1]),
        (["a/b/1", "a/2", "a/3.jpg"], [r"a\3.jpg", r".\a\2.png", r"a\b\1.jpg"], [2, 1, 0]),
        ([r"a\1", "é/2"], ["e\u0301\\ 2.jpg", "a/1.jpg"], [1, 0]),
        (["a/1", r"a\1", "a/2"], [r"a\1.jpg", r"a\2.jpg", "a/1.jpg", "a/2.jpg"], [2, 0, 3]),
        (["a", "b", ""], ["b.nii.gz", ".nii.gz", "a.nii.gz"], [2, 0, 1]),
        ([""], [""], [0]),
    ],
)
def test_keys_match_across_extensions_separators_whitespace_and_unicode_forms(tmp_path, keys, side_keys, expected):
    source = ArrowSource(write_table(tmp_path / "0.arrow", {"__key__": keys}))
    side = ArrowSource(write_table(tmp_path / "1.arrow", {"__key__": side_keys}))
    assert match_keys(source, side, required=False).tolist() == expected


def test_keys_with_equal_hashes_stay_distinct(tmp_path, monkeypatch):
    monkeypatch.setattr(matching, "hash_strings", lambda text, starts, ends: (ends - starts).astype(np.uint64))
    permutation = np.random.default_rng(0).permutation(200)
    source = ArrowSource(write_table(tmp_path / "0.arrow", {"__key__": permutation}))
    side = ArrowSource(write_table(tmp_path / "1.arrow", {"__key__": range(150)}))
    assert match_keys(source, side, required=False).tolist() == np.where(permutation < 150, permutation, -1).tolist()


@pytest.mark.parametrize(
    ("text", "error_type", "message"),
    [
        ("__key__,a\n0,1\n9,1\n9,2\n", DataError, "key '9' is repeated, in file .*row 1 and in .*row 2"),
        ("__key__,a\n0.jpg,1\n0.png,1\n", DataError, "key '0' is repeated"),
        ("__key__,a\n0 ,1\n 0,1\n", DataError, "key '0' is repeated"),
        ("__key__,a\n0,1\n01,1\n", DataError, r"5 of 6 samples have no row to join.*key '1' \(shard .*required: false"),
        ("__key__,number\n" + "".join(f"{n},1\n" for n in range(6)), DataError, "field 'number' is in both"),
        ("id,a\n0,1\n", ConfigError, "no key column '__key__'. Choose from: a, id"),
    ],
)
def test_invalid_joins_name_the_cause(tmp_path, shards, text, error_type, message):
    (path := tmp_path / "side.csv").write_text(text)
    with pytest.raises(error_type, match=f"joins.0: .*{message}"):
        join_shards(shards, {"path": path}).val_dataloader()


def test_invalid_options_and_repeated_sample_keys_are_refused(tmp_path, shards):
    for joins in ({"path": "a"}, ["a.csv"], [{"key": "a"}], [{"path": "a", "on": "b"}], [{"path": "a", "required": 0}]):
        with pytest.raises(ConfigError, match="joins"):
            WebdatasetDataModule(shards, joins=joins)
    with pytest.raises(MissingDataError, match=r"absent\.csv"):
        join_shards(shards, {"path": tmp_path / "absent.csv"}).val_dataloader()
    with pytest.raises(DataError, match="key '0' is repeated, in shard"):
        join_shards([shards, shards], write_labels(tmp_path / "a.csv", range(6))).val_dataloader()


def test_shards_and_tables_are_joined_together_and_unused_fields_are_not_read(tmp_path, shards):
    members = [(f"{n}.{name}", value) for n in (4, 1) for name, value in [("json", {"a": n}), ("bad.npy", b"x")]]
    write_tar(tmp_path / "extra" / "0.tar", members)
    table = write_table(tmp_path / "a.arrow", {"__key__": range(6), "meta": [{"b": -n} for n in range(6)]})
    joins = {"path": tmp_path / "extra", "required": False}, {"path": table}
    transforms = {"a": Filter(lambda value: value is not None, "json.a")}
    loader = join_shards(shards, *joins, fields="meta.b", eval_transforms=transforms).val_dataloader()
    assert load_frame(loader).to_dict("list") == {"__key__": ["1", "4"], "json.a": [1, 4], "meta.b": [-1, -4]}
    assert next(pickle.loads(pickle.dumps(loader.plan.source)).read([4], ("json.a",)))["json.a"] == 4


def test_a_decoding_error_names_the_joined_shard(tmp_path, shards):
    side = write_tar(tmp_path / "extra.tar", [(f"{n}.bad.npy", b"x") for n in range(6)])
    with pytest.raises(DataError, match=r"joined with shard \S+extra\.tar, key '0'.*field 'bad'"):
        list(join_shards(shards, {"path": side}).val_dataloader())


def test_a_table_without_keys_is_joined_on_its_column(tmp_path):
    (tmp_path / "captions.csv").write_text("Image,text\nx,a\ny,b\nx ,c\n")
    (tmp_path / "images.csv").write_text("IMAGE,width\ny,10\nx,20\n")
    joins = [{"path": tmp_path / "images.csv", "key": "image"}]
    data = ArrowDataModule(None, tmp_path / "captions.csv", joins=joins, num_workers=0)
    assert load_frame(data.val_dataloader())["width"].tolist() == [20, 10, 20]


def test_the_sample_cache_follows_the_side_table(tmp_path, shards):
    for labels in ([1, 2, 3, 4, 5, 6], [1, 2, 9, 4, 5, 6]):
        loader = join_shards(shards, write_labels(tmp_path / "a.csv", labels)).val_dataloader()
        assert loader.plan.stages[0].store is not None
        assert [load_frame(loader)["label"].tolist() for _ in range(2)] == [labels, labels]


def test_resume_accepts_a_moved_table_and_refuses_an_edited_one(tmp_path, shards):
    loader = join_shards(shards, write_labels(tmp_path / "a.csv", range(6))).train_dataloader()
    next(batches := iter(loader))
    state, expected = loader.state_dict(), load_frame(batches)
    moved = join_shards(shards, {"path": shutil.move(tmp_path / "a.csv", tmp_path / "b.csv")}).train_dataloader()
    moved.load_state_dict(state)
    pd.testing.assert_frame_equal(load_frame(moved), expected)
    edited = join_shards(shards, write_labels(tmp_path / "a.csv", range(1, 7))).train_dataloader()
    with pytest.raises(OcldataError, match="keys or sizes"):
        edited.load_state_dict(state)
