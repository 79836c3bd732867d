"""ClevrTex and its variants: textured renders, each with a palette mask and a JSON description."""

import logging
from typing import NamedTuple

from ocldata.prepare.job import Job
from ocldata.prepare.listing import InputFile
from ocldata.prepare.writer import Sample

log = logging.getLogger(__name__)

BASE_URL = "https://thor.robots.ox.ac.uk/datasets/clevrtex"
IMAGE_COUNTS = {"full": 50_000, "pbg": 20_000, "vbg": 20_000, "grassbg": 20_000, "camo": 20_000, "outd": 10_000}


class _Scene(NamedTuple):
    number: int
    image: InputFile
    mask: InputFile
    description: InputFile | None


def get_split_sizes(variant: str) -> dict[str, int]:
    return {split: len(numbers) for split, numbers in _split_numbers(variant, IMAGE_COUNTS[variant]).items() if numbers}


def convert_dataset(variant: str, job: Job) -> None:
    parts = [f"_part{number}" for number in range(1, 6)] if variant == "full" else [""]
    urls = [f"{BASE_URL}/clevrtex_{variant}{part}.tar.gz" for part in parts]
    files = job.inputs.list_files(urls, archives=rf"clevrtex_{variant}(_part\d+)?\.(tar|tar\.gz|tgz)")
    images, masks, descriptions = (
        files.find_files(rf"CLEVRTEX_{variant}_(\d+){ending}") for ending in (r"\.png", r"_flat\.png", r"\.json")
    )
    if not images:
        raise files.create_missing_error(f"CLEVRTEX_{variant}_NNNNNN.png")
    for ending, found in {"_flat.png": masks, ".json": descriptions or images}.items():
        if missing := [digits for digits in images if digits not in found]:
            raise files.create_missing_error(f"CLEVRTEX_{variant}_{missing[0]}{ending}")
    scenes = [_Scene(int(name), images[name], masks[name], descriptions.get(name)) for name in sorted(images, key=int)]
    if (count := scenes[-1].number + 1) != IMAGE_COUNTS[variant] and variant != "outd":
        log.warning(
            f"The last image is number {count - 1:,}, not {IMAGE_COUNTS[variant] - 1:,}. The splits are fractions of "
            "that number, so they differ from the published ones."
        )
    splits = {
        split: [scene for scene in scenes if scene.number in numbers]
        for split, numbers in _split_numbers(variant, count).items()
    }
    job.write_samples(job.select_samples(splits), _convert_scene, holds_gil=True)


def _split_numbers(variant: str, count: int) -> dict[str, range]:
    """The out-of-distribution variant is a test set."""
    test_end, val_end = (count, count) if variant == "outd" else (count // 10, count // 5)
    return {"train": range(val_end, count), "val": range(test_end, val_end), "test": range(test_end)}


def _convert_scene(scene: _Scene) -> Sample:
    mask = scene.mask.read_mask(data := scene.image.read(), scene.image.location)
    description = {} if scene.description is None else {"scene.json": scene.description.read_json()}
    return {"__key__": str(scene.number), "image.png": data, "mask.npy.gz": mask, **description}
