"""What the video transforms do to a clip, however it is stored: select frames by time, and gather them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ocldata.errors import SampleError
from ocldata.sources.codecs import check_size
from ocldata.sources.codecs.frames import FrameSequence
from ocldata.transforms.layouts import as_image, create_layout_error
from ocldata.transforms.resample import resize_array

_TIMESTAMP_TOLERANCE = 1e-3  # Seconds. Matroska and FLV round timestamps to milliseconds.


class Timeline:
    """The steps from which a window is cut: one for each of `step_count` frames."""

    def __init__(self, step_count: int) -> None:
        self.step_count = step_count

    def count_starts(self, span: int) -> int:
        """Return the number of leading frames at which `span` steps can start. `span` is at most `step_count`."""
        return self.step_count - span + 1

    def get_indices(self, steps: range, start: int = 0) -> np.ndarray:
        """Return the frame index at each of `steps`, which count from the frame at `start`."""
        return np.arange(start + steps.start, start + steps.stop, steps.step)


class ResampledTimeline(Timeline):
    """Steps of `1 / fps` seconds over a clip. Each step selects the frame that is displayed at its time.

    Args:
        times: The ascending start time of each frame, in seconds.
        fps: The steps per second.
    """

    def __init__(self, times: np.ndarray, fps: float) -> None:
        gaps = times[1:] - times[:-1] if len(times) > 1 else np.array([1 / fps])
        self._times, self._fps, min_gap = times, fps, gaps.min()
        self._tolerance = min(_TIMESTAMP_TOLERANCE, min_gap / 4, 0.25 / fps)
        # Containers do not agree on the last frame's duration. The median keeps a final pause from being repeated.
        last_duration = min_gap if gaps[-1] == min_gap else min(gaps[-1], np.median(gaps))
        self._end = times[-1] + last_duration - 2 * self._tolerance
        super().__init__(math.ceil((self._end - times[0]) * fps))

    def count_starts(self, span: int) -> int:
        return max(int(self._times.searchsorted(self._end - (span - 1) / self._fps)), 1)

    def get_indices(self, steps: range, start: int = 0) -> np.ndarray:
        times = self._times[start] + np.arange(steps.start, steps.stop, steps.step) / self._fps
        return self._times.searchsorted(times + self._tolerance, "right") - 1


def check_frame_numbers(values: Mapping[str, Any]) -> None:
    """Check that the frame sequences among `values`, which have one length, have the same frame numbers."""
    sequences = [value for value in values.values() if isinstance(value, FrameSequence)]
    for sequence in sequences:
        sequence.check_numbers()
    for sequence in sequences[1:]:
        if (differs := sequence.numbers != sequences[0].numbers).any():
            first, index = sequences[0], differs.argmax()
            raise SampleError(
                f"field '{sequence.name}' has the frame number {sequence.numbers[index]} where '{first.name}' has "
                f"{first.numbers[index]}"
            )


def read_images(
    sequence: FrameSequence, indices: np.ndarray, width: int | None, height: int | None, limit: int
) -> np.ndarray:
    """Return the frames at `indices` as `[T,H,W,C]`, resized if `width` or `height` is given."""

    def check_frame(frame: Any) -> np.ndarray:
        if (image := as_image(sequence.name, frame)).ndim != 3:
            raise create_layout_error(sequence.name, image, "frames of shape [H,W,C]")
        return image

    def resize_frame(frame: Any) -> np.ndarray:
        image = check_frame(frame)
        return resize_array(image, (height or image.shape[0], width or image.shape[1]), "bicubic")

    video = sequence.stack_frames(indices.tolist(), limit, resize_frame if width or height else None)
    check_frame(video[0])
    return np.asarray(video)


def select_aligned_frames(value: Any, indices: np.ndarray, limit: int) -> Any:
    """Return the entries of `value` at `indices`. Numbered arrays are stacked, and other numbered values listed."""
    if isinstance(value, list | tuple):
        return [value[index] for index in indices.tolist()]
    if isinstance(value, FrameSequence):
        return value.stack_frames(indices.tolist(), limit)
    check_size(f"{len(indices)} frames", len(indices) * value[:1].nbytes, limit)
    return value[indices]
