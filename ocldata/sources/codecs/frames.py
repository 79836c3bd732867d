"""Numbered fields, `video.00000`, `video.00001`, ..., as one sequence that is decoded on demand."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import batched, pairwise, starmap
from operator import getitem
from typing import Any, Self

import numpy as np
import simplejpeg

from ocldata.core import buffers
from ocldata.core.batch import ColumnBatch
from ocldata.core.columns import EncodedColumn, is_tensor
from ocldata.errors import SampleError
from ocldata.sources.codecs import jpeg
from ocldata.sources.codecs.images import ImageDecoder
from ocldata.sources.codecs.limit import check_size

_MAX_DIGITS = 18  # Fits int64.
_FRAMES_PER_READ = 16
_FRAME_MARKERS = (0xC0, 0xC2)  # JPEG's baseline and progressive frame headers.


def parse_frame_field(field: str) -> tuple[str, int] | tuple[None, None]:
    """Return the sequence's name and the frame number: ("video", 5) for "video.00005"."""
    name, _, digits = field.rpartition(".")
    is_numbered = name and digits.isascii() and digits.isdecimal() and len(digits) <= _MAX_DIGITS
    return (name, int(digits)) if is_numbered else (None, None)


def group_frame_fields(fields: Iterable[str], names: Collection[str], kept: Collection[str] = ()) -> tuple[str, ...]:
    """Replace the numbered fields of the sequences in `names` by those names. The fields in `kept` also stay."""
    grouped: dict[str, None] = {}
    for field in fields:
        name, _ = parse_frame_field(field)
        grouped[name if name and name in names else field] = None
        if field in kept:
            grouped[field] = None
    return tuple(grouped)


class FrameSequence:
    """The frames of one sample. It is immutable, and a pickle holds every frame.

    Args:
        name: The field's name without a frame number.
        numbers: The int64 frame numbers, ascending.
        read_members: Returns the encoded frames at indices of `numbers`.
    """

    def __init__(self, name: str, numbers: np.ndarray, read_members: Callable[[np.ndarray], EncodedColumn]) -> None:
        self.name, self.numbers, self._read_members = name, numbers, read_members

    @classmethod
    def from_values(cls, name: str, numbers: Sequence[int], values: Any) -> Self:
        """Wrap decoded frames. `numbers` may be in any order."""
        column = EncodedColumn(np.argsort(numbers).tolist(), [partial(getitem, values)] * len(numbers))
        return cls(name, np.sort(np.array(numbers, np.int64)), column.take)

    @classmethod
    def pop_fields(cls, sample: dict[str, Any], name: str) -> Self | None:
        """Move the numbered fields of `name` from `sample` into a sequence, if there are any."""
        parsed: Mapping[str, Any] = {field: parse_frame_field(str(field)) for field in sample}
        numbers = {field: number for field, (owner, number) in parsed.items() if owner == name}
        return cls.from_values(name, list(numbers.values()), list(map(sample.pop, numbers))) if numbers else None

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[Any]:
        self.check_numbers()
        return self.decode_frames(range(len(self)))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.numbers, self._read_members(np.arange(len(self))).take)

    def check_numbers(self) -> None:
        if (is_repeated := self.numbers[1:] == self.numbers[:-1]).any():
            number = self.numbers[is_repeated.argmax()]
            raise SampleError(f"field '{self.name}' has two members with the frame number {number}")

    def decode_frames(self, indices: Iterable[int]) -> Iterator[Any]:
        """Yield the frames at `indices`. Each is decoded when it is reached."""
        return starmap(self._decode_member, self._iterate_members(indices))

    def stack_frames(self, indices: list[int], limit: int, convert: Callable[[Any], Any] | None = None) -> Any:
        """Return the frames at non-decreasing `indices`: stacked if they are arrays, and else as a list.

        Args:
            indices: A frame whose index repeats is decoded once.
            limit: The maximum size of the stack, in bytes.
            convert: Applied to each decoded frame.
        """

        def decode_member(index: int, payload: Any, decode: Callable[[Any], Any]) -> Any:
            frame = self._decode_member(index, payload, decode)
            return convert(frame) if convert else frame

        members = self._iterate_members(distinct := dict.fromkeys(indices))
        first = decode_member(*(first_member := next(members)))
        if not (isinstance(first, np.ndarray | np.generic) or is_tensor(first)):
            frames = dict(zip(distinct, [first, *starmap(decode_member, members)], strict=True))
            return [frames[index] for index in indices]
        shape = (len(indices), *(first := np.asarray(first)).shape)
        check_size(f"a clip of shape {shape}", len(indices) * first.nbytes, limit)
        stack = buffers.allocate_array(shape, first.dtype)
        stack[0], header = first, None if convert else _find_jpeg_header(*first_member[1:])
        for position, (previous, index) in enumerate(pairwise(indices), 1):
            if index == previous:
                stack[position] = stack[position - 1]
                continue
            _, payload, decode = next(members)
            if header and decode is first_member[2] and _decode_jpeg_into(payload, header, stack[position]):
                continue
            frame = np.asarray(decode_member(index, payload, decode))
            if (frame.dtype, frame.shape) != (first.dtype, first.shape):
                raise SampleError(
                    f"the frames of field '{self.name}' differ in size or dtype: frame {self.numbers[indices[0]]} is "
                    f"{first.dtype} {list(first.shape)}, and frame {self.numbers[index]} is {frame.dtype} "
                    f"{list(frame.shape)}"
                )
            stack[position] = frame
        return stack

    def _iterate_members(self, indices: Iterable[int]) -> Iterator[tuple[int, Any, Callable[[Any], Any]]]:
        for chunk in batched(indices, _FRAMES_PER_READ, strict=False):
            column = self._read_members(np.array(chunk))
            yield from zip(chunk, column.payloads, column.decoders, strict=True)

    def _decode_member(self, index: int, payload: Any, decode: Callable[[Any], Any]) -> Any:
        try:
            return decode(payload)
        except Exception:  # Decoded again by `ColumnBatch`, which classifies the error and names the field.
            ColumnBatch({f"{self.name}.{self.numbers[index]}": EncodedColumn([payload], [decode])}).decode()
            raise


def _find_jpeg_header(data: Any, decode: Callable[[Any], Any]) -> bytes | None:
    """Return a gray or color JPEG's bytes up to its size and channel count, which the frames of a clip often share."""
    if isinstance(decode, ImageDecoder) and data.startswith(jpeg.SIGNATURE):
        for marker, start, stop in jpeg.iterate_segments(data):
            if marker in _FRAME_MARKERS:
                return data[:stop] if data[start + 9] in (1, 3) and b"Exif" not in data else None
    return None


def _decode_jpeg_into(data: bytes, header: bytes, pixels: np.ndarray) -> bool:
    """Decode a JPEG that starts with `header` without parsing it or copying pixels. False if that is not possible."""
    if not data.startswith(header) or data.find(b"Exif", len(header)) >= 0:
        return False
    try:
        simplejpeg.decode_jpeg(data, "RGB", fastdct=False, fastupsample=False, buffer=pixels)
    except ValueError:
        return False
    return True
