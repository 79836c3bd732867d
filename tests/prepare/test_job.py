from hypothesis import given
from hypothesis import strategies as st

from ocldata.prepare.job import Job
from ocldata.prepare.run import prepare_dataset
from tests.support.prepared import (
    write_files,
)


@given(st.lists(st.integers(0, 50), min_size=1, max_size=4), st.integers(1, 200))
def test_quotas_sum_to_limit_and_cover_each_split(sizes, limit):
    quotas = Job(None, None, None, limit, 0).compute_quotas(dict(enumerate(sizes)))
    assert sum(quotas.values()) == min(limit, sum(sizes))
    assert all(0 <= quotas[split] <= size for split, size in enumerate(sizes))
    assert all(quotas[split] for split in [split for split, size in enumerate(sizes) if size][:limit])


def test_missing_training_split_logs_warning(tmp_path, caplog):
    source = write_files(tmp_path / "in", {"val/a.mp4": b"clip"})
    assert prepare_dataset("folder", tmp_path / "out", source=source).counts == {"val": 1}
    assert "no training samples" in caplog.text
