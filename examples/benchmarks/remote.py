"""Samples per second from 16 shards on a loopback HTTP server that delays each response by 30 ms.

Bandwidth is not limited. ocldata and litdata start with empty caches and keep what they download; webdataset streams
each epoch. litdata, which has no HTTP support, gets a minimal downloader.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import IO

from ocldata.sources.shards.published import publish_index

from .harness import Options, Row, compare_loaders
from .litdata_peer import convert_shards, create_litdata_loader
from .peers import create_webdataset_loader
from .shards import write_shards
from .workloads import WORKLOADS, Workload

ROUNDS = 1
LATENCY_SECONDS = 0.03


class DelayedHandler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def send_head(self) -> IO | None:
        time.sleep(LATENCY_SECONDS)
        return super().send_head()

    def copyfile(self, source: IO, _: IO) -> None:
        with suppress(ConnectionError):
            self.connection.sendfile(source)

    def log_message(self, *_: object) -> None:
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128  # With the default of 5, concurrent connections wait a second for a retransmission.


@contextmanager
def serve_directory(directory: Path) -> Iterator[str]:
    with Server(("127.0.0.1", 0), partial(DelayedHandler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def prepare_loaders(workload: Workload, options: Options, url: str) -> dict[str, Callable]:
    """Write the workload's files below `options.root`, which `url` serves, and return each loader's constructor."""
    chunks = convert_shards(workload, shards := write_shards(options, workload.dataset))
    paths = sorted(shards.glob("*.tar"))
    (indexed := chunks.with_suffix(".indexed")).mkdir()
    for path in paths:
        (indexed / path.name).hardlink_to(path)
    publish_index(indexed)

    def get_url(directory: Path) -> str:
        return f"{url}/{directory.relative_to(options.root)}"

    def create_datamodule(directory: Path) -> object:
        pattern = f"{get_url(directory)}/shard-{{000000..{len(paths) - 1:06}}}.tar"
        return workload.create_datamodule(pattern, **options.batching)

    return {
        "ocldata, published indexes": partial(create_datamodule, indexed),
        "ocldata, no indexes": partial(create_datamodule, shards),
        "webdataset": partial(create_webdataset_loader, workload, options, shards, get_url(shards)),
        "litdata": partial(create_litdata_loader, workload, options, chunks, get_url(chunks)),
    }


def measure_rows(options: Options) -> Iterator[Row]:
    with serve_directory(options.root) as url:
        for workload in options.select_rows(WORKLOADS, ["clevr", "coco", "tokens"]):
            yield from compare_loaders(workload.title, prepare_loaders(workload, options, url), options)
