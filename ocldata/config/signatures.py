"""Check the arguments in a config against the signature of their target."""

import inspect
import typing
from annotationlib import Format
from collections.abc import Callable, Mapping
from typing import Any, Literal

from ocldata.errors import ConfigError, format_suggestion
from ocldata.io.redaction import redact_urls

_PLAIN_TYPES = (bool, int, float, str, list, dict, type(None))
_EXACTLY_ANNOTATED = ("ocldata.", "pytorch_lightning.trainer.", "lightning.pytorch.trainer.")
_TYPE_NAMES = {int: "an integer", float: "a number", bool: "true or false", str: "a string", type(None): "null"}


def get_parameters(target: Callable[..., Any]) -> tuple[dict[str, Any], bool]:
    """The annotation of each keyword that `target` takes, and whether it may take others too."""
    annotations: dict[str, Any] = {}
    owners = [base for base in target.__mro__ if "__init__" in vars(base)] if inspect.isclass(target) else [target]
    for owner in owners:
        try:
            signature = inspect.signature(owner, annotation_format=Format.FORWARDREF)  # A type may not be imported.
        except TypeError, ValueError:  # Written in C.
            break
        keywords = [p for p in signature.parameters.values() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        annotations = {p.name: p.annotation for p in keywords} | annotations
        if all(p.kind != p.VAR_KEYWORD for p in signature.parameters.values()):
            return annotations, False
        if not _get_module_name(owner).startswith("ocldata."):  # Only ocldata's classes forward **kwargs to their base.
            break
    return annotations, True


def check_arguments(target: Callable[..., Any], arguments: Mapping[Any, Any], key: str) -> None:
    annotations, accepts_kwargs = get_parameters(target)
    is_exact = _get_module_name(target).startswith(_EXACTLY_ANNOTATED)
    for name, value in arguments.items():
        if name not in annotations and not accepts_kwargs:
            target_name = getattr(target, "__name__", target)
            suggestion = format_suggestion(name, annotations) if annotations else "It takes none."
            raise ConfigError(f"{key}.{name}: {target_name} has no such argument. {suggestion}")
        options = _get_union_members(annotations.get(name, Any))
        # Third-party annotations are often too narrow, so for those only a string in place of a number is refused.
        is_checked = is_exact or (isinstance(value, str) and all(option in _TYPE_NAMES for option in options))
        if is_checked and type(value) in _PLAIN_TYPES and not any(_matches_type(value, option) for option in options):
            raise ConfigError(f"{key}.{name}: {redact_urls(_format_type_error(value, options))}")


def _get_module_name(target: Any) -> str:
    return getattr(target, "__module__", None) or ""


def _get_union_members(annotation: Any) -> tuple[Any, ...]:
    return typing.get_args(annotation) if typing.get_origin(annotation) is typing.Union else (annotation,)


def _matches_type(value: Any, option: Any) -> bool:
    origin = typing.get_origin(option) or option
    if origin is Literal:
        return value in typing.get_args(option)
    if origin in (int, float):
        return type(value) in (int, origin)
    if origin in (Any, inspect.Parameter.empty) or not inspect.isclass(origin) or typing.is_protocol(origin):
        return True
    return isinstance(value, origin) or (isinstance(value, list) and origin in (tuple, set, frozenset))


def _format_type_error(value: Any, options: tuple[Any, ...]) -> str:
    literal_options = [option for option in options if typing.get_origin(option) is Literal]
    if literals := [literal for option in literal_options for literal in typing.get_args(option)]:
        return f"{value!r} is not allowed. {format_suggestion(value, literals)}"
    origins = [typing.get_origin(option) or option for option in options]
    expected = dict.fromkeys(_TYPE_NAMES.get(origin) or f"a {origin.__name__.lower()}" for origin in origins)
    return f"expected {' or '.join(expected)}, not {value!r}."
