"""A stage that queues its kernels gives the batches of one that runs each at once."""

from unittest import mock

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from ocldata import transforms as T
from ocldata.core.batch import ColumnBatch
from ocldata.loading import build_loader
from ocldata.planning.passes import fusion
from ocldata.sources.base import Source
from tests.support.batches import assert_same

FIELDS = {"masks": "mask", "boxes": "boxes", "flows": "flow"}
CROP = T.RandomResizedCrop(12, **FIELDS)
GEOMETRY = [CROP, T.RandomResizedCrop(9, interpolation="nearest", **FIELDS), T.RandomHorizontalFlip(**FIELDS)]
COLORS = [T.ColorJitter(0.4, 0.4, 0.4, 0.1, p=0.7), T.RandomGrayscale(0.5), T.GaussianBlur(3), T.RandomSolarize(99)]
POLICIES = [T.RandAugment(), T.TrivialAugmentWide()]
ENDINGS = [[], [T.Normalize()], [T.Normalize(), T.RandomErasing()], [T.Normalize(), *[T.RandomErasing()] * 2]]


class Scenes(Source):
    fields = ("image", "mask", "boxes", "flow")
    has_encoded_fields = False  # So that batches arrive whole, as from a cache.

    def __init__(self, channel_counts, dtype):
        self.samples = [
            {
                "image": (rng := np.random.default_rng(row)).integers(0, 256, (16, 20, channel_count)).astype(dtype),
                "mask": rng.integers(0, 9, (16, 20), np.uint8),
                "boxes": rng.random((2, 4)) * 16,
                "flow": rng.normal(size=(16, 20, 2)),
            }
            for row, channel_count in enumerate(channel_counts * 3)
        ]

    def __len__(self):
        return len(self.samples)

    def read_rows(self, rows, fields):
        return ColumnBatch.from_samples([self.samples[row] for row in rows])


def create_loader(source, steps):
    transforms = {f"t{index}": step for index, step in enumerate(steps)}
    return build_loader(source, batch_size=6, num_workers=0, train_transforms=transforms, collate=list)


def assert_queueing_changes_nothing(source, steps):
    queued = create_loader(source, steps)
    stage = queued.plan.sample_stages[-1]
    assert stage.queues_kernels == (len(stage.nodes) > 1)
    actual = list(queued)
    with mock.patch.object(fusion, "_QUEUEABLE_TYPES", set()):
        assert_same(actual, list(create_loader(source, steps)))


@given(
    st.lists(st.sampled_from(GEOMETRY + COLORS + POLICIES), min_size=1, max_size=4),
    st.sampled_from(ENDINGS),
    st.sampled_from([[3, 3], [1, 1], [1, 3]]),
)
@example([CROP, *POLICIES], ENDINGS[2], [1, 3])  # Rows are normalized one at a time, and then concatenated.
@example([CROP, *COLORS], ENDINGS[3], [3, 3])  # The second erasing reads the pixels.
def test_queued_kernels_give_the_same_batches(steps, ending, channel_counts):
    assert_queueing_changes_nothing(Scenes(channel_counts, np.uint8), steps + ending)


def test_other_dtypes_are_not_queued():
    assert_queueing_changes_nothing(Scenes([3, 3], np.uint16), GEOMETRY + ENDINGS[2])


def test_a_subclass_keeps_its_stage_from_queueing():
    class CustomCrop(T.RandomResizedCrop):
        pass

    plan = create_loader(Scenes([3, 3], np.uint8), [CustomCrop(8), *POLICIES]).plan
    assert not plan.sample_stages[-1].queues_kernels
