"""Read shards whose samples have a field `number`."""

import multiprocessing
import os

import numpy as np

from tests.support.tars import read_all


def read_numbers(source, rows=None):
    samples = read_all(source) if rows is None else source.read(np.array(rows), source.fields)
    return [sample["number"] for sample in samples]


def start_forked_check(check):
    """A process that exits with status 0 if `check()` is true."""
    process = multiprocessing.get_context("fork").Process(target=lambda: os._exit(not check()))
    process.start()
    return process
