"""Open a converter's source: a directory, archives or URLs. No archive is extracted to files."""

import io
import os
import re
import tarfile
import tempfile
import threading
import zipfile
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, cast
from urllib.parse import unquote, urlsplit

import xxhash

from ocldata.errors import DataError, MissingDataError
from ocldata.io.connections import list_http_links
from ocldata.io.filesystems import get_filesystem
from ocldata.io.locations import is_http
from ocldata.io.redaction import redact_location
from ocldata.io.remote_file import RemoteFile
from ocldata.io.retries import call_with_retries
from ocldata.prepare.listing import FileListing, InputFile, add_read_context
from ocldata.prepare.remote import download_file, get_url_basename
from ocldata.sources.directory.names import IGNORED_NAMES
from ocldata.sources.directory.walk import walk_directory

_ARCHIVE_SUFFIX = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))$", re.IGNORECASE)


class InputOpener(ExitStack):
    """Opens `source`, or else the published files. Unless `streaming`, remote files go to `download_directory`."""

    def __init__(self, source: str | None, download_directory: Path, streaming: bool) -> None:
        super().__init__()
        self.source, self.download_directory, self.streaming = source, download_directory, streaming
        self.reads_urls = False
        """Reading one of the listed files may use the network."""

    def list_files(
        self, published: Sequence[str] = (), archives: str | None = None, source: str | None = None
    ) -> FileListing:
        """List the source. Archives inside a directory are opened if they have a published name or match `archives`.

        A zip inside another archive is opened if it matches `archives`.
        """
        source = source or self.source
        names = [get_url_basename(url) for url in published]
        if source is None:
            entries = list(zip(names, published, strict=True))
        else:
            entries = _list_remote(source, names) if "://" in source else _list_local(source)

        def should_open(name: str) -> bool:
            base = name.rpartition("/")[2]
            return len(entries) == 1 or base in names or bool(archives and re.fullmatch(archives, base))

        files = self._expand_archives(entries, should_open)
        if archives:
            files = self._expand_nested_zips(files, archives, {name.rpartition("/")[2] for name, _ in entries})
        return FileListing(files, "the download" if source is None else redact_location(source))

    def _expand_nested_zips(
        self, files: Iterable[InputFile], pattern: str, extracted_names: Container[str]
    ) -> Iterator[InputFile]:
        for file in files:
            base = file.name.rpartition("/")[2]
            if base in extracted_names or not (base.endswith(".zip") and re.fullmatch(pattern, base)):
                yield file
                continue
            with add_read_context(file.location), file.open() as stream:
                yield from self._list_zip_members(self._copy_to_temporary_file(stream), file.location)

    def _copy_to_temporary_file(self, stream: IO[bytes]) -> Any:
        """Make a compressed stream seekable. Otherwise each backward seek would restart decompression."""
        file = self.enter_context(tempfile.TemporaryFile(dir=self.download_directory))  # noqa: SIM115
        file.writelines(iter(partial(stream.read, 2**20), b""))
        file.flush()
        return _PositionalReader(file)

    def _expand_archives(
        self, entries: Iterable[tuple[str, str]], should_open: Callable[[str], bool]
    ) -> Iterator[InputFile]:
        for name, address in entries:
            location = unquote(redact_location(address)) if is_http(address) else redact_location(address)
            is_archive = _ARCHIVE_SUFFIX.search(name) and should_open(name)
            self.reads_urls |= "://" in address and (self.streaming or not is_archive)
            if not is_archive:
                yield InputFile(name, location, partial(self._open_file, address, self.streaming))
            elif name.lower().endswith(".zip"):
                with add_read_context(location):
                    yield from self._list_zip_members(self._open_archive(address, self.streaming), location)
            else:
                with add_read_context(location):  # A tar has no table of contents, so it cannot be streamed in part.
                    yield from self._list_tar_members(self._open_archive(address, streaming=False), location)

    def _open_file(self, location: str, streaming: bool) -> io.BufferedReader:
        if "://" in location and streaming:
            return io.BufferedReader(RemoteFile(location), 2**16)
        path = download_file(location, self.download_directory) if "://" in location else location
        with add_read_context(location):
            return open(path, "rb")  # noqa: PTH123 (making a Path takes as long as reading a small file)

    def _open_archive(self, location: str, streaming: bool) -> Any:
        stream = self.enter_context(self._open_file(location, streaming))
        return stream if isinstance(stream.raw, RemoteFile) else _PositionalReader(stream)

    def _list_zip_members(self, stream: IO[bytes], location: str) -> Iterator[InputFile]:
        archive = self.enter_context(zipfile.ZipFile(stream))
        for member in archive.infolist():
            if not member.is_dir():
                name = _normalize_path(member.filename.replace("\\", "/"))
                yield InputFile(name, f"{location}/{name}", partial(archive.open, member), is_archive_member=True)

    def _list_tar_members(self, stream: Any, location: str) -> Iterator[InputFile]:
        archive = self.enter_context(tarfile.open(fileobj=stream))  # noqa: SIM115
        if (decompressor := archive.fileobj) is not stream:
            decompressor.seek(0)
            stream = self._copy_to_temporary_file(cast(IO[bytes], decompressor))
            archive = self.enter_context(tarfile.open(fileobj=stream, mode="r:"))  # noqa: SIM115
        members, lock = archive.getmembers(), threading.Lock()
        stream.seek(archive.offset)
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise DataError(f"{location} is truncated or damaged at byte {archive.offset:,}.")
        for member in members:
            if not member.isdir():
                name = _normalize_path(member.name)
                yield InputFile(name, f"{location}/{name}", partial(_open_member, archive, member), True, lock)


class _PositionalReader(io.RawIOBase):
    """Reads with `pread`, because forked workers share the descriptor's file offset."""

    def __init__(self, file: IO[bytes]) -> None:
        self._descriptor, self._position = file.fileno(), 0
        self._size = os.fstat(self._descriptor).st_size

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        remaining = max(self._size - self._position, 0)
        data = os.pread(self._descriptor, remaining if size < 0 else min(size, remaining), self._position)
        self._position += len(data)
        return data


def _open_member(archive: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes]:
    with suppress(KeyError):
        if stream := archive.extractfile(member):
            return stream
    raise tarfile.TarError("it is neither a file nor a link to a file in the archive")


def _normalize_path(name: str) -> str:
    return "/".join(part for part in name.split("/") if part not in ("", ".", ".."))


def _list_local(source: str) -> list[tuple[str, str]]:
    root = Path(source).expanduser().absolute()
    if not root.exists():
        raise MissingDataError(f"{root} does not exist.")
    if not root.is_dir():
        return [(root.name, str(root))]
    paths = (prefix + name for prefix, names in walk_directory(str(root)) for name in names)
    visible = sorted((path for path in paths if not IGNORED_NAMES.search(path)), key=lambda path: path.split("/"))
    return [(path, f"{root}/{path}") for path in visible]


def _list_remote(url: str, published_names: Sequence[str]) -> list[tuple[str, str]]:
    """List a file or a directory. An HTTP directory without an index is assumed to mirror the published files."""
    if re.search(r"\.(tfrecord[^/]*|[a-z]\w{1,3})$", urlsplit(url).path, re.IGNORECASE):
        return [(get_url_basename(url), url)]
    filesystem, root = call_with_retries(lambda: get_filesystem(url.rstrip("/") + "/"), url)
    if is_http(url):
        links: set[str] = set()
        with suppress(MissingDataError):
            links = list_http_links(root.rstrip("/"))
        listed = [(unquote(path), root + path) for path in sorted(set(_list_http_files(root, links)))]
        return listed or [(name, root + name) for name in published_names]
    paths = [
        path for path in call_with_retries(lambda: filesystem.find(root), url) if path.startswith(root) and path != root
    ]
    return [(path.removeprefix(root).lstrip("/"), filesystem.unstrip_protocol(path)) for path in paths]


def _list_http_files(root: str, links: Iterable[str]) -> Iterator[str]:
    """fsspec's `find` would treat a subdirectory whose request failed as empty."""
    for link in links:
        if link.endswith("/"):
            yield from _list_http_files(root, (link + child for child in list_http_links(root + link.rstrip("/"))))
        else:
            yield link


def compute_source_fingerprint(*sources: str | None) -> str:
    """Hash a URL by its address, and local files by their names, sizes and modification times."""
    digest = xxhash.xxh3_64()
    for source in filter(None, sources):
        if "://" in source:
            digest.update(redact_location(source).encode())
            continue
        for name, path in _list_local(source):
            with suppress(FileNotFoundError):  # A broken link matters only if a converter reads it.
                status = os.stat(path)  # noqa: PTH116
                digest.update(repr((name, status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()
