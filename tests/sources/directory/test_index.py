import pytest

from ocldata.sources.directory import index
from ocldata.sources.directory.files import StringTable
from ocldata.sources.directory.index import DirectorySelection, load_directory_index
from tests.support.prepared import write_files


@pytest.fixture
def list_keys(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_MIN_CACHED_FILES", 0)
    write_files(tmp_path, dict.fromkeys(["train/a/0.png", "train/b/1.png", "val/a/2.png"], b"x"))

    def list_training_keys(**options):
        text = load_directory_index(DirectorySelection({"": str(tmp_path)}), **options).splits["train"].keys
        return [StringTable(text)[row] for row in range(len(StringTable(text)))]

    return list_training_keys


def test_the_layout_of_a_known_listing_is_not_resolved_again(list_keys, monkeypatch):
    expected = list_keys()
    monkeypatch.delattr(index, "resolve_layout")
    assert list_keys() == expected == ["train/a/0", "train/b/1"]


def test_trusting_timestamps_lists_only_after_a_change(tmp_path, list_keys, monkeypatch):
    list_keys()
    write_files(tmp_path, {"train/a/3.png": b"x"})
    assert "train/a/3" in list_keys(trusts_timestamps=True)
    monkeypatch.delattr(index, "walk_directory")
    assert "train/a/3" in list_keys(trusts_timestamps=True)


def test_the_cached_layout_follows_added_moved_and_removed_files(tmp_path, list_keys):
    list_keys()
    write_files(tmp_path, {"train/a/3.png": b"x"})
    assert list_keys() == ["train/a/0", "train/a/3", "train/b/1"]
    (tmp_path / "train/a/3.png").rename(tmp_path / "train/b/3.png")
    assert list_keys() == ["train/a/0", "train/b/1", "train/b/3"]
    (tmp_path / "train/b/1.png").unlink()
    assert list_keys() == ["train/a/0", "train/b/3"]


@pytest.mark.parametrize("damage", [lambda _: b"", lambda data: data[:100], lambda data: data.replace(b"a/0", b"a/9")])
def test_a_damaged_cache_entry_is_rebuilt(list_keys, cache_dir, damage):
    expected = list_keys()
    (entry,) = (cache_dir / "indexes").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert list_keys() == expected
