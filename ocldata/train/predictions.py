"""Write the outputs of `predict_step`, one dict per sample, in files of bounded size."""

from collections.abc import Mapping
from typing import Any

import fsspec
import numpy as np
import torch
lazy import pytorch_lightning as pl

from ocldata.datasets.lightning.namespaces import Callback
from ocldata.datasets.lightning.trainer import find_source_ranks, get_distributed_context
from ocldata.errors import ConfigError
from ocldata.sampling.distributed import gather_objects
from ocldata.train.paths import commit_partial, remove_path

_MAX_PART_BYTES = 2**26
_MAX_PART_SAMPLES = 2**14
_KEY_FIELDS = ("__key__", "__dataset__")


class PredictionWriter(Callback):
    """Writes `predictions/RANK-PART.pt` in the run directory. The directory gets that name once it is complete."""

    def __init__(self) -> None:
        self.sample_count = 0
        self._keys: dict[str, list[Any]] = {}
        self._samples: list[dict[str, Any]] = []
        self._byte_count = self._part_index = self._rank = 0
        self._is_replica = False

    def on_predict_start(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        self.directory = trainer.strategy.broadcast(f"{trainer.default_root_dir}/predictions")
        self._filesystem, self._path = fsspec.url_to_fs(self.directory)
        self._rank = get_distributed_context(trainer).rank
        self._is_replica = trainer.global_rank not in find_source_ranks(trainer)
        if trainer.is_global_zero:
            remove_path(self._filesystem, f"{self._path}.partial")
        trainer.strategy.barrier()
        self._filesystem.makedirs(f"{self._path}.partial", exist_ok=True)

    def on_predict_batch_start(self, trainer: pl.Trainer, model: pl.LightningModule, batch: Any, *_: Any) -> None:
        if not isinstance(batch, Mapping) or "__key__" not in batch:
            raise ConfigError("mode=predict needs batches that are dicts with '__key__'. Keep it in your collate.")
        self._keys = {field: _convert_value(batch[field]) for field in _KEY_FIELDS if field in batch}

    def on_predict_batch_end(self, trainer: pl.Trainer, model: pl.LightningModule, outputs: Any, *_: Any) -> None:
        if self._is_replica or outputs is None or not (count := len(self._keys["__key__"])):
            return
        outputs = _convert_value(outputs)
        columns = outputs if isinstance(outputs, dict) else {"prediction": outputs}
        self._samples += self._split_rows(self._keys | columns, count, "")
        self.sample_count += count
        if self._byte_count >= _MAX_PART_BYTES or len(self._samples) >= _MAX_PART_SAMPLES:
            self._write_part()

    def on_predict_end(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        if self._samples:
            self._write_part()
        self.sample_count = sum(gather_objects(self.sample_count))  # Also waits for the other ranks' files.
        if trainer.is_global_zero and self._filesystem.exists(f"{self._path}.partial"):
            commit_partial(self._filesystem, self._path)

    def _split_rows(self, value: Any, count: int, path: str) -> list[Any]:
        """Return each sample's part. Dicts and tuples group outputs; tensors and lists have one entry per sample."""
        if value is None or (isinstance(value, dict | tuple) and not value):
            return [value] * count
        if isinstance(value, dict):
            columns = {n: self._split_rows(v, count, f"{path}[{n!r}]") for n, v in value.items() if n != "batch_size"}
            return [{name: column[row] for name, column in columns.items()} for row in range(count)]
        if isinstance(value, tuple):
            return list(zip(*(self._split_rows(v, count, f"{path}[{i}]") for i, v in enumerate(value)), strict=True))
        shape = list(value.shape) if isinstance(value, torch.Tensor) else [len(value)] if type(value) is list else []
        if shape[:1] != [count]:
            raise ConfigError(
                f"predict_step must return one entry for each of the batch's {count} samples, but output{path} is a"
                f" {type(value).__name__} of shape {shape}."
            )
        self._byte_count += _count_bytes(value)
        return list(value)

    def _write_part(self) -> None:
        with self._filesystem.open(f"{self._path}.partial/{self._rank:05}-{self._part_index:06}.pt", "wb") as file:
            torch.save(self._samples, file)
        self._samples, self._byte_count, self._part_index = [], 0, self._part_index + 1


def _convert_value(value: Any) -> Any:
    """Return a copy on the CPU, in the types that `torch.load` accepts by default."""
    if isinstance(value, np.ndarray | np.generic):
        is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
        return torch.from_numpy(value.copy()) if is_numeric else value.tolist()
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True).as_subclass(torch.Tensor)
    if isinstance(value, Mapping) or hasattr(value, "_asdict"):
        items = value.items() if isinstance(value, Mapping) else value._asdict().items()
        return {name: _convert_value(item) for name, item in items}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_convert_value, value))
    return value


def _count_bytes(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_count_bytes, value.values() if isinstance(value, dict) else value))
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    return len(value) if isinstance(value, str | bytes) else 32
