"""Real servers on loopback for tests of remote data."""

import hashlib
import html
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

from ocldata.io.cache_directory import CacheDirectory
from ocldata.io.storage import create_file_lock, get_cache_directory


class FileServer(ThreadingHTTPServer):
    """Serves a directory, with listings like Apache's.

    `faults(method, path, request_index)` is called for each request. Each method and path counts from 0.
    It returns None, an HTTP status, "drop" (close at once), "cut" (half the body), "flip" (one wrong byte)
    "stall" (half the body, then wait for `resume`) or {"to": address} (a redirect).
    """

    def __init__(self, directory, faults=None, etags=True, lengths=True):
        super().__init__(("127.0.0.1", 0), Handler)
        self.directory, self.faults, self.etags, self.lengths = directory, faults, etags, lengths
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.targets, self.headers = Counter(), [], {}
        self.error_headers = {}
        self.stalled, self.resume = threading.Event(), threading.Event()
        self.counter_lock = threading.Lock()

    request_queue_size = 64

    def count_downloads(self, suffix=".tar"):
        """The request_index of GET requests for each file."""
        requests = dict(self.requests)
        return {path: count for (method, path), count in requests.items() if method == "GET" and path.endswith(suffix)}


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        server, path = self.server, unquote(urlsplit(self.path).path).lstrip("/")
        with server.counter_lock:
            request_index = server.requests[self.command, path]
            server.requests[self.command, path] += 1
            server.targets.append(self.path)
            server.authorization = self.headers["Authorization"]
        fault = server.faults and server.faults(self.command, path, request_index)
        file = server.directory / path
        if fault == "drop":
            return
        if isinstance(fault, dict):
            self.send_response(302)
            self.send_header("Location", fault["to"])
            self.end_headers()
            return
        if isinstance(fault, int) or not file.exists():
            self.send_error(fault if isinstance(fault, int) else 404)
            return
        if file.is_dir():
            links = [*(html.escape(quote(child.name, "&")) for child in file.iterdir()), "?C=N;O=D", "#top", "../"]
            body = "".join(f'<a href="{link}">link</a>' for link in links).encode()
        else:
            body = file.read_bytes()
        self.send_response(200)
        is_page = file.is_dir() or file.suffix == ".html"
        self.send_header("Content-Type", "text/html" if is_page else "application/octet-stream")
        for header in server.headers.items():
            self.send_header(*header)
        if server.lengths:
            self.send_header("Content-Length", str(len(body)))
        if server.etags:
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.send_body(body, fault)

    do_GET = do_HEAD = do_POST = respond

    def send_response(self, code, message=None):
        super().send_response(code, message)
        for header in self.server.error_headers.items() if code >= 400 else ():
            self.send_header(*header)

    def send_body(self, body, fault):
        half = len(body) // 2
        self.wfile.write(body[:half])
        if fault == "stall":
            self.server.stalled.set()
            self.server.resume.wait()
        if fault != "cut":
            self.wfile.write(bytes([body[half] ^ (fault == "flip")]) + body[half + 1 :] if body else b"")

    def log_message(self, *_):
        pass


def fail_in_each_way(method, path, request_index):
    """Every file fails in each way once before it is served."""
    faults = ["drop", 503, "cut"] if method == "GET" else [503]
    return faults[request_index] if request_index < len(faults) else None


@contextmanager
def serve(directory, faults=None, **options):
    with FileServer(directory, faults, **options) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.resume.set()
            server.shutdown()


@contextmanager
def serve_s3():
    """moto's S3 server. Yields its URL, for AWS_ENDPOINT_URL."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    finally:
        server.stop()


def measure_downloads():
    """The size of the download cache, measured while nothing is evicted or reserved."""
    directory = get_cache_directory("downloads")
    with create_file_lock(directory / "budget"):
        return sum(entry.size for entry in CacheDirectory(directory).list_entries())
