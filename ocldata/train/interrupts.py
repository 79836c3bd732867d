"""Ctrl-C in training: finish the optimizer step, save a checkpoint, and print the command that resumes the run."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

lazy import pytorch_lightning as pl

from ocldata.datasets.lightning.namespaces import get_base_class
from ocldata.io.redaction import redact_location
from ocldata.train.checkpoints import LastCheckpoint
from ocldata.train.run_directory import find_last_checkpoint
from ocldata.train.summary import print_status

EXIT_CODE = 128 + signal.SIGINT

_DEBOUNCE_SECONDS = 1  # A launcher may forward the signal that the terminal also sent to the whole process group.
_TIMEOUT_SECONDS = 3
_DISTRIBUTED_TIMEOUT_SECONDS = 15  # Ranks can save only together, after a step. torchrun kills them after 30 seconds.


class _TrainingInterrupted(BaseException):
    """Not a KeyboardInterrupt, on which Lightning kills the other ranks before they have stopped their workers."""


@contextmanager
def install_sigint_handler(handler: Callable[[], None]) -> Iterator[None]:
    """Call `handler` on SIGINT in this process, but not in its forked workers. An ignored SIGINT stays ignored."""
    previous_handler, process_id = signal.getsignal(signal.SIGINT), os.getpid()
    if previous_handler in (signal.SIG_IGN, None) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: handler() if os.getpid() == process_id else None)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)


class InterruptHandler(get_base_class("callbacks.Checkpoint")):  # type: ignore[misc]
    """Defers SIGINT to the end of an optimizer step. As a `Checkpoint`, it runs after the other callbacks.

    Outside training, on a second SIGINT, and on a timeout (a long validation, a stalled server), it aborts instead.
    """

    def __init__(self, last_checkpoint: LastCheckpoint, resume_command: str) -> None:
        self.last_checkpoint, self.resume_command = last_checkpoint, resume_command
        self._signal_time: float | None = None
        self._is_training = self._is_in_batch = False
        self._previous_step = 0

    @contextmanager
    def handle_interrupts(self, trainer: pl.Trainer) -> Iterator[None]:
        timeout_seconds = _TIMEOUT_SECONDS if trainer.world_size == 1 else _DISTRIBUTED_TIMEOUT_SECONDS
        with install_sigint_handler(lambda: self._on_signal(timeout_seconds)):
            try:
                yield
            except BaseException as error:  # Any type: the signal may also have ended a worker or a `pipe:` command.
                if self._signal_time is None:
                    raise
                if trainer.is_global_zero:
                    self._print_resume_command(trainer)
                # A launcher kills all ranks when one fails, so the first must be the one to report the interrupt.
                sys.exit(0 if trainer.local_rank and isinstance(error, _TrainingInterrupted) else EXIT_CODE)

    def on_train_start(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        self._is_training, self._previous_step = True, trainer.global_step

    def on_train_batch_start(self, *_: Any) -> None:
        self._is_in_batch = True

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step != self._previous_step:
            self._previous_step = trainer.global_step
            self._stop_if_signaled(trainer)
        self._is_in_batch = False

    def on_train_end(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        self._is_training = False
        self._stop_if_signaled(trainer)

    def on_exception(self, trainer: pl.Trainer, model: pl.LightningModule, exception: BaseException) -> None:
        is_consistent = self._is_training and not self._is_in_batch  # Within a batch, weights may be half updated.
        self._is_training = False
        if is_consistent and trainer.world_size == 1 and (self._signal_time or trainer.received_sigterm):
            self.last_checkpoint.save_checkpoint(trainer)

    def _stop_if_signaled(self, trainer: pl.Trainer) -> None:
        if trainer.strategy.reduce_boolean_decision(self._signal_time is not None, all=False):
            self._signal_time = self._signal_time or time.monotonic()
            self.last_checkpoint.save_checkpoint(trainer)
            raise _TrainingInterrupted

    def _on_signal(self, timeout_seconds: float) -> None:
        now, previous_time = time.monotonic(), self._signal_time
        if previous_time and now - previous_time < _DEBOUNCE_SECONDS:
            return
        self._signal_time = now
        if previous_time or not self._is_training:
            raise KeyboardInterrupt
        threading.Thread(target=self._abort_at_deadline, args=[now + timeout_seconds], daemon=True).start()

    def _abort_at_deadline(self, deadline: float) -> None:
        while self._is_training and (self._is_in_batch or time.monotonic() < deadline):
            time.sleep(0.01)
        if self._is_training:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _print_resume_command(self, trainer: pl.Trainer) -> None:
        if checkpoint := find_last_checkpoint(trainer.default_root_dir):
            print_status(f"\nInterrupted. The last checkpoint is {redact_location(checkpoint)}")
            print_status(f"To resume, run: {self.resume_command}")
        else:
            print_status("\nInterrupted. No checkpoint was saved.")
