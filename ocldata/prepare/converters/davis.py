"""DAVIS 2017 at 480p, with its semi-supervised or its unsupervised annotations."""

from collections import defaultdict
from typing import NamedTuple

from ocldata.errors import MissingDataError
from ocldata.prepare.converters.clips import create_clip_sample
from ocldata.prepare.job import Job
from ocldata.prepare.listing import InputFile, read_split_names
from ocldata.prepare.writer import Sample
from ocldata.sources.directory.names import escape_key

BASE_URL = "https://data.vision.ee.ethz.ch/csergi/share/davis"
SIZES = {"train": 60, "val": 30}
_FRAME_RATE = 24


class _Frame(NamedTuple):
    image: InputFile
    mask: InputFile


def convert_dataset(job: Job, *, is_unsupervised: bool) -> None:
    files = job.inputs.list_files([f"{BASE_URL}/DAVIS-2017{'-Unsupervised' * is_unsupervised}-trainval-480p.zip"])
    mask_directory = f"Annotations{'_unsupervised' * is_unsupervised}/480p"
    masks = files.find_files(rf"{mask_directory}/([^/]+)/(\d+)\.png")
    if not masks and files.find_files(r"Annotations(_unsupervised|)/480p/([^/]+/\d+)\.png"):
        other_name = f"davis2017{'_unsupervised' * (not is_unsupervised)}"
        raise MissingDataError(
            f"There is no {mask_directory} in {files.location}. It fits `ocldata prepare {other_name}`."
        )
    images = defaultdict[str, dict[str, InputFile]](dict)
    for (sequence, number), file in files.find_files(r"JPEGImages/480p/([^/]+)/(\d+)\.jpg").items():
        images[sequence][number] = file
    if not (lists := files.find_files(r"ImageSets/2017/((?-i:train|val))\.txt")):
        raise files.create_missing_error("ImageSets/2017/train.txt or val.txt")

    def list_frames(sequence: str) -> list[_Frame]:
        if not (numbers := sorted(images[sequence], key=int)):
            raise files.create_missing_error(f"frame in JPEGImages/480p/{sequence}")
        if missing := [number for number in numbers if (sequence, number) not in masks]:
            raise files.create_missing_error(f"{mask_directory}/{sequence}/{missing[0]}.png")
        return [_Frame(images[sequence][number], masks[sequence, number]) for number in numbers]

    names = read_split_names(lists)
    splits = {split: [(sequence, list_frames(sequence)) for sequence in names.get(split, [])] for split in SIZES}
    job.write_samples(job.select_samples(splits), _convert_sequence)


def _convert_sequence(item: tuple[str, list[_Frame]]) -> Sample:
    name, frames = item
    return create_clip_sample(escape_key(name), _FRAME_RATE, map(_convert_frame, frames))


def _convert_frame(frame: _Frame) -> Sample:
    data = frame.image.read()
    return {"video.jpg": data, "mask.npy.gz": frame.mask.read_mask(data, frame.image.location)}
