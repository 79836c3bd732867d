"""Batched JPEG decoding on a GPU. The pixels are copied back to the host, for the transforms and the cache."""

from queue import SimpleQueue
from typing import Any

import numpy as np
import torch

from ocldata.core.columns import MISSING
from ocldata.errors import ConfigError, import_extra
from ocldata.sources.codecs import jpeg
from ocldata.sources.codecs.images import ImageDecoder, encode_image
from ocldata.sources.codecs.limit import get_size_limit

_STREAM_COUNT = 4  # The number of concurrent calls. Each stream retains its own GPU memory.
_END_OF_IMAGE = b"\xff\xd9"


class GpuJpegDecoder:
    """Decodes on the GPU that is current at construction. Thread-safe, but unusable in a forked process.

    Which decoder takes a file depends on that file alone, so its pixels are the same in any batch.
    """

    def __init__(self, field: str) -> None:
        self._limit = get_size_limit()
        self._device, model = _get_current_gpu(field)
        torchcodec = import_extra("torchcodec", "gpu")
        self.identity = model, torchcodec.__version__
        self._decode_jpeg = torchcodec.decoders.decode_jpeg
        self._streams: SimpleQueue[torch.cuda.Stream | None] = SimpleQueue()
        for _ in range(_STREAM_COUNT):
            self._streams.put(torch.cuda.Stream(self._device) if self._device.type == "cuda" else None)
        # Fail now if the decoder rejects every file, which the CPU fallback would hide.
        self._decode_on_gpu([encode_image("JPEG", {}, np.zeros((64, 64, 3), np.uint8))])

    def decode_files(self, field: str, files: list[Any]) -> list[Any]:
        """Return the pixels of each image file. `MISSING` stays."""
        # The GPU does not detect a truncated file.
        rows = [
            row
            for row, data in enumerate(files)
            if data is not MISSING and data.endswith(_END_OF_IMAGE) and jpeg.read_size(data, self._limit)
        ]
        images = dict(zip(rows, self._decode_with_fallback(field, [files[row] for row in rows]), strict=True))
        return [images[row] if row in images else self._decode_on_cpu(field, data) for row, data in enumerate(files)]

    def _decode_with_fallback(self, field: str, files: list[bytes]) -> list[np.ndarray]:
        try:
            return self._decode_on_gpu(files) if files else []
        except torch.OutOfMemoryError, torch.AcceleratorError:
            raise
        except RuntimeError:
            if (half := len(files) // 2) == 0:
                return [self._decode_on_cpu(field, files[0])]
            return self._decode_with_fallback(field, files[:half]) + self._decode_with_fallback(field, files[half:])

    def _decode_on_cpu(self, field: str, data: Any) -> Any:
        return data if data is MISSING else ImageDecoder(self._limit, np.dtype(np.uint8), field)(data)

    def _decode_on_gpu(self, files: list[bytes]) -> list[np.ndarray]:
        encoded = torch.frombuffer(bytearray().join(files), dtype=torch.uint8).split(list(map(len, files)))
        stream = self._streams.get()
        try:
            with torch.cuda.stream(stream):
                planes = self._decode_jpeg(encoded, device=self._device)
                host = _copy_to_host(torch.cat([image.flatten(1) for image in planes], 1).T)
        finally:
            self._streams.put(stream)
        host.flags.writeable = False  # So that users' code gets copies, and keeping one does not keep the others.
        images, start = [], 0
        for _, height, width in (image.shape for image in planes):
            images.append(host[start : start + height * width].reshape(height, width, 3))
            start += height * width
        return images


def _copy_to_host(pixels: torch.Tensor) -> np.ndarray:
    return torch.empty(pixels.shape, dtype=torch.uint8, pin_memory=pixels.is_cuda).copy_(pixels).numpy()


def _get_current_gpu(field: str) -> tuple[torch.device, str]:
    if not torch.cuda.is_available():
        raise ConfigError(f"decode.{field}: 'gpu' needs an NVIDIA GPU, and torch finds none. Set it to null.")
    return torch.device("cuda", torch.cuda.current_device()), torch.cuda.get_device_name()
