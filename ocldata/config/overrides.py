"""Extensions to Hydra's override syntax, and errors for mistyped keys."""

from collections.abc import Iterable, Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from ocldata.config.credentials import hide_override_secrets
from ocldata.config.hydra_adapter import escape_interpolations
from ocldata.config.registry import get_target
from ocldata.errors import ConfigError, format_suggestion
from ocldata.io.redaction import redact_location
from ocldata.options import SPLITS

GROUPS = ("dataset", "model", "trainer", "experiment")
"""The root config lists each of these, so a choice replaces the earlier one."""

PREPROCESSING = "preprocessing@dataset"

_OPEN_MAPPINGS = ("dtypes", "decode", "data_shapes", "data_types", "weights", *(f"{split}_subset" for split in SPLITS))
"""Their keys are not known in advance. The datamodule checks them."""


def quote_override_value(text: object) -> str:
    """Return the override value that resolves to `str(text)`."""
    return QuotedString(escape_interpolations(str(text)), Quote.double).with_quotes()


def normalize_override(line: str) -> str:
    """Rewrite a user's override in Hydra's grammar, with placeholders for credentials."""
    key, equals, value = line.partition("=")
    if (group := key.lstrip("+")) in (*GROUPS, "preprocessing") and not value.startswith("{"):
        key = PREPROCESSING if group == "preprocessing" else group
        value = "[]" if value == "null" else value  # Hydra takes no null for a group.
    if (not equals and not key.startswith("~")) or redact_location(key) != key or "://" in key:
        raise ConfigError(f"'{redact_location(line)}' is not an override. Write KEY=VALUE, such as +dataset=clevr.")
    if not _is_parsable(f"{key}=0"):
        raise ConfigError(
            f"Hydra cannot parse the key '{key}'. A part that starts with a digit goes inside braces: "
            "'dataset.train_transforms={03_crop:{size:96}}'."
        )
    if _is_parsable(line := key + equals + value):
        return hide_override_secrets(line)
    if value.startswith(("[", "{", "'", '"')):
        raise ConfigError(f"Hydra cannot parse the value of {key}. Close every bracket, and quote paths in lists.")
    # Hydra's grammar has no bare braces, brackets, accents or equals signs, and paths have them all.
    return hide_override_secrets(f"{key}={QuotedString(value, Quote.double).with_quotes()}")


def _is_parsable(line: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([line])
    except HydraException:
        return False
    return True


def allow_target_arguments(config: DictConfig, overrides: Sequence[Override]) -> None:
    """Let overrides set any argument of a `_target_`, with or without `+`. Refuse the other unknown keys.

    The arguments are checked against the target's signature when it is built.
    """
    added = [override.key_or_group for override in overrides if _creates_node(override)]
    for override in overrides:
        key = override.key_or_group
        if override.is_hydra_override() or override.is_force_add():
            continue
        node, parent_path, missing = _find_parent_node(config, key)
        is_argument = get_target(node) is not None or (bool(parent_path) and parent_path[-1] in _OPEN_MAPPINGS)
        is_added = bool(missing) and any(
            f"{other}.".startswith(".".join([*parent_path, missing[0], ""])) for other in added
        )
        if override.is_add() or (not override.is_delete() and (is_argument or is_added or node is None)):
            override.type = OverrideType.FORCE_ADD
        elif missing and isinstance(node, DictConfig) and not is_added:
            names: Iterable[Any] = node if parent_path else {*node, *GROUPS, "preprocessing"}
            unknown_key = ".".join([*parent_path, missing[0]])
            hint = "" if override.is_delete() or not parent_path else " To add a key, put + before it."
            raise ConfigError(f"There is no key '{unknown_key}'. {format_suggestion(missing[0], names)}{hint}")


def _creates_node(override: Override) -> bool:
    value = override.value()
    names_target = override.key_or_group.endswith("._target_") or (isinstance(value, dict) and "_target_" in value)
    return override.is_add() or override.is_force_add() or names_target


def _find_parent_node(config: DictConfig, key: str) -> tuple[Any, list[str], list[str]]:
    """Return the deepest existing parent node of `key`, the key parts that lead to it, and the missing parts."""
    node: Any = config
    parts = key.split(".")
    for depth, part in enumerate(parts):
        if not isinstance(node, DictConfig) or part not in node.keys():  # noqa: SIM118 (`in` resolves the value)
            return node, parts[:depth], parts[depth:]
        if depth + 1 < len(parts):
            node = OmegaConf.select(node, part)
    return node, parts[:-1], []
