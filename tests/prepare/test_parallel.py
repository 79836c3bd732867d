import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from ocldata.errors import DataError, WorkerError
from ocldata.prepare import parallel
from ocldata.prepare.run import prepare_dataset
from tests.support.prepared import (
    create_zip,
    generate_noise,
    read_shard_bytes,
    read_split,
)
from tests.support.tars import encode, write_tar

NUMBERS = [("train", number) for number in range(400)]


NEEDS_FORK = pytest.mark.skipif(sys.platform != "linux", reason="processes are used on Linux only")


@pytest.mark.parametrize("holds_gil", [False, pytest.param(True, marks=NEEDS_FORK)])
@pytest.mark.parametrize("kind", [list, iter])
def test_order_is_preserved_when_sizes_vary(holds_gil, kind):
    sizes = [1] * 350 + [2**18] * 50

    def convert(number):
        return {"__key__": number, "data": bytes(sizes[number])}

    results = parallel.pack_in_order(convert, kind(NUMBERS), 3, holds_gil=holds_gil)
    assert [(int(sample.key), sample.size) for _, sample in results] == list(enumerate(sizes))


@pytest.mark.parametrize("name", ["in.zip", "in.tar", "in.tgz"])
def test_workers_read_one_archive_concurrently(tmp_path, name):
    files = {f"train/{number}.npy": encode(".npy", generate_noise(number, 3000)) for number in range(300)}
    if name == "in.zip":
        (tmp_path / name).write_bytes(create_zip(files))
    else:
        write_tar(tmp_path / name, list(files.items()), mode="w:gz" if name == "in.tgz" else "w")
    for workers in (0, 4):
        prepare_dataset("folder", tmp_path / str(workers), source=tmp_path / name, workers=workers)
    assert read_shard_bytes(tmp_path / "0") == read_shard_bytes(tmp_path / "4")
    samples = read_split(tmp_path / "4/folder/train") | read_split(tmp_path / "4/folder/val")
    assert {f"{key}.npy": encode(".npy", sample["array"]) for key, sample in samples.items()} == files


@NEEDS_FORK
@pytest.mark.parametrize(
    ("error", "message"), [(DataError, "'v1.9' cannot be a key"), (WorkerError, "worker process died")]
)
def test_worker_error_propagates_and_leaves_no_process(error, message):
    def convert(number):
        if number == 300 and error is WorkerError:
            os.kill(os.getpid(), signal.SIGKILL)
        return {"__key__": "v1.9" if number == 300 else number, "a.cls": 1}

    before = set(psutil.Process().children())
    with pytest.raises(error, match=message):
        list(parallel.pack_in_order(convert, NUMBERS, 2, holds_gil=True))
    assert set(psutil.Process().children()) <= before


@NEEDS_FORK
def test_worker_killed_during_result_transfer_is_reported():
    script = """
import os, signal, threading, time, psutil
from ocldata.prepare import parallel
parallel._THREADED_ITEM_COUNT = 1

def die_while_writing(process, written):
    while process.io_counters().write_count == written:
        time.sleep(0)
    os.kill(os.getpid(), signal.SIGKILL)

def convert(number):
    if number == 1:
        process = psutil.Process()
        threading.Thread(target=die_while_writing, args=(process, process.io_counters().write_count)).start()
    return {"__key__": number, "data": bytes(2**24)}

for _ in parallel.pack_in_order(convert, [("train", number) for number in range(100)], 2, holds_gil=True):
    pass
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60, check=False)
    assert "died" in result.stderr or "is killed by signal" in result.stderr


@NEEDS_FORK
def test_second_sigint_does_not_hang():
    script = """
import os, signal, sys, time
from ocldata.prepare import parallel
parallel._THREADED_ITEM_COUNT = 1

def convert(number):
    for _ in range(2 * (number == 1)):
        time.sleep(0.1)
        os.kill(os.getppid(), signal.SIGINT)
    time.sleep(0.1 * (number == 1))
    return {"__key__": number, "a.cls": 1}

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    list(parallel.pack_in_order(convert, [("train", number) for number in range(100)], 2, holds_gil=True))
except KeyboardInterrupt:
    sys.exit(130)
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60, check=False).returncode == 130


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@NEEDS_FORK
def test_workers_exit_when_parent_is_killed(tmp_path):
    script = "import ocldata.cli, ocldata.prepare.parallel as p; p._THREADED_ITEM_COUNT = 1; ocldata.cli.main()"
    arguments = ["prepare", "scenes", "--output", tmp_path, "--workers", "2"]
    with psutil.Popen([sys.executable, "-c", script, *arguments], stderr=subprocess.DEVNULL) as command:
        while len(workers := command.children()) < 2:
            assert command.poll() is None
            time.sleep(0.01)
        command.kill()
    deadline = time.monotonic() + 30
    while any(map(is_running, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.01)
