"""Every private name of Lightning and torchmetrics that ocldata uses, the loops and their counters included."""

import inspect
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple

import torch
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat
lazy import pytorch_lightning as pl

from ocldata.datasets.lightning.namespaces import Callback
from ocldata.datasets.lightning.patching import wrap_method

_SETUP_FUNCTIONS = ("_FitLoop.setup_data", "_EvaluationLoop.setup_data")
_TRAINING_PROGRESS = "epoch_loop.batch_progress"
_VALIDATION_PROGRESS = "epoch_loop.val_loop.batch_progress"
_LOG_OPTIONS = ("prog_bar", "logger", "on_step", "reduce_fx", "add_dataloader_idx", "metric_attribute")


class ResumePoint(NamedTuple):
    """The first batch after the last optimizer step. Gradients are not saved, so a resumed run starts there."""

    epoch: int
    batch_index: int = 0
    accumulated_count: int = 0
    """The batches processed since that step."""

    fetched_count: int = 0
    """The batches fetched since that step, including one that is being processed."""


class LoggedValue(NamedTuple):
    """One rank's accumulated value for one name of `self.log`. `total` is None for a torchmetrics `Metric`."""

    options: dict[str, Any]
    total: torch.Tensor | None
    sample_count: int


def find_calling_trainer() -> pl.Trainer | None:
    """The Trainer that is setting up its loaders further up the call stack.

    Only the stack distinguishes its request from a callback's, and only the stack leads to the Trainer from a loader
    that was passed to `fit` without its datamodule.
    """
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((f.f_locals["self"].trainer for f in frames if f.f_code.co_qualname in _SETUP_FUNCTIONS), None)


def add_callback(trainer: Any, callback: Callback) -> None:
    """Insert `callback` before users' callbacks, replacing any other of its class."""
    # A new list, as Lightning may be iterating over the old one. Its learning rate finder expects its own at index 0.
    others = [other for other in trainer.callbacks if type(other) is not type(callback)]
    others.insert(sum(type(other).__name__ == "_LRCallback" for other in others), callback)
    trainer.callbacks = others


def has_spawning_launcher(trainer: pl.Trainer) -> bool:
    """Whether the strategy is `ddp_spawn`, `ddp_fork` or the like."""
    return hasattr(trainer.strategy.launcher, "update_main_process_results")


def spawn_ranks(trainer: Any, function: Callable[..., None], *arguments: Any) -> None:
    trainer.strategy.launcher.launch(function, *arguments)


def signal_spawned_ranks(trainer: Any, signal_number: int) -> bool:
    """Return whether any rank had been started."""
    trainer.strategy.launcher.kill(signal_number)
    return bool(trainer.strategy.launcher.procs)


def disable_launcher(trainer: Any) -> None:
    """Make `fit` and the other entry points run in this process."""
    trainer.strategy.launcher.launch = lambda function, *arguments, trainer, **options: function(*arguments, **options)


def find_restore_phase(error: BaseException) -> Literal["read", "apply"] | None:
    """The phase of restoring a checkpoint in which `error` was raised, if any."""
    names = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not any(name.lstrip("_").startswith("restore_") for name in names):
        return None
    return "read" if "resume_start" in names else "apply"


def reset_train_dataloader(trainer: pl.Trainer | None) -> None:
    """Make Lightning request and set up its training loader again."""
    if trainer is not None:
        trainer.fit_loop._combined_loader = None


def discard_data_fetcher(trainer: pl.Trainer) -> None:
    """After an error in the training loader's `__iter__`, the fetcher's teardown would raise a second one."""
    trainer.fit_loop._data_fetcher = None


def get_train_loaders(trainer: pl.Trainer) -> list[Any]:
    return getattr(trainer.fit_loop._combined_loader, "flattened", [])


def get_combination_mode(trainer: Any) -> str:
    return trainer.fit_loop._combined_loader._mode


def get_batch_limits(trainer: Any) -> list[float]:
    """Each training loader's batch count after `limit_train_batches`."""
    return trainer.fit_loop._combined_loader.limits


def get_evaluation_loader(trainer: Any, loader_index: int) -> Any:
    return trainer._active_loop._combined_loader.flattened[loader_index]


def get_next_batch(trainer: Any) -> tuple[int, int]:
    """The epoch and the index of the training batch that Lightning fetches next."""
    loop = trainer.fit_loop
    return loop.epoch_progress.current.processed, loop.epoch_loop.batch_progress.current.ready


def get_resume_point(trainer: Any) -> ResumePoint:
    epochs, progress = trainer.fit_loop.epoch_progress.current, trainer.fit_loop.epoch_loop.batch_progress
    processed, ready = progress.current.processed, progress.current.ready
    is_finished = processed >= trainer.num_training_batches or (progress.is_last_batch and processed == ready)
    if processed and (is_finished or epochs.ready > epochs.started):
        return ResumePoint(epochs.started)
    accumulated_count = processed % trainer.accumulate_grad_batches
    epoch, batch_index = epochs.started - 1 if processed else epochs.processed, processed - accumulated_count
    return ResumePoint(epoch, batch_index, accumulated_count, ready - batch_index)


def get_pending_loop_state(trainer: pl.Trainer) -> dict[str, Any] | None:
    """The checkpoint's counters until Lightning restores them. `estimated_stepping_batches` sets loaders up earlier."""
    return trainer._checkpoint_connector._loaded_checkpoint.get("loops", {}).get("fit_loop")


def get_pending_loader_states(trainer: pl.Trainer) -> list[Any]:
    """The checkpoint's loader states, in the cases where Lightning has not passed them to the loaders."""
    state = get_pending_loop_state(trainer)
    return state["state_dict"].get("combined_loader", []) if state else trainer.fit_loop._combined_loader_states_to_load


def restore_counters(trainer: pl.Trainer, point: ResumePoint) -> None:
    """Rewrite the checkpoint's counters so that training continues at `point`, whichever hook saved them."""
    state = get_pending_loop_state(trainer) or trainer.fit_loop.state_dict()
    is_mid_epoch = point.batch_index > 0
    state["state_dict"] = {}
    state["epoch_progress"] = dict.fromkeys(("total", "current"), _create_counters(point.epoch, is_mid_epoch))

    training, validation = state[_TRAINING_PROGRESS]["total"], state[_VALIDATION_PROGRESS]
    has_validated = _is_idle(training) and _is_idle(validation["total"]) and validation["is_last_batch"]
    repeats_batches = point.accumulated_count or training["ready"] > training["processed"]
    # Marked as interrupted, a validation that is due at this batch index runs before the next batch.
    is_interrupted = is_mid_epoch and not (repeats_batches or has_validated)
    state[_TRAINING_PROGRESS] = {
        "total": _create_counters(training["processed"] - point.accumulated_count),
        "current": _create_counters(point.batch_index),
        "is_last_batch": False,
    }
    state[_VALIDATION_PROGRESS] = {
        "total": _create_counters(validation["total"]["processed"], is_interrupted),
        "current": _create_counters(0),
        "is_last_batch": not is_interrupted,
    }
    if not get_pending_loop_state(trainer):
        trainer.fit_loop.load_state_dict(state)
    add_callback(trainer, _ResetRestartFlags())


class _ResetRestartFlags(Callback):
    """Makes the first epoch after a checkpoint run like any other."""

    def on_train_start(self, trainer: Any, module: pl.LightningModule) -> None:
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]
        loop = trainer.fit_loop.epoch_loop
        trainer.fit_loop._restarting = False  # Otherwise this epoch's end would not step a ReduceLROnPlateau.
        loop.restarting = loop.batch_progress.current.ready > 0
        # The loggers' step. If a validation is due, Lightning's first iteration increments it without training.
        skips_training = loop.restarting and loop._should_check_val_fx(None) and not loop._should_accumulate()
        step_count = trainer.global_step if module.automatic_optimization else loop.batch_progress.total.processed
        loop._batches_that_stepped = step_count - skips_training


def _create_counters(completed: int, in_progress: bool = False) -> dict[str, int]:
    started = completed + in_progress
    return {"ready": started, "started": started, "processed": completed, "completed": completed}


def _is_idle(counters: Mapping[str, int]) -> bool:
    return counters["ready"] == counters["completed"]


def set_logged_batch_size(trainer: Any, batch_size: int) -> None:
    trainer._results.batch_size = batch_size


def call_after_each_loader(trainer: Any, function: Callable[[], None]) -> AbstractContextManager[None]:
    """Call `function` after each evaluation loader's last batch, before its epoch values are computed."""

    def call_and_store(store: Callable[[], None]) -> None:
        function()
        store()

    return wrap_method(trainer._active_loop, "_store_dataloader_outputs", call_and_store)


def disable_step_sync(trainer: Any) -> AbstractContextManager[None]:
    """Make `self.log(..., on_step=True, sync_dist=True)` skip its collective."""

    def update_locally(update: Callable[..., None], key: str, *arguments: Any) -> None:
        sync = trainer._results[key].meta.sync
        should_sync, sync.should = sync.should, False
        update(key, *arguments)
        sync.should = should_sync

    return wrap_method(trainer._results, "update_metrics", update_locally)


def get_logged_values(trainer: Any) -> dict[str, LoggedValue]:
    """What steps and batch hooks have logged `on_epoch` for the current evaluation loader."""
    return {
        name: LoggedValue(
            {option: getattr(result.meta, option) for option in _LOG_OPTIONS},
            result.value.cpu() if result.is_tensor else None,
            int(getattr(result, "cumulated_batch_size", 0)),
        )
        for name, result in _get_results(trainer).items()
    }


def set_epoch_value(trainer: Any, name: str, options: dict[str, Any], value: torch.Tensor | Metric) -> None:
    """Make `value` the epoch's value of `name`, even if this rank never logged it. A `Metric` is computed now."""
    if name not in _get_results(trainer):
        # Under a hook name of its own, so that it cannot conflict with a real call in a later evaluation.
        trainer._results.log("remote_batch", name, value, batch_size=0, **options)
    result = _get_results(trainer)[name]
    if result.is_tensor:
        result._computed = value.to(result.value)
    else:
        result.compute()


def _get_results(trainer: Any) -> dict[str, Any]:
    results = [r for _, r in trainer._results.valid_items() if "_step" in r.meta.fx or "batch" in r.meta.fx]
    return {r.meta.name: r for r in results if r.meta.on_epoch and not r.meta.sync.rank_zero_only}


def get_concatenated_states(metric: Metric) -> dict[str, list[torch.Tensor]]:
    """The list states that `metric` concatenates over ranks."""
    states = metric.metric_state.items()
    return {name: s for name, s in states if isinstance(s, list) and metric._reductions[name] is dim_zero_cat}
