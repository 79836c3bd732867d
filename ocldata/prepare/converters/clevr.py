"""CLEVR v1.0 and CLEVRER: renders with a JSON description each, and no masks."""

from pathlib import PurePosixPath
from typing import Any

from ocldata.errors import DataError
from ocldata.prepare.job import Job
from ocldata.prepare.listing import FileListing, InputFile
from ocldata.prepare.writer import Sample

CLEVR_URL = "https://dl.fbaipublicfiles.com/clevr/CLEVR_v1.0.zip"
CLEVR_SIZES = {"train": 70_000, "val": 15_000, "test": 15_000}
CLEVRER_URL = "http://data.csail.mit.edu/clevrer"
CLEVRER_SIZES = {"train": 10_000, "validation": 5_000}


def convert_clevr_v1(job: Job) -> None:
    files = job.inputs.list_files([CLEVR_URL])
    splits = {split: _find_images(files, split) for split in CLEVR_SIZES}
    if not any(splits.values()):
        raise files.create_missing_error("images/train/CLEVR_train_NNNNNN.png")
    job.write_samples(job.select_samples(splits), _convert_image)


def _find_images(files: FileListing, split: str) -> list[tuple[InputFile, Any]]:
    images = files.find_files(rf"(CLEVR_{split}_\d+\.png)")
    scene_file = files.find_files(rf"CLEVR_{split}_scenes\.json").get(())
    if not (images and scene_file):
        return [(file, None) for file in images.values()]
    try:
        scenes = {scene["image_filename"]: scene for scene in scene_file.read_json()["scenes"]}
        return [(file, scenes[name]) for name, file in images.items()]
    except (KeyError, TypeError) as error:
        raise DataError(f"{scene_file.location} does not describe every image: {error} is missing.") from error


def _convert_image(item: tuple[InputFile, Any]) -> Sample:
    file, scene = item
    description = {} if scene is None else {"scene.json": scene}
    return {"__key__": PurePosixPath(file.name).stem, "image.png": file.read(), **description}


def convert_clevrer(job: Job) -> None:
    kinds = ("video", "annotation")
    urls = [f"{CLEVRER_URL}/{kind}s/{split}/{kind}_{split}.zip" for split in CLEVRER_SIZES for kind in kinds]
    files = job.inputs.list_files(urls)
    videos, annotations = files.find_files(r"video_(\d+)\.mp4"), files.find_files(r"annotation_(\d+)\.json")
    if not videos and len(files.entries) == 1 and files.entries[0].name.lower().endswith(".mp4"):
        videos = {"0": files.entries[0]}
    if not videos:
        raise files.create_missing_error("video_NNNNN.mp4")
    splits: dict[str, list[tuple[int, InputFile, InputFile | None]]] = {}
    first_number = 0
    for split, size in CLEVRER_SIZES.items():  # The test videos, which follow, have no annotations.
        numbers = sorted((number for number in videos if first_number <= int(number) < first_number + size), key=int)
        if annotations and (missing := [number for number in numbers if number not in annotations]):
            raise files.create_missing_error(f"annotation_{missing[0]}.json")
        splits[split] = [(int(number) - first_number, videos[number], annotations.get(number)) for number in numbers]
        first_number += size
    job.write_samples(job.select_samples(splits, val="validation"), _convert_video)


def _convert_video(item: tuple[int, InputFile, InputFile | None]) -> Sample:
    number, video, annotation = item
    description = {} if annotation is None else {"annotation.json": annotation.read_json()}
    return {"__key__": str(number), "video.mp4": video.read(), **description}
