"""Assembly of a loader from a source and options."""

import logging
import os
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any

import torch

from ocldata.cache.references import find_names, iterate_references
from ocldata.core.resources import choose_worker_count
from ocldata.errors import ConfigError, DataError, format_suggestion
from ocldata.execution.packing import get_unpacked_plan
from ocldata.execution.transfer import Device, resolve_device
from ocldata.loading.field_checks import check_field_names, iterate_known_fields
from ocldata.loading.loader import Loader
from ocldata.loading.state import LoaderState
from ocldata.operators.base import Filter
from ocldata.options import FIELD_SAMPLINGS, SPLITS, DatasetConfig
from ocldata.planning import DatasetSpec, ExecutionPlan, Mixture, compile_plan
from ocldata.sampling.batch_sampler import SAMPLERS, BatchSampler
from ocldata.sampling.distributed import DistributedContext, is_distributed
from ocldata.sampling.poisson import PoissonBatchSampler
from ocldata.sources.base import Source
from ocldata.sources.joins import apply_joins

log = logging.getLogger(__name__)


def build_loader(
    source: Source | Mixture,
    split: str = "train",
    *,
    device: Device = None,
    context: DistributedContext | None = None,
    **options: Any,
) -> Loader:
    """Return a loader over a source.

    Args:
        source: The stored rows, or a mixture of datasets.
        split: `train` shuffles, drops the last partial batch and uses `train_transforms`. `val` and `test` do not,
            and use `eval_transforms`.
        device: Where batches are delivered. Defaults to the CPU.
        context: This process's rank. Defaults to that of torch.distributed, or else of `RANK` and `WORLD_SIZE`.
        **options: The fields of `ocldata.options.DatasetConfig`, as a datamodule takes them.
    """
    names = [option.name for option in fields(DatasetConfig)]
    for name in options.keys() - set(names):
        raise ConfigError(f"build_loader has no option '{name}'. {format_suggestion(name, names)}")
    if split not in SPLITS:
        raise ConfigError(f"split cannot be {split!r}. {format_suggestion(split, SPLITS)}")
    config = DatasetConfig(**options).validate()
    source = apply_joins(source, config)
    spec = DatasetSpec(source, config, split, get_default_seed() if config.seed is None else config.seed)
    loader: Loader = create_loader(
        lambda: spec, LoaderState(), device, context or DistributedContext.detect(), split == "train"
    )
    check_field_names(loader, iterate_known_fields(loader))
    return loader


def get_default_seed() -> int:
    """Return the seed that was given to Lightning's `seed_everything`, or 0."""
    return int(os.environ.get("PL_GLOBAL_SEED") or 0)


def create_loader[LoaderType: Loader](
    create_spec: Callable[[], DatasetSpec],
    state: LoaderState,
    device: Device,
    context: DistributedContext,
    drop_last: bool,
    fills_ranks: bool = False,
    loader_type: Callable[..., LoaderType] = Loader,  # type: ignore[assignment]
) -> LoaderType:
    """Open and compile a split, and return its loader. `drop_last` and `fills_ranks` are those of `BatchSampler`."""
    device = resolve_device(device)
    with torch.cuda.device(device if device.type == "cuda" else -1):  # For decoding on it.
        spec = create_spec()
    batch_size = _get_global_batch_size(spec, context)
    plan = compile_plan(spec, choose_worker_count(spec.options.num_workers, context.local_world_size), device)
    create_sampler = partial(_create_sampler, spec, batch_size, context, drop_last, fills_ranks, state)
    for prefix, one in plan.iterate_source_plans():
        name, one = f"{spec.split}_size", get_unpacked_plan(one)
        if (stated := getattr(one.options, name)) not in (None, one.index.size) and not one.streaming_node:
            log.warning(
                "%s is %s, but the data holds %d samples, which are all used.", prefix + name, stated, one.index.size
            )
    return loader_type(spec, plan, create_sampler, state)


def get_sampler_type(name: Any) -> type[BatchSampler]:
    if not isinstance(name, str) or name not in SAMPLERS:
        raise ConfigError(f"sampling cannot be {name!r}. {format_suggestion(name, SAMPLERS)}")
    return SAMPLERS[name]


def _get_global_batch_size(spec: DatasetSpec, context: DistributedContext) -> int:
    options, world_size = spec.options, context.world_size
    if spec.split != "train" and options.eval_batch_size:
        return options.eval_batch_size * world_size
    if options.global_batch_size and options.global_batch_size % world_size:
        raise ConfigError(f"global_batch_size={options.global_batch_size} does not divide over {world_size} ranks.")
    return options.global_batch_size or options.batch_size * world_size


def _create_sampler(
    spec: DatasetSpec,
    batch_size: int,
    context: DistributedContext,
    drop_last: bool,
    fills_ranks: bool,
    state: LoaderState,
    plan: ExecutionPlan,
) -> BatchSampler:
    options, is_training = spec.options, spec.split == "train"
    sampler_type = get_sampler_type(options.sampling if is_training else BatchSampler.name)
    if plan.members and sampler_type.name in FIELD_SAMPLINGS:
        raise ConfigError(
            f"A mixture does not support sampling: {sampler_type.name}. Set weighted or balanced on its datasets."
        )
    is_poisson = issubclass(sampler_type, PoissonBatchSampler)
    if (drop_last or is_poisson) and plan.order.size < batch_size and not plan.get_stage("stream").nodes:
        name = "global_batch_size" if options.global_batch_size else "batch_size"
        raise DataError(
            f"There are {plan.order.size} training samples, fewer than one global batch of {batch_size}. Lower {name}."
        )
    if is_poisson and (cause := _find_accounting_violation(spec, plan)):
        raise ConfigError(f"sampling: poisson would void the privacy accounting here, because {cause}.")
    _check_filters_across_ranks(spec, plan, context)
    shuffle = is_training and options.shuffle_train
    return sampler_type(plan.order, batch_size, context, options, shuffle, drop_last, fills_ranks, state.restored_state)


def _find_accounting_violation(spec: DatasetSpec, plan: ExecutionPlan) -> str | None:
    """Return why one row of a batch would not stand for one independently drawn record, if so."""
    for value in iterate_references(list(spec.iterate_user_objects())):
        names = {cls.__name__.lower() for cls in type(value).__mro__}  # Also torchvision's and timm's classes.
        if getattr(type(value), "mixes_samples", False) or names & {"mixup", "cutmix"}:
            return f"{type(value).__name__} combines several samples"
    cause = plan.order.find_independence_violation()
    return cause or ("a transform runs on a stream" if plan.streaming_node else None)


def _check_filters_across_ranks(spec: DatasetSpec, plan: ExecutionPlan, context: DistributedContext) -> None:
    has_hash_seed = os.environ.get("PYTHONHASHSEED", "").isdigit()
    for prefix, one in plan.iterate_source_plans():
        one = get_unpacked_plan(one)
        filters = [node for node in one.transforms if isinstance(node.transform, Filter)]
        names = ", ".join(prefix + node.name for node in filters)
        if filters and context.world_size > 1 and not is_distributed() and not has_hash_seed:
            deciding = [node.transform for node in one.transforms[: one.transforms.index(filters[-1]) + 1]]
            if "hash" in find_names(deciding):
                raise ConfigError(
                    f"Transform '{names}' may depend on `hash`, which differs between processes, and the"
                    f" {context.world_size} ranks have no process group to compare their samples. Use `zlib.crc32`,"
                    " or set PYTHONHASHSEED."
                )
        predicates = [getattr(node.transform.predicate, "__qualname__", None) for node in filters]
        lines = [getattr(getattr(node.transform.predicate, "__code__", None), "co_firstlineno", 0) for node in filters]
        subset = getattr(one.options, f"{spec.split}_subset")
        identity = repr([spec.split, names, predicates, lines, one.source.get_signature(), subset])
        if names and not context.agrees_across_ranks(identity, one.index.digest):
            raise DataError(
                f"The predicate of transform '{names}' keeps other samples on rank {context.rank} than on another rank."
                " It must not depend on the process, as `hash` of a string does: use `zlib.crc32`, or a subset."
            )
