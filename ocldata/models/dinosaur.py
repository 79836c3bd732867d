"""DINOSAUR with the MLP decoder (Seitzer et al. 2023, arXiv:2209.14860)."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from ocldata.errors import ConfigError
from ocldata.models.batches import get_features
from ocldata.models.feature_visualization import FeatureSlotVisualizer
from ocldata.models.layers import SlotAttention
from ocldata.models.slot_model import SlotModel


class FeatureDecomposition(NamedTuple):
    reconstruction: Tensor  # [N,h,w,D]
    masks: Tensor  # [N,K,h,w], summing to one over the slots
    slots: Tensor  # [N,K,slot_size]


class Dinosaur(SlotModel):
    """Learns to segment images into objects by reconstructing a frozen encoder's patch features.

    The encoder is not part of the model: `ModelFeatures` runs it in the loader, which delivers the field `features`.

    Args:
        feature_shape: The [h,w,D] of one image's features; see `get_feature_shape`.
        num_slots: The number of slots.
        slot_size: The number of dimensions of a slot.
        iterations: The number of attention iterations.
        decoder_width, decoder_depth: The size and number of the decoder's hidden layers.
        mask_source: `decoder` is the paper's: the decoder maps each slot and position to features and a mask logit.
            With `attention`, it maps each slot to one feature vector, and the masks are the slots' attention, which
            starts as soft k-means. That cannot memorize images by position, so it suits small datasets.
        learning_rate: For Adam.
        warmup_steps: The length of the linear learning rate warmup.
        half_life_steps: The half-life of the exponential learning rate decay that follows it.
    """

    def __init__(
        self,
        feature_shape: Sequence[int] = (14, 14, 768),
        num_slots: int = 7,
        slot_size: int = 256,
        iterations: int = 3,
        decoder_width: int = 2048,
        decoder_depth: int = 3,
        mask_source: str = "decoder",
        learning_rate: float = 4e-4,
        warmup_steps: int = 10_000,
        half_life_steps: int = 100_000,
    ) -> None:
        super().__init__()
        sizes = list(feature_shape) if isinstance(feature_shape, Sequence) else []
        if len(sizes) != 3 or not all(isinstance(size, int) and size > 0 for size in sizes):
            raise ConfigError(f"model.feature_shape must be three positive integers [h,w,D], not {feature_shape!r}.")
        feature_shape = sizes  # A checkpoint that holds a `ListConfig` cannot be loaded with `weights_only`.
        self.save_hyperparameters()
        self.check_hyperparameters(
            ["num_slots", "slot_size", "iterations", "decoder_width", "decoder_depth", "half_life_steps"],
            ["learning_rate", "warmup_steps"],
        )
        if mask_source not in ("decoder", "attention"):
            raise ConfigError(f"model.mask_source must be 'decoder' or 'attention', not {mask_source!r}.")
        height, width, feature_size = sizes
        self.projection = nn.Sequential(nn.LayerNorm(feature_size), *_create_mlp(feature_size, feature_size, slot_size))
        self.attention = SlotAttention(num_slots, slot_size, iterations, learned_slots=False)
        self.attention.mlp = nn.Sequential(nn.LayerNorm(slot_size), *_create_mlp(slot_size, 4 * slot_size, slot_size))
        self.decoder = _create_mlp(slot_size, *[decoder_width] * decoder_depth).append(nn.ReLU(True))
        self.to_features = _create_mlp(decoder_width, feature_size)
        if mask_source == "decoder":
            self.positions = nn.Parameter(0.02 * torch.randn(height, width, slot_size))
            self.to_logits = _create_mlp(decoder_width, 1)
        else:
            _initialize_as_kmeans(self.projection, self.attention)

    def get_inputs(self, batch: Mapping[str, Any]) -> Tensor:
        return get_features(batch, self.hparams["feature_shape"])

    def forward(self, features: Tensor) -> FeatureDecomposition:
        """Decompose features [N,h,w,D]."""
        tokens = self.projection(features.to(self.dtype))
        slots = self.attention(tokens.flatten(1, 2))
        if self.hparams["mask_source"] == "decoder":
            hidden = self.decoder(slots[:, :, None, None] + self.positions)
            logits = self.to_logits(hidden)[..., 0]
        else:
            hidden = self.decoder(slots[:, :, None, None])
            keys, _ = self.attention.to_keys_and_values(tokens).chunk(2, dim=-1)
            logits = torch.einsum("nkd,nhwd->nkhw", self.attention.to_queries(slots), keys) * slots.shape[-1] ** -0.5
        masks = logits.softmax(dim=1, dtype=torch.float32)
        # The masks sum to one and `to_features` is affine, so it can follow the sum, and run once instead of K times.
        reconstruction = self.to_features((hidden * masks[..., None].to(hidden.dtype)).sum(dim=1))
        return FeatureDecomposition(reconstruction.float(), masks, slots)

    def compute_learning_rate_factor(self, step: int) -> float:
        warmup, half_life = self.hparams["warmup_steps"], self.hparams["half_life_steps"]
        return step / warmup if step < warmup else 0.5 ** ((step - warmup) / half_life)

    def configure_callbacks(self) -> pl.Callback:
        return FeatureSlotVisualizer()


@torch.no_grad()
def _initialize_as_kmeans(projection: Any, attention: Any) -> None:
    """Make each iteration move a slot to the mean of the tokens that resemble it: few images cannot teach that."""
    _, hidden, _, output = projection
    nn.init.eye_(hidden.weight)
    nn.init.constant_(hidden.bias, 3)  # Normalized features then stay in the linear range of the ReLU.
    output.bias.copy_(-nn.init.orthogonal_(output.weight) @ hidden.bias)
    identity, gru = torch.eye(output.out_features), attention.gru
    attention.to_keys_and_values[1].weight.copy_(identity.repeat(2, 1))
    attention.to_queries[1].weight.copy_(3 * identity)
    for parameter in (*gru.parameters(), attention.mlp[-1].weight, attention.mean, attention.log_std):
        parameter.zero_()
    gru.bias_ih.chunk(3)[1].fill_(-6)  # The update gate keeps nothing of the previous slot.
    gru.weight_ih.chunk(3)[2].copy_(identity / 2)


def _create_mlp(*sizes: int) -> nn.Sequential:
    """Linear layers with zero biases, and a ReLU between each two."""
    layers = nn.Sequential()
    for input_size, output_size in pairwise(sizes):
        layers.extend([linear := nn.Linear(input_size, output_size), nn.ReLU(True)])
        nn.init.zeros_(linear.bias)
    return layers[:-1]
