"""Every table runs, on tiny inputs and in this process. No test asserts a speed."""

import io
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from types import SimpleNamespace

import pytest
import torch

from examples.benchmarks import harness
from examples.benchmarks.__main__ import TABLES, main

TINY = "--samples 4 --batch-size 2 --workers 1 --rounds 1 --seconds 0"
# Each table's further arguments, and its number of rows.
CASES = {
    "loaders": ("--only clevr_masks,movi_frames,tokens", 3),
    "recipes": ("--only multi_crop,rand_augment", 2),
    "decoding": ("", 1),
    "cold_storage": ("--only tokens", 4),
    "cache_budget": ("--only coco", 3),
    "remote": ("--only tokens", 4),
    "startup": ("", 1),
    "directory": ("", 2),
    "many_files": ("", 1),
    "torch_dataset": ("--samples 2 --batch-size 1", 5),
    "arrow_tables": ("", 2),
    "joins": ("", 6),
    "features": ("", 3),
    "padding": ("", 3),
    "point_clouds": ("--samples 1", 2),
    "video": ("--only 128 --samples 1", 1),
    "gil": ("--only jitter", 1),
    "revisions": ("--only tokens --baseline .", 1),
    "gpu": ("--only coco_deit", 5),
}


def run_in_process(option, target, *arguments):
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as output:
        patch.setattr(sys, "argv", [target, *arguments])
        patch.delenv("NUMBA_CACHE_DIR", raising=False)
        runpy.run_module(target, run_name="__main__") if option == "-m" else exec(target, {})
    return output.getvalue()


@pytest.fixture
def run_table(monkeypatch, capsys):
    """Returns the cells of the table's rows, without those of its headers."""

    def run(arguments):
        main([*TINY.split(), *arguments.split()])
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
        headers = {index + offset for index, line in enumerate(lines) if line.startswith("|-") for offset in (-1, 0)}
        return [line[2:-2].split(" | ") for index, line in enumerate(lines) if index not in headers]

    monkeypatch.chdir(harness.PROJECT_ROOT)
    monkeypatch.setattr(harness, "run_python", run_in_process)
    monkeypatch.setattr(harness, "gc", SimpleNamespace(collect=lambda: None))  # Each would take 0.2 s.
    monkeypatch.setattr("examples.benchmarks.revisions.start_process", lambda _: ThreadPoolExecutor(1))
    monkeypatch.setattr("examples.benchmarks.gpu.WORKER_COUNTS", [1])
    thread_count = torch.get_num_threads()
    yield run
    torch.set_num_threads(thread_count)  # Not patched out: a forked worker that keeps OpenMP's threads deadlocks.


@pytest.mark.parametrize("table", TABLES)
def test_table_has_every_row(run_table, table, monkeypatch):
    if table != "remote":  # Forking this large process would take most of the time.
        monkeypatch.setattr(harness.Options, "peer_batching", property(lambda self: self.batching | {"num_workers": 0}))
    arguments, row_count = CASES[table]
    try:
        rows = run_table(f"{table} {arguments}")
    except SystemExit as error:
        if table != "gil":
            raise
        pytest.skip(f"this process cannot be traced: {error}")
    assert len(rows) == row_count + (table == "gpu" and torch.cuda.is_available())
    assert not {"nan", "inf"} & {cell for row in rows for cell in row}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("loader", "unknown table 'loader'"),
        ("revisions", "needs --baseline"),
        ("loaders --rounds 0", "--rounds must be at least 1"),
        ("loaders --only cocoa", "no row 'cocoa'"),
        ("decoding --data tests", "no shards in coco2017/train"),
    ],
)
def test_invalid_arguments_are_reported(run_table, capsys, arguments, message):
    with pytest.raises(SystemExit) as raised:
        run_table(arguments)
    assert message in f"{raised.value} {capsys.readouterr().err}"


def test_rows_are_markdown_with_three_significant_digits(capsys):
    harness.print_rows([{"Name": "a", "Rate": 12_345}, {"Name": "b", "Rate": 0.5}, {"Share": 99.96}])
    expected = "\n| Name | Rate |\n|---|--:|\n| a | 12,300 |\n| b | 0.500 |\n\n| Share |\n|--:|\n| 100 |\n"
    assert capsys.readouterr().out == expected
