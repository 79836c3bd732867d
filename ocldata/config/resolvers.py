"""The resolvers, such as `${lambda_fn:...}`, that configs may use."""

import ast
import importlib
from collections.abc import Callable
from typing import Any

from omegaconf import OmegaConf

from ocldata.config import contents
from ocldata.config.credentials import resolve_secret
from ocldata.errors import ConfigError, format_suggestion, import_extra

_MODULES = {"math": "math", "np": "numpy", "numpy": "numpy", "torch": "torch"}


class Lambda:
    """A lambda expression that is pickled and printed as its source."""

    def __init__(self, source: str) -> None:
        self.source = str(source).strip()
        try:
            tree = ast.parse(self.source, mode="eval")
        except SyntaxError as error:
            raise ConfigError(f"lambda_fn: {error.msg} in {self.source!r}.") from None
        if not isinstance(tree.body, ast.Lambda):
            raise ConfigError(f"lambda_fn takes one lambda expression, such as 'lambda x: x + 1', not {self.source!r}.")
        names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        modules = {name: importlib.import_module(module) for name, module in _MODULES.items() if name in names}
        self._function = eval(compile(tree, self.source, "eval"), modules)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Lambda, (self.source,)

    def __repr__(self) -> str:
        return self.source


def _resolve_lambda(*parts: str) -> Lambda:
    if len(parts) != 1:
        raise ConfigError("Put the expression in quotes: ${lambda_fn:'lambda x, y: x + y'}.")
    return Lambda(parts[0])


def _resolve_interpolation_mode(name: str) -> Any:
    modes = import_extra("torchvision.transforms", "vision").InterpolationMode.__members__
    if (key := str(name).upper()) not in modes:
        raise ConfigError(f"torchvision has no interpolation mode '{name}'. {format_suggestion(key, modes)}")
    return modes[key]


def register_resolvers() -> None:
    resolvers: dict[str, Callable[..., Any]] = {
        "lambda_fn": _resolve_lambda,
        "torchvision_interpolation_mode": _resolve_interpolation_mode,
        "ocldata.folder_preprocessing": contents.select_folder_preprocessing,
        "ocldata.folder_extras": contents.list_folder_extra_fields,
        "ocldata.directory_preprocessing": contents.select_directory_preprocessing,
        "ocldata.directory_extras": contents.list_directory_extra_fields,
        "ocldata.class_count": contents.get_class_count,
        "ocldata.cut_position": contents.compute_cut_position,
        "ocldata.hidden": resolve_secret,
    }
    for name, resolver in resolvers.items():
        OmegaConf.register_new_resolver(name, resolver, replace=True)
