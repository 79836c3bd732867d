import os
import time

import pytest

from ocldata import WebdatasetDataModule
from ocldata.io import cache_location
from ocldata.io.cache_directory import CacheDirectory, DiskBudget
from ocldata.io.storage import create_file_lock
from tests.support.commands import run_command, split_rows
from tests.support.tars import write_tar

DIGEST = "0123456789abcdef" * 2


@pytest.fixture
def load_labels(tmp_path):
    """Load a compressed shard, which fills three kinds of cache."""
    shard = write_tar(tmp_path / "a.tgz", [(f"{number}.label.cls", number) for number in range(3)], mode="w:gz")
    return lambda: next(iter(WebdatasetDataModule(val_shards=shard, num_workers=0).val_dataloader()))["label"].tolist()


def list_kinds(capsys):
    return [row[0] for row in split_rows(run_command(capsys, "cache")) if row[-1].endswith(")")]


def write_file(path, size=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(size))
    return path


def test_list_and_clear(load_labels, capsys, cache_dir):
    assert run_command(capsys, "cache") == f"{cache_dir} holds nothing.\n"
    assert load_labels() == [0, 1, 2]
    assert list_kinds(capsys) == ["samples", "indexes", "downloads"]
    assert "label of 3 samples, starting at shard" in run_command(capsys, "cache", "list", "samples")
    run_command(capsys, "cache", "clear", "samples", "downloads")
    assert list_kinds(capsys) == ["indexes"]
    assert load_labels() == [0, 1, 2]
    run_command(capsys, "cache", "clear")
    assert list_kinds(capsys) == []


def test_sizes_and_last_use(capsys, cache_dir):
    write_file(cache_dir / "demo/scenes-v1/train/shard.tar", 3000)
    os.utime(cache_dir / "demo/scenes-v1", (time.time() - 50 * 3600,) * 2)
    assert split_rows(run_command(capsys, "cache"))[2][:3] == ["demo", "3.0 kB", "2 days ago"]
    assert run_command(capsys, "cache", "clear") == "Freed 3.0 kB.\n"


def test_the_users_own_files_survive_clearing_and_eviction(load_labels, capsys, cache_dir, monkeypatch):
    names = ["notes.txt", f"other/{DIGEST}", "downloads/thesis.tar", f"downloads/{DIGEST}.jpg", "samples/drums/1.wav"]
    own = [write_file(cache_dir / name) for name in [*names, "downloads/.film.partial"]]
    (cache_dir / "samples" / DIGEST).symlink_to(cache_dir / "other")
    load_labels()
    run_command(capsys, "cache", "clear")
    monkeypatch.setenv("OCLDATA_CACHE_LIMIT", "0")
    for kind in ("downloads", "samples"):
        DiskBudget(CacheDirectory(cache_dir / kind), "OCLDATA_CACHE_LIMIT").reserve(1, lambda _: False)
    assert all(path.exists() for path in own)
    assert list_kinds(capsys) == []


def test_partial_files_are_deleted_unless_a_job_is_writing_them(capsys, cache_dir):
    locked, abandoned = (
        write_file(cache_dir / f"downloads/{DIGEST}.partial"),
        write_file(cache_dir / f"tables/.{DIGEST}.0a1b2c3d.partial"),
    )
    with create_file_lock(locked):
        assert run_command(capsys, "cache", "clear") == "Freed 1 B. Kept 1 file that a job is writing.\n"
    assert locked.exists() and not abandoned.exists()


def test_samples_on_node_local_scratch(load_labels, capsys, cache_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_TMPDIR", str(tmp_path))
    monkeypatch.setattr(cache_location, "is_on_network", lambda path: path == cache_dir)
    load_labels()
    assert list_kinds(capsys) == ["indexes", "downloads", "samples"]
    assert f"{tmp_path}/ocldata-{os.getuid()} holds" in run_command(capsys, "cache")
    run_command(capsys, "cache", "clear", "samples")
    assert not list(tmp_path.glob("ocldata-*/samples/[!.]*"))


@pytest.mark.parametrize("kind", ["..", "sample", "/"])
def test_unknown_kinds_are_refused(capsys, kind):
    with pytest.raises(SystemExit):
        run_command(capsys, "cache", "clear", kind)
    assert "Choose from: samples" in capsys.readouterr().err
