"""`load_weights`: start a new run from a checkpoint's weights."""

import logging
from collections.abc import Mapping
from typing import Any

import fsspec
import torch
lazy import pytorch_lightning as pl

from ocldata.datasets.lightning.namespaces import Callback, get_namespace
from ocldata.errors import DataError
from ocldata.io.redaction import redact_location
from ocldata.train.checkpoints import download_http_checkpoint

log = logging.getLogger(__name__)

_READ_FAILURES: dict[type, str] = {FileNotFoundError: "does not exist", IsADirectoryError: "is sharded. Consolidate it"}


class WeightLoader(Callback):
    """Loads the weights once: when `setup` or `configure_model` has created the layers, or else before the run.

    Args:
        location: A Lightning checkpoint, or a file that holds a `state_dict`.
    """

    def __init__(self, location: str) -> None:
        self.location, self._is_loaded = location, False

    def load_if_complete(self, model: pl.LightningModule) -> None:
        is_overridden = get_namespace(model).utilities.model_helpers.is_overridden
        if not (is_overridden("setup", model) or is_overridden("configure_model", model)):
            self._load_weights(model)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not self._is_loaded:
            self._load_weights(pl_module)

    on_validation_start = on_test_start = on_predict_start = on_fit_start

    def _load_weights(self, model: pl.LightningModule) -> None:
        prefix, state = f"load_weights: {redact_location(self.location)}", self.read_state()
        shapes = {name: _get_shape(value) for name, value in model.state_dict().items()}
        reshaped = [name for name in state if shapes.get(name) not in (None, _get_shape(state[name]))]
        try:
            result = model.load_state_dict({k: v for k, v in state.items() if k not in reshaped}, strict=False)
        except RuntimeError as error:
            raise DataError(f"{prefix} cannot be loaded into the model: {str(error)[:400]}") from error
        groups = {
            "missing": [name for name in result.missing_keys if name not in reshaped],
            "unexpected": result.unexpected_keys,
            "of another shape": reshaped,
        }
        differences = "; ".join(
            f"{len(names)} {kind}, such as {', '.join(names[:3])}" for kind, names in groups.items() if names
        )
        if len(state) == len(result.unexpected_keys) + len(reshaped):
            raise DataError(f"{prefix} has no weight that fits the model: {differences}.")
        if differences and model.strict_loading:
            raise DataError(
                f"{prefix} does not fit the model: {differences}. Give the model's config as it was in training, or"
                " set self.strict_loading = False in the model to load only the weights that fit."
            )
        if differences:
            log.warning("%s: these weights are not loaded: %s.", prefix, differences)
        self._is_loaded = True

    def read_state(self) -> Mapping[str, Any]:
        try:
            with download_http_checkpoint(self.location) as location:
                filesystem, path = fsspec.url_to_fs(location)
                with filesystem.open(path) as file:
                    checkpoint = torch.load(file, map_location="cpu", weights_only=True)
            return dict(checkpoint.get("state_dict", checkpoint))
        except DataError:
            raise
        except Exception as error:
            reason = _READ_FAILURES.get(type(error), f"is corrupt, or holds more than weights ({type(error).__name__})")
            raise DataError(f"load_weights: {redact_location(self.location)} {reason}.") from error


def _get_shape(value: Any) -> torch.Size | None:
    return value.shape if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value) else None
