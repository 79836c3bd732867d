"""A mapping of transforms as nodes in running order."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from ocldata.errors import ConfigError
from ocldata.operators.base import Expansion, Filter, Operator, Transform
from ocldata.operators.decode import DecodeOperator


@dataclass(frozen=True, eq=False)
class Node:
    """A transform in a plan.

    Args:
        keys: Its key in the config, which selects its random stream; several if transforms were fused.
        transform: A `Transform`. Unless `is_indexable` is false, it is an `Operator`.
        depth: The number of expansions before it.
        seed_nodes: The transforms whose seeds it gets, to know their draws. Defaults to itself.
    """

    keys: tuple[str, ...]
    transform: Any
    depth: int = 0
    seed_nodes: tuple[Node, ...] = ()

    @cached_property
    def name(self) -> str:
        return "+".join(self.keys)

    @property
    def is_indexable(self) -> bool:
        """False for a streaming transform, and for a subclass of an operator that overrides `__call__`."""
        return type(self.transform).__call__ in (Operator.__call__, Expansion.__call__, Filter.__call__)

    @property
    def is_one_to_one(self) -> bool:
        return type(self.transform).__call__ is Operator.__call__

    @cached_property
    def decodes(self) -> bool:
        return isinstance(self.transform, DecodeOperator)

    @cached_property
    def is_expansion(self) -> bool:
        return isinstance(self.transform, Expansion)

    @property
    def uses_global_rng(self) -> bool:
        return self.transform.uses_global_rng and not self.transform.is_deterministic

    @property
    def runs_in_threads(self) -> bool:
        return self.transform.releases_gil and not self.uses_global_rng

    @cached_property
    def is_batched(self) -> bool:
        """Whether it gets many rows at once: its class defines `apply_batch` after any `apply`."""
        if not self.is_one_to_one or (self.uses_global_rng and not self.transform.completes_read):
            return False
        owner = next(cls for cls in type(self.transform).__mro__ if {"apply", "apply_batch"} & vars(cls).keys())
        return "apply_batch" in vars(owner)


def sort_transforms(transforms: Mapping[Any, Transform | None] | None, name: str) -> list[Node]:
    """Return the sample transforms and then the batch transforms of the option `name`, each sorted by key."""
    if not isinstance(transforms, Mapping | None):
        raise ConfigError(f"{name} must map keys to transforms, which run in the order of their keys.")
    nodes = [Node((str(key),), transform) for key, transform in (transforms or {}).items() if transform is not None]
    nodes.sort(key=lambda node: node.keys)
    for node in nodes:
        if not isinstance(node.transform, Transform):
            raise ConfigError(
                f"{name}.{node.name} is a {type(node.transform).__name__}, not a Transform."
                " Wrap a callable in ocldata.transforms.SimpleTransform or Map."
            )
        if isinstance(node.transform, Operator):
            node.transform.refresh_traits()
    for first, second in pairwise(node.name for node in nodes):
        if _pad_numbers(first) > _pad_numbers(second):
            raise ConfigError(
                f"{name}: '{first}' would run before '{second}', since keys are sorted as text."
                " Write their numbers with the same count of digits."
            )
    return sorted(nodes, key=lambda node: node.transform.is_batch_transform)


def fuse_nodes(nodes: Iterable[Node]) -> tuple[Node, ...]:
    """Merge adjacent operators, from left to right, as far as `Operator.fuse` allows."""
    result: list[Node] = []
    for node in nodes:
        are_batched = result and result[-1].is_batched and node.is_batched
        if are_batched and (fused := result[-1].transform.fuse(node.transform)) is not None:
            node = Node((*result.pop().keys, *node.keys), fused, node.depth)
        result.append(node)
    return tuple(result)


def _pad_numbers(key: str) -> str:
    # Padding each number to one width leaves every other comparison as it is for text.
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(32), key)
