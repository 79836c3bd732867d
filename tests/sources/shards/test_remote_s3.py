"""Shards and inputs from S3, against moto's server on loopback."""

import os
from collections import Counter

import numpy as np
import pytest

from ocldata.errors import DataError, MissingDataError
from ocldata.io import retries
from ocldata.io.remote_file import RemoteFile
from ocldata.sources.shards import ShardSource, listing, publish_index
from ocldata.sources.shards.index_cache import load_split_index
from ocldata.sources.shards.locate import locate_shards
from tests.support.servers import measure_downloads, serve, serve_s3
from tests.support.shards import read_numbers, start_forked_check
from tests.support.tars import write_shards, write_tar

s3fs = pytest.importorskip("s3fs")


@pytest.fixture(scope="module")
def endpoint():
    s3fs.S3FileSystem.clear_instance_cache()
    with serve_s3() as url:
        yield url
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def store(endpoint, monkeypatch):
    """The file system that ocldata uses too."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    store = s3fs.S3FileSystem()
    store.call_s3("create_bucket", Bucket="bucket")
    return store


@pytest.fixture
def put(store, tmp_path):
    def put(key, number=None):
        body = b"" if number is None else write_tar(tmp_path / "a.tar", [("0.number.cls", number)]).read_bytes()
        return store.call_s3("put_object", Bucket="bucket", Key=key, Body=body)

    return put


def test_directories_patterns_indexes_and_forks(store, tmp_path, cache_dir):
    store.put(write_shards(tmp_path, [2, 3, 1]) + "/", "bucket/train", recursive=True)
    assert len(publish_index("s3://bucket/train")) == 3
    for copy in (cache_dir / "downloads").glob("*.tar"):
        copy.unlink()
    source = ShardSource("s3://bucket/train/")
    assert measure_downloads() == 0
    worker = start_forked_check(lambda: read_numbers(source, [5]) == [5])
    assert (worker.join(), worker.exitcode) == (None, 0)
    for pattern in ("train", "train/*", "*/shard-00000?.tar", "train/shard-00000{0..2}.tar"):
        assert all(shard.may_have_index for shard in locate_shards(f"s3://bucket/{pattern}"))
        assert read_numbers(ShardSource(f"s3://bucket/{pattern}")) == list(range(6))
    for pattern in ("val", "train/*.tgz", "train/shard-00000{0..3}.tar"):
        with pytest.raises(MissingDataError):
            ShardSource(f"s3://bucket/{pattern}")
    store.rm("bucket/train/shard-000000.tar.ocldata-index")
    store.put(write_shards(tmp_path, [2], first=7) + "/shard-000000.tar", "bucket/train/shard-000000.tar")
    assert read_numbers(ShardSource("s3://bucket/train")) == [7, 8, 2, 3, 4, 5]


def test_special_characters_directory_markers_and_hidden_directories(put, cache_dir):
    for number, name in enumerate(["0 é+%41#", "1?a=b", "2[a]"]):
        put(f"set[1]/in/{name}.tar", number)
    for key in ("set[1]/", "set[1]/in/", "set[1]/in/old.tar/", "set[1]/.trash/a.tar", "set1/in/2a.tar"):
        put(key)
    publish_index("s3://bucket/set[1]/in")
    for copy in (cache_dir / "downloads").glob("*.tar"):
        copy.unlink()
    source = ShardSource("s3://bucket/set[1]/in")
    assert measure_downloads() == 0 and read_numbers(source) == [0, 1, 2]
    for pattern in ("set[1]/in/*.tar", "set[1]/**"):
        assert read_numbers(ShardSource(f"s3://bucket/{pattern}")) == [0, 1, 2]
    assert read_numbers(ShardSource("s3://bucket/set[1]/in/2[a].tar")) == [2]


@pytest.mark.parametrize("pattern", ["few/*.tar", "few/{0..3}.tar"])
def test_one_listing_and_one_request_for_each_shard(store, put, monkeypatch, pattern):
    for number in range(4):
        put(f"few/{number}.tar", number)
    calls = Counter()
    monkeypatch.setattr(listing, "_MIN_URLS_FOR_LISTING", 4)
    count = ("before-call.s3", lambda model, **_: calls.update([model.name]))
    store.s3.meta.events.register(*count)
    assert read_numbers(ShardSource(f"s3://bucket/{pattern}")) == [0, 1, 2, 3]
    store.s3.meta.events.unregister(*count)
    assert calls["GetObject"] == 4 and calls.total() <= 7
    with pytest.raises(MissingDataError, match=r"few/4\.tar"):
        ShardSource("s3://bucket/few/{0..4}.tar")


def test_an_object_replaced_after_the_listing_is_not_kept_as_the_old_one(put):
    put("replaced.tar", 1)
    shards = locate_shards("s3://bucket/replaced.tar")
    put("replaced.tar", 2)
    with pytest.raises(DataError, match=r"replaced\.tar changed"):
        load_split_index(shards, 0)
    put("replaced.tar", 1)
    assert read_numbers(ShardSource("s3://bucket/replaced.tar")) == [1]


def test_remote_file_reads_from_any_offset(store):
    store.pipe_file("bucket/input", data := np.random.default_rng(0).bytes(5000))
    with RemoteFile("s3://bucket/input") as file:
        assert (file.read(10), file.seek(-100, os.SEEK_END), file.read()) == (data[:10], 4900, data[-100:])
        assert (file.seek(7), file.read(3)) == (7, data[7:10])
        store.pipe_file("bucket/input", data[::-1])
        with pytest.raises(DataError, match="changed"):
            file.seek(0), file.read(1)


def test_gzip_content_encoding_on_gcs_is_refused():
    with pytest.raises(DataError, match="Content-Encoding"):
        listing._create_shard("gs://bucket/a.tar", {"size": 9, "generation": "1", "contentEncoding": "gzip"}, False)


def test_a_bad_request_is_not_retried(tmp_path):
    with serve(tmp_path, lambda *_: 405) as server:
        refusing = s3fs.S3FileSystem(endpoint_url=server.url, skip_instance_cache=True)
        with pytest.raises(retries.RequestRefusedError, match="answered 405"):
            retries.call_with_retries(lambda: refusing.info("bucket/a.tar"), "s3://bucket/a.tar")
        assert server.requests["HEAD", "bucket/a.tar"] == 1
