"""Choose each stage's executor and device, from traits and stored sizes alone."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise, takewhile

from ocldata.collate import Pad, Stack
from ocldata.errors import ConfigError
from ocldata.execution.collation import is_builtin_collate
from ocldata.execution.features import ResolveFeatures
from ocldata.execution.plan import EXECUTORS, ExecutionPlan, Stage
from ocldata.execution.processes import can_fork
from ocldata.operators.chain import Node

_MAX_INLINE_BYTES = 2**18  # Collating a batch of this size takes less time than handing it to a thread.
_MAX_GIL_BOUND_BYTES = 2**13  # Decoding a row of this size is mostly Python.
_MIN_FORKED_ROWS = 2**14  # Fewer are decoded before the processes have started.


def assign_executors(plan: ExecutionPlan) -> ExecutionPlan:
    """A stage's executor also runs all later worker stages, so it is the most capable that any of them needs."""
    requested = plan.options.executor
    if requested == "auto" and not plan.worker_count:
        requested = "inline"
    plan = _move_to_device(replace(plan, worker_count=max(plan.worker_count, requested != "inline")))
    if plan.feature_stages and _can_collate_requests(plan):
        plan = replace(plan, stages=tuple(sorted(plan.stages, key=lambda one: one.kind in ("features", "device"))))
    if requested == "threads" and (threaded := _assign_threads(plan)) is not None:
        return threaded
    if requested == "threads":
        reason = "It runs inline: a transform that uses global generators cannot run in threads here."
        plan, requested = replace(plan, reasons=(*plan.reasons, reason)), "inline"
    batch_size = plan.options.global_batch_size or plan.options.batch_size
    plan = _assign_stages(plan, requested, batch_size, "inline")
    executors = {stage.executor for _, one in [("", plan), *plan.iterate_source_plans()] for stage in one.stages}
    if "processes" not in executors:
        return plan
    for _, one in plan.iterate_source_plans():
        for field in set(one.source.gpu_fields) & set(one.fields):
            raise ConfigError(
                f"decode.{field}: 'gpu' cannot be combined with your own transforms or collate, which run in worker"
                " processes. Use ocldata's own steps, decode on the CPU, or set num_workers=0."
            )
    if plan.shares_expansions and plan.worker_count > 1:  # A batch is then loaded in parts, by all processes.
        plan = replace(
            plan, stages=tuple(replace(s, executor="main") if s.kind == "batches" else s for s in plan.stages)
        )
    return plan


def uses_fields(node: Node, fields: Iterable[str]) -> bool:
    """Whether it may read, change or rename one of `fields`."""
    accessed = node.transform.accessed_fields
    return accessed is None or not {*accessed, *node.transform.outputs}.isdisjoint(fields)


def _can_collate_requests(plan: ExecutionPlan) -> bool:
    """Whether nothing before the transfer needs the results of the `features` stages."""
    stages = [one.feature_stages for _, one in plan.iterate_source_plans()]
    if plan.streaming_node or type(plan.collate) not in (Stack, Pad) or plan.stages[-1].kind != "device":
        return False
    if not all(isinstance(node.transform, ResolveFeatures) for stage in plan.feature_stages for node in stage.nodes):
        return False
    fields, *others = ({stage.nodes[0].transform.outputs[0] for stage in one} for one in stages)
    named = (*plan.collate.values, *plan.collate.lengths, *plan.collate.shapes) if type(plan.collate) is Pad else ()
    is_used = any(uses_fields(node, fields) for node in plan.get_stage("batches").nodes)
    return not is_used and fields.isdisjoint(named) and all(one == fields for one in others)


def _move_to_device(plan: ExecutionPlan) -> ExecutionPlan:
    """Move the last batch transforms behind the transfer, as far as they declare `runs_on_device`."""
    if plan.device.type == "cpu" or plan.streaming_node or not (nodes := plan.get_stage("batches").nodes):
        return plan
    cut = len(nodes) - len(list(takewhile(lambda node: node.transform.runs_on_device, reversed(nodes))))
    return replace(plan, stages=(*plan.stages[:-2], Stage("batches", nodes[:cut]), Stage("device", nodes[cut:])))


def _is_in_main_thread(plan: ExecutionPlan, stage: Stage) -> bool:
    if stage.kind == "batches":
        return plan.streaming_node is not None or (bool(plan.feature_stages) and not _can_collate_requests(plan))
    return stage.kind in ("features", "stream", "device")


def _assign_stages(plan: ExecutionPlan, requested: str, batch_size: int, minimum: str) -> ExecutionPlan:
    stages: list[Stage] = []
    for stage in reversed(plan.stages):
        if not _is_in_main_thread(plan, stage):
            needed = _choose_executor(plan, stage, batch_size) if requested == "auto" else requested
            minimum = max(minimum, needed, key=EXECUTORS.index)
            stage = replace(stage, executor=minimum)
        stages.insert(0, stage)
    for position, (previous, stage) in enumerate(pairwise(stages), 1):
        if previous.store is None and stage.executor in EXECUTORS:  # Only a filled store lets a later stage run alone.
            stages[position] = replace(stage, executor=stages[position - 1].executor)
    members = {name: _assign_stages(member, requested, batch_size, minimum) for name, member in plan.members.items()}
    return replace(plan, stages=tuple(stages), members=members)


def _choose_executor(plan: ExecutionPlan, stage: Stage, batch_size: int) -> str:
    has_user_collate = stage.kind == "batches" and not is_builtin_collate(plan.collate)
    if has_user_collate or not all(node.runs_in_threads for node in stage.nodes):
        return "processes"
    sizes = [one.source.estimate_row_bytes(one.fields) for _, one in plan.iterate_source_plans()]
    if None in sizes:
        return "threads"
    row_bytes = max(size or 0 for size in sizes)
    if any(node.decodes for node in stage.nodes):
        if row_bytes > _MAX_GIL_BOUND_BYTES:
            return "threads"
        may_fork = plan.worker_count > 1 and can_fork() and not plan.index.parts and not plan.source.gpu_fields
        if may_fork and plan.index.size >= _MIN_FORKED_ROWS:
            return "processes"
        # Threads would only contend for the GIL, unless there is a training step to overlap with.
        return "threads" if plan.stages[-1].kind == "device" or plan.stream_suffix else "inline"
    is_trivial = not stage.nodes and row_bytes * batch_size <= _MAX_INLINE_BYTES and plan.device.type == "cpu"
    return "inline" if is_trivial else "threads"


def _assign_threads(plan: ExecutionPlan) -> ExecutionPlan | None:
    """The global generators belong to the training thread, so it runs the stages from the first that uses them."""
    stages: list[Stage] = []
    executor = "threads"
    for stage in plan.stages:
        has_user_collate = stage.kind == "batches" and not is_builtin_collate(plan.collate)
        if _is_in_main_thread(plan, stage) or has_user_collate or any(node.uses_global_rng for node in stage.nodes):
            if stage.kind == "expansion":
                return None
            executor = "main"
        stages.append(replace(stage, executor=executor))
    members = {}
    for name, member in plan.members.items():
        threaded = _assign_threads(member)
        if threaded is None or any(one.executor == "main" and one.kind != "features" for one in threaded.stages):
            return None
        members[name] = threaded
    return replace(plan, stages=tuple(stages), members=members)
