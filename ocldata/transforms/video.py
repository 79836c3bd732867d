"""Decoding of videos. It is a transform, so that only the frames in use are decoded."""

import random
import sys
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ocldata.core.batch import Sample
from ocldata.core.columns import is_tensor
from ocldata.core.schema import FieldSpec, Schema
from ocldata.errors import ConfigError, OcldataError, SampleError, format_field_names, format_suggestion
from ocldata.operators.base import Step, parse_field_names
from ocldata.options import check_count
from ocldata.sources.codecs import check_size, get_size_limit
from ocldata.sources.codecs.clip import Clip
from ocldata.sources.codecs.frames import FrameSequence
from ocldata.transforms.arguments import is_number
from ocldata.transforms.builtin import BuiltinOperator
from ocldata.transforms.clips import (
    ResampledTimeline,
    Timeline,
    check_frame_numbers,
    read_images,
    select_aligned_frames,
)
from ocldata.transforms.slices import get_common_length, parse_nonempty_fields

# The last two are decord's, and change nothing: the loader decodes in parallel, and damage is always an error.
_READER_OPTIONS = ("width", "height", "num_threads", "fault_tol")


class _VideoStep(BuiltinOperator, Step):
    n_consecutive_frames: int | None = None

    def __init__(
        self,
        fields: str | Iterable[str],
        stride: int = 1,
        split_extension: bool = True,
        video_reader_kwargs: Mapping[str, Any] | None = None,
        *,
        fps: float | None = None,
        frame_rate: float | str = "fps",
        aligned_fields: str | Iterable[str] | None = (),
    ) -> None:
        if not isinstance(video_reader_kwargs, Mapping | None):
            raise ConfigError(f"video_reader_kwargs must be a mapping, not {video_reader_kwargs!r}.")
        options = dict(video_reader_kwargs or {})
        if "ctx" in options:
            raise ConfigError("video_reader_kwargs.ctx belongs to decord, which ocldata does not use. Delete it.")
        for name in options:
            if name not in _READER_OPTIONS:
                raise ConfigError(
                    f"video_reader_kwargs has no option '{name}'. {format_suggestion(name, _READER_OPTIONS[:2])}"
                )
        if fps is not None and not _is_rate(fps):
            raise ConfigError(f"fps must be a positive number, not {fps!r}.")
        if not (isinstance(frame_rate, str) or _is_rate(frame_rate)):
            raise ConfigError(f"frame_rate must be a positive number or the name of a field, not {frame_rate!r}.")
        self.fps, self.frame_rate = fps, frame_rate
        self.aligned_fields = tuple(dict.fromkeys(parse_field_names(aligned_fields)))
        self._rate_fields = (frame_rate,) if fps and isinstance(frame_rate, str) else ()
        self.fields = (*parse_nonempty_fields(fields), *self.aligned_fields, *self._rate_fields)
        if repeated := [field for field in self.fields if self.fields.count(field) > 1]:
            raise ConfigError(f"'{repeated[0]}' is in more than one of fields, aligned_fields and frame_rate.")
        self.stride = check_count("stride", stride)
        self.split_extension = split_extension
        self.width, self.height = (
            None if options.get(side) in (None, -1) else check_count(f"video_reader_kwargs.{side}", options[side])
            for side in ("width", "height")
        )
        if self.aligned_fields and (self.width or self.height):
            raise ConfigError(
                "video_reader_kwargs.width and height would resize the video without its aligned_fields. Remove them,"
                " and add a Resize that lists the video, its masks and its boxes."
            )

    @property
    def clip_fields(self) -> tuple[str, ...]:
        """The fields that it accepts as a `FrameSequence`."""
        return tuple(field for field in self.fields if field not in self._rate_fields)

    @property
    def video_fields(self) -> tuple[str, ...]:
        return tuple(field for field in self.clip_fields if field not in self.aligned_fields)

    @property
    def required_fields(self) -> tuple[str, ...]:
        return tuple(field for field in self.video_fields if "." in field)  # `video.mp4` or `video.0` satisfy `video`.

    @property
    def outputs(self) -> tuple[str, ...]:
        videos, key = map(self._get_output_field, self.video_fields), ("__key__",) if self.random else ()
        return tuple(dict.fromkeys((*self.clip_fields, *videos, "decoded_indices", *key)))

    @property
    def accessed_fields(self) -> None:
        return None

    def infer_schema(self, schema: Schema) -> Schema:
        result = {f: spec for f, spec in schema.items() if {f, f.rsplit(".", 1)[0]}.isdisjoint(self.clip_fields)}
        for field in self.aligned_fields:
            spec = schema.get(field, FieldSpec())
            result[field] = replace(spec, shape=spec.shape and (self.n_consecutive_frames, *spec.shape[1:]))
        size = self.n_consecutive_frames, self.height, self.width
        for field in self.video_fields:
            if (spec := schema.get(field, FieldSpec())).shape:  # An array or numbered frames.
                result[field] = FieldSpec(spec.dtype, (*size, spec.shape[-1]), "image")
            else:
                result[self._get_output_field(field)] = FieldSpec(np.dtype(np.uint8), (*size, 3), "image")
        return result | {"decoded_indices": FieldSpec(np.dtype(np.int64), (self.n_consecutive_frames,))}

    @abstractmethod
    def select_frames(self, timeline: Timeline, seed: int) -> tuple[np.ndarray, int | None]:
        """Return the indices of the frames to decode, and the suffix for the key."""

    def apply(self, sample: Sample, seed: int) -> Sample:
        limit, decoded = get_size_limit(), dict[str, torch.Tensor]()
        with ExitStack() as stack:
            videos = dict(_pop_video(sample, declared, limit, stack) for declared in self.video_fields)
            aligned = {field: _pop_aligned_field(sample, field) for field in self.aligned_fields}
            get_common_length({field: len(value) for field, value in (videos | aligned).items()}, 1)
            check_frame_numbers(videos | aligned)
            for field, video in videos.items():
                if not isinstance(video, Clip | FrameSequence):
                    videos[field] = FrameSequence.from_values(field, range(len(video)), video)
            field, video = next(iter(videos.items()))
            with _translate_decode_errors(field):
                indices, key_suffix = self.select_frames(self._create_timeline(field, video, sample), seed)
            for field, video in videos.items():
                with _translate_decode_errors(field):
                    if isinstance(video, Clip):
                        output = self._get_output_field(field)
                        frames = video.read(indices.tolist(), self.width, self.height)
                    else:  # Its name has no extension, even if it has a dot.
                        output, frames = field, read_images(video, indices, self.width, self.height, limit)
                if output in decoded or output in aligned:
                    raise ConfigError(f"'{field}' would overwrite the field '{output}'. Set split_extension: false.")
                decoded[output] = torch.from_numpy(frames)
        sample |= decoded
        for field, value in aligned.items():
            with _translate_decode_errors(field):
                sample[field] = select_aligned_frames(value, indices, limit)
        sample["decoded_indices"] = indices
        if key_suffix is not None:
            sample["__key__"] = f"{sample['__key__']}_{key_suffix}"
        return sample

    def _create_timeline(self, field: str, video: Clip | FrameSequence, sample: Sample) -> Timeline:
        if self.fps is None:
            timeline = Timeline(len(video))
        elif isinstance(video, Clip):
            timeline = ResampledTimeline(video.get_timestamps(), self.fps)
        else:
            times = (video.numbers - video.numbers[0]) / self._get_frame_rate(field, sample)
            timeline = ResampledTimeline(times, self.fps)
        if timeline.step_count < (minimum := self._get_min_frame_count()):
            rate = f" at fps={self.fps}" if self.fps else ""
            raise SampleError(
                f"field '{field}' is too short: it has {timeline.step_count} frames{rate}, and {minimum} are needed"
            )
        return timeline

    def _get_frame_rate(self, field: str, sample: Sample) -> float:
        if not isinstance(name := self.frame_rate, str):
            return name
        if name not in sample:  # Not a SampleError: `on_error: skip` must not drop every sample.
            raise ConfigError(
                f"fps={self.fps} needs the frame rate of field '{field}', but the sample has no field '{name}'. Set "
                "frame_rate to the frame numbers per second, or to the field that holds them."
            )
        if np.size(sample[name]) != 1 or not _is_rate(rate := np.asarray(sample[name]).item()):
            raise SampleError(f"field '{name}' must hold the frame rate as a positive number, not {sample[name]!r:.80}")
        return rate

    def _get_min_frame_count(self) -> int:
        return 1

    def _get_output_field(self, field: str) -> str:
        return field.rsplit(".", 1)[0] if self.split_extension else field


class VideoDecoder(_VideoStep):
    """Replace a video file or numbered frames by `video`, a uint8 tensor `[T,H,W,3]`, and add `decoded_indices`.

    Args:
        fields: `video.mp4`, or `video` for any extension, for `video.00000`, `video.00001`, ... or for an array.
        stride: Decode every `stride`-th frame.
        split_extension: Drop a video file's extension from the field's name.
        video_reader_kwargs: `width` and `height` to resize to. Not with `aligned_fields`: use `Resize`.
        fps: Resample to this many frames per second, before `stride` applies.
        frame_rate: For `fps` on numbered frames or an array: the frame numbers per second, or their field's name.
        aligned_fields: Arrays, lists or numbered fields with one entry per frame. They are cut like the video.
    """

    def select_frames(self, timeline: Timeline, seed: int) -> tuple[np.ndarray, None]:
        count = -(-timeline.step_count // self.stride)
        check_size(f"the indices of {count:,} frames", 8 * count, get_size_limit())
        return timeline.get_indices(range(0, timeline.step_count, self.stride)), None


class _RandomWindowStep(_VideoStep):
    random = True
    n_consecutive_frames: int

    def __init__(
        self,
        n_consecutive_frames: int,
        fields: str | Iterable[str],
        stride: int = 1,
        split_extension: bool = True,
        video_reader_kwargs: Mapping[str, Any] | None = None,
        *,
        fps: float | None = None,
        frame_rate: float | str = "fps",
        aligned_fields: str | Iterable[str] | None = (),
    ) -> None:
        super().__init__(
            fields,
            stride,
            split_extension,
            video_reader_kwargs,
            fps=fps,
            frame_rate=frame_rate,
            aligned_fields=aligned_fields,
        )
        self.n_consecutive_frames = check_count("n_consecutive_frames", n_consecutive_frames)


class DecodeRandomWindow(_RandomWindowStep):
    """Decode a window at any start that fits. The key is `KEY_START`.

    Args:
        n_consecutive_frames: The number of frames to decode.
        fields, stride, split_extension, video_reader_kwargs, fps, frame_rate, aligned_fields: As for `VideoDecoder`.
    """

    def _get_min_frame_count(self) -> int:
        return (self.n_consecutive_frames - 1) * self.stride + 1

    def select_frames(self, timeline: Timeline, seed: int) -> tuple[np.ndarray, int]:
        span = self._get_min_frame_count()
        start = random.Random(seed).randrange(timeline.count_starts(span))
        return timeline.get_indices(range(0, span, self.stride), start), start


class DecodeRandomStridedWindow(_RandomWindowStep):
    """Decode one of the windows that follow each other from the first frame on. The key is `KEY_WINDOW`.

    Args:
        n_consecutive_frames: The number of frames to decode.
        fields, stride, split_extension, video_reader_kwargs, fps, frame_rate, aligned_fields: As for `VideoDecoder`.
    """

    def _get_min_frame_count(self) -> int:
        return self.n_consecutive_frames * self.stride

    def select_frames(self, timeline: Timeline, seed: int) -> tuple[np.ndarray, int]:
        span = self._get_min_frame_count()
        window = random.Random(seed).randrange(timeline.step_count // span)
        return timeline.get_indices(range(window * span, (window + 1) * span, self.stride)), window


def _is_rate(value: Any) -> bool:
    return is_number(value) and value > 0


def _pop_video(sample: Sample, declared: str, limit: int, stack: ExitStack) -> tuple[str, Any]:
    """Return the video's field, which may be declared without its extension, and a clip, a sequence or an array."""
    encoded = [name for name, value in sample.items() if isinstance(value, bytes)]
    matches = [declared] if declared in encoded else [name for name in encoded if name.rsplit(".", 1)[0] == declared]
    if isinstance(sample.get(declared), FrameSequence):
        return declared, sample.pop(declared)
    if len(matches) > 1:
        raise SampleError(f"field '{declared}' could be any of {', '.join(matches[:5])}; name one with its extension")
    if matches:
        with _translate_decode_errors(field := matches[0]):
            return field, stack.enter_context(closing(Clip(sample.pop(field), limit)))
    if getattr(sample.get(declared), "ndim", None) == 4:
        return declared, sample.pop(declared)
    return declared, _pop_numbered_fields(sample, declared, "an encoded video or an array [T,H,W,C]")


def _pop_aligned_field(sample: Sample, field: str) -> Any:
    value: Any = sample.get(field)
    is_array = (isinstance(value, np.ndarray) or is_tensor(value)) and value.ndim > 0
    if is_array or isinstance(value, FrameSequence | list | tuple):
        return sample.pop(field)
    return _pop_numbered_fields(sample, field, "an array or a list with one entry per frame")


def _pop_numbered_fields(sample: Sample, field: str, expected: str) -> FrameSequence:
    if (sequence := FrameSequence.pop_fields(sample, field)) is None:
        problem = f"does not hold {expected}" if field in sample else "is missing"
        raise SampleError(f"field '{field}' {problem}; the sample has: {format_field_names(sample)}")
    return sequence


@contextmanager
def _translate_decode_errors(field: str) -> Iterator[None]:
    try:
        yield
    except OcldataError:
        raise
    except Exception as error:
        av = sys.modules.get("av")  # Numbered frames do not need it.
        if not (isinstance(error, ValueError | OSError) or (av and isinstance(error, av.FFmpegError))):
            raise
        raise SampleError(f"field '{field}' cannot be decoded as a video: {error}") from error
