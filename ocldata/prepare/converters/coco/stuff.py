"""COCO-Stuff: one map of thing and stuff classes for each image."""

from dataclasses import replace

from ocldata.prepare.converters.coco.splits import ANNOTATED_SIZES, CocoImage, list_image_urls, write_images
from ocldata.prepare.job import Job
from ocldata.prepare.listing import FileListing
from ocldata.prepare.writer import Sample

ANNOTATIONS_URL = "http://calvin.inf.ed.ac.uk/wp-content/uploads/data/cocostuffdataset/stuffthingmaps_trainval2017.zip"


def convert_dataset(job: Job) -> None:
    files = job.inputs.list_files([ANNOTATIONS_URL, *list_image_urls(ANNOTATED_SIZES)])
    splits = {split: _find_images(files, split) for split in ANNOTATED_SIZES}
    if not any(splits.values()):
        raise files.create_missing_error("JPEG image in train2017 or val2017")
    write_images(job, splits, _convert_image)


def _find_images(files: FileListing, split: str) -> list[CocoImage]:
    images, masks = (files.find_files(rf"{split}2017/([^/]+)\.{extension}") for extension in ("jpe?g", "png"))
    if missing := [name for name in images if name not in masks]:
        raise files.create_missing_error(f"{split}2017/{missing[0]}.png, from stuffthingmaps_trainval2017.zip,")
    return [replace(CocoImage.from_file(file), mask_file=masks[name]) for name, file in images.items()]


def _convert_image(image: CocoImage) -> Sample:
    assert image.mask_file is not None
    mask = image.mask_file.read_mask(data := image.file.read(), image.file.location)
    return image.create_sample(data) | {"stuffthings_mask.npy.gz": mask}
