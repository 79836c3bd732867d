"""Shards from HTTP and commands, against real servers on loopback."""

import gzip
import logging
import os
import shlex
import struct
import sys
import threading
import time
import traceback
import zipfile
from pathlib import Path

import fsspec
import numpy as np
import pytest

from ocldata.cli import main
from ocldata.errors import ConfigError, DataError, MissingDataError, MissingExtraError
from ocldata.io import retries
from ocldata.io.streams import open_stream
from ocldata.sources.shards import ShardSource, prefetch, publish_index
from ocldata.sources.shards.locate import locate_shards
from tests.support.servers import fail_in_each_way, measure_downloads, serve
from tests.support.shards import read_numbers, start_forked_check
from tests.support.tars import read_all, write_shards, write_tar

SHARD_SIZE = 10240


@pytest.fixture(autouse=True)
def shorten_backoff(monkeypatch):
    monkeypatch.setattr(retries, "INITIAL_BACKOFF_SECONDS", 0.0005)


def join_prefetch_threads():
    for thread in threading.enumerate():
        if thread.name == "ocldata-prefetch":
            thread.join()


@pytest.mark.parametrize("pattern", ["a b/shard-00000{0..2}.tar", "a b", "a b/", "a b/shard-*", "a*/*.tar"])
def test_every_sample_arrives_once_from_a_flaky_server(tmp_path, pattern):
    write_shards(tmp_path / "a b", [2, 3, 1])
    with serve(tmp_path, fail_in_each_way) as server:
        source = ShardSource(f"{server.url}/{pattern}")
        assert read_numbers(source) == list(range(6))
        assert source.shard_sizes.tolist() == [2, 3, 1]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_server_that_states_no_size(tmp_path, compress):
    path = write_tar(tmp_path / "a.tar", [(f"{number}.number.cls", number) for number in range(9)])
    path.write_bytes(compress(path.read_bytes()))
    with serve(tmp_path, lengths=False, etags=False) as server:
        assert read_numbers(ShardSource(f"{server.url}/a.tar")) == list(range(9))
        server.faults = lambda *_: "cut"
        with pytest.raises(DataError, match=r"a\.tar"):
            ShardSource(f"{server.url}/a.tar")


@pytest.mark.parametrize("published", [False, True])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_truncated_body_without_content_length_is_retried(tmp_path, compress, published):
    path = write_tar(tmp_path / "a.tar", [(f"{number}.number.cls", number) for number in range(9)])
    path.write_bytes(compress(path.read_bytes()))
    if published:
        publish_index(path)

    def cut_three_times(method, path, count):
        return "cut" if path == "a.tar" and count < 4 else None  # The first GET only looks up the size.

    with serve(tmp_path, cut_three_times, lengths=False) as server:
        assert read_numbers(ShardSource(f"{server.url}/a.tar")) == list(range(9))
        assert server.count_downloads() == {"a.tar": 5}


@pytest.mark.parametrize("cut_index", [0, 1])
def test_a_truncated_listing_without_content_length_loses_no_shard(tmp_path, cut_index):
    write_shards(tmp_path, [1] * 8)
    with serve(tmp_path, lambda _, path, count: None if path or count != cut_index else "cut") as server:
        server.lengths = False
        assert len(locate_shards(f"{server.url}/")) == 8


@pytest.mark.parametrize(
    ("status", "error", "requests"), [(404, MissingDataError, 1), (403, DataError, 1), (503, DataError, 9)]
)
def test_only_transient_errors_are_retried(tmp_path, status, error, requests):
    write_shards(tmp_path, [1])
    with serve(
        tmp_path, lambda method, path, _: status if method == "GET" and path.endswith("tar") else None
    ) as server:
        with pytest.raises(error, match=r"shard-000000\.tar"):
            ShardSource(f"{server.url}/shard-000000.tar")
        assert server.count_downloads() == {"shard-000000.tar": requests}
        server.faults = None
        with pytest.raises(MissingDataError, match=r"gone\.tar"):
            ShardSource(f"{server.url}/gone.tar")


@pytest.mark.parametrize("etags", [True, False])
def test_equal_file_names_do_not_collide_and_changes_are_detected(tmp_path, etags):
    write_shards(tmp_path / "train", [2])
    write_shards(tmp_path / "val", [2], first=2)
    with serve(tmp_path, etags=etags) as server:
        train, val = (f"{server.url}/{split}/shard-000000.tar" for split in ("train", "val"))
        before = ShardSource(train)
        assert [read_numbers(before), read_numbers(ShardSource(val))] == [[0, 1], [2, 3]]
        assert ShardSource(train).identity == before.identity
        assert server.count_downloads()["train/shard-000000.tar"] == (1 if etags else 2)
        write_shards(tmp_path / "train", [2], lambda number: {"number.cls": number + 5})
        assert read_numbers(after := ShardSource(train)) == [5, 6]
        assert after.identity != before.identity


def test_names_in_a_listing(tmp_path):
    for number, name in enumerate(["1 b", "2&b", "10#", "11%41", "12?", "13+é"]):
        write_tar(tmp_path / "train" / f"{name}.tar", [("0.number.cls", number)])
    with serve(tmp_path) as server:
        assert read_numbers(ShardSource(f"{server.url}/train/*")) == list(range(6))
        assert not server.count_downloads(".ocldata-index")


def test_links_without_escapes(tmp_path):
    for number, name in enumerate(["a b.tar", "é.tar"]):
        write_tar(tmp_path / name, [(f"{number}.number.cls", b"%d" % number)])
    (tmp_path / "index.html").write_bytes('<a href="a b.tar">x</a><a href="é.tar">x</a>'.encode())

    def to_page(method, path, number):
        return None if path else {"to": "/index.html"}

    with serve(tmp_path, to_page) as server:
        assert read_numbers(ShardSource(f"{server.url}/*.tar")) == [0, 1]


def test_a_signed_url_is_sent_as_it_was_written(tmp_path):
    publish_index(write_tar(tmp_path / "a=b.tar", [("0.number.cls", 7)]))
    signed = "/a%3Db.tar?key=a%2Fb%3A%7E&scope=x::y&name=UTF-8%27%27"
    with serve(tmp_path, lambda _, path, __: {"to": signed} if path == "moved.tar" else None) as server:
        assert read_numbers(ShardSource(f"{server.url}{signed}#part")) == [7]
        assert server.targets == [signed, signed.replace(".tar", ".tar.ocldata-index"), signed]
        assert read_numbers(ShardSource(f"{server.url}/moved.tar")) == [7]
        assert {target for target in server.targets[3:] if "moved" not in target} == {signed}


def test_proxy_variables_and_fsspec_settings_apply(tmp_path, monkeypatch):
    write_shards(tmp_path, [1])
    with serve(tmp_path) as origin, serve(tmp_path) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setitem(fsspec.config.conf, "http", {"client_kwargs": {"headers": {"Authorization": "Bearer x"}}})
        assert read_numbers(ShardSource(origin.url)) == [0]
        assert not origin.requests and proxy.authorization == "Bearer x"


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_content_encoding_agrees_with_a_published_index(tmp_path, name):
    path = write_tar(tmp_path / name, [("0.number.cls", 7)], mode="w:gz" if name.endswith("gz") else "w")
    for file in [Path(publish_index(path)[0]), *tmp_path.glob("*.tar")]:
        file.write_bytes(gzip.compress(file.read_bytes()))
    with serve(tmp_path) as server:
        server.headers["Content-Encoding"] = "gzip"
        assert read_numbers(ShardSource(f"{server.url}/{name}")) == [7]


def test_a_shard_that_grew_after_listing_is_not_retried(tmp_path):
    publish_index(write_shards(tmp_path, [1]))
    with serve(tmp_path) as server:
        source = ShardSource(server.url)
        write_shards(tmp_path, [30])
        with pytest.raises(DataError, match=r"shard-000000\.tar changed"):
            read_numbers(source)
        assert server.count_downloads() == {"shard-000000.tar": 1}


def test_an_object_replaced_while_it_is_read_in_ranges(tmp_path):
    (path := tmp_path / "replaced.tar").write_bytes(b"old")
    os.utime(path, (1, 1))
    (shard,) = locate_shards(f"asyncwrapper::file://{path}")
    with pytest.raises(DataError, match="changed"), open_stream(shard.location, shard.size, shard.version_tag):
        path.write_bytes(b"new")


def test_a_store_without_version_tags_is_never_served_stale(tmp_path):
    store, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/a.tar"
    for label in (1, 2):
        write_tar(tmp_path / "a.tar", [("0.label.cls", label)])
        store.pipe_file(url, (tmp_path / "a.tar").read_bytes())
        assert [sample["label"] for sample in read_all(ShardSource(url))] == [label]
    store.rm(url)


def test_chained_urls(tmp_path):
    write_shards(tmp_path / "train", [2, 1])
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for path in (tmp_path / "train").iterdir():
            archive.write(path, f"train/{path.name}")
    with serve(tmp_path) as server:
        for container in (tmp_path / "all.zip", f"simplecache::{server.url}/all.zip"):
            for pattern in ("train", "train/*.tar", "train/shard-00000{0..1}.tar"):
                assert read_numbers(ShardSource(f"zip://{pattern}::{container}")) == [0, 1, 2]


def test_a_password_that_breaks_the_url_is_not_shown():
    with pytest.raises(ConfigError, match="%23") as caught:
        ShardSource("http://me:hunter#2@127.0.0.1/a.tar")
    assert "hunter" not in str(caught.value)


def test_published_indexes_defer_downloads(tmp_path, capsys):
    main(["index", write_shards(tmp_path, [2] * 4)])
    assert "and 3 more" in capsys.readouterr().out
    with serve(tmp_path, lambda _, path, number: "flip" if path.endswith("2.tar") and number == 0 else None) as server:
        source = ShardSource(server.url)
        assert (len(source), server.count_downloads()) == (8, {})
        assert source.get_signature() == ShardSource(tmp_path).get_signature()
        assert read_numbers(source, [5, 2, 4]) == [5, 2, 4]
        assert server.count_downloads() == {"shard-000001.tar": 1, "shard-000002.tar": 2}


@pytest.mark.parametrize("failure", ["is damaged", "newer ocldata", "is stale", "is not an ocldata index"])
def test_an_unusable_published_index_is_ignored(tmp_path, caplog, failure):
    index = Path(publish_index(write_shards(tmp_path, [2]))[0])
    data, count = index.read_bytes(), 30 if failure == "is stale" else 2
    write_shards(tmp_path, [count])
    changed = {
        "is damaged": data[:-1],
        "newer ocldata": data[:8] + struct.pack("<I", 2) + data[12:],
        "is stale": data,
    }
    index.write_bytes(changed.get(failure, b"<html>"))
    with serve(tmp_path) as server:
        assert read_numbers(ShardSource(server.url)) == list(range(count))
    assert failure in caplog.text


def test_a_stale_index_of_the_right_size_is_an_error_until_it_is_replaced(tmp_path):
    publish_index(write_shards(tmp_path, [2]))
    write_shards(tmp_path, [3], first=4)
    with serve(tmp_path) as server:
        with pytest.raises(DataError, match=r"shard-000000\.tar .*ocldata index"):
            read_numbers(ShardSource(server.url))
        publish_index(tmp_path)
        assert read_numbers(ShardSource(server.url)) == [4, 5, 6]


VERSION_1 = bytes.fromhex(
    "4f434c494e44455801000000880000007b22646967657374223a223738613633316165653434646439643233613339303462663863356263"
    "303636222c226c656e67746873223a5b332c332c332c332c332c355d2c2273697a65223a31303234302c227375666669786573223a5b226e"
    "756d6265722e636c73222c22747874225d2c227461725f73697a65223a31303234307d202020202000000000000000000300000000000000"
    "05000000000000000000000000000000010000000000000003000000000000000006000000000000000a000000000000000e000000000000"
    "010000000000000001000000000000000400000000000000000000000100c3a9006200469b506b02c9b186"
)


def test_version_1_of_the_published_index(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("é.number.cls", 7), ("b.number.cls", 8), ("b.txt", "text")])
    index = Path(publish_index(path)[0])
    assert index.read_bytes() == VERSION_1
    with serve(tmp_path) as server:
        source = ShardSource(server.url)
        assert not server.count_downloads()
        assert read_all(source) == [{"__key__": "é", "number": 7}, {"__key__": "b", "number": 8, "txt": "text"}]


@pytest.mark.parametrize("capacity", [2, 3, 6])
def test_prefetching_stays_within_the_budget_and_downloads_once(tmp_path, monkeypatch, capacity):
    monkeypatch.setenv("OCLDATA_DOWNLOAD_LIMIT", str(capacity * SHARD_SIZE))
    monkeypatch.setattr(prefetch, "_BACKOFF_FACTOR", 0)
    monkeypatch.setattr(prefetch, "_RECENT_ROWS", 0)
    publish_index(write_shards(tmp_path, [8] * 12))
    order = np.arange(96).reshape(6, 2, 8).transpose(0, 2, 1).reshape(-1, 1)  # Two shards at a time.
    cache_sizes = []
    with serve(tmp_path, lambda *_: cache_sizes.append(measure_downloads())) as server:
        source, prefetched_count = ShardSource(server.url), 0
        for step, rows in enumerate(order):
            source.prefetch(rows)
            source.prefetch(order[step + 16 : step + 17].ravel())
            join_prefetch_threads()
            before = server.count_downloads()
            assert read_numbers(source, rows) == rows.tolist()
            prefetched_count += server.count_downloads() == before
        # With no spare capacity, the first prefetched shard evicts one that is still needed.
        assert sum(server.count_downloads().values()) <= (14 if capacity == 2 else 12)
    assert max(cache_sizes) <= capacity * SHARD_SIZE
    assert capacity < 6 or prefetched_count == len(order)


def test_a_budget_below_the_window_or_below_one_shard(tmp_path, monkeypatch):
    write_shards(tmp_path, [2] * 6)
    with serve(tmp_path) as server:
        monkeypatch.setenv("OCLDATA_DOWNLOAD_LIMIT", "5K")
        with pytest.raises(ConfigError, match="OCLDATA_DOWNLOAD_LIMIT"):
            ShardSource(server.url)
        monkeypatch.setenv("OCLDATA_DOWNLOAD_LIMIT", "10K")
        assert read_numbers(ShardSource(server.url), [0, 11, 4, 1, 7]) == [0, 11, 4, 1, 7]
    assert measure_downloads() == SHARD_SIZE


@pytest.mark.parametrize("published", [False, True])
def test_jobs_on_a_cold_cache_download_once(tmp_path, published):
    write_shards(tmp_path, [2] * 4)
    if published:
        publish_index(tmp_path)
    with serve(tmp_path) as server:
        jobs = [start_forked_check(lambda: read_numbers(ShardSource(server.url)) == list(range(8))) for _ in range(2)]
        assert read_numbers(ShardSource(server.url)) == list(range(8))
        assert [job.join() or job.exitcode for job in jobs] == [0, 0]
        assert list(server.count_downloads().values()) == [1] * 4


def test_a_worker_forked_during_a_download_waits_for_it(tmp_path):
    publish_index(write_shards(tmp_path, [2, 2]))
    with serve(tmp_path, lambda *request: "stall" if request[:2] == ("GET", "shard-000000.tar") else None) as server:
        source = ShardSource(server.url)
        source.prefetch(np.array([0]))
        assert server.stalled.wait(30)
        worker = start_forked_check(lambda: read_numbers(source, [3]) + read_numbers(source, [0]) == [3, 0])
        while worker.is_alive() and len(server.count_downloads()) < 2:
            time.sleep(0.01)
        server.resume.set()
        worker.join()
        assert (worker.exitcode, list(server.count_downloads().values())) == (0, [1, 1])


def test_a_job_killed_while_it_writes_leaves_nothing_to_be_read(tmp_path):
    write_shards(tmp_path, [9])
    with serve(tmp_path, lambda *request: "stall" if request == ("GET", "shard-000000.tar", 0) else None) as server:
        job = start_forked_check(lambda: ShardSource(server.url))
        assert server.stalled.wait(30)
        job.kill()
        job.join()
        assert read_numbers(ShardSource(server.url)) == list(range(9))
    assert measure_downloads() == SHARD_SIZE


def test_commands(tmp_path):
    directory = shlex.quote(write_shards(tmp_path, [2, 1]))
    pattern = f"pipe:gzip < {directory}/shard-00000{{0..1}}.tar"
    assert read_numbers(ShardSource(pattern)) == [0, 1, 2]
    write_shards(tmp_path, [2, 1], first=3)
    assert read_numbers(ShardSource(pattern)) == [3, 4, 5]
    with pytest.raises(DataError, match="status 7"):
        ShardSource(f"pipe:cat {directory}/shard-000000.tar; exit 7")
    with pytest.raises(DataError, match=r"gone\.tar.*No such file"):
        ShardSource(f"pipe:cat {directory}/gone.tar")


SECRET_URL = "http://me:hunter2@{host}/shard-000000.tar?Signature=hunter2"
SECRET_COMMAND = (
    "pipe:TOKEN=hunter2 {python} -c 'import sys, urllib.request as r; print(sys.argv, file=sys.stderr); "
    "sys.stdout.buffer.write(r.urlopen(sys.argv[1]).read())' 'http://{host}/shard-000000.tar?k=hunter2' -u me:hunter2"
)


@pytest.mark.parametrize(
    ("template", "failure"),
    [
        *((SECRET_URL, failure) for failure in (None, 403, 404, 503, "drop", "cut")),
        (SECRET_COMMAND, None),
        (SECRET_COMMAND, 403),
        (SECRET_COMMAND.replace("r.urlopen", "sys.exit"), None),
    ],
)
def test_credentials_are_absent_from_errors_logs_and_the_cache(tmp_path, cache_dir, caplog, template, failure):
    caplog.set_level(logging.DEBUG)
    write_shards(tmp_path, [1], lambda _: {"image.jpg": b"broken"})
    with serve(tmp_path, lambda *_: failure) as server, pytest.raises(DataError, match=r"shard-000000\.tar") as caught:
        read_all(ShardSource(template.format(host=server.url.removeprefix("http://"), python=sys.executable)))
    texts, error = [caplog.text], caught.value
    while error:
        texts += traceback.format_exception_only(error)
        error = error.__cause__ or error.__context__
    texts += [f"{path} {path.read_bytes()}" for path in cache_dir.rglob("*") if path.is_file()]
    assert "hunter2" not in "".join(texts)


@pytest.mark.parametrize(("url", "module", "extra"), [("s3://b/a.tar", "s3fs", "s3"), ("gs://b/a.tar", "gcsfs", "gcs")])
def test_a_missing_file_system_names_its_extra(monkeypatch, url, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=rf"\[{extra}\]"):
        ShardSource(url)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize("member_size", [1, 300_000])
def test_a_read_holds_no_evicted_copy_during_a_download(tmp_path, cache_dir, monkeypatch, member_size):
    publish_index(write_shards(tmp_path, [1] * 6, lambda number: {"number.cls": number, "x.bin": bytes(member_size)}))
    monkeypatch.setenv("OCLDATA_DOWNLOAD_LIMIT", str(2 * (tmp_path / "shard-000000.tar").stat().st_size))
    evicted_counts, replace = [], Path.replace

    def count_evicted_copies(*paths):  # An open file keeps its disk space.
        targets = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        evicted_counts.append(sum(one.startswith(str(cache_dir)) and one.endswith(".tar (deleted)") for one in targets))
        return replace(*paths)

    with serve(tmp_path) as server:
        source = ShardSource(server.url)
        monkeypatch.setattr(Path, "replace", count_evicted_copies)
        assert [sample["number"] for sample in source.read_rows(np.arange(6), source.fields)] == list(range(6))
    assert evicted_counts == [0] * 6
