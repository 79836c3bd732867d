"""Randomness that belongs to a sample and not to the process that happens to load it."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import xxhash
from numba import uint64

from ocldata.core.jit import kernel, readonly

GLOBAL_GENERATORS = (random.random.__self__, np.random.normal.__self__, torch.default_generator)  # type: ignore[attr-defined]


@lru_cache(maxsize=1024)
def derive_stream_key(seed: int, epoch: int, purpose: str) -> np.uint64:
    """The key of one independent stream. Checkpoints rely on it, so it never changes between releases."""
    entropy = np.array([seed % 2**64, epoch, xxhash.xxh64_intdigest(purpose.encode())], np.uint64)
    return np.random.SeedSequence(entropy.view(np.uint32)).generate_state(1, np.uint64)[0]


@lru_cache(maxsize=1024)
def derive_stream_keys(seed: int, epoch: int, prefix: str, names: tuple[str, ...], suffix: str = "") -> np.ndarray:
    return np.array([derive_stream_key(seed, epoch, f"{prefix}{name}{suffix}") for name in names])


@kernel(uint64(uint64, uint64))
def compute_splitmix64(key: np.uint64, counter: np.uint64) -> np.uint64:
    """Output number `counter` of the SplitMix64 generator that starts at `key`."""
    value = key + (counter + uint64(1)) * uint64(0x9E3779B97F4A7C15)
    value = (value ^ (value >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> uint64(27))) * uint64(0x94D049BB133111EB)
    return value ^ (value >> uint64(31))


@kernel(uint64[:, ::1](readonly(uint64), readonly(uint64)), holds_gil=True)
def compute_sample_seeds(keys: np.ndarray, counters: np.ndarray) -> np.ndarray:
    """Return `[keys, counters]` seeds."""
    seeds = np.empty((len(keys), len(counters)), np.uint64)
    for stream, key in enumerate(keys):
        for index in range(len(counters)):
            seeds[stream, index] = compute_splitmix64(key, counters[index])
    return seeds


def seed_global_generators(seed: int) -> None:
    """Seed what third-party code draws from. CUDA's generators are left alone."""
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)


@contextmanager
def preserve_global_generators() -> Iterator[None]:
    python, numpy, pytorch = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(pytorch)


def is_generator(value: Any) -> bool:
    generator_types = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
    return isinstance(value, generator_types) and not isinstance(value, random.SystemRandom)


def get_generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed if isinstance(generator, random.Random) else seed >> 32)
