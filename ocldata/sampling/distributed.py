"""This process's data-parallel rank, and the collectives between ranks."""

import os
from collections import defaultdict
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ocldata.errors import ConfigError

_reported_digests: dict[str, list[str]] = defaultdict(list)


class DistributedContext(NamedTuple):
    """`rank` and `world_size` count distinct batches, so tensor-parallel processes share a rank."""

    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1

    @classmethod
    def detect(cls) -> DistributedContext:
        """From torch.distributed, or else from the environment."""
        if is_distributed():
            rank, world_size = dist.get_rank(), dist.get_world_size()
        else:
            rank, world_size = _read_integer_variable("RANK", 0), _read_integer_variable("WORLD_SIZE", 1)
        if not 0 <= rank < world_size:
            raise ConfigError(f"RANK={rank} must be at least 0 and less than WORLD_SIZE={world_size}.")
        return cls(rank, world_size, _read_integer_variable("LOCAL_WORLD_SIZE", world_size))

    def get_rank_slice(self, count: int) -> slice:
        """This rank's slice of `count` items. The first `count % world_size` ranks get one more."""
        quotient, remainder = divmod(count, self.world_size)
        start = self.rank * quotient + min(self.rank, remainder)
        return slice(start, start + quotient + (self.rank < remainder))

    def agrees_across_ranks(self, name: str, digest: str) -> bool:
        """Whether the first rank to report a value under `name` had this `digest`. It never waits for other ranks."""
        if self.world_size == 1 or not is_distributed():
            return True
        # A rank may report one value several times, so only changes are counted.
        if (digests := _reported_digests[name])[-1:] != [digest]:
            digests.append(digest)
        key = f"ocldata {len(digests)} {name}"
        return dist.group.WORLD.get_group_store().compare_set(key, "", digest).decode() == digest  # type: ignore[union-attr]

    def count_ranks(self, condition: bool) -> int:
        """The number of ranks on which `condition` holds. Without a process group, all are assumed to agree."""
        if self.world_size == 1 or not is_distributed():
            return condition * self.world_size
        total = torch.tensor(int(condition), device=get_collective_device())
        dist.all_reduce(total)
        return int(total) * self.world_size // dist.get_world_size()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def get_collective_device() -> str:
    """A device type that the default process group has a backend for: the CPU if possible."""
    device_types = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    return "cpu" if "cpu" in device_types else device_types[0]


def gather_objects(local_object: Any) -> list[Any]:
    """Every process's `local_object`, by global rank."""
    if not is_distributed():
        return [local_object]
    objects: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(objects, local_object)
    return objects


def _read_integer_variable(variable: str, default: int) -> int:
    try:
        return int(os.environ.get(variable) or default)
    except ValueError:
        raise ConfigError(f"{variable}={os.environ[variable]!r} is not an integer.") from None
