"""Lidar sweeps in SemanticKITTI's format: a `.bin` file of points and a `.label` file of their classes."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from ocldata.errors import DataError
from ocldata.prepare.job import Job
from ocldata.prepare.listing import FileListing, InputFile
from ocldata.prepare.writer import Sample
from ocldata.sources.directory.names import SPLITS, escape_key

SIZES = {"train": 19_130, "val": 4_071, "test": 20_351}
COLUMN_COUNT = 4
_OTHER_COLUMN_COUNTS = (3, 5, 6, 7, 8)
_INSPECTED_SWEEP_COUNT = 16


class Sweep(NamedTuple):
    name: str
    points: InputFile
    labels: InputFile | None


def convert_dataset(job: Job) -> None:
    files = job.inputs.list_files(archives=r"data_odometry_(velodyne|labels)\.zip")
    splits = _find_sequence_sweeps(files) or _find_other_sweeps(files)
    if not (sweeps := [sweep for split_sweeps in splits.values() for sweep in split_sweeps]):
        raise files.create_missing_error(".bin file")
    annotated = splits["train"] + splits["val"]
    if any(sweep.labels for sweep in annotated):
        if unlabeled := [sweep for sweep in annotated if sweep.labels is None]:
            raise files.create_missing_error(f".label file for {unlabeled[0].points.name}")
    elif job.options.columns is None:  # Labels would verify the point count.
        _check_column_count([sweep.points for sweep in sweeps[:_INSPECTED_SWEEP_COUNT]])
    if job.options.columns:
        job.overrides = [f"model.in_channels={job.options.columns}"]
    job.write_samples(job.select_samples(splits), partial(_convert_sweep, job.options.columns or COLUMN_COUNT))


def _find_sequence_sweeps(files: FileListing) -> dict[str, list[Sweep]] | None:
    """The official splits: sequence 08 is val, the others up to 10 are train, and the later ones are test."""
    sweeps = files.find_files(r"(\d\d)/velodyne/([^/]+)\.bin")
    labels = files.find_files(r"(\d\d)/labels/([^/]+)\.label")
    splits: dict[str, list[Sweep]] = {split: [] for split in SPLITS}
    for (sequence, name), points in sweeps.items():
        split = "val" if sequence == "08" else "train" if int(sequence) <= 10 else "test"
        splits[split].append(Sweep(f"{sequence}_{name}", points, labels.get((sequence, name))))
    return splits if sweeps else None


def _find_other_sweeps(files: FileListing) -> dict[str, list[Sweep]]:
    splits: dict[str, list[Sweep]] = {split: [] for split in SPLITS}
    for split, listing in files.group_by_split(r".*\.(bin|label)").items():
        labels = listing.find_files(r"([^/]+)\.label")
        splits[split or "train"] = [
            Sweep(f"{split}/{name}" if split else name, points, labels.get(name))
            for name, points in listing.find_files(r"([^/]+)\.bin").items()
        ]
    return splits


def _check_column_count(files: list[InputFile]) -> None:
    """A `.bin` file has no header. Refuse if its size also fits other rows, unless column 4 is KITTI's remission."""
    arrays = [np.frombuffer(data, "<f4", len(data) // 4) for data in map(InputFile.read, files)]
    common_divisor = math.gcd(*map(len, arrays))
    has_remission = all(((values[3::4] >= 0) & (values[3::4] <= 1)).all() for values in arrays)
    if not has_remission and (counts := [count for count in _OTHER_COLUMN_COUNTS if common_divisor % count == 0]):
        raise DataError(
            f"{files[0].location} does not hold KITTI's rows of x, y, z and a remission from 0 to 1, and its size also "
            f"fits {' or '.join(map(str, counts))} columns. Pass --columns N (nuScenes has 5)."
        )


def _convert_sweep(column_count: int, sweep: Sweep) -> Sample:
    data, hint = sweep.points.read(), "If the column count is different, pass --columns N."
    if len(data) % (4 * column_count):
        raise DataError(f"{sweep.points.location} has {len(data):,} bytes, not rows of {column_count} float32. {hint}")
    points = np.frombuffer(data, "<f4").reshape(-1, column_count)
    sample = {"__key__": escape_key(sweep.name), "points.npy": points}
    if sweep.labels is None:
        return sample
    if len(data := sweep.labels.read()) != 4 * len(points):
        raise DataError(
            f"{sweep.labels.location} has {len(data):,} bytes, but the {len(points):,} points of {sweep.points.name} "
            f"need four each. {hint}"
        )
    return sample | {"labels.npy": np.frombuffer(data, "<u2")[::2]}  # The upper 16 bits are the instance id.
