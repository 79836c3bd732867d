"""A contact sheet of the first samples that a loader delivers."""

from collections.abc import Iterator, Mapping
from itertools import batched, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ocldata import drawing
from ocldata.cli.reports.roles import infer_styles
from ocldata.cli.reports.splits import iterate_members, open_loader
from ocldata.cli.reports.views import render_cloud_rows, render_image_rows
from ocldata.datasets.base import DataModule
from ocldata.errors import ConfigError, DataError
from ocldata.sparse import SparseTensor

_MAX_WIDTH = 1600
_METADATA_FIELDS = ("__key__", "__dataset__", "batch_size")


class Sheet(NamedTuple):
    image: Image.Image
    sample_count: int
    rendered_fields: list[str]
    omitted_fields: list[str]


def render_split(datamodule: DataModule, split: str, sample_count: int) -> Sheet:
    cells: list[np.ndarray] = []
    rendered: dict[str, None] = {}
    with open_loader(datamodule, split) as loader:
        styles = {name: infer_styles(plan) for name, plan, _ in iterate_members(loader.plan)}
        for batch, index in islice(_iterate_sample_indices(loader), sample_count):
            dataset, key = (_get_text(batch, name, index) for name in ("__dataset__", "__key__"))
            image_rows, image_fields = render_image_rows(
                dict(_iterate_arrays(batch, index)), styles.get(dataset, next(iter(styles.values())))
            )
            cloud_rows, cloud_fields = render_cloud_rows(dict(_iterate_clouds(batch, index)))
            fields = [str(name) for name in batch if name not in _METADATA_FIELDS]
            if not image_rows + cloud_rows:
                raise ConfigError(
                    f"There is no image, clip or sparse point cloud among the fields {', '.join(fields)}."
                    " `ocldata inspect` shows their shapes."
                )
            caption = ": ".join(filter(None, (dataset, key)))
            cells.append(drawing.add_caption(drawing.create_image_grid(image_rows + cloud_rows), caption))
            rendered |= dict.fromkeys(image_fields + cloud_fields)
    if not cells:
        raise DataError(f"The {split} split delivers no samples.")
    row_count = -(-len(cells) // max(_MAX_WIDTH // max(cell.shape[1] for cell in cells), 1))
    column_count = -(-len(cells) // row_count)
    grid = drawing.create_image_grid(list(batched(cells, column_count, strict=False)))
    return Sheet(Image.fromarray(grid), len(cells), list(rendered), [name for name in fields if name not in rendered])


def _iterate_sample_indices(batches: Any) -> Iterator[tuple[Mapping[str, Any], int]]:
    for batch in batches:
        if not isinstance(batch, Mapping) or "batch_size" not in batch:
            raise ConfigError(f"Only dicts with a `batch_size` can be drawn. This batch is a {type(batch).__name__}.")
        yield from ((batch, index) for index in range(batch["batch_size"]))


def _get_text(batch: Mapping[str, Any], name: str, index: int) -> str:
    return str(batch[name][index]) if index < len(batch.get(name, ())) else ""


def _iterate_arrays(batch: Mapping[str, Any], index: int) -> Iterator[tuple[str, np.ndarray]]:
    for name, column in batch.items():
        has_rows = isinstance(column, list) or getattr(column, "ndim", 0) > 0
        if has_rows and len(column) == batch["batch_size"] and isinstance(column[index], torch.Tensor | np.ndarray):
            yield str(name), _convert_to_numpy(column[index])


def _iterate_clouds(batch: Mapping[str, Any], index: int) -> Iterator[tuple[str, tuple[np.ndarray, np.ndarray]]]:
    for name, cloud in batch.items():
        if isinstance(cloud, SparseTensor):
            is_selected = cloud.coords[:, 0] == index
            yield (
                str(name),
                (_convert_to_numpy(cloud.coords[is_selected, 1:]), _convert_to_numpy(cloud.feats[is_selected])),
            )


def _convert_to_numpy(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.is_floating_point() else value).numpy(force=True)  # numpy lacks bfloat16.
    return value
