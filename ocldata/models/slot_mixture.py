"""A small Slot Attention model that finds plainly colored objects on a fixed background within seconds."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from ocldata.models.image_autoencoder import Decomposition, ImageAutoencoder, resize_like
from ocldata.models.mixture_layers import GRID_SIZE, PointEncoder, RelativeDecoder, cluster_points, create_positions

_OBJECT_STD, _BACKGROUND_STD = 0.25, 0.07  # For pixel values from -1 to 1.
_SHADOW_OFFSETS, _SHADOW_PROBABILITIES = (0.0, -0.2, -0.4), (0.9, 0.07, 0.03)
"""The background is itself a mixture of three brightness levels, so that shadows need no object slot."""

_PIXEL_SAMPLE_COUNT = 256
_SQUARED_ERROR_WEIGHT, _FOREGROUND_WEIGHT, _AREA_WEIGHT = 16.0, 0.5, 0.5
_AREA_WARMUP_STEPS = 250


class SlotMixture(ImageAutoencoder):
    """Models each pixel as a mixture of Gaussians: a background that all images share, and one for each object slot.

    Args:
        num_slots: One per object, plus one for the background, which is slot 0.
        iterations: The number of attention iterations.
        channels: The number of image channels.
        width: The number of hidden channels, and the size of a slot.
        learning_rate: For Adam.
        warmup_steps: The length of the linear learning rate warmup.
        half_life_steps: The half-life of the exponential learning rate decay.
    """

    def __init__(
        self,
        num_slots: int = 11,
        iterations: int = 4,
        channels: int = 3,
        width: int = 32,
        learning_rate: float = 8e-3,
        warmup_steps: int = 20,
        half_life_steps: int = 200,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.check_hyperparameters(
            ["num_slots", "iterations", "channels", "width", "half_life_steps"], ["learning_rate", "warmup_steps"]
        )
        self.encoder, self.decoder = PointEncoder(channels, width), RelativeDecoder(channels, width)
        self.background = nn.Parameter(torch.zeros(1, channels, 4, 4))

    def forward(self, images: Tensor) -> Decomposition:
        """Decompose images [N,C,H,W] of any size. The masks are each pixel's posterior over the slots."""
        inputs, grid_shape = self.expand_channels(images).float(), (GRID_SIZE, GRID_SIZE)
        slots, colors, logits, _ = self._decode(inputs, create_positions(*grid_shape, images.device))
        layers = _prepend_background(colors, self._render_background(grid_shape)).unflatten(3, grid_shape)
        logits = logits.unflatten(2, grid_shape)
        log_likelihoods = _compute_log_likelihoods(resize_like(layers, images) - inputs[:, None])
        masks = (resize_like(logits, images) + log_likelihoods).softmax(dim=1)
        if images.shape[1] == 1:
            layers = layers.mean(dim=2, keepdim=True)
        reconstruction = (layers * logits.softmax(dim=1)[:, :, None]).sum(dim=1)
        return Decomposition(resize_like(reconstruction, images), masks, slots, layers)

    def compute_losses(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Only a random sample of the pixels is decoded, which makes a step cheap."""
        images, (height, width) = self.expand_channels(images), images.shape[2:]
        indices = torch.randint(height * width, [_PIXEL_SAMPLE_COUNT], device=images.device)
        positions, pixels = create_positions(height, width, images.device)[:, indices], images.flatten(2)[..., indices]
        _, colors, logits, foreground_logits = self._decode(images, positions)
        colors = _prepend_background(colors, self._render_background((height, width))[..., indices])
        log_priors = logits.log_softmax(dim=1)
        priors, log_joints = log_priors.exp(), log_priors + _compute_log_likelihoods(colors - pixels[:, None])
        log_joints = log_joints.maximum(log_joints.detach().amax(dim=1, keepdim=True) - 30)  # No subnormal gradients.
        squared_error = functional.mse_loss((colors * priors[:, :, None]).sum(dim=1), pixels)
        # The encoder learns to predict the model's own posterior, so that small objects attract a slot too.
        columns, rows = ((positions + 1) * (GRID_SIZE / 2)).long()
        foreground_loss = functional.binary_cross_entropy_with_logits(
            foreground_logits[:, 0, rows * GRID_SIZE + columns], 1 - log_joints.detach().softmax(dim=1)[:, 0]
        )
        # The square root is concave, so one slot for an object costs less than two.
        area_loss = (priors[:, 1:].mean(dim=2) + 1e-4).sqrt().sum(dim=1).mean()
        loss = (
            -log_joints.logsumexp(dim=1).mean()
            + _SQUARED_ERROR_WEIGHT * squared_error
            + _FOREGROUND_WEIGHT * foreground_loss
            + _AREA_WEIGHT * min(1, self.global_step / _AREA_WARMUP_STEPS) * area_loss
        )
        return loss, squared_error

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)  # An object without a slot causes a very large gradient.

    def _decode(self, images: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The decoder's results, with zeros for the background's slot and logits, and the encoder's logits."""
        points, foreground_logits = self.encoder(images)
        object_slot_count, iterations = self.hparams["num_slots"] - 1, self.hparams["iterations"]
        with torch.autocast(images.device.type, enabled=False):  # Differences of squared norms need float32.
            clusters = cluster_points(points, foreground_logits.sigmoid(), object_slot_count, iterations)
        slots, colors, logits = self.decoder(clusters, positions)
        return functional.pad(slots, (0, 0, 1, 0)), colors, functional.pad(logits, (0, 0, 1, 0)), foreground_logits

    def _render_background(self, size: tuple[int, int]) -> Tensor:
        return functional.interpolate(self.background.float(), size, mode="bilinear", align_corners=True).flatten(2)


def _prepend_background(colors: Tensor, background: Tensor) -> Tensor:
    """Concatenate `background` [1,C,P] and `colors` [N,K,C,P]."""
    return torch.cat([background.expand(len(colors), 1, -1, -1), colors], dim=1)


def _compute_log_likelihoods(errors: Tensor) -> Tensor:
    """The log density [N,K,...] of each pixel under each slot, up to a constant, from color - pixel [N,K,C,...]."""
    shadows = [
        math.log(probability) - (errors[:, :1] + offset).square().sum(dim=2) / (2 * _BACKGROUND_STD**2)
        for offset, probability in zip(_SHADOW_OFFSETS, _SHADOW_PROBABILITIES, strict=True)
    ]
    log_scale = errors.shape[2] * math.log(_BACKGROUND_STD / _OBJECT_STD)
    objects = log_scale - errors[:, 1:].square().sum(dim=2) / (2 * _OBJECT_STD**2)
    return torch.cat([torch.stack(shadows).logsumexp(dim=0), objects], dim=1)
