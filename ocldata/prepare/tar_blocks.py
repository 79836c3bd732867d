"""The blocks of a tar, so that workers can make them. They equal those of webdataset's `TarWriter`."""

import tarfile


def create_member_blocks(name: str, data: bytes) -> tuple[bytes, bytes, bytes]:
    """The header, the data and the padding of a read-only file with no owner and no time."""
    return _create_header(name, len(data)), data, bytes(-len(data) % tarfile.BLOCKSIZE)


def create_archive_trailer(position: int) -> bytes:
    marker_size = 2 * tarfile.BLOCKSIZE
    return bytes(marker_size + -(position + marker_size) % tarfile.RECORDSIZE)


def _create_pax_header(name: str, size: int) -> bytes:
    info = tarfile.TarInfo(name)
    info.size, info.mode = size, 0o444
    return info.tobuf(tarfile.PAX_FORMAT, "utf-8")


_HEADER_TEMPLATE = _create_pax_header("", 0)
_TEMPLATE_CHECKSUM = int(_HEADER_TEMPLATE[148:154], 8) - sum(_HEADER_TEMPLATE[124:135])


def _create_header(name: str, size: int) -> bytes:
    """Patching a template is ten times as fast as `tarfile`, which only makes headers that need PAX records."""
    if len(name) > tarfile.LENGTH_NAME or not name.isascii() or size >= 8**11:
        return _create_pax_header(name, size)
    text, digits = name.encode(), b"%011o" % size
    checksum = b"%06o" % (_TEMPLATE_CHECKSUM + sum(text) + sum(digits))
    return b"".join(
        (text, _HEADER_TEMPLATE[len(text) : 124], digits, _HEADER_TEMPLATE[135:148], checksum, _HEADER_TEMPLATE[154:])
    )
