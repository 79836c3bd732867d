import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from ocldata import transforms as T
from ocldata.errors import ConfigError, SampleError
from tests.support.transform_checks import (
    apply_to_samples,
    check_distribution,
    check_transform,
    create_sample,
    create_seeds,
    from_torchvision,
    to_torchvision,
)

FIELDS = {"masks": "mask", "boxes": "boxes"}
AFFINE = {"degrees": 40, "translate": (0.3, 0.1), "scale": (0.6, 1.5), "shear": (-20, 10, 0, 15)}


def create_reference(transform, function, **options):
    def apply_reference(sample, seed):
        drawn = transform.draw_parameters(np.array([sample["image"].shape[-2:]]), seed)
        parameters = {name: values[..., 0].tolist() for name, values in drawn.items()}
        if not parameters.pop("is_applied"):
            return sample
        mask_options = options | ({"fill": transform.mask_fill[0]} if "fill" in options else {})
        return {
            field: function(value, **parameters, **(mask_options if field == "mask" else options))
            for field, value in sample.items()
        }

    return apply_reference


def test_vertical_flip_matches_torchvision():
    transform = T.RandomVerticalFlip(**FIELDS)
    check_transform(transform, create_reference(transform, v2.functional.vertical_flip), tolerance=0)


@pytest.mark.parametrize(
    "options",
    [{}, {"interpolation": "bilinear", "fill": 99, "center": [3, 7]}, {"interpolation": "bilinear", "fill": None}],
)
@pytest.mark.parametrize("name", ["affine", "rotate"])
def test_warps_match_torchvision(name, options):
    transform_type, arguments = (T.RandomAffine, AFFINE) if name == "affine" else (T.RandomRotation, {"degrees": 180})
    transform = transform_type(**arguments, **options, **FIELDS, mask_fill=9 * bool(options), p=0.8)
    reference = create_reference(transform, getattr(v2.functional, name), **options)
    check_transform(transform, reference, tolerance=1, max_mismatch_fraction=0.002)


@pytest.mark.parametrize("degrees", [180, (90, 90), (180, 180), (0, 0)])
def test_expanded_rotation_matches_torchvision(degrees):
    transform = T.RandomRotation(degrees, expand=True, masks="mask")
    check_transform(transform, create_reference(transform, v2.functional.rotate, expand=True), tolerance=0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RandomVerticalFlip", {"p": 0.2}),
        ("RandomAffine", AFFINE),
        ("RandomAffine", {"degrees": 0, "shear": 30}),
        ("RandomRotation", {"degrees": (10, 80)}),
    ],
)
def test_distribution_matches_torchvision(name, options):
    def measure(sample):
        return np.append(sample["boxes"].round(2), sample["image"][::5, ::5, 0])

    check_distribution(getattr(T, name)(**options, **FIELDS), getattr(v2, name)(**options), measure, draw_count=300)


@pytest.mark.parametrize("dtype", [np.float32, np.uint16])
def test_bilinear_warp_of_other_dtypes_matches_torchvision(dtype):
    options = {"interpolation": "bilinear", "fill": [1, 20, 300]}
    transform, sample = T.RandomAffine(**AFFINE, **options), create_sample((2, 11, 17, 3))
    sample["image"] = sample["image"].astype(np.float32) * 100
    reference = create_reference(transform, v2.functional.affine, **options)
    expected = from_torchvision(reference({"image": to_torchvision(sample)["image"]}, create_seeds(1)))
    (result,) = apply_to_samples(transform, [{"image": sample["image"].astype(dtype)}], create_seeds(1))
    assert result["image"].dtype == dtype
    np.testing.assert_allclose(result["image"], expected["image"], atol=0.6)


@pytest.mark.parametrize("flow_order", ["yx", "xy"])
@pytest.mark.parametrize(
    ("name", "options"),
    [("RandomVerticalFlip", {}), ("RandomAffine", AFFINE), ("RandomRotation", {"degrees": 180, "expand": True})],
)
def test_flow_and_boxes_follow_the_pixels(name, options, flow_order):
    masks, flow = np.zeros((2, 120, 160), bool), np.zeros((120, 160, 2), np.int16)
    masks[0, 45:55, 65:75] = masks[1, 55:65, 85:95] = True
    flow[masks[0]] = (10, 20) if flow_order == "yx" else (20, 10)
    boxes = np.array([[65, 45, 75, 55], [-1, -1, -1, -1], [80, 40, 80, 70]])
    transform = getattr(T, name)(**options, images=(), flows="flow", flow_order=flow_order, **FIELDS)
    for result in apply_to_samples(transform, [{"mask": masks, "flow": flow, "boxes": boxes}] * 4, create_seeds(4)):
        first, second = (np.argwhere(mask) + 0.5 for mask in result["mask"])
        vectors = result["flow"][result["mask"][0]][:, :: 1 if flow_order == "yx" else -1]
        assert np.abs(vectors - (second.mean(axis=0) - first.mean(axis=0))).max() < 0.5
        box, padding, line = result["boxes"]
        assert np.abs(box.reshape(2, 2).mean(axis=0)[::-1] - first.mean(axis=0)).max() < 0.3
        assert (padding == -1).all() and (line[2:] - line[:2]).prod() == 0


def test_samples_without_instances():
    sample = {"image": torch.zeros(5, 7, 3).byte(), "mask": np.zeros((0, 5, 7), np.uint8), "boxes": []}
    result = T.RandomRotation((90, 90), expand=True, **FIELDS).apply(sample, 0)
    assert [value.shape for value in result.values()] == [(7, 5, 3), (0, 7, 5), (0, 4)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"degrees": -1}, "'degrees'"),
        ({"shear": (1, 2, 3)}, "'shear'"),
        ({"scale": (0, 1)}, "'scale'"),
        ({"translate": (2, 0)}, "'translate'"),
        ({"center": 3}, "'center'"),
        ({"interpolation": "bicubic"}, "interpolation 'bicubic'"),
        ({"fill": (1, 2)}, "'fill' has 2 values"),
        ({"mask_fill": -1}, "'mask_fill' .* does not fit uint8"),
    ],
)
def test_invalid_arguments(options, message):
    with pytest.raises((ConfigError, SampleError), match=message):
        T.RandomAffine(**{"degrees": 1} | options, **FIELDS).apply(create_sample((4, 4, 3)), 0)
