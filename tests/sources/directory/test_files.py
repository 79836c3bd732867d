import os

import numpy as np
import pytest

from ocldata.errors import DataError
from ocldata.sources.directory import files
from ocldata.sources.directory.files import FileSnapshot, StringTable
from tests.support.prepared import write_files

CONTENTS = {"a": b"first", os.fsdecode(b"caf\xe9"): b"x" * 5000, "é/b": b"third"}


@pytest.fixture(params=["statx", "python"])
def snapshot(request, tmp_path, monkeypatch):
    if request.param == "python":  # As on a system without statx.
        monkeypatch.setattr(files, "_stat_files", lambda *_: None)
        monkeypatch.setattr(files, "_read_files", lambda *_: False)
    write_files(tmp_path, CONTENTS)
    os.utime(tmp_path / "a", ns=(0, -123))
    return FileSnapshot(StringTable.from_strings(str(tmp_path / name) for name in CONTENTS), has_stable_inodes=True)


def test_versions_and_bytes_equal_those_of_the_standard_library(tmp_path, snapshot):
    statuses = [(tmp_path / name).stat() for name in CONTENTS]
    assert snapshot.versions.tolist() == [[s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino] for s in statuses]
    assert snapshot.read_files(np.array([2, 1, 0, 2])) == [b"third", b"x" * 5000, b"first", b"third"]
    assert snapshot.read_files(np.arange(0)) == []


@pytest.mark.skipif(not files._HAS_STATX, reason="needs statx")
@pytest.mark.parametrize("snapshot", ["statx"], indirect=True)
def test_small_files_need_no_python_and_are_closed(snapshot, monkeypatch):
    monkeypatch.delattr(FileSnapshot, "_get_version")
    monkeypatch.delattr(FileSnapshot, "read_file")
    descriptor_count = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    assert snapshot.read_files(np.zeros(100, np.int64)) == [b"first"] * 100
    assert not len(snapshot.find_changed_rows())
    assert len(os.listdir("/proc/self/fd")) <= descriptor_count  # noqa: PTH208


@pytest.mark.parametrize("contents", [b"FIRST", b"fi", b"first and more", None])
def test_another_version_is_never_returned(tmp_path, snapshot, contents):
    if contents:
        (tmp_path / "a").write_bytes(contents)
        os.utime(tmp_path / "a", ns=(0, -123))
    else:
        (tmp_path / "a").unlink()
    assert snapshot.find_changed_rows().tolist() == [0]
    with pytest.raises(DataError, match=f"/a {'changed' if contents else 'was removed'} while"):
        snapshot.read_files(np.array([2, 0]))
