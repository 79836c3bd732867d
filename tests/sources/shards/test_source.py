"""Finding, indexing and reading local shards."""

import errno
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from ocldata import WebdatasetDataModule
from ocldata.errors import ConfigError, DataError, MissingDataError, SampleError
from ocldata.sources.shards import ShardSource, build, check_unique_keys, index_cache, publish_index
from tests.support.servers import serve
from tests.support.tars import read_all, write_shards, write_tar


def read_shard_numbers(shards):
    return [sample["number"] for sample in read_all(ShardSource(shards))]


@pytest.fixture
def scans(monkeypatch):
    """The names of the shards that get scanned."""
    names, scan = [], build.scan_tar
    monkeypatch.setattr(build, "scan_tar", lambda descriptor, name: names.append(name) or scan(descriptor, name))
    return names


@pytest.mark.parametrize("directory", ["plain", "my [data] {a,b} *"])
@pytest.mark.parametrize("pattern", ["", "{1,2,10}.tar", "*", "[0-9]*.tar", "{?,??}.tar"])
def test_patterns_and_directories(tmp_path, directory, pattern):
    for number in (10, 2, 1):
        write_tar(tmp_path / directory / f"{number}.tar", [("k.number.cls", number)])
    for ignored_names in ("._1.tar", "1.tar.ocldata-index"):
        (tmp_path / directory / ignored_names).write_text("ignored_names")
    assert read_shard_numbers(f"{tmp_path / directory}/{pattern}") == [1, 2, 10]


def test_lists_relative_paths_and_file_urls(tmp_path, monkeypatch):
    write_shards(tmp_path, [1, 1, 1])
    monkeypatch.chdir(tmp_path)
    source = ShardSource([Path("shard-000002.tar"), f"file://{tmp_path}/shard-00000{{0..1}}.tar"])
    monkeypatch.chdir("/")
    assert [sample["number"] for sample in read_all(source)] == [2, 0, 1]
    assert source.describe_row(0) == "shard shard-000002.tar, key '2'"
    assert source.shard_sizes is None


@pytest.mark.parametrize(
    ("pattern", "named"),
    [("train/shard-00000{0..2}.tar", "shard-000002.tar"), ("train/*.tgz", r"\*\.tgz"), ("", "holds train")],
)
def test_missing_shards(tmp_path, pattern, named):
    write_shards(tmp_path / "train", [1, 1])
    with pytest.raises(MissingDataError, match=named):
        ShardSource(f"{tmp_path}/{pattern}")


def test_an_empty_shard_is_fine_but_an_empty_split_is_not(tmp_path):
    assert read_shard_numbers(write_shards(tmp_path / "some", [0, 2, 0, 1, 0])) == [0, 1, 2]
    with pytest.raises(DataError, match="No samples"):
        ShardSource(write_shards(tmp_path / "none", [0, 0]))
    with pytest.raises(MissingDataError):
        ShardSource([])


@pytest.mark.parametrize("length", [3, 20_000])
def test_any_rows_and_fields_from_many_threads(tmp_path, length):
    def make(number):
        sample = {"x.npy" + ".gz" * (number % 2): np.full(length, number), "empty.bin": b"", "unread.npy": b"broken"}
        return sample | ({"some.cls": number} if number % 3 else {})

    source = ShardSource(write_shards(tmp_path, [2] * 20, make))
    assert source.fields == ("empty.bin", "some", "unread", "x")

    def check(seed):
        rows = np.random.default_rng(seed).integers(40, size=seed * 7)
        expected = [
            {"__key__": str(row), "x": np.full(length, row), "empty.bin": b""} | ({"some": row} if row % 3 else {})
            for row in rows
        ]
        np.testing.assert_equal(list(source.read(rows, ("x", "some", "absent", "empty.bin"))), expected)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(8)))
    assert list(source.read(np.array([5]), ())) == [{"__key__": "5"}]
    assert [source.peek_shape(0, "x"), source.peek_shape(1, "x"), source.peek_shape(0, "some")] == [
        (length,),
        (length,),
        None,
    ]
    assert source.suffix_totals()["some.cls"] == ("some", 26, 6 + 2 * 20)
    for row in (-1, 40):
        with pytest.raises(IndexError):
            list(source.read(np.array([row]), ()))


def test_decoding_errors_name_shard_key_and_field(tmp_path):
    write_tar(tmp_path / "a.tar", [("k.image.jpg", b"broken"), ("k.meta.pkl", pickle.dumps(3))])
    row = np.array([0])
    with pytest.raises(SampleError, match=r"a\.tar, key 'k': field 'image'"):
        list(ShardSource(tmp_path).read(row, ("image",)))
    with pytest.raises(ConfigError, match=r"a\.tar, key 'k': field 'meta'.*allow_pickle"):
        list(ShardSource(tmp_path).read(row, ("meta",)))
    source = ShardSource(tmp_path, decode={"image": "bytes"}, allow_pickle=True)
    assert read_all(source) == [{"__key__": "k", "image": b"broken", "meta": 3}]
    assert source.identity != ShardSource(tmp_path, allow_pickle=True).identity


def test_only_changed_shards_are_scanned_again(tmp_path, scans):
    write_tar(tmp_path / "shard-000000.tar", [("0.number.cls", 0), ("1.number.cls", 1), ("1.filler", bytes(2**20))])
    path = write_tar(tmp_path / "shard-000001.tar", [("2.number.cls", 2), ("3.number.cls", 3)])
    before = ShardSource(tmp_path)
    assert ShardSource(tmp_path).identity == before.identity
    assert len(scans) == 2
    status = path.stat()
    write_tar(path, [("a.number.cls", 8), ("b.number.cls", 9)])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    assert read_shard_numbers(tmp_path) == [0, 1, 8, 9]
    assert scans[2:] == [str(path)]
    assert ShardSource(tmp_path).identity != before.identity


@pytest.mark.parametrize("was_open", [False, True])
@pytest.mark.parametrize("change", ["overwrite", "replace", "keep times", "truncate", "remove"])
def test_a_shard_that_changes_under_an_open_source_is_an_error(tmp_path, change, was_open):
    source = ShardSource(path := write_tar(tmp_path / "a.tar", [("0.a", b"old"), ("1.a", b"old")]))
    if was_open:
        read_all(source)
    status, new = path.stat(), write_tar(tmp_path / "new", [("0.a", b"n" * 2000)])
    if change == "replace":
        new.replace(path)
    elif change == "remove":
        path.unlink()
    else:
        path.write_bytes(b"" if change == "truncate" else new.read_bytes())
    if change == "keep times":
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(DataError, match=r"a\.tar") as caught:
        read_all(source)
    assert not isinstance(caught.value, SampleError)


def test_chmod_and_hard_links_do_not_end_a_run(tmp_path):
    source = ShardSource(path := write_tar(tmp_path / "a.tar", [("0.cls", 4)]))
    path.chmod(0o400)
    os.link(path, tmp_path / "backup")
    assert read_all(source) == [{"__key__": "0", "cls": 4}]


def test_signature_depends_on_keys_and_sizes_only(tmp_path):
    signature = ShardSource(write_shards(tmp_path / "a", [2, 3])).get_signature()
    assert signature == "be96b7c4e10bb44b7c7cf334a14ba069"  # Checkpoints hold it, so it may never change.
    assert ShardSource(shutil.move(tmp_path / "a", tmp_path / "moved")).get_signature() == signature
    assert ShardSource(write_shards(tmp_path / "recut", [5])).get_signature() == signature
    assert ShardSource(write_shards(tmp_path / "keys", [5], first=1)).get_signature() != signature
    assert ShardSource(write_shards(tmp_path / "sizes", [5], lambda _: {"number.cls": 10})).get_signature() != signature


def test_the_index_is_small_and_is_not_pickled(tmp_path, cache_dir, scans):
    source = ShardSource(write_shards(tmp_path, [1000], lambda n: {"a.cls": n, "b.cls": n}, first=10**8))
    assert next(cache_dir.rglob("*.split")).stat().st_size < 70 * 1000
    assert len(pickled := pickle.dumps(source)) < 1000
    assert read_all(pickle.loads(pickled)) == read_all(source)
    assert len(scans) == 1
    shutil.rmtree(cache_dir)
    assert read_all(pickle.loads(pickled)) == read_all(source)


@pytest.mark.parametrize("damage", [lambda _: b"", lambda data: data[:-9], lambda data: data[:-20] + bytes(20)])
def test_damaged_cached_indexes_are_rebuilt(tmp_path, cache_dir, damage):
    ShardSource(write_shards(tmp_path, [2, 1]))
    for path in (cache_dir / "indexes").glob("[!.]*"):
        path.write_bytes(damage(path.read_bytes()))
    assert read_shard_numbers(tmp_path) == [0, 1, 2]


def test_indexes_that_no_job_uses_are_evicted_oldest_first(tmp_path, cache_dir, monkeypatch, scans):
    directories = [write_shards(tmp_path / str(number), [200]) for number in range(6)]
    running = ShardSource(directories[0])
    (size,) = (path.stat().st_size for path in (cache_dir / "indexes").iterdir())
    monkeypatch.setenv("OCLDATA_INDEX_LIMIT", str(4 * size))
    for number in (1, 2, 1, 3, 1, 4, 1, 5):
        ShardSource(directories[number])
        for path in (cache_dir / "indexes").iterdir():
            os.utime(path, (path.stat().st_mtime - 1,) * 2)
    assert sum(path.stat().st_size for path in (cache_dir / "indexes").iterdir()) <= 4 * size
    assert len(pickle.loads(pickle.dumps(running))) == 200
    assert len(scans) == 6


def test_a_full_disk_costs_time_only(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(index_cache, "atomic_write", full)
    assert read_shard_numbers(write_shards(tmp_path, [2, 1])) == [0, 1, 2]


def test_sources_made_at_once_scan_once(tmp_path, scans):
    write_shards(tmp_path, [3, 3])
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read_shard_numbers, [tmp_path] * 4)) == [list(range(6))] * 4
    assert len(scans) == 2


READ_WITH_FEW_DESCRIPTORS = """
import resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
import numpy as np
from ocldata.io.threads import map_in_daemon_threads
from ocldata.sources.shards import ShardSource
for source in map(ShardSource, sys.argv[1:]):
    def check(seed):
        rows = np.random.default_rng(seed).permutation(len(source))[:48]
        return [sample["number"] for sample in source.read(rows, ("number",))] == rows.tolist()
    print(len(source), all(map_in_daemon_threads(check, range(16), 16)))
"""


def test_more_shards_than_the_descriptor_limit(tmp_path):
    write_shards(tmp_path, [1] * 130)
    with serve(tmp_path) as server:
        output = subprocess.check_output([sys.executable, "-c", READ_WITH_FEW_DESCRIPTORS, tmp_path, server.url])
    assert output == b"130 True\n" * 2


def test_a_path_that_is_not_utf8(tmp_path):
    directory = tmp_path / os.fsdecode(b"caf\xe9")
    write_tar(directory / os.fsdecode(b"\xff.tar"), [("0.number.cls", 0)])
    write_tar(directory / os.fsdecode(b"\xff.tgz"), [("1.number.cls", 1)], mode="w:gz")
    assert read_shard_numbers(directory) == read_shard_numbers(f"{directory}/*") == [0, 1]
    assert len(publish_index(directory)) == 2
    loader = WebdatasetDataModule(val_shards=directory, num_workers=0).val_dataloader()
    assert [next(iter(loader))["number"].tolist() for _ in range(2)] == [[0, 1]] * 2


def test_repeated_keys(tmp_path):
    train = ShardSource(write_shards(tmp_path / "train", [3, 3]))
    check_unique_keys({"train": train, "val": ShardSource(write_shards(tmp_path / "val", [2], first=6))})
    test = ShardSource(write_shards(tmp_path / "test", [2], first=5))
    with pytest.raises(DataError, match=r"'5' is in both .*train/shard-000001\.tar .*test/shard-000000\.tar"):
        check_unique_keys({"train": train, "test": test})
    both = ShardSource([tmp_path / "train", tmp_path / "test"])
    assert len(both) == 8
    with pytest.raises(DataError, match="'5'"):
        check_unique_keys({"train": both})


def test_tars_joined_with_cat_may_use_the_same_keys(tmp_path):
    first = write_tar(tmp_path / "a", [("0.number.cls", 0), ("1.number.cls", 1)])
    second = write_tar(tmp_path / "b", [("2.number.cls", 2), ("1.number.cls", 3), ("0.number.cls", 4)])
    (tmp_path / "both.tar").write_bytes(first.read_bytes() + second.read_bytes())
    assert read_shard_numbers(tmp_path / "both.tar") == [0, 1, 2, 3, 4]


def test_many_sources_share_one_limit_on_open_files(tmp_path):
    shards = write_shards(tmp_path, [1] * 60)
    sources = [ShardSource(shards) for _ in range(6)]
    before = len(list(Path("/dev/fd").iterdir()))
    for source in sources:
        assert [sample["number"] for sample in read_all(source)] == list(range(60))
    assert len(list(Path("/dev/fd").iterdir())) <= before + 128
