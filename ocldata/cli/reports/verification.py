"""Decode every sample in parallel, and list the bad samples and shards."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import batched, chain, groupby
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from ocldata.errors import DataError, OcldataError, SampleError
from ocldata.execution.executors import ThreadExecutor
from ocldata.sources.base import Source
from ocldata.sources.codecs.frames import FrameSequence, group_frame_fields
from ocldata.sources.shards.locate import locate_shards
from ocldata.sources.shards.shard import Shard
from ocldata.sources.shards.source import NoSamplesError, ShardSource
lazy from ocldata.datasets.mixed import MixedDataModule
lazy from ocldata.datasets.webdataset import WebdatasetDataModule
lazy from ocldata.execution.processes import ProcessExecutor

_MAX_ROWS_PER_READ, _MAX_BYTES_PER_READ = 64, 2**20
_MIN_FORKED_BYTES = 2**25  # Threads check less before processes have imported torch.
_SMALL_SHARD_SIZE, _SMALL_SHARDS_PER_TASK = 2**20, 100


class Task(NamedTuple):
    """One of `part_count` equal ranges of a source's rows."""

    open_source: Callable[[], Source]
    part: int = 0
    part_count: int = 1
    stored_bytes: int = _MIN_FORKED_BYTES
    """If it is unknown, enough to start processes."""
    fallbacks: tuple[Task, ...] = ()
    """One task for each shard, run if the source's shards cannot be read together."""


class TaskResult(NamedTuple):
    sample_count: int
    bad_samples: list[str]
    bad_shard: str | None


def create_shard_tasks(locations: Any, workers: int, **decoding: Any) -> Iterator[Task]:
    """A bad shard hides no other, a remote one is downloaded once, and a large one gets its share of the workers."""

    def bind_source(*shards: Shard) -> Callable[[], Source]:
        return partial(ShardSource, [shard.name if shard.is_local else shard.location for shard in shards], **decoding)

    shards = locate_shards(locations)
    total = sum(shard.size or 0 for shard in shards)
    for is_small, run in groupby(shards, lambda shard: shard.is_local and (shard.size or 0) < _SMALL_SHARD_SIZE):
        if is_small:  # Opening one takes longer than checking it.
            for group in batched(run, min(-(-len(shards) // workers), _SMALL_SHARDS_PER_TASK), strict=False):
                fallbacks = tuple(Task(bind_source(shard)) for shard in group)
                yield Task(bind_source(*group), 0, 1, sum(shard.size or 0 for shard in group), fallbacks)
        else:
            for shard in run:
                part_count = -(-workers * shard.size // total) if shard.version_tag and shard.size else 1
                size = (shard.size or _MIN_FORKED_BYTES) // part_count
                yield from (Task(bind_source(shard), part, part_count, size) for part in range(part_count))


def create_dataset_tasks(datamodule: Any, splits: list[str], workers: int, allow_pickle: bool) -> Iterator[Task]:
    if isinstance(datamodule, MixedDataModule):
        for member in datamodule.datasets.values():
            yield from create_dataset_tasks(member, splits, workers, allow_pickle)
        return
    if hasattr(datamodule, "decode"):  # The CPU's decoder detects more damage than the GPU's.
        datamodule.decode = {field: mode for field, mode in (datamodule.decode or {}).items() if mode != "gpu"}
        datamodule.allow_pickle |= allow_pickle
    locations = {split: location for split, location in datamodule.splits.items() if split in splits}
    if isinstance(datamodule, WebdatasetDataModule) and not datamodule.joins:
        for shards in {repr(location): location for location in locations.values()}.values():
            yield from create_shard_tasks(
                shards, workers, decode=datamodule.decode, allow_pickle=datamodule.allow_pickle
            )
        return
    sources = {split: datamodule.create_spec(split).source for split in locations}
    for source in {source.identity or split: source for split, source in sources.items()}.values():
        yield from (Task(partial(_return_source, source), part, workers) for part in range(workers))


def _return_source(source: Source) -> Source:
    return source


def run_tasks(tasks: list[Task], workers: int) -> None:
    sample_count, bad_samples, bad_shards = 0, 0, set()
    is_small = sum(task.stored_bytes for task in tasks) < _MIN_FORKED_BYTES
    executor_type = ThreadExecutor if is_small else partial(ProcessExecutor, max_group_size=1)
    executor = executor_type(partial(_run_task_at, tasks), max(min(workers, len(tasks)), 1))
    with closing(executor), closing(executor.map_ordered(range(len(tasks)))) as results:
        for result in chain.from_iterable(tqdm(results, "Verifying", len(tasks), leave=False, unit="part", delay=1)):
            sample_count, bad_samples = sample_count + result.sample_count, bad_samples + len(result.bad_samples)
            for line in result.bad_samples:
                tqdm.write(line)
            if result.bad_shard and result.bad_shard not in bad_shards:
                bad_shards.add(result.bad_shard)
                tqdm.write(result.bad_shard)
    if not sample_count and not bad_shards:
        raise DataError("The shards hold no samples. A sample's files are named KEY.EXTENSION.")
    print(f"Checked {sample_count:,} samples. Bad samples: {bad_samples:,}. Unreadable shards: {len(bad_shards):,}.")
    if bad_samples or bad_shards:
        sys.exit(1)


def _run_task_at(tasks: list[Task], index: int) -> list[TaskResult]:
    """Forked workers inherit `tasks`, so a source is not pickled."""
    return _run_task(tasks[index])


def _run_task(task: Task) -> list[TaskResult]:
    checked_count = 0
    bad_samples: list[str] = []
    try:
        source = task.open_source()
        first, stop = (len(source) * part // task.part_count for part in (task.part, task.part + 1))
        step = min(max(_MAX_BYTES_PER_READ // (source.estimate_row_bytes(source.fields) or 1), 1), _MAX_ROWS_PER_READ)
        fields = group_frame_fields(source.fields, source.sequence_fields)
        for start in range(first, stop, step):
            rows = np.arange(start, min(start + step, stop))
            try:
                _decode_rows(source, rows, fields)
            except OcldataError:
                bad_samples += filter(None, (_find_sample_error(source, row, fields) for row in rows[:, None]))
            checked_count += len(rows)
    except NoSamplesError:
        pass
    except OcldataError as error:
        if task.fallbacks:
            return [result for fallback in task.fallbacks for result in _run_task(fallback)]
        return [TaskResult(checked_count, bad_samples, str(error))]
    return [TaskResult(checked_count, bad_samples, None)]


def _decode_rows(source: Source, rows: np.ndarray, fields: tuple[str, ...]) -> None:
    batch = source.read_rows(rows, fields).decode()
    for field in filter(batch.__contains__, source.sequence_fields):
        _decode_frames(batch[field])


def _decode_frames(values: Iterable[Any]) -> None:
    """One frame at a time: a decoded clip may not fit in memory."""
    deque(chain.from_iterable(value for value in values if isinstance(value, FrameSequence)), maxlen=0)


def _find_sample_error(source: Source, row: np.ndarray, fields: tuple[str, ...]) -> str | None:
    try:
        sample = next(source.read(row, fields))
    except SampleError as error:
        return str(error)
    try:
        _decode_frames(sample.values())
    except SampleError as error:
        return f"{source.describe_row(int(row[0]))}: {error}"
    return None
