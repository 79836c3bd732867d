"""Open a split's loader, and name the datasets that its plan reads."""

from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from ocldata.datasets.base import DataModule
from ocldata.loading import Loader
from ocldata.planning import ExecutionPlan
from ocldata.sampling.mixture import MixtureOrder


class Member(NamedTuple):
    """A source's plan, its `__dataset__` (empty outside a mixture), and its fraction of an epoch's samples."""

    name: str
    plan: ExecutionPlan
    fraction: float


def iterate_members(plan: ExecutionPlan) -> Iterator[Member]:
    if not isinstance(order := plan.order, MixtureOrder):
        yield Member("", plan, 1.0)
        return
    for (name, member), count in zip(plan.members.items(), order.counts, strict=True):
        yield from (Member(name, one.plan, one.fraction * count / order.size) for one in iterate_members(member))


def open_loader(datamodule: DataModule, split: str) -> closing[Loader]:
    """Return the split's loader. It also accepts fewer training samples than one batch."""
    datamodule.drops_last = False
    return closing(getattr(datamodule, f"{split}_dataloader")())
