"""The resizing kernel is written in LLVM's vector types, and must not depend on this machine's processor."""

import os
import subprocess
import sys

import llvmlite.binding as llvm
import numpy as np
import pytest

from ocldata.kernels import antialias

# The file is loaded alone, so that the rest of the package is not compiled anew.
SCRIPT = """
import importlib.util, sys
from pathlib import Path
import numpy as np

spec = importlib.util.spec_from_file_location("antialias", sys.argv[1])
sys.modules["antialias"] = module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
target = np.empty((2, 29, 90, 3), np.uint8)
module.resize_antialiased(np.load("frames.npy"), target, 29, 90, 0, 0, True, False)
np.save("resized.npy", target)
Path("kernel.ll").write_text(*module.resize_antialiased.inspect_llvm().values())
"""
FRAMES = np.random.default_rng(0).integers(0, 256, (2, 97, 61, 3), np.uint8)


@pytest.fixture(scope="module")
def generic(tmp_path_factory):
    directory = tmp_path_factory.mktemp("generic")
    np.save(directory / "frames.npy", FRAMES)
    settings = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(directory)}
    subprocess.run(
        [sys.executable, "-c", SCRIPT, antialias.__file__], cwd=directory, env=os.environ | settings, check=True
    )
    return directory


def test_a_processor_without_extensions_gives_the_same_pixels(generic):
    expected = np.empty((2, 29, 90, 3), np.uint8)
    antialias.resize_antialiased(FRAMES, expected, 29, 90, 0, 0, True, False)
    np.testing.assert_array_equal(np.load(generic / "resized.npy"), expected)


def test_the_kernel_compiles_for_arm(generic):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # The x86 back end has already rewritten numba's reference counting. Any other x86 call would be ours.
    code = (generic / "kernel.ll").read_text().replace("@llvm.x86.atomic.", "@numba.atomic.").replace(" immarg", "")
    assert "@llvm.x86." not in code
    module = llvm.parse_assembly(code)
    try:
        machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine()
    except RuntimeError:
        pytest.skip("this llvmlite has no ARM back end")
    module.triple, module.data_layout = "aarch64-unknown-linux-gnu", str(machine.target_data)
    assert "prfm" in machine.emit_assembly(module)
