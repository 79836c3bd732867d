"""Time whole epochs of a loader."""

import time
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
from tqdm import tqdm

from ocldata.cache.store import FieldStore
from ocldata.cli.reports.splits import iterate_members
from ocldata.cli.reports.stages import measure_stages
from ocldata.cli.text import format_byte_size, format_count, format_table
from ocldata.core.columns import get_value_size
from ocldata.datasets.base import DataModule
from ocldata.errors import DataError
from ocldata.execution.features import FeatureResolver
from ocldata.execution.runner import StageRunner
from ocldata.loading import DatasetSpec, Loader, LoaderState, Mixture
from ocldata.loading.build import create_loader
from ocldata.operators.base import Filter
from ocldata.planning import compile_plan
from ocldata.sampling.batch_sampler import BatchRequest
from ocldata.sampling.distributed import DistributedContext
from ocldata.sampling.index import select_subset

_TARGET_BYTES, _MAX_ROW_COUNT, _MIN_ROW_COUNT, _PROBED_ROW_COUNT = 10**9, 50_000, 256, 16
_MIN_SECONDS, _MAX_EPOCH_COUNT = 1.0, 20


def print_benchmark(datamodule: DataModule, split: str, row_count: int | None, uses_all_rows: bool) -> None:
    start = time.perf_counter()
    full_spec = datamodule.create_spec(split)
    index_seconds = time.perf_counter() - start
    spec = full_spec if uses_all_rows else _limit_rows(full_spec, row_count)
    start, drop_last = time.perf_counter(), split == "train" and datamodule.drops_last
    loader: Loader = create_loader(lambda: spec, LoaderState(), "cpu", DistributedContext.detect(), drop_last)
    with closing(loader):
        plan_seconds, used_count, stored_count = time.perf_counter() - start, _count_rows(spec), _count_rows(full_spec)
        partial_size = f"{used_count:,} of {stored_count:,} stored samples (--all takes every one)"
        size = partial_size if used_count < stored_count else format_count(used_count, "sample")
        print(f"{split}: {size}, batches of {loader.batch_size}, {format_count(loader.plan.worker_count, 'worker')}")
        print(f"Before the first epoch: index {index_seconds:.2f} s, plan {plan_seconds:.2f} s")
        print(f"\n{loader.plan}\n", flush=True)
        rows = [["first epoch", *_time_epochs(loader, 1)], ["later epochs", *_time_epochs(loader, _MAX_EPOCH_COUNT)]]
        print(format_table([["", "samples/s", "s/epoch", "executor"], *rows], right={1, 2}), flush=True)
        for name, plan, _ in iterate_members(loader.plan):
            print(f"\n{name}:" if name else "")
            feature_stores = [one.store for one in FeatureResolver(plan).extractors.values() if one.store]
            print(measure_stages(plan, loader.batch_size))
            for store in filter(None, (stage.store for stage in plan.stages)):
                print(f"\nThe cache took {_format_usage(store, 'sample')}.")
            for store in feature_stores:
                print(f"\nThe features took {_format_usage(store, 'input')}.")


def _format_usage(store: FieldStore, noun: str) -> str:
    size = format_byte_size(sum(file.stat().st_size for file in store.directory.iterdir()))
    return f"{size} for {format_count(store.count_rows(), noun)}"


def _time_epochs(loader: Loader, max_epoch_count: int) -> list[str]:
    """Return the samples per second, the seconds per epoch, and the executors."""
    start, sample_count, executors = time.perf_counter(), 0, list[str]()
    while len(executors) < max_epoch_count and time.perf_counter() - start < _MIN_SECONDS:
        total = None if loader.plan.streaming_node else len(loader)
        for batch in tqdm(iter(loader), "Timing", total, leave=False, unit="batch", delay=2):
            sample_count += (batch if isinstance(batch, Mapping) else {}).get("batch_size", loader.batch_size)
            del batch  # So that its memory is reused, as in training.
        executors.append(loader.pipeline.executor_kind)
    seconds = time.perf_counter() - start
    return [f"{sample_count / seconds:,.0f}", f"{seconds / len(executors):.3f}", ", ".join(dict.fromkeys(executors))]


def _count_rows(spec: DatasetSpec, **subset_overrides: None) -> int:
    if isinstance(spec.source, Mixture):
        return sum(map(_count_rows, spec.source.members.values()))
    name = f"{spec.split}_subset"
    return select_subset(len(spec.source), (getattr(spec.options, name) or {}) | subset_overrides, name).size


def _limit_rows(spec: DatasetSpec, row_count: int | None) -> DatasetSpec:
    """Narrow the subset of each source to about `row_count` rows."""
    if isinstance(spec.source, Mixture):
        members = {name: _limit_rows(member, row_count) for name, member in spec.source.members.items()}
        limited = replace(spec, source=replace(spec.source, members=members, epoch_size=None))
        return limited if _count_rows(limited) < _count_rows(spec) else spec
    if (size := _count_rows(spec)) <= (row_count := row_count or _choose_row_count(spec)):
        return spec
    name = f"{spec.split}_subset"
    subset = (getattr(spec.options, name) or {}) | {"first": _count_rows(spec, fraction=None) * row_count // size}
    return replace(spec, options=replace(spec.options, **{name: subset}))  # type: ignore[arg-type]


def _choose_row_count(spec: DatasetSpec) -> int:
    """Return how many rows fill `_TARGET_BYTES`, decoded or cached, which bounds both the time and the disk space."""
    minimum = max(_MIN_ROW_COUNT, 4 * (spec.options.global_batch_size or spec.options.batch_size))
    chain = {node.name: node.transform for node in spec.list_nodes() if not isinstance(node.transform, Filter)}
    probe = _limit_rows(spec, _PROBED_ROW_COUNT)
    options = replace(probe.options, train_transforms=chain, eval_transforms=chain, cache="off", on_error="skip")
    with suppress(DataError):  # The benchmark itself reports it.
        plan = compile_plan(replace(probe, options=options))
        if plan.feature_stages:  # A model on the CPU bounds the time long before the bytes do.
            return minimum
        sample_ids, stage_count = np.arange(plan.index.size), 1 + bool(plan.get_stage("expansion").nodes)
        cached_bytes = StageRunner(plan).load_samples(BatchRequest(0, sample_ids), stage_count).nbytes
        rows = np.unique(plan.index.get_rows(sample_ids))
        decoded_bytes = sum(sum(map(get_value_size, one.values())) for one in plan.source.read(rows, plan.fields))
        return max(min(_TARGET_BYTES * len(rows) // max(cached_bytes, decoded_bytes, 1), _MAX_ROW_COUNT), minimum)
    return minimum
