"""The networks of `SlotMixture`. Positions are (x, y), from -1 to 1 across the image."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

GRID_SIZE = 32
_KEY_WIDTH = 8
_KEY_SCALE, _POSITION_SCALE = 3.0, 4.5
"""They set the unit of distance: two keys at a right angle are 4.2 apart, and an image's side is 9 long."""

_DUPLICATE_DISTANCE, _INITIAL_DISTANCE, _OUTLIER_DISTANCE = 3.5, 5.0, 10.0  # All distances are squared.


class Clusters(NamedTuple):
    keys: Tensor  # [N,K,_KEY_WIDTH]
    positions: Tensor  # [N,K,2]
    scales: Tensor  # [N,K,2]: the standard deviation of the positions
    masses: Tensor  # [N,K,1]: the sum of the attention, in grid cells


def create_positions(height: int, width: int, device: torch.device) -> Tensor:
    """The pixel centers of an image, [2,height*width]."""
    axes = [(torch.arange(size, device=device) + 0.5) * (2 / size) - 1 for size in (width, height)]
    return torch.stack(torch.meshgrid(axes, indexing="xy")).flatten(1)


class PointEncoder(nn.Module):
    """Images [N,C,H,W] to a point [N,D,P] and a foreground logit [N,1,P] for each of the grid's P cells.

    A point is a key of at most unit length, followed by the cell's position plus a learned offset.
    """

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.stem = nn.Conv2d(channels, width, 3, padding=1)
        self.context = nn.Sequential(
            nn.AvgPool2d(2),
            nn.Conv2d(width, width, 3, 2, 1),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, 1, 1),
            nn.Upsample(GRID_SIZE, mode="bilinear"),
        )
        self.hidden, self.output = nn.Linear(width, width), nn.Linear(width, _KEY_WIDTH + 3)
        for layer in (self.stem, self.hidden, self.output):
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.get_parameter("bias"))
        nn.init.zeros_(self.output.weight[_KEY_WIDTH:])

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        cells = functional.adaptive_avg_pool2d(images, GRID_SIZE).to(self.stem.weight.dtype)
        features = self.stem(cells.contiguous(memory_format=torch.channels_last)).relu()
        features = (features + self.context(features)).flatten(2).mT
        outputs = self.output(self.hidden(features).relu()).mT.float().contiguous()
        keys, offsets, logits = outputs.split([_KEY_WIDTH, 2, 1], dim=1)
        keys = keys * (keys.square().sum(dim=1, keepdim=True) + 0.1).rsqrt()
        positions = create_positions(GRID_SIZE, GRID_SIZE, images.device) + 0.2 * offsets
        return torch.cat([keys * _KEY_SCALE, positions * _POSITION_SCALE], dim=1), 3 * logits - 1


def cluster_points(points: Tensor, weights: Tensor, slot_count: int, iterations: int) -> Clusters:
    """Slot Attention as soft k-means: slots compete for the points by distance, and move to their weighted mean."""
    centers, bias = _select_initial_centers(points, weights, slot_count), points.new_zeros(())
    for iteration in range(iterations):
        if iteration == iterations - 2:  # Gradients pass through the last two iterations only.
            centers, bias = centers.detach(), bias.detach()
        logits = (bias - _compute_distances(centers, points)).clamp(min=-30)  # Subnormal floats are slow.
        attention = functional.pad(logits, (0, 0, 1, 0), value=-_OUTLIER_DISTANCE).softmax(dim=1)[:, 1:] * weights
        masses = attention.sum(dim=2, keepdim=True) + 1e-3
        attention = attention / masses
        centers = attention @ points.mT
        # Soft non-maximum suppression: a slot near one with more mass loses its points, so objects are not split.
        separations = functional.logsigmoid(4 * (_compute_distances(centers, centers.mT) - _DUPLICATE_DISTANCE))
        bias = (separations * (masses.mT > masses)).sum(dim=2, keepdim=True)
    grid = create_positions(GRID_SIZE, GRID_SIZE, points.device).T
    positions = attention @ grid
    variances = (attention @ grid.square() - positions.square()).clamp(min=0)
    return Clusters(centers[..., :_KEY_WIDTH], positions, (variances + 1e-3).sqrt(), masses)


@torch.no_grad()
def _select_initial_centers(points: Tensor, weights: Tensor, slot_count: int) -> Tensor:
    """Greedily select points [N,K,D] that have a high weight and are far from those already selected."""
    scores = functional.avg_pool2d(weights.unflatten(2, (GRID_SIZE, GRID_SIZE)), 3, 1, 1).flatten(2)
    centers = points.new_empty(len(points), slot_count, points.shape[1])
    for center in centers.split(1, dim=1):
        center.copy_(points.take_along_dim(scores.argmax(dim=2, keepdim=True), dim=2).mT)
        scores = scores * (_compute_distances(center, points) / _INITIAL_DISTANCE).clamp(max=1)
    return centers


def _compute_distances(centers: Tensor, points: Tensor) -> Tensor:
    """The squared distances [N,K,P] between `centers` [N,K,D] and `points` [N,D,P]."""
    norms = centers.square().sum(dim=2, keepdim=True) + points.square().sum(dim=1, keepdim=True)
    return torch.baddbmm(norms, centers, points, alpha=-2)


class RelativeDecoder(nn.Module):
    """Decodes each slot at positions relative to its own position and scale (Biza et al. 2023, arXiv:2302.04973)."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.to_slots = nn.Sequential(nn.Linear(_KEY_WIDTH + 4, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))
        self.position = nn.Linear(2, width)
        self.mlp = nn.Sequential(nn.ReLU(True), nn.Linear(width, width), nn.ReLU(True), nn.Linear(width, channels + 1))

    def forward(self, clusters: Clusters, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the slots [N,K,width], and their colors [N,K,C,P] and mask logits [N,K,P] at `positions` [2,P]."""
        keys, centers, scales, masses = clusters
        dtype = self.position.weight.dtype
        densities = (masses / scales.prod(dim=2, keepdim=True)).sqrt() / GRID_SIZE
        log_masses = (masses / 20).log().clamp(min=-3) / 2
        slots = self.to_slots(torch.cat([keys, 5 * scales, log_masses, densities], dim=2).to(dtype))
        offsets = (positions - centers[..., None]) / scales[..., None]
        hidden = self.position(offsets.clamp(-4, 4).mT.contiguous().to(dtype)) + slots[:, :, None]
        outputs = self.mlp(hidden).mT.float().contiguous()
        # The network corrects a Gaussian mask, which vanishes with the slot's mass.
        gaussian = 1 - offsets.square().sum(dim=2).clamp(max=60) / 2 + 2 * (masses / (masses + 1)).log()
        return slots, outputs[:, :, :-1], gaussian + 3 * outputs[:, :, -1]
