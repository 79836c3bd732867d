"""Pretrained vision transformers as encoders of patch features."""

from typing import Any

import torch
from torch import Tensor, nn

from ocldata.errors import ConfigError, import_extra

_TIMM_PREFIX = "timm/"


class PatchEncoder(nn.Module):
    """Images [N,3,H,W] to the last block's patch tokens [N,h,w,D], before the final normalization.

    Args:
        name: `timm/MODEL` for one of timm's vision transformers. Any other Hugging Face model id or directory is
            loaded with transformers.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        if name.startswith(_TIMM_PREFIX):
            self.network = _create_timm_model(name, pretrained=True)
        else:
            transformers, config = import_extra("transformers", "transformers"), _load_transformers_config(name)
            self.network = transformers.AutoModel.from_pretrained(name, config=config, dtype=torch.float32)
            norm_name = next((one for one in ("layernorm", "norm") if hasattr(self.network, one)), None)
            if norm_name is None:
                raise ConfigError(f"'{name}' is a {type(self.network).__name__}; expected a model like ViT or DINOv2.")
            setattr(self.network, norm_name, nn.Identity())
            # A pooler that the checkpoint lacks has random weights, which would change the key of the feature cache.
            self.network.pooler = None
        self.eval().requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        if self.name.startswith(_TIMM_PREFIX):
            (features,) = self.network.forward_intermediates(images, indices=1, intermediates_only=True)
            return features.permute(0, 2, 3, 1)
        height, width = (side // self.network.config.patch_size for side in images.shape[-2:])
        tokens = self.network(images, interpolate_pos_encoding=True).last_hidden_state
        return tokens[:, -height * width :].unflatten(1, (height, width))  # Class and register tokens come first.


def get_feature_shape(name: str, image_size: int = 224) -> list[int]:
    """The [h,w,D] that `PatchEncoder(name)` gives for a square image. It loads no weights."""
    if name.startswith(_TIMM_PREFIX):
        with torch.device("meta"):
            network = _create_timm_model(name, pretrained=False)
        return [*network.patch_embed.dynamic_feat_size((image_size, image_size)), network.embed_dim]
    config = _load_transformers_config(name)
    return [image_size // config.patch_size] * 2 + [config.hidden_size]


def _create_timm_model(name: str, pretrained: bool) -> Any:
    timm = import_extra("timm", "timm")
    try:
        return timm.create_model(name.removeprefix(_TIMM_PREFIX), pretrained, num_classes=0, dynamic_img_size=True)
    except TypeError as error:
        raise ConfigError(f"'{name}' is not a vision transformer that takes any image size: {error}") from error


def _load_transformers_config(name: str) -> Any:
    config = import_extra("transformers", "transformers").AutoConfig.from_pretrained(name)
    if not all(isinstance(getattr(config, key, None), int) for key in ("patch_size", "hidden_size")):
        raise ConfigError(f"'{name}' is not a vision transformer: its config has no patch_size and hidden_size.")
    if getattr(config, "mask_ratio", 0):  # MAE shuffles its tokens, whatever the ratio.
        raise ConfigError(f"'{name}' masks and shuffles its patches. Use timm's version, as timm/MODEL.")
    return config
