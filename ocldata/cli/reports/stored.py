"""Describe the fields of shards or tables."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from ocldata.cli.reports.values import format_type_and_shape
from ocldata.cli.text import format_byte_size, format_count, format_table
from ocldata.errors import OcldataError
from ocldata.io.locations import TAR_NAME
from ocldata.sources.arrow import ArrowSource
from ocldata.sources.arrow.locate import SUFFIXES
from ocldata.sources.base import Source
from ocldata.sources.codecs.frames import FrameSequence, group_frame_fields, parse_frame_field
from ocldata.sources.shards import ShardSource
from ocldata.sources.wrapper import unwrap_source

_SAMPLED_ROW_COUNT, _MAX_FIELDS = 16, 100


def open_source(locations: list[str], allow_pickle: bool) -> Source:
    source_type = ArrowSource if all(map(_is_table, locations)) else ShardSource
    return source_type(locations, allow_pickle=allow_pickle)


def _is_table(location: str) -> bool:
    path = Path(os.path.expanduser(location))  # noqa: PTH111 (Path's raises on an unknown user)
    is_directory = os.path.isdir(path)  # noqa: PTH112 (Path's raises on a long URL)
    names = [child.name.lower() for child in path.glob("*")] if is_directory else [location.lower()]
    has_shards = is_directory and any(map(TAR_NAME.search, names))  # A table beside them may be one to join.
    return not has_shards and any(name.endswith((*SUFFIXES, "dataset_dict.json")) for name in names)


def _select_sample_rows(source: Source) -> np.ndarray:
    """A few evenly spaced rows, only of the first shard if shards must be downloaded."""
    stop = len(source) if source.shard_sizes is None else next(int(size) for size in source.shard_sizes if size)
    return np.linspace(0, stop - 1, min(stop, _SAMPLED_ROW_COUNT)).astype(np.int64)


def describe_source(source: Source, indent: int = 2) -> str:
    """A line of totals, then a table of the fields. The numbered frames of a clip share the row `NAME.N`."""
    base_source = unwrap_source(source)
    shard_source = base_source if isinstance(base_source, ShardSource) else None
    sequences = _find_clip_fields(shard_source) if shard_source else set()
    fields, rows = group_frame_fields(source.fields, sequences), _select_sample_rows(source)
    lines = [["field", "dtype", "shape", "decoded", *(["stored", "samples", "as"] if shard_source else [])]]
    notes = [f"Dtypes, shapes and decoded sizes are from {len(rows)} samples."] if len(rows) < len(source) else []
    for field in fields[:_MAX_FIELDS]:
        try:
            cells = _describe_decoded_field(base_source if field in sequences else source, rows, field)
        except OcldataError as error:
            cells = ["unreadable", "", ""]
            notes.append(str(error))
        cells += _describe_storage(shard_source, field) if shard_source else []
        lines.append([f"{field}.N" if field in sequences else field, *cells])
    if len(fields) > _MAX_FIELDS:
        hint = " A key ends at the first dot of a file's name." if shard_source else ""
        notes.append(f"Not shown: {format_count(len(fields) - _MAX_FIELDS, 'more field')}.{hint}")
    totals = format_count(len(source), "sample")
    if shard_source:
        stored_bytes = sum(total.stored_bytes for total in shard_source.suffix_totals().values())
        totals += f" in {format_count(len(shard_source.shards), 'shard')}, {format_byte_size(stored_bytes)}"
    source.close()
    table = format_table(lines, right={3, 4, 5}, indent=indent)
    return "\n".join([totals, table, *(" " * indent + note for note in notes)])


def _find_clip_fields(source: ShardSource) -> set[str]:
    """The sequences with more frames than samples. Fewer suggest file names with dots, such as `photo.v2.17.jpg`."""
    frame_counts = Counter[str | None]()
    for total in source.suffix_totals().values():
        frame_counts[parse_frame_field(total.field)[0]] += total.members
    return {name for name in source.sequence_fields if frame_counts[name] > len(source)}


def _describe_decoded_field(source: Source, rows: np.ndarray, field: str) -> list[str]:
    values = [_expand_sequence(sample[field]) for sample in source.read(rows, (field,)) if field in sample]
    sizes = [value.nbytes for value in values if hasattr(value, "nbytes")]
    type_and_shape = format_type_and_shape(values) if values else ("not seen", "")
    return [*type_and_shape, format_byte_size(np.mean(sizes)) if sizes else ""]


def _expand_sequence(value: Any) -> Any:
    """A sequence's first frame stands for all."""
    if not isinstance(value, FrameSequence):
        return value
    first = next(value.decode_frames([0]))
    return np.broadcast_to(first, (len(value), *first.shape)) if isinstance(first, np.ndarray) else [first] * len(value)


def _describe_storage(source: ShardSource, field: str) -> list[str]:
    """The mean size, the count and the suffixes of a field's members, which are exact. A joined field has none."""
    is_sequence = field in source.sequence_fields
    totals = {
        suffix: total
        for suffix, total in source.suffix_totals().items()
        if (parse_frame_field(total.field)[0] if is_sequence else total.field) == field
    }
    if not (count := sum(total.members for total in totals.values())):
        return []
    size = format_byte_size(sum(total.stored_bytes for total in totals.values()) / count)
    if is_sequence:
        suffixes = {f"{field}.N{suffix.removeprefix(total.field)}" for suffix, total in totals.items()}
        return [f"{size} per frame", format_count(count, "frame"), ", ".join(sorted(suffixes))]
    return [size, "all" if count == len(source) else f"{count:,}", ", ".join(sorted(totals))]
