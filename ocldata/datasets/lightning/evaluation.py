"""Logged values that equal a single rank's on any number of ranks."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.distributed import gather_all_tensors
lazy import pytorch_lightning as pl

from ocldata.datasets.lightning import adapter
from ocldata.datasets.lightning.namespaces import Callback, get_namespace
from ocldata.datasets.lightning.patching import roll_back_attributes, wrap_method
from ocldata.datasets.lightning.trainer import find_source_ranks
from ocldata.execution.batches import is_empty_batch
from ocldata.loading.loader import Loader
from ocldata.sampling.distributed import gather_objects, is_distributed


class ExactLogging(Callback):
    """Keeps empty batches from evaluation steps, and reduces what those log over all samples of all ranks."""

    def __init__(self) -> None:
        self._run_patches, self._batch_patches = ExitStack(), ExitStack()

    def on_train_batch_start(self, trainer: Any, module: pl.LightningModule, batch: Any, *indexes: int) -> None:
        if isinstance(batch, Mapping) and isinstance(batch.get("batch_size"), int):
            adapter.set_logged_batch_size(trainer, batch["batch_size"])  # Lightning infers it from the first tensor.

    def on_train_start(self, trainer: Any, module: pl.LightningModule) -> None:
        if trainer.world_size > 1 and is_distributed():
            _exclude_replicas(module, find_source_ranks(trainer))

    def on_validation_start(self, trainer: Any, module: pl.LightningModule) -> None:
        if trainer.world_size > 1 and is_distributed():
            _exclude_replicas(module, source_ranks := find_source_ranks(trainer))
            reduce = partial(_reduce_logged_values, trainer, module, source_ranks)
            self._run_patches.enter_context(adapter.call_after_each_loader(trainer, reduce))

    def on_validation_batch_start(
        self, trainer: Any, module: pl.LightningModule, batch: Any, batch_index: int, loader_index: int = 0
    ) -> None:
        if not trainer.predicting:
            self.on_train_batch_start(trainer, module, batch)
        has_no_samples, loader = is_empty_batch(batch), adapter.get_evaluation_loader(trainer, loader_index)
        substitute_batch = None
        if isinstance(loader, Loader) and (empty_count := loader.batch_sampler.context.count_ranks(has_no_samples)):
            if not trainer.predicting:
                self._batch_patches.enter_context(adapter.disable_step_sync(trainer))
            if empty_count < loader.batch_sampler.context.world_size and _shards_parameters(trainer):
                substitute_batch = _broadcast_batch(trainer, batch, has_no_samples)
        if has_no_samples:
            # The step is replaced and not skipped, because DDP's wrapper around it runs collectives.
            step_name = "predict_step" if trainer.predicting else "test_step" if trainer.testing else "validation_step"
            self._batch_patches.enter_context(
                wrap_method(module, step_name, partial(_run_discarded_step, module, substitute_batch))
            )

    def on_validation_batch_end(self, *arguments: Any) -> None:
        self._batch_patches.close()

    def on_validation_end(self, *arguments: Any) -> None:
        self._batch_patches.close()
        self._run_patches.close()

    on_test_start = on_validation_start  # type: ignore[assignment]
    on_test_batch_start = on_predict_batch_start = on_validation_batch_start  # type: ignore[assignment]
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end  # type: ignore[assignment]
    on_test_end = on_exception = on_validation_end  # type: ignore[assignment]


def _shards_parameters(trainer: Any) -> bool:
    """Whether a forward pass may gather parameters from the other ranks."""
    is_ddp = isinstance(trainer.strategy, get_namespace(trainer).strategies.DDPStrategy)
    return not is_ddp or getattr(trainer.strategy, "zero_stage_3", False)


def _broadcast_batch(trainer: Any, batch: Any, has_no_samples: bool) -> Any:
    """The batch of the first rank that has samples."""
    move = get_namespace(trainer).utilities.move_data_to_device
    source_rank = gather_objects(has_no_samples).index(False)
    cpu_batch = move(batch, torch.device("cpu")) if trainer.global_rank == source_rank else None
    return move(trainer.strategy.broadcast(cpu_batch, source_rank), trainer.strategy.root_device)


def _run_discarded_step(module: Any, substitute_batch: Any, step: Callable[..., Any], _: Any, *indexes: int) -> None:
    """Join the other ranks' parameter gathers by running `step` on `substitute_batch`, if any, and undo its effects."""
    if substitute_batch is None:
        return
    with ExitStack() as stack:
        for owner in module.modules():
            if owner is module or isinstance(owner, Metric | MetricCollection):
                stack.enter_context(roll_back_attributes(owner))
        stack.enter_context(wrap_method(module, "log", lambda *args, **kwargs: None))
        step(substitute_batch, *indexes)


def _find_metrics(module: pl.LightningModule) -> dict[str, Metric]:
    return {path: metric for path, metric in module.named_modules() if isinstance(metric, Metric)}


def _exclude_replicas(module: pl.LightningModule, source_ranks: list[int]) -> None:
    """Make metrics count each sample once. This outlasts the run, since users may call `compute` after it."""
    gather = partial(_gather_tensors, source_ranks) if len(source_ranks) < module.trainer.world_size else None
    for metric in _find_metrics(module).values():
        if metric.dist_sync_fn is None or getattr(metric.dist_sync_fn, "func", None) is _gather_tensors:
            metric.dist_sync_fn = gather if metric.process_group is None else None


def _gather_tensors(source_ranks: list[int], tensor: torch.Tensor, group: Any = None) -> list[torch.Tensor]:
    tensors = gather_all_tensors(tensor, group)
    return [tensors[rank] for rank in source_ranks]


def _fill_empty_list_states(module: pl.LightningModule) -> None:
    """For a rank without samples torchmetrics sends a flat float32 tensor, which aborts if the other ranks' differ."""
    states = {
        (path, name): state
        for path, metric in _find_metrics(module).items()
        for name, state in adapter.get_concatenated_states(metric).items()
    }
    for templates in gather_objects({key: torch.atleast_1d(s[0])[:0].cpu().clone() for key, s in states.items() if s}):
        for key, empty_tensor in templates.items():
            if states.get(key) == []:
                states[key].append(empty_tensor.to(module.device))


def _reduce_logged_values(trainer: pl.Trainer, module: pl.LightningModule, source_ranks: list[int]) -> None:
    """Lightning's own reduction is optional, rounds the sample count, and hangs if a rank logged nothing."""
    _fill_empty_list_states(module)
    reports = gather_objects(adapter.get_logged_values(trainer))
    for name in dict.fromkeys(name for report in reports for name in report):
        entries = [reports[rank][name] for rank in source_ranks if name in reports[rank]]
        options, totals, counts = zip(*entries or [report[name] for report in reports if name in report], strict=True)
        value: Any
        if totals[0] is None:  # A Metric reduces itself. Here all ranks do so in the same order.
            value = module.get_submodule(options[0]["metric_attribute"])
        else:
            stacked, reduce = torch.stack([total.reshape(()) for total in totals]), options[0]["reduce_fx"]
            value = (stacked.sum() / sum(counts) if reduce is torch.mean else reduce(stacked)).to(module.device)
        adapter.set_epoch_value(trainer, name, options[0], value)
