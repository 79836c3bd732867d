"""Text, integers and JSON."""

import json
import operator
import sys
from codecs import BOM_UTF8
from typing import Any

import numpy as np
from numba import int64, types, uint8

from ocldata.core.jit import kernel, readonly
from ocldata.sources.codecs.limit import MAX_DEPTH, check_depth, check_size

# Approximate sizes of CPython's objects, in bytes.
_POINTER, _LIST, _DICT, _DICT_ENTRY, _STRING, _NUMBER = 8, 64, 96, 32, 41, 28
_MAX_COUNTED_BYTES = 2048  # Below this, counting brackets is faster than calling the kernel.


def decode_text(limit: int, _allow_pickle: bool, data: bytes) -> str:
    check_size("the text", len(data), limit)
    text = data.decode("utf-8-sig")
    if len(text) * 4 > limit:  # One wide character makes every character take 2 or 4 bytes.
        check_size("the text", sys.getsizeof(text) - _STRING, limit)
    return text


def decode_integer(_limit: int, _allow_pickle: bool, data: bytes) -> int:
    return int(data.removeprefix(BOM_UTF8))


def decode_json(limit: int, _allow_pickle: bool, data: bytes) -> Any:
    is_small = len(data) * _DICT < limit and len(data) < _MAX_COUNTED_BYTES
    if not is_small or (len(data) > 2 * MAX_DEPTH and data.count(b"[") + data.count(b"{") > MAX_DEPTH):
        check_size("the JSON text", len(data), limit)
        if b"\0" in data[:4]:  # UTF-16 or UTF-32, which json.loads accepts but _measure_json does not.
            data = data.decode(json.detect_encoding(data), "surrogatepass").encode(errors="surrogatepass")
        depth, size = _measure_json(np.frombuffer(data, np.uint8), limit)
        check_depth(depth)
        check_size("the JSON value", size, limit)
    return json.loads(data)


@kernel(types.UniTuple(int64, 2)(readonly(uint8), int64), holds_gil=True)
def _measure_json(data: np.ndarray, limit: int) -> tuple[int, int]:
    """Return the nesting depth and the estimated size of the parsed objects. Stops once the size exceeds `limit`."""
    index = depth = max_depth = size = string_size = 0
    while index < len(data) and size - string_size <= limit:
        start, character = index, data[index]
        index += 1
        if character == ord('"'):
            width = 1
            while index < len(data) and data[index] != ord('"'):
                width = 4 if data[index] >= 0xF0 else width
                index += 2 if data[index] == ord("\\") else 1
            index += 1
            string_size = _STRING + (index - start) * width
            size += string_size
        elif character == ord(":"):
            size += _DICT_ENTRY - string_size  # The parser shares repeated keys. Distinct ones are bounded by the text.
            string_size = 0
        elif character == ord(","):
            size += _POINTER
        elif character == ord("[") or character == ord("{"):
            size += _LIST if character == ord("[") else _DICT
            depth += 1
            max_depth = max(max_depth, depth)
        elif character == ord("]") or character == ord("}"):
            depth -= 1
        elif ord("-") <= character <= ord("9"):
            while index < len(data) and ord("-") <= data[index] <= ord("9"):
                index += 1
            size += _NUMBER * (index - start > 2)  # Small integers are shared.
    return max_depth, size


def convert_to_builtin(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} cannot be stored as JSON or msgpack")
    return value.tolist()


def encode_text(value: str) -> bytes:
    if not isinstance(value, str):
        raise TypeError(f"text must be a str, not {type(value).__name__}")
    return value.encode()


def encode_integer(value: Any) -> bytes:
    return b"%d" % operator.index(value)


def encode_json(value: Any) -> bytes:
    return json.dumps(value, default=convert_to_builtin).encode()
