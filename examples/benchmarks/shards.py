"""The benchmarks' own shards: samples from `--data`, or a few generated ones, repeated to the required count."""

import io
import tempfile
from collections.abc import Iterator
from functools import cache
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import webdataset
from PIL import Image

from ocldata import ShardWriter
from ocldata.prepare.scenes import write_scenes
from ocldata.sources.codecs import encode

from .harness import Options
from .peers import decode_member

SHARD_COUNT = 16


def read_samples(directory: Path) -> Iterator[dict[str, bytes]]:
    paths = sorted(map(str, directory.glob("*.tar")))
    for sample in webdataset.WebDataset(paths, shardshuffle=False):
        yield {name: value for name, value in sample.items() if not name.startswith("__")}


def write_shards(options: Options, dataset: str, factor: float = 1) -> Path:
    """Write a training split of `factor` times the usual number of samples, unless it exists. Return its directory."""
    if (directory := options.root / dataset / "train").exists():
        return directory
    generate, size = DATASETS[dataset]
    count = max(int(options.samples * size * factor), options.batch_size)
    if options.data is None:
        generated = islice(generate(np.random.default_rng(0), min(count, 64)), count)
        samples = ({name: encode(name, value) for name, value in sample.items()} for sample in generated)
    elif any((options.data / dataset / "train").glob("*.tar")):
        samples = read_samples(options.data / dataset / "train")
    else:
        raise SystemExit(f"--data has no shards in {dataset}/train. Prepare them, or select other rows with --only.")
    with ShardWriter(directory, max_samples=-(-count // SHARD_COUNT)) as writer:
        for index, sample in enumerate(islice(cycle(samples), count)):
            writer.write(sample | {"__key__": str(index)})
    return directory


def read_jpegs(options: Options, factor: float = 1) -> list[bytes]:
    return [sample["image.jpg"] for sample in read_samples(write_shards(options, "coco2017", factor))]


@cache
def generate_scenes(count: int) -> list[dict[str, bytes]]:
    with tempfile.TemporaryDirectory() as directory:
        write_scenes(directory, {"train": count})
        return list(read_samples(Path(directory, "train")))


def generate_images(rng: np.random.Generator, count: int, size: tuple[int, int], std: int) -> Iterator[np.ndarray]:
    """Scenes with Gaussian noise, so that they compress about as photographs do."""
    for sample in generate_scenes(count):
        pixels = np.asarray(Image.fromarray(decode_member(sample, "image.npy.gz").numpy()).resize(size))
        yield (pixels + rng.normal(0, std, pixels.shape)).clip(0, 255).astype(np.uint8)


def generate_pngs(rng: np.random.Generator, count: int) -> Iterator[dict]:
    return ({"image.png": pixels} for pixels in generate_images(rng, count, (480, 320), std=1))


def generate_jpegs(rng: np.random.Generator, count: int) -> Iterator[dict]:
    for pixels in generate_images(rng, count, (640, 480), std=8):
        Image.fromarray(pixels).save(file := io.BytesIO(), "jpeg", quality=95)
        yield {"image.jpg": file.getvalue()}


def generate_clips(rng: np.random.Generator, count: int) -> Iterator[dict]:
    for pixels in generate_images(rng, count, (160, 160), std=2):
        yield {"video.npy.gz": np.stack([pixels[time : time + 128, time : time + 128] for time in range(24)])}


def generate_tokens(rng: np.random.Generator, count: int) -> Iterator[dict]:
    for length in rng.integers(16, 257, count):
        yield {"input_ids.npy": rng.integers(0, 30_000, length, np.int16), "label.cls": int(length) % 2}


# Each dataset's generator, and its sample count as a multiple of `--samples`.
DATASETS = {
    "clevr_with_masks": (lambda _, count: generate_scenes(count), 1),
    "clevr_png": (generate_pngs, 1),
    "coco2017": (generate_jpegs, 1),
    "movi_c": (generate_clips, 1 / 8),
    "tokens": (generate_tokens, 16),
}
