"""Samples per second to the GPU with 1 to 16 workers, and the share of an epoch that ResNet-18 waits for batches.

ResNet-18 trains in bfloat16 on COCO with `num_workers: auto`. "Slower by" compares a later epoch with the same steps
on one batch that stays on the GPU. Without a GPU this is a dry run, with one convolution as the model.
"""

import importlib.util
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import repeat
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torchvision

import ocldata
from ocldata import transforms

from .decoding import measure_decoding_rate
from .harness import Options, Row, time_loader, use_environment
from .shards import read_jpegs, write_shards
from .workloads import WORKLOADS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WORKER_COUNTS = (1, 2, 4, 8, 16)
TITLES = {name: workload.title for name, workload in WORKLOADS.items()} | {"coco_deit": "COCO, `deit`"}


def create_datamodule(name: str, decoder: str = "cpu", sample_count: int | None = None, **options: Any) -> Any:
    if name == "coco_deit":  # COCO has no labels, so every image gets 0.
        overrides = ["preprocessing=deit", "dataset.train_transforms.t99_mix.num_classes=1000", "dataset.fields=null"]
        datamodule = ocldata.load_datamodule("coco", [*overrides, *(f"dataset.{k}={v}" for k, v in options.items())])
        add_label = transforms.pure(lambda sample: sample | {"label": 0}, thread_safe=True)
        datamodule.train_transforms["t05_label"] = transforms.Map(add_label)
    else:
        datamodule = WORKLOADS[name].create_datamodule(**options)
    datamodule.train_subset = {"first": sample_count}
    datamodule.decode = {"image": "gpu"} if decoder == "gpu" else {}
    return SimpleNamespace(train_dataloader=partial(datamodule.train_dataloader, device=DEVICE), close=datamodule.close)


def create_training_step() -> Callable[[torch.Tensor], None]:
    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet18() if DEVICE == "cuda" else torch.nn.Conv2d(3, 4, 1, stride=56)
    optimizer = torch.optim.Adam(model.to(DEVICE, memory_format=torch.channels_last).parameters(), fused=True)

    def run_step(images: torch.Tensor) -> None:
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(images).logsumexp(1).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def train_epoch(batches: Iterable[dict], run_step: Callable) -> np.ndarray:
    """Return the seconds of the epoch, of waiting for all batches, and of waiting for the first."""
    waits, start = [], time.perf_counter()
    requested_at = start
    for batch in batches:
        waits.append(time.perf_counter() - requested_at)
        run_step(batch["image"])
        requested_at = time.perf_counter()
    torch.get_device_module(DEVICE).synchronize()
    return np.array([time.perf_counter() - start, sum(waits), waits[0]])


def measure_waiting(options: Options, name: str, decoder: str, cache: str, run_step: Callable) -> Row:
    batch_size = 4 * options.batch_size
    with use_environment(OCLDATA_CACHE=str(options.root / f"{name}-{decoder}-{cache}")):
        datamodule = create_datamodule(name, decoder, batch_size=batch_size, num_workers="auto", cache=cache)
        loader = datamodule.train_dataloader()
        resident = {"image": torch.rand(batch_size, 3, 224, 224, device=DEVICE)}
        train_epoch(repeat(resident, 5), run_step)
        resident_seconds = train_epoch(repeat(resident, len(loader)), run_step)[0]
        first = train_epoch(loader, run_step)
        later_epochs = [train_epoch(loader, run_step) for _ in range(options.rounds if cache == "auto" else 1)]
        seconds, waited, first_wait = np.median(later_epochs, axis=0)
        datamodule.close()
    return {
        "Data": TITLES[name],
        "Decoder": decoder,
        "Cache": cache,
        "First epoch": batch_size * len(loader) / first[0],
        "Waits, first, %": 100 * first[1] / first[0],
        "Later epochs": batch_size * len(loader) / seconds,
        "Waits, later, %": 100 * waited / seconds,
        "Of that, for the first batch": 100 * first_wait / seconds,
        "Slower by, %": 100 * (seconds / resident_seconds - 1),
    }


def measure_rows(options: Options) -> Iterator[Row]:
    if DEVICE == "cpu":
        options = replace(options, samples=2, batch_size=2, seconds=0)
    names = options.select_rows({name: name for name in TITLES}, ["clevr", "coco", "coco_random_crop", "coco_deit"])
    for name in {"coco", *names} - {"coco_deit"}:
        write_shards(options, WORKLOADS[name].dataset, factor=16)

    run_step = create_training_step()
    decoders = ["cpu", "gpu"] if DEVICE == "cuda" and importlib.util.find_spec("torchcodec") else ["cpu"]
    yield measure_waiting(options, "coco_deit", "cpu", "auto", run_step)
    yield measure_waiting(options, "coco", "cpu", "auto", run_step)
    for decoder in decoders:
        yield measure_waiting(options, "coco_deit", decoder, "off", run_step)

    worker_counts = [count for count in WORKER_COUNTS if count <= os.process_cpu_count()]
    for name in names:
        for count in worker_counts:  # The data grows with the workers, so that each first epoch takes seconds.
            batching = {"batch_size": options.batch_size, "num_workers": count}
            create = partial(create_datamodule, name, sample_count=count * options.samples, **batching)
            timing = time_loader(create, options.seconds)
            yield {"Data": TITLES[name], "Workers": str(count)} | timing.to_row()
    files = read_jpegs(options)
    for count in worker_counts:
        rate = measure_decoding_rate(files[: count * options.samples], count)
        yield {"Threads": str(count), "COCO, simplejpeg alone": rate}
