"""Lidar sweeps of a generated street, with SemanticKITTI's fields and ids."""

import numpy as np

CAR, ROAD, SIDEWALK, BUILDING, TERRAIN, POLE = 10, 40, 48, 50, 72, 80
SENSOR_HEIGHT = 1.7
MAXIMUM_RANGE = 60.0
# Class id, count, size, and the range of lateral offsets from the road's center.
BOXES = [(CAR, 6, (4.2, 1.8, 1.5), (2, 4)), (POLE, 6, (0.3, 0.3, 5), (5, 7)), (BUILDING, 6, (14, 8, 9), (14, 20))]


def generate_sweep(seed: int, columns: int = 2048) -> tuple[np.ndarray, np.ndarray]:
    """Cast 64 beams in `columns` directions. Returns float32 [N, 4] (x, y, z, remission) and uint16 ids [N]."""
    rng = np.random.default_rng(seed)
    pitch, yaw = np.meshgrid(np.radians(np.linspace(-24.8, 2, 64)), (np.arange(columns) + 0.5) * 2 * np.pi / columns)
    rays = np.stack([np.cos(pitch) * np.cos(yaw), np.cos(pitch) * np.sin(yaw), np.sin(pitch)]).reshape(3, -1)

    distance = np.where(rays[2] < 0, -SENSOR_HEIGHT / rays[2], MAXIMUM_RANGE)
    ids = np.array([ROAD, SIDEWALK, TERRAIN], np.uint16)[np.digitize(np.abs(rays[1] * distance), [5, 8])]
    for label, count, size, offsets in BOXES:
        for _ in range(count):
            center = rng.uniform(-30, 30), rng.choice([-1, 1]) * rng.uniform(*offsets), size[2] / 2 - SENSOR_HEIGHT
            faces = (center + np.outer([-0.5, 0.5], size))[..., None] / rays
            entry_distance, exit_distance = faces.min(axis=0).max(axis=0), faces.max(axis=0).min(axis=0)
            hit = (entry_distance > 0) & (entry_distance < exit_distance) & (entry_distance < distance)
            distance[hit], ids[hit] = entry_distance[hit], label

    positions = rays * (distance + rng.normal(0, 0.02, len(ids)))
    remission = ids % 7 / 10 + rng.uniform(0, 0.3, len(ids))
    return np.column_stack([*positions, remission]).astype(np.float32)[distance < MAXIMUM_RANGE], ids[
        distance < MAXIMUM_RANGE
    ]
