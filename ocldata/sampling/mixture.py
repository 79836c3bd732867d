"""Several datasets as one: interleaved by weight for training, concatenated for evaluation."""

from collections.abc import Iterator, Mapping
from fractions import Fraction

import numpy as np

from ocldata.core.seeding import derive_stream_key
from ocldata.errors import ConfigError
from ocldata.sampling.batch_sampler import BatchRequest
from ocldata.sampling.order import SampleOrder
from ocldata.sampling.permutations import Permutation, permute_in_windows

_ROUND_SIZE = 1024  # The datasets are interleaved within rounds of about this many samples.


class MixtureOrder(SampleOrder):
    """Each id stands for the next sample of one dataset, which gives all its samples before any comes again.

    Args:
        members: The order of each dataset, sorted by name.
        counts: The number of samples that each gives in an epoch.
        seed: The seed of the interleaving.
        shuffle: Whether the datasets are shuffled.
    """

    def __init__(self, members: Mapping[str, SampleOrder], counts: Mapping[str, int], seed: int, shuffle: bool) -> None:
        self.members, self.counts = members, [counts[name] for name in members]
        self.size, self.seed, self.shuffle = sum(self.counts), seed, shuffle
        self.needs_prefetch = any(member.needs_prefetch for member in members.values())
        self._permutations: dict[tuple[str, int], Permutation] = {}

    def create_permutation(self, epoch: int, shuffle: bool) -> Permutation:
        return _InterleavedPermutation(self.counts, self.seed, epoch) if shuffle else Permutation()

    def get_signature(self) -> dict[str, object]:
        signature: dict[str, object] = {"the mixture": str(dict(zip(self.members, self.counts, strict=True)))}
        for name, member in self.members.items():
            own = member.get_signature() | {"the seed": member.seed}
            signature |= {f"in dataset '{name}', {key}": value for key, value in own.items()}
        return signature

    def get_sampling_signature(self) -> dict[str, object]:
        signatures = {name: member.get_sampling_signature() for name, member in self.members.items()}
        return {f"in dataset '{name}', {key}": value for name in signatures for key, value in signatures[name].items()}

    def find_independence_violation(self) -> str | None:
        if self.counts != [member.size for member in self.members.values()]:
            return "a mixture with weights or an epoch size repeats samples"
        return next(filter(None, (member.find_independence_violation() for member in self.members.values())), None)

    def split_request(self, request: BatchRequest) -> Iterator[tuple[str, np.ndarray, BatchRequest]]:
        """Yield a dataset's name, the indices of its samples in `request`, and the request in its own ids and epoch."""
        start = 0
        for (name, member), count in zip(self.members.items(), self.counts, strict=True):
            indices = np.flatnonzero((request.sample_ids >= start) & (request.sample_ids < start + count))
            epochs, positions = np.divmod(request.epoch * count + request.sample_ids[indices] - start, member.size)
            for epoch in np.unique(epochs).tolist():
                if (permutation := self._permutations.get((name, epoch))) is None:
                    if len(self._permutations) > 4 * len(self.members):
                        self._permutations = {}
                    permutation = self._permutations[name, epoch] = member.create_permutation(epoch, self.shuffle)
                sample_ids = permutation.get_sample_ids(positions[epochs == epoch])
                yield name, indices[epochs == epoch], BatchRequest(epoch, sample_ids)
            start += count


class _InterleavedPermutation(Permutation):
    """Every round holds an even share of each dataset, so each is read almost in its own order."""

    lookahead = _ROUND_SIZE

    def __init__(self, counts: list[int], seed: int, epoch: int) -> None:
        round_count = max(sum(counts) // _ROUND_SIZE, 1)
        self._counts_before = np.arange(round_count + 1)[:, None] * np.array(counts) // round_count
        self._edges = self._counts_before.sum(axis=1)
        self._starts = np.cumsum([0, *counts[:-1]])
        self._key = derive_stream_key(seed, epoch, "turns")

    def get_sample_ids(self, positions: np.ndarray) -> np.ndarray:
        rounds = np.searchsorted(self._edges, positions, "right") - 1
        offsets = permute_in_windows(self._key, self._edges, positions) - self._edges[rounds]
        sizes = self._counts_before[rounds + 1] - self._counts_before[rounds]
        stops = np.cumsum(sizes, axis=1)
        members = (offsets[:, None] >= stops).sum(axis=1)
        offsets -= (stops - sizes)[np.arange(len(positions)), members]
        return self._starts[members] + self._counts_before[rounds, members] + offsets


def apportion_samples(weights: Mapping[str, float], epoch_size: int) -> dict[str, int]:
    """Return integers in the ratio of `weights` whose sum is `epoch_size`."""
    counts, share, total = {}, Fraction(0), sum(map(Fraction, weights.values()))
    for name in sorted(weights):
        start, share = round(share * epoch_size), share + Fraction(weights[name]) / total
        counts[name] = round(share * epoch_size) - start
        if weights[name] and not counts[name]:
            raise ConfigError(
                f"weights.{name}={weights[name]} gives no sample in an epoch of {epoch_size}."
                f" Raise the weight, or epoch_size to {-(-total // Fraction(weights[name]))}."
            )
    return counts
