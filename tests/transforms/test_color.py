import itertools
import pickle

import numpy as np
import pytest
import torch
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from ocldata.core.batch import ColumnBatch
from ocldata.core.columns import RaggedColumn
from ocldata.errors import ConfigError
from ocldata.transforms import ColorJitter, GaussianBlur, RandomGrayscale, RandomSolarize
from tests.support import transform_checks as checks

ADJUSTMENTS = F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue


def create_reference(transform, function):
    def apply_reference(sample, seed):
        parameters = {name: values[0].tolist() for name, values in transform.draw_parameters(seed).items()}
        return {"image": function(sample["image"], **parameters)} if parameters.pop("is_applied") else sample

    return apply_reference


def apply_jitter(image, factors, order):
    for index in order:
        image = ADJUSTMENTS[index](image, factors[index])
    return image


def test_jitter_matches_torchvision():
    jitter = ColorJitter(0.8, 0.8, 0.8, 0.5, p=0.8)
    checks.check_transform(jitter, create_reference(jitter, apply_jitter))


@pytest.mark.parametrize("factors", [(1.8, 1.7, 1.9, 0.13), (0.6, 2.0, 0.3, -0.5), (1.2, 0.5, 3.0, 1 / 6)])
def test_jitter_matches_torchvision_in_every_order(factors):
    orders, sample = np.array(list(itertools.permutations(range(4)))), checks.create_sample((50, 61, 3))
    sample["image"].reshape(-1, 3)[:216] = list(itertools.product([0, 1, 127, 128, 254, 255], repeat=3))
    parameters = {"is_applied": np.ones(24, bool), "factors": np.tile(factors, (24, 1)), "order": orders}
    results = ColorJitter(1, 1, 1, 0.5).apply_parameters(RaggedColumn.from_arrays([sample["image"]] * 24), parameters)
    for order, result in zip(orders, results, strict=True):
        expected = apply_jitter(checks.to_torchvision(sample)["image"], factors, order).permute(1, 2, 0)
        np.testing.assert_allclose(result.astype(int), expected, atol=2, err_msg=str(order))


@pytest.mark.parametrize("shift", [-0.5, -1 / 3, -1e-9, 0.07, 0.4])
def test_hue_is_exact_across_the_color_cube(shift):  # Later steps would amplify a difference of one level.
    levels = np.array([0, 1, 2, *range(9, 254, 9), 254, 255], np.uint8)
    image = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(len(levels), -1, 3)
    expected = F.adjust_hue(torch.from_numpy(image).permute(2, 0, 1), shift).permute(1, 2, 0)
    np.testing.assert_array_equal(ColorJitter(hue=[shift, shift]).apply({"image": image}, 0)["image"], expected)


def test_contrast_of_a_large_image_matches_torchvision():
    jitter = ColorJitter(contrast=0.9)
    reference = create_reference(jitter, lambda image, factors, order: F.adjust_contrast(image, factors[1]))
    checks.check_transform(jitter, reference, row_count=1, shapes={"large": [(300, 301, 3)]})


def test_jitter_without_ranges_changes_nothing():
    checks.check_transform(ColorJitter(0, [1, 1], None, 0), lambda sample, seed: sample, tolerance=0)


@pytest.mark.parametrize("arguments", [(0.4, 1.5, [0.2, 0.9], 0.1), (2, [1, 3], 0.3, [-0.5, 0.2])])
def test_jitter_parameters_have_torchvisions_distribution(arguments):
    torch.manual_seed(0)
    reference = v2.ColorJitter(*arguments)
    draws = (reference.make_params([]).values() for _ in range(2000))
    expected = [[*order.tolist(), *factors] for order, *factors in draws]
    actual = ColorJitter(*arguments).draw_parameters(checks.create_seeds(2000))
    checks.assert_same_distribution(np.hstack([actual["order"], actual["factors"]]), expected)
    assert len(np.unique(actual["order"], axis=0)) == 24


def test_grayscale_matches_torchvision():
    gray = RandomGrayscale(0.7)
    reference = create_reference(gray, lambda image: F.rgb_to_grayscale_image(image, image.shape[-3]))
    checks.check_transform(gray, reference, tolerance=1)


@pytest.mark.parametrize("threshold", [0, 127.5, 128, 255])
def test_solarize_matches_torchvision(threshold):
    solarize = RandomSolarize(threshold, 0.8)
    reference = create_reference(solarize, lambda image: F.solarize(image, threshold))
    checks.check_transform(solarize, reference, tolerance=0, shapes=checks.SHAPES | {"rgba": [(9, 9, 4)]})


@pytest.mark.parametrize(
    ("size", "sigma"), [((9, 9), (0.1, 2)), ((23, 3), (1, 9)), ((1, 13), 1.5), ((255, 1), (20, 200))]
)
def test_blur_matches_torchvision(size, sigma):
    def apply_blur(image, sigma):  # torchvision cannot reflect an image that is smaller than the radius.
        x, y = (side // 2 + 1 for side in size)
        padded = np.pad(image.numpy(), [(0, 0)] * (image.ndim - 2) + [(y, y), (x, x)], "reflect")
        return F.gaussian_blur(torch.from_numpy(padded), list(size), sigma)[..., y:-y, x:-x]

    blur, shapes = GaussianBlur(size, sigma, p=0.8), checks.SHAPES | {"small": [(2, 3, 4), (5, 1, 2)]}
    checks.check_transform(blur, create_reference(blur, apply_blur), tolerance=1, shapes=shapes)


@pytest.mark.parametrize(
    ("transform", "reference"),
    [
        (ColorJitter(0.4, 0.4, 0.2, 0.1, p=0.7), v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.7)),
        (RandomGrayscale(), v2.RandomGrayscale()),
        (GaussianBlur(9), v2.GaussianBlur(9)),
        (RandomSolarize(100), v2.RandomSolarize(100)),
    ],
)
def test_outputs_have_torchvisions_distribution(transform, reference):
    checks.check_distribution(pickle.loads(pickle.dumps(transform)), reference)


def test_fields_of_a_sample_share_parameters():
    images = np.stack([checks.create_sample((8, 9, 3))["image"]] * 4)
    jitter = ColorJitter(0.5, hue=0.3, images=["left", "right"])
    result = jitter.apply_batch(ColumnBatch({"left": images, "right": torch.tensor(images)}), checks.create_seeds(4))
    np.testing.assert_equal(list(result["left"]), list(result["right"]))
    assert len(np.unique(result["left"].to_numpy(), axis=0)) == 4


@pytest.mark.parametrize(
    ("transform_type", "arguments", "message"),
    [
        (ColorJitter, {"brightness": -1}, "'brightness' must be a number from 0"),
        (ColorJitter, {"contrast": [2, 1]}, "'contrast' must be .* low <= high"),
        (ColorJitter, {"contrast": [2]}, "'contrast' must be one number or"),
        (ColorJitter, {"saturation": "0.4"}, "'saturation' must be a number"),
        (ColorJitter, {"hue": 0.6}, "'hue' must be a number from 0 to 0.5"),
        (ColorJitter, {"hue": [0, float("nan")]}, "'hue' must be a number from -0.5 to 0.5"),
        (RandomGrayscale, {"p": 20}, "'p' must be"),
        (RandomGrayscale, {"images": []}, "distinct fields in 'images'"),
        (GaussianBlur, {"kernel_size": [3, 4]}, "'kernel_size' must be odd"),
        (GaussianBlur, {"kernel_size": 3.5}, "'kernel_size' must be an integer"),
        (GaussianBlur, {"kernel_size": 3, "sigma": [0, 1]}, "'sigma' must be above zero"),
        (GaussianBlur, {"kernel_size": 3, "sigma": [1, 2, 3]}, "'sigma' must be one number or a list of two"),
        (RandomSolarize, {"threshold": 256}, "'threshold' must be a number from 0 to 255"),
    ],
)
def test_invalid_arguments_are_rejected(transform_type, arguments, message):
    with pytest.raises(ConfigError, match=message):
        transform_type(**arguments)
