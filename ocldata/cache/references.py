"""Traversal of everything that a callable's result can depend on: its attributes, code, closure and globals."""

import copyreg
import enum
import marshal
import site
import sys
import sysconfig
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, LazyImportType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

PACKAGE_DIRECTORY = Path(__file__).parents[1]
LIBRARY_FILES = [  # Found by name: clusters often put them on PYTHONPATH.
    spec.origin
    for name in ("numpy", "torch", "torchvision", "PIL", "simplejpeg", "av", "cv2", "webdataset")
    if (spec := find_spec(name)) and spec.origin
]
_INSTALL_PREFIXES = tuple(
    f"{directory}/"
    for directory in (
        *(PACKAGE_DIRECTORY, sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()),
        *(Path(file).parent for file in LIBRARY_FILES if file.endswith("__init__.py")),
    )
)
SCALAR_TYPES = (str, bytes, int, float, complex, enum.Enum, np.generic, np.dtype, type(None))
PRIMITIVE_TYPES = frozenset({str, int, float, bool, type(None)})
_CONTAINER_TYPES = frozenset({list, tuple, dict, set, frozenset})
_MARSHALLED_TYPES = {*PRIMITIVE_TYPES, *_CONTAINER_TYPES, bytes, np.str_, np.int32, np.int64, np.float32, np.float64}
_UNRESOLVED = sentinel("_UNRESOLVED")
_MODULE_ATTRIBUTES = frozenset(dir(ModuleType))
_MIN_MARSHALLED_ITEMS = 256


class BackReference(NamedTuple):
    """Stands for an object that was already visited."""

    visit_index: int


class Opaque(NamedTuple):
    """Stands for an object that cannot be serialized, such as an open file."""

    type_name: str
    is_required: bool


def iterate_references(root: Any, is_leaf: Callable[[Any], bool] = lambda value: False) -> Iterator[Any]:
    """Yield `root` and all that it refers to, depth first. Each container is followed by its number of children."""
    visited: dict[int, tuple[int, Any]] = {}  # The objects are held, so that their ids are not reused.
    stack = [(root, True)]
    while stack:
        value, is_required = stack.pop()
        is_container = type(value) in _CONTAINER_TYPES or type(value) is OrderedDict
        if type(value) in PRIMITIVE_TYPES or (not is_container and _is_data(value)) or is_leaf(value):
            yield value
        elif is_container and not value:  # Each torch module has a dozen empty dicts.
            yield value
            yield 0
        elif id(value) in visited:
            yield BackReference(visited[id(value)][0])
        else:
            visited[id(value)] = len(visited), value
            try:
                children = [(child, is_required) for child in _list_children(value)]
            except Exception:  # `__reduce_ex__` and `__getstate__` are arbitrary code.
                children = []
                yield Opaque(type(value).__qualname__, is_required)
            if _hides_attributes(value):
                children.append((dict(vars(value)), False))
            yield value
            yield len(children)
            stack.extend(reversed(children))


def is_user_code(value: Any) -> bool:
    """Whether `value` is a function or a class that belongs to no installed package."""
    if isinstance(value, FunctionType):
        return not value.__code__.co_filename.startswith(_INSTALL_PREFIXES)
    return isinstance(value, type) and not _is_installed(sys.modules.get(value.__module__))


def is_library_code(value: Any) -> bool:
    """Whether `value` is an installed module, class or function without a closure. It has no state of a user's."""
    if isinstance(value, ModuleType):
        return _is_installed(value)
    is_code = isinstance(value, type) or (isinstance(value, FunctionType) and not value.__closure__)
    return is_code and not is_user_code(value)


def find_names(root: Any) -> set[str]:
    """Return the global and attribute names in the users' code that `root` refers to, outside `__hash__` methods."""
    codes = (value for value in iterate_references(root, is_library_code) if isinstance(value, CodeType))
    return {name for code in codes if code.co_name != "__hash__" for name in code.co_names}


def get_file_version(path: str | None) -> str:
    if not path or not Path(path).is_file():
        return ""
    status = Path(path).stat()
    return f"{status.st_size} {status.st_mtime_ns}"


def _is_data(value: Any) -> bool:
    return value.dtype != object if isinstance(value, np.ndarray) else isinstance(value, (*SCALAR_TYPES, torch.Tensor))


def _hides_attributes(value: Any) -> bool:
    """Whether a user's class defines its own pickling, which may omit attributes that its results depend on."""
    if isinstance(value, type) or not hasattr(value, "__dict__"):
        return False
    methods = (getattr(type(value), name) for name in ("__getstate__", "__reduce__", "__reduce_ex__"))
    return any(map(is_user_code, methods))


def _list_children(value: Any) -> list[Any]:
    if type(value) in _CONTAINER_TYPES:
        items = value.values() if type(value) is dict else value
        if len(value) >= _MIN_MARSHALLED_ITEMS and (types := set(map(type, items))) <= _MARSHALLED_TYPES:
            with suppress(ValueError):  # A large lookup table, at the speed of C. Version 2 ignores object identity.
                return [marshal.dumps(value, 2), sorted(one.__name__ for one in types)]
        if type(value) is dict:
            return [child for item in value.items() for child in item]
        return sorted(value, key=repr) if isinstance(value, set | frozenset) else list(value)
    if isinstance(value, ModuleType):
        return [value.__name__, get_file_version(vars(value).get("__file__"))]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, FunctionType):
        cells = [_resolve(getattr, cell, "cell_contents") for cell in value.__closure__ or ()]
        if not is_user_code(value):
            return [value.__qualname__, sys.modules.get(value.__module__), cells]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), _list_globals(value, cells)]
    if isinstance(value, type):
        if not is_user_code(value):
            return [value.__qualname__, sys.modules[value.__module__]]
        return [value.__qualname__, value.__bases__, _select_members(vars(value))]
    if isinstance(value, property | staticmethod | classmethod):
        return [value.fget if isinstance(value, property) else value.__func__]
    if isinstance(value, np.ufunc):  # The name of any other, such as one from `frompyfunc`, does not identify it.
        name = value.__name__
        return [name if vars(np).get(name) is value else value.__reduce_ex__(4)]
    if isinstance(value, torch.nn.Module) and torch.nn.utils.parametrize.is_parametrized(value):
        return [type(value).__bases__, vars(value)]  # It refuses to be pickled.
    reducer = copyreg.dispatch_table.get(type(value))  # As pickle does, for example for regular expressions.
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [reduced, None if isinstance(value, BuiltinFunctionType) else getattr(value, "__wrapped__", None)]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _is_installed(module: ModuleType | None) -> bool:
    return module is not None and (
        module.__name__ in sys.builtin_module_names or str(vars(module).get("__file__")).startswith(_INSTALL_PREFIXES)
    )


def _list_globals(function: FunctionType, cells: list[Any]) -> list[Any]:
    """Return the closure and the globals that a function names, followed through users' modules: `settings.SCALE`."""
    names, visited = _list_names(function.__code__), set()
    named = (function.__globals__[name] for name in names if name in function.__globals__)
    found = cells + [_resolve(value.resolve) if isinstance(value, LazyImportType) else value for value in named]
    for value in found:
        if isinstance(value, ModuleType) and value not in visited and not _is_installed(value):
            visited.add(value)
            # Not `vars`, which lacks what is imported lazily.
            found.extend(_resolve(getattr, value, name) for name in names if name not in _MODULE_ATTRIBUTES)
    return found


def _resolve(look_up: Callable[..., Any], *arguments: Any) -> Any:
    """A lookup can run users' code, which may fail in any way for a name that their function never evaluates."""
    try:
        return look_up(*arguments)
    except Exception:
        return _UNRESOLVED


def _select_members(members: Mapping[str, Any]) -> dict[str, Any]:
    """Return a class's methods and constants, without the interpreter's bookkeeping."""
    return {
        name: member
        for name, member in members.items()
        if (isinstance(member, FunctionType) and name != "__annotate_func__") or not name.startswith(("__", "_abc_"))
    }


def _list_names(code: CodeType) -> list[str]:
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _list_names(constant)]
    return [*code.co_names, *inner]
