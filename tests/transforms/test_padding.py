import numpy as np
import pytest
from torchvision import tv_tensors
from torchvision.transforms import v2

from ocldata import transforms as T
from ocldata.errors import ConfigError, SampleError
from tests.support.transform_checks import SHAPES, apply_to_samples, check_transform, create_sample, create_seeds


@pytest.mark.parametrize("padding", [2, [1, 3], [0, 1, 2, 5]])
def test_constant_padding_matches_torchvision(padding):
    reference = v2.Pad(padding, {tv_tensors.Mask: 9, "others": 200})
    transform = T.Pad(padding, 200, mask_fill=9, masks="mask", boxes="boxes")
    check_transform(transform, lambda sample, _: reference(sample), tolerance=0)
    assert transform.is_deterministic


def test_negative_padding_and_color_fill_match_torchvision():
    reference = v2.Pad([-2, 3, 1, -4], {tv_tensors.Mask: 0, "others": (1, 2, 3)})
    transform, shapes = T.Pad([-2, 3, 1, -4], (1, 2, 3), masks="mask", boxes="boxes"), {"dense": SHAPES["dense"]}
    check_transform(transform, lambda sample, _: reference(sample), tolerance=0, shapes=shapes)


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric"])
@pytest.mark.parametrize("shape", [(1, 1, 3), (2, 3, 1), (2, 12, 9, 3)])
def test_other_modes_match_numpy(mode, shape):
    sample = create_sample(shape)
    sample["mask"] = sample["mask"].astype(np.int32)
    result = T.Pad([7, 1, 2, 5], padding_mode=mode, masks="mask").apply(dict(sample), 0)
    for field in ("image", "mask"):
        np.testing.assert_equal(
            result[field], np.pad(sample[field], [(0, 0), (1, 5), (7, 2), (0, 0)][-len(shape) :], mode)
        )


def test_probability():
    transform = T.Pad(1, p=0.25)
    results = apply_to_samples(transform, [create_sample((1, 1, 1))] * 400, create_seeds(400))
    assert transform.random and 70 < sum(result["image"].shape == (3, 3, 1) for result in results) < 130


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padding": [1, 2, 3]}, "'padding'"),
        ({"padding": 0.5}, "integers"),
        ({"padding": -2}, "leaves no pixel"),
        ({"padding": 10**9}, "past the limit"),
        ({"padding": 1, "padding_mode": "reflekt"}, "Did you mean 'reflect'"),
        ({"padding": 1, "padding_mode": "edge", "boxes": "boxes"}, "need padding_mode 'constant'"),
        ({"padding": 1, "fill": 256}, "does not fit uint8"),
    ],
)
def test_invalid_arguments(options, message):
    with pytest.raises((ConfigError, SampleError), match=message):
        T.Pad(**options).apply(create_sample((4, 4, 3)), 0)
