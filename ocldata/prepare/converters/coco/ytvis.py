"""YouTube-VIS 2019 and 2021. Only the training videos have public labels, so all splits are cut from them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ocldata.errors import MissingDataError, import_extra
from ocldata.prepare.converters.clips import create_clip_sample
from ocldata.prepare.converters.coco.annotations import (
    PickledAnnotations,
    add_parse_context,
    decode_segmentation,
    format_key,
    get_entries,
    pair_annotations,
    parse_box,
    parse_category,
    parse_crowd_flag,
    parse_id,
    parse_integer,
    shrink_annotation,
)
from ocldata.prepare.job import Job
from ocldata.prepare.listing import FileListing, InputFile
from ocldata.prepare.writer import Sample
from ocldata.sources.codecs.orientation import apply_orientation
from ocldata.sources.directory.alignment import get_annotation_orientation, orient_boxes
from ocldata.sources.directory.names import get_extension

# Consecutive ranges of the annotation file's videos, as VideoSAUR cuts them. For 2019 it uses TensorFlow Datasets' cut.
SIZES_BY_YEAR = {2019: {"train": 1_838, "val": 200, "test": 200}, 2021: {"train": 2_685, "val": 300}}
_FRAME_RATE = 6  # Every fifth frame of 30 per second is labeled.
_VOID = 255
# In order of preference. A source may hold both `train` and `train_all_frames`, and the unlabeled splits.
_ANNOTATION_PATTERNS = (r"(?:train|train/instances)\.json", r"train[^/]*/instances\.json", r"instances\.json")
_FRAME_PATTERNS = (r"train/JPEGImages/(.+)", r"train[^/]*/JPEGImages/(.+)", r"JPEGImages/(.+)")


class _Video(NamedTuple):
    id: int | str
    size: tuple[int, int]
    frames: list[InputFile]
    tracks: PickledAnnotations
    annotation_location: str


def convert_dataset(year: int, job: Job) -> None:
    import_extra("pycocotools", "coco")
    files = job.inputs.list_files(archives=r"train.*")
    if (file := _find_first_match(files, _ANNOTATION_PATTERNS).get(())) is None:
        raise files.create_missing_error("train.json (2019) or train/instances.json (2021)")
    frames = _find_first_match(files, _FRAME_PATTERNS)
    with add_parse_context(file.location):
        videos = _parse_videos(file, frames)
    job.write_samples(job.select_samples(split_videos(videos, SIZES_BY_YEAR[year])), _convert_video)


def _find_first_match(files: FileListing, patterns: Sequence[str]) -> dict[Any, InputFile]:
    return next(filter(None, map(files.find_files, patterns)), {})


def _parse_videos(file: InputFile, frames: Mapping[str, InputFile]) -> list[_Video]:
    content, videos = file.read_json(object_hook=shrink_annotation), dict[int | str, _Video]()
    for entry in get_entries(content, "videos"):
        video_id, size = parse_id(entry, "id"), (parse_integer(entry, "height"), parse_integer(entry, "width"))
        if not (names := [str(name).replace("\\", "/") for name in entry["file_names"]]):
            raise ValueError(f"video {video_id} has no 'file_names'")
        if missing := [name for name in names if name not in frames]:
            raise MissingDataError(f"{file.location} lists {missing[0]!r}, which is not in a JPEGImages directory.")
        if video_id in videos:
            raise ValueError(f"two videos have the id {video_id}")
        videos[video_id] = _Video(video_id, size, [frames[name] for name in names], PickledAnnotations(), file.location)
    for video, entry in pair_annotations(content, "video_id", videos, file.location):
        video.tracks.add_entry(entry)
    return list(videos.values())


def split_videos[Item](videos: Sequence[Item], sizes: Mapping[str, int]) -> dict[str, Sequence[Item]]:
    """Hold out the last videos. If there are too few for the published sizes, keep their proportions."""
    total, splits = sum(sizes.values()), {}
    is_scaled, end = len(videos) <= total - sizes["train"], len(videos)
    for split in reversed([*sizes][1:]):
        count = sizes[split]
        if is_scaled:
            count = min(max(count * len(videos) // total, split == "val"), max(end - 1, 0))
        splits[split], end = videos[end - count : end], end - count
    return {"train": videos[:end], **splits}


def _convert_video(video: _Video) -> Sample:
    tracks, context = video.tracks.load_entries(), f"{video.annotation_location}, video {video.id}"
    with add_parse_context(context):
        if len(tracks) >= _VOID:
            raise ValueError(f"it has {len(tracks)} tracks, but 'mask' holds at most {_VOID - 1}")
        for track in tracks:
            if len(track["segmentations"]) != len(video.frames):
                raise ValueError(f"track {track.get('id')} does not have {len(video.frames)} 'segmentations'")
        categories = np.array([parse_category(track) for track in tracks], np.int64)
        is_crowd = np.array([parse_crowd_flag(track) for track in tracks], bool)
    boxes = np.full((len(video.frames), len(tracks), 4), -1, np.float32)

    def iterate_frames() -> Iterator[Sample]:
        for index, file in enumerate(video.frames):
            data = file.read()
            orientation = get_annotation_orientation(data, file.location, video.size)
            upright_size = apply_orientation(np.empty((*video.size, 0)), orientation).shape[:2]
            masks = np.zeros((len(tracks), *upright_size, 1), np.uint8)
            for number, track in enumerate(tracks):
                with add_parse_context(f"{context}, track {track.get('id')}, frame {index}"):
                    if (mask := decode_segmentation(track["segmentations"][index], *video.size)) is not None:
                        masks[number] = apply_orientation(mask[..., None], orientation)
                        boxes[index, number] = _parse_corners(track, index, mask, orientation)
            extension = get_extension(file.name)
            yield {
                f"video.{extension}": data,
                "instance_mask.npy.gz": masks,
                "mask.npy.gz": _merge_tracks(masks, is_crowd),
            }

    sample = create_clip_sample(format_key(video.id), _FRAME_RATE, iterate_frames())
    return sample | {"boxes.npy": boxes, "instance_category.npy": categories, "instance_is_crowd.npy": is_crowd}


def _parse_corners(track: dict[str, Any], frame_index: int, mask: np.ndarray, orientation: int) -> list[float]:
    boxes = track.get("bboxes") or []
    box = parse_box({"bbox": boxes[frame_index] if frame_index < len(boxes) else None}, mask)
    x, y, width, height = orient_boxes(box[None], mask.shape[0], mask.shape[1], orientation)[0]
    return [x, y, x + width, y + height]


def _merge_tracks(masks: np.ndarray, is_crowd: np.ndarray) -> np.ndarray:
    """The ids that are scored: track k is id k + 1, crowds are omitted, and pixels of several tracks are void."""
    ids = np.zeros(masks.shape[1:], np.uint8)
    for index in np.flatnonzero(~is_crowd):
        is_covered = masks[index].view(bool)
        ids[is_covered] = np.where(ids[is_covered], _VOID, index + 1)
    return ids
