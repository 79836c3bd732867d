import gzip
import random
import zlib

import numpy as np
import pytest

from ocldata.errors import DataError
from ocldata.prepare.converters.multi_object import CATER_SIZES, CLEVR_SIZES, compute_oclf_splits
from ocldata.prepare.run import prepare_dataset
from tests.support.prepared import (
    assert_arrays_equal,
    create_zip,
    generate_noise,
    read_shard_bytes,
    read_split,
    write_files,
)
from tests.support.records import encode_tfrecords, generate_tetrominoes


def compute_reference_splits(count, fractions):
    random.seed(837452923)
    random.shuffle(numbers := list(range(count)))
    cuts = np.cumsum([int(fraction * count) for fraction in fractions.values()])[:-1]
    return {split: set(part.tolist()) for split, part in zip(fractions, np.split(np.array(numbers), cuts), strict=True)}


def read_all_splits(directory):
    return {key: sample for split in directory.glob("*/") for key, sample in read_split(split).items()}


@pytest.mark.parametrize(
    ("sizes", "fractions"),
    [
        (CLEVR_SIZES, {"test": 0.15, "train": 0.7, "val": 0.15}),
        ({split: CATER_SIZES[split] for split in ("train", "val")}, {"train": 0.9, "val": 0.1}),
    ],
)
def test_splits_equal_oclf(sizes, fractions):
    splits = np.array(compute_oclf_splits(sizes))
    found = {split: set(np.flatnonzero(splits == split).tolist()) for split in sizes}
    assert found == compute_reference_splits(len(splits), fractions)


def generate_clevr_record(number):
    return {
        "image": np.full((240, 320, 3), number, np.uint8) + np.arange(3, dtype=np.uint8),
        "mask": (np.arange(11)[:, None, None, None] == np.indices((240, 320, 1))[0] % 11).astype(np.uint8) * 255,
        "pixel_coords": generate_noise(number, 11, 3).astype(np.float32),
        **{name: generate_noise(number, 11).astype(np.float32) for name in ("x", "y", "z", "rotation", "visibility")},
        **{name: generate_noise(number, 11) for name in ("size", "material", "shape", "color")},
    }


def test_clevr_splits_are_independent_of_limit_and_worker_count(tmp_path):
    source = tmp_path / "any name"
    source.write_bytes(gzip.compress(encode_tfrecords(map(generate_clevr_record, range(14))), 1))
    expected = compute_reference_splits(100_000, {"test": 0.15, "train": 0.7, "val": 0.15})
    for name, limit, workers in [("all", None, 0), ("threads", None, 3), ("two", 2, 1)]:
        manifest = prepare_dataset("clevr6", tmp_path / name, source=source, limit=limit, workers=workers)
        assert not manifest.complete
        assert sum(manifest.counts.values()) == (limit or 14)
        assert {"train", "val"} <= set(manifest.counts)
        for split in manifest.counts:
            for key, sample in read_split(tmp_path / name / "clevr_with_masks" / split).items():
                assert int(key) in expected[split]
                assert set(sample) == set(generate_clevr_record(0))
                assert_arrays_equal(sample, generate_clevr_record(int(key)))
    assert read_shard_bytes(tmp_path / "all") == read_shard_bytes(tmp_path / "threads")


def test_two_records_give_train_and_val(tmp_path):
    write_files(tmp_path, {"in/x.tfrecords": encode_tfrecords(map(generate_clevr_record, range(2)))})
    assert prepare_dataset("clevr", tmp_path / "out", source=tmp_path / "in").counts == {"train": 1, "val": 1}


def test_damaged_zip_error_names_the_member(tmp_path):
    archive = bytearray(
        create_zip({"t.tfrecords": encode_tfrecords([generate_tetrominoes(0), generate_tetrominoes(1)])})
    )
    archive[archive.rindex(b"PK\x01\x02") + 16] ^= 1  # The member's checksum.
    source = write_files(tmp_path / "in", {"t.zip": bytes(archive)})
    with pytest.raises(DataError, match=r"Cannot read .*t\.zip/t\.tfrecords"):
        prepare_dataset("tetrominoes", tmp_path / "out", source=source)


def test_wrong_dataset_raises_and_writes_nothing(tmp_path):
    write_files(tmp_path, {"x.tfrecords": encode_tfrecords([generate_tetrominoes(0)])})
    with pytest.raises(DataError, match=r"'image' in record 0 of .*x.tfrecords has 3,675 values.*another dataset"):
        prepare_dataset("clevr", tmp_path / "out", source=tmp_path / "x.tfrecords")
    assert list((tmp_path / "out").iterdir()) == []


def test_cater_numbers_records_across_files_with_time_axis_first(tmp_path):
    def arrays(number):
        return {
            "image": np.full((33, 64, 64, 3), number, np.uint8),
            "mask": np.broadcast_to(generate_noise(number, 33, 11, 1, 1, 1), (33, 11, 64, 64, 1)),
            "camera_matrix": generate_noise(number, 33, 4, 4).astype(np.float32),
            "object_positions": generate_noise(number, 33, 11, 3).astype(np.float32),
        }

    def stored(*numbers):
        records = [arrays(number) for number in numbers]
        for record in records:
            record |= {name: [record[name].tobytes()] for name in ("image", "mask")}
            record["object_positions"] = record["object_positions"].swapaxes(0, 1)
        return zlib.compress(encode_tfrecords(records), 1)

    files = {
        "train.tfrecords-00000": stored(0, 1),
        "train.tfrecords-00001": stored(2),
        "test.tfrecords-00000": stored(7),
    }
    source = write_files(tmp_path / "in", {f"cater_with_masks_{name}-of-00100": data for name, data in files.items()})
    prepare_dataset("cater6_image", tmp_path, source=source)
    directory = tmp_path / "cater_with_masks"
    samples = read_split(directory / "train") | read_split(directory / "val")
    assert sorted(samples) == ["0", "1", "2"]
    assert_arrays_equal(samples["2"], arrays(2))
    assert_arrays_equal(read_split(directory / "test")["0"], arrays(7))

    (source / "cater_with_masks_train.tfrecords-00000-of-00100").unlink()
    with pytest.raises(DataError, match="00000-of-00100 is missing"):
        prepare_dataset("cater", tmp_path / "gap", source=source)


def test_multi_dsprites_has_entity_axis_first(tmp_path):
    names = ("x", "y", "shape", "visibility", "orientation", "scale")
    arrays = {
        "image": generate_noise(0, 64, 64, 1),
        "mask": generate_noise(1, 4, 64, 64, 1),
        "color": np.ones((4, 1), np.float32),
    }
    arrays |= dict.fromkeys(names, np.arange(4, dtype=np.float32))
    record = arrays | {"mask": arrays["mask"].transpose(1, 2, 0, 3)}
    write_files(tmp_path / "in", {"multi_dsprites_binarized.tfrecords": gzip.compress(encode_tfrecords([record]))})
    prepare_dataset("multi_dsprites", tmp_path, source=tmp_path / "in")
    assert_arrays_equal(read_all_splits(tmp_path / "multi_dsprites")["0"], arrays)


def test_real_tetrominoes_match_their_masks(shared_data, tmp_path):
    manifest = prepare_dataset("tetrominoes", tmp_path, source=shared_data / "clevr/tfrecords")
    assert manifest.counts["train"] and manifest.counts["val"]
    samples = read_all_splits(tmp_path / "tetrominoes")
    assert sorted(map(int, samples)) == list(range(10))
    for sample in samples.values():
        assert (sample["mask"][1:] == 255).sum(axis=(1, 2, 3)).tolist() == [100, 100, 100]
        np.testing.assert_array_equal(sample["image"].any(axis=2), sample["mask"][0, ..., 0] == 0)
