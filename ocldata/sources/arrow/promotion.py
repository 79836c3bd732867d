"""Type promotion for a column whose Arrow type differs between files."""

from collections.abc import Sequence
from typing import Any

lazy import pyarrow as pa


def promote_types(first: Any, second: Any) -> Any:
    """Return pyarrow's permissive promotion, extended to views and dictionaries. Raises `ArrowException` if none."""

    def unify_types(arrow_types: Sequence[Any]) -> Any:
        schemas = [pa.schema({"column": arrow_type}) for arrow_type in arrow_types]
        return pa.unify_schemas(schemas, promote_options="permissive")[0].type

    try:
        return unify_types([first, second])
    except pa.ArrowTypeError, pa.ArrowInvalid:
        return unify_types([_remove_encodings(first), _remove_encodings(second)])


def cast_losslessly(array: Any, arrow_type: Any) -> Any:
    """Cast one chunk in memory. Raises `ArrowException` if a value would change."""
    if array.type == arrow_type:
        return array
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), arrow_type)
    if str(array.type).count("decimal") > str(arrow_type).count("decimal"):  # A safe cast does not check this one.
        raise pa.ArrowInvalid("decimals would be rounded")
    array.validate(full=True)  # Cast kernels do not check offsets.
    return array.cast(arrow_type, safe=True)


def _remove_encodings(arrow_type: Any) -> Any:
    """Replace dictionaries and views, at any depth, by the plain types of their values."""
    if pa.types.is_dictionary(arrow_type):
        return _remove_encodings(arrow_type.value_type)
    if pa.types.is_struct(arrow_type):
        return pa.struct({member.name: _remove_encodings(member.type) for member in arrow_type})
    if pa.types.is_map(arrow_type):
        return pa.map_(_remove_encodings(arrow_type.key_type), _remove_encodings(arrow_type.item_type))
    if pa.types.is_fixed_size_list(arrow_type):
        return pa.list_(_remove_encodings(arrow_type.value_type), arrow_type.list_size)
    if pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type):
        return pa.large_list(_remove_encodings(arrow_type.value_type))
    return {"string_view": pa.large_string(), "binary_view": pa.large_binary()}.get(str(arrow_type), arrow_type)
