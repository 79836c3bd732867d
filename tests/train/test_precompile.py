"""Kernels are compiled in parallel when numba's cache lacks them."""

import os
import subprocess
import sys
from itertools import combinations

import pytest

from ocldata.train import precompile

LIST_KERNEL_MODULES = """
import importlib, sys, numba.extending
for name in sys.argv[1:]:
    importlib.import_module(name)
modules = [module for name, module in sys.modules.items() if name.startswith("ocldata")]
values = [value for module in modules for value in vars(module).values()]
print(*{value.__module__ for value in values if numba.extending.is_jitted(value) and value.signatures})
"""


@pytest.mark.parametrize("is_needed", [True, False])
def test_subprocesses_finish_first_and_may_fail(is_needed, tmp_path, monkeypatch, capfd):
    (tmp_path / "writes_marker.py").write_text("open(__file__ + '.marker', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 2)
    monkeypatch.setattr(precompile, "needs_compilation", lambda: is_needed)
    monkeypatch.setattr(precompile, "SUBPROCESS_MODULES", [["writes_marker"], ["missing_module"]])
    precompile.precompile_kernels()
    assert (tmp_path / "writes_marker.py.marker").exists() == is_needed
    assert [line.split()[0] for line in capfd.readouterr().err.splitlines()] == ["Compiling"] * is_needed


def test_groups_compile_different_kernels():
    groups = []
    for modules in (precompile.LOCAL_MODULES, *precompile.SUBPROCESS_MODULES):
        command = [sys.executable, "-c", LIST_KERNEL_MODULES, *(name for name in modules if name.startswith("ocldata"))]
        groups.append(set(subprocess.check_output(command, text=True).split()) - set(precompile.SHARED_MODULES))
    assert all(groups)
    assert not any(first & second for first, second in combinations(groups, 2))
