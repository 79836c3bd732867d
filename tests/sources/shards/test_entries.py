"""Files of other formats, given as shards."""

import gzip
import io
import zipfile

import pytest

from ocldata.errors import DataError
from ocldata.sources.shards import ShardSource
from tests.support.tars import read_all, write_tar


def create_zip():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("0.txt", "text")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.csv", b"x,y\n1,2\n", "text, such as CSV"),
        ("a.csv", b"x,y\n1,2\n" * 500, "text, such as CSV"),
        ("a.json", b"{}", "text, such as CSV or JSON"),
        ("a.csv.gz", gzip.compress(b"x,y\n1,2\n"), "text, such as CSV"),
        ("a.parquet", b"PAR1" + bytes(600), "Parquet file.*ArrowDataModule"),
        ("a.arrow", b"ARROW1\0\0", "Arrow IPC file"),
        ("a.zip", create_zip(), "zip archive"),
        ("a.tar", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.tar", b"\n<!DOCTYPE html><p>Sign in", "HTML"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_names_the_actual_format(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(DataError, match=f"{name} is not a tar file but .*{cause}"):
        ShardSource(tmp_path / name)


def test_a_member_name_is_not_mistaken_for_a_signature(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("PAR1.cls", 1)])
    assert read_all(ShardSource(path)) == [{"__key__": "PAR1", "cls": 1}]
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(DataError, match="cut short"):
        ShardSource(path)
