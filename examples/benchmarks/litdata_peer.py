"""The litdata loader. Its conversion, which is not timed, filters, drops unused members and decodes token arrays."""

import asyncio
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path
from urllib.request import urlopen

from litdata import StreamingDataLoader, StreamingDataset
from litdata.streaming import Cache
from litdata.streaming.downloader import Downloader, register_downloader
from litdata.streaming.resolver import Dir

from .harness import Options
from .peers import FRAMES_PER_CLIP, collate_images, collate_tokens, decode_member, is_selected, iterate_images
from .shards import SHARD_COUNT, read_samples
from .workloads import Workload


class HttpDownloader(Downloader):
    """litdata has downloaders only for object stores."""

    def download_file(self, remote_path: str, local_path: str) -> None:
        if not Path(local_path).exists():
            descriptor, partial_path = tempfile.mkstemp(dir=Path(local_path).parent)
            with urlopen(remote_path) as response, os.fdopen(descriptor, "wb") as file:
                shutil.copyfileobj(response, file, 2**20)
            self._publish_file(partial_path, local_path)

    async def adownload_file(self, remote_path: str, local_path: str) -> None:
        await asyncio.to_thread(self.download_file, remote_path, local_path)


register_downloader("http://", HttpDownloader, overwrite=True)


def convert_shards(workload: Workload, shards: Path) -> Path:
    """Write as many chunks as there are shards, beside those, and return their directory."""
    samples = ({name: sample[name] for name in workload.members} for sample in read_samples(shards))
    samples = [
        {name: value for name, value in sample.items() if name != "visibility.npy.gz"}
        for sample in filter(is_selected, samples)
    ]
    directory = Path(tempfile.mkdtemp(dir=shards.parent))
    writer = Cache(str(directory), chunk_size=-(-len(samples) // SHARD_COUNT))  # What `optimize` runs in each worker.
    for index, sample in enumerate(samples):
        if workload.dataset == "tokens":
            sample = {"input_ids.npy": decode_member(sample, "input_ids.npy"), "label.cls": int(sample["label.cls"])}
        writer[index] = sample
    writer.done()
    writer.merge()
    return directory


def decode_and_collate(workload: Workload, samples: list[dict]) -> list:
    return collate_images(list(iterate_images(workload, samples)))


def create_litdata_loader(workload: Workload, options: Options, directory: Path, url: str = "") -> StreamingDataLoader:
    """Map the chunks of `directory`, or download them from its `url` into $OCLDATA_CACHE."""
    dataset = StreamingDataset(
        Dir(url=url) if url else str(directory),
        cache_dir=f"{os.environ['OCLDATA_CACHE']}/litdata" if url else None,
        shuffle=True,
    )
    batching = options.peer_batching
    if workload.dataset == "movi_c":
        batching["batch_size"] = max(options.batch_size // FRAMES_PER_CLIP, 1)
    if workload.dataset == "tokens":
        return StreamingDataLoader(dataset, collate_fn=collate_tokens, **batching)
    # The batch is already in shared memory, so coalescing would only copy it.
    collate = partial(decode_and_collate, workload)
    return StreamingDataLoader(dataset, collate_fn=collate, shm_coalesce=False, **batching)
