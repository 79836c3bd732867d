import numpy as np
import pytest

from ocldata.errors import DataError, MissingDataError
from ocldata.prepare.converters import movi
from ocldata.prepare.run import prepare_dataset
from tests.support.prepared import (
    assert_arrays_equal,
    encode_image,
    generate_noise,
    read_split,
    write_files,
)
from tests.support.records import encode_tfrecords


def generate_movi_record(number):
    arrays = {"video": generate_noise(number, 3, 4, 5, 3), "segmentations": generate_noise(number, 3, 4, 5, 1) % 3}
    arrays["depth"] = generate_noise(number, 3, 4, 5, 1).astype(np.uint16) * 257
    arrays["forward_flow"] = arrays["backward_flow"] = generate_noise(number, 3, 4, 5, 2).astype(np.uint16) * 257
    record = {
        name: [encode_image(frame.squeeze()) for frame in arrays[name]] for name in ("video", "segmentations", "depth")
    }
    record |= {name: arrays[name].astype(np.int64) for name in ("forward_flow", "backward_flow")}
    boxes = generate_noise(number, 3, 4).astype(np.float32) / 256
    arrays["bboxes"] = np.zeros((3, 2, 4), np.float32)
    arrays["bboxes"][0, 0], arrays["bboxes"][2, 0], arrays["bboxes"][1, 1] = boxes
    return arrays, record | {
        "instances/bboxes/ragged_flat_values": boxes,
        "instances/bboxes/ragged_row_lengths_0": np.array([2, 1]),
        "instances/bbox_frames/ragged_flat_values": np.array([0, 2, 1]),
        "metadata/video_name": [b"%d" % number],
        "metadata/num_instances": np.array([2]),
        "metadata/depth_range": np.float32([1, 9]),
    }


def test_records_convert_to_arrays(tmp_path):
    parts = {"train.tfrecord-00000-of-00002": [0, 1], "train.tfrecord-00001-of-00002": [2]}
    parts["validation.tfrecord-00000-of-00001"] = [3]
    files = {
        f"movi_c-{name}": encode_tfrecords(generate_movi_record(number)[1] for number in numbers)
        for name, numbers in parts.items()
    }
    source = write_files(tmp_path / "in", files)
    manifest = prepare_dataset("movi_c_image", tmp_path, source=source)
    assert (manifest.complete, manifest.counts) == (True, {"train": 3, "val": 1})
    sample = read_split(tmp_path / "movi_c/train")["0000002"]
    assert_arrays_equal(sample, generate_movi_record(2)[0])
    assert sample["metadata"] == {"video_name": "2", "num_instances": 2, "depth_range": [1, 9]}

    manifest = prepare_dataset("movi_c", tmp_path / "one", source=source / "movi_c-train.tfrecord-00000-of-00002")
    assert (manifest.complete, manifest.counts) == (False, {"train": 1, "val": 1})


def test_file_names_come_from_dataset_info(server, tmp_path, monkeypatch):
    monkeypatch.setattr(movi, "BASE_URL", server.url)
    clip = encode_tfrecords(
        [{"video": [encode_image(generate_noise(0))], "segmentations": [encode_image(generate_noise(0, 6, 8))]}]
    )
    info = {"splits": [{"name": "train", "shardLengths": ["1", "1"]}, {"name": "validation", "shardLengths": ["1"]}]}
    names = ["train.tfrecord-00000-of-00002", "train.tfrecord-00001-of-00002", "validation.tfrecord-00000-of-00001"]
    files = {"dataset_info.json": info} | {f"movi_e-{name}": clip for name in names}
    write_files(server.directory / "movi_e/128x128/1.0.0", files)
    manifest = prepare_dataset("movi_e", tmp_path)
    assert (manifest.complete, manifest.counts) == (True, {"train": 2, "val": 1})
    with pytest.raises(MissingDataError, match=r"movi_c/128x128/1.0.0/dataset_info.json"):
        prepare_dataset("movi_c", tmp_path)
    with pytest.raises(MissingDataError, match=r"movi_e/256x256/1.0.0/dataset_info.json"):
        prepare_dataset("movi_e_256", tmp_path)


def test_resolution_selects_its_directory_and_a_mismatch_raises(tmp_path):
    for size in (128, 256):
        frame = encode_image(np.zeros((size, size, 3), np.uint8))
        clip = encode_tfrecords([{"video": [frame], "segmentations": [encode_image(np.zeros((size, size), np.uint8))]}])
        write_files(tmp_path / f"in/{size}x{size}/1.0.0", {"movi_a-train.tfrecord-00000-of-00001": clip})
    for name, size in {"movi_a": 128, "movi_a_256": 256}.items():
        prepare_dataset(name, tmp_path, source=tmp_path / "in")
        assert read_split(tmp_path / name / "train")["0000000"]["video"].shape == (1, size, size, 3)
    with pytest.raises(DataError, match="has frames of 128 x 128"):
        prepare_dataset("movi_a_256", tmp_path / "other", source=tmp_path / "in/128x128")
