"""The `ocldata` command. Each subcommand is a module here with a `main(argv)`, imported only when it runs."""

import argparse
import importlib
import logging
import os
import signal
import sys
from contextlib import redirect_stdout
from typing import Any

from ocldata.errors import exit_on_user_error
from ocldata.terminal import EscapingWriter

COMMANDS = {
    "prepare": "download or convert a dataset into shards",
    "index": "write index files to publish beside shards",
    "inspect": "show the counts, fields and transforms of shards or a dataset",
    "preview": "draw what the model will get",
    "verify": "decode every sample and list the bad ones",
    "bench": "time a dataset's first and later epochs, stage by stage",
    "cache": "list or clear the cache",
}


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="ocldata", epilog="To train: python -m ocldata.train +dataset=NAME")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command
    logging.basicConfig(format="%(message)s")
    # Reports quote field names, keys and paths. Help quotes none, and argparse may color it.
    stdout: Any = sys.stdout if {"-h", "--help"} & set(argv) else EscapingWriter(sys.stdout)
    with exit_on_user_error(), redirect_stdout(stdout):
        try:
            importlib.import_module(f"ocldata.cli.{command}").main(argv[1:])
            sys.stdout.flush()
        except BrokenPipeError:  # As in `ocldata inspect ... | head`.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(128 + signal.SIGPIPE)
