import gc
import multiprocessing
import os
import select
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import torch

from ocldata import WebdatasetDataModule
from ocldata import transforms as T
from ocldata.errors import SampleError, WorkerError
from ocldata.execution.transfer import DeviceTransfer
from ocldata.transforms.normalize import NormalizedImageColumn
from tests.support.batches import assert_same, create_image, get_keys
from tests.support.tars import write_shards

BUILTIN_TRANSFORMS = {"a": T.RandomCrop(64), "b": T.RandomHorizontalFlip(), "c": T.Normalize()}


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path, [64, 64], lambda n: {"image.npy": create_image(n, 96, 96), "number.cls": n})


def create_loader(shards, function, **options):
    transforms = {"a": T.Map(function), **{f"b{key}": step for key, step in BUILTIN_TRANSFORMS.items()}}
    return WebdatasetDataModule(shards, None, None, 8, None, transforms, fields="number", **options).train_dataloader()


def add_process_id(sample):
    return {**sample, "pid": os.getpid(), "half": torch.full((5,), sample["number"], dtype=torch.bfloat16)}


def test_users_code_runs_in_processes_that_end_with_the_loader(shards):
    loader = create_loader(shards, add_process_id)
    batches = list(loader) + list(loader)
    pids = {pid for batch in batches for pid in batch["pid"].tolist()}
    assert len(pids) == 2 and os.getpid() not in pids
    assert all(torch.equal(batch["half"][:, 0].long(), batch["number"]) for batch in batches)
    del loader
    assert not any(map(psutil.pid_exists, pids))


def test_processes_end_once_the_cache_has_all_samples(shards):
    transforms = {"a": T.SimpleTransform({"image": np.flipud}, pure=True), "b": T.Normalize()}
    loader = WebdatasetDataModule(shards, shards, None, 2, None, transforms, shuffle_train=False).train_dataloader()
    first = list(loader)
    assert loader.pipeline.executor_kind == "processes" and (workers := multiprocessing.active_children())
    assert_same(list(loader), first)
    assert loader.pipeline.executor_kind != "processes" and sum(not worker.is_alive() for worker in workers) == 2


def test_a_lambda_cannot_be_sent_to_spawned_workers(shards, monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none=False: "spawn")
    with pytest.raises(WorkerError, match="cannot be sent to workers"):
        list(create_loader(shards, lambda sample: sample))


def test_lambdas_work_although_a_progress_bar_has_set_the_default_start_method(shards):
    previous = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("forkserver", force=True)
    try:
        batch = next(iter(create_loader(shards, lambda sample: sample | {"pid": os.getpid()})))
    finally:
        multiprocessing.set_start_method(previous, force=True)
    assert os.getpid() not in batch["pid"].tolist()


def test_a_killed_worker_is_an_error_and_the_next_epoch_works(shards, tmp_path):
    def die_once(sample):
        if sample["number"] == 77 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return sample

    loader = create_loader(shards, die_once)
    with pytest.raises(WorkerError, match="worker process died"):
        list(loader)
    assert len(set(get_keys(loader))) == 128


def test_a_worker_that_dies_during_a_training_step_does_not_interrupt_it(shards):
    batches = iter(create_loader(shards, add_process_id, global_batch_size=1))
    pid = int(next(batches)["pid"][0])
    os.kill(pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    with pytest.raises(WorkerError, match=f"worker process died.*{pid}"):
        list(batches)


def test_blocked_workers_exit_when_their_parent_is_killed(shards):
    def stall(sample):
        os.write(writer, b".")
        time.sleep(60)

    reader, writer = os.pipe()
    parent = multiprocessing.get_context("fork").Process(target=lambda: list(create_loader(shards, stall)))
    parent.start()
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        assert pipe.read(2) == b".."
        parent.kill()
        assert select.select([pipe], [], [], 30)[0] and not pipe.read()  # Every worker has closed its end.
    parent.join()


@pytest.mark.parametrize("workers", [0, 2])
def test_stop_iteration_in_users_code_is_an_error(shards, workers):
    with pytest.raises(SampleError, match=r"key '77': transform 'a': StopIteration .*test_executors.py"):
        list(create_loader(shards, lambda s: next(iter([s] * (s["number"] != 77))), num_workers=workers))


def test_a_batch_that_cannot_be_pickled_is_an_error(shards):
    with pytest.raises(WorkerError, match="cannot be sent back"):
        list(create_loader(shards, add_process_id, collate=lambda samples: threading.Lock()))


def test_workers_put_nothing_in_shared_memory(shards):
    def collate(samples):
        batch = torch.utils.data.default_collate(samples)
        return {**batch, "shared": batch["image"].is_shared()}

    batches = list(create_loader(shards, add_process_id, collate=collate))
    assert not any(batch["shared"] or batch["image"].is_shared() for batch in batches)


@pytest.mark.parametrize("function", [add_process_id, T.pure(lambda sample: sample)], ids=["processes", "threads"])
def test_abandoned_epochs_leak_no_resources(shards, function):
    def measure_usage():
        gc.collect()
        time.sleep(0.1)
        process = psutil.Process()
        return np.array(
            [
                process.memory_info().rss / 2**25,
                process.num_fds() / 4,
                threading.active_count() / 4,
                len(process.children()),
            ]
        )

    loader, reference = create_loader(shards, function), create_loader(shards, function, num_workers=0)
    assert get_keys(loader) == get_keys(reference)
    usages = []
    for _ in range(2):
        for _ in range(20):
            assert next(iter(loader))["__key__"] == next(iter(reference))["__key__"]
        usages.append(measure_usage())
    assert (usages[1] - usages[0] < 1).all()


def test_an_older_iterator_refuses_to_continue(shards):
    loader = WebdatasetDataModule(shards).train_dataloader()
    older = iter(loader)
    next(older), next(iter(loader))
    with pytest.raises(RuntimeError, match="newer iterator"):
        next(older)


STALLED_SCRIPT = """
import os, sys, time, ocldata
from ocldata.transforms import Map
def stall(sample):
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(600)
list(ocldata.WebdatasetDataModule(sys.argv[1], train_transforms={"a": Map(stall)}).train_dataloader())
"""


@pytest.mark.usefixtures("warm_subprocesses")
def test_ctrl_c_ends_busy_workers(shards):
    with subprocess.Popen(
        [sys.executable, "-c", STALLED_SCRIPT, shards], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as job:
        workers = [int(job.stdout.readline()) for _ in range(2)]
        job.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in job.communicate(timeout=60)[1]
    assert not any(map(psutil.pid_exists, workers))


@pytest.mark.parametrize("view", [lambda x: x[:1, 0], lambda x: x[0, 0], lambda x: x.T, lambda x: (x * 1j).conj()])
def test_any_tensor_view_is_returned_from_a_worker(shards, view):
    values = torch.arange(6.0).reshape(2, 3)
    transforms = {"a": T.Map(lambda batch: {"view": view(values)}, "number", batch_transform=True)}
    assert_same(
        next(iter(WebdatasetDataModule(shards, train_transforms=transforms).train_dataloader()))["view"], view(values)
    )


def test_a_loader_collected_in_its_own_thread_ends_its_workers(shards, monkeypatch):
    dropped, start = threading.Event(), DeviceTransfer.start

    def collect_and_start(self, batch):
        if batch["__key__"][0] != "0" and dropped.wait(10):
            gc.collect()
        return start(self, batch)

    monkeypatch.setattr(DeviceTransfer, "start", collect_and_start)
    monkeypatch.setattr("ocldata.execution.torchdata_adapter.ProcessPool.has_result", lambda _: True)  # Prefetch.
    reference_cycle = [iter(create_loader(shards, add_process_id, shuffle_train=False))]
    reference_cycle.append(reference_cycle)
    pid = int(next(reference_cycle[0])["pid"][0])
    del reference_cycle
    dropped.set()
    deadline = time.monotonic() + 20
    while psutil.pid_exists(pid) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not psutil.pid_exists(pid)


def test_a_slow_consumer_gets_intact_batches_from_processes(shards):
    expected = list(create_loader(shards, lambda sample: sample, num_workers=0))
    for workers in (1, 3):
        loader = create_loader(shards, lambda sample: sample, num_workers=workers)
        assert_same([time.sleep(0.01) or batch for batch in loader], expected)


def test_a_step_that_is_edited_between_epochs_reaches_the_processes(shards):
    transforms = {"a": T.Map(add_process_id), "b": (crop := T.RandomCrop(64))}
    loader = WebdatasetDataModule(shards, None, None, 8, None, transforms, fields="number").train_dataloader()
    pids = []
    for size in (64, 64, 16):
        crop.size = size, size
        batches = list(loader)
        assert {batch["image"].shape[1] for batch in batches} == {size}
        pids.append({pid for batch in batches for pid in batch["pid"].tolist()})
    assert pids[0] == pids[1] != pids[2]


def test_sums_of_floats_do_not_depend_on_the_number_of_workers(shards):
    def add_sum(sample):
        return sample | {"sum": torch.rand(2**17).sum()}

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert_same(*(list(create_loader(shards, add_sum, num_workers=workers)) for workers in (0, 1)))
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)


def test_workers_survive_a_ctrl_c_that_the_parent_catches(shards):
    loader = create_loader(shards, add_process_id)
    pids = {pid for batch in loader for pid in batch["pid"].tolist()}
    for pid in pids:
        os.kill(pid, signal.SIGINT)
    batches = list(loader)
    assert len(get_keys(batches)) == 128 and {pid for batch in batches for pid in batch["pid"].tolist()} == pids


def test_batches_filled_in_parallel_slices_are_the_same(shards, monkeypatch):
    def materialize(column, device, dtype=None):
        return column._materialize_with_torch(device)

    monkeypatch.setattr("ocldata.core.parallel._MIN_SLICE_BYTES", 1)
    monkeypatch.setattr(NormalizedImageColumn, "materialize", materialize)
    transforms = {**BUILTIN_TRANSFORMS, "a": T.RandomResizedCrop(40)}
    inline, threaded = (
        WebdatasetDataModule(shards, None, None, 21, None, transforms, None, n).train_dataloader() for n in (0, 15)
    )
    for _ in range(3):
        assert_same(list(threaded), list(inline))
