"""Random windows of 6 frames from clips of 100 JPEG frames, as normalized floats: clips per second beside webdataset,
whose shards hold the same clips as uncompressed arrays. Then milliseconds on one thread, from the shard to uint8."""

import io
import random
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import webdataset
from PIL import Image
from torch.utils.data import DataLoader

from ocldata import ShardWriter, WebdatasetDataModule
from ocldata.sources.shards import ShardSource
from ocldata.transforms import DecodeRandomWindow, Normalize, VideoDecoder

from .harness import Options, Row, measure_in_turns, time_call, time_loader
from .peers import collate_images
from .shards import generate_images

CLIP_LENGTH, WINDOW_LENGTH, MAX_BATCH_SIZE, SHARD_COUNT = 100, 6, 8, 4
# Height and width, and the share of `--samples` that gives the number of clips.
SIZES = {"128": (128, 128, 1 / 8), "256": (256, 256, 1 / 16), "320x568": (320, 568, 1 / 32)}


def write_clips(root: Path, height: int, width: int, count: int) -> tuple[Path, Path]:
    """Return the directories of the shards of JPEG frames and of arrays. Each clip pans over a scene."""
    clips = []
    for scene in generate_images(np.random.default_rng(0), 4, (width + CLIP_LENGTH, height), std=4):
        video = np.stack([scene[:, time : time + width] for time in range(CLIP_LENGTH)])
        clips.append(
            ({f"video.{time:05d}.jpg": encode_jpeg(frame) for time, frame in enumerate(video)}, {"video.npy": video})
        )
    directories = root / f"{height}-frames", root / f"{height}-arrays"
    for directory, samples in zip(directories, zip(*clips, strict=True), strict=True):
        with ShardWriter(directory, max_samples=-(-count // SHARD_COUNT)) as writer:
            for index in range(count):
                writer.write(samples[index % len(samples)] | {"__key__": str(index)})
    return directories


def encode_jpeg(frame: np.ndarray) -> bytes:
    Image.fromarray(frame).save(file := io.BytesIO(), "jpeg", quality=90)
    return file.getvalue()


def select_window(sample: dict) -> tuple[torch.Tensor]:
    """Copies only the window out of the member's bytes, which `np.load` would copy whole."""
    np.lib.format.read_magic(header := io.BytesIO(sample["video.npy"]))
    shape, _, dtype = np.lib.format.read_array_header_1_0(header)
    video = np.frombuffer(sample["video.npy"], dtype, offset=header.tell()).reshape(shape)
    start = random.randrange(len(video) - WINDOW_LENGTH + 1)
    return (torch.tensor(video[start : start + WINDOW_LENGTH]).movedim(-1, -3),)


def create_webdataset_loader(directory: Path, options: Options, batch_size: int) -> DataLoader:
    shards = sorted(map(str, directory.glob("*.tar")))
    windows = webdataset.WebDataset(shards, shardshuffle=len(shards), empty_check=False).map(select_window)
    batches = windows.shuffle(4 * batch_size).batched(batch_size, collate_images)
    return DataLoader(batches, **options.peer_batching | {"batch_size": None})


def measure_decoding_time(source: ShardSource, transform: VideoDecoder | DecodeRandomWindow, count: int) -> float:
    """Return the mean milliseconds for one of `count` clips."""

    def decode_clips() -> None:
        for seed, sample in enumerate(source.read(rows, ("video",))):
            transform.apply(sample, seed)

    rows = np.arange(count) % len(source)
    return 1000 * time_call(decode_clips) / len(rows)


def measure_rows(options: Options) -> Iterator[Row]:
    batch_size, window = min(options.batch_size, MAX_BATCH_SIZE), DecodeRandomWindow(WINDOW_LENGTH, "video")
    for height, width, share in options.select_rows(SIZES):
        frames, arrays = write_clips(options.root, height, width, max(int(options.samples * share), batch_size))
        create = partial(
            WebdatasetDataModule,
            str(frames),
            batch_size=batch_size,
            num_workers=options.workers,
            train_transforms={"t10_decode": window, "t90_normalize": Normalize("video")},
        )
        source = ShardSource(str(frames))
        timing, peer_timing, window_time, clip_time = measure_in_turns(
            options.rounds,
            partial(time_loader, create, options.seconds),
            partial(time_loader, partial(create_webdataset_loader, arrays, options, batch_size), options.seconds),
            partial(measure_decoding_time, source, window, 80),
            partial(measure_decoding_time, source, VideoDecoder("video"), 8),
        )
        yield {
            "Frames": f"{height} x {width}",
            "ocldata": timing.later_rate,
            "webdataset": peer_timing.later_rate,
            "Ratio": timing.later_rate / peer_timing.later_rate,
            "Window, ms": window_time,
            "Clip, ms": clip_time,
            "Window / clip": window_time / clip_time,
        }
