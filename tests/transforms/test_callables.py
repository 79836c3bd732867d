import subprocess
import sys

import numpy as np
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from ocldata import preprocessing
from ocldata import transforms as T
from ocldata.errors import SampleError

JITTER = v2.ColorJitter(0.9)
IMAGE = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


def apply_function(function, value):
    torch.manual_seed(0)
    return T.SimpleTransform({"image": function}).apply({"image": value}, 0)["image"]


@pytest.mark.parametrize("image", [IMAGE, IMAGE[..., :1], IMAGE[..., 0], np.stack([IMAGE, IMAGE // 2])])
@pytest.mark.parametrize(
    "function",
    [
        JITTER,
        v2.Compose([JITTER, v2.Resize(4)]),
        torch.nn.Sequential(JITTER),
        v2.RandomApply([JITTER], 1),
        v2.RandAugment(),
        v2.Lambda(lambda image: JITTER(image)),
        lambda image: JITTER({"image": image, "label": np.int64(1)})["image"],
    ],
)
def test_v2_transforms_apply_to_arrays_and_keep_the_layout(function, image):
    torch.manual_seed(0)
    expected = function(torch.tensor(np.atleast_3d(image)).movedim(-1, -3)).movedim(-3, -1).numpy()
    np.testing.assert_array_equal(
        apply_function(function, image), expected[..., 0] if image.ndim == 2 else expected, strict=True
    )
    assert JITTER(image) is image and "__call__" not in vars(v2.Transform)


def test_v2_transforms_apply_before_to_image_and_in_map():
    expected = apply_function(v2.Compose([v2.ToImage(), JITTER]), IMAGE)
    assert torch.equal(apply_function(v2.Compose([JITTER, v2.ToImage()]), IMAGE), expected)
    result = T.Map(v2.RandomHorizontalFlip(1)).apply({"image": IMAGE, "mask": tv_tensors.Mask(IMAGE[..., 0])}, 0)
    np.testing.assert_array_equal(result["image"], IMAGE[:, ::-1], strict=True)
    np.testing.assert_array_equal(result["mask"], IMAGE[:, ::-1, 0])


@pytest.mark.parametrize(
    ("sample", "message"), [({"a": IMAGE, "b": IMAGE}, "2 arrays"), ({"a": IMAGE.T}, r"shape \[3, 8, 6\]")]
)
def test_ambiguous_v2_input_raises(sample, message):
    with pytest.raises(SampleError, match=message):
        T.Map(JITTER).apply(sample, 0)


def test_traits_follow_declarations():
    @T.pure
    class PureStep(T.Step):
        def apply(self, sample, seed):
            return sample

    class CustomResize(T.Resize):
        def apply(self, sample, seed):
            return sample

    def get_traits(operator):
        return operator.is_deterministic, operator.releases_gil, operator.mutates_input, operator.uses_global_rng

    for operator in (T.Map(preprocessing.DropEntries("a")), T.Resize(8), T.Select("a"), T.VideoDecoder("a")):
        assert get_traits(operator) == (True, True, False, False)
    for operator in (T.Map(dict, pure=True), T.Map(T.pure(lambda sample: sample)), PureStep()):
        assert get_traits(operator) == (True, False, True, False)
    for operator in (T.Map(dict), CustomResize(8)):
        assert get_traits(operator) == (False, False, True, True)
    assert get_traits(T.DecodeRandomStridedWindow(2, "a")) == (False, True, False, False)


def test_prefix_and_remainder_equal_the_whole():
    whole = T.SimpleTransform({"image": v2.Compose([v2.Resize(4), JITTER])})
    prefix, remainder = whole.split_deterministic_prefix()
    assert prefix.is_deterministic and remainder.random and whole.random
    torch.manual_seed(0)
    actual = remainder.apply(prefix.apply({"image": IMAGE}, 0), 0)["image"]
    np.testing.assert_array_equal(actual, apply_function(whole.transforms["image"], IMAGE))
    assert T.SimpleTransform({"image": JITTER}).split_deterministic_prefix() is None


def test_v2_applies_in_the_call_that_first_imports_it():
    script = """
import sys
import numpy as np
from ocldata.operators.torchvision_adapter import apply_torchvision_to_arrays

image = np.zeros((2, 2, 3), np.uint8)
with apply_torchvision_to_arrays():
    assert "torchvision" not in sys.modules
    from torchvision.transforms import v2
    print(v2.RandomInvert(1)(image).min())
print(v2.RandomInvert(1)(image).max())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["255", "0"]


@pytest.mark.parametrize("function", [JITTER, v2.Resize(4), v2.RandomHorizontalFlip(1)])
def test_v2_transforms_keep_the_layout_of_decoded_clips_and_batches(function):
    frames = torch.tensor(np.stack([IMAGE, IMAGE // 2]))
    torch.manual_seed(0)
    expected = function(frames.movedim(-1, -3).contiguous()).movedim(-3, -1)
    for wrapped in (function, lambda value: function(value)):
        torch.testing.assert_close(apply_function(wrapped, frames), expected, rtol=0, atol=0)
