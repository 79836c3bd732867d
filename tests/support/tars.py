"""Shards for tests, written with the standard library alone."""

import gzip
import io
import json
import tarfile

import numpy as np


def encode(name, value):
    if isinstance(value, bytes):
        return value
    if name.endswith(".gz"):
        return gzip.compress(encode(name.removesuffix(".gz"), value), 1, mtime=0)
    if name.endswith(".npy"):
        stream = io.BytesIO()
        np.save(stream, value)
        return stream.getvalue()
    return (json.dumps(value) if name.endswith(".json") else str(value)).encode()


def write_tar(path, members, **options):
    """Write (name, value) pairs. Values that are not bytes are encoded by the name's extension."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, **{"mode": "w", **options}) as tar:
        for name, value in members:
            payload = encode(name, value)
            header = tarfile.TarInfo(name)
            header.size = len(payload)
            tar.addfile(header, io.BytesIO(payload))
    return path


def write_shards(directory, sizes, make=lambda number: {"number.cls": number}, first=0):
    """Write shards of the given sizes with keys that count from `first`, and return the directory as a string."""
    for shard, size in enumerate(sizes):
        numbers = range(first, first + size)
        members = [(f"{number}.{name}", value) for number in numbers for name, value in make(number).items()]
        write_tar(directory / f"shard-{shard:06d}.tar", members)
        first += size
    return str(directory)


def read_all(source):
    """Every sample of a source, with every field."""
    return list(source.read(np.arange(len(source)), source.fields))
