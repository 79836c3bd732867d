"""The time that a join with a shuffled CSV file adds to start-up and to an epoch.

Start-up is measured on a shard with one empty member for each row, and epochs on JPEGs of two sizes. The two joined
fields are compared with no extra fields, and with the same two fields as members of the shard.
"""

import io
import tarfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from PIL import Image

from ocldata import WebdatasetDataModule
from ocldata.transforms import RandomCrop

from .harness import Options, Row, measure_in_turns, measure_rate, time_call

ROUNDS = 5
KEY_DIGITS = 9


def write_shard(path: Path, sample_count: int, image: bytes, other_members: Mapping[str, bytes] = frozendict()) -> Path:
    """Repeat one sample with consecutive keys. `tarfile` would take a minute for a million."""
    members = [create_member(suffix, payload) for suffix, payload in {"image.jpg": image, **other_members}.items()]
    with path.open("wb") as file:
        for start in range(0, sample_count, 10_000):
            keys = np.arange(start, min(start + 10_000, sample_count))
            file.write(np.hstack([repeat_member(member, keys) for member in members]))
        file.write(bytes(1024))
    return path


def create_member(suffix: str, payload: bytes) -> np.ndarray:
    header = tarfile.TarInfo(f"{0:0{KEY_DIGITS}d}.{suffix}")
    header.size = len(payload)
    return np.frombuffer(header.tobuf(tarfile.USTAR_FORMAT) + payload + bytes(-len(payload) % 512), np.uint8)


def repeat_member(member: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return a copy of `member` for each of `keys`, with the name and the checksum updated."""
    copies, digits = np.tile(member, (len(keys), 1)), keys[:, None] // 10 ** np.arange(KEY_DIGITS)[::-1] % 10
    checksums = int(member[148:154].tobytes(), 8) + digits.sum(axis=1, keepdims=True)
    copies[:, :KEY_DIGITS] = digits + ord("0")
    copies[:, 148:154] = checksums // 8 ** np.arange(6)[::-1] % 8 + ord("0")
    return copies


def write_table(path: Path, row_count: int) -> Path:
    rng = np.random.default_rng(0)
    names = [f"{key:0{KEY_DIGITS}d}.jpg" for key in rng.permutation(row_count).tolist()]
    columns = {"file_name": names, "label": rng.integers(1000, size=row_count), "score": rng.random(row_count)}
    pyarrow.csv.write_csv(pa.table(columns), path)
    return path


def time_startup(shard: Path, joins: list[dict] | None) -> float:
    return time_call(lambda: WebdatasetDataModule(shard, joins=joins, batch_size=1).train_dataloader())


def measure_rows(options: Options) -> Iterator[Row]:
    row_count = options.samples**2
    joins = [{"path": write_table(options.root / "labels.csv", row_count), "key": "file_name"}]
    shard = write_shard(options.root / "keys.tar", row_count, b"")
    time_startup(shard, None)  # Indexes the shard.
    baseline = time_startup(shard, None)
    for start in ("First, which converts the CSV", "Later"):
        yield {"Start": start, "Rows": f"{row_count:,}", "Added seconds": time_startup(shard, joins) - baseline}

    pixels = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    np.save(score := io.BytesIO(), np.float64(0.5))
    members, fields = {"label.cls": b"500", "score.npy": score.getvalue()}, ["label", "score"]
    for size, max_count in ((64, 8 * options.samples), (256, options.samples)):
        Image.fromarray(pixels).resize((size, size)).save(jpeg := io.BytesIO(), "JPEG")
        sample_count = min(max_count, row_count)
        shard = write_shard(options.root / f"{size}.tar", sample_count, jpeg.getvalue())
        labelled_shard = write_shard(options.root / f"{size}_labelled.tar", sample_count, jpeg.getvalue(), members)
        for cache in ("off", "auto"):
            crop = {"crop": RandomCrop(size * 7 // 8)}
            create = partial(WebdatasetDataModule, cache=cache, train_transforms=crop, **options.batching)
            datamodules = (
                create(shard),
                create(labelled_shard, fields=fields),
                create(shard, joins=joins, fields=fields),
            )
            measurements = [partial(measure_rate, one.train_dataloader(), options.seconds) for one in datamodules]
            plain, stored, joined = measure_in_turns(options.rounds, *measurements)
            for datamodule in datamodules:
                datamodule.close()
            yield {
                "Images": f"{size} x {size}",
                "Cache": cache,
                "Samples/s": plain,
                "With two stored fields": stored,
                "With two joined fields": joined,
                "Added to no fields, %": 100 * (plain / joined - 1),
                "Added to stored fields, %": 100 * (stored / joined - 1),
            }
