"""Training and evaluation of a Slot Attention autoencoder."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from ocldata.errors import ConfigError
from ocldata.models.image_autoencoder import Decomposition, ImageAutoencoder, resize_like
from ocldata.models.layers import BroadcastDecoder, Encoder, SlotAttention


class SlotAttentionAutoencoder(ImageAutoencoder):
    """Learns to segment images into objects by reconstructing them.

    Args:
        num_slots: One per object, plus one for the background.
        iterations: The number of attention iterations.
        learned_slots: Whether each slot has a learned initial value instead of a random one.
        channels: The number of image channels.
        width: The number of convolution channels, and the size of a slot.
        kernel_size: Of all convolutions except the decoder's last.
        encoder_strides, decoder_strides: One (transposed) convolution per stride.
        grid_size: The side of the decoder's initial grid.
        learning_rate: For Adam.
        warmup_steps: The length of the linear learning rate warmup.
        half_life_steps: The half-life of the exponential learning rate decay.
        layer_loss_from_step: The step from which the per-slot loss is added, or None for never.
    """

    def __init__(
        self,
        num_slots: int = 7,
        iterations: int = 3,
        learned_slots: bool = False,
        channels: int = 3,
        width: int = 32,
        kernel_size: int = 5,
        encoder_strides: Sequence[int] = (2, 2, 2),
        decoder_strides: Sequence[int] = (2, 2),
        grid_size: int = 8,
        learning_rate: float = 2e-3,
        warmup_steps: int = 10,
        half_life_steps: int = 10_000,
        layer_loss_from_step: int | None = None,
    ) -> None:
        super().__init__()
        encoder_strides = _parse_strides("encoder_strides", encoder_strides)
        decoder_strides = _parse_strides("decoder_strides", decoder_strides)
        self.save_hyperparameters()
        self.check_hyperparameters(
            ["num_slots", "iterations", "channels", "width", "kernel_size", "grid_size", "half_life_steps"],
            ["learning_rate", "warmup_steps", *([] if layer_loss_from_step is None else ["layer_loss_from_step"])],
        )
        self.encoder = Encoder(channels, width, kernel_size, encoder_strides)
        self.attention = SlotAttention(num_slots, width, iterations, learned_slots)
        self.decoder = BroadcastDecoder(channels, width, kernel_size, decoder_strides, grid_size)
        for layer in self.modules():
            _initialize_weights(layer)

    def forward(self, images: Tensor) -> Decomposition:
        """Decompose images [N,C,H,W] of any size. Gray images are accepted whatever `channels` is."""
        slots = self.attention(self.encoder(self.expand_channels(images.to(self.dtype))))
        decoded = self.decoder(slots).float()
        layers, masks = decoded[:, :, :-1], decoded[:, :, -1].softmax(dim=1)
        if images.shape[1] == 1:
            layers = layers.mean(dim=2, keepdim=True)
        reconstruction = (layers * masks[:, :, None]).sum(dim=1)
        return Decomposition(resize_like(reconstruction, images), resize_like(masks, images), slots, layers)

    def compute_losses(self, images: Tensor) -> tuple[Tensor, Tensor]:
        result = self(images)
        squared_error = functional.mse_loss(result.reconstruction, images)
        start_step = self.hparams["layer_loss_from_step"]
        if start_step is None or self.global_step < start_step:
            return squared_error, squared_error
        return squared_error + _compute_layer_loss(result, images), squared_error


def _initialize_weights(layer: nn.Module) -> None:
    """Preserve the activations' variance. With torch's defaults it vanishes, and every slot decodes to gray."""
    if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d):
        (nn.init.xavier_uniform_ if isinstance(layer, nn.Linear) else nn.init.kaiming_normal_)(layer.weight)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


def _compute_layer_loss(result: Decomposition, images: Tensor) -> Tensor:
    """Each slot's squared error, weighted by its mask. Blending slots cannot lower it, which sharpens the masks."""
    layers = resize_like(result.layers, images)
    return ((layers - images[:, None]).square().mean(dim=2) * result.masks).sum(dim=1).mean()


def _parse_strides(name: str, values: Sequence[int]) -> list[int]:
    """A plain list, because a checkpoint that holds a `ListConfig` cannot be loaded with `weights_only`."""
    if not isinstance(values, Sequence) or not values or not all(map(_is_positive_int, values)):
        raise ConfigError(f"model.{name} must be a list of positive integers, not {values!r}.")
    return list(values)


def _is_positive_int(value: Any) -> bool:
    return isinstance(value, int) and value > 0
