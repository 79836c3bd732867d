"""COCO 2017, and exports in its format: images with their instances and captions."""

from functools import partial

import numpy as np

from ocldata.errors import import_extra
from ocldata.prepare.converters.coco.annotations import (
    add_parse_context,
    create_instance_fields,
    decode_segmentation,
    parse_instance,
)
from ocldata.prepare.converters.coco.splits import (
    ANNOTATED_SIZES,
    BASE_URL,
    CocoImage,
    find_splits,
    list_image_urls,
    write_images,
)
from ocldata.prepare.job import Job
from ocldata.prepare.writer import Sample
from ocldata.sources.directory.alignment import get_annotation_orientation

ANNOTATIONS_URL = f"{BASE_URL}/annotations/annotations_trainval2017.zip"
SIZES = ANNOTATED_SIZES | {"test": 40_670}


def convert_dataset(job: Job) -> None:
    import_extra("pycocotools", "coco")  # Before the download, not after it.
    splits = find_splits(job.inputs.list_files([ANNOTATIONS_URL, *list_image_urls(SIZES)]))
    maximum_category = max(image.maximum_category for images in splits.values() for image in images)
    category_dtype = np.uint8 if maximum_category <= 255 else np.int64
    write_images(job, splits, partial(_convert_image, category_dtype))


def _convert_image(category_dtype: type[np.integer], image: CocoImage) -> Sample:
    sample = image.create_sample(data := image.file.read())
    if image.captions is not None:
        sample["caption.json"] = image.captions
    if image.size is None or not image.annotations:
        return sample
    orientation = get_annotation_orientation(data, image.file.location, image.size)
    annotations, instances = image.annotations.load_entries(), []
    masks = np.empty((len(annotations), *image.size, 1), np.uint8)
    for annotation, mask in zip(annotations, masks[..., 0], strict=True):
        with add_parse_context(f"{image.annotation_location}, annotation {annotation.get('id')} of image {image.id}"):
            decoded = decode_segmentation(annotation.get("segmentation"), *image.size)
            mask[:] = 0 if decoded is None else decoded
            instances.append(parse_instance(annotation, decoded))
    return sample | create_instance_fields(masks, instances, orientation, category_dtype)
