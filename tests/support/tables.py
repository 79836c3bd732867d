"""Writing Arrow and Parquet files for tests."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ocldata.sources.arrow import ArrowSource

FORMATS = ["file", "stream", "file-zstd", "stream-lz4", "parquet"]
NUMERIC_DTYPES = [
    f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64) if kind + str(bits) != "float8"
]


def write_table(path, columns, file_format="file", chunk=None):
    table = pa.table(columns)
    if file_format == "parquet":
        pq.write_table(table, path, row_group_size=chunk)
        return path
    layout, _, compression = file_format.partition("-")
    open_writer = pa.ipc.new_file if layout == "file" else pa.ipc.new_stream
    with open_writer(
        str(path), table.schema, options=pa.ipc.IpcWriteOptions(compression=compression or None)
    ) as writer:
        writer.write_table(table, chunk)
    return path


def create_extreme_values(dtype, count):
    """The values at the edges of a dtype, then random ones."""
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        info = np.finfo(dtype)
        edges = [info.max, info.smallest_subnormal, -0.0, np.nan, -np.inf, 1 + info.eps]
        return np.concatenate([np.array(edges, dtype), rng.normal(size=count - 6).astype(dtype)])
    info = np.iinfo(dtype)
    edges = np.array([info.min, info.max, info.max - 1], dtype)
    return np.concatenate([edges, rng.integers(info.min, info.max, count - 3, dtype)])


def read_all(files, **options):
    source = ArrowSource(files, **options)
    return list(source.read(np.arange(len(source)), source.fields))


def convert_to_builtin(value):
    """Without numpy, for comparing with `==`."""
    if isinstance(value, dict):
        return {name: convert_to_builtin(member) for name, member in value.items()}
    if isinstance(value, list):
        return [convert_to_builtin(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
