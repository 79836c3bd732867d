"""The webdataset loader, and the decoding and collation that it shares with litdata's.

Both skip unused members, decode with simplejpeg, stay in uint8 until collation and keep their workers.
"""

import gzip
import io
import random
from collections.abc import Iterable, Iterator
from functools import partial
from operator import methodcaller
from pathlib import Path

import numpy as np
import simplejpeg
import torch
import webdataset
from PIL import Image
from torch.utils.data import DataLoader

from .harness import Options
from .workloads import Workload

FRAMES_PER_CLIP = 9


def decode_member(sample: dict, member: str) -> torch.Tensor:
    if not isinstance(data := sample[member], bytes):
        return data
    data = gzip.decompress(data) if member.endswith(".gz") else data
    if member.endswith(".png"):
        return torch.from_numpy(np.array(Image.open(io.BytesIO(data)))[..., :3])
    return torch.from_numpy(simplejpeg.decode_jpeg(data) if member.endswith(".jpg") else np.load(io.BytesIO(data)))


def is_selected(sample: dict) -> bool:
    """The filter of CLEVR6."""
    return "visibility.npy.gz" not in sample or decode_member(sample, "visibility.npy.gz").sum() <= 7


def iterate_images(workload: Workload, samples: Iterable[dict]) -> Iterator[tuple[torch.Tensor, ...]]:
    """Channels-first images, each with its masks if the workload has them."""
    for sample in samples:
        pixels = decode_member(sample, workload.members[0])
        if workload.compose:
            yield (workload.compose(pixels.numpy()),)
            continue
        pixels = pixels.movedim(-1, -3)
        if pixels.ndim == 4:
            yield from ((pixels[frame],) for frame in random.sample(range(len(pixels)), FRAMES_PER_CLIP))
            continue
        for step in workload.steps:
            pixels = step(pixels)
        if "mask.npy.gz" in sample:
            # CLEVR's masks do not overlap, so they are one-hot once they are scaled to 0 and 1.
            masks = decode_member(sample, "mask.npy.gz")[None, :, 24:216, 64:256, 0]
            yield pixels, torch.nn.functional.interpolate(masks, 128, mode="nearest-exact")[0].clamp_(max=1)
        else:
            yield (pixels,)


def collate_images(samples: list[tuple[torch.Tensor, ...]]) -> list[torch.Tensor]:
    """Convert directly into the shared memory in which the batch leaves its worker."""
    batch = []
    for column in zip(*samples, strict=True):
        template = column[0].new_empty(0, dtype=torch.float32)
        storage = template.untyped_storage()._new_shared(4 * len(column) * column[0].numel())
        batch.append(template.set_(storage).view(len(column), *column[0].shape))
        for target, value in zip(batch[-1], column, strict=True):
            target.copy_(value)
    if samples[0][0].dtype == torch.uint8:
        batch[0].div_(127.5).sub_(1)
    return batch


def collate_tokens(samples: list[dict]) -> tuple[torch.Tensor, torch.Tensor]:
    ids = torch.nn.utils.rnn.pad_sequence([decode_member(sample, "input_ids.npy") for sample in samples], True)
    return ids, torch.tensor([int(sample["label.cls"]) for sample in samples])


def create_webdataset_loader(workload: Workload, options: Options, directory: Path, url: str = "") -> DataLoader:
    """Read the shards of `directory`, or stream them from its `url`."""
    shards = [f"{url or directory}/{path.name}" for path in sorted(directory.glob("*.tar"))]
    is_required = methodcaller("endswith", workload.members)
    samples = webdataset.WebDataset(shards, shardshuffle=len(shards), select_files=is_required, empty_check=False)
    decode = partial(iterate_images, workload)
    if workload.dataset == "movi_c":
        samples = samples.compose(decode).shuffle(1000)
    else:
        samples = samples.shuffle(4 * options.batch_size)
        samples = samples if workload.dataset == "tokens" else samples.select(is_selected).compose(decode)
    collate = collate_tokens if workload.dataset == "tokens" else collate_images
    return DataLoader(samples.batched(options.batch_size, collate), **options.peer_batching | {"batch_size": None})
