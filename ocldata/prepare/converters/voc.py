"""Pascal VOC 2012 segmentation, exports in its format, and the Semantic Boundaries Dataset (SBD)."""

import io
import logging
from typing import NamedTuple

import numpy as np
lazy from scipy.io import matlab

from ocldata.errors import DataError
from ocldata.prepare.job import Job
from ocldata.prepare.listing import FileListing, InputFile, read_split_names
from ocldata.prepare.writer import Sample
from ocldata.sources.directory.alignment import align_mask_ids, read_mask_ids
from ocldata.sources.directory.names import IMAGE_REGEX, SPLIT_BY_WORD, SPLIT_REGEX, escape_key, get_extension

log = logging.getLogger(__name__)

VOC_URL = "https://thor.robots.ox.ac.uk/pascal/VOC/voc2012/VOCtrainval_11-May-2012.tar"
SBD_URL = "https://www2.eecs.berkeley.edu/Research/Projects/CS/vision/grouping/semantic_contours/benchmark.tgz"
SIZES = {"trainaug": 10_582, "train": 1_464, "val": 1_449}

FilesByName = dict[str, InputFile]


class VocImage(NamedTuple):
    name: str
    file: InputFile
    masks: FilesByName


def convert_dataset(job: Job) -> None:
    # SBD is another large download that cannot be read in part, and a subset does not need it.
    uses_sbd = job.limit is None or job.inputs.source is not None
    files = job.inputs.list_files([VOC_URL, SBD_URL] if uses_sbd else [VOC_URL], archives=r"benchmark\.tar(\.gz)?")
    root = "VOC2012/" if files.find_files("VOC2012/JPEGImages/(.+)") else ""  # A devkit may hold other years too.
    # SBD's archive repeats some files outside `dataset/`, for its demo.
    sbd_root = "dataset/" if files.find_files(r"dataset/inst/([^/]+)\.mat") else ""
    sbd_masks = _find_masks(files, {"instance": f"{sbd_root}inst", "class": f"{sbd_root}cls"}, "mat")
    sbd_lists = {name: file.read_names() for name, file in files.find_files(r"dataset/(train|val)\.txt").items()}
    if images := files.find_files(rf"{root}JPEGImages/([^/]+)\.{IMAGE_REGEX}"):
        masks = _find_masks(
            files, {"instance": f"{root}SegmentationObject", "class": f"{root}SegmentationClass"}, "png"
        )
        names = _read_lists(files, root) or _list_annotated_images(files, images, masks)
    else:
        images, masks, names = files.find_files(rf"{sbd_root}img/([^/]+)\.jpg"), sbd_masks, sbd_lists
    if not (images and masks and names):
        raise files.create_missing_error("JPEGImages directory with masks in SegmentationObject or SegmentationClass")
    if "instance" not in masks:
        log.warning("Without SegmentationObject, each class of an image is stored as one instance.")
    if not sbd_lists:
        log.warning("Without SBD (benchmark.tgz), trainaug holds only the images of train.")

    train = sorted(names.get("train", []))
    added = sorted(set().union(*sbd_lists.values()).difference(*names.values()))
    if added and len(sbd_masks) < 2:
        raise files.create_missing_error(f"SBD mask for {added[0]}")
    splits = {
        "trainaug": _pair_files(files, train, images, masks) + _pair_files(files, added, images, sbd_masks),
        "val": _pair_files(files, names.get("val", []), images, masks),
        "test": _pair_files(files, names.get("test", []), images, masks),
    }
    if len(annotated := [image for group in splits.values() for image in group]) == 1 and len(images) > 1:
        log.warning("Only one image has masks. It goes to val, and the images without masks to train.")
        train = [name for name in images if name != annotated[0].name]
        splits = {"trainaug": [VocImage(name, images[name], {}) for name in train], "val": annotated}
    selected, train_names = job.select_samples(splits), set(train)
    selected += [("train", image) for split, image in selected if split == "trainaug" and image.name in train_names]
    job.write_samples(selected, _convert_image, holds_gil=True)


def _find_masks(files: FileListing, directories: dict[str, str], extension: str) -> dict[str, FilesByName]:
    masks = {kind: files.find_files(rf"{directory}/([^/]+)\.{extension}") for kind, directory in directories.items()}
    return {kind: found for kind, found in masks.items() if found}


def _read_lists(files: FileListing, root: str) -> dict[str, list[str]]:
    """The image names of each split, from `ImageSets`. Empty if that lists no training or validation images."""
    lists = files.find_files(rf"{root}ImageSets/Segmentation/({SPLIT_REGEX}|trainval)\.txt")
    lists = {SPLIT_BY_WORD.get(name.lower(), name.lower()): file for name, file in lists.items()}
    names = read_split_names(lists)
    if "train" not in names and "trainval" in lists:
        names["train"] = list({*lists["trainval"].read_names()} - {*names.get("val", [])})
    return names


def _list_annotated_images(
    files: FileListing, images: FilesByName, masks: dict[str, FilesByName]
) -> dict[str, list[str]]:
    """The names of the images that have masks, by the split of their directory."""
    names = {file.location: name for name, file in images.items() if any(name in found for found in masks.values())}
    if masks and len(names) < len(images):
        log.warning(f"Skipped {len(images) - len(names):,} images that have no mask.")
    annotated = FileListing((file for file in images.values() if file.location in names), files.location)
    groups = annotated.group_by_split(".*")
    splits = {split or "train": [names[file.location] for file in group.entries] for split, group in groups.items()}
    # Lists that were made for another task, such as `ImageSets/Main`, still keep evaluation images out of train.
    for word, file in files.find_files(rf"ImageSets/Main/({SPLIT_REGEX})\.txt").items() if None in groups else ():
        if (split := SPLIT_BY_WORD[word.lower()]) != "train":
            listed = set(file.read_names())
            splits[split] = [name for name in splits["train"] if name in listed]
            splits["train"] = [name for name in splits["train"] if name not in listed]
    return splits


def _pair_files(
    files: FileListing, names: list[str], images: FilesByName, masks: dict[str, FilesByName]
) -> list[VocImage]:
    for description, found in {"image": images, **{f"{kind} mask": found for kind, found in masks.items()}}.items():
        if missing := [name for name in names if name not in found]:
            raise files.create_missing_error(f"{description} for {missing[0]}")
    return [VocImage(name, images[name], {kind: found[name] for kind, found in masks.items()}) for name in names]


def _convert_image(image: VocImage) -> Sample:
    data = image.file.read()
    masks = {
        f"segmentation-{kind}.npy.gz": align_mask_ids(_read_mask(file, kind), data, image.file.location)
        for kind, file in image.masks.items()
    }
    if "class" in image.masks:
        masks.setdefault("segmentation-instance.npy.gz", masks["segmentation-class.npy.gz"])
    return {"__key__": escape_key(image.name), f"image.{get_extension(image.file.name)}": data, **masks}


def _read_mask(file: InputFile, kind: str) -> np.ndarray:
    data = file.read()
    if get_extension(file.name) != "mat":
        return read_mask_ids(data, "png", file.location)
    try:
        record = matlab.loadmat(io.BytesIO(data))["GTcls" if kind == "class" else "GTinst"]
        return record["Segmentation"][0, 0].astype(np.uint8)[..., None]
    except (matlab.MatReadError, LookupError, ValueError, OSError) as error:
        raise DataError(f"{file.location} is not an SBD {kind} mask: {error!r}") from error
