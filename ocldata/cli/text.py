"""Tables and quantities for the terminal."""

from collections.abc import Container, Sequence
from itertools import zip_longest

from ocldata.terminal import escape_control_characters


def format_table(rows: Sequence[Sequence[object]], right: Container[int] = (), indent: int = 2) -> str:
    """Aligned columns. Those whose indexes are in `right` are right-aligned."""
    cells = [[escape_control_characters(str(cell)).replace("\n", r"\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip_longest(*cells, fillvalue="")]
    lines = (
        "  ".join((cell.rjust if n in right else cell.ljust)(widths[n]) for n, cell in enumerate(row)) for row in cells
    )
    return "\n".join((" " * indent + line).rstrip() for line in lines)


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_byte_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5 or unit == "TB":
            break
        size /= 1000
    return f"{size:.{int(size < 9.95 and unit != 'B')}f} {unit}"
