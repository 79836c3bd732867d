import numpy as np
import pytest

from ocldata.errors import DataError, MissingDataError
from ocldata.prepare.converters import davis
from ocldata.prepare.run import prepare_dataset
from tests.support.prepared import (
    assert_arrays_equal,
    create_zip,
    encode_image,
    encode_palette_png,
    generate_noise,
    read_shard_bytes,
    read_split,
    write_files,
)


def generate_ids(seed):
    return np.uint8([0, 1, 2, 255])[generate_noise(seed, 6, 8) % 4]


def create_davis_files(mask_directory, seed):
    files = {"ImageSets/2017/train.txt": b"bear\r\nbmx-bumps\r\n", "ImageSets/2017/val.txt": b"dogs\n"}
    files["ImageSets/2016/val.txt"] = b"bear\n"
    for name in ("bear", "bmx-bumps", "dogs"):
        for index in range(3):
            files[f"JPEGImages/480p/{name}/{index:05}.jpg"] = encode_image(generate_noise(index), "JPEG")
            files[f"{mask_directory}/480p/{name}/{index:05}.png"] = encode_palette_png(generate_ids(seed + index))
    return {f"DAVIS/{name}": data for name, data in files.items()}


def test_each_annotation_set_converts_from_a_directory_and_from_its_download(server, tmp_path, monkeypatch):
    files = {
        "": create_davis_files("Annotations", 0),
        "-Unsupervised": create_davis_files("Annotations_unsupervised", 9),
    }
    write_files(server.directory, {f"DAVIS-2017{part}-trainval-480p.zip": create_zip(files[part]) for part in files})
    source = write_files(tmp_path / "in", files[""] | files["-Unsupervised"])
    monkeypatch.setattr(davis, "BASE_URL", server.url)
    for name, seed in {"davis2017": 0, "davis2017_unsupervised": 9}.items():
        assert prepare_dataset(name, tmp_path / "a", source=source).counts == {"train": 2, "val": 1}
        sample = read_split(tmp_path / "a" / name / "val")["dogs"]
        for index in range(3):
            assert sample[f"video.{index:05}.jpg"] == encode_image(generate_noise(index), "JPEG")
            assert_arrays_equal(sample, {f"mask.{index:05}": generate_ids(seed + index)[..., None]})
        prepare_dataset(name, tmp_path / "b")
    assert read_shard_bytes(tmp_path / "a") == read_shard_bytes(tmp_path / "b")
    assert prepare_dataset("davis2017", tmp_path / "c", limit=2).counts == {"train": 1, "val": 1}


def test_missing_masks_and_overlapping_splits_raise(tmp_path):
    source = write_files(tmp_path / "in", create_davis_files("Annotations", 0))
    with pytest.raises(MissingDataError, match=r"no Annotations_unsupervised/480p in .*`ocldata prepare davis2017`"):
        prepare_dataset("davis2017_unsupervised", tmp_path, source=source)
    (source / "DAVIS/Annotations/480p/bear/00001.png").unlink()
    with pytest.raises(MissingDataError, match=r"no Annotations/480p/bear/00001\.png"):
        prepare_dataset("davis2017", tmp_path, source=source)
    with pytest.raises(DataError, match="bear is in both"):
        prepare_dataset("davis2017", tmp_path, source=write_files(source, {"DAVIS/ImageSets/2017/val.txt": b"bear"}))
