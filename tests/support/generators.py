"""Callables that spawned workers can import."""

import random

import numpy as np
import torch


class OwnedGenerators:
    """Draws from every kind of generator. With `first_number`, it creates them only for a sample that needs them."""

    def __init__(self, seed=0, first_number=None):
        self.seed, self.first_number = seed, first_number
        self.generators = self.create_generators() if first_number is None else None

    def create_generators(self):
        seed = self.seed
        return {
            "numpy": [np.random.default_rng(seed).random, np.random.Generator(np.random.Philox(seed)).random],
            "legacy": np.random.RandomState(seed),
            "python": random.Random(seed),
            "torch": torch.Generator().manual_seed(seed or 0),
        }

    def __call__(self, number):
        if number < (self.first_number or 0):
            return np.random.rand(5)
        owned = self.generators = self.generators or self.create_generators()
        from_torch = torch.rand((), generator=owned["torch"], dtype=torch.float64).item()
        return np.array(
            [*(draw() for draw in owned["numpy"]), owned["legacy"].rand(), owned["python"].random(), from_torch]
        )
