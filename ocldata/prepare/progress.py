"""Progress bars that also suit a log file."""

import sys

from tqdm import tqdm


def create_progress_bar(description: str, total: int | None, unit: str, initial: int = 0) -> tqdm:
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(desc=description, total=total, initial=initial, unit=unit, unit_scale=unit == "B", mininterval=interval)
