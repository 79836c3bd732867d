"""The result of compiling a dataset: what runs, in which order, in which executor, and what is cached."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import Literal

import numpy as np
import torch

from ocldata.cache.fingerprints import compute_fingerprint
from ocldata.cache.store import FieldStore
from ocldata.collate import Collate
from ocldata.core.dtypes import Dtypes
from ocldata.core.schema import Schema
from ocldata.execution.threads import is_worker_process, is_worker_thread
from ocldata.operators.base import Operator
from ocldata.operators.chain import Node
from ocldata.options import DatasetConfig
from ocldata.sampling.index import SampleIndex
from ocldata.sampling.order import SampleOrder
from ocldata.sources.base import Source
from ocldata.terminal import escape_control_characters

EXECUTORS = ("inline", "threads", "processes")
"""In ascending order: each can run all that the previous one can."""

_PROBED_SAMPLES = 4096
_MAX_MISSING_FRACTION = 1 / 32  # A dropped last batch or skipped samples must not keep worker processes alive.


@dataclass
class EditGuard:
    """Tells users' edits of cached transforms from the changes that the transforms make to themselves as they run."""

    transforms: list[Operator]
    fingerprint: str | None
    may_read_files: bool

    def is_unchanged(self) -> bool:
        return is_worker_process() or compute_fingerprint(self.transforms) == self.fingerprint

    def accept_changes(self) -> None:
        # While a worker thread runs, the training thread may be editing. A worker process has its own copy.
        if not is_worker_process() and not is_worker_thread():
            self.fingerprint = compute_fingerprint(self.transforms)


@dataclass(frozen=True)
class Stage:
    """Consecutive transforms that run in the same way.

    Args:
        kind: `samples` run on columns; `expansion` once for all samples of a row; `features` on columns in the
            training thread, from a model on; `stream` on an iterator of dicts; `batches` after collating; `device`
            after the transfer.
        nodes: The transforms.
        executor: One of `EXECUTORS`, or `main` for the thread that iterates over the loader.
        store: Holds the stage's results: by sample id for an expansion, else by row.
        guard: Protects `store` from edits of users' code.
        unstored_nodes: If given, these replace `nodes` when the results are not stored. They may omit what no later
            stage uses.
        has_own_cache: Its operator caches its results without `store`.
        queues_kernels: Its operators read uint8 pixels in kernels alone, so these may run after all of their Python.
    """

    kind: Literal["samples", "expansion", "features", "stream", "batches", "device"]
    nodes: tuple[Node, ...] = ()
    executor: str = "main"
    store: FieldStore | None = None
    guard: EditGuard | None = None
    unstored_nodes: tuple[Node, ...] = ()
    has_own_cache: bool = False
    queues_kernels: bool = False


@dataclass(frozen=True)
class ExecutionPlan:
    """How one split is loaded. `print(plan)` shows it as a table.

    Args:
        options: The dataset's validated options.
        seed: The seed of the order and of the transforms.
        worker_count: The number of threads or processes.
        device: Where batches are delivered.
        source: The stored rows. None for a mixture.
        members: For a mixture, the plans of its datasets.
        stream_suffix: Makes the random streams of a mixture's datasets independent.
        fields: The stored fields that are read.
        index: The samples that exist.
        order: How they are shuffled.
        stages: The stages in running order. The first reads the source.
        collate: The function from samples to a batch.
        dtypes: The delivered dtypes.
        skipped: The errors of the samples that were left out of `index`.
        reasons: Why each stage ends where it does.
        transforms: The transforms as configured, before they were split and fused.
        index_digest: The state of those that decided `index`.
    """

    options: DatasetConfig
    seed: int
    worker_count: int
    device: torch.device
    collate: Collate
    dtypes: Dtypes
    source: Source = None  # type: ignore[assignment]
    members: Mapping[str, ExecutionPlan] = field(default_factory=dict)
    stream_suffix: str = ""
    fields: tuple[str, ...] = ()
    index: SampleIndex = None  # type: ignore[assignment]
    order: SampleOrder = None  # type: ignore[assignment]
    stages: tuple[Stage, ...] = ()
    skipped: tuple[str, ...] = ()
    reasons: tuple[str, ...] = ()
    transforms: tuple[Node, ...] = ()
    index_digest: str = ""

    @cached_property
    def sample_stages(self) -> tuple[Stage, ...]:
        return tuple(stage for stage in self.stages if stage.kind in ("samples", "expansion", "features"))

    @cached_property
    def feature_stages(self) -> tuple[Stage, ...]:
        """Those of a mixture's datasets too."""
        return tuple(
            stage for _, one in self.iterate_source_plans() for stage in one.stages if stage.kind == "features"
        )

    @cached_property
    def worker_stage_count(self) -> int:
        return len(list(takewhile(lambda stage: stage.executor != "main", self.sample_stages)))

    @cached_property
    def streaming_node(self) -> Node | None:
        """The first transform whose number of outputs is unknown, which leaves the loader without a length."""
        nodes = (*self.get_stage("stream").nodes, *(n for n in self.get_stage("batches").nodes if not n.is_one_to_one))
        return next(iter(nodes), None)

    @property
    def shares_expansions(self) -> bool:
        """Whether work is repeated unless one process loads all samples of a row."""
        if self.members:
            return any(member.shares_expansions for member in self.members.values())
        expansion = self.get_stage("expansion")
        return expansion.store is None and len(expansion.nodes) > (self.stages[0].store is not None)

    def get_stage(self, kind: Literal["expansion", "stream", "batches", "device"]) -> Stage:
        return next((stage for stage in self.stages if stage.kind == kind), None) or Stage(kind)

    def iterate_source_plans(self, prefix: str = "") -> Iterator[tuple[str, ExecutionPlan]]:
        """Yield this plan, or those of a mixture's datasets, each with its config path: "datasets.NAME."."""
        if not self.members:
            yield prefix, self
        for name, member in self.members.items():
            yield from member.iterate_source_plans(f"{prefix}datasets.{name}.")

    def select_executor(self) -> str:
        """Return the executor of the first stage that has work: stages up to a filled store have none."""
        stages = list(self.stages)
        for position, stage in enumerate(self.stages):
            if stage.store is not None:
                sample_ids = np.arange(0, self.index.size, -(-self.index.size // _PROBED_SAMPLES))
                keys = sample_ids if stage.kind == "expansion" else self.index.get_rows(sample_ids)
                if 1 - stage.store.contains_rows(keys).mean() <= _MAX_MISSING_FRACTION:
                    del stages[: position + 1]
        executors = [member.select_executor() for member in self.members.values()]
        executors += [stage.executor for stage in stages if stage.executor in EXECUTORS]
        return max(executors, key=EXECUTORS.index, default="inline")

    def infer_schemas(self) -> list[Schema]:
        """Return the schema of a sample after each stage."""
        if self.members:
            schema = next(iter(self.members.values())).infer_schemas()[-1]
        else:
            schema = self.source.infer_schema(self.fields)
        schemas = []
        for stage in self.stages:
            for node in stage.nodes:
                schema = node.transform.infer_schema(schema) if node.is_indexable else {}
            schemas.append(schema)
        return schemas

    def __repr__(self) -> str:  # The options may hold credentials.
        stages = [f"{'+'.join(node.name for node in one.nodes)} ({one.executor})" for one in self.stages if one.nodes]
        return f"<ExecutionPlan: {' -> '.join([repr(dict(self.members) or self.source), *stages])}>"

    def __str__(self) -> str:
        lines = [f"{name}:\n  " + str(member).replace("\n", "\n  ") for name, member in self.members.items()]
        rows: list[list[str]] = []
        for position, (stage, schema) in enumerate(zip(self.stages, self.infer_schemas(), strict=True)):
            names = ["read"] * (not position and not self.members) + ["mix"] * (not position and bool(self.members))
            names += {"batches": ["collate"], "device": ["transfer"]}.get(stage.kind, [])
            executor = str(self.device) if stage.kind == "device" else stage.executor
            executor += f"({self.worker_count})" * (executor in EXECUTORS[1:])
            if not (names := names + [node.name for node in stage.nodes]):
                continue
            if rows and rows[-1][1] == executor and not rows[-1][4]:
                names.insert(0, rows.pop()[2])
            output = ", ".join(f"{name} {spec}".strip() for name, spec in schema.items())
            is_cached = stage.store is not None or stage.has_own_cache
            rows.append([str(len(rows)), executor, ", ".join(names), output, "disk" * is_cached])
        rows.insert(0, ["stage", "executor", "operators", "output", "cache"])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]
        return escape_control_characters("\n".join([*lines, *self.reasons]))
