import functools
import gzip
import io
import json
import pickle
import subprocess
import sys
import tracemalloc
import zipfile
from fractions import Fraction

import msgpack
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from ocldata.errors import ConfigError
from ocldata.sources.codecs import decoder, encode, field_name, get_size_limit, gzipped, read_stored_shape

ARRAY = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def save_to_bytes(save, *args, **kwargs):
    stream = io.BytesIO()
    save(stream, *args, **kwargs)
    return stream.getvalue()


def save_with_torch(value):
    return save_to_bytes(lambda stream: torch.save(value, stream))


@pytest.mark.parametrize(
    ("suffix", "name"),
    [
        ("image.npy.gz", "image"),
        ("image.JPG", "image"),
        ("JPG", "jpg"),
        ("txt.gz", "txt"),
        ("gz", "gz"),
        ("seg.left.png", "seg.left"),
        ("class.npy.GZIP", "class"),
        ("object.id.npy", "object.id"),
        ("video.mp4", "video.mp4"),
        ("video.mp4.gz", "video.mp4"),
        ("state.pkl", "state"),
    ],
)
def test_field_names(suffix, name):
    assert field_name(suffix) == name


@pytest.mark.parametrize(
    ("suffix", "data", "value"),
    [
        *((kind, b"3\r\n", 3) for kind in ("cls", "cls2", "class", "count", "index", "inx", "ID")),
        ("cls", b"\xef\xbb\xbf-3", -3),
        *((kind, "é\r\n".encode("utf-8-sig"), "é\r\n") for kind in ("txt", "text", "transcript")),
        *(("json", '{"é": 1}'.encode(encoding), {"é": 1}) for encoding in ("utf-8", "utf-8-sig", "utf-16")),
        ("jsn.gzip", gzip.compress(b"[1]"), [1]),
        ("txt.gz.gz", gzip.compress(gzip.compress(b"a")), "a"),
        ("txt.gz", gzip.compress(b""), ""),
        ("mp", msgpack.packb({1: "a"}), {1: "a"}),
        ("video.mp4", b"raw", b"raw"),
        ("video.mp4.gz", gzip.compress(b"raw"), b"raw"),
    ],
)
def test_members_decode_to_expected_values(suffix, data, value):
    decoded = pickle.loads(pickle.dumps(decoder(suffix)))(data)
    assert decoded == value and type(decoded) is type(value)


def test_decode_modes_are_applied_and_validated():
    assert decoder("a.npy.gz", "bytes")(b"as stored") == b"as stored"
    assert decoder("a.npy.gz", "labels")(encode("npy.gz", np.eye(5))).shape == (5, 5, 1)
    with pytest.raises(ConfigError, match=r"decode\.mask.*Did you mean 'labels'"):
        decoder("mask.png", "label")
    with pytest.raises(ConfigError, match="is for images"):
        decoder("mask.json", "labels")


@given(npst.arrays(npst.scalar_dtypes(), npst.array_shapes(min_dims=0, min_side=0)), st.sampled_from("CF"), st.data())
def test_npy_gives_native_c_order_whatever_is_stored(array, order, data):
    version = data.draw(st.sampled_from([(1, 0), (2, 0), (3, 0)]))
    stored = save_to_bytes(np.lib.format.write_array, np.asarray(array, order=order), version)
    cut = data.draw(st.integers(0, len(stored)))
    members = gzip.compress(stored[:cut]) + gzip.compress(stored[cut:])
    for suffix, member in [("npy", stored), ("npy.gz", gzip.compress(stored)), ("npy.gz", members)]:
        decoded = decoder(suffix)(member)
        np.testing.assert_array_equal(decoded, array.astype(array.dtype.newbyteorder("=")), strict=True)
        assert decoded.flags.c_contiguous
        assert read_stored_shape(suffix, lambda size, member=member: member[:size]) == array.shape
    with pytest.raises(ValueError):
        decoder("npy")(stored[: min(cut, len(stored) - 1)])


@pytest.mark.parametrize("shape", [(), (77,), (7, 1, 11)])
def test_numeric_npy_header_is_parsed_without_ast(shape, monkeypatch):
    array = np.arange(np.prod(shape), dtype=">c16").reshape(shape).T
    np.save(file := io.BytesIO(), array)
    monkeypatch.setattr("ast.literal_eval", None)
    assert np.array_equal(decoder("npy")(file.getvalue()), array)


def test_npy_is_a_view_of_the_member():
    data = save_to_bytes(np.save, ARRAY)
    assert np.shares_memory(decoder("npy")(data), np.frombuffer(data, np.uint8))


def test_stored_shape_reads_only_header():
    data = gzip.compress(save_to_bytes(np.save, np.random.default_rng(0).random((100, 70))))
    assert read_stored_shape("a.npy.gz", lambda size: data[: min(size, 1024)]) == (100, 70)
    assert read_stored_shape("a.npy.gz", lambda size: b"junk") is None
    assert read_stored_shape("a.png", lambda size: data) is None


@given(st.lists(st.sampled_from([b"", b"ab", b"cd", b"abc" * 50]), min_size=1, max_size=4), st.integers(0, 9))
def test_gzip_members_are_joined_even_if_identical(members, padding):
    assert decoder("bin.gz")(b"".join(map(gzip.compress, members)) + bytes(padding)) == b"".join(members)


def test_long_gzip_stream_is_inflated_in_two_passes(monkeypatch):
    monkeypatch.setattr(gzipped, "_MAX_SINGLE_PASS_BYTES", 10)
    assert decoder("bin.gz")(gzip.compress(b"abcdefgh") * 3) == b"abcdefgh" * 3


@pytest.mark.parametrize("suffix", ["npy.gz", "bin.gz"])
def test_damaged_gzip_is_an_error(suffix):
    data = gzip.compress(save_to_bytes(np.save, ARRAY))
    wrong_sizes = [data[:-4] + size.to_bytes(4, "little") for size in (0, 5, 5000, 2**32 - 1)]
    for damaged in [*wrong_sizes, *(data[:cut] for cut in range(len(data))), data[:-8] + bytes(4) + data[-4:]]:
        with pytest.raises((ValueError, OSError, EOFError)):
            decoder(suffix)(damaged)


@pytest.mark.parametrize(
    ("suffix", "data"),
    [
        *((suffix, pickle.dumps([Fraction(1, 2)])) for suffix in ("pkl", "pickle", "pyd")),
        ("pkl.gz", gzip.compress(pickle.dumps([Fraction(1, 2)]))),
        *((suffix, save_with_torch([Fraction(1, 2)])) for suffix in ("pt", "pth")),
        ("npy", save_to_bytes(np.save, np.array([Fraction(1, 2)]))),
        ("npy.gz", gzip.compress(save_to_bytes(np.save, np.array([Fraction(1, 2)])))),
        ("npz", save_to_bytes(np.savez, a=np.array([Fraction(1, 2)]))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pickles_require_allow_pickle(suffix, data):
    with pytest.raises(ConfigError, match="allow_pickle"):
        decoder(suffix)(data)
    value = decoder(suffix, allow_pickle=True)(data)
    assert list(value["a"] if suffix == "npz" else value) == [Fraction(1, 2)]


def test_a_damaged_torch_file_is_not_a_config_error():
    with pytest.raises(ValueError) as caught:
        decoder("pt")(b"\xff" * 40)
    assert not isinstance(caught.value, ConfigError)


def create_zip(data):
    def write(stream):
        with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a.npy", data)

    return save_to_bytes(write)


LARGE_SIZE = 2**24
HUGE_HEADER = {"shape": (2**20, 2**20), "descr": "<f4", "fortran_order": False}
OVERSIZED_MEMBERS = {
    "correct_size.bin.gz": lambda: gzip.compress(bytes(LARGE_SIZE), 1),
    "wrong_size.npy.gz": lambda: gzip.compress(bytes(LARGE_SIZE), 1)[:-4] + b"\x10\0\0\0",
    "members.txt.gz": lambda: gzip.compress(bytes(2**16)) * 256,
    "npy": lambda: save_to_bytes(np.lib.format.write_array_header_1_0, HUGE_HEADER),
    "npz": lambda: create_zip(bytes(LARGE_SIZE)),
    "zipped.pt": lambda: create_zip(bytes(LARGE_SIZE)),
    "expanded.pt": lambda: save_with_torch({"a": [torch.zeros(1).expand(LARGE_SIZE)]}),
    "txt": lambda: bytes(2**20 + 1),
    "wide.txt": lambda: bytes(2**19) + "\U0001f600".encode(),
    "bin": lambda: bytes(2**20 + 1),
    "dicts.json.gz": lambda: gzip.compress(b"[%s{}]" % (b"{}," * 300_000)),
    "floats.json": lambda: b"[%s0]" % (b"0.5," * 200_000),
    "strings.json": lambda: ("[%s0]" % ('"\u2222a",' * 80_000)).encode("utf-16"),
    "strings.mp": lambda: msgpack.packb(["ab"] * 100_000),
    "shared.pt": lambda: save_with_torch(functools.reduce(lambda inner, _: [inner, inner], range(40), [])),
    "long.mp": lambda: msgpack.packb([0] * 2**19),
    "nested.mp": lambda: msgpack.packb([[{}] * 500] * 500),
}


@pytest.mark.parametrize("suffix", OVERSIZED_MEMBERS)
def test_oversized_member_is_rejected_in_bounded_memory(suffix, monkeypatch):
    monkeypatch.setenv("OCLDATA_MEMBER_LIMIT", "1M")
    data = OVERSIZED_MEMBERS[suffix]()
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="OCLDATA_MEMBER_LIMIT"):
            decoder(suffix)(data)
        assert tracemalloc.get_traced_memory()[1] < LARGE_SIZE / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("suffix", ["json", "json.gz", "mp", "pt", "pkl"])
@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: {"a": inner}], ids=["list", "dict"])
def test_nesting_is_limited(suffix, wrap):
    value, decode = functools.reduce(lambda inner, _: wrap(inner), range(100), 1), decoder(suffix, allow_pickle=True)
    assert decode(encode(suffix, value)) == value
    with pytest.raises(ValueError, match="nested deeper than the limit of 100"):
        decode(encode(suffix, wrap(value)))


def test_nesting_beyond_parser_limits_has_same_error():
    for suffix, data in [("json", b"[" * 10**6), ("mp", b"\x91" * 10**6)]:
        with pytest.raises(ValueError, match="nested deeper"):
            decoder(suffix)(data)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_brackets_in_json_strings_are_not_nesting(encoding):
    value = ["\\", '"' + "[{" * 300, "\u5b22" * 300, [[1]] * 300]
    assert decoder("json")(json.dumps(value, ensure_ascii=False).encode(encoding)) == value


def test_values_under_size_limit_are_decoded(monkeypatch):
    monkeypatch.setenv("OCLDATA_MEMBER_LIMIT", "1M")
    for suffix, value in [("txt", "a" * 10**6), ("json", "a" * 10**6), ("json", [1] * 10**5), ("mp", [1] * 10**5)]:
        assert decoder(suffix)(encode(suffix, value)) == value


def test_size_limit_default_and_validation(monkeypatch):
    assert get_size_limit() == 2**30
    monkeypatch.setenv("OCLDATA_MEMBER_LIMIT", "lots")
    with pytest.raises(ConfigError, match="not a size"):
        decoder("npy")


@pytest.mark.parametrize(
    ("suffix", "value"),
    [
        ("npy", ARRAY.T),
        ("npy.gz", np.float16(2)),
        ("npz", {"a": ARRAY, "b": ARRAY[0]}),
        ("ten", [ARRAY, ARRAY.T]),
        ("pt", torch.tensor(ARRAY)),
        ("pth", torch.tensor(ARRAY)),
        ("json.gz", {"a": [1, "é"]}),
        ("msgpack", {"a": [1, b"b"]}),
        ("txt", "é"),
        ("cls", np.int64(-4)),
        ("pkl", {1, 2}),
    ],
)
def test_encode_round_trips_and_is_deterministic(suffix, value):
    data = encode(suffix, value)
    assert data == encode(suffix, pickle.loads(pickle.dumps(value)))
    decoded = decoder(suffix, allow_pickle=suffix == "pkl")(data)
    np.testing.assert_equal(*(side.numpy() if suffix in ("pt", "pth") else side for side in (decoded, value)))


def test_encoded_members_have_no_timestamp_and_standard_format():
    data = encode("npy.gz", ARRAY)
    assert data[4:8] == bytes(4) and gzip.decompress(data) == save_to_bytes(np.save, ARRAY)
    archive = np.load(io.BytesIO(encode("npz", {"a": ARRAY})))
    np.testing.assert_array_equal(archive["a"], ARRAY)
    assert archive.zip.infolist()[0].date_time[0] == 1980


def test_encode_passes_bytes_through_and_rejects_unsupported_values():
    assert encode("image.jpg", b"ready") == b"ready"
    packed = encode("a.bin.gz", b"plain")
    assert gzip.decompress(packed) == b"plain" and encode("a.bin.gz", packed) == packed
    with pytest.raises(ConfigError, match="no extension"):
        encode("image", ARRAY)
    with pytest.raises(TypeError):
        encode("cls", 2.5)


def test_import_does_not_load_torch_webdataset_or_av():
    code = "import sys, ocldata.sources.codecs; print({'torch', 'webdataset', 'av'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
