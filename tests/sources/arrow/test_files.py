"""Finding, mapping and converting table files."""

import errno
import gc
import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ocldata.errors import ConfigError, DataError, MissingDataError
from ocldata.sources.arrow import ArrowSource, conversions
from tests.support.tables import FORMATS, convert_to_builtin, read_all, write_table


def read_values(files):
    return [int(sample["x"]) for sample in read_all(files)]


def list_cached_copies(cache_dir):
    return sorted((cache_dir / "tables").glob("[!.]*"))


def test_lists_braces_globs_and_directories(tmp_path):
    directory = tmp_path / "runs [a] {1}"
    directory.mkdir()
    for number, file_format in zip((1, 2, 3, 10, 11), FORMATS, strict=True):
        write_table(
            directory / f"part-{number}.{'parquet' if file_format == 'parquet' else 'arrow'}",
            {"x": [number]},
            file_format,
        )
    write_table(directory / "part-4.parquet", {"x": pa.array([], pa.int64())}, "parquet")
    for ignored_name in ("README.md", "_SUCCESS", "._part-1.arrow"):
        (directory / ignored_name).write_text("not a table")

    assert (
        read_values(directory)
        == read_values(f"{directory}/part-*")
        == read_values(f"{tmp_path}/**/part-*")
        == [1, 2, 3, 10, 11]
    )
    assert read_values(f"file://{directory}") == [1, 2, 3, 10, 11]
    assert read_values(f"{directory}/part-{{3..1}}.arrow") == [3, 2, 1]
    assert read_values([directory / "part-11.parquet", f"{directory}/part-1.arrow"]) == [11, 1]
    assert ArrowSource(directory).describe_row(3) == f"file {directory}/part-10.arrow, row 0"
    for pattern, missing in [("part-{3..4}.arrow", "part-4.arrow"), ("*.csv", r"\*.csv")]:
        with pytest.raises(MissingDataError, match=missing):
            ArrowSource(f"{directory}/{pattern}")
    with pytest.raises(MissingDataError, match="No tables"):
        ArrowSource(tmp_path)
    with pytest.raises(DataError, match="no rows"):
        ArrowSource(directory / "part-4.parquet")
    for invalid in ([], "", 3, "memory://t.parquet"):
        with pytest.raises(ConfigError):
            ArrowSource(invalid)


def test_saved_directory_uses_files_in_state_json(tmp_path):
    train = tmp_path / "train"
    train.mkdir()
    for number, name in enumerate(["b.arrow", "a.arrow", "cache-1f.arrow"]):
        write_table(train / name, {"x": [number]}, "stream")
    (train / "state.json").write_text(json.dumps({"_data_files": [{"filename": "b.arrow"}, {"filename": "a.arrow"}]}))
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train"]}')
    assert read_values(train) == [0, 1]
    with pytest.raises(ConfigError, match=f"DatasetDict.*{train}"):
        ArrowSource(tmp_path)
    (train / "a.arrow").unlink()
    with pytest.raises(MissingDataError, match=r"a\.arrow"):
        ArrowSource(train)


def test_files_must_agree_on_the_columns_that_are_read(tmp_path):
    write_table(tmp_path / "0.arrow", {"x": [1], "wide": pa.array([1], pa.int16()), "extra": [1]})
    write_table(tmp_path / "1.arrow", {"wide": ["1"], "x": [2]})
    source = ArrowSource(tmp_path)
    assert source.read_rows(np.arange(2), ("x",))["x"].to_numpy().tolist() == [1, 2]
    with pytest.raises(DataError, match=r"'wide' is string in .*1\.arrow, but int16"):
        list(source.read(np.arange(1), ("wide",)))
    with pytest.raises(DataError, match=r"1\.arrow has no columns named 'extra'"):
        list(source.read(np.arange(1), ("extra",)))


@pytest.mark.parametrize("file_format", FORMATS)
def test_truncated_file_is_rejected(tmp_path, file_format):
    complete = write_table(tmp_path / "complete", {"x": range(6)}, file_format, chunk=2).read_bytes()
    for size in [*range(0, len(complete), 8), len(complete) - 1]:
        (tmp_path / "cut").write_bytes(complete[:size])
        with pytest.raises(DataError, match=f"{tmp_path}/cut"):
            ArrowSource(tmp_path / "cut")


def test_joined_streams_are_refused(tmp_path):
    path = write_table(tmp_path / "t", {"x": [1]}, "stream")
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(DataError, match="after the end of its stream"):
        ArrowSource(path)


@pytest.mark.parametrize("rows", [[[1] * 77, [2] * 11, [3]], ["a" * 77, "b" * 11, "c"]])
@pytest.mark.parametrize("offset", [2**30, -5])
def test_a_damaged_offset_is_an_error_and_not_a_crash(tmp_path, rows, offset):
    path = write_table(tmp_path / "t", {"x": rows})
    path.write_bytes(path.read_bytes().replace(np.int32([77, 88]).tobytes(), np.int32([offset, 88]).tobytes()))
    with pytest.raises(DataError, match="row 0, column 'x': the file is damaged"):
        read_all(path)


@pytest.mark.parametrize("file_format", FORMATS)
def test_data_is_mapped_and_never_pickled(tmp_path, file_format, cache_dir):
    path = write_table(tmp_path / "t", {"x": np.arange(200_000)}, file_format, chunk=50_000)
    allocated, descriptors = pa.total_allocated_bytes(), psutil.Process().num_fds()
    source = ArrowSource(path)
    list(source.read(np.array([5]), ("x",)))
    assert pa.total_allocated_bytes() - allocated < 10_000
    assert psutil.Process().num_fds() <= descriptors
    assert len(list_cached_copies(cache_dir)) == (file_format not in ("file", "stream"))

    pickled = pickle.dumps(source)
    assert len(pickled) < 2000
    shutil.rmtree(cache_dir)
    assert pickle.loads(pickled).read_rows(np.array([199_999]), ("x",))["x"].to_numpy().tolist() == [199_999]


def test_rows_stay_valid_after_source_is_deleted(tmp_path):
    source = ArrowSource(write_table(tmp_path / "t", {"x": [[1, 2], [3]]}))
    samples = list(source.read(np.arange(2), ("x",)))
    source.close()
    assert len(source.read_rows(np.arange(2), ("x",))) == 2
    del source
    gc.collect()
    assert [sample["x"].tolist() for sample in samples] == [[1, 2], [3]]


@pytest.mark.parametrize("repeated", [False, True])
def test_parquet_is_converted_in_bounded_memory(tmp_path, monkeypatch, repeated):
    monkeypatch.setattr("ocldata.sources.arrow.files._CHUNK_BYTES", 2**18)
    column = pa.array([bytes(4096)] * 8192) if repeated else pa.FixedSizeListArray.from_arrays(np.arange(2**22), 512)
    pq.write_table(pa.table({"x": column}), tmp_path / "t", use_dictionary=repeated)
    before, allocated_bytes = pa.total_allocated_bytes(), []
    monkeypatch.setattr(
        conversions._Conversions, "_reserve", lambda *_: allocated_bytes.append(pa.total_allocated_bytes())
    )
    (last,) = ArrowSource(tmp_path / "t").read(np.array([8191]), ("x",))
    assert pq.read_metadata(tmp_path / "t").num_row_groups == 1
    assert max(allocated_bytes) - before < column.nbytes / 4
    assert convert_to_builtin(last["x"]) == column[-1].as_py()


def test_parquet_is_converted_once_and_never_stale(tmp_path, cache_dir):
    path = write_table(tmp_path / "t", {"x": [1, 2]}, "parquet")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read_values, [path] * 4)) == [[1, 2]] * 4
    (copy,) = list_cached_copies(cache_dir)
    inode, old, status = copy.stat().st_ino, ArrowSource(path), path.stat()
    assert copy.stat().st_ino == inode

    write_table(path, {"x": [3, 4]}, "parquet")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    assert read_values(path) == [3, 4] and list_cached_copies(cache_dir) == [copy]
    with pytest.raises(DataError, match="changed while it was in use"):
        list(pickle.loads(pickle.dumps(old)).read(np.arange(1), ("x",)))


def test_half_written_copies_are_never_read(tmp_path, cache_dir):
    path = write_table(tmp_path / "t", {"x": [1, 2]}, "parquet", chunk=1)
    read_values(path)
    (copy,) = list_cached_copies(cache_dir)
    os.truncate(copy, copy.stat().st_size - 20)
    abandoned = copy.with_name(f".{copy.name}.0000.partial")
    abandoned.write_bytes(b"of a killed job")
    assert read_values(path) == [1, 2] and not abandoned.exists()


def test_full_disk_error_names_cache_variable(tmp_path, cache_dir, monkeypatch):
    def fill(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(pa.ipc.RecordBatchStreamWriter, "write_batch", fill)
    with pytest.raises(DataError, match="OCLDATA_CACHE"):
        ArrowSource(write_table(tmp_path / "t", {"x": [1]}, "parquet"))
    assert not list_cached_copies(cache_dir) and not list(cache_dir.rglob("*.partial"))


def test_old_copies_are_evicted_but_not_those_of_the_same_table(tmp_path, cache_dir, monkeypatch):
    monkeypatch.setenv("OCLDATA_TABLE_LIMIT", "200K")
    files = [write_table(tmp_path / str(number), {"x": np.full(10_000, number)}, "parquet") for number in range(4)]
    sources = [ArrowSource(file) for file in files]
    assert len(list_cached_copies(cache_dir)) == 2
    assert sources[0].read_rows(np.array([9_999]), ("x",))["x"].to_numpy().tolist() == [0]
    assert len(ArrowSource(files)) == 40_000 and len(list_cached_copies(cache_dir)) == 4


def test_signature_depends_on_data_but_not_path(tmp_path):
    first = write_table(tmp_path / "first", {"x": [1, 2]})
    other = write_table(tmp_path / "other", {"x": [1, 3]})
    assert ArrowSource(first).get_signature() == ArrowSource(shutil.copy(first, tmp_path / "moved")).get_signature()
    assert ArrowSource(first).get_signature() != ArrowSource(other).get_signature()
    assert ArrowSource([first, other]).get_signature() != ArrowSource([other, first]).get_signature()
