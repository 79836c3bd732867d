"""COCO panoptic: every thing and stuff segment of an image is an instance."""

from pathlib import PurePosixPath

import numpy as np

from ocldata.errors import DataError
from ocldata.prepare.converters.coco.annotations import (
    add_parse_context,
    create_instance_fields,
    get_entries,
    pair_annotations,
    parse_instance,
    parse_integer,
    shrink_annotation,
)
from ocldata.prepare.converters.coco.splits import (
    ANNOTATED_SIZES,
    BASE_URL,
    CocoImage,
    list_image_urls,
    parse_images,
    write_images,
)
from ocldata.prepare.job import Job
from ocldata.prepare.listing import FileListing, InputFile
from ocldata.prepare.writer import Sample
from ocldata.sources.codecs import decoder
from ocldata.sources.codecs.orientation import apply_orientation
from ocldata.sources.directory.alignment import get_annotation_orientation

ANNOTATIONS_URL = f"{BASE_URL}/annotations/panoptic_annotations_trainval2017.zip"


def convert_dataset(job: Job) -> None:
    urls = [ANNOTATIONS_URL, *list_image_urls(ANNOTATED_SIZES)]
    files = job.inputs.list_files(urls, archives=r"panoptic_(train|val)\d*\.zip")
    splits = {split: _find_images(files, split) for split in ANNOTATED_SIZES}
    if not any(splits.values()):
        raise files.create_missing_error("panoptic_val2017.json with the images in val2017, or the same for train2017,")
    write_images(job, splits, _convert_image)


def _find_images(files: FileListing, split: str) -> list[CocoImage]:
    # The published archive annotates train and val, also if only one of them was downloaded.
    if not (image_files := files.find_files(rf"{split}(?:2017)?/([^/]+\.jpe?g)")):
        return []
    if (file := files.find_files(rf"panoptic_{split}(?:2017)?\.json").get(())) is None:
        raise files.create_missing_error(f"panoptic_{split}2017.json")
    content = file.read_json(object_hook=shrink_annotation)
    mask_files = files.find_files(rf"panoptic_{split}(?:2017)?/([^/]+\.png)")
    with add_parse_context(file.location):
        images = parse_images(content, file, list(image_files.values()))
        for image, entry in pair_annotations(content, "image_id", images, file.location):
            if image.annotations:
                raise ValueError(f"image {image.id} has two annotations")
            image.annotations.add_entry(entry)
            name = PurePosixPath(image.annotations.load_entries()[0]["file_name"]).name
            if name not in mask_files:
                raise files.create_missing_error(f"panoptic_{split}2017/{name}")
            image.mask_file = mask_files[name]
    return list(images.values())


def _convert_image(image: CocoImage) -> Sample:
    if image.mask_file is None:
        raise DataError(f"{image.annotation_location} has no annotation for image {image.id}.")
    sample, ids = image.create_sample(data := image.file.read()), _read_segment_ids(image.mask_file)
    orientation = get_annotation_orientation(data, image.file.location, ids.shape[:2])
    with add_parse_context(f"{image.annotation_location}, image {image.id}"):
        segments = get_entries(image.annotations.load_entries()[0], "segments_info")
        segment_ids = np.array([parse_integer(segment, "id") for segment in segments], np.uint32)
        masks = (ids == segment_ids.reshape(-1, 1, 1, 1)).view(np.uint8)
        instances = [parse_instance(segment, mask) for segment, mask in zip(segments, masks[..., 0], strict=True)]
    # As in the panoptic quality, crowds and pixels of no segment are not scored.
    is_ignored = ~masks[[not instance.is_crowd for instance in instances]].any(axis=0)
    sample["ignore_mask.npy.gz"] = apply_orientation(is_ignored.view(np.uint8), orientation)[None, ..., 0]
    return sample | create_instance_fields(masks, instances, orientation, np.int64) if instances else sample


def _read_segment_ids(file: InputFile) -> np.ndarray:
    """Return uint32 [H,W,1], from a PNG where id = R + 256 G + 65,536 B."""
    try:
        red, green, blue = np.split(decoder("png")(file.read()).astype(np.uint32), 3, axis=2)
    except (ValueError, OSError) as error:
        raise DataError(f"Cannot read the mask {file.location}: {error}") from error
    return red | green << 8 | blue << 16
