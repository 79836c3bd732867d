"""Members that decompress past the size limit."""

import tarfile
from compression import zstd

import numpy as np
import pytest

from ocldata.errors import SampleError
from ocldata.sources.shards import ShardSource, download_cache
from tests.support.servers import measure_downloads
from tests.support.tars import write_tar

MIB = 2**20


def write_compressed_shard(path, member_sizes):
    """Sample `i` has a small member and a text member of `member_sizes[i]` MiB."""
    with zstd.open(path, "wb", level=1) as file:
        for key, size in enumerate(member_sizes):
            file.write(write_tar(path.with_name("part"), [(f"{key}.cls", key)]).read_bytes()[:1024])
            header = tarfile.TarInfo(f"{key}.txt")
            header.size, header.pax_headers = size * MIB, {"comment": "x"}
            file.write(header.tobuf())
            for _ in range(size):
                file.write(b"a" * MIB)
        file.write(bytes(1024))
    return path


def read_text_size(source, row):
    (sample,) = source.read(np.array([row]), ("txt",))
    assert sample["txt"].count("a") == len(sample["txt"])
    return len(sample["txt"]) // MIB


def test_oversized_members_are_sample_errors_and_use_no_disk(tmp_path, monkeypatch, cache_dir):
    monkeypatch.setenv("OCLDATA_DOWNLOAD_LIMIT", "100M")
    shard = write_compressed_shard(tmp_path / "a.tar.zst", [1, 1200, 20])
    source = ShardSource(shard)
    with pytest.raises(SampleError, match=r"a\.tar\.zst, key '1'.*txt.*OCLDATA_MEMBER_LIMIT"):
        read_text_size(source, 1)
    assert [read_text_size(source, row) for row in (0, 2)] == [1, 20]
    assert [sample["cls"] for sample in source.read(np.arange(3), ("cls",))] == [0, 1, 2]
    assert measure_downloads() < 50 * MIB


def test_raising_the_limit_never_reads_a_hole(tmp_path, monkeypatch):
    monkeypatch.setattr(download_cache, "SIZE_CHECK_INTERVAL", MIB)
    shard = write_compressed_shard(tmp_path / "a.tar.zst", [8, 1, 20])
    for limit, readable_rows in (("4M", [1]), ("10M", [0, 1]), ("1G", [0, 1, 2])):
        monkeypatch.setenv("OCLDATA_MEMBER_LIMIT", limit)
        source = ShardSource(shard)
        for row, size in enumerate([8, 1, 20]):
            if row in readable_rows:
                assert read_text_size(source, row) == size
            else:
                with pytest.raises(SampleError, match=f"key '{row}'"):
                    read_text_size(source, row)
