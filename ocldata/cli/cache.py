"""`ocldata cache`: list or clear the cache."""

import argparse
import time
from pathlib import Path

from ocldata.cli.text import format_byte_size, format_count, format_table
from ocldata.core.cache_root import get_cache_root
from ocldata.errors import ConfigError
from ocldata.io.cache_directory import CacheDirectory, CacheEntry
from ocldata.io.cache_location import get_local_cache_root

KINDS = {
    "samples": "results of deterministic steps",
    "indexes": "where the members of shards are",
    "downloads": "uncompressed copies of remote and compressed shards",
    "tables": "uncompressed copies of Parquet and compressed Arrow files",
    "sources": "downloads of an unfinished `ocldata prepare`",
    "demo": "the demo's generated scenes",
    "bench": "temporary files of a running or killed `ocldata bench`",
}
_NODE_LOCAL = ("samples", "bench")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="ocldata cache",
        usage="%(prog)s [list | clear] [KIND...]",
        description="List or clear what ocldata keeps in $OCLDATA_CACHE. All of it is rebuilt on demand.",
        epilog="kinds:\n" + format_table(list(KINDS.items())),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("action", nargs="?", choices=("list", "clear"), default="list", help="default: list")
    parser.add_argument("kinds", nargs="*", metavar="KIND", help="default: all")
    options = parser.parse_args(argv)
    for kind in set(options.kinds) - KINDS.keys():
        parser.error(f"there is no kind {kind!r}. Choose from: {', '.join(KINDS)}.")
    roots = list(dict.fromkeys(filter(None, [get_cache_root(), get_local_cache_root()])))
    kinds = [kind for kind in KINDS if kind in (options.kinds or KINDS)]
    directories = [root / kind for root in roots for kind in kinds if root == roots[0] or kind in _NODE_LOCAL]
    try:
        if options.action == "clear":
            _clear_directories(directories)
        else:
            for root in roots:
                _print_entries(root, [directory for directory in directories if directory.parent == root])
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ConfigError(f"Cannot {options.action} {error.filename}: {error.strerror}.") from None


def _print_entries(root: Path, directories: list[Path]) -> None:
    rows, total_size = [], 0
    for directory in directories:
        if entries := CacheDirectory(directory).list_entries()[::-1]:
            total_size += (size := sum(entry.size for entry in entries))
            contents = f"{KINDS[directory.name]} ({len(entries):,})"
            rows.append([directory.name, format_byte_size(size), _format_age(entries[0]), contents])
            for entry in entries:
                if label := _read_label(entry):
                    rows.append(["", format_byte_size(entry.size), _format_age(entry), f"  {label}"])
    print(f"{root} holds {format_byte_size(total_size) if rows else 'nothing'}.")
    if rows:
        print(format_table([["kind", "size", "last use", "contents"], *rows], right={1}))


def _clear_directories(directories: list[Path]) -> None:
    freed_bytes = kept_count = 0
    for directory in map(CacheDirectory, directories):
        for entry in directory.list_entries():
            if directory.remove_entry(entry.path):
                freed_bytes += entry.size
            else:
                kept_count += 1
    kept = f" Kept {format_count(kept_count, 'file')} that a job is writing." if kept_count else ""
    print(f"Freed {format_byte_size(freed_bytes)}.{kept}")


def _read_label(entry: CacheEntry) -> str:
    try:
        return (entry.path / "label").read_text("utf-8", "backslashreplace")
    except FileNotFoundError, NotADirectoryError:
        return ""


def _format_age(entry: CacheEntry) -> str:
    seconds = time.time() - entry.used_at
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= length:
            return f"{format_count(int(seconds // length), unit)} ago"
    return "just now"
