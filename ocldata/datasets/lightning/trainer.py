"""The settings that a loader takes from its Trainer."""

import torch
lazy import pytorch_lightning as pl

from ocldata.datasets.lightning.namespaces import get_namespace
from ocldata.sampling.distributed import DistributedContext, gather_objects


def get_active_trainer(trainer: pl.Trainer | None) -> pl.Trainer | None:
    """Return `trainer` unless it has stopped: a datamodule stays attached to it."""
    return None if trainer is None or trainer.state.stopped else trainer


def get_distributed_context(trainer: pl.Trainer) -> DistributedContext:
    """The data-parallel rank and world size. The ranks of a tensor-parallel group share one data-parallel rank."""
    arguments = trainer.distributed_sampler_kwargs or {"rank": trainer.global_rank, "num_replicas": trainer.world_size}
    return DistributedContext(arguments["rank"], arguments["num_replicas"], trainer.num_devices)


def find_source_ranks(trainer: pl.Trainer) -> list[int]:
    """The first global rank of each tensor-parallel group. The others are replicas that see the same samples."""
    data_ranks = gather_objects(get_distributed_context(trainer).rank)
    return [data_ranks.index(rank) for rank in sorted(set(data_ranks))]


def is_overfitting(trainer: pl.Trainer | None) -> bool:
    """With `overfit_batches` Lightning disables shuffling, but only for a `DataLoader`."""
    return bool(getattr(trainer, "overfit_batches", 0))


def get_delivery_device(trainer: pl.Trainer | None) -> torch.device | None:
    """The Trainer's GPU, unless a user's hook expects batches before their transfer."""
    if trainer is None or trainer.strategy.root_device.type != "cuda":
        return None
    is_overridden = get_namespace(trainer).utilities.model_helpers.is_overridden
    hooks = ("on_before_batch_transfer", "transfer_batch_to_device")
    owners = (trainer.datamodule, trainer.lightning_module)  # type: ignore[attr-defined]
    return None if any(is_overridden(h, owner) for owner in owners for h in hooks) else trainer.strategy.root_device
