import numpy as np
import pytest

from ocldata import transforms as T
from ocldata.errors import ConfigError, SampleError

RENAME = T.Rename({"jpg": "image", "png": "image", "webp": "image"})


def test_rename_merges_alternative_fields():
    samples = [{"jpg": 1, "n": 0}, {"png": 2, "n": 0}, {"jpg": 3, "n": 0}]
    expected = [{"image": value, "n": 0} for value in (1, 2, 3)]
    assert list(RENAME.apply_batch(T.ColumnBatch.from_samples(samples), np.zeros(3, np.uint64))) == expected
    assert list(RENAME(samples)) == expected


def test_rename_swaps_and_select_keeps_the_key():
    samples = T.Rename({"a": "b", "b": "a"})([{"a": 1, "b": 2, "__key__": "k"}])
    assert list(T.Select("a")(samples)) == [{"a": 2, "__key__": "k"}]


@pytest.mark.parametrize(
    ("operator", "sample", "message"),
    [
        (RENAME, {"jpg": 1, "png": 2}, "overwrite"),
        (RENAME, {"gif": 1}, "none of the fields 'jpg', 'png', 'webp'"),
        (T.Rename({"a": "b"}), {"a": 1, "b": 2}, "overwrite"),
        (T.Rename({"a": "b"}), {"b": 2}, "'a' is missing"),
    ],
)
def test_rename_rejects_conflicting_or_missing_fields(operator, sample, message):
    with pytest.raises(SampleError, match=message):
        list(operator([sample]))


@pytest.mark.parametrize("operator_type", [T.Rename, T.DuplicateFields])
@pytest.mark.parametrize(("mapping", "message"), [({"image": ["a", "b"]}, "one field name"), ("image", "a mapping")])
def test_invalid_mapping_names_the_cause(operator_type, mapping, message):
    with pytest.raises(ConfigError, match=message):
        operator_type(mapping)
