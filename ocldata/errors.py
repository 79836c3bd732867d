"""The errors that a user can fix. Entry points print these without a traceback."""

import difflib
import importlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

from ocldata.terminal import escape_control_characters, install_log_escaping

install_log_escaping()  # Here, because every part of the package imports this module.


class OcldataError(Exception):
    """An error in the config, the data or the environment. The message names the cause."""

    def __str__(self) -> str:
        return escape_control_characters(super().__str__())


class ConfigError(OcldataError, ValueError):
    """An argument or a config key is wrong."""


class DataError(OcldataError, ValueError):
    """Stored data is damaged or cannot be read. Never skipped."""


class MissingDataError(DataError, FileNotFoundError):
    """A shard or a file does not exist, or a pattern matches nothing."""


class SampleError(DataError):
    """One sample cannot be decoded or transformed. `on_error: skip` skips these."""


class FieldTypeError(OcldataError, TypeError):
    """A field holds values that cannot be put in a batch."""


class WorkerError(OcldataError, RuntimeError):
    """A worker process died, or its result could not be sent back."""


class MissingExtraError(OcldataError, ImportError):
    """An optional dependency is not installed."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f'This needs {module}, from the "{extra}" extra. In the ocldata checkout, run: pip install ".[{extra}]"'
        ) from error


def format_field_names(fields: Iterable[object]) -> str:
    """List fields for a message. A clip may have hundreds of numbered ones, so they are counted."""
    groups: dict[str, list[str]] = {}
    for field in map(str, fields):
        groups.setdefault(re.sub(r"\.[0-9]+$", ".N", field), []).append(field)
    return ", ".join(
        f"{name} ({len(group)} frames for a video transform's fields or aligned_fields)" if group[1:] else group[0]
        for name, group in groups.items()
    )


def format_suggestion(name: object, choices: Iterable[object]) -> str:
    """The sentence that ends a message about an unknown name: the nearest valid one, or all of them."""
    names = sorted(map(str, choices))
    if nearest := difflib.get_close_matches(str(name), names, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "There are none."


def is_traceback_requested() -> bool:
    """Whether other libraries' exceptions must propagate, instead of becoming an `OcldataError`."""
    return os.environ.get("HYDRA_FULL_ERROR") == "1"


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """End the program with the message alone when the user can fix the cause."""
    try:
        yield
    except OcldataError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def is_fatal(error: BaseException) -> bool:
    """Whether `error` is not specific to one sample, so that it must not be skipped."""
    return isinstance(error, OcldataError) and not isinstance(error, SampleError)


def is_resource_error(error: BaseException) -> bool:
    """Whether the host or the GPU is out of memory or broken, which is no property of a sample."""
    torch = sys.modules.get("torch")
    return isinstance(error, (MemoryError, torch.OutOfMemoryError, torch.AcceleratorError) if torch else MemoryError)
