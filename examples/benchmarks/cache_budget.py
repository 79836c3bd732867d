"""Samples per second from local shards whose cached samples would take four times `OCLDATA_CACHE_LIMIT`."""

from collections.abc import Iterator
from functools import partial

from .harness import Options, Row, compare_loaders, time_loader, use_environment
from .litdata_peer import convert_shards, create_litdata_loader
from .peers import create_webdataset_loader
from .shards import write_shards
from .workloads import WORKLOADS

ROUNDS = 1


def measure_rows(options: Options) -> Iterator[Row]:
    for workload in options.select_rows(WORKLOADS, ["coco", "coco_random_crop"]):
        chunks = convert_shards(workload, shards := write_shards(options, workload.dataset))
        loaders = {
            "ocldata": partial(workload.create_datamodule, **options.batching),
            "webdataset": partial(create_webdataset_loader, workload, options, shards),
            "litdata": partial(create_litdata_loader, workload, options, chunks),
        }
        time_loader(loaders["ocldata"], cache=(cache := chunks.with_suffix(".cache")))
        cache_bytes = sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())
        with use_environment(OCLDATA_CACHE_LIMIT=str(cache_bytes // 4)):
            yield from compare_loaders(workload.title, loaders, options)
