"""A tiny encoder that counts its inputs, and images for it."""

from pathlib import Path

import numpy as np
import torch

from tests.support.tars import write_shards


def create_image(number, shape=(6, 8, 3)):
    return np.random.default_rng(number).integers(0, 256, shape, np.uint8)


def write_images(directory, sizes=(7, 9), shape=(6, 8, 3)):
    return write_shards(
        directory, sizes, lambda number: {"image.npy": create_image(number, shape), "label.cls": number}
    )


class CountingEncoder(torch.nn.Module):
    """Elementwise, so that its rounding does not depend on the batch. `log_path` gets one byte per input."""

    def __init__(self, log_path=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(1, 2, 8))
        self.register_buffer("offset", torch.zeros(()))
        self.dropout, self.scale = torch.nn.Dropout(), 1.0
        self.batch_sizes, self.log_path = [], log_path

    def forward(self, images):
        self.batch_sizes.append(len(images))
        if self.log_path:
            with Path(self.log_path).open("ab") as file:
                file.write(bytes(len(images)))
        return self.dropout(self.compute_features(images))

    def compute_features(self, images):
        return (images.flatten(1)[:, :8] * self.weight * self.scale + self.offset).detach()

    @property
    def input_count(self):
        return sum(self.batch_sizes)


def assert_features_match(batch, model, dtype=torch.float16, field="features"):
    torch.testing.assert_close(batch[field], model.compute_features(batch["image"]).to(dtype), rtol=0, atol=0)
