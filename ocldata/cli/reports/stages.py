"""Time each operator of a plan in this thread, with empty stores and with filled ones."""

import math
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ocldata.cache.store import FieldStore
from ocldata.cli.text import format_table
from ocldata.execution.calls import isolate_rng_and_threads
from ocldata.execution.collation import CollatedBatch, Collator
from ocldata.execution.features import FeatureResolver
from ocldata.execution.runner import StageRunner
from ocldata.execution.streaming import SampleStream
from ocldata.execution.transfer import DeviceTransfer
from ocldata.execution.transform_loop import TransformLoop
from ocldata.planning import ExecutionPlan
from ocldata.sampling.batch_sampler import BatchRequest
from ocldata.sampling.distributed import DistributedContext

_MIN_SECONDS, _MAX_BATCH_COUNT = 0.5, 8


def measure_stages(plan: ExecutionPlan, batch_size: int) -> str:
    """Return a table of microseconds per sample on one core, for the plan of one source."""
    # In stored order, so that the frames of a clip share its decoding as they do in an epoch.
    starts = range(0, plan.index.size, batch_size)[:_MAX_BATCH_COUNT]
    requests = [BatchRequest(0, np.arange(start, min(start + batch_size, plan.index.size))) for start in starts]
    with isolate_rng_and_threads():
        _time_requests(_replace_stores(plan, lambda _: None), requests, 0)  # Loads code and allocates buffers.
        plan = _replace_stores(plan, _create_empty_store)
        _empty_feature_stores(plan)
        first, requests = _time_requests(plan, requests, _MIN_SECONDS)
        later, _ = _time_requests(plan, requests, math.inf)
    scale = 1e6 / sum(len(request.sample_ids) for request in requests)
    rows = [["microseconds per sample, on one core", "first", "later"]]
    for name in {**first, **later}:
        rows.append([name, *(f"{run[name] * scale:,.1f}" if name in run else "-" for run in (first, later))])
    rows.append(["total", *(f"{run.total() * scale:,.1f}" for run in (first, later))])
    return format_table(rows, right={1, 2})


def _replace_stores(plan: ExecutionPlan, convert: Callable[[FieldStore], FieldStore | None]) -> ExecutionPlan:
    return replace(plan, stages=tuple(replace(one, store=one.store and convert(one.store)) for one in plan.stages))


def _empty_feature_stores(plan: ExecutionPlan) -> None:
    """In place, since the epochs have been timed already."""
    for extractor in FeatureResolver(plan).extractors.values():
        extractor.entry, extractor.store = extractor.entry and extractor.entry._replace(key=os.urandom(16).hex()), None
        extractor.refresh_store()


def _create_empty_store(store: FieldStore) -> FieldStore:
    return FieldStore(store.directory.with_name(os.urandom(16).hex()), store.row_count, store.label)


def _time_requests(
    plan: ExecutionPlan, requests: list[BatchRequest], max_seconds: float
) -> tuple[Counter[str], list[BatchRequest]]:
    """Return the seconds by operator, and the requests that were started within `max_seconds`."""
    operator_seconds, seconds, completed = Counter[str](), Counter[str](), []
    collator, transfer = Collator(StageRunner(plan, operator_seconds)), DeviceTransfer(plan.dtypes, plan.device)
    stream = SampleStream(collator, 0, DistributedContext.detect(), lambda _: None)
    call_timed, batch_nodes = TransformLoop(plan, 0, seconds).call_timed, plan.get_stage("batches").nodes
    for request in requests:
        batch: Any = call_timed("overhead", collator.runner.load_samples, request)
        if len(batch) and plan.streaming_node:
            names = [*(node.name for node in plan.get_stage("stream").nodes), "collate", *(n.name for n in batch_nodes)]
            batches = stream.isolate_generators(stream.collate_batches(batch, len(batch), False))
            call_timed("transfer", transfer.convert_batch, call_timed("+".join(names), list, batches))
        elif len(batch):
            batch = call_timed("collate", collator.collate_samples, batch)
            for node in batch_nodes:
                batch = call_timed(node.name, collator.apply_node, node, CollatedBatch(batch, (), 0, 0))
            call_timed("transfer", transfer.convert_batch, batch)
        completed.append(request)
        if seconds.total() >= max_seconds:
            break
    seconds["overhead"] -= operator_seconds.total()
    operator_seconds.update(seconds)
    return operator_seconds, completed
