"""Generated scenes of cubes, spheres and cylinders with true masks, in the format of CLEVR with masks."""

import math
import os
from collections.abc import Mapping
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ocldata.prepare.parallel import pack_in_order
from ocldata.prepare.raymarch import CUBE, CYLINDER, SPHERE, Solid, project_center, render_solids
from ocldata.prepare.writer import ShardWriter

_ENTITIES = 11  # the background, then up to ten objects
_SPLITS = ("train", "val", "test")
_RADII = (0.4, 0.7)
_COLORS = (
    (0.82, 0.16, 0.16),  # red
    (0.18, 0.82, 0.84),  # cyan
    (0.16, 0.60, 0.16),  # green
    (0.17, 0.31, 0.88),  # blue
    (0.66, 0.39, 0.13),  # brown
    (0.80, 0.80, 0.82),  # gray
    (0.58, 0.17, 0.80),  # purple
    (0.98, 0.88, 0.20),  # yellow
)
_GAP = 0.2
_MINIMUM_VISIBLE_PIXELS = 100


def write_scenes(folder: str | os.PathLike, counts: Mapping[str, int], seed: int = 0) -> None:
    """Write `folder/SPLIT/shard-NNNNNN.tar`, with `counts[SPLIT]` scenes in each of train, val and test."""
    workers = os.process_cpu_count() or 1
    scenes = pack_in_order(lambda item: generate_scene(*item, seed), list_scene_items(counts), workers, holds_gil=True)
    with closing(scenes):
        for split, count in counts.items():
            with ShardWriter(Path(folder) / split) as writer:
                for _, sample in islice(scenes, count):
                    writer.append(sample)


def list_scene_items(counts: Mapping[str, int]) -> list[tuple[str, tuple[str, int]]]:
    """Each scene's split, with the arguments of `generate_scene`."""
    return [(split, (split, index)) for split, count in counts.items() for index in range(count)]


def generate_scene(split: str, index: int, seed: int = 0) -> dict[str, Any]:
    """One sample, ready for `ShardWriter`. It depends on these three arguments alone."""
    stream = _SPLITS.index(split)
    rng = np.random.default_rng([seed, stream, index])
    count = int(rng.integers(3, _ENTITIES))
    while True:
        solids = _sample_solids(count, rng)
        image, labels = render_solids(solids)
        masks = labels == np.arange(_ENTITIES, dtype=np.uint8)[:, None, None]
        if min(map(np.count_nonzero, masks[1 : count + 1])) >= _MINIMUM_VISIBLE_PIXELS:
            break
    arrays = {
        "image": image,
        "mask": masks[..., None].view(np.uint8) * np.uint8(255),
        "visibility": (np.arange(_ENTITIES) <= count).astype(np.float32),
        "x": _create_entity_array([solid.x for solid in solids], np.float32),
        "y": _create_entity_array([solid.y for solid in solids], np.float32),
        "z": _create_entity_array([solid.z for solid in solids], np.float32),
        "rotation": _create_entity_array([math.degrees(solid.rotation) for solid in solids], np.float32),
        "pixel_coords": _create_entity_array([project_center(solid) for solid in solids], np.float32),
        "size": _create_entity_array([1 + (solid.z > _RADII[0]) for solid in solids], np.uint8),
        "material": _create_entity_array([1 + solid.is_specular for solid in solids], np.uint8),
        "shape": _create_entity_array([solid.shape for solid in solids], np.uint8),
        "color": _create_entity_array([1 + _COLORS.index(solid.color) for solid in solids], np.uint8),
    }
    key = index * len(_SPLITS) + stream  # an integer, as in CLEVR, that no other split has
    return {"__key__": str(key)} | {f"{name}.npy.gz": values for name, values in arrays.items()}


def _sample_solids(count: int, rng: np.random.Generator) -> list[Solid]:
    solids: list[Solid] = []
    while len(solids) < count:
        shape = (SPHERE, CYLINDER, CUBE)[rng.integers(3)]
        half_height = _RADII[rng.integers(2)] * (0.8 if shape == CUBE else 1)
        x, y = rng.uniform(-3, 3, 2)
        color = _COLORS[rng.integers(len(_COLORS))]
        candidate = Solid(shape, x, y, half_height, rng.uniform(0, math.tau), color, rng.random() < 0.5)
        if all(
            math.dist((x, y), (solid.x, solid.y)) > candidate.footprint + solid.footprint + _GAP for solid in solids
        ):
            solids.append(candidate)
    return solids


def _create_entity_array(values: list[Any], dtype: type[np.generic]) -> np.ndarray:
    """The objects' values, with zeros for the background and for the objects that are absent."""
    column = np.zeros((_ENTITIES, *np.shape(values[0])), dtype)
    column[1 : len(values) + 1] = values
    return column
