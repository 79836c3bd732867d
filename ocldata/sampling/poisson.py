"""Batches in which every sample is included independently, as differential privacy accounting assumes."""

import math
import sys
from collections.abc import Iterator
from fractions import Fraction

import numpy as np
import torch
from torch.utils.data import Sampler

from ocldata.core.seeding import derive_stream_key
from ocldata.errors import ConfigError
from ocldata.sampling.batch_sampler import BatchRequest, BatchSampler, register_sampler


def draw_poisson_batch(num_samples: int, sample_rate: float, rng: np.random.Generator) -> np.ndarray:
    """Take each index below `num_samples` with probability `sample_rate`. Returns them ascending, as int64."""
    # A binomial count and then a uniform subset has the distribution of one coin per index, at the batch's cost.
    count = rng.binomial(num_samples, sample_rate)
    if not count:
        return np.empty(0, np.int64)
    rows = rng.choice(num_samples, count, replace=False, shuffle=False)
    rows.sort()
    return rows


def count_draws(sample_rate: float) -> int:
    """floor(1 / rate), for the fraction that the float stands for: `1 / (1 / 93)` falls just short of 93."""
    return math.floor(1 / sample_rate * (1 + 2 * sys.float_info.epsilon))


class PoissonSampler(Sampler[list[int]]):
    """A batch sampler whose every draw takes each index independently with probability `sample_rate`.

    `len` counts draws. With `skip_empty` the empty ones are not yielded, but an accountant must still count them.

    Args:
        num_samples: The size of the dataset.
        sample_rate: The probability of each index in each draw.
        generator: Seeds each epoch. Defaults to torch's global generator, as in torch's own samplers.
        skip_empty: Whether empty draws are omitted.
    """

    def __init__(
        self, num_samples: int, sample_rate: float, generator: torch.Generator | None = None, *, skip_empty: bool = True
    ) -> None:
        if isinstance(num_samples, bool) or not isinstance(num_samples, int | np.integer) or num_samples < 1:
            raise ConfigError(f"num_samples must be a positive integer, not {num_samples!r}.")
        if not isinstance(sample_rate, float | int | np.floating | Fraction) or not 0 < sample_rate <= 1:
            raise ConfigError(f"sample_rate must be a number above 0 and at most 1, not {sample_rate!r}.")
        if generator is not None and not isinstance(generator, torch.Generator):
            raise ConfigError(f"generator must be a torch.Generator or None, not {type(generator).__name__}.")
        self.num_samples = int(num_samples)
        self.sample_rate = float(sample_rate)
        self.generator = generator
        self.skip_empty = skip_empty

    def __len__(self) -> int:
        return count_draws(self.sample_rate)

    def __iter__(self) -> Iterator[list[int]]:
        device = "cpu" if self.generator is None else self.generator.device
        rng = np.random.default_rng(torch.randint(2**32, (4,), generator=self.generator, device=device).tolist())
        for _ in range(len(self)):
            rows = draw_poisson_batch(self.num_samples, self.sample_rate, rng)
            if len(rows) or not self.skip_empty:
                yield rows.tolist()


@register_sampler
class PoissonBatchSampler(BatchSampler):
    """Each step takes every sample with one probability. A position counts the expected number of samples.

    Without the option `seed`, each rank draws from its own share of the samples with entropy that is never stored.
    """

    name = "poisson"
    may_change_between_epochs = False

    def get_signature(self) -> dict[str, object]:
        return {"the sampling": self.name, "the expected batch size": self.global_batch_size}

    def count_steps(self, position: int = 0) -> int:
        return max(self.order.size - position, 0) // self.global_batch_size

    def iterate_requests(self, epoch: int, position: int) -> Iterator[BatchRequest]:
        context, size, seed = self.context, self.order.size, self.options.seed
        rng, share, rate = np.random.default_rng(), context.get_rank_slice(size), self.global_batch_size / size
        for step in range(position // self.global_batch_size, self.count_steps()):
            if seed is None:
                sample_ids = share.start + draw_poisson_batch(share.stop - share.start, rate, rng)
            else:
                rng = np.random.default_rng([int(derive_stream_key(seed, epoch, "poisson")), step])
                sample_ids = draw_poisson_batch(size, rate, rng)
                sample_ids = sample_ids[context.get_rank_slice(len(sample_ids))]
            # Not the first id, which is the smallest and so repeats between steps.
            yield BatchRequest(epoch, sample_ids, batch_counter=step * context.world_size + context.rank)
