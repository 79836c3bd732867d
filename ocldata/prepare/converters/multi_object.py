"""DeepMind's multi-object datasets: CLEVR, CATER, Tetrominoes, Multi-dSprites and Objects Room."""

import random
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain, islice

import numpy as np

from ocldata.errors import DataError
from ocldata.prepare.converters.records import find_numbered_files, read_all_records
from ocldata.prepare.job import Job
from ocldata.prepare.tfrecord import Example, Record
from ocldata.prepare.writer import Sample
from ocldata.sources.directory.holdout import is_held_out

BASE_URL = "https://storage.googleapis.com/multi-object-datasets"
CLEVR_SIZES = {"test": 15_000, "train": 70_000, "val": 15_000}
MILLION_SIZES = {"test": 150_000, "train": 700_000, "val": 150_000}
CATER_SIZES = {"train": 35_427, "val": 3_937, "test": 17_100}
_MULTI_DSPRITES_PATH = "multi_dsprites/multi_dsprites_colored_on_grayscale.tfrecords"
_OCLF_SPLIT_SEED = 837452923

Arrays = dict[str, np.ndarray]
NumberedRecord = tuple[int, Record]


def _read_clevr_arrays(example: Example) -> Arrays:
    return {
        "image": example.read_uint8("image", 240, 320, 3),
        "mask": example.read_uint8("mask", 11, 240, 320, 1),
        "pixel_coords": example.read_float32("pixel_coords", 11, 3),
        **{name: example.read_float32(name, 11) for name in ("x", "y", "z", "rotation", "visibility")},
        **{name: example.read_uint8(name, 11) for name in ("size", "material", "shape", "color")},
    }


def _read_cater_arrays(example: Example) -> Arrays:
    return {
        "image": example.read_uint8("image", 33, 64, 64, 3),
        "mask": example.read_uint8("mask", 33, 11, 64, 64, 1),
        "camera_matrix": example.read_float32("camera_matrix", 33, 4, 4),
        "object_positions": example.read_float32("object_positions", 11, 33, 3).transpose(1, 0, 2),
    }


def _read_tetrominoes_arrays(example: Example) -> Arrays:
    return {
        "image": example.read_uint8("image", 35, 35, 3),
        "mask": example.read_uint8("mask", 4, 35, 35, 1),
        "color": example.read_float32("color", 4, 3),
        **{name: example.read_float32(name, 4) for name in ("x", "y", "shape", "visibility")},
    }


def _read_multi_dsprites_arrays(example: Example) -> Arrays:
    """The three variants differ in their numbers of channels and entities."""
    image, entity_count = example.read_uint8("image", 64, 64, -1), len(example.read_float32("visibility"))
    scalar_names = ("x", "y", "shape", "visibility", "orientation", "scale")
    return {
        "image": image,
        "mask": example.read_uint8("mask", 64, 64, entity_count, 1).transpose(2, 0, 1, 3),
        "color": example.read_float32("color", entity_count, image.shape[2]),
        **{name: example.read_float32(name, entity_count) for name in scalar_names},
    }


def _read_objects_room_arrays(example: Example) -> Arrays:
    return {"image": example.read_uint8("image", 64, 64, 3), "mask": example.read_uint8("mask", 7, 64, 64, 1)}


# The path under `BASE_URL`, the split sizes and the reader of each dataset that is published as one file.
SINGLE_FILE_DATASETS = {
    "clevr": ("clevr_with_masks/clevr_with_masks_train.tfrecords", CLEVR_SIZES, _read_clevr_arrays),
    "tetrominoes": ("tetrominoes/tetrominoes_train.tfrecords", MILLION_SIZES, _read_tetrominoes_arrays),
    "multi_dsprites": (_MULTI_DSPRITES_PATH, MILLION_SIZES, _read_multi_dsprites_arrays),
    "objects_room": ("objects_room/objects_room_train.tfrecords", MILLION_SIZES, _read_objects_room_arrays),
}


def _convert_record(read_arrays: Callable[[Example], Arrays], item: NumberedRecord) -> Sample:
    number, record = item
    members = {f"{name}.npy.gz": values for name, values in read_arrays(Example(record)).items()}
    return {"__key__": str(number), **members}


def convert_single_file(name: str, job: Job) -> None:
    path, sizes, read_arrays = SINGLE_FILE_DATASETS[name]
    files = job.inputs.list_files([f"{BASE_URL}/{path}"])
    file_name = path.rpartition("/")[2]
    found = files.find_files(re.escape(file_name)) or files.find_files(r"[^/]*\.tfrecords?(?:\.gz)?")
    if not found and len(files.entries) != 1:
        raise files.create_missing_error(file_name)
    limit = sum(job.compute_quotas(sizes).values())
    items = _split_as_oclf(read_all_records([*found.values()] or files.entries), sizes, limit)
    # CLEVR's records are so large that compressing them, which releases the GIL, is nearly all of the work.
    job.write_samples(items, partial(_convert_record, read_arrays), limit, holds_gil=name != "clevr")


def convert_cater(job: Job) -> None:
    stem = "cater_with_masks_{}.tfrecords".format
    names = [f"{stem(part)}-{number:05d}-of-00100" for part in ("train", "test") for number in range(100)]
    files = job.inputs.list_files([f"{BASE_URL}/cater_with_masks/{name}" for name in names])
    (train, _), (test, _) = (find_numbered_files(files, re.escape(stem(part))) for part in ("train", "test"))
    if not train:
        raise files.create_missing_error(names[0])
    quotas = job.compute_quotas(CATER_SIZES | ({} if test else {"test": 0}))
    sizes = {split: CATER_SIZES[split] for split in ("train", "val")}
    test_records = islice(enumerate(read_all_records(test)), quotas["test"] if job.is_truncated else None)
    items = chain(
        _split_as_oclf(read_all_records(train), sizes, quotas["train"] + quotas["val"]),
        (("test", record) for record in test_records),
    )
    job.write_samples(items, partial(_convert_record, _read_cater_arrays), sum(quotas.values()))


def compute_oclf_splits(sizes: Mapping[str, int]) -> list[str]:
    """The split of each record: OCLF shuffles the records' numbers and cuts them in the order of the splits' names."""
    shuffled = list(range(sum(sizes.values())))
    random.Random(_OCLF_SPLIT_SEED).shuffle(shuffled)
    splits, numbers = [""] * len(shuffled), iter(shuffled)
    for split in sorted(sizes):
        for number in islice(numbers, sizes[split]):
            splits[number] = split
    return splits


def _split_as_oclf(
    records: Iterator[Record], sizes: Mapping[str, int], limit: int
) -> Iterator[tuple[str, NumberedRecord]]:
    """Up to `limit` records, each in the split that it has in the whole dataset. Train and val get theirs first."""
    splits = compute_oclf_splits(sizes)
    first_indices = [splits.index("train"), splits.index("val")]
    numbered = enumerate(records)
    head = list(islice(numbered, max(first_indices) + 1))
    if len(head) <= max(first_indices):  # The file ends before both have a record.
        splits[: len(head)] = ["val" if is_held_out(number) else "train" for number, _ in head]
    elif limit < len(head):
        prioritized = [head[index] for index in first_indices] + [item for item in head if item[0] not in first_indices]
        head = sorted(prioritized[:limit])
    # The whole dataset is read to its end, which checks the stream's trailer.
    for number, record in islice(chain(head, numbered), limit if limit < len(splits) else None):
        if number >= len(splits):
            raise DataError(f"The published dataset has {len(splits):,} records, but there is a {record.location}.")
        yield splits[number], (number, record)
