"""Comparing what loaders deliver."""

import numpy as np
import torch


def get_keys(batches):
    return [key for batch in batches for key in batch["__key__"]]


def assert_same(actual, expected):
    """Bit for bit, with the same types, through any nesting."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        assert_same([actual[name] for name in expected], list(expected.values()))
    elif isinstance(expected, list | tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
    else:
        assert actual == expected


def create_rank_loaders(monkeypatch, world_size, make_loader):
    """One loader per rank, each made under that rank's environment."""
    loaders = []
    for rank in range(world_size):
        with monkeypatch.context() as patch:
            patch.setenv("RANK", str(rank))
            patch.setenv("WORLD_SIZE", str(world_size))
            loaders.append(make_loader())
    return loaders


def concatenate_rank_batches(loaders):
    """The global batches of one epoch."""
    return [
        {
            name: torch.cat(values) if torch.is_tensor(values[0]) else sum(values, type(values[0])())
            for name in shares[0]
            for values in [[share[name] for share in shares]]
        }
        for shares in zip(*loaders, strict=True)
    ]


def create_image(number, height=24, width=32):
    return np.random.default_rng(number).integers(0, 256, (height, width, 3), np.uint8)
