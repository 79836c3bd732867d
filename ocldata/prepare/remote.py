"""Download source files, resuming across runs."""

import shutil
from pathlib import Path
from urllib.parse import unquote, urlsplit

import xxhash

from ocldata.errors import ConfigError
from ocldata.io.locations import is_http
from ocldata.io.redaction import redact_location
from ocldata.io.remote_file import BLOCK_SIZE, RemoteFile
from ocldata.prepare.progress import create_progress_bar
from ocldata.terminal import escape_control_characters


def get_url_basename(url: str) -> str:
    """Only HTTP URLs have escapes and queries. In an object key, "%" and "?" are ordinary characters."""
    return unquote(urlsplit(url).path.rpartition("/")[2]) if is_http(url) else redact_location(url).rpartition("/")[2]


def download_file(url: str, directory: Path) -> Path:
    """Fetch a file into `directory`, resuming an earlier run's partial download of the same version."""
    with RemoteFile(url) as remote:
        identity = f"{remote.name} {remote.size} {remote.version_tag}"
        path = directory / xxhash.xxh3_128_hexdigest(identity.encode(errors="surrogateescape"))
        with path.open("ab") as file:
            offset = remote.seek(file.tell())
            required_bytes, free_bytes = (remote.size or offset) - offset, shutil.disk_usage(directory).free
            if required_bytes > free_bytes:
                raise ConfigError(
                    f"{remote.name} needs {required_bytes / 1e9:.1f} GB in {directory}, which has "
                    f"{free_bytes / 1e9:.1f} GB free. Set OCLDATA_CACHE to a larger disk, or use --limit."
                )
            if remote.size is None or remote.version_tag is None:  # The earlier bytes may be of another version.
                file.truncate(offset := remote.seek(0))
            with create_progress_bar(escape_control_characters(get_url_basename(url)), remote.size, "B", offset) as bar:
                while block := remote.read(BLOCK_SIZE):
                    bar.update(file.write(block))
    return path
