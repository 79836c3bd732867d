"""TFRecord files for tests, written from the format's description and without the reader's code."""

import struct

import google_crc32c
import numpy as np


def encode_varint(number):
    number &= 2**64 - 1
    groups = [number >> shift & 127 for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(group | 128 for group in groups[:-1]), groups[-1]])


def encode_delimited(field, payload):
    return encode_varint(field << 3 | 2) + encode_varint(len(payload)) + payload


def encode_feature(value):
    """A list of bytes is a bytes list. An array goes by its dtype; uint8 takes a string for each element."""
    if isinstance(value, list):
        return encode_delimited(1, b"".join(encode_delimited(1, item) for item in value))
    if value.dtype == np.uint8:
        wire = np.empty((value.size, 3), np.uint8)
        wire[:, 0], wire[:, 1], wire[:, 2] = 0x0A, 1, value.ravel()
        return encode_delimited(1, wire.tobytes())
    if value.dtype == np.float32:
        return encode_delimited(2, encode_delimited(1, value.astype("<f4").tobytes()))
    return encode_delimited(3, encode_delimited(1, b"".join(map(encode_varint, value.ravel().tolist()))))


def encode_example(features):
    entries = (
        encode_delimited(1, name.encode()) + encode_delimited(2, encode_feature(value))
        for name, value in features.items()
    )
    return encode_delimited(1, b"".join(encode_delimited(1, entry) for entry in entries))


def _append_checksum(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)


def frame_record(message):
    return _append_checksum(struct.pack("<Q", len(message))) + _append_checksum(message)


def encode_tfrecords(examples):
    return b"".join(frame_record(encode_example(features)) for features in examples)


def generate_tetrominoes(number):
    rng = np.random.default_rng(number)
    return {
        "image": rng.integers(0, 256, (35, 35, 3), np.uint8),
        "mask": rng.integers(0, 2, (4, 35, 35, 1), np.uint8) * np.uint8(255),
        "color": rng.random((4, 3), np.float32),
        **{name: rng.random(4, np.float32) for name in ("x", "y", "shape", "visibility")},
    }
