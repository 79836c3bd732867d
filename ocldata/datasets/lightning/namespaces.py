"""Base classes that both `pytorch_lightning` and `lightning.pytorch` accept.

The two namespaces are copies of one library, and each checks `isinstance` against its own classes. The base classes
here inherit from every namespace that the program has imported, and gain a parent when it imports the other one.
"""

import importlib
import pkgutil
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

import wrapt

NAMESPACES = ("pytorch_lightning", "lightning.pytorch")

_base_classes: dict[str, type] = {}


def get_namespace(instance_or_class: object) -> ModuleType:
    """The namespace of a Trainer, a LightningModule or another Lightning object; for any other, the default one."""
    cls = instance_or_class if isinstance(instance_or_class, type) else type(instance_or_class)
    names = filter(None, map(_find_namespace_name, cls.__mro__))
    return importlib.import_module(next(names, None) or list_imported_namespaces()[0])


def list_imported_namespaces() -> list[str]:
    """The names of the imported namespaces. If there is none, the one that ocldata depends on."""
    return [name for name in NAMESPACES if name in sys.modules] or [NAMESPACES[0]]


def get_base_class(path: str) -> Any:
    """A class that inherits from the class at `path`, such as "callbacks.Checkpoint", in every imported namespace."""
    if path not in _base_classes:
        parents = tuple(pkgutil.resolve_name(f"{name}:{path}") for name in list_imported_namespaces())
        _base_classes[path] = type(parents[0].__name__, parents, {"__module__": __name__})
    return _base_classes[path]


def _find_namespace_name(cls: type) -> str | None:
    return next((name for name in NAMESPACES if cls.__module__.startswith(f"{name}.")), None)


def _add_parents(namespace: ModuleType) -> None:
    for path, base_class in _base_classes.items():
        base_class.__bases__ += (pkgutil.resolve_name(f"{namespace.__name__}:{path}"),)


for _name in NAMESPACES:  # Before the first base class exists: an imported namespace runs its hook at once.
    wrapt.register_post_import_hook(_add_parents, _name)


class _DefaultHook:
    """A datamodule hook that resolves to the default of the attached Trainer's namespace.

    Lightning would take the other namespace's default for an override, and call it instead of the model's hook.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self.owner, self.name = owner, name

    def __get__(self, datamodule: Any, cls: type) -> Any:
        parents = cls.__mro__[cls.__mro__.index(self.owner) + 1 :]
        mixins = (parent for parent in parents if self.name in vars(parent) and not _find_namespace_name(parent))
        parent = next(mixins, None) or get_namespace(getattr(datamodule, "trainer", None)).LightningDataModule
        return getattr(parent, self.name).__get__(datamodule, cls)


if TYPE_CHECKING:
    from pytorch_lightning import Callback as Callback
    from pytorch_lightning import LightningDataModule as LightningDataModule
else:
    Callback = get_base_class("Callback")

    class LightningDataModule(get_base_class("LightningDataModule")):
        prepare_data = _DefaultHook()
        predict_dataloader = _DefaultHook()
        on_before_batch_transfer = _DefaultHook()
        transfer_batch_to_device = _DefaultHook()
        on_after_batch_transfer = _DefaultHook()

        __str__ = object.__str__  # Lightning's own builds every loader, and accepts only a `DataLoader`.
