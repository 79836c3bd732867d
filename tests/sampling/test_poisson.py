"""Poisson draws against one Bernoulli trial per sample. Seeds are fixed; bounds are about 4.5 sigma."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from ocldata.errors import ConfigError
from ocldata.sampling.poisson import PoissonSampler, count_draws, draw_poisson_batch


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def assert_binomial(counts, trials, rate):
    assert np.abs(np.asarray(counts) - trials * rate).max() <= 4.5 * np.sqrt(trials * rate * (1 - rate))


def test_every_subset_has_the_probability_of_independent_trials():
    sampler = PoissonSampler(4, 0.3, create_generator(), skip_empty=False)
    draws = [tuple(draw) for _ in range(3000) for draw in sampler]
    for size in range(5):
        for subset in itertools.combinations(range(4), size):
            assert_binomial(draws.count(subset), len(draws), 0.3**size * 0.7 ** (4 - size))


@pytest.mark.parametrize(("count", "rate"), [(200, 0.5), (200, 0.05), (200, 0.001), (10**6, 64e-6), (10**12, 1e-13)])
def test_inclusion_rates_and_batch_size_variance(count, rate):
    rng = np.random.default_rng(1)
    draws = [draw_poisson_batch(count, rate, rng) for _ in range(8000)]
    assert all(draw.dtype == np.int64 and (np.diff(draw) > 0).all() for draw in draws)
    tenths = np.bincount(np.concatenate(draws) // (count // 10), minlength=10)
    assert len(tenths) == 10
    assert_binomial(tenths, len(draws) * count // 10, rate)

    variance = count * rate * (1 - rate)
    excess_kurtosis = (1 - 6 * rate * (1 - rate)) / variance
    tolerance = 4.5 * np.sqrt((2 + excess_kurtosis) / len(draws))
    assert np.var([len(draw) for draw in draws]) == pytest.approx(variance, rel=tolerance)


def test_consecutive_draws_are_independent():
    sampler = PoissonSampler(5000, 0.1, create_generator())
    draws = [set(draw) for _ in range(10) for draw in sampler]
    assert_binomial(sum(len(a & b) for a, b in zip(draws[::2], draws[1::2], strict=True)), 50 * 5000, 0.01)


@given(batch=st.integers(1, 4096), steps=st.integers(1, 10**7), remainder=st.sampled_from([0, 1, -1]))
def test_draw_count_is_the_floor_of_the_exact_fraction(batch, steps, remainder):
    count = max(batch * steps + remainder, batch)
    assert count_draws(batch / count) == Fraction(count, batch) // 1


def test_lengths():
    assert [len(PoissonSampler(10, rate)) for rate in (1 / 93, 0.3, 0.51, 1)] == [93, 3, 1, 1]
    assert list(PoissonSampler(3, 1)) == [[0, 1, 2]]


def test_empty_draws_are_skipped_and_not_redrawn():
    kept = list(PoissonSampler(50, 0.002, create_generator(), skip_empty=False))
    assert len(kept) == 500 and [] in kept
    assert list(PoissonSampler(50, 0.002, create_generator())) == [draw for draw in kept if draw]


def test_seeding_follows_torch():
    sampler = PoissonSampler(100, 0.1, create_generator())
    state = torch.get_rng_state()
    first, second = list(sampler), list(sampler)
    assert first != second and first == list(PoissonSampler(100, 0.1, create_generator()))
    assert torch.equal(state, torch.get_rng_state())
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        assert list(PoissonSampler(100, 0.1)) == first


@pytest.mark.parametrize("workers", [0, 1])
def test_as_the_batch_sampler_of_a_dataloader(workers):
    loader = DataLoader(range(20), batch_sampler=PoissonSampler(20, 0.04, create_generator()), num_workers=workers)
    assert len(loader) == 25
    assert [batch.tolist() for batch in loader] == list(PoissonSampler(20, 0.04, create_generator()))


@pytest.mark.parametrize(
    ("arguments", "name"),
    [((count, 0.5), "num_samples") for count in (0, -1, 2.5, True, None)]
    + [((5, rate), "sample_rate") for rate in (0, -0.1, 1.01, float("nan"), "0.5")]
    + [((5, 0.5, 7), "generator")],
)
def test_bad_arguments(arguments, name):
    with pytest.raises(ConfigError, match=name):
        PoissonSampler(*arguments)
