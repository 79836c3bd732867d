"""The resolvers."""

import pickle
import subprocess
import sys
import textwrap

from omegaconf import OmegaConf


def test_import_registers_resolvers_without_importing_torch():
    code = """
        import sys, omegaconf, ocldata
        assert omegaconf.OmegaConf.create({"f": "${lambda_fn:'lambda x: x + 1'}"}).f(1) == 2
        print(sorted({"torch", "numba", "numpy", "pytorch_lightning"} & set(sys.modules)))
    """
    assert subprocess.check_output([sys.executable, "-c", textwrap.dedent(code)], text=True).strip() == "[]"


def test_resolvers():
    node = OmegaConf.create(
        {"f": "${lambda_fn:'lambda a, b: {a: b}'}", "m": "${torchvision_interpolation_mode:BICUBIC}"}
    )
    copy = pickle.loads(pickle.dumps(node.f))
    assert copy(1, 2) == {1: 2} and copy.source == "lambda a, b: {a: b}"
    assert node.m.value == "bicubic"
