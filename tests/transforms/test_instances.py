import numpy as np
import pytest

from ocldata import transforms as T
from ocldata.errors import ConfigError, SampleError


def create_scene():
    masks = np.zeros((3, 12, 12), np.uint8)
    masks[0, :2, :2] = masks[1, 5:7, 5:7] = masks[2, 0] = masks[2, :, 0] = 1
    sample = {"image": np.zeros((12, 12, 3), np.uint8), "mask": masks, "label": np.arange(3), "name": ["a", "b", "c"]}
    return T.CenterCrop(4, masks="mask", boxes="boxes").apply(T.BoxesFromMasks().apply(sample, 0), 0)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"boxes": "boxes"}, [1, 2]), ({"masks": "mask"}, [1]), ({"boxes": "boxes", "masks": "mask"}, [1])],
)
def test_instances_outside_a_crop_are_dropped_from_all_fields(options, expected):
    sample = create_scene()
    result = T.RemoveEmptyInstances(**options, fields=["label", "name", "mask", "boxes"]).apply(dict(sample), 0)
    for field in ("boxes", "mask", "label", "name"):
        np.testing.assert_equal(list(result[field]), [sample[field][index] for index in expected])


def test_a_clip_keeps_the_instances_that_any_frame_shows():
    masks = np.zeros((2, 3, 4, 4, 1), bool)
    masks[0, 0] = masks[1, 2] = True
    result = T.RemoveEmptyInstances(masks="mask", fields="label").apply({"mask": masks, "label": np.arange(3)}, 0)
    np.testing.assert_equal(result, {"mask": masks[:, [0, 2]], "label": [0, 2]})


@pytest.mark.parametrize("boxes", [[], [[-1, -1, -1, -1]]])
def test_no_instance_remains(boxes):
    sample = {"boxes": boxes, "mask": np.ones((len(boxes), 5, 6))}
    result = T.RemoveEmptyInstances("boxes", "mask").apply(sample, 0)
    assert (result["boxes"].shape, result["mask"].shape) == ((0, 4), (0, 5, 6))


def test_invalid_arguments_and_fields():
    with pytest.raises(ConfigError, match="'boxes' or 'masks'"):
        T.RemoveEmptyInstances(fields="label")
    with pytest.raises(SampleError, match="'boxes' has 3, 'label' has 2"):
        T.RemoveEmptyInstances("boxes", fields="label").apply(create_scene() | {"label": [1, 2]}, 0)
    with pytest.raises(SampleError, match="one mask per instance"):
        T.RemoveEmptyInstances(masks="mask").apply({"mask": np.ones((4, 4, 1))}, 0)
