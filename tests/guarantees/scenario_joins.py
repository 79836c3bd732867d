"""Shards joined with a CSV file and with other shards, and a dotted field."""

from ocldata import WebdatasetDataModule
from tests.support.tars import write_shards


def write_data(directory):
    write_shards(directory / "samples", [7, 8])
    write_shards(directory / "metadata", [20], lambda number: {"json": b'{"width": %d}' % (100 + number)})
    rows = "".join(f"{number}.jpg,{number % 3}\n" for number in reversed(range(15)))
    (directory / "labels.csv").write_text(f"file_name,label\n{rows}")


def create_joined(directory, **options):
    joins = [{"path": directory / "labels.csv", "key": "file_name"}, {"path": directory / "metadata"}]
    shards = directory / "samples"
    return WebdatasetDataModule(shards, shards, joins=joins, fields=["number", "label", "json.width"], **options)
