"""Every private name of torch that ocldata uses."""

from operator import attrgetter

from torch.utils._pytree import tree_flatten, tree_map, tree_map_only, tree_unflatten
from torch.utils.data._utils import worker
from torch.utils.data._utils.signal_handling import _remove_worker_pids as remove_worker_pids

__all__ = [
    "get_module_registries",
    "get_tensor_version",
    "hide_worker_info",
    "remove_worker_pids",
    "tree_flatten",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]


get_tensor_version = attrgetter("_version")
"""A number that each in-place operation increases. A tensor that was made in inference mode has none."""

get_module_registries = attrgetter("_parameters", "_buffers", "_modules")
"""The mappings that hold a module's own weights and children. Walking them is faster than `parameters()`."""


def hide_worker_info() -> None:
    """Make `get_worker_info()` return None here. Otherwise torch's collate, for one, allocates in /dev/shm."""
    worker._worker_info = None
