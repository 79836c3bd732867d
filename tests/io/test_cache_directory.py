import fcntl
import os

from ocldata.io.cache_directory import CacheDirectory, DiskBudget
from ocldata.io.storage import create_file_lock


def test_eviction_is_least_recently_used_first_and_skips_entries_in_use(tmp_path, monkeypatch):
    monkeypatch.setenv("OCLDATA_CACHE_LIMIT", "500")
    names = [f"{0:016}/slots", f"{1:016}.partial", f"{2:016}.partial", f"{3:016}/slots", f"{4:016}", "notes.txt"]
    for used_at, name in enumerate(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name.partition("/")[0], (used_at, used_at))
    budget = DiskBudget(CacheDirectory(tmp_path), "OCLDATA_CACHE_LIMIT")

    def list_remaining():
        return [index for index, name in enumerate(names) if (tmp_path / name).exists()]

    with (tmp_path / names[0]).open() as reader, create_file_lock(tmp_path / names[1]):
        fcntl.flock(reader, fcntl.LOCK_SH)
        assert budget.reserve(200) and list_remaining() == [0, 1, 4, 5]
        assert not budget.reserve(301) and list_remaining() == [0, 1, 5]
    assert budget.reserve(500) and list_remaining() == [5]
