import numpy as np
import pytest
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from ocldata import transforms as T
from ocldata.errors import ConfigError
from tests.support import transform_checks as checks


@pytest.mark.parametrize("constant", [0, Image.Resampling.BILINEAR, Image.Resampling.BICUBIC])
def test_interpolation_may_be_a_constant_of_pil(constant):
    expected = v2.functional._geometry._check_interpolation(constant).value
    assert T.RandomResizedCrop(8, interpolation=constant).interpolation == expected


@pytest.mark.parametrize("fill", [{tv_tensors.Image: (1, 2, 3), "others": 9}, {tv_tensors.Mask: 255, "others": 0}])
@pytest.mark.parametrize(("name", "argument"), [("Pad", 2), ("RandomRotation", (90, 90))])
def test_fill_may_be_a_mapping(name, argument, fill):
    sample = checks.create_sample((8, 12, 3))
    expected = T.TorchvisionTransform(getattr(v2, name)(argument, fill=fill), masks="mask").apply(dict(sample), 0)
    np.testing.assert_equal(getattr(T, name)(argument, fill=fill, masks="mask").apply(sample, 0), expected)


def test_fill_keys_may_be_names():
    assert T.RandAugment(fill={"Image": 7, "Mask": 255}).fill.tolist() == [7]
    with pytest.raises(ConfigError, match=r"keys of 'fill'.*'mask'"):
        T.Pad(1, fill={"mask": 255})


def test_color_jitter_shows_its_ranges():
    assert repr(T.ColorJitter(0.5, 0, hue=0.1)) == "ColorJitter(brightness=(0.5, 1.5), hue=(-0.1, 0.1))"


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
def test_a_tiny_scale_terminates(interpolation):
    transform = T.RandomAffine(0, scale=(1e-12, 1e-12), interpolation=interpolation, masks="mask")
    result = transform.apply(checks.create_sample((9, 9, 3)), 0)
    assert np.count_nonzero(result["image"].any(axis=-1)) <= 1
