"""Images per second of COCO's random resized crops with `cache: off`, beside only decoding the whole images."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import simplejpeg

from .harness import Options, Row, measure_in_turns, time_call, time_loader
from .shards import read_jpegs
from .workloads import WORKLOADS

ROUNDS = 5


def measure_decoding_rate(files: list[bytes], thread_count: int) -> float:
    def decode_files(start: int) -> None:
        for file in files[start::thread_count]:
            simplejpeg.decode_jpeg(file, "RGB", fastdct=False, fastupsample=False)

    with ThreadPoolExecutor(thread_count) as pool:
        return len(files) / time_call(lambda: list(pool.map(decode_files, range(thread_count))))


def measure_rows(options: Options) -> Iterator[Row]:
    decode = partial(measure_decoding_rate, read_jpegs(options), options.workers)
    create = partial(WORKLOADS["coco_random_crop"].create_datamodule, cache="off", **options.batching)
    timing, rate = measure_in_turns(options.rounds, partial(time_loader, create, 0), decode)
    yield {"ocldata": timing.later_rate, "simplejpeg alone": rate, "Ratio": timing.later_rate / rate}
