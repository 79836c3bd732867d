import json

import pandas as pd
import pytest

import ocldata
from ocldata import DirectoryDataModule
from ocldata.errors import DataError
from tests.support.prepared import encode_image, generate_noise, write_files

IMAGE = encode_image(generate_noise(0))
TABLE = pd.DataFrame(
    {
        "file_name": ["val/b/007.png", "train/b/007.png", "train/a/v1.2.png", "train/a/007.png", "train/a/gone.png"],
        "caption": ["x", "a, b", 'say "é"', "two\nlines", "unused"],
        "score": [0.5, 1.5, -2.0, 3.25, 0.0],
    }
)


def write_images(directory):
    return write_files(directory, dict.fromkeys([*TABLE.file_name[:4], "test/0.png"], IMAGE))


def read_samples(directory, split="train", **options):
    datamodule = DirectoryDataModule(directory, **{"batch_size": 1, "num_workers": 0} | options)
    return {sample["__key__"]: sample for sample in getattr(datamodule, f"{split}_data_iterator")()}


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
@pytest.mark.parametrize("directories", [[""], ["train/", "val/"], ["train/a/", "train/b/", "val/"]])
def test_columns_equal_the_table(tmp_path, name, directories):
    root = write_images(tmp_path / "photos [{1,2}]")
    for directory in directories:
        rows = TABLE[TABLE.file_name.str.startswith(directory)]
        rows = rows.assign(file_name="./" + rows.file_name.str.removeprefix(directory))
        text = rows.to_csv(index=False) if name.endswith("csv") else rows.to_json(orient="records", lines=True)
        write_files(root, {directory + name: text.encode()})
    samples = read_samples(root) | read_samples(root, "val")
    actual = {key.replace("%2E", ".") + ".png": (s["caption"], s["score"], s["label"]) for key, s in samples.items()}
    assert actual == {r.file_name: (r.caption, r.score, int("/b/" in r.file_name)) for r in TABLE[:4].itertuples()}
    assert sorted(read_samples(root, "test")["test/0"]) == ["__key__", "image"]


def test_a_label_column_replaces_the_classes_and_is_never_stale(tmp_path):
    write_images(tmp_path)
    for labels in ([5, 6, 7, 8, 9], [1, 2, 3, 4, 5]):
        TABLE.assign(label=labels).to_csv(tmp_path / "metadata.csv", index=False)
        assert read_samples(tmp_path, "val")["val/b/007"]["label"] == labels[0]
    assert DirectoryDataModule(tmp_path).open_source("val").class_names is None


def test_a_file_without_a_row_needs_the_option(tmp_path):
    TABLE[2:].to_csv(write_images(tmp_path) / "metadata.csv", index=False)
    with pytest.raises(DataError, match=r"train/b/007\.png has no row in .*metadata\.csv \(1 of 3 files"):
        read_samples(tmp_path)
    assert read_samples(tmp_path, metadata="optional")["train/b/007"]["caption"] is None
    assert "caption" not in read_samples(tmp_path, metadata="off")["train/a/007"]


@pytest.mark.parametrize("name", ["Metadata.CSV", "metadata.jsonl"])
def test_other_spellings_of_the_header_and_of_file_names_match(tmp_path, name):
    table = pd.DataFrame({"File Name": ["e\u0301.png", " a\xa0b.png "], "score": ["1", "2"]})
    text = table.to_csv(index=False) if name.endswith("CSV") else table.to_json(orient="records", lines=True)
    write_files(tmp_path, dict.fromkeys(["train/é.png", "train/a b.png", "val/c.png"], IMAGE))
    write_files(tmp_path, {f"train/{name}": text.encode()})
    assert {key: sample["score"] for key, sample in read_samples(tmp_path).items()} == {"train/é": 1, "train/a b": 2}


@pytest.mark.parametrize("is_metadata", [True, False])
def test_backslashes_are_separators_unless_a_file_has_the_exact_name(tmp_path, is_metadata):
    paths = ["train/a/0.png", "train/a/v1.2.png", "train/a/b/1.png", "train/a/b\\1.png", "val/a/0.png"]
    names = [r"train\a\0.png", r".\train\a\v1.2.png", *paths[2:4], r"val\a\0.png"]
    root = write_files(tmp_path / "images", dict.fromkeys(paths, IMAGE))
    table_path = root / "metadata.csv" if is_metadata else tmp_path / "labels.csv"
    pd.DataFrame({"file_name": names, "row": range(5)}).to_csv(table_path, index=False)
    joins = None if is_metadata else [{"path": table_path, "key": "file_name"}]
    samples = read_samples(root, layout="{split}/{class}", joins=joins)
    assert {key.replace("%2E", ".") + ".png": sample["row"] for key, sample in samples.items()} == {
        path: row for row, path in enumerate(paths[:4])
    }


def test_a_file_that_is_listed_twice_is_refused(tmp_path):
    TABLE.to_csv(write_images(tmp_path) / "metadata.csv", index=False)
    write_files(tmp_path, {"val/metadata.jsonl": json.dumps({"file_name": "b/007.png", "caption": "y"}).encode()})
    with pytest.raises(DataError, match="is repeated"):
        read_samples(tmp_path, "val")


def test_a_table_without_file_names_is_ignored(tmp_path, caplog):
    TABLE.drop(columns="file_name").to_csv(write_images(tmp_path) / "metadata.csv", index=False)
    assert "caption" not in read_samples(tmp_path)["train/a/007"]
    assert "no key column 'file_name'" in caplog.text


def test_the_shipped_config_delivers_the_columns(tmp_path):
    TABLE.to_csv(write_images(tmp_path) / "metadata.csv", index=False)
    (batch,) = ocldata.load_datamodule("directory", [f"dataset.root={tmp_path}"]).val_dataloader()
    assert (batch["caption"], batch["score"].tolist(), batch["label"].tolist()) == (["x"], [0.5], [1])
