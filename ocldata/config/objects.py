"""Build the objects that a config describes.

This follows `hydra.utils.instantiate`, which ignores the registry, checks no argument, and hides the cause
of an error. Targets get plain lists and dicts unless they set `_convert_: none`.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from ocldata.config.registry import Target, get_schema, get_target
from ocldata.config.signatures import check_arguments
from ocldata.errors import ConfigError, OcldataError, format_suggestion, import_extra, is_traceback_requested
from ocldata.io.redaction import redact_urls

_SPECIAL_KEYS = ("_target_", "_args_", "_partial_", "_recursive_", "_convert_")


def build_node(node: Any, key: str) -> Any:
    """The value of a config node, with every `_target_` in it called. `key` is its path, for messages."""
    if isinstance(node, ListConfig):
        return [build_node(_get_child(node, index, key), f"{key}.{index}") for index in range(len(node))]
    if not isinstance(node, DictConfig):
        return node
    if get_target(node) is None:
        return {name: build_node(_get_child(node, name, key), f"{key}.{name!s}") for name in node}
    return call_target(node, key)


def call_target(node: DictConfig, key: str) -> Any:
    """Build a node that must have a `_target_`."""
    target, arguments = resolve_call(node, key)
    check_arguments(target, arguments, key)
    positional = build_node(node.get("_args_", []), f"{key}._args_")
    if node.get("_partial_"):
        return functools.partial(target, *positional, **arguments)
    with add_error_context(key):
        return target(*positional, **arguments)


def resolve_call(node: DictConfig, key: str) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Return the callable that `node` names and its built keyword arguments."""
    if (name_or_callable := get_target(node)) is None:
        raise ConfigError(f"{key} has no _target_ to name its class.")
    target = import_target(name_or_callable, f"{key}._target_")
    arguments, is_partial, is_recursive = {}, node.get("_partial_"), node.get("_recursive_", True)
    for name in map(str, node):
        if name in _SPECIAL_KEYS or (is_partial and OmegaConf.is_missing(node, name)):
            continue
        value = _get_child(node, name, key)
        if name in ("train_transforms", "eval_transforms") and isinstance(value, DictConfig):
            _check_transform_entries(value, f"{key}.{name}")
        if is_recursive:
            value = build_node(value, f"{key}.{name}")
            if isinstance(value, list | dict) and node.get("_convert_") == "none":
                value = OmegaConf.create(value, flags={"allow_objects": True})
        arguments[name] = value
    # A key that was added with + bypasses the schema.
    valid_names = getattr(get_schema(node), "__dataclass_fields__", arguments)
    if unknown := [name for name in arguments if name not in valid_names]:
        raise ConfigError(f"There is no key '{key}.{unknown[0]}'. {format_suggestion(unknown[0], valid_names)}")
    return target, arguments


@contextmanager
def add_error_context(key: str) -> Iterator[None]:
    """Report any exception of a constructor as an error in the config at `key`."""
    try:
        yield
    except Exception as error:
        if is_traceback_requested():
            raise
        if isinstance(error, OcldataError):
            raise type(error)(f"{key}: {error}") from error
        raise ConfigError(redact_urls(f"{key}: {type(error).__name__}: {error}")) from error


def _get_child(node: DictConfig | ListConfig, name: Any, key: str) -> Any:
    try:
        return node[name]
    except MissingMandatoryValue:
        raise ConfigError(f"{key}.{name} needs a value. Add {key}.{name}=VALUE.") from None
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0].rpartition(" raised while resolving interpolation: ")[2]
        raise ConfigError(redact_urls(f"{key}.{name}: {reason}")) from None


def _check_transform_entries(transforms: DictConfig, key: str) -> None:
    for name in transforms:
        if not isinstance(name, str):
            raise ConfigError(
                f"{key}: YAML read a key as {name!r}, not as a string (it reads 010 as 8, and 01_2 as 10), which would "
                "change the order. Put the key in quotes, or start it with a letter."
            )
    entries = {str(name): _get_child(transforms, name, key) for name in transforms}
    for name, entry in entries.items():
        if isinstance(entry, DictConfig) and get_target(entry) is None:
            others = [other for other in entries if other != name]
            suggestion = f" {format_suggestion(name, others)}" if others else ""
            raise ConfigError(f"{key}.{name} has no _target_.{suggestion}")


def import_target(target: Target, key: str) -> Callable[..., Any]:
    if callable(target):
        return target
    if str(target).startswith("ocl."):
        raise ConfigError(f"{key}: replace 'ocl.' with 'ocldata.' in '{target}'.")
    if str(target).startswith("decord.") and key.endswith(".ctx._target_"):
        raise ConfigError(f"{key.removesuffix('._target_')} belongs to decord, which ocldata does not use. Delete it.")
    if str(target).startswith("torchvision."):
        import_extra("torchvision", "vision")
    resolved: Any = None
    parts = str(target).split(".")
    with add_error_context(key):
        for depth, part in enumerate(parts):
            is_attribute = depth and hasattr(resolved, part)
            resolved = getattr(resolved, part) if is_attribute else _import_module(resolved, parts[: depth + 1])
    if not callable(resolved):
        raise ConfigError(f"{key}: '{target}' is not a class or a function.")
    return resolved


def _import_module(parent: Any, parts: list[str]) -> Any:
    name = ".".join(parts)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module exists, but one of its imports does not.
    if parent is None:
        raise ConfigError(
            f"there is no module '{name}'. It must be installed, in the working directory, or on PYTHONPATH."
        )
    names = [*dir(parent), *(module.name for module in pkgutil.iter_modules(getattr(parent, "__path__", [])))]
    suggestion = format_suggestion(parts[-1], {name for name in names if not name.startswith("_")})
    raise ConfigError(f"{'.'.join(parts[:-1])} has no '{parts[-1]}'. {suggestion}")
