"""Limits on the size and the nesting depth of one decoded value."""

from ocldata.io.storage import read_size_variable

SIZE_LIMIT_VARIABLE = "OCLDATA_MEMBER_LIMIT"
MAX_DEPTH = 100
"""Collating, copying and pickling recurse once or more per level."""


def get_size_limit() -> int:
    limit = read_size_variable(SIZE_LIMIT_VARIABLE)
    return 2**30 if limit is None else limit


def check_size(description: str, size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(
            f"{description} would decode to {size:,} bytes or more, past the limit of {limit:,}. "
            f"If it is not damaged, raise {SIZE_LIMIT_VARIABLE} (for example to 4G)."
        )


def check_image_size(height: int, width: int, pixel_bytes: int, limit: int) -> None:
    check_size(f"an image of {width} x {height} pixels", height * width * pixel_bytes, limit)


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"the value is nested deeper than the limit of {MAX_DEPTH} levels")
