"""What ocldata assumes about private names of torch."""

import torch

from ocldata.core.torch_adapter import (
    get_module_registries,
    get_tensor_version,
    tree_flatten,
    tree_map,
    tree_map_only,
    tree_unflatten,
)


def test_pytree_functions_preserve_the_nesting():
    tree = ({"a": [1, "b"]}, 2)
    leaves, structure = tree_flatten(tree)
    assert leaves == [1, "b", 2] and tree_unflatten(leaves, structure) == tree
    assert tree_map(str, tree) == tree_map_only((int, float), str, tree) == ({"a": ["1", "b"]}, "2")


def test_registries_hold_a_modules_members_and_versions_count_writes():
    module = torch.nn.BatchNorm1d(2)
    module.child = torch.nn.Identity()
    members = [member for registry in get_module_registries(module) for member in registry.values()]
    assert list(map(id, members)) == list(map(id, [*module.parameters(), *module.buffers(), module.child]))
    version = get_tensor_version(module.weight)
    module.load_state_dict(module.state_dict())
    assert get_tensor_version(module.weight) > version
