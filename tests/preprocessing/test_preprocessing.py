import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from PIL import Image
from torch.nn.functional import one_hot
from torchvision.ops import box_convert
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional

from ocldata import preprocessing as pre
from ocldata.errors import ConfigError, SampleError
from ocldata.transforms import Map, SimpleTransform

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
IMAGE = np.zeros((6, 8, 3), np.uint8)


def call_without_mutation(function, value):
    """Call a pickled copy of `function`, and assert that `value` is not mutated."""
    for array in value.values() if isinstance(value, dict) else [value]:
        if isinstance(array, np.ndarray):
            array.flags.writeable = False
    fields, tensor = dict(value) if isinstance(value, dict) else {}, value.clone() if torch.is_tensor(value) else None
    result = pickle.loads(pickle.dumps(function))(value)
    assert tensor is None or torch.equal(tensor, value)
    assert not fields or (fields.keys() == value.keys() and all(value[name] is fields[name] for name in fields))
    return result


def assert_close(actual, expected):
    assert type(actual) is type(expected)
    torch.testing.assert_close(*(v if torch.is_tensor(v) else torch.tensor(v) for v in (actual, expected)))


def generate_noise(*shape, high=256):
    return np.random.default_rng(shape).integers(0, high, shape, np.uint8)


def create_stored_masks(rows):
    """Masks of one row each, as [K,1,W,1]."""
    return np.uint8(rows)[:, None, :, None]


def test_masks_to_tensors():
    mask = generate_noise(2, 3, 4, 5, 1, high=3)[..., ::-1, :]
    tensor = torch.tensor(mask.copy())
    assert_close(call_without_mutation(pre.MaskToTensor(), mask), tensor.squeeze(-1).bool().float())
    assert_close(call_without_mutation(pre.MaskToTensor(singleton_dim_last=False), mask), tensor.bool().float())
    assert_close(call_without_mutation(pre.DenseMaskToTensor(), mask), tensor.squeeze(-1))
    assert_close(call_without_mutation(pre.DenseMaskToTensor(), mask.astype(np.int64)), tensor.squeeze(-1))


@pytest.mark.parametrize("axis", [-4, -5, 1, -2])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_multi_mask(axis, dtype):
    mask = generate_noise(2, 3, 4, 5, 1, high=3).astype(dtype)
    expected = one_hot(torch.tensor(mask.argmax(axis)), mask.shape[axis]).movedim(-1, axis).squeeze(-1).float()
    assert_close(call_without_mutation(pre.MultiMaskToTensor(axis), mask), expected)


@pytest.mark.parametrize(
    ("arguments", "ids", "channels"),
    [
        ({}, [0, 3, 255, 1], [1, 2, 3]),
        ({}, [0, 255], []),
        ({"max_instances": 4}, [0, 2, 255], [1, 2, 3, 4]),
        ({"ignore_typical_background": False}, [0, 2], [0, 1, 2]),
        ({"ignore_typical_background": False}, [0, 255], range(256)),
        ({"ignore_typical_background": False, "max_instances": 3}, [1, 0], [0, 1, 2, 3]),
    ],
)
def test_integer_to_one_hot(arguments, ids, channels):
    expected = np.uint8([[value == channel for value in ids] for channel in channels]).reshape(-1, 1, len(ids), 1)
    assert_close(call_without_mutation(pre.IntegerToOneHotMask(**arguments), create_stored_masks([ids])[0]), expected)


@pytest.mark.parametrize("axis", [-4, -1, 0, 2, 4])
def test_integer_to_one_hot_of_a_clip(axis):
    ids = generate_noise(2, 5, 6, 1, high=4)
    expected = one_hot(torch.tensor(ids).long(), 4).movedim(-1, axis).byte().numpy()
    assert_close(call_without_mutation(pre.IntegerToOneHotMask(False, axis, 3), ids), expected)


@given(
    st.tuples(st.integers(0, 2), st.integers(1, 40), st.integers(1, 40)),
    st.sampled_from([(7,), ([9],), ([5, 50],), (20, 45)]),
    st.sampled_from([torch.uint8, torch.bool, torch.int64, torch.float32, torch.bfloat16]),
)
def test_resize_nearest_exact(shape, arguments, dtype):
    tensor = torch.tensor(generate_noise(*shape)).to(dtype).transpose(-1, -2)
    expected = functional.resize(tensor.float(), arguments[0], InterpolationMode.NEAREST_EXACT, *arguments[1:])
    assert_close(call_without_mutation(pre.ResizeNearestExact(*arguments), tensor), expected.to(dtype))


def test_resize_nearest_exact_keeps_ids_that_float32_cannot_hold():
    assert pre.ResizeNearestExact(2)(torch.tensor([[2**40 + 1]])).tolist() == [[2**40 + 1] * 2] * 2


@pytest.mark.parametrize("size", [(4, 9), (11, 4), (5, 5)])
def test_orig_center_crop(size):
    tensor = torch.tensor(generate_noise(3, *size))
    assert_close(call_without_mutation(pre.OrigCenterCrop(), tensor), functional.center_crop(tensor, min(size)))


def test_videos_and_flow_to_tensors():
    video = generate_noise(2, 4, 5, 3)
    channels_first = torch.tensor(video).permute(0, 3, 1, 2)
    assert_close(call_without_mutation(pre.VideoToTensor(), video), channels_first / 255)
    assert_close(call_without_mutation(pre.VideoToTensor(), torch.tensor(video)), channels_first / 255)
    assert_close(call_without_mutation(pre.VideoToTensor(), video[..., 0]), channels_first[:, :1] / 255)
    assert_close(call_without_mutation(pre.VideoToTensor(), video.astype(np.float64)), channels_first.double())
    assert_close(
        call_without_mutation(pre.FlowToTensor(), video[..., :2].astype(np.uint16)), channels_first[:, :2].float()
    )
    assert_close(call_without_mutation(pre.ToSingleFrameVideo(), channels_first[0]), channels_first[:1])


def test_normalize_and_denormalize():
    video, mean, std = torch.tensor(generate_noise(2, 3, 4, 5)) / 255, [0.1, 0.2, 0.3], [0.5, 1, 2]
    normalized = call_without_mutation(pre.NormalizeVideo(OmegaConf.create(mean), OmegaConf.create(std)), video)
    assert_close(normalized, functional.normalize(video, mean, std))
    assert_close(call_without_mutation(pre.Denormalize(mean, std), normalized[0]), video[0])


def test_rename_drop_and_size():
    assert call_without_mutation(pre.RenameFields({"a": "b", "b": "a", "c": "d"}), {"a": 1, "b": 2, "c": 3}) == {
        "b": 1,
        "a": 2,
        "d": 3,
    }
    assert call_without_mutation(pre.DropEntries(["a", "absent"]), {"a": 1, "b": 2}) == {"b": 2}
    assert_close(call_without_mutation(pre.AddImageSize(), {"image": IMAGE})["image_size"], np.int64([6, 8]))


def test_random_sample_selects_every_element_and_is_not_pure():
    assert {int(pre.RandomSample()(np.arange(3))) for _ in range(200)} == {0, 1, 2}
    assert not SimpleTransform({"caption": pre.RandomSample()}).pure


def test_deterministic_callables_are_pure_and_thread_safe():
    assert [name for name in pre.__all__ if not hasattr(getattr(pre, name), "ocldata_pure")] == ["RandomSample"]
    step = Map(pre.AddImageSize(), ["image"])
    assert step.pure and step.releases_gil


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_check_format(convert):
    check, valid = pre.CheckFormat([2, 3], one_hot=True), convert([[1, 0, 1], [0, 1, 0]])
    assert check(valid) is valid
    for invalid in ([[1, 0], [0, 1]], [[1, 0, 1], [0, 1, 1]], [[1, 0, 0.5], [0, 1, 0.5]]):
        with pytest.raises(ValueError, match=r"shape|one-hot"):
            check(convert(invalid))
    with pytest.raises(ValueError, match="axis 1"):
        pre.CheckFormat([2, 3], True, class_dim=1)(valid)


def test_empty_masks_and_boxes_are_added_only_where_absent():
    masks = call_without_mutation(pre.AddEmptyMasks(["kept", "new"]), {"image": IMAGE, "kept": 1})
    boxes = call_without_mutation(pre.AddEmptyBboxes(["kept", "new"], empty_value=-2), {"kept": 1})
    assert_close(masks["new"], np.zeros((1, 6, 8, 1), np.uint8))
    assert_close(boxes["new"], np.full((1, 4), -2, np.float32))
    assert masks["kept"] == boxes["kept"] == 1


def test_box_conversions_keep_empty_boxes():
    boxes = np.float32([[0.1, 0.25, 0.5, 0.75], [-1, -1, -1, -1]])
    for function, first in [
        (pre.CanonicalizeBboxes(), box_convert(torch.tensor(boxes[0]), "xywh", "xyxy").tolist()),
        (pre.CanonicalizeBboxes(format="yxyx"), [0.25, 0.1, 0.75, 0.5]),
        (pre.RescaleBboxes(), [0.8, 1.5, 4, 4.5]),
    ]:
        assert_close(
            call_without_mutation(function, {"image": IMAGE, "instance_bbox": boxes})["instance_bbox"],
            np.float32([first, [-1] * 4]),
        )


@pytest.mark.parametrize(
    "callable_class",
    [
        pre.CanonicalizeBboxes,
        pre.RescaleBboxes,
        pre.InstanceMasksToDenseMasks,
        pre.AddSegmentationMaskFromInstanceMask,
        pre.VOCInstanceMasksToDenseMasks,
    ],
)
def test_samples_without_instances_are_unchanged(callable_class):
    assert call_without_mutation(callable_class(), {"other": 1}) == {"other": 1}


def test_instances_to_dense_masks_to_classes():
    masks = create_stored_masks([[1, 1, 0, 0, 0], [0, 255, 255, 0, 0], [0, 0, 0, 1, 0], [1, 0, 0, 0, 0]])
    sample = call_without_mutation(
        pre.InstanceMasksToDenseMasks(), {"instance_mask": masks, "instance_category": [9, 255, 9, 2]}
    )
    assert_close(
        sample["instance_mask"],
        create_stored_masks([[9, 9, 0, 0, 0], [0, 255, 255, 0, 0], [0, 0, 0, 9, 0], [2, 0, 0, 0, 0]]),
    )
    classes = call_without_mutation(pre.AddSegmentationMaskFromInstanceMask(), sample)["segmentation_mask"]
    assert_close(classes, create_stored_masks([[9, 0, 0, 9, 0], [0, 255, 255, 0, 0]]))


@pytest.mark.parametrize("instances", [0, 2])
def test_no_class_gives_one_zero_channel(instances):
    sample = {"instance_mask": np.zeros((instances, 1, 3, 1), np.uint8), "instance_category": np.ones(instances, int)}
    sample = call_without_mutation(
        pre.AddSegmentationMaskFromInstanceMask(), call_without_mutation(pre.InstanceMasksToDenseMasks(), sample)
    )
    assert_close(sample["segmentation_mask"], create_stored_masks([[0, 0, 0]]))


def create_voc_sample(instances, classes):
    return {"segmentation-instance": pre.IntegerToOneHotMask()(instances), "segmentation-class": classes}


def test_voc_instances_get_class_ids_and_ignore_mask():
    sample = call_without_mutation(
        pre.VOCInstanceMasksToDenseMasks(),
        create_voc_sample(*create_stored_masks([[0, 1, 255, 3, 3], [0, 15, 255, 7, 7]])),
    )
    assert_close(sample["segmentation-instance"], create_stored_masks([[0, 15, 0, 0, 0], [0] * 5, [0, 0, 0, 7, 7]]))
    assert_close(sample["instance_category"], np.uint8([15, 0, 7]))
    assert_close(sample["ignore_mask"], create_stored_masks([[0, 0, 1, 0, 0]]).astype(bool))


def test_real_voc_masks_rebuild_the_class_map(shared_data):
    instances, classes = (
        np.asarray(Image.open(shared_data / f"voc/VOCdevkit/VOC2012/Segmentation{kind}/2007_000063.png"))[..., None]
        for kind in ("Object", "Class")
    )
    sample = call_without_mutation(pre.VOCInstanceMasksToDenseMasks(), create_voc_sample(instances, classes))
    assert_close(sample["segmentation-instance"].max(0) + sample["ignore_mask"][0] * np.uint8(255), classes)
    assert sorted(sample["instance_category"]) == [9, 12]  # a chair and a dog


@pytest.mark.parametrize("drop_stuff", [False, True])
def test_coco_stuff_ids_become_dense_channels(drop_stuff):
    ids = create_stored_masks([[0, 90, 91, 181, 255]])[0]
    expected = create_stored_masks(np.diag([1, 91, 92, 182, 0])[: 2 if drop_stuff else 4])
    for png in (ids.repeat(3, axis=-1), ids, ids[..., 0]):
        sample = call_without_mutation(
            pre.ConvertCocoStuff164kMasks("out", drop_stuff=drop_stuff), {"stuffthings_mask": png}
        )
        assert_close(sample["out"], expected)
        assert_close(sample["ignore_mask"], (ids == 255)[None])


@pytest.mark.parametrize(
    ("function", "value", "message"),
    [
        (pre.MaskToTensor(), IMAGE, "stored mask"),
        (pre.DenseMaskToTensor(), np.full((1, 1, 1, 1), 256), "has 256"),
        (pre.MultiMaskToTensor(), IMAGE, "axis -4"),
        (pre.IntegerToOneHotMask(max_instances=2), create_stored_masks([[3]]), "max_instances=2.*has 3"),
        (pre.NormalizeVideo([0, 0, 0], [1, 1, 1]), torch.zeros(2, 4, 5, 3), "do not match"),
        (pre.RenameFields({"a": "b"}), {"c": 1}, "'a' is missing; the sample has: c"),
        (pre.AddImageSize(), {"image": torch.zeros(3, 8, 8)}, "channels last"),
        (pre.RandomSample(), [], r"non-empty list or array, not \[\]"),
        (pre.RandomSample(), "one caption", "list or array, not 'one caption'"),
        (pre.OrigCenterCrop(), IMAGE, r"\[6, 8, 3\] is channels last"),
        (pre.ResizeNearestExact(4), np.zeros((2, 6, 8, 1), np.uint8), "channels last"),
        (
            pre.InstanceMasksToDenseMasks(),
            {"instance_mask": create_stored_masks([[1]]), "instance_category": [0]},
            "1 to 255",
        ),
        (
            pre.InstanceMasksToDenseMasks(),
            {"instance_mask": create_stored_masks([[1]]), "instance_category": [256]},
            "1 to 255",
        ),
        (
            pre.InstanceMasksToDenseMasks(),
            {"instance_mask": create_stored_masks([[1]]), "instance_category": [1, 2]},
            "for each",
        ),
        (
            pre.VOCInstanceMasksToDenseMasks(),
            create_voc_sample(*create_stored_masks([[1, 1], [4, 5]])),
            r"instance 1 .* \[4, 5\]",
        ),
        (pre.ConvertCocoStuff164kMasks("out"), {"stuffthings_mask": IMAGE + 200}, "0 to 181"),
    ],
)
def test_invalid_data_raises_sample_error(function, value, message):
    with pytest.raises(SampleError, match=message):
        function(value)


def test_invalid_arguments_raise_config_error():
    with pytest.raises(ConfigError, match="box format"):
        pre.CanonicalizeBboxes(format="cxcywh")
    with pytest.raises(ConfigError, match="'std'"):
        pre.NormalizeVideo([0], [0])
    with pytest.raises(ConfigError, match="same name"):
        pre.RenameFields({"a": "c", "b": "c"})
