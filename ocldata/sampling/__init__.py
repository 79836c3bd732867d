"""Which samples exist, and which of them each rank loads at each step."""

from ocldata.sampling import bucketed, weighted  # noqa: F401  They register their samplers.
from ocldata.sampling.batch_sampler import BatchRequest, BatchSampler, register_sampler
from ocldata.sampling.distributed import DistributedContext
from ocldata.sampling.permutations import ArrayPermutation, Permutation
from ocldata.sampling.poisson import PoissonSampler

__all__ = [
    "ArrayPermutation",
    "BatchRequest",
    "BatchSampler",
    "DistributedContext",
    "Permutation",
    "PoissonSampler",
    "register_sampler",
]
