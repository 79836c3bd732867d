import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from ocldata import transforms as T
from ocldata.errors import SampleError
from tests.support.batches import assert_same

FIELDS = {"masks": "mask", "boxes": "boxes", "flows": "flow"}
SIDES = st.integers(5, 40)
SIZES = st.tuples(SIDES, SIDES)
OPERATORS = st.one_of(
    st.builds(lambda size: T.RandomResizedCrop(size, **FIELDS), SIZES),
    st.builds(lambda size: T.RandomCrop(size, pad_if_needed=True, **FIELDS), SIZES),
    st.builds(lambda size: T.CenterCrop(size, **FIELDS), SIZES),
    st.builds(lambda size: T.Resize(size, **FIELDS), SIDES | SIZES),
    st.builds(lambda size, crop: T.Resize(size, **FIELDS).fuse(T.CenterCrop(crop, **FIELDS)), SIDES, SIZES),
    st.builds(lambda size, crop: T.CenterCrop(crop, **FIELDS).fuse(T.Resize(size, **FIELDS)), SIDES, SIZES),
    st.just(T.RandomHorizontalFlip(**FIELDS)),
)


@given(OPERATORS, st.lists(SIZES, min_size=1, max_size=2), st.sampled_from([np.uint8, np.uint16]))
def test_batch_equals_its_rows_and_matches_inferred_schema(operator, sizes, dtype):
    rng = np.random.default_rng(0)
    samples = [
        {
            "image": rng.integers(0, 256, (2, *size, 3), dtype),
            "mask": rng.integers(0, 9, (count, *size), np.int16),
            "boxes": rng.random((count, 4)) * 40,
            "flow": rng.integers(-9, 9, (*size, 2)),
        }
        for count, size in enumerate(sizes * 2)
    ]
    seeds = rng.integers(0, 2**64, len(samples), np.uint64)
    expected = list(map(operator.apply, samples, seeds.tolist(), strict=True))
    batch = T.ColumnBatch.from_samples(samples)
    ragged = T.ColumnBatch({field: column.to_ragged() for field, column in batch.columns.items()})
    assert_same(list(operator.apply_batch(batch, seeds)), expected)
    assert_same(list(operator.apply_batch(ragged, seeds)), expected)
    schema = operator.infer_schema({field: T.FieldSpec(x.dtype, x.shape) for field, x in samples[1].items()})
    assert schema == {field: T.FieldSpec(x.dtype, x.shape, operator.roles[field]) for field, x in expected[1].items()}


@given(
    SIZES,
    SIZES,
    st.sampled_from([(0.08, 1), (1, 1)]),
    st.sampled_from(["nearest", "nearest-exact", "bilinear", "bicubic"]),
    st.sampled_from([np.uint8, np.uint16, np.float32]),
    st.integers(1, 4),
    st.sampled_from(["yx", "xy"]),
)
@example((9, 9), (9, 9), (1, 1), "bilinear", np.uint8, 3, "yx")
def test_fused_crop_and_flip_equal_the_two_steps(image_size, size, scale, interpolation, dtype, channels, flow_order):
    rng, fields = np.random.default_rng(0), FIELDS | {"flow_order": flow_order}
    batch = T.ColumnBatch(
        {
            "image": rng.integers(0, 256, (8, 2, *image_size, channels)).astype(dtype),
            "mask": rng.integers(0, 9, (8, 3, *image_size), np.int16),
            "boxes": np.append(rng.random((8, 2, 4), np.float32) * 40, -np.ones((8, 1, 4), np.float32), axis=1),
            "flow": rng.normal(size=(8, *image_size, 2)),
        }
    )
    seeds = rng.integers(0, 2**64, (2, 8), np.uint64)
    crop, flip = (
        T.RandomResizedCrop(size, scale, interpolation=interpolation, **fields),
        T.RandomHorizontalFlip(**fields),
    )
    expected = flip.apply_batch(crop.apply_batch(batch, seeds[0]), seeds[1])
    assert_same(list(crop.fuse(flip).apply_batch(batch, seeds)), list(expected))


def test_a_crop_is_fused_with_one_flip_of_the_same_fields():
    crop, flip = T.RandomResizedCrop(8), T.RandomHorizontalFlip()
    assert crop.fuse(flip).fuse(flip) is None and crop.fused_flip is None
    assert crop.fuse(T.RandomHorizontalFlip(masks="mask")) is None


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize(
    "operator",
    [T.Resize(224), T.CenterCrop(10**5), T.RandomResizedCrop(10**10), T.CenterCrop(10**5).fuse(T.Resize(8))],
)
def test_output_above_size_limit_raises(operator, dtype):
    with pytest.raises(SampleError, match="past the limit"):
        operator.apply({"image": np.zeros((60000, 1, 3), dtype)}, 0)
