from collections import OrderedDict
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import transforms as v1
from torchvision.transforms import v2

from ocldata import preprocessing
from ocldata import transforms as T
from ocldata.transforms.composed import apply_callable, is_random, split_cacheable_prefix

FLOATS = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.5])]
UINT8 = [v2.ToImage(), v2.Resize(90), v2.CenterCrop(80)]


class Jittered(v2.Resize):
    pass


def add_hook(step):
    step.register_forward_hook(lambda *_: None)
    return step


@pytest.mark.parametrize(
    ("steps", "cached"),
    [
        ([*UINT8, v2.RandomHorizontalFlip(), *FLOATS], 3),
        ([*UINT8, *FLOATS], 3),
        ([v1.ToTensor(), v1.Resize(8), v1.Normalize(0, 1)], 3),
        ([v1.ToTensor(), v1.Normalize(0, 1)], 0),
        ([v2.ToImage(), v2.ToDtype(torch.uint8, scale=True), v2.Resize(8), *FLOATS], 3),
        ([preprocessing.VideoToTensor(), preprocessing.NormalizeVideo(0.5, 0.5), v1.RandomCrop(8)], 0),
        ([v1.ToPILImage(), v1.RandomResizedCrop(8)], 0),
        ([v1.ToPILImage(), v1.Resize(8), v1.RandomCrop(8)], 2),
        ([v2.ToImage(), v2.RandomCrop(8), v2.Resize(4)], 1),
        ([v2.ToImage(), v2.Resize(9), v2.RandomResizedCrop(8)], 2),
        ([v2.ToImage(), Jittered(8)], 1),
        ([v2.ToImage(), add_hook(v2.Resize(8))], 1),
        ([v2.ToImage(), v2.RandomApply([v2.Resize(8)])], 1),
        ([lambda image: image, v2.Resize(8)], 0),
        ([T.pure(lambda image: image), v2.Resize(8)], 2),
    ],
)
def test_prefix_ends_at_unknown_step_or_trailing_float_conversion(steps, cached):
    prefix, remainder = split_cacheable_prefix(v2.Compose([v1.Compose(steps[:1]), *steps[1:]]))
    assert list(map(type, prefix.transforms if prefix else [])) == list(map(type, steps[:cached]))
    assert (remainder.transforms if remainder else []) == steps[cached:]


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2")
def test_a_random_resized_crop_starts_from_the_decoded_image():
    steps = [v2.ToImage(), v2.ToDtype(torch.uint8, scale=True), v2.RandomResizedCrop(8), v2.Resize(4)]
    prefix, remainder = split_cacheable_prefix(v2.Compose(steps))
    assert prefix is None and remainder.transforms == steps


@given(
    st.tuples(st.integers(1, 9), st.integers(1, 70)),
    st.sampled_from([(), (1,), (3,), (4,)]),
    st.sampled_from([np.uint8, np.int16]),
    st.sampled_from([v2.ToImage(), v1.ToTensor()]),
    st.integers(1, 2),
)
def test_an_array_becomes_the_tensor_that_torchvision_makes(size, channels, dtype, convert, stride):
    image = np.random.default_rng(0).integers(0, 256, size + channels, dtype)[:, ::stride]
    result, expected = apply_callable(convert, image), convert(image)
    assert type(result) is type(expected) and result.is_contiguous()
    assert result.dtype == expected.dtype and torch.equal(result, expected)


@settings(max_examples=300)
@given(
    st.tuples(st.integers(1, 70), st.integers(1, 70)),
    st.tuples(st.integers(1, 40), st.integers(1, 40)),
    st.sampled_from([[], [v2.ToDtype(torch.uint8, scale=True)], [v2.CenterCrop(20)], [v2.Resize(30)], FLOATS]),
    st.sampled_from([v2.Resize, v2.RandomResizedCrop, v1.Resize]),
    st.sampled_from([v2.InterpolationMode(name) for name in ("nearest", "nearest-exact", "bilinear", "bicubic")]),
    st.booleans(),
)
def test_a_resize_gives_what_it_does_in_torchvisions_own_layout(stored, size, before, kind, interpolation, antialias):
    image = np.random.default_rng(0).integers(0, 256, (*stored, 3), np.uint8)
    chain = v2.Compose([v2.ToImage(), *before, kind(size, interpolation=interpolation, antialias=antialias)])
    results = []
    for run in (chain, partial(apply_callable, chain)):
        torch.manual_seed(0)
        results.append(run(image))
    expected, result = results
    assert type(result) is type(expected) and torch.equal(result, expected)
    assert result.is_contiguous() or result.stride() == expected.stride()


def test_a_single_pixel_keeps_the_layout_that_torchvision_gives_it():
    chain, pixel = v2.Compose([v2.ToImage(), v2.Resize((4, 4))]), np.ones((1, 1, 3), np.uint8)
    assert apply_callable(chain, pixel).stride() == chain(pixel).stride()


def test_random_steps_are_known_as_such():
    assert all(map(is_random, [v1.RandomCrop(8), v2.AugMix(), v2.Compose([v2.ToImage(), v2.ColorJitter(0.5)])]))
    assert not any(map(is_random, [*UINT8, *FLOATS, np.random.permutation]))


def test_sequential_is_flattened_regardless_of_module_names():
    steps = OrderedDict(transforms=torch.nn.Sequential(v2.ToImage()), flip=v2.RandomHorizontalFlip())
    assert split_cacheable_prefix(torch.nn.Sequential(steps))[1].transforms == [steps["flip"]]
