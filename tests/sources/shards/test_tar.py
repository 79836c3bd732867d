"""What is in a tar, against `tarfile` and webdataset's reader."""

import bz2
import gzip
import io
import lzma
import os
import shutil
import subprocess
import tarfile
from collections import defaultdict
from compression import zstd

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ocldata.errors import DataError
from ocldata.sources.shards import ShardSource
from ocldata.sources.shards.scan import scan_tar
from tests.support.tars import read_all, write_tar

FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
COMPRESSORS = [gzip.compress, bz2.compress, lzma.compress, zstd.compress]


def scan_samples(path):
    """{key: {suffix: bytes}} through the index alone."""
    with path.open("rb") as file:
        index, data = scan_tar(file.fileno(), "it"), file.read()
    index.validate()
    members = [
        (index.metadata["suffixes"][suffix], data[offset : offset + size])
        for suffix, offset, size in zip(index.suffix_ids, index.offsets, index.sizes, strict=True)
    ]
    keys = index.keys.tobytes().decode().split("\0")[:-1]
    return {key: dict(members[slice(*index.member_bounds[row : row + 2])]) for row, key in enumerate(keys)}


def read_with_tarfile(path):
    samples = defaultdict(dict)
    with tarfile.open(path) as tar:
        for member in tar:
            directory, slash, base = member.name.rpartition("/")
            stem, _, suffix = base.partition(".")
            samples[directory + slash + stem][suffix] = tar.extractfile(member).read()
    return samples


def add_entry(tar, name, kind, target=""):
    header = tarfile.TarInfo(name)
    header.type, header.linkname = kind, target
    tar.addfile(header)


words = st.text("abé漢 _-01", min_size=1, max_size=25)
member_names = st.builds(
    "{}{}.{}".format,
    st.sampled_from(["", "d/", "v1.0/", "long" * 30 + "/"]),
    st.sampled_from("012") | words,
    st.sampled_from(["a", "b.c", "é"]),
)
payloads = st.builds(bytes.__mul__, st.binary(max_size=2), st.sampled_from([1, 256, 511, 513, 9000, 70_000]))


@given(st.dictionaries(member_names, payloads, max_size=12), st.sampled_from(FORMATS))
def test_index_agrees_with_tarfile(tmp_path_factory, members, tar_format):
    path = write_tar(tmp_path_factory.mktemp("tar") / "a.tar", members.items(), format=tar_format)
    assert list(scan_samples(path).items()) == list(read_with_tarfile(path).items())


@pytest.fixture(params=FORMATS)
def small_tar(request, tmp_path):
    members = [("0.a", b"x" * 600), ("0.b", b""), ("d" * 120 + "/é.a", bytes(1024)), ("2.a", b"y")]
    return write_tar(tmp_path / "a.tar", members, format=request.param)


def scan_or_none(path):
    try:
        return scan_samples(path)
    except DataError as error:
        assert str(error).startswith("Shard it ")
        return None


def test_any_truncation_is_an_error_unless_it_is_in_the_padding(small_tar):
    whole = scan_samples(small_tar)
    with tarfile.open(small_tar) as tar:
        end = tar.getmembers()[-1].offset_data + 3 * 512
    for size in reversed(range(small_tar.stat().st_size)):
        if size % 512 in (0, 1, 148, 511):
            os.truncate(small_tar, size)
            assert scan_or_none(small_tar) == (whole if size >= end and size % 512 == 0 else None), size


def test_any_changed_header_byte_is_an_error_or_harmless(small_tar):
    whole, data, random = scan_samples(small_tar), small_tar.read_bytes(), np.random.default_rng(0)
    headers = [start for start in range(0, len(data), 512) if data[start + 257 : start + 262] == b"ustar"]
    assert len(headers) >= 4
    with small_tar.open("r+b", buffering=0) as file:
        for start in headers:
            for position in range(start, start + 512):
                os.pwrite(file.fileno(), bytes([data[position] ^ random.integers(1, 256)]), position)
                assert scan_or_none(small_tar) in (None, whole), position
                os.pwrite(file.fileno(), data, 0)
            os.pwrite(file.fileno(), bytes(512), start)
            assert scan_or_none(small_tar) is None, f"header at {start} wiped"
            os.pwrite(file.fileno(), data, 0)


@pytest.mark.parametrize(("start", "size"), [(4096, 4096), (4096, 2**22)])
def test_members_wiped_with_zeros_are_an_error(tmp_path, start, size):
    path = write_tar(tmp_path / "a.tar", [(f"{number}.cls", number) for number in range(30)])
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes(size), start)
    with pytest.raises(DataError, match="damaged header at byte 4096"):
        scan_samples(path)


def test_more_members_than_one_call_of_the_kernel_lists(tmp_path):
    count = 2000
    members = [(f"{'k' * 300}{number}.{suffix}", b"%d" % number) for suffix in "ab" for number in range(count)]
    samples = scan_samples(write_tar(tmp_path / "a.tar", members))
    assert samples == {f"{'k' * 300}{number}": dict.fromkeys("ab", b"%d" % number) for number in range(count)}


def test_keys_and_ignored_names(tmp_path):
    ignored_names = ["d/._0.jpg", ".DS_Store", "__MACOSX/0.jpg", "README", "README.md", "d/Thumbs.db", ".git/a.b"]
    ignored_names.append("0.a:Zone.Identifier")
    path = write_tar(
        tmp_path / "a.tar", [(name, b"") for name in ["./0.a", "v1.0/b.a", *ignored_names, "c.seg.a", "0.b"]]
    )
    with tarfile.open(path, "a") as tar:
        add_entry(tar, "v1.0", tarfile.DIRTYPE)
        add_entry(tar, "queue.a", tarfile.FIFOTYPE)
    assert scan_samples(path) == {"./0": {"a": b"", "b": b""}, "v1.0/b": {"a": b""}, "c": {"seg.a": b""}}


@pytest.mark.parametrize("tar_format", FORMATS[1:])
def test_links_give_their_targets_bytes(tmp_path, tar_format):
    long = "t" * 150
    path = write_tar(tmp_path / "a.tar", [("d/0.a", b"zero"), (f"d/{long}", b"blob")], format=tar_format)
    with tarfile.open(path, "a", format=tar_format) as tar:
        add_entry(tar, "d/1.a", tarfile.SYMTYPE, "../e/2.a")
        add_entry(tar, "e/2.a", tarfile.LNKTYPE, "./d/0.a")
        add_entry(tar, "v1.0", tarfile.SYMTYPE, "d")
        add_entry(tar, f"{long}.a", tarfile.SYMTYPE, f"v1.0/{long}")
    zero = {"a": b"zero"}
    assert scan_samples(path) == {"d/0": zero, "d/1": zero, "e/2": zero, long: {"a": b"blob"}}


@pytest.mark.parametrize("target", ["{outside}", "../0.a", "1.a", "gone.a"])
def test_links_never_leave_the_tar(tmp_path, target):
    (tmp_path / "outside.a").write_text("private")
    path = write_tar(tmp_path / "a.tar", [("0.a", b"")])
    with tarfile.open(path, "a") as tar:
        add_entry(tar, "1.a", tarfile.SYMTYPE, target.format(outside=tmp_path / "outside.a"))
    with pytest.raises(DataError, match=r"a\.tar: '1\.a' is a link"):
        ShardSource(path)


@pytest.mark.parametrize("second", ["0.image.jpg", "./0.image.jpg", "0.image.png"])
def test_two_values_for_one_field_are_an_error(tmp_path, second):
    path = write_tar(tmp_path / "a.tar", [("0.image.jpg", b""), ("1.image.jpg", b""), (second, b"")])
    with pytest.raises(DataError, match=r"a\.tar .* key '0' has two values for field 'image'"):
        ShardSource(path)


def test_a_hard_link_to_itself_is_reported_as_a_duplicate(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("0.a", b"")])
    with tarfile.open(path, "a") as tar:
        add_entry(tar, "0.a", tarfile.LNKTYPE, "./0.a")
    with pytest.raises(DataError, match=r"'0\.a' twice"):
        scan_samples(path)


def test_concatenated_tars(tmp_path):
    parts = [write_tar(tmp_path / f"{key}.tar", [(f"{key}.cls", key)]).read_bytes() for key in (1, 2)]
    for name, compress in {
        "plain": bytes,
        "unpadded": lambda part: part[:2048],
        "gzip": gzip.compress,
        "zstd": zstd.compress,
    }.items():
        (tmp_path / name).write_bytes(b"".join(map(compress, parts)))
        assert [sample["cls"] for sample in read_all(ShardSource(tmp_path / name))] == [1, 2]


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_compression_is_detected_by_content(tmp_path, compress):
    noise = np.random.default_rng(0).bytes(5000)
    data = compress(write_tar(tmp_path / "a.tar", [("0.a", noise)]).read_bytes())
    (tmp_path / "a.tar").write_bytes(data)
    source = ShardSource(tmp_path)
    assert read_all(source) == [{"__key__": "0", "a": noise}]
    assert source.shard_sizes.tolist() == [1]
    for broken in (data[:-3], data[:2000], data[:8] + data[9:], data + data[:1] + data[2:], data + data[:99]):
        (tmp_path / "a.tar").write_bytes(broken)
        with pytest.raises(DataError, match=r"a\.tar"):
            ShardSource(tmp_path)


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_several_large_padded_streams(tmp_path, compress):
    payload = np.random.default_rng(0).bytes(1_100_000) + bytes(3_000_000)
    data = write_tar(tmp_path / "a.tar", [("0.a", payload)]).read_bytes()
    (tmp_path / "a.tar").write_bytes(compress(data[:700]) + bytes(4) + compress(data[700:]) + bytes(512))
    assert read_all(ShardSource(tmp_path)) == [{"__key__": "0", "a": payload}]


@pytest.mark.parametrize("tar_format", FORMATS[1:])
def test_members_after_one_of_over_8_gib(tmp_path, tar_format):
    header = tarfile.TarInfo("0.huge")
    header.size = 2**33 + 512
    with (tmp_path / "a.tar").open("wb") as file:
        file.write(header.tobuf(tar_format))
        file.seek(header.size, io.SEEK_CUR)
        file.write(write_tar(tmp_path / "rest", [("0.cls", 7)]).read_bytes())
    source = ShardSource(tmp_path)
    assert source.suffix_totals()["huge"].stored_bytes == header.size
    assert list(source.read(np.array([0]), ("cls",))) == [{"__key__": "0", "cls": 7}]


@pytest.mark.skipif(not shutil.which("tar"), reason="needs tar")
def test_what_the_tar_command_writes(tmp_path):
    (directory := tmp_path / "files").mkdir()
    for name in ("0.txt", "1.txt", "é" * 110 + ".txt"):
        (directory / name).write_text(name)
    os.link(directory / "0.txt", directory / "2.txt")
    for tar_format in ("gnutar" if os.uname().sysname == "Darwin" else "gnu", "pax"):
        subprocess.run(
            ["tar", f"--format={tar_format}", "-cf", tmp_path / tar_format, "-C", directory, "."], check=True
        )
        found = {sample["__key__"]: sample["txt"] for sample in read_all(ShardSource(tmp_path / tar_format))}
        assert found == {f"./{file.stem}": file.read_text() for file in directory.iterdir()}


@pytest.mark.parametrize("data", [b"", b"<html>Sign in</html>", b"<html>" * 500, bytes(10240)])
def test_files_without_samples(tmp_path, data):
    (tmp_path / "a.tar").write_bytes(data)
    with pytest.raises(DataError, match=r"a\.tar"):
        ShardSource(tmp_path)


def test_real_shards_equal_webdatasets_reader(shared_data):
    import webdataset

    paths = [path for path in (shared_data / "wds").iterdir() if path.suffix in (".tar", ".tgz")]
    assert len(paths) >= 6
    for path in paths:
        reference = webdataset.WebDataset(str(path), shardshuffle=False).decode("rgb8")
        for actual, reference_sample in zip(read_all(ShardSource(path)), reference, strict=True):
            expected = {name.removesuffix(".gz"): value for name, value in reference_sample.items() if name[0] != "_"}
            np.testing.assert_equal(actual, expected | {"__key__": reference_sample["__key__"]})
