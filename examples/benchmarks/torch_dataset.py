"""Samples per second of later epochs of `TorchDataModule`, beside a DataLoader with persistent workers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch.utils.data import DataLoader, TensorDataset

from ocldata import TorchDataModule

from .directory import create_image_folder, write_class_directories
from .harness import Options, Row, measure_in_turns, time_loader


class BatchedDataset(TensorDataset):
    def __getitems__(self, indices: list[int]) -> list[tuple]:
        return list(zip(*(tensor[indices] for tensor in self.tensors), strict=True))


class NoisyDataset(TensorDataset):
    def __getitem__(self, index: int) -> tuple:
        features, label = super().__getitem__(index)
        return features + torch.randn_like(features), label


def measure_rows(options: Options) -> Iterator[Row]:
    tensors = torch.rand(32 * options.samples, 64), torch.arange(32 * options.samples)
    images = create_image_folder(write_class_directories(options, 1 / 2), "Random resized crop, flip")
    for title, dataset, factor in [
        ("`TensorDataset`", TensorDataset(*tensors), 1),
        ("`TensorDataset`", TensorDataset(*tensors), 8),
        ("With `__getitems__`", BatchedDataset(*tensors), 4),
        ("With random noise", NoisyDataset(*tensors), 4),
        ("`ImageFolder`, random resized crop", images, 1),
    ]:
        scaled = replace(options, batch_size=factor * options.batch_size)
        creators = (
            partial(TorchDataModule, dataset, field_names=["input", "label"], **scaled.batching),
            partial(DataLoader, dataset, shuffle=True, drop_last=True, **scaled.peer_batching),
        )
        timings = measure_in_turns(options.rounds, *(partial(time_loader, one, options.seconds) for one in creators))
        own, peer = (timing.later_rate for timing in timings)
        row = {"Dataset": title, "Batch": str(scaled.batch_size)}
        yield row | {"ocldata": own, "DataLoader": peer, "Ratio": own / peer}
