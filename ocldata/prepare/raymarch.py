"""A small renderer of cubes, spheres and cylinders that stand on a floor, seen as CLEVR's camera sees them."""

import math
from typing import Any, NamedTuple

import numpy as np

from ocldata.core.jit import kernel

HEIGHT, WIDTH = 240, 320
SPHERE, CYLINDER, CUBE = 1, 2, 3

_FOCAL_LENGTH = 350.0  # in pixels
_CAMERA = np.array([7.5, -6.5, 5.3])
_FORWARD = -_CAMERA / np.linalg.norm(_CAMERA)
_RIGHT = np.cross(_FORWARD, [0, 0, 1]) / np.linalg.norm(_FORWARD[:2])
_DOWN = np.cross(_FORWARD, _RIGHT)
_LIGHT = (0.1, -0.66, 0.7446)  # the unit vector towards it
_BEVEL = 0.05


def _compute_pixel_rays() -> np.ndarray:
    rows, columns = np.mgrid[:HEIGHT, :WIDTH][..., None] + 0.5
    rays = _FORWARD * _FOCAL_LENGTH + (columns - WIDTH / 2) * _RIGHT + (rows - HEIGHT / 2) * _DOWN
    return rays / np.linalg.norm(rays, axis=-1, keepdims=True)


_RAYS = _compute_pixel_rays()
_FLOOR = _CAMERA[:2] - _RAYS[..., :2] * _CAMERA[2] / _RAYS[..., 2:]  # where each ray meets the floor
_FLOOR_LIGHT = 0.40 + 0.14 * np.exp(-np.square(_FLOOR - [1, 1]).sum(-1) / 90)


class Solid(NamedTuple):
    shape: int
    x: float
    y: float
    z: float  # half the height and half the width, since it stands on the floor
    rotation: float  # about the vertical, in radians
    color: tuple[float, float, float]
    is_specular: bool

    @property
    def footprint(self) -> float:
        """The radius of the circle that it covers on the floor."""
        return self.z * (math.sqrt(2) if self.shape == CUBE else 1)


def project_center(solid: Solid) -> tuple[float, float, float]:
    """The column, row and depth of a solid's centre."""
    offset = np.array([solid.x, solid.y, solid.z]) - _CAMERA
    depth = offset @ _FORWARD
    return (
        WIDTH / 2 + offset @ _RIGHT * _FOCAL_LENGTH / depth,
        HEIGHT / 2 + offset @ _DOWN * _FOCAL_LENGTH / depth,
        depth,
    )


def render_solids(solids: list[Solid]) -> tuple[np.ndarray, np.ndarray]:
    """The uint8 image [H,W,3] of solids that stand apart, and its ids [H,W]: 0 for the floor, then 1, 2, ..."""
    light = _FLOOR_LIGHT.copy()
    for solid in solids:
        _cast_shadow(solid, *_compute_window(solid, 3.6), light)
    image = (light * 255 + 0.5).astype(np.uint8).repeat(3).reshape(HEIGHT, WIDTH, 3)
    labels = np.zeros((HEIGHT, WIDTH), np.uint8)
    # Of two separate circles, the one with the longer tangent from the camera never hides the other.
    tangents = [math.dist((solid.x, solid.y), _CAMERA[:2]) ** 2 - solid.footprint**2 for solid in solids]
    for index in np.argsort(tangents)[::-1]:
        _draw_solid(solids[index], index + 1, *_compute_window(solids[index], 1.9), image, labels)
    return image, labels


def _compute_window(solid: Solid, extent: float) -> tuple[tuple[int, int, int, int], np.ndarray, np.ndarray]:
    """The top, bottom, left and right of the pixels within `extent` half-heights of a solid, and the camera."""
    column, row, depth = project_center(solid)
    radius = extent * solid.z * _FOCAL_LENGTH / depth + 2
    top, bottom = np.clip([row - radius, row + radius], 0, HEIGHT).astype(int)
    left, right = np.clip([column - radius, column + radius], 0, WIDTH).astype(int)
    return (top, bottom, left, right), _CAMERA - [solid.x, solid.y, solid.z], _RAYS


@kernel()
def _compute_signed_distance(solid: Solid, x: float, y: float, z: float) -> float:
    """The signed distance to a solid's surface, from a point given relative to its centre."""
    if solid.shape == SPHERE:
        return math.sqrt(x * x + y * y + z * z) - solid.z
    core = solid.z - _BEVEL
    if solid.shape == CYLINDER:
        a, b = math.sqrt(x * x + y * y) - core, -core
    else:
        cos, sin = math.cos(solid.rotation), math.sin(solid.rotation)
        a, b = abs(cos * x + sin * y) - core, abs(cos * y - sin * x) - core
    c = abs(z) - core
    return math.sqrt(max(a, 0.0) ** 2 + max(b, 0.0) ** 2 + max(c, 0.0) ** 2) + min(max(a, b, c), 0.0) - _BEVEL


@kernel()
def _cast_shadow(solid: Solid, window: Any, camera: np.ndarray, rays: np.ndarray, light: np.ndarray) -> None:
    for row in range(window[0], window[1]):
        for column in range(window[2], window[3]):
            to_floor = -(camera[2] + solid.z) / rays[row, column, 2]
            x, y = camera[0] + to_floor * rays[row, column, 0], camera[1] + to_floor * rays[row, column, 1]
            # The shadow is as dark as the ray to the light passes close, and softens with distance.
            along = max(solid.z * _LIGHT[2] - x * _LIGHT[0] - y * _LIGHT[1], 0.0)
            clearance = _compute_signed_distance(
                solid, x + along * _LIGHT[0], y + along * _LIGHT[1], along * _LIGHT[2] - solid.z
            )
            shadow = min(max(0.5 - clearance / (0.1 + 0.4 * along), 0.0), 1.0)
            contact = max(1 - _compute_signed_distance(solid, x, y, -solid.z) / (0.6 * solid.z), 0.0)
            light[row, column] *= (1 - 0.3 * shadow * shadow * (3 - 2 * shadow)) * (1 - 0.3 * contact * contact)


@kernel()
def _draw_solid(
    solid: Solid, label: int, window: Any, camera: np.ndarray, rays: np.ndarray, image: np.ndarray, labels: np.ndarray
) -> None:
    extent = 1.8 * solid.z
    for row in range(window[0], window[1]):
        for column in range(window[2], window[3]):
            dx, dy, dz = rays[row, column, 0], rays[row, column, 1], rays[row, column, 2]
            center_depth = -(camera[0] * dx + camera[1] * dy + camera[2] * dz)
            pixel_size = center_depth / _FOCAL_LENGTH
            depth, clearance, nearest = center_depth - extent, np.inf, 0.0
            while depth < center_depth + extent and clearance > 0.05 * pixel_size:
                step = _compute_signed_distance(
                    solid, camera[0] + depth * dx, camera[1] + depth * dy, camera[2] + depth * dz
                )
                if step < clearance:
                    clearance, nearest = step, depth
                elif clearance > pixel_size:  # A ray that leaves a convex solid never returns.
                    break
                depth += max(step, 0.5 * pixel_size)
            if clearance < pixel_size:
                x, y, z = camera[0] + nearest * dx, camera[1] + nearest * dy, camera[2] + nearest * dz
                tint, gloss = _compute_shading(solid, x, y, z, dx, dy, dz)
                coverage = (
                    1.0 if clearance <= 0.05 * pixel_size else 1 - clearance / pixel_size
                )  # Antialias the outline.
                for channel in range(3):
                    value = min(solid.color[channel] * tint + gloss, 1.0) * 255
                    image[row, column, channel] = coverage * value + (1 - coverage) * image[row, column, channel] + 0.5
                if coverage > 0.5:
                    labels[row, column] = label


@kernel()
def _compute_shading(
    solid: Solid, x: float, y: float, z: float, dx: float, dy: float, dz: float
) -> tuple[float, float]:
    """How much of the solid's colour, and how much white, a ray along (dx, dy, dz) sees at a surface point."""
    distance = _compute_signed_distance(solid, x, y, z)
    nx = (_compute_signed_distance(solid, x + 1e-5, y, z) - distance) * 1e5
    ny = (_compute_signed_distance(solid, x, y + 1e-5, z) - distance) * 1e5
    nz = (_compute_signed_distance(solid, x, y, z + 1e-5) - distance) * 1e5
    facing_light = nx * _LIGHT[0] + ny * _LIGHT[1] + nz * _LIGHT[2]
    facing_camera = -(nx * dx + ny * dy + nz * dz)
    tint = 0.38 + 0.08 * nz + 0.2 * facing_camera + 0.45 * max(facing_light, 0.0)
    if not solid.is_specular:
        return tint, 0.0
    mirrored = max(dx * _LIGHT[0] + dy * _LIGHT[1] + dz * _LIGHT[2] + 2 * facing_camera * facing_light, 0.0)
    return 0.9 * tint + 0.3 * mirrored**3, 0.75 * mirrored**40 + 0.15 * (1 - facing_camera) ** 3
