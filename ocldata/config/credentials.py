"""Keep credentials out of composed configs, which Hydra saves, logs and quotes in its errors.

A URL or command that may contain some is replaced by `${ocldata.hidden:N,ITS_PUBLIC_PART}`, which resolves to it.
"""

import json
import os
from typing import Any
from urllib.parse import quote, unquote

from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import Container

from ocldata.config.hydra_adapter import format_override_values, parse_override_values, replace_strings, resolve_string
from ocldata.errors import ConfigError
from ocldata.io.redaction import redact_location

_ENVIRONMENT_VARIABLE = "OCLDATA_HIDDEN"
_SECRETS: list[str] = json.loads(os.environ.get(_ENVIRONMENT_VARIABLE, "[]"))
_INDEX_BY_SECRET = {secret: index for index, secret in enumerate(_SECRETS)}


def hide_override_secrets(line: str) -> str:
    if "://" not in line and "pipe:" not in line:
        return line
    values = parse_override_values(line)
    if (hidden := _hide_value_secrets(values)) == values:
        return line
    return f"{line.partition('=')[0]}={format_override_values(hidden)}"


def hide_config_secrets(config: Container) -> None:
    replace_strings(config, _hide_secret)


def export_secrets() -> None:
    """Other ranks and SLURM jobs get the overrides with placeholders, and the originals through the environment."""
    if _SECRETS:
        os.environ[_ENVIRONMENT_VARIABLE] = json.dumps(_SECRETS)


def resolve_secret(index: int, public_part: str, *, _parent_: Container) -> Any:
    if index >= len(_SECRETS) or _encode_public_part(_SECRETS[index]) != public_part:
        raise ConfigError(f"the credentials for {unquote(public_part)} were not saved with this config. Give it again.")
    return resolve_string(_SECRETS[index], _parent_)


def _hide_value_secrets(value: Any) -> Any:
    if isinstance(value, list):
        return [_hide_value_secrets(item) for item in value]
    if isinstance(value, dict):
        return {key: _hide_value_secrets(item) for key, item in value.items()}
    text = value.text if isinstance(value, QuotedString) else value
    if isinstance(text, str) and (placeholder := _hide_secret(text)) != text:
        return QuotedString(placeholder, Quote.double)
    return value


def _hide_secret(text: str) -> str:
    """Return a placeholder if `text` may contain credentials, else `text`."""
    if redact_location(text) == text:
        return text
    if (index := _INDEX_BY_SECRET.setdefault(text, len(_SECRETS))) == len(_SECRETS):
        _SECRETS.append(text)
    return f"${{ocldata.hidden:{index},{_encode_public_part(text)}}}"


def _encode_public_part(text: str) -> str:
    """Percent-encode the characters that have a meaning inside an interpolation."""
    return quote(redact_location(text), safe="/:*", errors="surrogatepass").replace("~", "%7E")
