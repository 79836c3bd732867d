"""Arguments shared by the commands that take a dataset config."""

import argparse
import re
import sys
from pathlib import Path

from ocldata.config import compose_datamodule
from ocldata.config.startup import freeze_gc_during_import
from ocldata.errors import ConfigError
from ocldata.options import SPLITS
lazy from ocldata.datasets.base import DataModule

DATASET_USAGE = "[--config-dir DIR] +dataset=NAME [OVERRIDES...]"

_CONFIG_ARGUMENT = re.compile(r"\+{0,2}(dataset|experiment)=|(--config-dir|-cd)($|=)")


def create_dataset_parser(command: str, usage: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"ocldata {command}", f"%(prog)s {usage}", description, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", metavar="DIR", help="a directory with your own dataset/NAME.yaml")
    parser.add_argument("--split", choices=SPLITS)
    parser.add_argument("positionals", nargs="*", help=argparse.SUPPRESS)
    return parser


def parse_source_arguments(parser: argparse.ArgumentParser, argv: list[str], path_kinds: str) -> argparse.Namespace:
    """Parse a command that takes either paths or a dataset config. `is_config` tells which."""
    parser.add_argument("--allow-pickle", action="store_true", help="decode pickles, which can run any code")
    options = parser.parse_intermixed_args(argv)
    options.is_config = any(map(_CONFIG_ARGUMENT.match, argv))
    if not options.is_config and (options.split or not options.positionals):
        parser.error("--split needs +dataset=NAME" if options.positionals else f"give {path_kinds} or +dataset=NAME")
    return options


def parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)


def build_datamodule(options: argparse.Namespace) -> DataModule:
    if str(Path.cwd()) not in sys.path:  # As with `python -m`, a `_target_` may be in the current directory.
        sys.path.append(str(Path.cwd()))
    with freeze_gc_during_import():
        datamodule = compose_datamodule(options.positionals, options.config_dir)
    if not isinstance(datamodule, DataModule):
        raise ConfigError(f"{type(datamodule).__name__} is not an ocldata datamodule, so it cannot be inspected.")
    return datamodule


def choose_split(options: argparse.Namespace, datamodule: DataModule) -> str:
    split = options.split or next(iter(datamodule.splits))
    datamodule.require_split(split)
    return split
