"""Clips stored as numbered members."""

import io

import numpy as np
from PIL import Image


def create_frame(clip, number, size=(12, 16)):
    return np.random.default_rng([clip, number]).integers(0, 256, (*size, 3), np.uint8)


def create_ids(clip, number):
    return create_frame(clip, number)[..., :1] % 3


def encode_frame(pixels, image_format="PNG"):
    """A palette image for `[H,W,1]`."""
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    if pixels.shape[-1] == 1:
        image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    image.save(file := io.BytesIO(), image_format)
    return file.getvalue()


def create_clip_members(clip, numbers):
    """Unpadded frame numbers, and a box whose x1 is the frame's index."""
    members = {"boxes.npy": np.float32([[[index, 0, 16, 6]] for index in range(len(numbers))])}
    for number in numbers:
        members[f"video.{number}.png"] = encode_frame(create_frame(clip, number))
        members[f"mask.{number}.png"] = encode_frame(create_ids(clip, number))
        members[f"instance_mask.{number:05d}.npy.gz"] = np.stack([create_ids(clip, number) == k for k in (1, 2)])
    return members
