"""One Hydra job, alone or in a sweep: its run directory, and the command lines that repeat it."""

import logging
import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from ocldata.config.composer import Composer
from ocldata.config.credentials import export_secrets
from ocldata.config.hydra_adapter import escape_interpolations
from ocldata.config.overrides import normalize_override, quote_override_value
from ocldata.config.prepared import select_available_splits
from ocldata.config.startup import freeze_gc_during_import
from ocldata.errors import ConfigError, format_suggestion
from ocldata.train import demo
from ocldata.train.precompile import precompile_kernels
from ocldata.train.run_directory import LAST_CHECKPOINT, claim_run_directories, get_run_directory

_SPLITS_BY_MODE = {"fit": ["train", "val"], "validate": ["val"], "test": ["test"], "predict": ["test"]}


def is_first_process() -> bool:
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))


def check_job_config(config: DictConfig) -> None:
    """Report the mistakes that can be found before a directory is created or torch is imported."""
    Composer().require_dataset(config)
    select_available_splits(config.dataset, _list_required_splits(config))


def run_job(program: list[str], flags: list[str], config: DictConfig) -> None:
    """Run `config`, which the command `program` composed with the options `flags`."""
    check_job_config(config)
    overrides = _list_overrides()
    is_batch_size_given = any(_get_override_key(line) == "dataset.batch_size" for line in overrides)
    if is_batch_size_given and config.dataset.get("global_batch_size") and is_first_process():
        logging.warning("dataset.batch_size has no effect while dataset.global_batch_size is set.")
    if demo.is_demo(config):
        if is_first_process():
            print(demo.NOTICE, flush=True)
        demo.ensure_scenes()

    with freeze_gc_during_import():
        if is_first_process():
            precompile_kernels()
        from ocldata.train.run import execute_run

    output_directory, run_directory = HydraConfig.get().runtime.output_dir, get_run_directory(config)
    claim_run_directories(config, {output_directory, run_directory}, save=is_first_process())
    if OmegaConf.select(config, "trainer.default_root_dir"):
        overrides = _replace_override(overrides, "trainer.default_root_dir", run_directory)
    resume_overrides = _replace_override(overrides, "hydra.run.dir", output_directory)
    checkpoint = f"{run_directory}/{LAST_CHECKPOINT}"
    resume_overrides = _replace_override(resume_overrides, "load_checkpoint", checkpoint)
    resume_command = shlex.join([*program, *flags, *resume_overrides])
    with _set_child_arguments([*flags, *overrides]):
        execute_run(config, _list_required_splits(config), run_directory, resume_command)


def _list_required_splits(config: DictConfig) -> list[str]:
    if (mode := str(config.mode)) not in _SPLITS_BY_MODE:
        raise ConfigError(f"There is no mode '{mode}'. {format_suggestion(mode, _SPLITS_BY_MODE)}")
    skips_validation = mode == "fit" and OmegaConf.select(config, "trainer.limit_val_batches") == 0
    return ["train"] if skips_validation else _SPLITS_BY_MODE[mode]


def _list_overrides() -> list[str]:
    """Return the unresolved overrides that compose this job alone."""
    hydra_config = HydraConfig.get()
    overrides: Any = OmegaConf.to_container(hydra_config.overrides)
    launch_key = re.compile(r"hydra[./](mode|run|sweep|sweeper|launcher)\b")
    lines = [line for line in overrides["task"] + overrides["hydra"] if not launch_key.match(_get_override_key(line))]
    return [*lines, "hydra.mode=RUN"] if hydra_config.mode == RunMode.MULTIRUN else lines


def _get_override_key(line: str) -> str:
    return line.lstrip("+").partition("=")[0]


def _replace_override(overrides: list[str], key: str, value: str) -> list[str]:
    line = normalize_override(f"{key}={quote_override_value(value)}")
    return [*(other for other in overrides if _get_override_key(other) != key), line]


@contextmanager
def _set_child_arguments(arguments: list[str]) -> Iterator[None]:
    """Lightning starts the other ranks with `sys.argv`, and appends `hydra.run.dir` in quotes without escaping it."""
    hydra_config: Any = HydraConfig.get()
    with read_write(hydra_config):
        hydra_config.run.dir = escape_interpolations(quote_override_value(hydra_config.runtime.output_dir)[1:-1])
    export_secrets()
    previous_argv, previous_environment = sys.argv, dict(os.environ)
    sys.argv = [sys.argv[0], *arguments]
    try:
        yield
    finally:
        sys.argv = previous_argv
        os.environ.clear()
        os.environ.update(previous_environment)
