"""Columns whose type differs between files."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from ocldata.errors import DataError, SampleError
from ocldata.sources.arrow import ArrowSource
from tests.support.tables import convert_to_builtin, read_all, write_table

CATEGORY = pa.dictionary(pa.int8(), pa.string())


def write_files(directory, arrays, file_format="file"):
    return [write_table(directory / str(index), {"x": array}, file_format) for index, array in enumerate(arrays)]


@pytest.mark.parametrize("file_format", ["file", "parquet"])
@pytest.mark.parametrize(
    ("values", "arrow_types"),
    [
        (["a", None, "longer than an inline view"], [pa.string(), pa.large_string(), pa.string_view(), CATEGORY]),
        (["a", "b"], [CATEGORY, pa.dictionary(pa.int16(), pa.large_string())]),
        (["a", "b"], [CATEGORY, pa.string_view()]),
        ([b"ab", b"cd"], [pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(2)]),
        ([[1, 2]], [pa.list_(pa.int8()), pa.large_list(pa.int32()), pa.list_(pa.uint8(), 2)]),
        ([["a"], []], [pa.list_(pa.string()), pa.large_list(CATEGORY), pa.list_(pa.string_view())]),
        ([1, 100], [pa.uint8(), pa.int8(), pa.int64(), pa.dictionary(pa.int8(), pa.int64()), pa.float32()]),
        (
            [{"a": 1, "b": "c"}],
            [pa.struct({"a": pa.int8(), "b": CATEGORY}), pa.struct({"b": pa.large_string(), "a": pa.int64()})],
        ),
    ],
)
def test_compatible_types_keep_their_values(tmp_path, values, arrow_types, file_format):
    files = write_files(tmp_path, [pa.array(values, arrow_type) for arrow_type in arrow_types], file_format)
    for ordered in (files, files[::-1]):
        assert [convert_to_builtin(sample["x"]) for sample in read_all(ordered)] == values * len(files)


@pytest.mark.parametrize(
    "arrays",
    [
        [[None], ["a"], [None]],
        [[None], [["a"]]],
        [[None], [0.5]],
        [[[]], [[1, 2]]],
        [[1], [0.5, None]],
        [pa.array([0.1], pa.float32()), [0.1]],
        [[{"a": "b"}], [{"c": "d"}]],
    ],
)
def test_promoted_values_equal_pyarrow(tmp_path, arrays):
    expected = pa.concat_tables([pa.table({"x": array}) for array in arrays], promote_options="permissive")["x"]
    actual = [sample["x"] for sample in read_all(write_files(tmp_path, arrays))]
    np.testing.assert_equal(convert_to_builtin(actual), convert_to_builtin(list(expected.to_numpy())))


def test_all_null_file_of_integer_column_fails_only_its_rows(tmp_path):
    source = ArrowSource(write_files(tmp_path, [[None], [7]]))
    assert [sample["x"] for sample in source.read(np.array([1]), ("x",))] == [7]
    with pytest.raises(SampleError, match="0, row 0, column 'x': it holds a null"):
        list(source.read(np.array([0]), ("x",)))


@pytest.mark.parametrize(
    "arrays",
    [
        [[2**53 + 1], [0.5]],
        [[[2**53 + 1]], [[0.5]]],
        [pa.array([2**63], pa.uint64()), [-1]],
        [[Decimal(2**53 + 1)], [0.5]],
    ],
)
def test_promotion_that_changes_a_value_is_refused(tmp_path, arrays):
    with pytest.raises(DataError, match=f"column 'x' of {tmp_path}/0 as"):
        read_all(write_files(tmp_path, arrays))
