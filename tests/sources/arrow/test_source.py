"""Every arrow_type of column, against pyarrow's and datasets' own reading of it."""

import datetime
import decimal
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ocldata.core.columns import RaggedColumn
from ocldata.errors import ConfigError, DataError, SampleError
from ocldata.sources.arrow import ArrowSource
from tests.support.tables import (
    FORMATS,
    NUMERIC_DTYPES,
    convert_to_builtin,
    create_extreme_values,
    read_all,
    write_table,
)


@pytest.fixture(scope="module")
def datasets():
    module = pytest.importorskip("datasets")
    module.disable_progress_bars()
    return module


@pytest.mark.parametrize("file_format", FORMATS)
def test_numeric_dtypes_round_trip_exactly(tmp_path, file_format):
    stored = {name: create_extreme_values(name, 24) for name in NUMERIC_DTYPES}
    offsets = [0, 0, 5, 6, 6, 20, 24]
    columns = {}
    for name, values in stored.items():
        columns[name] = values[:6]
        columns[f"{name}_fixed"] = pa.FixedSizeListArray.from_arrays(values, 4)
        columns[f"{name}_ragged"] = pa.ListArray.from_arrays(offsets, values)
    source = ArrowSource(write_table(tmp_path / "t", columns, file_format, chunk=4))
    rows = np.array([5, 0, 3, 3, 4, 1, 2])
    batch = source.read_rows(rows, source.fields)

    assert [sample["__key__"] for sample in source.read(rows, ())] == ["5", "0", "3", "3", "4", "1", "2"]
    assert source.identity is None
    for name, values in stored.items():
        scalars, fixed, ragged = batch[name].array, batch[f"{name}_fixed"].to_numpy(), batch[f"{name}_ragged"]
        assert scalars.dtype == fixed.dtype == ragged.dtype == values.dtype
        assert scalars.tobytes() == values[rows].tobytes()
        assert fixed.shape == (7, 4) and fixed.tobytes() == values.reshape(6, 4)[rows].tobytes()
        assert isinstance(ragged, RaggedColumn) and fixed.flags.writeable
        assert [row.tobytes() for row in ragged] == [values[offsets[r] : offsets[r + 1]].tobytes() for r in rows]


def create_list_strategy(item):
    arrow_type, values = item
    return st.one_of(
        st.just((pa.list_(arrow_type), st.lists(values, max_size=3))),
        st.just((pa.large_list(arrow_type), st.lists(values, max_size=3))),
        st.integers(1, 3).map(
            lambda size: (pa.list_(arrow_type, size), st.lists(values, min_size=size, max_size=size))
        ),
    )


def create_struct_strategy(members):
    named = dict(zip("abc", members, strict=False))
    return (
        pa.struct({name: arrow_type for name, (arrow_type, _) in named.items()}),
        st.fixed_dictionaries({name: values for name, (_, values) in named.items()}),
    )


TEXT = st.none() | st.text(max_size=4)
TYPES = st.recursive(
    st.sampled_from(
        [
            (pa.int16(), st.integers(-(2**15), 2**15 - 1)),
            (pa.float32(), st.floats(width=32, allow_nan=False)),
            (pa.bool_(), st.booleans()),
            (pa.string(), TEXT),
            (pa.large_string(), TEXT),
            (pa.string_view(), TEXT),
            (pa.binary(), st.none() | st.binary(max_size=4)),
            (pa.dictionary(pa.int8(), pa.string()), st.sampled_from(["cat", "dog", None])),
            (pa.dictionary(pa.int32(), pa.int64()), st.sampled_from([-1, 2**60])),
        ]
    ),
    lambda inner: (
        inner.flatmap(create_list_strategy) | st.lists(inner, min_size=1, max_size=3).map(create_struct_strategy)
    ),
    max_leaves=4,
)


@given(data=st.data(), column=TYPES)
def test_nested_types_round_trip(tmp_path_factory, data, column):
    arrow_type, values = column
    chunks = data.draw(st.lists(st.lists(values, min_size=1, max_size=5), min_size=1, max_size=3))
    expected = [value for chunk in chunks for value in chunk]
    array = pa.chunked_array([pa.array(chunk, arrow_type) for chunk in chunks])
    source = ArrowSource(write_table(tmp_path_factory.mktemp("t") / "t", {"x": array}, "stream"))
    rows = data.draw(st.lists(st.integers(0, len(expected) - 1), max_size=8))
    assert [convert_to_builtin(sample["x"]) for sample in source.read(np.array(rows), ("x",))] == [
        expected[row] for row in rows
    ]


def test_rectangular_nested_lists_become_arrays(tmp_path):
    rows = [[[1, 2], [3, 4], [5, 6]], [[1], [2, 3]], []]
    columns = {
        "lists": pa.array(rows, pa.list_(pa.list_(pa.int8()))),
        "points": pa.array([rows[0], [[7, 8]], []], pa.list_(pa.list_(pa.int8(), 2))),
    }
    even, uneven, empty = read_all(write_table(tmp_path / "t", columns))
    assert (even["lists"].shape, even["lists"].dtype) == ((3, 2), np.int8)
    assert [(part.tolist(), part.dtype) for part in uneven["lists"]] == [([1], np.int8), ([2, 3], np.int8)]
    assert empty["points"].shape == (0, 2)


@pytest.mark.parametrize("permutation", [None, [2, 0, 1], [1, 0, 2]])
def test_fixed_shape_tensors(tmp_path, permutation):
    stored = np.arange(120, dtype=np.float16).reshape(5, 2, 3, 4)
    arrow_type = pa.fixed_shape_tensor(pa.float16(), [2, 3, 4], permutation=permutation)
    column = pa.ExtensionArray.from_storage(arrow_type, pa.FixedSizeListArray.from_arrays(stored.ravel(), 24))
    source = ArrowSource(write_table(tmp_path / "t", {"x": column}, chunk=2))
    # Arrow's specification: logical axis i is stored axis permutation[i].
    expected = np.stack([stored[row].transpose(permutation or (0, 1, 2)) for row in (4, 1)])
    np.testing.assert_array_equal(source.read_rows(np.array([4, 1]), ("x",))["x"].to_numpy(), expected, strict=True)


def test_temporal_decimal_map_and_null_types(tmp_path):
    columns = {
        "time": pa.array([datetime.datetime(1970, 1, 2)], pa.timestamp("ms")),
        "day": pa.array([datetime.date(1970, 1, 3)]),
        "price": pa.array([decimal.Decimal("1.10")]),
        "hash": pa.array([b"a\0"], pa.binary(2)),
        "counts": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())),
        "nothing": pa.array([None]),
        "no_items": pa.array([[]]),
        "no_members": pa.array([{}]),
    }
    (sample,) = read_all(write_table(tmp_path / "t", columns))
    assert convert_to_builtin(sample) == {
        "__key__": "0",
        "time": 86_400_000,
        "day": 2,
        "price": decimal.Decimal("1.10"),
        "hash": b"a\0",
        "counts": [{"key": "a", "value": 1}],
        "nothing": None,
        "no_items": [],
        "no_members": {},
    }


def test_unsupported_column_raises_only_when_read(tmp_path):
    source = ArrowSource(write_table(tmp_path / "t", {"x": [1], "odd": pa.array([[1]], pa.list_view(pa.int8()))}))
    assert source.read_rows(np.array([0]), ("x",))["x"].to_numpy().tolist() == [1]
    with pytest.raises(DataError, match=r"'odd'.*list_view.*`fields`"):
        list(source.read(np.array([0]), ("odd",)))


@pytest.mark.parametrize(
    ("arrow_type", "valid", "invalid"),
    [
        (pa.int16(), 1, None),
        (pa.list_(pa.float32()), [1.0], None),
        (pa.struct({"a": pa.float32()}), {"a": 1.0}, None),
        (pa.bool_(), True, None),
        (pa.list_(pa.int16()), [1], None),
        (pa.list_(pa.int16()), [1], [1, None]),
        (pa.list_(pa.int16(), 2), [1, 2], None),
        (pa.list_(pa.int16(), 2), [1, 2], [None, 2]),
        (pa.list_(pa.list_(pa.int16())), [[1]], [[], None]),
        (pa.list_(pa.list_(pa.int16())), [[1]], [[1], [2, None]]),
        (pa.struct({"a": pa.int8()}), {"a": 1}, None),
        (pa.struct({"a": pa.int8()}), {"a": 1}, {"a": None}),
        (pa.list_(pa.struct({"a": pa.int8()})), [{"a": 1}], [{"a": 1}, None]),
        (pa.dictionary(pa.int8(), pa.int64()), 7, None),
    ],
    ids=str,
)
def test_null_without_numeric_equivalent_is_sample_error(tmp_path, arrow_type, valid, invalid):
    files = [
        write_table(tmp_path / "first", {"x": pa.array([valid] * 3, arrow_type)}),
        write_table(tmp_path / "second", {"x": pa.array([valid] * 13 + [invalid, valid], arrow_type)}, chunk=12),
    ]
    source = ArrowSource(files)
    assert [convert_to_builtin(sample["x"]) for sample in source.read(np.array([17, 15, 0]), ("x",))] == [valid] * 3
    with pytest.raises(SampleError, match=r"second, row 13, column 'x': it holds a null"):
        list(source.read(np.array([0, 16, 17]), ("x",)))


def test_keys_come_from_a_key_column(tmp_path):
    for name, keys, expected in [("text", ["b", "é"], ["b", "é"]), ("numbers", [7, 2**62], ["7", str(2**62)])]:
        source = ArrowSource(write_table(tmp_path / name, {"__key__": keys, "x": [1, 2]}))
        assert source.fields == ("x",)
        assert [sample["__key__"] for sample in source.read(np.arange(2), ())] == expected
    with pytest.raises(SampleError, match="row 1, column '__key__'"):
        read_all(write_table(tmp_path / "null", {"__key__": ["a", None]}))


def test_rows_outside_the_table_are_refused(tmp_path):
    source = ArrowSource(write_table(tmp_path / "t", {"x": [1, 2]}))
    for row in (-1, 2):
        with pytest.raises(IndexError):
            list(source.read(np.array([row]), ("x",)))


def encode_png(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG")
    return stream.getvalue()


@pytest.mark.parametrize("saved_as", ["directory", "parquet"])
def test_hugging_face_features(tmp_path, datasets, saved_as):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 4, 5, 3), np.uint8)
    features = datasets.Features(
        image=datasets.Image(),
        mask=datasets.Image(),
        views={"all": datasets.List(datasets.Image())},
        grid=datasets.Array3D((4, 5, 3), "float16"),
        points=datasets.Array2D((None, 3), "uint8"),
        label=datasets.ClassLabel(names=["a", "b", "c"]),
    )
    columns = {
        "image": [encode_png(image) for image in pixels],
        "mask": [encode_png(image[..., 0]) for image in pixels],
        "views": [{"all": [encode_png(image) for image in pixels[:count]]} for count in range(3)],
        "grid": list(pixels.astype(np.float16)),
        "points": [pixels[0, 0, :count] for count in (2, 0, 5)],
        "label": [2, 0, 1],
    }
    dataset = datasets.Dataset.from_dict(columns, features)
    path = tmp_path / "saved"
    dataset.save_to_disk(path, num_shards=2) if saved_as == "directory" else dataset.to_parquet(path)

    samples = read_all(path, decode={"mask": "labels"})
    assert len(samples) == 3
    for row, sample in enumerate(samples):
        np.testing.assert_array_equal(sample["image"], pixels[row], strict=True)
        np.testing.assert_array_equal(sample["mask"], pixels[row, ..., :1], strict=True)
        np.testing.assert_array_equal(sample["grid"], columns["grid"][row], strict=True)
        np.testing.assert_array_equal(sample["points"], columns["points"][row], strict=True)
        assert convert_to_builtin(sample["views"]) == {"all": pixels[:row].tolist()}
        assert sample["label"] == columns["label"][row]
    assert read_all(path, decode={"image": "bytes"})[0]["image"] == columns["image"][0]
    assert None is not ArrowSource(path).identity != ArrowSource(path, decode={"mask": "labels"}).identity


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"bytes": b"not an image", "path": None}, "cannot be decoded"),
        ({"bytes": None, "path": "cat.jpg"}, "only the path 'cat.jpg'"),
        (None, "null"),
    ],
)
def test_a_bad_image_names_its_row(tmp_path, value, message):
    valid = {"bytes": encode_png(np.zeros((2, 2, 3), np.uint8)), "path": "valid.png"}
    table = pa.table(
        {"image": [valid, value]}, metadata={"huggingface": '{"info":{"features":{"image":{"_type":"Image"}}}}'}
    )
    with pytest.raises(SampleError, match=f"row 1.* 'image'.*{message}"):
        read_all(write_table(tmp_path / "t", table))


def test_binary_columns_are_decoded_on_request(tmp_path):
    pixels = np.full((2, 2, 3), 9, np.uint8)
    path = write_table(tmp_path / "t", {"photo": [encode_png(pixels)], "thing": [b"\x80\x04K\x07."], "label": [1]})
    assert read_all(path)[0]["photo"] == encode_png(pixels)
    np.testing.assert_array_equal(read_all(path, decode={"photo": "png"})[0]["photo"], pixels)
    assert read_all(path, decode={"thing": "pkl"}, allow_pickle=True)[0]["thing"] == 7
    with pytest.raises(ConfigError, match=r"row 0: field 'thing'.*allow_pickle"):
        read_all(path, decode={"thing": "pkl"})
    with pytest.raises(ConfigError, match=r"decode\.photo.*Did you mean 'labels'"):
        ArrowSource(path, decode={"photo": "lables"})
    with pytest.raises(ConfigError, match=r"decode\.label: the column holds int64"):
        ArrowSource(path, decode={"label": "png"})


def test_first_image_fixes_bit_depth_of_each_struct_member(tmp_path):
    gray = np.full((2, 2), 200, np.uint8)
    narrow, wide = ({"bytes": encode_png(pixels)} for pixels in (gray, gray.astype(np.uint16) * 257))
    features = '{"info":{"features":{"x":{"rgb":{"_type":"Image"},"depth":{"_type":"Image"}}}}}'
    rows = [(None, {"bytes": b"invalid"}), (narrow, wide), (wide, wide), (narrow, narrow)]
    table = pa.table({"x": [{"rgb": rgb, "depth": depth} for rgb, depth in rows]}, metadata={"huggingface": features})
    source = ArrowSource(write_table(tmp_path / "t", table, chunk=1))
    for row, dtype in [(3, "uint8"), (2, "uint16")]:
        with pytest.raises(SampleError, match=f"row {row}: field 'x' .*image is {dtype}.*decode: {{x: uint8}}"):
            list(source.read(np.array([row]), ("x",)))
    (sample,) = source.read(np.array([1]), ("x",))
    assert (sample["x"]["rgb"].max(), sample["x"]["depth"].max()) == (200, 51400)


@pytest.mark.parametrize("item", ["a", b"a", [1], [[0.5]], ["a"], [None]], ids=repr)
def test_value_over_size_limit_is_sample_error(tmp_path, monkeypatch, item):
    monkeypatch.setenv("OCLDATA_MEMBER_LIMIT", "1K")
    source = ArrowSource(write_table(tmp_path / "t", {"x": [item, item * 2000]}, "parquet"))
    assert [convert_to_builtin(sample["x"]) for sample in source.read(np.array([0]), ("x",))] == [item]
    with pytest.raises(SampleError, match=r"row 1, column 'x'.*OCLDATA_MEMBER_LIMIT"):
        list(source.read(np.arange(2), ("x",)))


def test_nan_written_by_pandas_is_read_as_nan(tmp_path):
    columns = {
        **{dtype: np.array([1, np.nan], dtype) for dtype in ("float16", "float32", "float64")},
        "list": [[1.0, np.nan], [np.nan]],
        "uneven": [[[np.nan], [1.0, 2.0]], [[np.nan]]],
        "struct": [{"a": np.nan}, {"a": 2.0}],
        "structs": [[{"a": np.nan}], [{"a": 2.0}]],
    }
    pd.DataFrame(columns).to_parquet(tmp_path / "pandas")
    assert pq.read_table(tmp_path / "pandas")["float32"].null_count == 1
    for row, sample in enumerate(read_all(tmp_path / "pandas")):
        np.testing.assert_equal(
            convert_to_builtin(sample), {"__key__": str(row)} | {name: columns[name][row] for name in columns}
        )
        assert (sample["float16"].dtype, sample["float32"].dtype) == (np.float16, np.float32)
    columns = {"fixed": pa.array([[None, 1.0]], pa.list_(pa.float32(), 2))}
    columns["dictionary"] = pa.array([None], pa.float64()).dictionary_encode()
    (sample,) = read_all(write_table(tmp_path / "arrow", columns))
    np.testing.assert_equal(sample, {"__key__": "0", "fixed": np.array([np.nan, 1]), "dictionary": np.nan})


def test_real_files_equal_datasets_library(shared_data, datasets, tmp_path):
    directory = shared_data / "arrow" / "trec_save_to_disk"
    parquet = shared_data / "arrow" / "chat_dataset_tokenized_sequence.parquet"
    references = {
        directory: datasets.load_from_disk(directory),
        parquet: datasets.Dataset.from_parquet(str(parquet), cache_dir=tmp_path),
    }
    for path, reference in references.items():
        assert convert_to_builtin(read_all(path)) == [
            {"__key__": str(row), **sample} for row, sample in enumerate(reference.to_list())
        ]
    dtypes = {column.name: column.type.value_type.to_pandas_dtype() for column in pq.read_schema(parquet)}
    assert {name: read_all(parquet)[0][name].dtype for name in dtypes} == dtypes
