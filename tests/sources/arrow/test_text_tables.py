"""CSV and JSON Lines files as tables."""

import json
import math
import re

import pandas as pd
import pyarrow as pa
import pytest

from ocldata.errors import DataError, SampleError
from ocldata.sources.arrow import ArrowSource, delimited, json_lines
from tests.support.tables import convert_to_builtin, read_all, write_table

ROWS = [
    {"__key__": "007", "label": 1, "score": 0.5, "text": "NA", "day": "2024-01-02", "valid": True},
    {"__key__": "7", "label": -2, "score": 3.0, "text": 'é, "b"\nc', "day": "2024-01-03", "valid": False},
]
CSV = '__key__,label,score,text,day,valid\n007,1,0.5,NA,2024-01-02,true\n7,-2,3,"é, ""b""\nc",2024-01-03,FALSE\n'
SEMICOLONS = CSV.replace(",", ";").replace("é;", "é,")
JSON_LINES = "".join(f"{json.dumps(row)}\n" for row in ROWS)


def read_text(path, text, **options):
    with pa.output_stream(path) as stream:  # Compresses by extension.
        stream.write(text if isinstance(text, bytes) else text.encode())
    return convert_to_builtin(read_all(path, **options))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("plain.csv", CSV),
        ("upper.CSV", CSV.rstrip()),
        ("compressed.csv.gz", CSV),
        ("tabs.tsv.zst", SEMICOLONS.replace(";", "\t")),
        ("windows.csv", "\ufeff" + CSV.replace("e\n", "e\r\n").replace("d\n", "d\r\n")),
        ("decimal_commas.csv", "sep=;\n" + SEMICOLONS.replace("0.5", "0,5")),
        ("empty_rows.csv", "\n,,,,,\n" + CSV.replace("true\n", "true\n\n,,,,,\n  \n")),
        ("empty_column.csv", CSV.replace("valid", "valid,").replace("true", "true,").replace("FALSE", "FALSE,")),
        ("padded.csv", CSV.replace("valid", "valid ").replace("007,1,", "007 , 1, ")),
        ("upper_case_key.csv", CSV.replace("__key__", "__KEY__").replace("\n007,", '\n"007",')),
        ("plain.jsonl", JSON_LINES),
        ("quoted.jsonl", re.sub(r": (-?[\d.]+)", r': "\1"', JSON_LINES)),
        ("windows.ndjson.bz2", "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n")),
    ],
)
def test_dialects_give_the_same_rows(tmp_path, name, text):
    assert repr(read_text(tmp_path / name, text)) == repr(ROWS)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "Report\n\na;b\n1;2\n3;4\n", "has 2 values, but the header has 1.*'Report'. If that is a title"),
        ("a.csv", "Report,,\na,b,c\n1,2,3\n", "column 2 has values but no name.*title"),
        ("a.csv", "a,b\n1,2\n3,4,5\n", "row 3 has 3 values"),
        ("a.csv", "a,a\n1,2\n", "2 columns are named 'a'"),
        ("a.csv", 'a,b\n1,"x\n2,y\n', "quote is unbalanced"),
        ("a.csv", 'a,b\n1,x"\n2,"y\n', "quote is unbalanced"),
        ("a.csv", 'a,b\n1,"x"y\n', "quote is unbalanced in or before line 2"),
        ("a.csv", 'a, b\n1, "x"\n', "space before its opening quote"),
        ("a.csv", "a\n1\n2\n3kg\n", r"'3kg' in data row 3 is not a plain number.*decode: \{a: txt\}"),
        ("a.csv", 'a\n"1,5"\n"2,5"\n', "'1,5' in data row 1 is not a plain number"),
        ("a.csv", "a;b\n1.234;x\n12;y\n", "'1.234' in data row 1 may have a decimal mark or a thousands separator"),
        ("a.csv", "a,b\nx,1\ny,2\nTotal,3\n", "'Total', is the sum"),
        ("a.csv", "a\né\n".encode("cp1252"), "is not UTF-8"),
        ("a.csv", "a\n1\n".encode("utf-16"), "is not UTF-8"),
        ("a.csv", "a,b\n", "no rows"),
        ("a.csv", "", "no rows"),
        ("a.jsonl", '{"a": 1}\n{"a": 2,}\n', "line 2 is not a JSON object"),
        ("a.json", '[{"a": 1}]', "line 1 is not a JSON object"),
        ("a.jsonl", '{"a": 1}\n{"a": "2"}\n', "'a' is '2' in line 2, but 1 in line 1"),
        ("a.jsonl", '{"a": Infinity}\n', "line 1 .*JSON has no Infinity"),
        ("a.jsonl", '{"a": 18446744073709551615}\n', "18446744073709551615 would be rounded"),
        ("a.jsonl", b'{"a": "\xe9"}\n', "is not UTF-8"),
    ],
)
def test_invalid_or_ambiguous_files_name_the_cause(tmp_path, name, text, message):
    with pytest.raises(DataError, match=message):
        read_text(tmp_path / name, text)


def test_identifiers_and_declared_columns_stay_text(tmp_path):
    text = 'id\tzip\thash\tversion\tquote\n1.10\t007\t99999999999999999999\t1.10\t"a" b\n1.1\t12\t1\t2\tc\n'
    first, _ = read_text(tmp_path / "a.tsv", text, key="id", decode={"version": "txt"})
    assert first == {"__key__": "1.10", "zip": "007", "hash": "9" * 20, "version": "1.10", "quote": '"a" b'}
    assert read_all(tmp_path / "a.tsv")[0]["version"] == 1.1


def test_json_strings_are_numbers_only_if_the_whole_column_is(tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "_BLOCK_BYTES", 1)
    columns = {"ID": ["1", "2", "3"], "zip": ["1", "2", "03"], "answer": ["1", "2", "no"], "flag": ["true"] * 3}
    columns |= {"day": ["1", "2", "2024-01-02"], "version": ["1.1", "1", "2"], "label": ["1", "2", "3"]}
    text = pd.DataFrame(columns).to_json(orient="records", lines=True)
    rows = read_text(tmp_path / "a.jsonl", text, key="id", decode={"version": "txt"})
    assert pd.DataFrame(rows).to_dict("list") == {"__key__": columns.pop("ID"), **columns, "label": [1, 2, 3]}


@pytest.mark.parametrize(
    "text", ["007", "01.5", "1.2.3", "+1", "-0", " 1", "1_0", "\u0661", "", "None", "nan", str(2**53 + 1)]
)
def test_json_strings_stay_text_unless_they_round_trip(tmp_path, text):
    frame = pd.DataFrame({"text": ["1", text, "2"], "number": ["-3", "1e-05", "0.1"]})
    rows = read_text(tmp_path / "a.jsonl", frame.to_json(orient="records", lines=True))
    assert [(row["text"], row["number"]) for row in rows] == [("1", -3), (text, 1e-5), ("2", 0.1)]


@pytest.mark.parametrize("text", ["12.50", "1e3", "-2.5E-3", "0.00001"])
def test_quoted_decimals_that_do_not_round_trip_are_ambiguous(tmp_path, monkeypatch, text):
    monkeypatch.setattr(json_lines, "_BLOCK_BYTES", 1)
    frame = pd.DataFrame({"price": ["1", text, "2.5"], "answer": ["1", text, "no"]})
    lines = frame.to_json(orient="records", lines=True)
    with pytest.raises(DataError, match=rf"'price' of .*'{text}' may be a number or text.*decode: \{{price: txt\}}"):
        read_text(tmp_path / "a.jsonl", lines)
    rows = read_text(tmp_path / "a.jsonl", lines, decode={"price": "txt"})
    pd.testing.assert_frame_equal(pd.DataFrame(rows).drop(columns="__key__"), frame)


@pytest.mark.parametrize(("suffix", "template"), [("csv", "zip\n%s\n"), ("jsonl", '{"zip": "%s"}\n')])
@pytest.mark.parametrize("values", [["123", "007"], ["007", "123"]])
def test_files_whose_inferred_types_differ_name_the_option(tmp_path, suffix, template, values):
    for name, value in zip("ab", values, strict=True):
        (tmp_path / f"{name}.{suffix}").write_text(template % value)
    with pytest.raises(DataError, match=rf"b.{suffix}.*inferred for each file.*decode: \{{zip: txt\}}"):
        read_all(tmp_path / f"*.{suffix}")
    assert [row["zip"] for row in read_all(tmp_path / f"*.{suffix}", decode={"zip": "txt"})] == values


def test_text_and_whole_floats_equal_pandas(tmp_path):
    rows = read_text(tmp_path / "a.csv", "label,text\n1.0, a \n2.0,e\u0301\xa0b\n")
    pd.testing.assert_frame_equal(pd.DataFrame(rows).drop(columns="__key__"), pd.read_csv(tmp_path / "a.csv"))


def test_nulls_and_unused_ambiguous_columns(tmp_path):
    (path := tmp_path / "a.csv").write_text("count,score,text,mixed\n1,0.5,a,1\n2,1,b,2\n,n/a,,x\n")
    source = ArrowSource(path)
    (row,) = source.read([2], ("score", "text"))
    assert math.isnan(row["score"])
    assert row["text"] == ""
    with pytest.raises(SampleError, match="row 2, column 'count': it holds a null"):
        list(source.read([2], ("count",)))


def test_json_lines_accept_the_nan_that_python_writes(tmp_path):
    rows = [{"__key__": "a", "text": 'a " NaN', "score": math.nan}, {"__key__": "b", "text": "NaN", "score": 0.5}]
    assert repr(read_text(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows)))) == repr(rows)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_types_are_inferred_from_all_blocks(tmp_path, monkeypatch, name):
    for module in (delimited, json_lines):
        monkeypatch.setattr(module, "_BLOCK_BYTES", 256)
    frame = pd.DataFrame({"value": pd.Series([*range(300), 0.5], dtype=object), "text": ["a\nb"] * 301})
    text = frame.to_csv(index=False) if name == "a.csv" else frame.to_json(orient="records", lines=True)
    expected = [{"__key__": str(row), **values} for row, values in enumerate(frame.to_dict("records"))]
    assert read_text(tmp_path / name, text) == expected


def test_a_directory_prefers_binary_tables_and_class_labels_give_class_names(tmp_path):
    (tmp_path / "statistics.csv").write_text("count\n1\n")
    assert ArrowSource(tmp_path).fields == ("count",)
    features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["cat", "dog"]}}}}
    write_table(tmp_path / "0.arrow", pa.table({"label": [1]}, metadata={"huggingface": json.dumps(features)}))
    source = ArrowSource(tmp_path)
    assert (source.fields, source.class_names) == (("label",), ("cat", "dog"))
