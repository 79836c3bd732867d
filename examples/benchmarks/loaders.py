"""Samples per second in shuffled float32 batches, from files in the page cache.

ocldata's first epoch, with the cache off or filling it, includes indexing and starting workers. The peers are timed
after a warm-up epoch, on the same encoded images; litdata's conversion is not timed.
"""

import shutil
from collections.abc import Iterator
from functools import partial

from .harness import Options, Row, close_loader, measure_in_turns, measure_rate, time_loader
from .litdata_peer import convert_shards, create_litdata_loader
from .peers import create_webdataset_loader
from .shards import write_shards
from .workloads import WORKLOADS

ROUNDS = 1


def measure_rows(options: Options) -> Iterator[Row]:
    for workload in options.select_rows(WORKLOADS, (name for name in WORKLOADS if "torchvision" not in name)):
        chunks = convert_shards(workload, shards := write_shards(options, workload.dataset))
        peers = create_webdataset_loader(workload, options, shards), create_litdata_loader(workload, options, chunks)
        for peer in peers:
            measure_rate(peer)
        create = partial(workload.create_datamodule, **options.batching)
        uncached, cached, webdataset, litdata = measure_in_turns(
            options.rounds,
            partial(time_loader, partial(create, cache="off")),
            partial(time_loader, create, options.seconds),
            *(partial(measure_rate, peer, options.seconds) for peer in peers),
        )
        for peer in peers:
            close_loader(peer)
        shutil.rmtree(chunks)
        yield {
            "Workload": workload.title,
            "Cache off": uncached.first_rate,
            "First epoch": cached.first_rate,
            "Later epochs": cached.later_rate,
            "webdataset": webdataset,
            "litdata": litdata,
        }
