import io
import os

import numpy as np
import pytest
import webdataset

from ocldata.errors import ConfigError, DataError
from ocldata.prepare import ShardWriter
from tests.support.prepared import (
    generate_noise,
    read_shard_bytes,
    read_split,
    write_files,
)


def test_webdataset_reads_written_shards(tmp_path):
    for name in "ab":
        with ShardWriter(tmp_path / name, max_samples=2) as writer:
            for number in range(3):
                writer.write(
                    {"image.png": generate_noise(number), "values.npy.gz": np.arange(number), "label.cls": number}
                )
            assert not (tmp_path / name).exists()
    assert read_shard_bytes(tmp_path / "a") == read_shard_bytes(tmp_path / "b")
    shards = sorted(map(str, (tmp_path / "a").glob("*.tar")))
    assert (len(shards), len(read_shard_bytes(tmp_path / "a"))) == (2, 4)
    samples = list(webdataset.WebDataset(shards, shardshuffle=False).decode("rgb8"))
    assert [(sample["__key__"], sample["label.cls"]) for sample in samples] == [("0", 0), ("1", 1), ("2", 2)]
    np.testing.assert_array_equal(samples[2]["image.png"], generate_noise(2))
    np.testing.assert_array_equal(samples[2]["values.npy.gz"], [0, 1])


def test_shard_bytes_equal_webdataset(tmp_path):
    keys = ["0", "a/b", "é", os.fsdecode(b"\xff"), *("k" * length for length in (96, 97, 98, 99, 300))]
    sizes = [0, 1, 511, 512, 513, 70_000, 7680, 3, 9]
    samples = [{"__key__": key, "z": b"\xff" * size, "a.b": b"x"} for key, size in zip(keys, sizes, strict=True)]
    samples.append({"__key__": "ends on a record", "z": bytes(10_240 - 3 * 512)})
    with ShardWriter(tmp_path / "train", max_samples=3) as writer:
        for sample in samples:
            writer.write(sample)
    for number in range(4):
        with webdataset.TarWriter(expected := io.BytesIO(), user="", group="", encoder=False, mtime=0) as reference:
            for sample in samples[3 * number :][:3]:
                reference.write(sample)
        assert (tmp_path / f"train/shard-{number:06d}.tar").read_bytes() == expected.getvalue()


def test_shards_have_default_permissions(tmp_path):
    with ShardWriter(tmp_path / "train") as writer:
        writer.write({"label.cls": 1})
    plain = write_files(tmp_path / "plain", {"file": b""})
    assert (tmp_path / "train").stat().st_mode == plain.stat().st_mode
    assert {path.stat().st_mode for path in (tmp_path / "train").iterdir()} == {(plain / "file").stat().st_mode}


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"__key__": "first", "a.cls": 1}, "already written"),
        ({"__key__": "v1.2", "a.cls": 1}, "cannot be a key"),
        ({"__key__": "../up", "a.cls": 1}, "cannot be a key"),
        ({"__key__": "__MACOSX/a", "a.cls": 1}, "1 of 2 samples"),
        ({"__key__": "empty"}, "no fields"),
        ({"a/b.cls": 1}, "cannot end a file name"),
        ({"image.jpg": b"", "image.png": b""}, "a field twice"),
        ({"image": generate_noise(0)}, "field 'image' of sample '1'"),
        ({"image.jpg": generate_noise(0, 6, 8, 4)}, "field 'image.jpg' of sample '1'.* RGBA"),
        ({"call.pkl": lambda: 1}, "field 'call.pkl' of sample '1'"),
        ({"name.txt": 3}, "must be a str, not int"),
    ],
)
def test_invalid_sample_leaves_no_output(tmp_path, sample, message):
    with pytest.raises(DataError, match=message), ShardWriter(tmp_path / "train") as writer:
        writer.write({"__key__": "first", "a.cls": 1})
        writer.write(sample)
    assert list(tmp_path.iterdir()) == []


def test_occupied_or_locked_directory_raises(tmp_path):
    with pytest.raises(ConfigError, match="never overwritten"), ShardWriter(write_files(tmp_path / "a", {"x": b"1"})):
        pass
    assert (tmp_path / "a/x").read_bytes() == b"1"
    with ShardWriter(tmp_path / "b") as first:
        with pytest.raises(ConfigError, match="Another process"), ShardWriter(tmp_path / "b"):
            pass
        first.write({"a.cls": 1})
    assert read_split(tmp_path / "b") == {"0": {"a": 1}}
