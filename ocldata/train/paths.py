"""Replace files and directories on any file system, without a moment at which they are incomplete."""

import fsspec


def commit_partial(filesystem: fsspec.AbstractFileSystem, path: str) -> None:
    """Rename `path.partial` to `path`. A directory that this replaces is at `path.previous` between the two renames."""
    is_directory = filesystem.isdir(f"{path}.partial")
    if filesystem.exists(path) and (is_directory or filesystem.isdir(path)):  # A rename cannot replace a directory.
        remove_path(filesystem, f"{path}.previous")
        filesystem.mv(path, f"{path}.previous", recursive=True)
    filesystem.mv(f"{path}.partial", path, recursive=is_directory)
    remove_path(filesystem, f"{path}.previous")


def remove_path(filesystem: fsspec.AbstractFileSystem, path: str) -> None:
    if filesystem.exists(path):
        filesystem.rm(path, recursive=True)
