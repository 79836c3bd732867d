import numpy as np
import pytest

from ocldata.cli import main as run_cli
from ocldata.errors import DataError
from ocldata.prepare.run import prepare_dataset
from tests.support.prepared import (
    generate_noise,
    read_split,
    write_files,
)


def test_sequences_determine_splits_and_instance_ids_are_dropped(tmp_path):
    points, labels = generate_noise(0, 3, 4).astype(np.float32), np.uint32([10 + (7 << 16), 0, 259])
    files = {f"sequences/{name}/velodyne/000000.bin": points.tobytes() for name in ("00", "08", "10", "11")}
    files |= {f"sequences/{name}/labels/000000.label": labels.tobytes() for name in ("00", "08", "10")}
    source = write_files(tmp_path / "in", files)
    assert prepare_dataset("semantic_kitti", tmp_path, source=source).counts == {"train": 2, "val": 1, "test": 1}
    sample = read_split(tmp_path / "semantic_kitti/val")["08_000000"]
    np.testing.assert_array_equal(sample["points"], points, strict=True)
    np.testing.assert_array_equal(sample["labels"], np.uint16([10, 0, 259]), strict=True)

    flat = write_files(tmp_path / "flat", {"a.bin": points.tobytes(), "a.label": labels[:2].tobytes()})
    with pytest.raises(DataError, match=r"a.label has 8 bytes, but the 3 points"):
        prepare_dataset("semantic_kitti", tmp_path / "short", source=flat)


def generate_sweep(point_count, column_count):
    rng = np.random.default_rng(0)
    return np.c_[rng.uniform(-50, 50, (point_count, 3)), rng.random((point_count, column_count - 3))].astype("<f4")


@pytest.mark.parametrize("name", ["sweep.pcd.bin", "sweep.bin", "00/velodyne/0.bin"])
@pytest.mark.parametrize("column_count", [3, 5, 6])
def test_other_column_counts_require_the_option(tmp_path, capsys, name, column_count):
    points = generate_sweep(320, column_count)
    source = write_files(tmp_path / "in", {name: points.tobytes()})
    with pytest.raises(DataError, match="--columns"):
        prepare_dataset("semantic_kitti", tmp_path, source=source)
    run_cli(["prepare", "semantic_kitti", f"--output={tmp_path}", f"--source={source}", f"--columns={column_count}"])
    assert f" model.in_channels={column_count} " in capsys.readouterr().out
    (sample,) = read_split(tmp_path / "semantic_kitti/train").values()
    np.testing.assert_array_equal(sample["points"], points, strict=True)


def test_split_directories_are_kept(tmp_path):
    files = {f"{split}/velodyne/0.bin": generate_sweep(320, 4).tobytes() for split in ("training", "val", "testing")}
    manifest = prepare_dataset("semantic_kitti", tmp_path, source=write_files(tmp_path / "in", files))
    assert manifest.counts == {"train": 1, "val": 1, "test": 1}
    assert read_split(tmp_path / "semantic_kitti/test")["test/0"]["points"].shape == (320, 4)
