"""What the video datasets share: a clip is one sample, with a numbered member for each frame of each field."""

from collections.abc import Iterable, Mapping
from typing import Any

from ocldata.prepare.writer import encode_sample


def create_clip_sample(key: str, frame_rate: int, frames: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Number the members of each frame: "mask.npy.gz" becomes "mask.00000.npy.gz".

    Each frame is encoded before the next is taken from `frames`, so only one frame's arrays are in memory.
    """
    sample, frame_count = {"__key__": key, "fps.json": frame_rate}, 0
    for frame in frames:
        members = {suffix.replace(".", f".{frame_count:05d}.", 1): value for suffix, value in frame.items()}
        sample |= encode_sample({"__key__": key, **members})
        frame_count += 1
    return sample | {"frame_count.cls": frame_count}
