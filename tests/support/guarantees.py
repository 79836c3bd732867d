"""Runs every scenario in tests/guarantees/scenario_*.py on two gloo ranks, and kills them in the second epoch.

A scenario module has `write_data(directory)` and any number of `create_NAME(directory, **options)`, which return a
datamodule. The options are `global_batch_size`, `num_workers` and `seed`.
"""

import importlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import xxhash

ROOT = Path(__file__).parents[2]
WORLD_SIZE, GLOBAL_BATCH_SIZE, STEPS_BEFORE_KILL = 2, 4, 2


def import_scenario_modules():
    paths = sorted((ROOT / "tests" / "guarantees").glob("scenario_*.py"))
    return {
        path.stem.removeprefix("scenario_"): importlib.import_module(f"tests.guarantees.{path.stem}") for path in paths
    }


def find_scenarios():
    """Map `MODULE-NAME` to its function."""
    return {
        f"{module_name}-{name.removeprefix('create_')}": function
        for module_name, module in import_scenario_modules().items()
        for name, function in vars(module).items()
        if name.startswith("create_") and function.__module__ == module.__name__
    }


def create_datamodule(name, directory, num_workers):
    options = {"global_batch_size": GLOBAL_BATCH_SIZE, "num_workers": num_workers, "seed": 3}
    return find_scenarios()[name](directory / "data" / name.partition("-")[0], **options)


def describe_value(value):
    """Zeros are ignored, because the amount of padding depends on the other samples of the rank."""
    if not torch.is_tensor(value):
        return repr(value)
    array = np.atleast_1d((value.float() if value.dtype == torch.bfloat16 else value).numpy())
    return f"{value.dtype} {xxhash.xxh64_hexdigest(np.argwhere(array).tobytes() + array[array != 0].tobytes())}"


def describe_samples(batch):
    """Return a JSON value for each sample of a batch."""
    columns = {
        field: describe_samples(values) if isinstance(values, dict) else list(map(describe_value, values))
        for field, values in batch.items()
        if field != "batch_size"
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def record_epoch(loader):
    return {"length": len(loader), "batches": list(map(describe_samples, loader))}


def record_first_epochs(datamodule):
    """Return the training loader, and the first epoch of each split."""
    loader = datamodule.train_dataloader()
    results = {"train": record_epoch(loader)}
    if "val" in datamodule.splits:
        with closing(datamodule.val_dataloader()) as val_loader:
            results["val"] = record_epoch(val_loader)
    return loader, results


def record_until_kill(name, directory):
    datamodule = create_datamodule(name, directory, num_workers=2)
    loader, results = record_first_epochs(datamodule)
    iterator = iter(loader)
    results["interrupted"] = list(map(describe_samples, islice(iterator, STEPS_BEFORE_KILL)))
    return iterator, results | {"state": datamodule.state_dict()}


def run_rank(rank, directory, names):
    dist.init_process_group("gloo", f"file://{directory / 'store'}", rank=rank, world_size=WORLD_SIZE)
    results, open_iterators = {}, {}
    for name in names:
        try:
            open_iterators[name], results[name] = record_until_kill(name, directory)
        except Exception:  # It fails that scenario's tests alone.
            results[name] = {"error": traceback.format_exc()}
    (directory / f"rank{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    os.killpg(0, signal.SIGKILL)  # The launcher, the ranks and their workers, which `launch_ranks` put in one session.


def launch_ranks(executable, directory, names):
    """Write the data and run the ranks. Return each rank's results by scenario."""
    for module_name, module in import_scenario_modules().items():
        if any(name.startswith(f"{module_name}-") for name in names):
            (directory / "data" / module_name).mkdir(parents=True)
            module.write_data(directory / "data" / module_name)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("OCLDATA_", "PL_"))}
    environment |= {"OCLDATA_CACHE": str(directory / "cache"), "OMP_NUM_THREADS": "1"}
    environment["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    command = [executable, "-m", __name__, directory, *names]
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True) as process:
        try:
            assert process.wait() == -signal.SIGKILL
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
    return [json.loads((directory / f"rank{rank}.json").read_text()) for rank in range(WORLD_SIZE)]


if __name__ == "__main__":
    assert os.getpgrp() == os.getpid(), "run_rank kills its process group, so use launch_ranks"
    find_scenarios()  # Imported once, before the fork.
    ranks = [
        multiprocessing.get_context("fork").Process(target=run_rank, args=(rank, Path(sys.argv[1]), sys.argv[2:]))
        for rank in range(WORLD_SIZE)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
