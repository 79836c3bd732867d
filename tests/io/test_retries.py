"""Which errors are retried, and after how long."""

import os
import subprocess
import sys
import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from ocldata.errors import DataError
from ocldata.io import retries
from ocldata.io.remote_file import RemoteFile
from ocldata.sources.shards import ShardSource
from tests.support.servers import serve
from tests.support.tars import write_shards


@pytest.fixture
def sleeps(monkeypatch):
    """The durations that retries would have slept."""
    durations = []
    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=durations.append, time=time.time))
    return durations


@pytest.mark.parametrize(("status", "as_date"), [(429, False), (503, True)])
def test_every_kind_of_request_waits_for_retry_after(tmp_path, sleeps, status, as_date):
    write_shards(tmp_path, [2])
    with serve(tmp_path, lambda method, path, count: None if count else status) as server:
        server.error_headers["Retry-After"] = formatdate(time.time() + 400, usegmt=True) if as_date else "400"
        assert len(ShardSource(f"{server.url}/*.tar")) == 2  # A listing, a HEAD and a GET.
        assert set(server.requests.values()) == {2}
        server.requests.clear()
        with RemoteFile(f"{server.url}/shard-000000.tar") as file:
            assert file.read() == (tmp_path / "shard-000000.tar").read_bytes()
    assert len(sleeps) == 4 and all(300 < duration < 401 for duration in sleeps)


@pytest.mark.parametrize(("value", "sleep_count"), [("86400", 0), ("400", 2), ("soon", 8), ("-5", 8)])
def test_retry_after_is_bounded_and_invalid_values_are_ignored(tmp_path, sleeps, value, sleep_count):
    with serve(tmp_path, lambda *_: 429) as server, pytest.raises(DataError, match=r"a\.bin.* answered 429"):
        server.error_headers["Retry-After"] = value
        RemoteFile(f"{server.url}/a.bin")
    assert len(sleeps) == sleep_count


def test_gcsfs_forbidden_error_is_permanent():
    def raise_forbidden():
        raise OSError("Forbidden: b/bucket/o/a.tar\nThe caller does not have storage.objects.get access")

    with pytest.raises(retries.RequestRefusedError):
        retries.call_with_retries(raise_forbidden, "gs://bucket/a.tar")


READ_FROM_HUB = """
import sys
from ocldata.errors import DataError
from ocldata.sources.shards import ShardSource
for url in sys.argv[1:]:
    try:
        ShardSource(url)
    except DataError as error:
        print(error)
"""


def test_status_401_from_hugging_face_is_not_retried(tmp_path):
    pytest.importorskip("huggingface_hub")
    urls = [f"hf://datasets/me/{path}" for path in ("private/a.tar", "private/*.tar", "gated/a.tar", "gated/*.tar")]
    (tmp_path / "api/datasets/me").mkdir(parents=True)
    (tmp_path / "api/datasets/me/gated").write_text('{"id": "me/gated"}')
    with serve(tmp_path, lambda method, path, _: None if path == "api/datasets/me/gated" else 401) as server:
        variables = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | variables
        output = subprocess.check_output([sys.executable, "-c", READ_FROM_HUB, *urls], env=environment, text=True)
    for url, line in zip(urls, output.splitlines(), strict=True):
        assert line.startswith(f"Cannot read {url}: the server answered 401") and "HF_TOKEN" in line
