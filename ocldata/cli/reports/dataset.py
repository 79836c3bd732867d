"""What a dataset config reads, runs and delivers."""

import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from ocldata.cli.reports.splits import iterate_members, open_loader
from ocldata.cli.reports.stored import describe_source
from ocldata.cli.reports.transforms import format_transforms
from ocldata.cli.reports.values import format_type_and_shape
from ocldata.cli.text import format_byte_size, format_count, format_table
from ocldata.datasets.base import DataModule
from ocldata.errors import MissingDataError
from ocldata.execution.batches import is_empty_batch
from ocldata.execution.packing import get_unpacked_plan
from ocldata.loading import Loader


def print_dataset(datamodule: DataModule, splits: list[str]) -> None:
    """A missing split is an error only if all `splits` are missing."""
    drops_last, missing = datamodule.drops_last, []
    for split in splits:
        try:
            with open_loader(datamodule, split) as loader:
                print(f"{split}: {_format_length(loader, drops_last and split == 'train')}")
                for section in _iterate_sections(loader):
                    print(section, flush=True)
        except MissingDataError as error:
            missing.append(split)
            if missing == splits:
                raise
            print(f"{split}: missing. {error}")
        if split != splits[-1]:
            print()


def _format_length(loader: Loader, drop_last: bool) -> str:
    if node := loader.plan.streaming_node:
        return f"unknown length, because transform '{node.name}' runs on a stream"
    sampler = replace(loader.batch_sampler, drop_last=drop_last)
    steps = format_count(step_count, "step") if (step_count := sampler.count_steps()) else "too few to train"
    return f"{format_count(loader.plan.order.size, 'sample')}, {steps} with batches of {sampler.global_batch_size}"


def _iterate_sections(loader: Loader) -> Iterator[str]:
    for name, plan, fraction in iterate_members(loader.plan):
        if name:
            yield f"  {name}: {format_count(plan.order.size, 'sample')}, {fraction:.0%} of an epoch"
        margin = " " * (4 if name else 2)
        unpacked = get_unpacked_plan(plan)
        yield f"{margin}Stored: {describe_source(unpacked.source, len(margin) + 2)}"
        yield f"{margin}Read: {', '.join(unpacked.fields)}"
        yield f"{margin}Transforms:\n{format_transforms(plan.transforms, len(margin) + 2)}"
    if loader.plan.members and loader.plan.transforms:
        yield f"  Transforms of the mixture:\n{format_transforms(loader.plan.transforms, 4)}"
    yield "  Plan:\n" + textwrap.indent(str(loader.plan), "    ")
    if (batch := next((batch for batch in loader if not is_empty_batch(batch)), None)) is None:
        yield "  The loader delivers no batch."
    else:
        rows = [["field", "dtype", "shape", "size", "values"], *_iterate_field_rows("", batch)]
        yield "  A batch:\n" + format_table(rows, {3}, indent=4)


def _iterate_field_rows(name: str, value: Any) -> Iterator[list[str]]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _iterate_field_rows(f"{name}.{key}" if name else str(key), inner)
    elif isinstance(value, list | tuple) and not name:
        yield from (row for index, inner in enumerate(value) for row in _iterate_field_rows(str(index), inner))
    elif isinstance(tensor := getattr(value, "feats", value), torch.Tensor):
        yield [name, *format_type_and_shape([value]), format_byte_size(tensor.nbytes), _format_value_range(tensor)]
    else:
        yield [name, *format_type_and_shape([value]), "", str(value) if isinstance(value, int) else ""]


def _format_value_range(tensor: torch.Tensor) -> str:
    if not tensor.numel() or tensor.is_complex():
        return ""
    if tensor.is_floating_point():
        return f"{float(tensor.min()):.3g} to {float(tensor.max()):.3g}"
    values = tensor.numpy()  # torch has no minimum for the wider unsigned types.
    return f"{values.min()} to {values.max()}"
