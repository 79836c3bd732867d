"""How to draw each field: its role in the plan's schemas or else by its name, and the normalizations to invert."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ocldata.cli.reports.transforms import iterate_steps
from ocldata.core.schema import Role
from ocldata.planning import ExecutionPlan
from ocldata.transforms import (
    BoxesFromMasks,
    CocoInstances,
    DuplicateFields,
    MultiView,
    OneHotMasks,
    Rename,
    SimpleTransform,
)

_ROLE_BY_SUBSTRING: dict[str, Role] = {"mask": "mask", "segment": "mask", "box": "boxes", "flow": "flow"}


@dataclass(frozen=True)
class FieldStyle:
    """How a field is drawn.

    Args:
        role: What it holds.
        normalizations: The mean and std of each normalization that was applied to it.
        has_background_channel: The first mask of its stack is the background.
        has_views: Its first axis counts views, to which the sample's masks and boxes do not apply.
    """

    role: Role
    normalizations: tuple[tuple[np.ndarray, np.ndarray], ...] = ()
    has_background_channel: bool = False
    has_views: bool = False

    def denormalize_image(self, image: np.ndarray) -> np.ndarray:
        """Return `[..., C, H, W]` in the range from 0 to 1."""
        for mean, std in reversed(self.normalizations):
            image = image * std.reshape(-1, 1, 1) + mean.reshape(-1, 1, 1)
        return image


class FieldStyles(dict[str, FieldStyle]):
    def __missing__(self, name: str) -> FieldStyle:
        roles = (role for substring, role in _ROLE_BY_SUBSTRING.items() if substring in name.lower())
        return FieldStyle(next(roles, "image"))


def infer_styles(plan: ExecutionPlan) -> FieldStyles:
    styles = FieldStyles()
    for node in plan.transforms:
        styles |= dict(_iterate_output_styles(styles, node.transform))
    for schema in plan.infer_schemas():
        styles |= {name: replace(styles[name], role=spec.role) for name, spec in schema.items() if spec.role}
    return styles


def _iterate_output_styles(styles: FieldStyles, transform: Any) -> Iterator[tuple[str, FieldStyle]]:
    if isinstance(transform, Rename | DuplicateFields):
        yield from ((new, styles[old]) for old, new in transform.mapping.items() if old in styles)
    elif isinstance(transform, OneHotMasks):
        yield transform.field, FieldStyle("mask", has_background_channel=True)
    elif isinstance(transform, BoxesFromMasks | CocoInstances):
        roles: dict[str | None, Role] = {transform.masks: "mask", transform.boxes: "boxes"}
        yield from ((name, replace(styles[name], role=role)) for name, role in roles.items() if name)
    elif isinstance(transform, MultiView):
        for name, view in transform.views.items():
            style = styles[transform.field]
            normalizations = style.normalizations + tuple(_iterate_normalizations(view))
            yield name, FieldStyle("image", normalizations, has_views=True)
    else:
        for name in transform.fields:
            step = transform.transforms[name] if isinstance(transform, SimpleTransform) else transform
            if (added := tuple(_iterate_normalizations(step))) and name in getattr(transform, "images", [name]):
                yield name, replace(styles[name], role="image", normalizations=styles[name].normalizations + added)


def _iterate_normalizations(transform: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for step in iterate_steps(transform):
        if type(step).__name__ in ("Normalize", "NormalizeVideo") and hasattr(step, "mean") and hasattr(step, "std"):
            yield np.asarray(step.mean), np.asarray(step.std)
