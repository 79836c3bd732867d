import atexit
import gc
import multiprocessing.spawn
import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.warm_python import start_server

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
# Read when torch is imported. By default its idle threads spin, on the cores that other tests and ranks need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Exclude the imported libraries from garbage collection, which takes 0.5 s a pass with them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Otherwise triton reports its objects as leaks.


@pytest.fixture(scope="session")
def cache_parent(tmp_path_factory):
    """Each call of `mktemp` lists all earlier directories, so the tests' caches share one."""
    return tmp_path_factory.mktemp("caches")


@pytest.fixture(autouse=True)
def cache_dir(cache_parent, monkeypatch):
    """Give each test an empty cache, and none of the developer's data or credentials."""
    for name in list(os.environ):
        if name.startswith(("OCLDATA_", "AWS_", "PL_")) or name in ("DATASET_PREFIX", "RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)
    directory = Path(tempfile.mkdtemp(dir=cache_parent))
    monkeypatch.setenv("OCLDATA_CACHE", str(directory))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "testing")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
    return directory


@pytest.fixture(autouse=True)
def default_sigint_handler():
    """A background job starts with SIGINT ignored, and its subprocesses would inherit that."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.fixture(scope="session")
def warm_python():
    """The path of a Python executable whose processes start with torch imported."""
    with start_server() as executable:
        yield executable


@pytest.fixture
def warm_subprocesses(warm_python, monkeypatch):
    """Make `warm_python` the executable of the test and of the libraries that start processes for it."""
    previous_executable = multiprocessing.spawn.get_executable()
    monkeypatch.setattr(sys, "executable", warm_python)
    multiprocessing.spawn.set_executable(warm_python)
    yield
    multiprocessing.spawn.set_executable(previous_executable)


@pytest.fixture(scope="session")
def shared_data():
    """Real samples, which are kept beside the checkout because their terms keep them out of it."""
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the real samples are not beside the checkout")
    return directory
