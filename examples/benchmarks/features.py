"""CPU milliseconds of a batch of cached 256 x 384 float16 features, without workers, against a copy of as many bytes.

The images are tiny. An epoch's first batch includes hashing the weights of a ViT-S.
"""

import io
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from ocldata import WebdatasetDataModule
from ocldata.transforms import ModelFeatures, Normalize

from .harness import Options, Row, measure_in_turns
from .joins import write_shard

ROUNDS = 15
TOKEN_COUNT, WIDTH = 256, 384


class BatchTimes(NamedTuple):
    first: float
    later: float


class Encoder(torch.nn.Module):
    """Has the modules and weights of a ViT-S, which are checked for edits, and skips their computation."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks = torch.nn.ModuleList(torch.nn.TransformerEncoderLayer(WIDTH, 6, 4 * WIDTH) for _ in range(12))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return images.flatten(1)[:, :TOKEN_COUNT, None] + torch.arange(WIDTH)


def time_batches(iterate_batches: Callable[[], Iterable]) -> BatchTimes:
    first, *later = 1000 * np.diff([time.process_time(), *(time.process_time() for _ in iterate_batches())])
    return BatchTimes(first, np.mean(later or first))


def measure_rows(options: Options) -> Iterator[Row]:
    Image.new("RGB", (16, 16)).save(jpeg := io.BytesIO(), "JPEG")
    shard = write_shard(options.root / "images.tar", options.samples, jpeg.getvalue())
    source = np.ones((options.samples // options.batch_size, options.batch_size, TOKEN_COUNT, WIDTH), np.float16)
    target = source[0].copy()
    epochs = {"Memory copy": lambda: (np.copyto(target, batch) for batch in source)}
    for name, features in {"Without features": None, "With cached features": ModelFeatures(Encoder())}.items():
        chain = {"a": Normalize(), "b": features}
        datamodule = WebdatasetDataModule(shard, batch_size=options.batch_size, train_transforms=chain, num_workers=0)
        epochs[name] = datamodule.train_dataloader().__iter__
        time_batches(epochs[name])  # Fills the cache.
    results = measure_in_turns(options.rounds, *(partial(time_batches, epoch) for epoch in epochs.values()))
    for name, times in zip(epochs, results, strict=True):
        yield {"Batch": name, "CPU ms": times.later, "First of an epoch, CPU ms": times.first}
