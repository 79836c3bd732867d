"""Parse the entries of a COCO annotation file."""

import io
import logging
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from ocldata.errors import DataError, import_extra
from ocldata.sources.codecs.orientation import apply_orientation
from ocldata.sources.directory.alignment import orient_boxes
from ocldata.sources.directory.names import escape_key

log = logging.getLogger(__name__)

_MAXIMUM_COORDINATE = 2**17  # pycocotools allocates memory in proportion to a polygon's outline.
_PICKLED = sentinel("_PICKLED")  # A key that cannot occur in JSON.
_BULKY_KEYS = ("segmentation", "segmentations", "segments_info")
_ID_KEYS = ("id", "image_id", "video_id", "category_id")


class Instance(NamedTuple):
    box: np.ndarray
    category: int
    area: float
    is_crowd: bool


class PickledAnnotations(bytearray):
    """Concatenated pickles. As objects, those of train2017 take gigabytes, which each forked worker would copy."""

    __slots__ = ()

    def add_entry(self, entry: dict[Any, Any]) -> None:
        self.extend(entry.pop(_PICKLED, None) or pickle.dumps(entry))

    def load_entries(self) -> list[dict[str, Any]]:
        stream, entries = io.BytesIO(self), []
        while stream.tell() < len(self):
            entries.append(pickle.load(stream))
        return entries


def shrink_annotation(entry: dict[str, Any]) -> dict[Any, Any]:
    """A JSON object hook that reduces an annotation to its ids, and its pickle for `PickledAnnotations`."""
    if entry.keys().isdisjoint(_BULKY_KEYS) or not ("image_id" in entry or "video_id" in entry):
        return entry
    return {name: entry.get(name) for name in _ID_KEYS} | {_PICKLED: pickle.dumps(entry)}


def pair_annotations[Owner](
    content: Any, id_name: str, owners: Mapping[int | str, Owner], location: str
) -> Iterator[tuple[Owner, dict[Any, Any]]]:
    """Yield each annotation with its image or video. Like pycocotools, omit those whose owner is not listed."""
    skipped_ids = []
    for entry in get_entries(content, "annotations"):
        if (owner_id := parse_id(entry, id_name)) in owners:
            yield owners[owner_id], entry
        else:
            skipped_ids.append(owner_id)
    if skipped_ids:
        log.warning(
            f"Skipped {len(skipped_ids):,} annotations whose {id_name}, such as {skipped_ids[0]!r}, is not listed in "
            f"{location}."
        )


@contextmanager
def add_parse_context(location: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except KeyError as error:
        raise DataError(f"{location}: the entry {error} is missing.") from error
    except (TypeError, ValueError, OverflowError) as error:
        raise DataError(f"{location}: {error}.") from error


def parse_integer(entry: dict[str, Any], name: str) -> int:
    """Annotation tools write 3, 3.0 or "3"."""
    value = entry[name]
    if isinstance(value, str) and value.strip().isdecimal():
        return int(value)
    if type(value) is int or (isinstance(value, float) and value.is_integer()):
        return int(value)
    raise ValueError(f"'{name}' is {value!r}, not an integer")


def parse_id(entry: dict[str, Any], name: str) -> int | str:
    value = entry[name]
    return value if isinstance(value, str) and value and not value.strip().isdecimal() else parse_integer(entry, name)


def format_key(entry_id: int | str) -> str:
    return escape_key(str(entry_id)).replace("/", "%2F")


def _parse_floats(entry: dict[str, Any], name: str, shape: tuple[int, ...], expected: str) -> np.ndarray:
    with suppress(TypeError, ValueError):
        values = np.array(entry[name], float)
        if values.shape == shape and np.isfinite(values).all():
            return values
    raise ValueError(f"'{name}' is {entry[name]!r}, not {expected}")


def get_entries(content: Any, name: str) -> list[dict[Any, Any]]:
    entries = content.get(name) if isinstance(content, dict) else None
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise ValueError(f"a COCO annotation file is an object with a list of objects named '{name}'")
    return entries


def parse_instance(entry: dict[str, Any], mask: np.ndarray | None) -> Instance:
    """`mask` is the instance's decoded segmentation, which replaces a missing box or area."""
    box = parse_box(entry, mask)
    if entry.get("area") is None:
        area = mask.sum() if mask is not None else box[2] * box[3]
    else:
        area = _parse_floats(entry, "area", (), "a number")
    return Instance(box, parse_category(entry), float(area), parse_crowd_flag(entry))


def parse_box(entry: dict[str, Any], mask: np.ndarray | None) -> np.ndarray:
    if mask is not None and entry.get("bbox") in (None, []):
        tools = import_extra("pycocotools.mask", "coco")
        return tools.toBbox(tools.encode(np.asfortranarray(mask)))
    return _parse_floats(entry, "bbox", (4,), "[x, y, width, height]")


def parse_category(entry: dict[str, Any]) -> int:
    if not 0 <= (category := parse_integer(entry, "category_id")) < 2**63:
        raise ValueError(f"'category_id' is {category}, not an integer from 0 to 2**63 - 1")
    return category


def parse_crowd_flag(entry: dict[str, Any]) -> bool:
    is_crowd = entry.get("iscrowd") or False
    return is_crowd if isinstance(is_crowd, bool) else parse_integer(entry, "iscrowd") != 0


def create_instance_fields(
    masks: np.ndarray, instances: list[Instance], orientation: int, category_dtype: type[np.integer]
) -> dict[str, np.ndarray]:
    """The stored fields of an image's instances, with `masks` [K,H,W,1] and the boxes turned upright."""
    boxes, categories, areas, crowd_flags = zip(*instances, strict=True)
    height, width = masks.shape[1:3]
    if orientation != 1:
        masks = np.stack([apply_orientation(mask, orientation) for mask in masks])
    return {
        "instance_mask.npy.gz": masks,
        "instance_bbox.npy": orient_boxes(np.stack(boxes), height, width, orientation).astype(np.float32),
        "instance_category.npy": np.array(categories, category_dtype),
        "instance_area.npy": np.array(areas, np.float32),
        "instance_is_crowd.npy": np.array(crowd_flags, bool),
    }


def decode_segmentation(segmentation: Any, height: int, width: int) -> np.ndarray | None:
    """Decode polygons or run lengths to uint8 [H,W]. None if there are none, as in detection exports."""
    if segmentation in (None, [], {}, ""):
        return None
    tools = import_extra("pycocotools.mask", "coco")
    if isinstance(segmentation, list):
        try:
            segmentation = [np.fromiter(polygon, float) for polygon in segmentation]
        except TypeError, ValueError:
            raise ValueError("'segmentation' is not a list of polygons") from None
        if not all(len(polygon) % 2 == 0 and (abs(polygon) < _MAXIMUM_COORDINATE).all() for polygon in segmentation):
            raise ValueError("a polygon is not a list of x, y pairs in pixels")
        # pycocotools interprets four numbers as a box, and fewer than three vertices enclose no area.
        polygons = [polygon.tolist() for polygon in segmentation if len(polygon) >= 6]
        if not polygons:
            return np.zeros((height, width), np.uint8)
        return tools.decode(tools.merge(tools.frPyObjects(polygons, height, width)))
    if not isinstance(segmentation, dict):
        raise ValueError(f"'segmentation' is {segmentation!r}, and not polygons or run lengths")
    if [int(side) for side in segmentation["size"]] != [height, width]:
        raise ValueError(f"the run lengths are for size {segmentation['size']}, but the image is {[height, width]}")
    runs = {"size": [height, width], "counts": segmentation["counts"]}
    if not isinstance(runs["counts"], str):
        runs["counts"] = counts = [int(count) for count in segmentation["counts"]]
        if sum(counts) != height * width or min(counts) < 0:
            raise ValueError(f"the run lengths do not add up to the image's {height * width} pixels")
        runs = tools.frPyObjects(runs, height, width)
    mask = tools.decode(runs)
    if mask.sum() != tools.area(runs):
        raise ValueError("the run lengths do not cover the image")
    return mask
