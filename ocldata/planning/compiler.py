"""`compile_plan`: the order of the passes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ocldata.cache.fingerprints import compute_fingerprint
from ocldata.collate import Pad, resolve_collate
from ocldata.core.dtypes import Dtypes
from ocldata.errors import ConfigError, DataError
from ocldata.execution.batches import CPU
from ocldata.execution.plan import ExecutionPlan, Stage
from ocldata.operators.chain import Node, sort_transforms
from ocldata.options import DatasetConfig
from ocldata.planning.passes.caching import attach_store, split_stages
from ocldata.planning.passes.features import attach_feature_stages, check_feature_order
from ocldata.planning.passes.fusion import fuse_operators
from ocldata.planning.passes.indexing import resolve_index
from ocldata.planning.passes.packing import compile_packing
from ocldata.planning.passes.partial_decoding import add_partial_decoding
from ocldata.planning.passes.placement import assign_executors
from ocldata.planning.passes.projection import project_fields
from ocldata.planning.passes.sampling import apply_sampling_field
from ocldata.sampling.index import select_subset
from ocldata.sampling.mixture import MixtureOrder, apportion_samples
from ocldata.sampling.order import SourceOrder
from ocldata.sources.base import Source


@dataclass(frozen=True)
class Mixture:
    """Datasets that are interleaved in training and concatenated in evaluation.

    Args:
        members: The datasets by name.
        weights: Their shares of a training epoch. Defaults to their sizes.
        epoch_size: The samples in a training epoch. Defaults to the sum of their sizes.
    """

    members: Mapping[str, DatasetSpec]
    weights: Mapping[str, float] | None = None
    epoch_size: int | None = None


@dataclass(frozen=True)
class DatasetSpec:
    """One split of a dataset.

    Args:
        source: Its stored rows, or other datasets.
        options: Its validated options.
        split: `train`, `val` or `test`, which selects the transforms and the subset among the options.
        seed: The seed of its order and its transforms.
        read_nodes: Operators with `completes_read`, which run before the transforms.
    """

    source: Source | Mixture
    options: DatasetConfig
    split: str = "train"
    seed: int = 0
    read_nodes: tuple[Node, ...] = ()

    def __repr__(self) -> str:  # The options may hold credentials.
        return f"DatasetSpec({self.source!r}, split={self.split!r}, seed={self.seed})"

    @property
    def transforms_option(self) -> str:
        return "train_transforms" if self.split == "train" else "eval_transforms"

    def list_nodes(self) -> list[Node]:
        option = self.transforms_option
        return [*self.read_nodes, *sort_transforms(getattr(self.options, option), option)]

    def iterate_user_objects(self) -> Iterator[Any]:
        """Yield all that a user can edit between epochs."""
        yield from ((node.keys, node.transform) for node in self.list_nodes())
        yield self.options.collate
        for member in self.source.members.values() if isinstance(self.source, Mixture) else ():
            yield from member.iterate_user_objects()


def compile_plan(
    spec: DatasetSpec, worker_count: int = 0, device: torch.device = CPU, previous: ExecutionPlan | None = None
) -> ExecutionPlan:
    """Return the plan of a split.

    Args:
        spec: The split.
        worker_count: The number of threads or processes.
        device: Where batches are delivered.
        previous: An earlier plan of `spec`, whose index and stores are reused where they are still valid.
    """
    options, dtypes = spec.options, Dtypes(spec.options.dtypes)
    collate = resolve_collate(options.collate, options.use_autopadding)
    collate = collate.with_dtypes(dtypes) if isinstance(collate, Pad) else collate
    batch_nodes = _list_batch_nodes(spec)
    plan = ExecutionPlan(options, spec.seed, worker_count, device, collate, dtypes, transforms=batch_nodes)
    plan = _compile_samples(spec, plan, previous)
    return assign_executors(replace(plan, stages=(*plan.stages, Stage("batches", batch_nodes), Stage("device"))))


def check_mixture_transforms(nodes: Sequence[Node], option: str) -> None:
    for node in nodes:
        if not node.is_one_to_one or not node.transform.is_batch_transform:
            raise ConfigError(
                f"{option}.{node.name}: a mixture takes only batch transforms, and no streaming ones."
                " Put a transform of samples on each of its datasets."
            )


def _list_batch_nodes(spec: DatasetSpec) -> tuple[Node, ...]:
    """A mixture has its own, and under its other keys those of its members, which must be equal."""
    option = spec.transforms_option
    if not isinstance(spec.source, Mixture):
        return tuple(node for node in spec.list_nodes() if node.transform.is_batch_transform)
    own = {str(key): transform for key, transform in (getattr(spec.options, option) or {}).items()}
    chains = {
        name: {node.name: node.transform for node in _list_batch_nodes(member) if node.name not in own}
        for name, member in sorted(spec.source.members.items())
    }
    first_name, first = next(iter(chains.items()), ("", {}))
    for name, chain in chains.items():
        for key in sorted(first | chain):
            if len({compute_fingerprint(one) or id(one) for one in (first.get(key), chain.get(key))}) > 1:
                raise ConfigError(
                    f"datasets.{first_name} and datasets.{name} differ in the batch transform '{key}', but a batch"
                    f" holds samples of both. Set {option}.{key} on the mixture."
                )
    check_mixture_transforms(nodes := sort_transforms(first | own, option), option)
    return tuple(nodes)


def _compile_samples(spec: DatasetSpec, plan: ExecutionPlan, previous: ExecutionPlan | None) -> ExecutionPlan:
    """`plan.transforms` holds the batch transforms that will run, whose fields must be read too."""
    if isinstance(spec.source, Mixture):
        return _compile_mixture(spec, spec.source, plan, previous)
    check_feature_order(nodes := spec.list_nodes())
    # A member that declares no field reads all of them, whatever the mixture's transforms declare.
    declares_fields = spec.options.fields or any(node.transform.fields for node in nodes)
    inherited = [
        node
        for node in plan.transforms
        if declares_fields and all(node.transform is not own.transform for own in nodes)
    ]
    plan = replace(plan, transforms=(*nodes, *inherited))
    subset_name = f"{spec.split}_subset"
    index = select_subset(len(spec.source), getattr(spec.options, subset_name), subset_name)
    plan, is_training = replace(plan, source=spec.source, index=index), spec.split == "train"
    plan = compile_packing(plan, previous, partial(_compile_source, spec.split), is_training)
    return apply_sampling_field(plan, partial(_optimize_stages, None)) if is_training else plan


def _compile_source(split: str, plan: ExecutionPlan, previous: ExecutionPlan | None) -> ExecutionPlan:
    plan = resolve_index(project_fields(plan), partial(_optimize_stages, None), previous)
    if not plan.index.size:
        skipped = f" The first of {len(plan.skipped)} skipped: {plan.skipped[0]}" if plan.skipped else ""
        raise DataError(
            f"None of the {len(plan.source)} samples of the {split} split is left after filters and subsets.{skipped}"
        )
    return _optimize_stages(previous, plan)


def _optimize_stages(previous: ExecutionPlan | None, plan: ExecutionPlan) -> ExecutionPlan:
    """The passes that a scan for the index needs too."""
    plan = split_stages(plan)
    window_sizes = [getattr(node.transform, "shuffle_buffer_size", 0) for node in plan.get_stage("expansion").nodes]
    window_size = max(filter(None, [*window_sizes, plan.options.shuffle_buffer_size]), default=0)
    plan = replace(plan, order=SourceOrder(plan.source, plan.index, plan.seed, window_size))
    return add_partial_decoding(fuse_operators(attach_feature_stages(attach_store(plan, previous))))


def _compile_mixture(
    spec: DatasetSpec, mixture: Mixture, plan: ExecutionPlan, previous: ExecutionPlan | None
) -> ExecutionPlan:
    members = {}
    for name, member in sorted(mixture.members.items()):
        options = replace(member.options, executor=plan.options.executor)
        initial = replace(plan, options=options, seed=member.seed, stream_suffix=f"{plan.stream_suffix} in {name}")
        members[name] = compiled = _compile_samples(member, initial, previous.members.get(name) if previous else None)
        if node := compiled.streaming_node:
            raise ConfigError(
                f"datasets.{name}: transform '{node.name}' is a streaming transform, so this dataset cannot be mixed."
            )
    counts = {name: member.order.size for name, member in members.items()}
    if spec.split == "train":
        counts = apportion_samples(mixture.weights or counts, mixture.epoch_size or sum(counts.values()))
    members = {name: member for name, member in members.items() if counts[name]}
    shuffle = spec.split == "train" and spec.options.shuffle_train
    order = MixtureOrder({name: member.order for name, member in members.items()}, counts, plan.seed, shuffle)
    skipped = tuple(message for member in members.values() for message in member.skipped)
    return replace(plan, members=members, order=order, skipped=skipped)
