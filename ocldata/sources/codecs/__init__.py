"""Decoding and encoding of a member's bytes, selected by its extensions."""

from ocldata.sources.codecs.images import IMAGE_EXTENSIONS
from ocldata.sources.codecs.limit import check_size, get_size_limit
from ocldata.sources.codecs.suffixes import DECODE_MODES, decoder, encode, field_name, read_stored_shape

__all__ = [
    "DECODE_MODES",
    "IMAGE_EXTENSIONS",
    "check_size",
    "decoder",
    "encode",
    "field_name",
    "get_size_limit",
    "read_stored_shape",
]
