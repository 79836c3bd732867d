"""Build dense masks [K,H,W,1], which hold a class id where a binary mask holds 1."""

from collections.abc import Iterable

import numpy as np

from ocldata.core.batch import Sample
from ocldata.errors import SampleError
from ocldata.operators.base import parse_field_names
from ocldata.preprocessing.fields import get_image_size, get_required_field
from ocldata.preprocessing.masks import VOID
from ocldata.transforms.layouts import as_mask, as_numbers, create_layout_error
from ocldata.transforms.masks import find_maximum_id
from ocldata.transforms.purity import pure

MAXIMUM_STUFF_ID = 181
"""The largest class id in COCO-Stuff's PNG files."""

FIRST_STUFF_CLASS = 92
"""In the numbering of COCO's annotations, which is the PNG id plus one."""


def _split_by_class(classes: np.ndarray) -> np.ndarray:
    """One dense channel per nonzero class id, in ascending order, or one zero channel if there is none."""
    class_ids = np.unique(classes[classes != 0])
    if not class_ids.size:
        return np.zeros((1, *classes.shape), classes.dtype)
    class_ids = class_ids.reshape(-1, *[1] * classes.ndim)
    return (classes == class_ids) * class_ids


@pure(thread_safe=True)
class AddEmptyMasks:
    """Add uint8 zeros [1,H,W,1] for each absent field.

    Args:
        mask_keys: The mask fields.
        take_size_from: The image field, [...,H,W,C].
    """

    def __init__(self, mask_keys: str | Iterable[str], take_size_from: str = "image") -> None:
        self.mask_keys, self.take_size_from = parse_field_names(mask_keys), take_size_from

    def __call__(self, sample: Sample) -> Sample:
        absent_keys = [key for key in self.mask_keys if key not in sample]
        return sample | {
            key: np.zeros((1, *get_image_size(sample, self.take_size_from), 1), np.uint8) for key in absent_keys
        }


@pure(thread_safe=True)
class InstanceMasksToDenseMasks:
    """Multiply each binary instance mask by its category.

    Args:
        instance_mask_key: The field of binary masks, which may be absent.
        category_key: The field with one category, 1 to 255, per mask.
    """

    def __init__(self, instance_mask_key: str = "instance_mask", category_key: str = "instance_category") -> None:
        self.instance_mask_key, self.category_key = instance_mask_key, category_key

    def __call__(self, sample: Sample) -> Sample:
        if self.instance_mask_key not in sample:
            return sample
        masks = as_numbers(self.instance_mask_key, sample[self.instance_mask_key])
        categories = as_numbers(self.category_key, get_required_field(sample, self.category_key))
        if categories.shape != masks.shape[:1]:
            raise create_layout_error(
                self.category_key, categories, f"one category for each mask of {list(masks.shape)}"
            )
        if (invalid := categories[~np.isin(categories, np.arange(1, 256))]).size:
            raise SampleError(f"field '{self.category_key}': categories must be 1 to 255, not {invalid[0]}")
        values = categories.astype(np.uint8).reshape(-1, *[1] * (masks.ndim - 1))
        return {**sample, self.instance_mask_key: (masks > 0) * values}


@pure(thread_safe=True)
class AddSegmentationMaskFromInstanceMask:
    """Merge the dense masks of each class. Where classes overlap, the higher id takes precedence.

    Args:
        instance_mask_key: The field of dense masks, which may be absent.
        target_key: The output field.
    """

    def __init__(self, instance_mask_key: str = "instance_mask", target_key: str = "segmentation_mask") -> None:
        self.instance_mask_key, self.target_key = instance_mask_key, target_key

    def __call__(self, sample: Sample) -> Sample:
        if self.instance_mask_key not in sample:
            return sample
        masks = as_numbers(self.instance_mask_key, sample[self.instance_mask_key])
        return {**sample, self.target_key: _split_by_class(masks.max(axis=0, initial=0))}


@pure(thread_safe=True)
class VOCInstanceMasksToDenseMasks:
    """Multiply one-hot instance masks by the class map.

    Args:
        instance_mask_key: The field of one-hot masks, which may be absent.
        class_mask_key: The field of class ids, [H,W,1].
        classes_key: The output field for each instance's class.
        ignore_mask_key: The output field for the void pixels, bool [1,H,W,1].
        instance_axis: The instance axis of the one-hot masks.
    """

    def __init__(
        self,
        instance_mask_key: str = "segmentation-instance",
        class_mask_key: str = "segmentation-class",
        classes_key: str = "instance_category",
        ignore_mask_key: str = "ignore_mask",
        instance_axis: int = -4,
    ) -> None:
        self.instance_mask_key, self.class_mask_key = instance_mask_key, class_mask_key
        self.classes_key, self.ignore_mask_key, self.instance_axis = classes_key, ignore_mask_key, instance_axis

    def __call__(self, sample: Sample) -> Sample:
        if self.instance_mask_key not in sample:
            return sample
        instances, axis = as_numbers(self.instance_mask_key, sample[self.instance_mask_key]), self.instance_axis
        class_map = as_mask(self.class_mask_key, get_required_field(sample, self.class_mask_key))
        if instances.ndim != class_map.ndim + 1 or np.moveaxis(instances, axis, 0).shape[1:] != class_map.shape:
            expected = f"one-hot masks of {list(class_map.shape)} each, as IntegerToOneHotMask returns"
            raise create_layout_error(self.instance_mask_key, instances, expected)
        dense = (instances > 0) * np.expand_dims(class_map, axis)
        classes = [
            self._get_class_id(instance_id, mask) for instance_id, mask in enumerate(np.moveaxis(dense, axis, 0), 1)
        ]
        return sample | {
            self.instance_mask_key: dense,
            self.classes_key: np.array(classes, dense.dtype),
            self.ignore_mask_key: (class_map == VOID)[None],
        }

    def _get_class_id(self, instance_id: int, dense: np.ndarray) -> int:
        classes = np.unique(dense[dense != 0]).tolist()
        if len(classes) > 1 or VOID in classes:
            raise SampleError(
                f"instance {instance_id} of '{self.instance_mask_key}' overlaps the ids {classes} of "
                f"'{self.class_mask_key}'; expected one class"
            )
        return classes[0] if classes else 0


@pure(thread_safe=True)
class ConvertCocoStuff164kMasks:
    """Convert a COCO-Stuff PNG to one dense channel per class present, with ids incremented by one.

    Args:
        output_key: The output field for the dense masks.
        stuffthings_key: The field of the decoded PNG.
        ignore_key: The output field for the void pixels, bool [1,H,W,1].
        drop_stuff: Whether to omit incremented ids of 92 and above.
    """

    def __init__(
        self,
        output_key: str,
        stuffthings_key: str = "stuffthings_mask",
        ignore_key: str = "ignore_mask",
        drop_stuff: bool = False,
    ) -> None:
        self.output_key, self.stuffthings_key = output_key, stuffthings_key
        self.ignore_key, self.drop_stuff = ignore_key, drop_stuff

    def __call__(self, sample: Sample) -> Sample:
        image = as_numbers(self.stuffthings_key, get_required_field(sample, self.stuffthings_key))
        if image.ndim != 2 and image.shape[2:] not in ((1,), (3,)):
            raise create_layout_error(
                self.stuffthings_key, image, "a decoded PNG, [H,W,3], or its ids, [H,W,1] or [H,W]"
            )
        ids = np.atleast_3d(image)[..., :1]
        find_maximum_id(f"field '{self.stuffthings_key}'", ids, MAXIMUM_STUFF_ID, VOID)
        ignored = ids == VOID
        classes = (ids.astype(np.uint8) + 1) * ~ignored
        if self.drop_stuff:
            classes *= classes < FIRST_STUFF_CLASS
        return sample | {self.output_key: _split_by_class(classes), self.ignore_key: ignored[None]}
