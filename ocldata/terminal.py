"""Keep field names, keys and paths from acting as terminal control sequences."""

import logging
import re
from typing import Any, TextIO

# C0 and C1 controls except tab and newline, bidirectional overrides, and the undecodable bytes of file names.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Replace each control character by its Python escape, such as `\\x1b`."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


class EscapingWriter:
    """A proxy for a text stream that escapes control characters."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(escape_control_characters(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def install_log_escaping() -> None:
    """Escape the records of ocldata's loggers. A filter on the parent logger would not see those of its children."""
    create_record = logging.getLogRecordFactory()

    def create_escaped_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = create_record(*args, **kwargs)
        if str(record.name).partition(".")[0] == "ocldata":
            record.msg, record.args = escape_control_characters(record.getMessage()), ()
        return record

    logging.setLogRecordFactory(create_escaped_record)
