"""Run `ocldata` commands in this process, on dataset configs written for the test."""

import re

from omegaconf import OmegaConf

from ocldata.cli import main


def create_step_config(name, **arguments):
    return {"_target_": name if "." in name else f"ocldata.transforms.{name}", **arguments}


def write_config(directory, name="mine", defaults=("base_webdataset",), **keys):
    """Write a dataset config, and return the arguments that choose it."""
    (directory / "conf/dataset").mkdir(parents=True, exist_ok=True)
    config = {"defaults": [*defaults, "_self_"], "num_workers": 0, **keys}
    OmegaConf.save(config, directory / f"conf/dataset/{name}.yaml")
    return ["--config-dir", directory / "conf", f"+dataset={name}"]


def write_mixture(directory, names, **keys):
    return write_config(directory, "both", ["base_mixed", *(f"{name}@datasets.{name}" for name in names)], **keys)


def run_command(capsys, *arguments):
    capsys.readouterr()
    main(list(map(str, arguments)))
    return capsys.readouterr().out


def split_rows(output):
    """Each line as its columns."""
    return [re.split(r" {2,}", line.strip()) for line in output.splitlines()]
