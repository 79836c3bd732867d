import gzip
import io
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ocldata.errors import DataError
from ocldata.prepare.tfrecord import Example, read_records
from tests.support.prepared import (
    assert_arrays_equal,
)
from tests.support.records import encode_delimited, encode_tfrecords, encode_varint, frame_record

COMPRESSORS = {
    "plain": bytes,
    "gzip": gzip.compress,
    "zlib": zlib.compress,
    "zlib with a small window": lambda data: zlib.compress(data, wbits=9),
    "two gzip members": lambda data: gzip.compress(data[:17]) + gzip.compress(data[17:]),
}


def parse_examples(data):
    return [Example(record) for record in read_records(io.BufferedReader(io.BytesIO(data)), "the file")]


@given(
    st.lists(st.integers(-(2**63), 2**63 - 1)),
    st.lists(st.floats(width=32)),
    st.binary(),
    st.sampled_from(list(COMPRESSORS)),
)
def test_features_round_trip(integers, floats, data, compression):
    integers, floats, pixels = np.array(integers, np.int64), np.float32(floats), np.frombuffer(data, np.uint8)
    features = {"integers": integers, "floats": floats, "single": pixels, "whole": [data], "strings": [data, b"", b"x"]}
    first, second = parse_examples(COMPRESSORS[compression](encode_tfrecords([features, {}])))
    found = {"integers": first.read_int64("integers"), "floats": first.read_float32("floats")}
    found |= {name: first.read_uint8(name) for name in ("single", "whole")}
    assert_arrays_equal(found, {"integers": integers, "floats": floats, "single": pixels, "whole": pixels})
    assert first.read_strings("strings") == [data, b"", b"x"]
    assert "floats" not in second


def test_unknown_fields_unpacked_lists_and_split_messages_parse():
    unknown = encode_varint(9 << 3) + encode_varint(300) + encode_delimited(7, b"\xff")
    first = encode_delimited(3, b"\x08" + encode_varint(-1) + unknown + b"\x08\x02")
    second = encode_delimited(3, encode_delimited(1, b"\x03\x04")) + unknown
    entries = [
        encode_delimited(1, b"numbers")
        + encode_delimited(2, encode_delimited(3, b"\x08\x09")),  # The last of a name counts.
        encode_delimited(2, encode_delimited(1, b"") + first)
        + encode_delimited(2, second)
        + encode_delimited(1, b"numbers"),
        encode_delimited(1, b"floats")
        + encode_delimited(2, encode_delimited(2, b"\x0d" + np.float32(1.5).tobytes() + unknown)),
        encode_delimited(1, b"bytes")
        + encode_delimited(2, encode_delimited(1, encode_delimited(1, b"a") + encode_delimited(2, b"b"))),
    ]
    (found,) = parse_examples(
        frame_record(b"".join(encode_delimited(1, encode_delimited(1, entry) + unknown) + unknown for entry in entries))
    )
    assert found.read_int64("numbers").tolist() == [-1, 2, 3, 4]
    assert (found.read_float32("floats").tolist(), found.read_uint8("bytes").tobytes()) == ([1.5], b"a")


@pytest.mark.parametrize("compression", ["plain", "gzip", "zlib"])
def test_truncation_and_bit_flips_raise(compression):
    whole = COMPRESSORS[compression](encode_tfrecords([{"values": np.arange(20)}]))
    for position in range(1, len(whole)):
        with pytest.raises(DataError, match="the file"):
            parse_examples(whole[:position])
    for position in range(10 if compression == "gzip" else 0, len(whole)):  # gzip does not check its header.
        damaged = bytearray(whole)
        damaged[position] ^= 1
        with pytest.raises(DataError, match="the file"):
            parse_examples(bytes(damaged))


def test_record_above_size_limit_raises(monkeypatch):
    monkeypatch.setenv("OCLDATA_MEMBER_LIMIT", "1K")
    with pytest.raises(DataError, match="OCLDATA_MEMBER_LIMIT"):
        parse_examples(encode_tfrecords([{"big": [bytes(2000)]}]))
