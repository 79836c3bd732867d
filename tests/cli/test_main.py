"""What all `ocldata` commands share."""

import os
import subprocess
import sys

import pytest

from ocldata.cli import main
from ocldata.prepare.catalog import RECIPES

ALL_HELP = """
import contextlib, sys
from ocldata.cli import COMMANDS, main
for command in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
print(sorted({"torch", "numba", "numpy", "fsspec"} & set(sys.modules)))
"""


def test_help_imports_nothing_heavy():
    assert subprocess.check_output([sys.executable, "-c", ALL_HELP], text=True).splitlines()[-1] == "[]"


def test_help_lists_all_that_can_be_prepared(capsys):
    with pytest.raises(SystemExit):
        main(["prepare", "--help"])
    assert f"NAME {', '.join(recipe.name for recipe in RECIPES)};" in " ".join(capsys.readouterr().out.split())


def test_a_broken_pipe_exits_without_a_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    result = subprocess.run([sys.executable, "-m", "ocldata", "cache"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (result.returncode, result.stderr) == (141, b"")
