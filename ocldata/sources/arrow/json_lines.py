"""JSON Lines files as record batches: one pass infers the schema, and a second converts to it."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from io import BufferedReader
from typing import Any, Literal

lazy import pyarrow as pa
lazy import pyarrow.compute as pc
lazy import pyarrow.json as arrow_json

from ocldata.sources.arrow.delimited import ERROR_KEY
from ocldata.sources.base import find_column

_BLOCK_BYTES = 2**24
_STRING_OR_NAN = re.compile(rb'("(?:[^"\\\n]++|\\.)*+")|NaN')
_JSON_FLOAT = re.compile(r"-?(?:0|[1-9][0-9]*)(?=[.eE])(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")

type _StringKind = Literal["integer", "float", "ambiguous", "text"]


def iterate_json_batches(open_stream: Callable[[], Any], text_columns: Collection[str]) -> Iterator[Any]:
    """Yield typed record batches. Raises `ValueError` for an invalid file.

    Args:
        open_stream: Opens the decompressed bytes.
        text_columns: The columns whose strings stay text even if all of them are numbers.
    """
    schemas = [pa.schema([])]
    large_integers: dict[str, int] = {}
    string_examples: dict[str, dict[_StringKind, str]] = {}
    for block, table in _iterate_tables(open_stream, schema=None):
        schemas.append(pa.schema(_replace_timestamps(pa.struct(table.schema))))
        large_integers |= _find_large_integers(block, table)
        for name in (one.name for one in schemas[-1] if one.type == pa.string()):
            if "text" not in (examples := string_examples.setdefault(name, {})):
                _add_string_examples(examples, table[name].cast(pa.string()))
    schema = pa.unify_schemas(schemas, promote_options="permissive")
    annotated = schema
    for name in string_examples.keys() - {find_column(name, schema.names) for name in text_columns}:
        annotated = annotated.set(schema.get_field_index(name), _infer_string_field(name, string_examples[name]))
    for name, value in large_integers.items():
        if schema.field(name).type == pa.float64():
            metadata = {ERROR_KEY: f"the integer {value} would be rounded to a float. Write the values as strings"}
            annotated = annotated.set(schema.get_field_index(name), schema.field(name).with_metadata(metadata))
    for _, table in _iterate_tables(open_stream, schema):
        for batch in filter(len, table.to_batches()):
            pairs = zip(batch.columns, annotated.types, strict=True)
            columns = [array if array.type == target else array.cast(target) for array, target in pairs]
            yield pa.record_batch(columns, schema=annotated)


def _iterate_tables(open_stream: Callable[[], Any], schema: Any) -> Iterator[Any]:
    line_count = 0
    with BufferedReader(open_stream()) as file:
        while block := file.read(_BLOCK_BYTES) + file.readline():
            if b"NaN" in block:  # Python's json module writes it, and pyarrow refuses it. A null float is read as NaN.
                block = _STRING_OR_NAN.sub(lambda match: match[1] or b"null", block)
            read_options = arrow_json.ReadOptions(use_threads=False, block_size=len(block) + 1)
            try:
                if block.decode("utf-8-sig").strip():  # The parser does not validate UTF-8.
                    parse_options = arrow_json.ParseOptions(schema)
                    yield block, arrow_json.read_json(pa.BufferReader(block), read_options, parse_options)
            except pa.ArrowInvalid as error:
                _check_lines(block, line_count + 1)
                raise ValueError(f"{error}. All values of a column need one type.") from error
            line_count += block.count(b"\n")


def _add_string_examples(examples: dict[_StringKind, str], column: Any) -> None:
    """Record the first string of each kind, until one is text."""
    for text in column.drop_null().unique().to_pylist():
        examples.setdefault(kind := _classify_string(text), text)
        if kind == "text":
            return


def _classify_string(text: str) -> _StringKind:
    """A number must round-trip. "007" and an id that float64 cannot hold are text; "1.10" and "1e5" are ambiguous."""
    with suppress(ValueError):
        if abs(value := float(text)) < 2**53 and text in (repr(value), str(int(value))):
            return "float" if text == repr(value) else "integer"
    return "ambiguous" if _JSON_FLOAT.fullmatch(text) else "text"


def _infer_string_field(name: str, examples: dict[_StringKind, str]) -> Any:
    if "text" in examples:
        return pa.field(name, pa.string())
    if "ambiguous" not in examples:
        return pa.field(name, pa.float64() if "float" in examples else pa.int64())
    message = (
        f"the string {examples['ambiguous']!r:.80} may be a number or text, and all others of the column are numeric."
        f" Write numbers without quotes, or read the column as text with decode: {{{name}: txt}}"
    )
    return pa.field(name, pa.string(), metadata={ERROR_KEY: message})


def _find_large_integers(block: bytes, table: Any) -> dict[str, int]:
    """Return, by column, an integer that float64 may not hold. pyarrow infers it beyond int64 and beside floats."""
    integers = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if column.type in (pa.int64(), pa.float64()) and (maximum := pc.max(pc.abs(column)).as_py() or 0) >= 2**53:
            rows = map(json.loads, filter(bytes.strip, block.splitlines()))
            values = [maximum] if type(maximum) is int else (row.get(name) for row in rows)
            if value := next((value for value in values if type(value) is int and abs(value) > 2**53), None):
                integers[name] = value
    return integers


def _check_lines(block: bytes, first_line_number: int) -> None:
    """Raise for the first line that is no JSON object or changes a column's type. pyarrow does not name it."""
    first_values: dict[str, tuple[int, Any]] = {}
    for number, line in enumerate(block.decode("utf-8-sig").split("\n"), first_line_number):
        try:
            row = json.loads(line, parse_constant=_refuse_constant) if line.strip() else {}
            if not isinstance(row, dict):
                raise ValueError(f"it is a {type(row).__name__}")
        except (ValueError, RecursionError) as error:
            cause = f"{getattr(error, 'msg', error)}: {line[:80]!r}"
            raise ValueError(f"line {number} is not a JSON object ({cause}). Write one object per line.") from error
        for name, value in row.items():
            first_number, first = first_values.get(name, (number, value))
            if value is not None:
                first_values[name] = first_number, first
                if type(value) is not type(first) and {type(value), type(first)} != {int, float}:
                    raise ValueError(
                        f"'{name}' is {value!r:.80} in line {number}, but {first!r:.80} in line {first_number}."
                        " All values of a column need one type; write an unknown value as null."
                    )


def _refuse_constant(name: str) -> None:
    raise ValueError(f"JSON has no {name}")


def _replace_timestamps(arrow_type: Any) -> Any:
    """pyarrow infers timestamps from strings such as "2024-01-02", which are strings in JSON."""
    if pa.types.is_struct(arrow_type):
        return pa.struct({member.name: _replace_timestamps(member.type) for member in arrow_type})
    if pa.types.is_list(arrow_type):
        return pa.list_(_replace_timestamps(arrow_type.value_type))
    return pa.string() if pa.types.is_timestamp(arrow_type) else arrow_type
