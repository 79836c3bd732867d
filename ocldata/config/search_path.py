"""The config search path, and the reader of config files."""

import builtins
import io
import os
import re
from pathlib import Path

import yaml
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ocldata.config.hydra_adapter import create_config_search_path, escape_interpolations
from ocldata.config.registry import SCHEMA_PREFIX, list_schema_names
from ocldata.errors import ConfigError

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
SHIPPED_CONFIG_DIRECTORY = _PACKAGE_DIRECTORY / "conf"
if not SHIPPED_CONFIG_DIRECTORY.is_dir():  # A source checkout, not a wheel.
    SHIPPED_CONFIG_DIRECTORY = _PACKAGE_DIRECTORY.parent / "conf"

ROOT_CONFIG = "config"
USER_PROVIDER = "command-line"

_SUFFIXES = (".yaml", ".yml")
_PACKAGE_HEADER = re.compile(r"(?:[ \t]*(?:#.*|---[ \t]*)?\n)*?[ \t]*#[ \t]*@package[ \t]+(\S+)")


def find_config_file(directory: str | Path, name: str) -> Path | None:
    """A `.yml` file counts too. Hydra would skip it and load a shipped config of the same name."""
    names = [name] if name.endswith(_SUFFIXES) else [name + suffix for suffix in _SUFFIXES]
    return next(filter(os.path.isfile, (Path(directory, file_name) for file_name in names)), None)


class YamlSource(ConfigSource):
    """Hydra's file source misses `# @package` after a byte-order mark, a comment or `---`, and names no file."""

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        self.directory = Path(self.path)
        self.path = escape_interpolations(self.path)  # Hydra stores it in the config.

    @staticmethod
    def scheme() -> str:
        return "yaml"

    def available(self) -> bool:
        return self.directory.is_dir()

    def is_group(self, config_path: str) -> bool:
        return (self.directory / config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        # The user's directory may also belong to their own Hydra app, whose root config is not meant for ocldata.
        is_user_root = self.provider == USER_PROVIDER and config_path == ROOT_CONFIG
        return not is_user_root and find_config_file(self.directory, config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> builtins.list[str]:
        paths = [path for path in (self.directory / config_path).iterdir() if path.name != "__pycache__"]
        groups = {path.name for path in paths if path.is_dir() and results_filter != ObjectType.CONFIG}
        configs = {path.stem for path in paths if path.suffix in _SUFFIXES and results_filter != ObjectType.GROUP}
        return sorted(groups | configs)

    def load_config(self, config_path: str) -> ConfigResult:
        file = find_config_file(self.directory, config_path) or self.directory / config_path
        try:
            text = file.read_text(encoding="utf-8-sig")
            config = OmegaConf.load(io.StringIO(text))
        except UnicodeDecodeError:
            raise ConfigError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise ConfigError(f"{file}{line}: {', '.join(filter(None, [error.context, error.problem]))}.") from None
        except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
            raise ConfigError(f"{file}: {error}") from None
        if not isinstance(config, DictConfig):
            raise ConfigError(f"{file} must hold keys and values, not a list.")
        _check_schema_order(file, config)
        package = _PACKAGE_HEADER.match(text)
        header = {"package": package and package[1]}
        return ConfigResult(config=config, path=self.full_path(), provider=self.provider, header=header)


def _check_schema_order(file: Path, config: DictConfig) -> None:
    defaults = config.get("defaults")
    entries = OmegaConf.to_container(defaults) if isinstance(defaults, ListConfig) else []
    if isinstance(entries, list) and "_self_" in entries:
        for entry in entries[entries.index("_self_") :]:
            if isinstance(entry, str) and entry.startswith(SCHEMA_PREFIX) and entry in list_schema_names():
                raise ConfigError(f"{file}: put _self_ after {entry} in defaults, or that resets this file's values.")


class ShippedConfigs(SearchPathPlugin):
    """Offers ocldata's config groups to every Hydra app, after the app's own."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        # Hydra puts --config-dir before the first provider of this name, so that the user's files win there too.
        search_path.append("schema", f"yaml://{SHIPPED_CONFIG_DIRECTORY}")


def register_plugins() -> None:
    Plugins.instance().register(YamlSource)
    Plugins.instance().register(ShippedConfigs)


def create_search_path(config_dir: str | os.PathLike[str] | None) -> ConfigSearchPath:
    """The user's directory, then the shipped one."""
    register_plugins()  # A launcher that restores Hydra's state unregisters them.
    path = create_config_search_path(None)
    if config_dir is not None:
        directory = Path(config_dir).expanduser().absolute()
        if not directory.is_dir():
            raise ConfigError(f"The config directory {directory} does not exist.")
        path.prepend(USER_PROVIDER, f"yaml://{directory}")
    return path
