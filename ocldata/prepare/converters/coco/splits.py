"""Find the annotation file and the images of each split."""

import logging
import random
import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from ocldata.errors import DataError, MissingDataError
from ocldata.prepare.converters.coco.annotations import (
    PickledAnnotations,
    add_parse_context,
    format_key,
    get_entries,
    pair_annotations,
    parse_id,
    parse_integer,
    shrink_annotation,
)
from ocldata.prepare.job import Job
from ocldata.prepare.listing import FileListing, InputFile
from ocldata.prepare.writer import Sample
from ocldata.sources.directory.names import (
    IMAGE_REGEX,
    SPLITS,
    find_path_splits,
    get_extension,
    parse_directory_name,
)

log = logging.getLogger(__name__)

BASE_URL = "http://images.cocodataset.org"
ANNOTATED_SIZES = {"train": 118_287, "val": 5_000}
_OTHER_TASKS = re.compile(r"(captions|person_keypoints|panoptic|stuff|image_info)", re.IGNORECASE)
_OCLF_ORDER_SEED = 23894734


@dataclass(slots=True)
class CocoImage:
    id: int | str
    file: InputFile
    annotation_location: str = ""
    size: tuple[int, int] | None = None
    annotations: PickledAnnotations = field(default_factory=PickledAnnotations)
    mask_file: InputFile | None = None
    maximum_category: int = 0
    captions: list[str] | None = None
    key: str = ""

    @classmethod
    def from_file(cls, file: InputFile) -> CocoImage:
        """An image that no annotation file lists. COCO's file names are the ids."""
        stem = PurePosixPath(file.name).stem
        return cls(int(stem) if stem.isdecimal() else stem, file)

    def create_sample(self, data: bytes) -> dict[str, Any]:
        return {"__key__": self.key, f"image.{get_extension(self.file.name)}": data}


def list_image_urls(splits: Iterable[str]) -> list[str]:
    return [f"{BASE_URL}/zips/{split}2017.zip" for split in splits]


def write_images(job: Job, splits: dict[str, list[CocoImage]], convert: Callable[[CocoImage], Sample]) -> None:
    """Write the images with OCLF's keys, and with each split shuffled as OCLF does."""
    ids = [image.id for images in splits.values() for image in images]
    has_unique_ids = len(set(ids)) == len(ids)
    for split, images in splits.items():
        images.sort(key=lambda image: (isinstance(image.id, str), image.id))
        random.Random(_OCLF_ORDER_SEED).shuffle(images)
        for image in images:
            image.key = ("" if has_unique_ids else f"{split}_") + format_key(image.id)
    job.write_samples(job.select_samples(splits), convert, holds_gil=True)


def find_splits(files: FileListing) -> dict[str, list[CocoImage]]:
    official = {split: files.find_files(rf"{split}2017/(?!.*2017/)(.+\.{IMAGE_REGEX})") for split in SPLITS}
    groups: dict[str | None, list[InputFile]] = {split: [*found.values()] for split, found in official.items() if found}
    if not groups:
        listings = files.group_by_split(rf".*\.{IMAGE_REGEX}", allow_unsplit=True)
        groups = {split: listing.entries for split, listing in listings.items()}
    splits: dict[str, list[CocoImage]] = {split: [] for split in SPLITS}
    sources: dict[str, InputFile] = {}
    for split, file in _find_annotation_files(files, groups):
        content = file.read_json(object_hook=shrink_annotation)
        is_coco = isinstance(content, dict) and {"images", "annotations"} <= content.keys()
        name = PurePosixPath(file.name).name
        if not (is_coco or name.startswith("instances")):
            continue
        if (first := sources.setdefault(split, file)) is not file:
            raise DataError(
                f"Both {first.location} and {file.location} annotate {split}. Keep one of them in --source."
            )
        candidates = groups.get(split) or groups.get(None) or groups.get("train", [])
        with add_parse_context(file.location):
            splits[split] = _add_instances(content, file, parse_images(content, file, candidates))
        caption_pattern = re.escape(name.replace("instances", "captions"))
        if "instances" in name and (captions := files.find_files(caption_pattern).get(())):
            _add_captions(captions, splits[split])
    if "test" in groups and "test" not in sources:
        splits["test"] = [CocoImage.from_file(file) for file in groups["test"]]
    if missing := next((split for split in groups if split and not splits[split] and split not in sources), None):
        raise files.create_missing_error(f"annotation file for {missing}, such as instances_{missing}2017.json")
    if not any(splits.values()):
        raise files.create_missing_error("COCO annotation file with its images")
    used_locations = {image.file.location for images in splits.values() for image in images}
    if (skipped_count := sum(map(len, groups.values())) - len(used_locations)) > 0:
        log.warning(f"Skipped {skipped_count:,} images that no annotation file lists.")
    return splits


def _find_annotation_files(
    files: FileListing, image_groups: dict[str | None, list[InputFile]]
) -> list[tuple[str, InputFile]]:
    """The JSON files that may describe instances, each with the split in its own name or else in its directory's."""
    if official := files.find_files(r"instances_(train|val|test)2017\.json"):
        # The published archive annotates train and val, also if only one of them was downloaded.
        return [(name.lower(), file) for name, file in official.items() if {name.lower(), None} & image_groups.keys()]
    names = {file: PurePosixPath(file.name) for file in files.entries if file.name.lower().endswith(".json")}
    candidates = [file for file, name in names.items() if name.name.startswith("instances")] or [
        file for file, name in names.items() if not _OTHER_TASKS.match(name.name)
    ]
    directory_splits = find_path_splits(file.name for file in candidates)
    return [
        (parse_directory_name(names[file].stem).split or directory_splits[file.name] or "train", file)
        for file in candidates
    ]


def _index_by_suffix(files: list[InputFile]) -> dict[str, list[InputFile]]:
    """Map each trailing part of a path to the least deeply nested files that end with it."""
    index: dict[str, list[InputFile]] = {}
    for file in sorted(files, key=lambda file: file.name.count("/")):
        components = unicodedata.normalize("NFC", file.name).split("/")  # macOS decomposes accented letters.
        for start in range(len(components)):
            matches = index.setdefault("/".join(components[start:]), [])
            if not matches or matches[0].name.count("/") == len(components) - 1:
                matches.append(file)
    return index


def parse_images(content: Any, file: InputFile, image_files: list[InputFile]) -> dict[int | str, CocoImage]:
    """The images that an annotation file lists, by id."""
    images: dict[int | str, CocoImage] = {}
    index, names = _index_by_suffix(image_files), dict[str, str]()
    for entry in get_entries(content, "images"):
        image_id, name = parse_id(entry, "id"), str(entry["file_name"]).replace("\\", "/")
        components = unicodedata.normalize("NFC", name).split("/")
        suffixes = ("/".join(components[start:]) for start in range(len(components)))
        if not (matches := next(filter(None, map(index.get, suffixes)), None)):
            raise MissingDataError(f"{file.location} lists {name!r}, which is not among the images.")
        if len(matches) > 1:
            raise ValueError(f"{name!r} may be {matches[0].location} or {matches[1].location}")
        if (first_name := names.setdefault(matches[0].location, name)) != name:
            raise ValueError(f"{first_name!r} and {name!r} would both be the image {matches[0].location}")
        if image_id in images:
            raise ValueError(f"two images have the id {image_id}")
        size = parse_integer(entry, "height"), parse_integer(entry, "width")
        images[image_id] = CocoImage(image_id, matches[0], file.location, size)
    return images


def _add_instances(content: Any, file: InputFile, images: dict[int | str, CocoImage]) -> list[CocoImage]:
    for image, entry in pair_annotations(content, "image_id", images, file.location):
        try:
            image.maximum_category = max(image.maximum_category, parse_integer(entry, "category_id"))
        except ValueError as error:
            raise ValueError(f"annotation {entry.get('id')} of image {image.id}: {error}") from None
        image.annotations.add_entry(entry)
    return list(images.values())


def _add_captions(file: InputFile, images: list[CocoImage]) -> None:
    captions: dict[int | str, list[str]] = {}
    with add_parse_context(file.location):
        for entry in get_entries(file.read_json(), "annotations"):
            if not isinstance(entry.get("caption"), str):
                raise ValueError(f"annotation {entry.get('id')} has no text as its 'caption'")
            captions.setdefault(parse_id(entry, "image_id"), []).append(entry["caption"])
    for image in images:
        image.captions = captions.get(image.id, [])
