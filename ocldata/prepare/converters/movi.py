"""Kubric's MOVi clips, as TensorFlow Datasets stores them."""

import io
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

from ocldata.errors import DataError
from ocldata.prepare.converters.records import find_numbered_files, read_all_records
from ocldata.prepare.job import Job
from ocldata.prepare.listing import FileListing
from ocldata.prepare.tfrecord import Example, Record
from ocldata.prepare.writer import Sample
from ocldata.sources.directory.holdout import is_held_out

BASE_URL = "https://storage.googleapis.com/kubric-public/tfds"
_PUBLISHED_SPLIT_NAMES = {"train": "train", "val": "validation", "test": "test"}
_APPROXIMATE_SIZES = {"train": 9_750, "val": 250, "test": 1_000}
_INFO_FILE_NAME = "dataset_info.json"


def convert_dataset(name: str, resolution: int, job: Job) -> None:
    files = _list_files(name, resolution, job)
    # A TensorFlow Datasets directory may hold both resolutions, with equal file names.
    if matching := [file for file in files.entries if f"/{resolution}x{resolution}/" in file.location]:
        files = FileListing(matching, files.location)
    found = {
        split: find_numbered_files(files, rf"{name}-{part}\.tfrecord") for split, part in _PUBLISHED_SPLIT_NAMES.items()
    }
    parts = {split: part_files for split, (part_files, _) in found.items() if part_files}
    if not parts:
        raise files.create_missing_error(f"{name}-train.tfrecord-00000-of-NNNNN")
    quotas = job.compute_quotas({split: _APPROXIMATE_SIZES[split] for split in parts})

    def iterate_items() -> Iterator[tuple[str, tuple[int, Record]]]:
        for split, part_files in parts.items():
            records = islice(read_all_records(part_files), quotas[split] if job.is_truncated else None)
            for number, record in enumerate(records):
                is_validation = split == "train" and "val" not in parts and is_held_out(number)
                yield "val" if is_validation else split, (number, record)

    job.write_samples(iterate_items(), partial(_convert_record, resolution), job.limit)
    job.is_truncated |= not (found["train"][1] and found["val"][1])


def _list_files(name: str, resolution: int, job: Job) -> FileListing:
    """A bucket cannot be listed over HTTP, so its files' names come from the description beside them."""
    directory = f"{BASE_URL}/{name}/{resolution}x{resolution}/1.0.0"
    files = job.inputs.list_files([f"{directory}/{_INFO_FILE_NAME}"])
    if [file.name for file in files.entries] != [_INFO_FILE_NAME]:
        return files
    try:
        counts = {split["name"]: len(split["shardLengths"]) for split in files.entries[0].read_json()["splits"]}
    except (KeyError, TypeError) as error:
        raise DataError(f"{files.entries[0].location} does not list each split's shardLengths.") from error
    suffixes = [f"{part}.tfrecord-{n:05d}-of-{count:05d}" for part, count in counts.items() for n in range(count)]
    return job.inputs.list_files([f"{directory}/{name}-{suffix}" for suffix in suffixes])


def _convert_record(resolution: int, item: tuple[int, Record]) -> Sample:
    number, record = item
    example = Example(record)
    video = _decode_frames(example, "video", np.uint8)
    if resolution == 256 and video.shape[1:3] == (128, 128):
        raise DataError(f"{example.location} has frames of 128 x 128. Pass the files of 256x256 as --source.")
    arrays = {"video": video, "segmentations": _decode_frames(example, "segmentations", np.uint8)}
    if "depth" in example:
        arrays["depth"] = _decode_frames(example, "depth", np.uint16)
    for flow in ("forward_flow", "backward_flow"):
        if flow in example:
            arrays[flow] = example.read_int64(flow, *video.shape[:3], 2).astype(np.uint16)
    if "instances/bboxes/ragged_flat_values" in example:
        arrays["bboxes"] = _read_boxes(example, len(video))
    sample = {f"{name}.npy.gz": values for name, values in arrays.items()}
    return {"__key__": f"{number:07d}", "metadata.json": _read_metadata(example), **sample}


def _decode_frames(example: Example, name: str, dtype: type[np.integer]) -> np.ndarray:
    pngs = example.read_strings(name)
    try:
        frames = [np.atleast_3d(np.asarray(Image.open(io.BytesIO(png), formats=["PNG"]))) for png in pngs]
        return np.stack(frames).astype(dtype, copy=False)
    except (OSError, ValueError) as error:
        raise DataError(f"'{name}' in {example.location} is not a list of equal PNG frames: {error}") from error


def _read_boxes(example: Example, frame_count: int) -> np.ndarray:
    """`[T,K,4]`, with zeros in the frames where an instance is hidden."""
    lengths = example.read_int64("instances/bboxes/ragged_row_lengths_0")
    visible_in = example.read_int64("instances/bbox_frames/ragged_flat_values", lengths.sum())
    boxes = np.zeros((frame_count, len(lengths), 4), np.float32)
    instances = np.arange(len(lengths)).repeat(lengths)
    boxes[visible_in, instances] = example.read_float32("instances/bboxes/ragged_flat_values", len(instances), 4)
    return boxes


def _read_metadata(example: Example) -> dict[str, Any]:
    readers = {
        "video_name": lambda feature: example.read_strings(feature)[0].decode(),
        **dict.fromkeys(
            ("num_instances", "num_frames", "height", "width"), lambda feature: example.read_int64(feature)[0]
        ),
        **dict.fromkeys(("depth_range", "forward_flow_range", "backward_flow_range"), example.read_float32),
    }
    return {name: read(f"metadata/{name}") for name, read in readers.items() if f"metadata/{name}" in example}
