"""One run of a converter: which samples it takes, and where they go."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ocldata.prepare.inputs import InputOpener
from ocldata.prepare.parallel import pack_in_order
from ocldata.prepare.progress import create_progress_bar
from ocldata.prepare.writer import Sample, ShardWriter
from ocldata.sources.directory.holdout import hold_out_validation, warn_about_holdout

log = logging.getLogger(__name__)


class ConverterOptions(NamedTuple):
    """The options that apply to one converter only. See `prepare_dataset`."""

    masks: str | None = None
    layout: tuple[str, ...] = ()
    mask_layout: tuple[str, ...] = ()
    columns: int | None = None


@dataclass
class Job:
    inputs: InputOpener
    directory: Path
    options: ConverterOptions
    limit: int | None
    workers: int
    counts: dict[str, int] = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)
    mask_encoding: str | None = None
    overrides: list[str] = field(default_factory=list)
    """The command line overrides that the shipped config needs for this data."""
    is_truncated: bool = False
    """Whether the limit excluded samples."""

    def compute_quotas(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """Share the limit among splits: one sample each, in their order, and the rest in proportion."""
        if self.limit is None or self.limit >= sum(sizes.values()):
            return dict(sizes)
        self.is_truncated = True
        included_splits = [split for split, size in sizes.items() if size][: self.limit]
        quotas = dict.fromkeys(sizes, 0)
        remaining, capacity = self.limit - len(included_splits), sum(sizes[split] - 1 for split in included_splits)
        for split in reversed(included_splits):
            extra = remaining and remaining * (sizes[split] - 1) // capacity
            quotas[split] = 1 + extra
            remaining, capacity = remaining - extra, capacity - (sizes[split] - 1)
        return quotas

    def select_samples[Item](self, splits: Mapping[str, Sequence[Item]], val: str = "val") -> list[tuple[str, Item]]:
        """Return (split, item) pairs, evenly spaced under a limit. A missing validation split is taken from train."""
        train, has_val = next(iter(splits)), bool(splits.get(val))
        splits = hold_out_validation(splits, train, val)
        if not splits[train] and any(splits.values()):
            log.warning("The source has no training samples, so the result serves only mode=validate or mode=test.")
        if splits[val] and not has_val:
            warn_about_holdout(val)
        quotas = self.compute_quotas({split: len(items) for split, items in splits.items()})
        return [
            (split, items[index * len(items) // quotas[split]])
            for split, items in splits.items()
            for index in range(quotas[split])
        ]

    def write_samples[Item](
        self,
        items: Iterable[tuple[str, Item]],
        convert: Callable[[Item], Sample],
        expected_count: int | None = None,
        *,
        holds_gil: bool = False,
    ) -> None:
        """Convert (split, item) pairs in parallel and write them in their order."""
        if isinstance(items, list):  # Then the workers read the files, and processes cannot share a connection.
            expected_count, holds_gil = len(items), holds_gil and not self.inputs.reads_urls
        writers: dict[str, ShardWriter] = {}
        with ExitStack() as stack:
            results = stack.enter_context(closing(pack_in_order(convert, items, self.workers, holds_gil=holds_gil)))
            progress_bar = stack.enter_context(create_progress_bar("converting", expected_count, " samples"))
            for split, sample in results:
                if split not in writers:
                    writers[split] = stack.enter_context(ShardWriter(self.directory / split))
                writers[split].append(sample)
                progress_bar.update()
        self.counts |= {split: writer.count for split, writer in writers.items()}
