"""Arrays that do not start at their buffers."""

import numpy as np
import pytest

from ocldata.sources.arrow import ArrowSource
from tests.support.tables import write_table

pa = pytest.importorskip("pyarrow")


def test_sliced_batches_give_their_own_rows(tmp_path, monkeypatch):
    texts = pa.array([None if number % 3 == 0 else str(number) for number in range(20)])
    numbers = pa.array(range(40)).slice(3)
    columns = {
        "number": numbers.slice(0, 20),
        "flag": [number % 3 == 0 for number in range(20)],
        "text": texts,
        "list": pa.ListArray.from_arrays(list(range(21)), numbers),
        "fixed": pa.FixedSizeListArray.from_arrays(numbers.slice(0, 20), 1),
        "struct": pa.StructArray.from_arrays([texts], ["text"]),
        "category": pa.DictionaryArray.from_arrays([0, 1] * 10, texts.slice(1)),
    }
    batch = pa.record_batch(columns)
    batches = [batch.slice(0, 5), batch.slice(5, 11), batch.slice(16)]
    write_table(tmp_path / "table.arrow", {"unused": [0]})
    monkeypatch.setattr("ocldata.sources.arrow.source.map_tables", lambda files: [batches])
    samples = list(ArrowSource(tmp_path / "table.arrow").read(np.arange(20), tuple(columns)))
    for field, expected in batch.to_pydict().items():
        assert [np.asarray(sample[field]).tolist() for sample in samples] == expected, field
