import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from torch.nn.functional import one_hot
from torchvision.ops import box_convert, masks_to_boxes

from ocldata.collate import collate_with_autopadding
from ocldata.errors import ConfigError, SampleError
from ocldata.transforms.geometry import CenterCrop, RandomHorizontalFlip, Resize
from ocldata.transforms.masks import BoxesFromMasks, CocoInstances, OneHotMasks


def apply_steps(sample, *steps):
    for value in sample.values():
        value.flags.writeable = False
    for step in steps:
        sample = next(step([sample]))
    return sample


def compute_expected_one_hot(ids, classes):
    return one_hot(torch.tensor(ids.astype(np.int64)), classes).movedim(-1, -3).numpy().astype(np.uint8)


@given(arrays(np.uint8, array_shapes(min_dims=3, max_dims=4, max_side=9)), st.sampled_from(["u1", "?", "f4", "i1"]))
def test_stack_becomes_one_hot_of_argmax(stack, dtype):
    stack = stack.astype(dtype)[..., ::-1]
    result = apply_steps({"mask": stack[..., None]}, OneHotMasks())["mask"]
    np.testing.assert_array_equal(result, compute_expected_one_hot(stack.argmax(-3), stack.shape[-3]), strict=True)


def test_axis_selects_entity_axis():
    stack = np.random.default_rng(0).integers(0, 3, (20, 70, 5, 1), np.uint8)
    result = apply_steps({"mask": stack}, OneHotMasks(axis=-2))["mask"]
    np.testing.assert_array_equal(result, compute_expected_one_hot(stack[..., 0].argmax(-1), 5))


@pytest.mark.parametrize(("classes", "dtype"), [(11, "u1"), (256, "u1"), (300, "u1"), (300, "i8"), (4, "f4")])
def test_ids_become_one_hot(classes, dtype):
    ids = np.random.default_rng(0).integers(0, classes, (2, 9, 7)).astype(dtype)
    for stored in (ids, ids[..., None]):
        result = apply_steps({"ids": stored}, OneHotMasks("ids", classes))["ids"]
        np.testing.assert_array_equal(result, compute_expected_one_hot(ids, classes), strict=True)


@pytest.mark.parametrize(("classes", "channels"), [("auto", 3), (5, 5), (256, 256)])
def test_void_pixels_are_in_no_channel(classes, channels):
    masks = apply_steps({"mask": np.uint8([[0, 2, 255]])}, OneHotMasks(classes=classes, void=255))["mask"]
    assert masks.shape == (channels, 1, 3)
    assert np.argwhere(masks).tolist() == [[0, 0, 0], [2, 0, 1]]


@pytest.mark.parametrize(
    ("classes", "ids", "message"),
    [
        (3, [[0, 3]], "0 to 2, but has 3"),
        (3, [[0, -1]], "but has -1"),
        (3, [[0, 0.5]], "integers"),
        ("auto", [[0, 10**9]], "0 to 4096"),
        (None, [[0, 1]], "give 'classes'"),
    ],
)
def test_out_of_range_ids_raise(classes, ids, message):
    with pytest.raises(SampleError, match=f"field 'mask'.*{message}"):
        apply_steps({"mask": np.array(ids)}, OneHotMasks(classes=classes))


@pytest.mark.parametrize("arguments", [{"classes": 0}, {"classes": "all"}, {"axis": 0}, {"void": 255}, {"field": []}])
def test_invalid_argument_error_names_the_argument(arguments):
    with pytest.raises(ConfigError, match=f"^'?{next(iter(arguments))}"):
        OneHotMasks(**arguments)


@given(arrays(bool, st.tuples(st.integers(0, 4), st.integers(1, 9), st.integers(2, 9))))
def test_boxes_enclose_their_masks_also_after_a_flip(masks):
    sample = apply_steps({"mask": masks}, BoxesFromMasks())
    present = masks.any(axis=(1, 2))
    expected = np.full((len(masks), 4), -1, np.float32)
    expected[present] = masks_to_boxes(torch.tensor(masks[present])).numpy() + np.float32([0, 0, 1, 1])
    np.testing.assert_array_equal(sample["boxes"], expected, strict=True)
    flipped = apply_steps(
        sample, RandomHorizontalFlip(1, images=[], masks="mask", boxes="boxes"), BoxesFromMasks(boxes="new")
    )
    np.testing.assert_array_equal(flipped["boxes"], flipped["new"])


def create_coco_sample():
    masks = np.zeros((2, 20, 30, 1), np.uint8)
    masks[0, 2:8, 6:10] = masks[1, 10:20, 12:30] = 1
    return {
        "image": np.zeros((20, 30, 3), np.uint8),
        "instance_mask": masks,
        "instance_bbox": np.float32([[6, 2, 4, 6], [12, 10, 18, 10]]),
        "instance_category": np.uint8([3, 90]),
    }


def test_coco_boxes_become_corners():
    expected = box_convert(torch.tensor(create_coco_sample()["instance_bbox"]), "xywh", "xyxy")
    np.testing.assert_array_equal(apply_steps(create_coco_sample(), CocoInstances())["instance_bbox"], expected)


def test_coco_samples_with_and_without_instances_collate():
    fields = {"masks": "instance_mask", "boxes": "instance_bbox"}
    steps = CocoInstances(), Resize(40, **fields), CenterCrop(40, **fields), BoxesFromMasks("instance_mask")
    empty, full = (
        apply_steps({"image": np.zeros((50, 41, 3), np.uint8)}, *steps),
        apply_steps(create_coco_sample(), *steps),
    )
    batch = collate_with_autopadding([empty, full])
    assert batch["instance_mask"].shape == (2, 2, 40, 40)
    assert batch["instance_category"].tolist() == [[0, 0], [3, 90]]
    assert batch["instance_bbox"].tolist() == batch["boxes"].tolist()
    assert collate_with_autopadding([empty, empty])["instance_mask"].shape == (2, 0, 40, 40)
    assert all(step.is_deterministic and not step.mutates_input for step in steps)


def test_coco_fields_are_optional_and_lengths_must_match():
    assert CocoInstances(masks=None, categories=None).fields == ("image", "instance_bbox")
    with pytest.raises(SampleError, match="number of instances"):
        apply_steps(create_coco_sample() | {"instance_category": np.uint8([3])}, CocoInstances())


@pytest.mark.parametrize("ids", [[0, 255], [1, 255], [255, 255]])
def test_meaning_of_255_does_not_depend_on_the_sample(ids):
    def get_channels_of_255(**arguments):
        masks = apply_steps({"mask": np.uint8([ids])}, OneHotMasks(classes="auto", **arguments))["mask"]
        return np.flatnonzero(masks[:, 0, 1]).tolist()

    assert get_channels_of_255(void=255) == get_channels_of_255(void=255, binary=True) == []
    assert get_channels_of_255(binary=True) == [1]
    assert get_channels_of_255(void=-1) == [255]
    with pytest.raises(ConfigError, match=r"void=255.*binary=true"):
        get_channels_of_255()


def test_drop_crowds_filters_every_instance_field_and_requires_flags():
    step, extras = CocoInstances(drop_crowds=True), {"instance_area": np.float32([24, 180])}
    sample = apply_steps(create_coco_sample() | extras | {"instance_is_crowd": np.bool([True, False])}, step)
    assert sample["instance_mask"].sum(axis=(1, 2)).tolist() == sample["instance_area"].tolist() == [180]
    assert (sample["instance_category"].tolist(), sample["instance_bbox"].tolist()) == ([90], [[12, 10, 30, 20]])
    assert apply_steps({"image": sample["image"]}, step)["instance_is_crowd"].shape == (0,)
    with pytest.raises(ConfigError, match="no field 'instance_is_crowd'"):
        apply_steps(create_coco_sample(), step)


@pytest.mark.parametrize(("flags", "count"), [({}, 2), ({"instance_is_crowd": np.bool([True, False])}, 1)])
def test_auto_drops_crowds_where_they_are_flagged_and_delivers_no_flags(flags, count):
    sample = apply_steps(create_coco_sample() | flags, CocoInstances(drop_crowds="auto"))
    assert len(sample["instance_mask"]) == count and "instance_is_crowd" not in sample


@pytest.mark.parametrize("step", [OneHotMasks(), OneHotMasks(classes="auto"), BoxesFromMasks()])
def test_rgb_mask_raises(step):
    with pytest.raises(SampleError, match=r"decode: \{mask: labels\}"):
        step.apply({"mask": np.ones((24, 32, 3), np.uint8)}, 0)
