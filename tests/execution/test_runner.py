"""How rows are divided into chunks between operators."""

import weakref

import numpy as np

from ocldata.loading import build_loader
from ocldata.operators import ColumnBatch, Operator
from ocldata.sources.base import Source
from ocldata.transforms import Normalize, RandomCrop


class LargeImages(Source):
    """Each row fills a chunk, by its estimated size."""

    fields = ("image",)

    def __len__(self):
        return 12

    def estimate_row_bytes(self, fields):
        return 2**23

    def read_rows(self, rows, fields):
        return ColumnBatch({"image": np.full((len(rows), 64, 64, 3), rows[:, None, None, None], np.uint8)})


class CropAsView(Operator):
    """For each call, it records the number of rows, and how many inputs of earlier calls are still in memory."""

    fields = ("image",)
    releases_gil = True
    mutates_input = uses_global_rng = False

    def __init__(self):
        self.row_counts, self.live_counts, self.references = [], [], []

    def apply_batch(self, batch, seeds):
        self.row_counts.append(len(batch))
        self.live_counts.append(sum(reference() is not None for reference in self.references))
        self.references.append(weakref.ref(images := batch["image"].to_numpy().copy()))
        return batch.with_columns({"image": images[:, :4, :4]})


def load_images(*operators):
    transforms = {f"t{index}": operator for index, operator in enumerate(operators)}
    (batch,) = build_loader(LargeImages(), batch_size=12, train_transforms=transforms, cache="off", num_workers=0)
    return batch["image"]


def test_small_views_do_not_keep_a_whole_batch_of_inputs_in_memory():
    images = load_images(crop := CropAsView(), Normalize(mean=0, std=1))
    assert sorted((images[:, 0, 0, 0] * 255).round().tolist()) == list(range(12))
    assert len(crop.live_counts) >= 12 and max(crop.live_counts) <= 1


def test_the_operator_after_a_built_in_crop_gets_the_whole_batch():
    assert load_images(RandomCrop(8), crop := CropAsView()).shape == (12, 4, 4, 3)
    assert crop.row_counts[-1] == 12
