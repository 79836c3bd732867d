"""The command line: compose the config, then run it here, in a sweep, or through a launcher."""

import argparse
import functools
import logging
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hydra import version
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from ocldata.config.composer import Composer
from ocldata.config.credentials import export_secrets
from ocldata.config.hydra_adapter import Hydra, get_args_parser, iterate_sweep_jobs
from ocldata.config.overrides import GROUPS, normalize_override
from ocldata.config.search_path import ROOT_CONFIG
from ocldata.errors import ConfigError, exit_on_user_error, import_extra, is_traceback_requested
from ocldata.io.redaction import redact_urls
from ocldata.train import demo
from ocldata.train.demo_model import list_model_overrides
from ocldata.train.job import check_job_config, is_first_process, run_job
from ocldata.train.saved_config import apply_saved_config


class _TrainComposer(Composer):
    """Also selects the demo when there is no data, and names the job, and so its directory, after the dataset."""

    def prepare_overrides(self, config: DictConfig, overrides: list[Override]) -> None:
        apply_saved_config(config, overrides, self._chosen_groups)
        super().prepare_overrides(config, overrides)

    def load_configuration(
        self, config_name: str | None, overrides: list[str], run_mode: RunMode, *args: Any, **kwargs: Any
    ) -> DictConfig:
        if "trainer=slurm" in [line.lstrip("+") for line in overrides]:
            import_extra("hydra_plugins.hydra_submitit_launcher", "slurm")
        assignments = (line.lstrip("+").partition("=") for line in overrides)
        self._chosen_groups = {key for key, _, value in assignments if key in GROUPS and not value.startswith("{")}
        if config_name != ROOT_CONFIG:  # The user's own root config is complete.
            self._chosen_groups.add("dataset")
        config = super().load_configuration(config_name, overrides, run_mode, *args, **kwargs)
        if run_mode == RunMode.RUN and (demo_overrides := demo.list_overrides(config)):
            if config_name == ROOT_CONFIG:
                demo_overrides += list_model_overrides(config, overrides)
            config = super().load_configuration(config_name, [*demo_overrides, *overrides], run_mode, *args, **kwargs)
        if config.hydra.job.name == "train":
            choices = config.hydra.runtime.choices
            default_name = config.mode if config.get("mode") in ("validate", "test", "predict") else "train"
            name = choices.get("experiment") or choices.get("dataset") or default_name
            config.hydra.job.name = str(name).replace("/", "_") + ("_demo" if demo.is_demo(config) else "")
        if config.hydra.output_subdir == ".hydra":  # Hydra would overwrite the saved config before it is compared.
            config.hydra.output_subdir = None
        return config


def main(argv: Sequence[str] | None = None) -> None:
    """Run `python -m ocldata.train` with the arguments `argv`, by default those of this process."""
    program = [sys.executable, "-m", "ocldata.train"]
    if argv is None:  # The user's script may register dataset kinds before it calls this.
        program = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    parser = get_args_parser()
    options = parser.parse_intermixed_args(argv)
    logging.basicConfig(format="%(message)s")
    version.setbase("1.3")
    with exit_on_user_error():
        hydra = Hydra("train", _TrainComposer(options.config_dir or options.config_path))
        GlobalHydra.instance().initialize(hydra)
        try:
            _dispatch_command(hydra, parser, options, program)
        except (HydraException, OmegaConfBaseException) as error:
            raise ConfigError(redact_urls(str(error).splitlines()[0])) from None
        except OSError as error:
            if error.filename is None or is_traceback_requested():
                raise
            raise ConfigError(redact_urls(f"{error.filename}: {error.strerror}.")) from None
        finally:
            GlobalHydra.instance().clear()


def _dispatch_command(
    hydra: Any, parser: argparse.ArgumentParser, options: argparse.Namespace, program: list[str]
) -> None:
    name, overrides = options.config_name or ROOT_CONFIG, options.overrides
    if options.help or options.hydra_help:
        (hydra.app_help if options.help else hydra.hydra_help)(name, parser, options)
    elif options.cfg:
        hydra.show_cfg(name, overrides, options.cfg, options.package, options.resolve)
    elif options.info:
        hydra.show_info(options.info, name, overrides)
    elif options.shell_completion:
        hydra.shell_completion(name, overrides)
    else:
        flags = [f"--config-name={name}"] if options.config_name else []
        if directory := options.config_dir or options.config_path:
            flags.append(f"--config-dir={Path(directory).expanduser().absolute()}")
        _launch_jobs(hydra, name, overrides, functools.partial(run_job, program, flags), options.multirun)


def _launch_jobs(hydra: Any, name: str, lines: list[str], job: Callable[[DictConfig], None], is_sweep: bool) -> None:
    overrides = [normalize_override(line) for line in lines]
    export_secrets()
    if not is_sweep:
        config = hydra.compose_config(name, overrides, RunMode.RUN)
        check_job_config(config)
    if is_sweep or config.hydra.mode == RunMode.MULTIRUN:
        _launch_sweep(hydra, name, [*overrides, "hydra.mode=MULTIRUN"], job)
    elif is_first_process():
        hydra.run(name, exit_on_user_error()(job), overrides)  # Otherwise Hydra would print the overrides first.
    else:
        _join_job(job, config, Path(config.hydra.run.dir))


def _launch_sweep(hydra: Any, name: str, overrides: list[str], job: Callable[[DictConfig], None]) -> None:
    config = hydra.compose_config(name, overrides, RunMode.MULTIRUN)
    if is_first_process():
        if config.hydra.launcher._target_.endswith(".SlurmLauncher") and not shutil.which("srun"):
            raise ConfigError("This machine has no srun. Submit SLURM jobs from a login node of the cluster.")
        hydra.multirun(name, job, overrides)
    elif config.hydra.sweeper._target_.endswith(".BasicSweeper"):
        for job_config in iterate_sweep_jobs(hydra.config_loader, config):
            _join_job(job, job_config, Path(job_config.hydra.sweep.dir, str(job_config.hydra.sweep.subdir)))
    else:
        raise ConfigError("Under torchrun or srun, --multirun needs hydra/sweeper=basic: each rank lists the jobs.")


def _join_job(job: Callable[[DictConfig], None], config: DictConfig, output_directory: Path) -> None:
    """Run a job on a rank other than the first, which creates the directory and broadcasts the checkpoint paths."""
    config.hydra.runtime.output_dir = str(output_directory.absolute())
    HydraConfig.instance().set_config(config)
    job(config)
