"""Select the shards among the entries of a directory."""

from collections.abc import Iterable

from ocldata.errors import MissingDataError
from ocldata.io.locations import TAR_NAME
from ocldata.sources.patterns import get_natural_sort_key


def select_tar_names(names: Iterable[str], directory: str) -> list[str]:
    """The names that are shards, in natural order."""
    visible = sorted((name for name in names if not name.startswith(".")), key=get_natural_sort_key)
    if tar_names := [name for name in visible if TAR_NAME.search(name)]:
        return tar_names
    contents = f"holds {', '.join(visible[:5])}{' and more' if len(visible) > 5 else ''}" if visible else "is empty"
    raise MissingDataError(f"No shards (*.tar, *.tar.gz, ...) in the directory {directory}. It {contents}.")
