"""What is known about fields before any sample is loaded."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

Role = Literal["image", "mask", "boxes", "flow"]


@dataclass(frozen=True)
class FieldSpec:
    """A field of one sample. An attribute is None where it is unknown until run time.

    Args:
        dtype: The dtype of its array.
        shape: The shape of its array. A size that varies or is unknown is None.
        role: How geometric transforms and previews treat it.
    """

    dtype: np.dtype | None = None
    shape: tuple[int | None, ...] | None = None
    role: Role | None = None

    def __str__(self) -> str:
        shape = "" if self.shape is None else f"[{','.join('?' if size is None else str(size) for size in self.shape)}]"
        return f"{'' if self.dtype is None else self.dtype}{shape}"


Schema = dict[str, FieldSpec]
