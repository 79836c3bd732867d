"""The three networks of a Slot Attention autoencoder (Locatello et al. 2020, arXiv:2006.15055)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class PositionEmbedding(nn.Module):
    """A learned projection of each cell's distances to the four borders, as [H,W,channels]."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.project = nn.Linear(4, channels)

    def forward(self, height: int, width: int) -> Tensor:
        weight = self.project.weight
        axes = [torch.linspace(0, 1, size, device=weight.device, dtype=weight.dtype) for size in (height, width)]
        grid = torch.stack(torch.meshgrid(axes, indexing="ij"), dim=-1)
        return self.project(torch.cat([grid, 1 - grid], dim=-1))


class Encoder(nn.Module):
    """Images [N,C,H,W] to sets of features [N,P,width], with one convolution for each stride."""

    def __init__(self, channels: int, width: int, kernel_size: int, strides: Sequence[int]) -> None:
        super().__init__()
        self.convolutions = nn.Sequential()
        for stride in strides:
            self.convolutions.extend([nn.Conv2d(channels, width, kernel_size, stride, kernel_size // 2), nn.ReLU(True)])
            channels = width
        self.position = PositionEmbedding(width)
        self.mlp = _create_normalized_mlp(width, width)

    def forward(self, images: Tensor) -> Tensor:
        features = self.convolutions(images.contiguous(memory_format=torch.channels_last)).permute(0, 2, 3, 1)
        return self.mlp(features + self.position(*features.shape[1:3])).flatten(1, 2)


class SlotAttention(nn.Module):
    """Features [N,P,width] to slots [N,K,width], by iterative attention.

    With `learned_slots`, each slot has its own initial value, and gradients pass through the last
    iteration only (Jia et al. 2023, arXiv:2210.08990). Otherwise all are drawn from one learned Gaussian.
    """

    def __init__(self, num_slots: int, width: int, iterations: int, learned_slots: bool) -> None:
        super().__init__()
        self.num_slots, self.iterations = num_slots, iterations
        self.mean = nn.Parameter(nn.init.xavier_uniform_(torch.empty(num_slots if learned_slots else 1, width)))
        self.log_std = None if learned_slots else nn.Parameter(nn.init.xavier_uniform_(torch.empty(1, width)))
        self.to_keys_and_values = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width, bias=False))
        self.to_queries = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width, bias=False))
        self.gru = nn.GRUCell(width, width)
        self.mlp = _create_normalized_mlp(width, 2 * width)

    def forward(self, features: Tensor) -> Tensor:
        keys, values = self.to_keys_and_values(features).chunk(2, dim=-1)
        slots = initial = self.mean.expand(len(features), self.num_slots, -1)
        if self.log_std is not None:
            slots = initial + self.log_std.exp() * self._sample_noise(initial)
        for _ in range(self.iterations - 1):
            slots = self._update_slots(slots, keys, values)
        if self.log_std is None:
            slots = slots.detach() + (initial - initial.detach())
        return self._update_slots(slots, keys, values)

    def _sample_noise(self, slots: Tensor) -> Tensor:
        if self.training:
            return torch.randn_like(slots)
        # The same noise for every image, so that metrics do not depend on batches, ranks or devices.
        return torch.randn(slots.shape[1:], generator=torch.Generator().manual_seed(0)).to(slots)

    def _update_slots(self, slots: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        queries = self.to_queries(slots) * slots.shape[-1] ** -0.5
        attention = (queries @ keys.mT).softmax(dim=1, dtype=torch.float32) + 1e-8
        updates = (attention / attention.sum(dim=2, keepdim=True)).to(values.dtype) @ values
        slots = self.gru(updates.flatten(0, 1).to(slots.dtype), slots.flatten(0, 1)).view_as(slots)
        return slots + self.mlp(slots)


class BroadcastDecoder(nn.Module):
    """Slots [N,K,width] to one square image with mask logits each, [N,K,channels+1,S,S].

    A slot is broadcast to a grid of side `grid_size`, and each stride multiplies that side.
    """

    def __init__(self, channels: int, width: int, kernel_size: int, strides: Sequence[int], grid_size: int) -> None:
        super().__init__()
        self.grid_size = grid_size
        self.position = PositionEmbedding(width)
        self.convolutions = nn.Sequential()
        for stride in strides:
            layer = nn.ConvTranspose2d(width, width, kernel_size, stride, kernel_size // 2, stride - 1)
            self.convolutions.extend([layer, nn.ReLU(True)])
        self.convolutions.append(nn.Conv2d(width, channels + 1, 3, padding=1))

    def forward(self, slots: Tensor) -> Tensor:
        grids = slots.flatten(0, 1)[:, None, None] + self.position(self.grid_size, self.grid_size)
        return self.convolutions(grids.permute(0, 3, 1, 2)).unflatten(0, slots.shape[:2])


def _create_normalized_mlp(width: int, hidden_width: int) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden_width), nn.ReLU(), nn.Linear(hidden_width, width))
