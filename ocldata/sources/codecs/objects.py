"""MessagePack, pickles, torch files and tenbin. torch and webdataset are slow to import, so they are lazy."""

import io
import pickle
import sys
from collections.abc import Iterable
from typing import Any

import msgpack
import numpy as np
lazy import torch
lazy from webdataset import tenbin

from ocldata.errors import ConfigError
from ocldata.sources.codecs.arrays import open_zip
from ocldata.sources.codecs.limit import MAX_DEPTH, check_depth, check_size
from ocldata.sources.codecs.text import convert_to_builtin

_POINTER = 8
_CONTAINERS = (dict, list, tuple, set)
_NON_CONTAINER_CODES = bytes({*range(256)} - {*range(0x80, 0xA0), *range(0xDC, 0xE0)})


def decode_msgpack(limit: int, _allow_pickle: bool, data: bytes) -> Any:
    check_size("the msgpack value", len(data), limit)
    size = 0

    def count_container(container: Any) -> Any:
        nonlocal size
        leaves = (item for item in _get_items(container) if not isinstance(item, int | list | dict | None))
        size += container.__sizeof__() + sum(map(sys.getsizeof, leaves))
        check_size("the msgpack value", size, limit)
        return container

    # One byte can become an empty dict and a pointer to it. Only a member that could exceed the limit is counted.
    hook = count_container if len(data) * 10 * _POINTER > limit else None
    max_length = min(len(data), limit // _POINTER)
    try:
        value = msgpack.unpackb(data, strict_map_key=False, max_array_len=max_length, list_hook=hook, object_hook=hook)
    except ValueError as error:
        if isinstance(error, msgpack.StackError):
            check_depth(MAX_DEPTH + 1)
        if "max_array_len" in str(error):
            check_size("the msgpack value", len(data) * _POINTER, limit)
        raise
    if len(data.translate(None, _NON_CONTAINER_CODES)) > MAX_DEPTH:
        _check_nesting(value)
    return value


def decode_pickle(limit: int, allow_pickle: bool, data: bytes) -> Any:
    if not allow_pickle:
        raise ConfigError("A pickle can run any code. If you trust it, set allow_pickle=true.")
    check_size("the pickle", len(data), limit)
    return _check_unpickled(pickle.loads(data), limit)


def decode_torch(limit: int, allow_pickle: bool, data: bytes) -> Any:
    check_size("the torch file", len(data), limit)
    if data.startswith(b"PK"):
        with open_zip(data, limit) as archive:  # Python objects take several times the size of their pickle.
            pickle_size = sum(entry.file_size for entry in archive.infolist() if entry.filename.endswith(".pkl"))
        check_size("the torch file's Python objects", pickle_size * 4, limit)
    try:
        value = torch.load(io.BytesIO(data), map_location="cpu", weights_only=not allow_pickle)
    except pickle.UnpicklingError as error:
        if allow_pickle:
            raise
        if "GLOBAL" in str(error):
            raise ConfigError(
                "This file holds more than weights, so it can run any code. If you trust it, set allow_pickle=true."
            ) from error
        raise ValueError("the torch file is damaged, or is a pickle that needs allow_pickle=true") from error
    _check_unpickled(value, limit)
    # In C order, as arrays are, and as the cache would give it.
    return value.contiguous() if type(value) is torch.Tensor and value.layout == torch.strided else value


def _check_unpickled(value: Any, limit: int) -> Any:
    _check_nesting(value)
    check_size("the unpickled value", _measure_size(value, {}), limit)
    return value


def _get_items(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def _check_nesting(value: Any) -> None:
    depth, items = 0, [value]
    while containers := {id(item): item for item in items if isinstance(item, _CONTAINERS)}:
        check_depth(depth := depth + 1)
        items = [item for container in containers.values() for item in _get_items(container)]


def _measure_size(value: Any, sizes: dict[int, int]) -> int:
    """Return the size after collating, which expands shared references and strides of 0."""
    if isinstance(value, _CONTAINERS):
        if id(value) not in sizes:
            sizes[id(value)] = sys.getsizeof(value) + sum(_measure_size(item, sizes) for item in _get_items(value))
        return sizes[id(value)]
    if isinstance(value, str | bytes):
        return len(value)
    is_tensor = "torch" in sys.modules and isinstance(value, torch.Tensor) and value.layout == torch.strided
    return value.nbytes if is_tensor or isinstance(value, np.ndarray) else 0


def decode_tenbin(limit: int, _allow_pickle: bool, data: bytes) -> Any:
    check_size("the arrays", len(data), limit)
    return tenbin.read(io.BytesIO(data))


def encode_msgpack(value: Any) -> bytes:
    return msgpack.packb(value, default=convert_to_builtin)


def encode_pickle(value: Any) -> bytes:
    return pickle.dumps(value, protocol=5)


def encode_torch(value: Any) -> bytes:
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()


def encode_tenbin(value: Any) -> bytes:
    arrays = value if isinstance(value, list | tuple) else [value]
    stream = io.BytesIO()
    tenbin.write(stream, [np.asarray(array).copy(order="C") for array in arrays])
    return stream.getvalue()
