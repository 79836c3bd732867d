"""`RemoteFile` against servers on loopback."""

import gzip
import random

import pytest

from ocldata.errors import DataError
from ocldata.io import retries
from ocldata.io.remote_file import RemoteFile
from tests.support.servers import Handler, serve

DATA = random.Random(0).randbytes(1000)


@pytest.fixture(autouse=True)
def disable_backoff(monkeypatch, tmp_path):
    monkeypatch.setattr(retries, "INITIAL_BACKOFF_SECONDS", 0)
    (tmp_path / "a").write_bytes(DATA)


def get_range_start(handler):
    return int(handler.headers.get("Range", "bytes=0-")[6:-1])


def test_the_range_in_the_response_overrides_the_requested_one(tmp_path):
    class AlignedRanges(Handler):
        def do_GET(self):
            start = get_range_start(self) // 100 * 100
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{start + 99}/1000")
            self.end_headers()
            self.wfile.write(DATA[start : start + 100])

    with serve(tmp_path) as server:
        server.RequestHandlerClass = AlignedRanges
        with RemoteFile(f"{server.url}/a") as file:
            assert (file.read(), file.seek(150), file.read()) == (DATA, 150, DATA[150:])


@pytest.mark.parametrize("has_length", [True, False])
def test_reading_progresses_when_every_connection_breaks(tmp_path, has_length):
    class ShortBodies(Handler):
        def do_GET(self):
            if (start := get_range_start(self)) >= len(DATA):
                return self.send_error(416)
            self.send_response(206 if start else 200)
            if has_length:
                self.send_header("Content-Length", str(len(DATA) - start))
            self.end_headers()
            self.wfile.write(DATA[start : start + 50])

    with serve(tmp_path) as server:
        server.RequestHandlerClass = ShortBodies
        with RemoteFile(f"{server.url}/a") as file:
            assert file.read() == DATA


@pytest.mark.parametrize("lengths", [True, False])
@pytest.mark.parametrize("encoding", ["identity", "gzip"])
def test_a_truncated_body_is_completed_without_range_support(tmp_path, lengths, encoding):
    if encoding == "gzip":
        (tmp_path / "a").write_bytes(gzip.compress(DATA))
    with serve(tmp_path, lambda method, path, count: None if count else "cut", lengths=lengths) as server:
        server.headers["Content-Encoding"] = encoding
        with RemoteFile(f"{server.url}/a") as file:
            assert file.read() == DATA


def test_two_versions_are_never_spliced(tmp_path):
    with serve(tmp_path, lambda *_: "cut") as server, RemoteFile(f"{server.url}/a") as file:
        (tmp_path / "a").write_bytes(DATA[::-1])
        with pytest.raises(DataError, match="changed on the server"):
            file.read()
