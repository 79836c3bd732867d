import numpy as np
import pytest
from torchvision.transforms import v2

from ocldata import transforms as T
from ocldata.errors import ConfigError, SampleError
from tests.support.transform_checks import check_distribution, check_transform, create_sample


def test_fields_move_together_in_their_layouts():
    reference = v2.Compose([v2.Resize((9, 13)), v2.RandomHorizontalFlip(1), v2.RandomInvert(1)])
    transform = T.TorchvisionTransform(reference, masks="mask", boxes="boxes")
    check_transform(transform, lambda sample, _: reference(sample), tolerance=0)
    assert transform.random and transform.uses_global_rng


def test_distribution_is_the_transforms_own():
    check_distribution(T.TorchvisionTransform(v2.RandomCrop(6)), v2.RandomCrop(6), draw_count=200)


@pytest.mark.parametrize("dtype", [bool, np.uint16])
def test_mask_dtypes_and_padding_boxes_are_kept(dtype):
    sample = create_sample((2, 5, 6, 3)) | {"boxes": np.array([[[1, 2, 3, 4]], [[-1, -1, -1, -1]]])}
    sample["mask"] = (sample["mask"][..., 0] % 2).astype(dtype)
    result = T.TorchvisionTransform(v2.RandomHorizontalFlip(1), "image", "mask", "boxes").apply(dict(sample), 0)
    np.testing.assert_array_equal(result["mask"], sample["mask"][..., ::-1], strict=True)
    assert result["boxes"].tolist() == [[[3, 2, 5, 4]], [[-1, -1, -1, -1]]]


def test_a_transform_may_remove_instances_and_return_a_pil_image():
    sample = create_sample((5, 6, 1)) | {"boxes": [[0, 0, 0, 0], [1, 1, 4, 4]], "labels": [7, 8]}
    steps = v2.Compose([v2.SanitizeBoundingBoxes(), v2.ToPILImage()])
    transform = T.TorchvisionTransform(steps, boxes="boxes", fields="labels", pure=True)
    result = transform.apply(dict(sample), 0)
    np.testing.assert_equal(result, sample | {"boxes": [[1, 1, 4, 4]], "labels": [8]})
    assert transform.is_deterministic


def test_invalid_transforms():
    with pytest.raises(ConfigError, match="needs a callable"):
        T.TorchvisionTransform("flip")
    with pytest.raises(SampleError, match="must return a dict"):
        T.TorchvisionTransform(lambda sample: sample["image"]).apply(create_sample((4, 4, 3)), 0)
