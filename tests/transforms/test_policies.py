import itertools

import numpy as np
import pytest
from torchvision.transforms import v2

from ocldata.core.columns import RaggedColumn
from ocldata.errors import ConfigError, SampleError
from ocldata.transforms import RandAugment, TrivialAugmentWide
from ocldata.transforms.policies import OPERATIONS
from tests.support import transform_checks as checks

POLICIES = [(RandAugment, v2.RandAugment), (TrivialAugmentWide, v2.TrivialAugmentWide)]


def apply_operation(reference, image, operation, bin_index, sign):
    compute_magnitudes, is_signed = reference._AUGMENTATION_SPACE[OPERATIONS[operation]]
    magnitudes = compute_magnitudes(reference.num_magnitude_bins, *image.shape[-2:])
    magnitude = 0.0 if magnitudes is None else float(magnitudes[bin_index]) * (sign if is_signed else 1)
    return reference._apply_image_or_video_transform(
        image, OPERATIONS[operation], magnitude, reference.interpolation, reference._fill
    )


def create_reference(policy, reference):
    def apply_reference(sample, seed):
        parameters = {name: values[0].tolist() for name, values in policy.draw_parameters(seed).items()}
        image = sample["image"]
        for step in zip(parameters["operations"], parameters["bins"], parameters["signs"], strict=True):
            image = apply_operation(reference, image, *step) if parameters["is_applied"] else image
        return {"image": image}

    return apply_reference


@pytest.mark.parametrize(("policy_type", "reference_type"), POLICIES)
@pytest.mark.parametrize(("shape", "fill"), [((30, 43, 3), [9, 120, 250]), ((2, 21, 34, 1), 77), ((2, 2, 3), None)])
def test_every_operation_matches_torchvision(policy_type, reference_type, shape, fill):
    policy, reference = (cls(interpolation="bilinear", fill=fill) for cls in (policy_type, reference_type))
    assert set(OPERATIONS) == set(reference._AUGMENTATION_SPACE)
    steps = [
        (operation, bin_index, sign)
        for operation, bin_index, sign in itertools.product(range(len(OPERATIONS)), (0, 4, 9, 15, 20, 30), (1, -1))
        if sign == 1 or reference._AUGMENTATION_SPACE[OPERATIONS[operation]][1]
    ]
    sample, (operations, bins, signs) = checks.create_sample(shape), np.array(steps).T[..., None]
    parameters = {"is_applied": np.ones(len(steps), bool), "operations": operations, "bins": bins, "signs": signs}
    results = policy.apply_parameters(RaggedColumn.from_arrays([sample["image"]] * len(steps)), parameters)
    for step, result in zip(steps, results, strict=True):
        expected = apply_operation(reference, checks.to_torchvision(sample)["image"], *step).movedim(-3, -1)
        np.testing.assert_allclose(result.astype(int), expected, atol=1, err_msg=f"{OPERATIONS[step[0]]} {step}")


def test_rand_augment_matches_torchvision():
    policy = RandAugment(num_ops=3, p=0.9)
    checks.check_transform(policy, create_reference(policy, v2.RandAugment()), row_count=24)


def test_trivial_augment_matches_torchvision():
    policy, reference = (cls(11, "bilinear") for cls in POLICIES[1])
    checks.check_transform(policy, create_reference(policy, reference), row_count=24)


def test_zero_operations_change_nothing():
    checks.check_transform(RandAugment(num_ops=0), lambda sample, seed: sample, tolerance=0)


@pytest.mark.parametrize(("policy_type", "reference_type"), POLICIES)
def test_outputs_have_torchvisions_distribution(policy_type, reference_type):
    checks.check_distribution(policy_type(), reference_type(), draw_count=800, shape=(24, 30, 3))


def test_operations_bins_and_signs_are_uniform():
    parameters = TrivialAugmentWide().draw_parameters(checks.create_seeds(100_000))
    is_signed = np.array([v2.TrivialAugmentWide._AUGMENTATION_SPACE[name][1] for name in OPERATIONS])
    signs = parameters["signs"][is_signed[parameters["operations"]]]
    for values, count in [(parameters["operations"], 14), (parameters["bins"], 31), (signs > 0, 2)]:
        np.testing.assert_allclose(np.bincount(values.ravel()), [values.size / count] * count, rtol=0.07)
    assert (parameters["signs"][~is_signed[parameters["operations"]]] == 1).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"magnitude": 31}, "'magnitude' must be an integer from 0 to 30"),
        ({"num_ops": 1.5}, "'num_ops' must be an integer"),
        ({"num_magnitude_bins": 1}, "'num_magnitude_bins' must be an integer from 2"),
        ({"interpolation": "bicubic"}, "Choose from: bilinear, nearest"),
        ({"fill": [0, 300, 0]}, "'fill' must be"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(ConfigError, match=message):
        RandAugment(**arguments)


def test_fill_must_match_the_channels():
    with pytest.raises(SampleError, match="3 channels, one for each value of 'fill'"):
        RandAugment(fill=[1, 2, 3]).apply(checks.create_sample((8, 8, 1)), 0)
