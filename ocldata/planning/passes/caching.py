"""End the first stages where determinism ends, and give the last of them a store."""

import copy
import logging
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ocldata.cache.fingerprints import compute_fingerprint
from ocldata.cache.references import find_names, is_user_code, iterate_references
from ocldata.cache.store import FieldStore
from ocldata.errors import SampleError
from ocldata.execution.calls import isolate_rng_and_threads
from ocldata.execution.plan import EditGuard, ExecutionPlan, Stage
from ocldata.execution.runner import StageRunner
from ocldata.io.cache_directory import CacheDirectory
from ocldata.io.cache_location import get_samples_directory
from ocldata.operators.chain import Node
from ocldata.operators.decode import DecodeOperator
from ocldata.sampling.batch_sampler import BatchRequest

log = logging.getLogger(__name__)

_VERIFIED_SAMPLES = 4
_READING_NAME = re.compile(r"(im)?read.*|load.*|fromfile|genfromtxt|getenv|environ")


def split_stages(plan: ExecutionPlan) -> ExecutionPlan:
    """Split the sample stage into the deterministic prefix, the expansions if there are any, and the remainder."""
    first, *others = plan.stages
    decode = [Node(("decode",), DecodeOperator())] * plan.source.has_encoded_fields
    prefix, remainder = _split_deterministic_prefix([*decode, *first.nodes])
    nodes, cut = [*prefix, *remainder], len(prefix)
    stages = [Stage("samples", tuple(prefix)), Stage("samples", tuple(remainder))]
    if expansions := [position for position, node in enumerate(nodes) if node.is_expansion]:
        start, stop = min(cut, expansions[0]), max(cut, expansions[-1] + 1)
        stages = [
            Stage("samples", tuple(nodes[:start])),
            Stage("expansion", tuple(nodes[start:stop])),
            Stage("samples", tuple(nodes[stop:])),
        ]
    reason = f"The cache ends before {remainder[0].name}: {find_obstacle(remainder[0])}." if remainder else ""
    if prefix and remainder and prefix[-1].keys == remainder[0].keys:
        reason = reason.replace("before", "within", 1)
    if plan.options.cache == "off" or not plan.source.identity:
        cause = "cache=off" if plan.options.cache == "off" else "the source needs no decoding or has no identity"
        reason = f"Nothing is cached: {cause}."
    return replace(plan, stages=(*stages, *others), reasons=(*plan.reasons, *filter(None, [reason])))


def attach_store(plan: ExecutionPlan, previous: ExecutionPlan | None) -> ExecutionPlan:
    """Cache the expanded samples if all expansions are deterministic, and else the rows before them."""
    if plan.options.cache == "off" or not plan.source.identity or not plan.index.size:
        return plan
    expansion = plan.get_stage("expansion")
    position = int(bool(expansion.nodes) and not any(map(find_obstacle, expansion.nodes)))
    stages = list(plan.stages)
    nodes = [node for stage in stages[: position + 1] for node in stage.nodes]
    transforms = [node.transform for node in nodes]
    decoded_clips = {field for transform in transforms for field in getattr(transform, "clip_fields", ())}
    if unread := sorted(set(plan.source.sequence_fields).intersection(plan.fields) - decoded_clips):
        reason = f"Nothing is cached: only the selected frames of '{unread[0]}' are read."
        return replace(plan, reasons=(*plan.reasons, reason))
    guard = None
    if has_only_library_code(nodes):
        # Copies, so that an edit within an epoch cannot put new results into the old entry.
        stages[: position + 1] = copy.deepcopy(stages[: position + 1])
    else:
        may_read_files = any(map(_READING_NAME.fullmatch, find_names(transforms)))
        guard = EditGuard(transforms, compute_fingerprint(transforms), may_read_files)
    has_same_rows = previous and previous.index is plan.index and previous.fields == plan.fields
    known = previous.stages[position] if previous and has_same_rows else Stage("samples")
    try:
        if guard and known.guard and known.guard.fingerprint == guard.fingerprint:
            store = known.store
        elif (store := _open_store(plan, position, transforms)) and guard:
            if store.has_changed_inputs() or not _matches_recomputation(plan, position, store):
                log.info("The cached samples of %s differ from new results, so they are removed.", store.label)
                CacheDirectory(store.directory.parent).remove_entry(store.directory)
                store = FieldStore(store.directory, store.row_count, store.label)
            guard.accept_changes()
    except OSError as error:
        log.warning("The sample cache is off: %s", error)
        store = None
    if store is None:
        return replace(plan, reasons=(*plan.reasons, "Nothing is cached: there is no usable cache directory."))
    stages[position] = replace(stages[position], store=store, guard=guard)
    return replace(plan, stages=tuple(stages))


def has_stale_store(plan: ExecutionPlan) -> bool:
    """Whether a file that cached code has read was changed, or the code no longer gives its stored results."""
    for position, stage in enumerate(plan.stages):
        if not (stage.store and stage.guard):
            continue
        if stage.store.has_changed_inputs():
            return True
        if stage.guard.may_read_files:
            uncached = replace(plan, stages=tuple(Stage(one.kind, one.nodes) for one in plan.stages))
            is_stale = not _matches_recomputation(uncached, position, stage.store)
            stage.guard.accept_changes()
            return is_stale
    return False


def has_only_library_code(nodes: Sequence[Node]) -> bool:
    references = iterate_references([node.transform for node in nodes])
    return all(node.runs_in_threads for node in nodes) and not any(map(is_user_code, references))


def _split_deterministic_prefix(nodes: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """Both halves of a split transform keep its key, so the remainder keeps its random numbers."""
    prefix: list[Node] = []
    for position, node in enumerate(nodes):
        if not find_obstacle(node):
            prefix.append(node)
            continue
        halves = None if node.transform.is_deterministic else node.transform.split_deterministic_prefix()
        if halves is None or find_obstacle(start := replace(node, transform=halves[0])):
            return prefix, list(nodes[position:])
        prefix.append(start)
        if halves[1] is not None:
            return prefix, [replace(node, transform=halves[1]), *nodes[position + 1 :]]
    return prefix, []


def find_obstacle(node: Node, ignores_cost: bool = False) -> str | None:
    """Return why the node's result cannot be cached, if it cannot."""
    operator = node.transform
    if operator.random:
        return "it is random"
    if not operator.is_deterministic:
        return "is_deterministic=False (if it is deterministic, give it `pure: true` or `@pure`)"
    if not operator.is_worth_caching and not ignores_cost:
        return "its result takes longer to read than to compute"
    return None if compute_fingerprint(operator) else "it holds a value that cannot be hashed, such as an open file"


def _open_store(plan: ExecutionPlan, position: int, transforms: list[object]) -> FieldStore | None:
    source, is_by_sample = plan.source, plan.stages[position].kind == "expansion"
    data = [type(source).__qualname__, source.identity, plan.fields, is_by_sample and plan.index.digest]
    key = compute_fingerprint([data, transforms])
    if key is None or (directory := get_samples_directory()) is None:
        return None
    label = f"{', '.join(plan.fields)} of {len(source):,} samples, starting at {source.describe_row(0)}"
    return FieldStore(directory / key, plan.index.size if is_by_sample else len(source), label)


def _matches_recomputation(plan: ExecutionPlan, position: int, store: FieldStore) -> bool:
    """Compare a few stored samples with new results: the key misses, for example, files that users' code reads."""
    sample_ids = np.arange(0, plan.index.size, -(-plan.index.size // 2**16))
    keys = sample_ids if plan.stages[position].kind == "expansion" else plan.index.get_rows(sample_ids)
    stored = np.flatnonzero(store.contains_rows(keys))
    # Spread over the dataset, unless each sample would fetch another shard.
    stored = stored[:: 1 if plan.order.needs_prefetch else len(stored) // _VERIFIED_SAMPLES + 1][:_VERIFIED_SAMPLES]
    runner = StageRunner(plan)
    for batch in store.read_rows(keys[stored], sample_ids[stored])[0]:
        try:
            with isolate_rng_and_threads():
                computed = runner.load_samples(BatchRequest(0, batch.sample_ids), position + 1)
        except SampleError:
            return False
        if len({compute_fingerprint([sorted(row.items()) for row in one]) for one in (batch, computed)}) > 1:
            return False
    return True
