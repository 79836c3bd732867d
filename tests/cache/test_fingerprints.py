import re
import sys
import threading
from types import ModuleType
from unittest import mock

import numpy as np
import pytest

from ocldata.cache.fingerprints import compute_fingerprint, compute_state_digest


def test_a_fingerprint_follows_code_globals_and_attributes():
    def hash_source(source):
        exec(source, scope := {"__name__": "users_module", "np": np})
        return compute_fingerprint(scope["step"])

    sources = [
        "def step(x): return x + 1",
        "def step(x): return x + 2",
        "def step(x, k=1): return x + k",
        "def step(x, k=2): return x + k",
        "K = np.ones(2000)\ndef step(x): return [x * K for _ in x]",
        "K = np.ones(2000); K[999] = 2\ndef step(x): return [x * K for _ in x]",
        "def inner(x): return x\ndef step(x): return inner(x)",
        "def inner(x): return -x\ndef step(x): return inner(x)",
        "class Step:\n def __call__(self, x): return x\nstep = Step()",
        "class Step:\n def __call__(self, x): return -x\nstep = Step()",
        "class Step:\n def __call__(self, x): return -x\nstep = Step(); step.k = 1",
        "import abc\nclass Step(abc.ABC):\n k: NotImported = 1\n def __call__(self, x): return x[:2]\nstep = Step()",
        "import abc\nclass Step(abc.ABC):\n k: NotImported = 1\n def __call__(self, x): return x[:3]\nstep = Step()",
        "import dataclasses\n@dataclasses.dataclass\nclass Step:\n k: NotImported = 1\nstep = Step()",
        "import dataclasses\n@dataclasses.dataclass\nclass Step:\n k: NotImported = 1\nstep = Step(2)",
    ]
    digests = list(map(hash_source, sources))
    assert None not in digests and len(set(digests)) == len(sources) and digests == list(map(hash_source, sources))
    assert hash_source("import threading\nLOCK = threading.Lock()\ndef step(x): return LOCK") is None


def test_a_fingerprint_follows_names_through_users_modules():
    project = ModuleType("project")
    project.settings = ModuleType("project.settings")
    project.settings.project = project
    exec("def step(x): return x * project.settings.SCALE", scope := {"project": project})
    digests = []
    for project.settings.SCALE in (1, 2, 1):
        digests.append(compute_fingerprint(scope["step"]))
    assert digests[0] == digests[2] != digests[1] and None not in digests


@pytest.mark.parametrize(
    ("imports", "scale"),
    [
        ("lazy import lazy_project.settings", "lazy_project.settings.SCALE"),
        ("lazy from lazy_project.settings import SCALE", "SCALE"),
        ("import lazy_project.forward", "lazy_project.forward.SCALE"),
    ],
)
def test_a_fingerprint_follows_lazy_imports(tmp_path, monkeypatch, imports, scale):
    (project := tmp_path / "lazy_project").mkdir()
    (project / "__init__.py").touch()
    (project / "forward.py").write_text("lazy from lazy_project.settings import SCALE")
    monkeypatch.syspath_prepend(tmp_path)
    digests = []
    for value in (1, 20):
        (project / "settings.py").write_text(f"SCALE = {value}")
        with mock.patch.dict(sys.modules):
            exec(f"{imports}\ndef step(x): return x * {scale}", scope := {"__name__": "users_module"})
            digests.append(compute_fingerprint(scope["step"]))
            assert scope["step"](1) == value and compute_fingerprint(scope["step"]) == digests[-1]
    assert digests[0] != digests[1] and None not in digests


def test_a_fingerprint_tolerates_unresolvable_names(tmp_path, monkeypatch):
    (tmp_path / "lacks_a_library.py").write_text("raise OSError('no such .so')")
    monkeypatch.syspath_prepend(tmp_path)
    scope = {"settings": ModuleType("settings")}
    exec("lazy import lacks_a_library\ndef step(x): return x.copy() * settings.SCALE or lacks_a_library", scope)
    digests = []
    for scale in (1, 2, 1):
        scope["settings"].__getattr__ = {"SCALE": scale}.__getitem__
        digests.append(compute_fingerprint(scope["step"]))
    assert digests[0] == digests[2] != digests[1] and None not in digests


def test_digests_distinguish_values_and_library_code():
    values = [1, 1.0, True, "1", b"1", None, [], {}, (), [[], 1, [2]], [[[]], 1, 2], np.ones(1), np.zeros(1)]
    values += [np.sin, np.cos, np.stack, np.vstack, np.float16, np.float32, np, sys, re.compile("a"), re.compile("b")]
    assert len(set(map(compute_fingerprint, values)) - {None}) == len(values)
    values += [threading.Lock(), threading.Lock(), np.frompyfunc(abs, 1, 1)]
    assert compute_fingerprint(values[-1]) is None
    digests = list(map(compute_state_digest, values))
    assert len(set(digests)) == len(values) and digests == list(map(compute_state_digest, values))


@pytest.mark.parametrize("dtype", [np.int64, np.float32, str])
def test_a_large_set_of_numpy_scalars_has_a_stable_state_digest(dtype, monkeypatch):
    monkeypatch.setattr("ocldata.cache.fingerprints.MAX_REFERENCES", 100)
    first, same, other = (compute_state_digest(set(np.arange(start, start + 300).astype(dtype))) for start in (0, 0, 1))
    assert first == same != other
