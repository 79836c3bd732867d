import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from ocldata.io import retries


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serve `directory` on loopback. Responses end after `bytes_per_response`, or at offset `available_bytes`."""
    monkeypatch.setattr(retries, "INITIAL_BACKOFF_SECONDS", 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    state = SimpleNamespace(
        directory=tmp_path / "served", ranges=True, bytes_per_response=2**30, available_bytes=2**30, starts=[]
    )
    state.directory.mkdir()

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            path = Path(self.translate_path(self.path))
            if not path.is_file():
                return super().do_GET() if state.lists else self.send_error(404)
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if state.ranges else 0
            if start >= state.available_bytes:
                return self.send_error(503)
            state.starts.append(start)
            data = path.read_bytes()
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(data) - start))
            self.send_header("ETag", str(hash(data)))
            self.end_headers()
            self.wfile.write(data[start : min(start + state.bytes_per_response, state.available_bytes)])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=state.directory)) as running:
        running.handle_error = lambda *_: None  # Clients hang up once they have enough.
        state.url, state.lists = f"http://127.0.0.1:{running.server_port}", True
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        running.shutdown()
