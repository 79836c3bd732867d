"""CSV and TSV files as record batches: one pass infers each column's type, and a second converts to it."""

import csv
import io
import math
import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

lazy import pyarrow as pa
lazy import pyarrow.compute as pc
lazy import pyarrow.csv as arrow_csv

from ocldata.sources.base import find_column

ERROR_KEY = b"ocldata.error"
"""In a column's metadata: why its text is ambiguous. It is raised only if the column is read."""

_SAMPLED_ROWS = 32
_BLOCK_BYTES = 2**24
_NULLS = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None"]
_DECIMAL = r"[-+]?(?:(?:0|[1-9]\d*)(?:POINT\d*)?|POINT\d+)(?:[eE][-+]?\d+)?|(?i:[-+]?(?:inf|infinity|nan))"
_DIGIT_MASK = bytes.maketrans(b"23456789", b"1" * 8)  # `_PATTERNS` do not distinguish these digits.
_PATTERNS = {
    "integer": r"0|[-+]?[1-9]\d*|-0",
    "digits": r"\d+",
    "point": _DECIMAL.replace("POINT", r"\."),
    "comma": _DECIMAL.replace("POINT", ","),
    "boolean": "(?i:true|false)",
    # Values that are equally valid with a decimal mark and with a thousands separator: 1.234 and 1,234.
    "grouped": r"[-+]?(?:\d+|[1-9]\d{0,2}[.,]\d{3})",
    "formatted": r"[-+\x{2212}(]?\p{Sc}?(?:\pN+|\pN{1,3}(?:[.,'\pZ]\pN{3})+)(?:[.,]\pN+)?(?:[eE][-+]?\d+)?[-)]?",
}


def iterate_csv_batches(open_stream: Callable[[], Any], delimiter: str, text_columns: Collection[str]) -> Iterator[Any]:
    """Yield typed record batches. Raises `ValueError` for a file that is invalid or ambiguous.

    Args:
        open_stream: Opens the decompressed bytes.
        delimiter: The delimiter that the file's extension implies. It is used if no other fits better.
        text_columns: The columns whose type is not inferred.
    """
    dialect = _detect_dialect(open_stream, delimiter)
    text_columns = {find_column(name, dialect.names) for name in text_columns}
    profiles = [_ColumnProfile(name, name in text_columns) for name in dialect.names]
    for columns in _iterate_text_columns(open_stream, dialect):
        for profile, column in zip(profiles, columns, strict=True):
            profile.add_values(column)
    if not profiles or not profiles[0].row_count:
        return
    profiles[0].name = profiles[0].name or "Unnamed: 0" * bool(profiles[0].value_count)  # The index, as in pandas.
    for index, profile in enumerate(profiles):
        if not profile.name and profile.value_count:
            raise ValueError(f"column {index + 1} has values but no name in the header. {dialect.describe_header()}")
    named = {index: profile for index, profile in enumerate(profiles) if profile.name}
    schema = pa.schema([profile.infer_field(dialect.delimiter) for profile in named.values()])
    totals: dict[str, float] = {one.name: 0 for one in schema if one.type in (pa.int64(), pa.float64())}
    for columns in _iterate_text_columns(open_stream, dialect):
        arrays = [_convert_column(columns[index], one.type) for index, one in zip(named, schema, strict=True)]
        yield (batch := pa.record_batch(arrays, schema=schema))
        totals = {name: total + (batch[name].sum().as_py() or 0) for name, total in totals.items()}
    last_row = batch.slice(len(batch) - 1).to_pylist()[0]
    is_sum = any(total and math.isclose(total, 2 * (last_row[name] or 0)) for name, total in totals.items())
    if is_sum and re.fullmatch(r"(?i)(grand )?totals?:?", label := columns[0][-1].as_py()):
        raise ValueError(f"the last row, {label!r}, is the sum of the other rows. Delete it.")


@dataclass
class _Dialect:
    delimiter: str
    header: list[str]
    skipped_line_count: int
    has_quotes: bool

    @property
    def names(self) -> list[str]:
        return [name.strip() for name in self.header]

    def describe_header(self) -> str:
        header = self.delimiter.join(self.header)[:80]
        return f"The header is {header!r}. If that is a title or a comment, delete the lines above the column names."


def _detect_dialect(open_stream: Callable[[], Any], default_delimiter: str) -> _Dialect:
    with io.TextIOWrapper(open_stream(), "utf-8-sig", newline="") as file:
        lines = list(islice(file, _SAMPLED_ROWS))
    declared = re.fullmatch(r"sep=(.)\s*", lines[0]) if lines else None  # Excel's declaration of the delimiter.
    start = next((i for i in range(bool(declared), len(lines)) if lines[i].strip(",;| \t\r\n")), len(lines))

    def score_delimiter(delimiter: str) -> tuple[bool, ...]:
        widths = [len(row) for row in csv.reader(lines[start:], delimiter=delimiter) if row] or [1]
        is_split = sum(width > 1 for width in widths) * 2 > len(widths)
        return widths[0] > 1 and len(set(widths)) == 1, widths[0] > 1, is_split, delimiter == default_delimiter

    previous_limit = csv.field_size_limit(2**31 - 1)
    try:
        delimiter = declared[1] if declared else max(",;\t|", key=score_delimiter)
        has_quotes = _check_quotes(open_stream, delimiter)
        reader = csv.reader(lines[start:], delimiter=delimiter, quotechar='"' if has_quotes else None)
        dialect = _Dialect(delimiter, next(reader, []), start, has_quotes)
    finally:
        csv.field_size_limit(previous_limit)
    for name, count in Counter(filter(None, dialect.names)).items():
        if count > 1:
            raise ValueError(f"{count} columns are named {name!r}. {dialect.describe_header()}")
    return dialect


def _check_quotes(open_stream: Callable[[], Any], delimiter: str) -> bool:
    """Return whether quotes enclose values. After an unclosed one, pyarrow reads the rest of the file as one value."""
    other = f"[^{re.escape(delimiter)}\r\n]"
    quoted_values = re.compile(f'(?:[^"]*+(?<!{other})(?:"[^"]*+")++(?!{other}))*+[^"]*+')
    with io.TextIOWrapper(open_stream(), "utf-8-sig", newline="") as file:
        while quoted_values.fullmatch(block := file.read(_BLOCK_BYTES) + file.readline()):
            if not block:
                return True
    # The slower parser also accepts a quote inside an unquoted value, and a value that spans two blocks.
    with io.TextIOWrapper(open_stream(), "utf-8-sig", newline="") as file:
        try:
            deque(reader := csv.reader(file, delimiter=delimiter, strict=True), maxlen=0)
        except csv.Error as error:
            if delimiter == "\t":  # Many TSV files have no quoting, so that a quote is an ordinary character.
                return False
            raise ValueError(
                f"a quote is unbalanced in or before line {reader.line_num} ({error})."
                ' Quote the whole value, and write a quote inside it as "".'
            ) from error
    return True


def _iterate_text_columns(open_stream: Callable[[], Any], dialect: _Dialect) -> Iterator[list[Any]]:
    """Yield the columns of each block as strings, without the rows whose values are all empty."""
    if not dialect.header:
        return
    invalid_rows = []

    def handle_invalid_row(row: Any) -> str:
        if not row.text.strip(f"{dialect.delimiter} \t"):
            return "skip"
        invalid_rows.append(row)
        return "error"

    names = list(map(str, range(len(dialect.header))))
    read_options = arrow_csv.ReadOptions(
        use_threads=False,
        block_size=_BLOCK_BYTES,
        column_names=names,
        skip_rows=dialect.skipped_line_count,
        skip_rows_after_names=1,
    )
    parse_options = arrow_csv.ParseOptions(
        delimiter=dialect.delimiter,
        quote_char=dialect.has_quotes and '"',
        newlines_in_values=True,
        invalid_row_handler=handle_invalid_row,
    )
    convert_options = arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    try:
        with open_stream() as stream:
            for batch in arrow_csv.open_csv(stream, read_options, parse_options, convert_options):
                columns = batch.columns
                if dialect.names != dialect.header:  # The writer pads values with spaces, as it does the names.
                    if any(pc.match_substring_regex(column, '^ +"').true_count for column in columns):
                        raise ValueError("a value has a space before its opening quote. Delete the spaces.")
                    columns = list(map(pc.utf8_trim_whitespace, columns))
                is_used = pa.repeat(False, len(batch))
                for column in columns:
                    is_used = pc.or_(is_used, pc.not_equal(column, ""))
                if is_used.true_count:
                    yield [column.filter(is_used) for column in columns]
    except pa.ArrowInvalid as error:
        for row in invalid_rows:
            raise ValueError(
                f"row {row.number} has {row.actual_columns} values, but the header has {row.expected_columns}:"
                f" {row.text[:80]!r}. A value that contains {dialect.delimiter!r} needs quotes."
                f" {dialect.describe_header()}"
            ) from error
        raise


@dataclass
class _ColumnProfile:
    """For each of `_PATTERNS`, the number of a column's non-null values that match it, and the first that does not."""

    name: str
    is_text: bool
    row_count: int = 0
    value_count: int = 0
    exceeds_int64: bool = False
    match_counts: Counter[str] = field(default_factory=Counter)
    mismatches: dict[str, tuple[int, str]] = field(default_factory=dict)

    def add_values(self, column: Any) -> None:
        first_row, self.row_count = self.row_count + 1, self.row_count + len(column)
        if self.is_text:
            return
        masked = _mask_digits(column)
        distinct, counts = masked.value_counts().flatten()
        values = _normalize_values(distinct)
        self.value_count += counts.filter(values.is_valid()).sum().as_py() or 0
        for kind, pattern in _PATTERNS.items():
            matches = pc.match_substring_regex(values, f"^(?:{pattern})$")
            self.match_counts[kind] += counts.filter(matches).sum().as_py() or 0
            if matches.false_count and kind not in self.mismatches:
                index = masked.index(distinct[matches.index(False).as_py()]).as_py()
                self.mismatches[kind] = first_row + index, pc.utf8_trim_whitespace(column[index]).as_py()
        if "integer" not in self.mismatches:
            try:
                _convert_column(column, pa.int64())
            except pa.ArrowInvalid:
                self.exceeds_int64 = True

    def infer_field(self, delimiter: str) -> Any:
        """Return the Arrow field. Integers with leading zeros or beyond int64 are identifiers, and stay text."""
        mismatches = self.mismatches
        if self.is_text or not self.value_count:
            return pa.field(self.name, pa.string() if self.is_text else pa.null())
        if "integer" not in mismatches or "digits" not in mismatches:
            return pa.field(self.name, pa.string() if self.exceeds_int64 or "integer" in mismatches else pa.int64())
        if "boolean" not in mismatches:
            return pa.field(self.name, pa.bool_())
        if delimiter == ";" and "grouped" not in mismatches:
            kind, problem = "integer", "may have a decimal mark or a thousands separator"
        elif "point" not in mismatches or (delimiter == ";" and "comma" not in mismatches):
            return pa.field(self.name, pa.float64())
        elif 2 * max(self.match_counts[kind] for kind in ("point", "comma", "formatted")) > self.value_count:
            kind = max(("point", "comma")[: 1 + (delimiter == ";")], key=self.match_counts.__getitem__)
            problem = "is not a plain number, but most values of the column are numeric"
        else:
            return pa.field(self.name, pa.string())
        row, value = mismatches[kind]
        message = (
            f"{value[:80]!r} in data row {row} {problem}. Write numbers as 1234.5 in a comma-separated file, and"
            f" leave unknown ones empty; or read the column as text with decode: {{{self.name}: txt}}"
        )
        return pa.field(self.name, pa.string(), metadata={ERROR_KEY: message})


def _mask_digits(column: Any) -> Any:
    """Apply `_DIGIT_MASK`, after which a column of numbers has few distinct values."""
    *buffers, text = column.buffers()
    masked = pa.py_buffer(text.to_pybytes().translate(_DIGIT_MASK))
    return pa.Array.from_buffers(column.type, len(column), [*buffers, masked], offset=column.offset)


def _normalize_values(column: Any) -> Any:
    """Trim whitespace, and replace the spellings of a missing number by null."""
    values = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.is_in(values, pa.array(_NULLS)), None, values)


def _convert_column(column: Any, arrow_type: Any) -> Any:
    """Convert strings to the type that their `_ColumnProfile` inferred."""
    if arrow_type == pa.string():
        return column
    if arrow_type == pa.null():
        return pa.nulls(len(column))
    column = pc.replace_substring(column, ",", ".")
    with suppress(pa.ArrowInvalid):  # Most columns have no nulls, padding or plus signs.
        return column.cast(arrow_type)
    return pc.utf8_ltrim(_normalize_values(column), "+").cast(arrow_type)
