"""Selection of the column reader for an Arrow type."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
lazy from pyarrow import types

from ocldata.errors import DataError, SampleError
from ocldata.sources.arrow import columns
from ocldata.sources.arrow.layout import Axis, Buffers, Layout, get_buffers

DecoderFactory = Callable[[Iterable[bytes]], Callable[[bytes], Any]]
"""Creates a column's decoder from its values in stored order, whose first image fixes the bit depth."""

_LIST_ITEM_BYTES = 24  # A [chunk, index] pair and a list's pointer.


def parse_features(schema: Any) -> dict[str, Any]:
    return json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}


def find_class_names(features: dict[str, Any]) -> tuple[str, ...] | None:
    """Return the names of the `ClassLabel` feature `label`, or else of the only `ClassLabel` feature."""
    names = {
        column: tuple(feature["names"])
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names")
    }
    return next(iter(names.values())) if len(names) == 1 else names.get("label")


def has_images(feature: Any) -> bool:
    if isinstance(feature, dict):
        return _is_image(feature) or any(map(has_images, feature.values()))
    return isinstance(feature, list) and any(map(has_images, feature))


def is_binary_type(arrow_type: Any) -> bool:
    """Whether a column is binary, or a struct like the {bytes, path} in which Hugging Face stores files."""
    if types.is_dictionary(arrow_type):
        return is_binary_type(arrow_type.value_type)
    if types.is_struct(arrow_type):
        return any(member.name == "bytes" and is_binary_type(member.type) for member in arrow_type)
    return str(arrow_type) in ("binary", "large_binary", "binary_view")


def iterate_member_paths(arrow_type: Any, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Yield `path` extended to each member of a struct, at any depth."""
    for member in arrow_type if types.is_struct(arrow_type) else ():
        yield (*path, member.name)
        yield from iterate_member_paths(member.type, (*path, member.name))


def create_reader(arrays: list[Any], feature: Any, create_decoder: DecoderFactory) -> columns.ColumnReader:
    """Return the reader for one column, given its array in every chunk."""
    arrow_type = arrays[0].type
    if _is_image(feature):
        return create_decoding_reader(arrays, create_decoder)
    if _is_tensor(arrow_type) and arrow_type.permutation:
        stored = _create_array_reader(arrays, feature, create_decoder, transposed=True)
        if stored is not None:
            return columns.TransposedReader(stored, arrow_type.permutation)
    if (reader := _create_array_reader(arrays, feature, create_decoder)) is not None:
        return reader

    arrays = _get_storage(arrays)
    arrow_type = arrays[0].type
    validity = Layout([], [[_get_validity_buffers(array)] for array in arrays], arrays)
    if types.is_null(arrow_type) or str(arrow_type) == "struct<>":
        return columns.ScalarReader(validity, arrays)
    if _get_list_axis(arrow_type):
        reader = _create_list_reader(arrays, feature, create_decoder)
    elif types.is_struct(arrow_type):
        members = {
            member.name: create_reader(
                [array.field(index) for array in arrays], _get_member_feature(feature, member.name), create_decoder
            )
            for index, member in enumerate(arrow_type)
        }
        reader = columns.StructReader(validity, members)
    elif types.is_dictionary(arrow_type):
        if types.is_floating(arrow_type.value_type) and any(array.null_count for array in arrays):
            return create_reader([array.dictionary_decode() for array in arrays], feature, create_decoder)
        indices = create_reader([array.indices for array in arrays], None, create_decoder)
        values = create_reader([array.dictionary for array in arrays], feature, create_decoder)
        reader = columns.DictionaryReader(indices, values)
    elif str(arrow_type) in ("string", "binary", "large_string", "large_binary"):
        axis = Axis(8 if str(arrow_type).startswith("large") else 4)
        layout = Layout([axis], [[get_buffers(array), _get_string_buffers(array)] for array in arrays], arrays)
        reader = columns.StringReader(layout, is_text=str(arrow_type).endswith("string"))
    elif str(arrow_type).startswith(("string_view", "binary_view", "fixed_size_binary", "decimal")):
        for array in arrays:
            array.validate(full=True)  # pyarrow's scalars do not check bounds.
        reader = columns.ScalarReader(validity, arrays)
    else:
        raise DataError(f"the type {arrow_type} is not supported. Cast it, or leave the column out with `fields`")
    if not _has_numbers(arrow_type) and not has_images(feature) and any(array.null_count for array in arrays):
        return columns.NullableReader(validity, reader)
    return reader


def create_decoding_reader(arrays: list[Any], create_decoder: DecoderFactory) -> columns.ColumnReader:
    stored = create_reader(arrays, None, create_decoder)

    def iterate_values() -> Iterator[bytes]:
        for chunk, array in enumerate(arrays):
            for index in np.flatnonzero(array.is_valid()):
                with suppress(SampleError):  # Reported when its row is read.
                    yield from map(columns.get_encoded_bytes, stored.take(np.array([[chunk, index]])))

    return columns.DecodingReader(stored, create_decoder(iterate_values()))


def _create_array_reader(
    arrays: list[Any], feature: Any, create_decoder: DecoderFactory, transposed: bool = False
) -> columns.ColumnReader | None:
    """Return the reader for numbers under any depth of lists, or None for any other type."""
    axes: list[Axis] = []
    levels: list[list[Buffers]] = []
    values = arrays
    while True:
        arrow_type, values = values[0].type, _get_storage(values)
        if _is_tensor(arrow_type):
            if arrow_type.permutation and not transposed:
                return None
            # Only the outermost axis is stored. The others have no nulls, and an unbounded length.
            for index, size in enumerate(arrow_type.shape):
                axes.append(Axis(0, size))
                levels.append([(0, 0, 2**62) if index else _get_validity_buffers(array) for array in values])
        elif axis := _get_list_axis(values[0].type):
            axes.append(axis if not axis.offset_bytes else axis._replace(size=_get_declared_size(feature, len(axes))))
            levels.append([get_buffers(array, has_data=bool(axis.offset_bytes)) for array in values])
        else:
            break
        values = [array.values for array in values]
    if (dtype := _get_numpy_dtype(values[0].type)) is None:
        return None
    if dtype.kind == "f":  # pandas writes NaN as null. Only the chunks with nulls are copied.
        values = [array.fill_null(math.nan) if array.null_count else array for array in values]
    scale = 8 if dtype.kind == "b" else 1  # Booleans are bits, and so are their addresses.
    levels.append([(validity, data * scale, length) for validity, data, length in map(get_buffers, values)])
    layout = Layout(axes, list(zip(*levels, strict=True)), (arrays, values), dtype.itemsize)
    if not any(axis.offset_bytes for axis in axes):
        return columns.FixedShapeReader(layout, dtype, tuple(axis.size for axis in axes))
    can_be_uneven = any(axis.offset_bytes for axis in axes[1:])
    uneven = _create_list_reader(_get_storage(arrays), None, create_decoder) if can_be_uneven else None
    return columns.RaggedReader(layout, dtype, uneven)


def _create_list_reader(arrays: list[Any], feature: Any, create_decoder: DecoderFactory) -> columns.ListReader:
    axis = _get_list_axis(arrays[0].type)
    assert axis is not None
    items = [array.values for array in arrays]
    buffers = [
        [get_buffers(array, has_data=bool(axis.offset_bytes)), (0, 0, len(item))]
        for array, item in zip(arrays, items, strict=True)
    ]
    layout = Layout([axis], buffers, arrays, overhead_bytes=_LIST_ITEM_BYTES)
    return columns.ListReader(layout, create_reader(items, _get_item_feature(feature), create_decoder))


def _get_storage(arrays: list[Any]) -> list[Any]:
    return [getattr(array, "storage", array) for array in arrays]


def _get_validity_buffers(array: Any) -> Buffers:
    """A level's validity and length alone. An array of the null type has no buffers."""
    return (0, 0, len(array)) if str(array.type) == "null" else get_buffers(array, has_data=False)


def _get_string_buffers(array: Any) -> Buffers:
    data = array.buffers()[2]
    return (0, data.address, data.size) if data else (0, 0, 0)


def _is_tensor(arrow_type: Any) -> bool:
    return getattr(arrow_type, "extension_name", None) == "arrow.fixed_shape_tensor"


def _get_list_axis(arrow_type: Any) -> Axis | None:
    if types.is_fixed_size_list(arrow_type):
        return Axis(0, arrow_type.list_size)
    if types.is_large_list(arrow_type):
        return Axis(8)
    return Axis(4) if types.is_list(arrow_type) or types.is_map(arrow_type) else None


def _get_numpy_dtype(arrow_type: Any) -> np.dtype | None:
    if types.is_boolean(arrow_type):
        return np.dtype(bool)
    if types.is_floating(arrow_type):
        return np.dtype(f"f{arrow_type.byte_width}")
    if types.is_unsigned_integer(arrow_type):
        return np.dtype(f"u{arrow_type.byte_width}")
    if types.is_signed_integer(arrow_type) or (types.is_temporal(arrow_type) and not types.is_interval(arrow_type)):
        return np.dtype(f"i{arrow_type.byte_width}")
    return None


def _has_numbers(arrow_type: Any) -> bool:
    arrow_type = getattr(arrow_type, "storage_type", arrow_type)
    if types.is_dictionary(arrow_type):
        return _has_numbers(arrow_type.value_type)
    return _get_numpy_dtype(arrow_type) is not None or any(
        _has_numbers(arrow_type.field(n).type) for n in range(arrow_type.num_fields)
    )


def _is_image(feature: Any) -> bool:
    return isinstance(feature, dict) and feature.get("_type") == "Image"


def _get_declared_size(feature: Any, axis: int) -> int:
    """The size that an `Array2D` to `Array5D` feature gives an axis, or 0."""
    shape = feature.get("shape") if isinstance(feature, dict) else None
    return shape[axis] or 0 if isinstance(shape, list) and axis < len(shape) else 0


def _get_item_feature(feature: Any) -> Any:
    if isinstance(feature, list):  # The list notation of datasets before 4.0.
        return feature[0]
    return feature.get("feature") if isinstance(feature, dict) else None


def _get_member_feature(feature: Any, name: str) -> Any:
    if not isinstance(feature, dict):
        return None
    if feature.get("_type") == "Sequence":  # Before datasets 4.0, a sequence of dicts was stored as a dict of lists.
        return [_get_member_feature(feature.get("feature"), name)]
    return feature.get(name)
