"""Retry remote operations after transient errors, and report the others without credentials."""

import logging
import random
import re
import time
from collections.abc import Callable, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any, NamedTuple

from ocldata.errors import DataError, MissingDataError, OcldataError
from ocldata.io.redaction import redact_location, redact_message

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 9
INITIAL_BACKOFF_SECONDS = 0.1  # Doubles after each attempt.

_MAX_COMMAND_ATTEMPTS = 3  # An exit status does not say whether the error is transient.
_MAX_RETRY_AFTER_SECONDS = 900  # Summed over the attempts of one operation.
_jitter = random.SystemRandom()


class CommandError(Exception):
    """A `pipe:` command failed."""


class RequestRefusedError(DataError):
    """The server permanently refuses this request, such as with status 401 or 403."""


class ErrorClassification(NamedTuple):
    error_type: type[DataError]
    reason: str
    max_attempts: int = 1
    retry_after_seconds: float = 0


def call_with_retries[T](
    function: Callable[[], T], location: str, connection_attempts: int = MAX_ATTEMPTS, verb: str = "read"
) -> T:
    """Call `function`, which accesses `location`, until it succeeds or fails permanently.

    Args:
        function: The operation. An `OcldataError` from it is never retried.
        location: The path, URL or command, for messages.
        connection_attempts: The number of attempts after errors that have no HTTP status.
        verb: Completes the message "Cannot ...".
    """
    name, attempt, total_retry_after = redact_location(location), 0, 0.0
    while True:
        attempt += 1
        try:
            return function()
        except OcldataError:
            raise
        except Exception as error:
            error_type, reason, max_attempts, retry_after = classify_error(error, location, connection_attempts)
        # Outside the handler, so that the original error, which may hold the whole URL, is not chained.
        total_retry_after += retry_after
        if attempt >= max_attempts or total_retry_after > _MAX_RETRY_AFTER_SECONDS:
            attempts = f" after {attempt} attempts" if attempt > 1 else ""
            raise error_type(f"Cannot {verb} {name}{attempts}: {reason.rstrip('.')}.")
        log.log(logging.WARNING if attempt > 2 or retry_after else logging.INFO, "Retrying %s: %s", name, reason)
        time.sleep(retry_after + INITIAL_BACKOFF_SECONDS * 2 ** (attempt - 1) * _jitter.uniform(0.5, 1))


def classify_error(error: BaseException, location: str, connection_attempts: int) -> ErrorClassification:
    if isinstance(error, FileNotFoundError) and re.search(r"::https?://", location):
        error = error.__cause__ or error  # fsspec reports every failed HTTP lookup as a missing file.
    cause = error.__cause__ if isinstance(error, OSError) else None  # s3fs and huggingface_hub keep the response there.
    status, headers, detail = _get_response(error) or _get_response(cause) or (0, {}, "")
    if status in (404, 410) or (isinstance(error, FileNotFoundError) and not status):
        return ErrorClassification(MissingDataError, "it does not exist")
    if status:
        reason = f"the server answered {status}"
        reason += f" ({redact_message(detail, location).rstrip('.')})" if detail else ""
        if status in (408, 425, 429) or status >= 500 or isinstance(error, TimeoutError):
            retry_after = _parse_retry_after(headers.get("retry-after", ""))
            reason += f" with Retry-After: {retry_after:.0f}" if retry_after else ""
            return ErrorClassification(DataError, reason, MAX_ATTEMPTS, retry_after)
        if status in (401, 403) and "hf://" in location:
            reason += ". If the repository exists and is private or gated, set HF_TOKEN to a token that may read it"
        return ErrorClassification(RequestRefusedError, reason)
    type_name = type(error).__name__
    reason = redact_message(str(error), location) or type_name
    if type_name == "NoCredentialsError":
        return ErrorClassification(RequestRefusedError, f"{reason}. For a public bucket, set FSSPEC_S3_ANON=true")
    # gcsfs reports status 403 only by the word "Forbidden".
    if isinstance(error, PermissionError) or "Credential" in type_name or str(error).startswith("Forbidden"):
        return ErrorClassification(RequestRefusedError, reason)
    if isinstance(error, CommandError):
        return ErrorClassification(DataError, reason, _MAX_COMMAND_ATTEMPTS)
    is_from_botocore = type(error).__module__ == "botocore.exceptions"
    is_permanent = (
        location.startswith("/")
        or isinstance(error, ValueError | TypeError | ImportError | IsADirectoryError)
        # Apart from network errors, botocore's errors mean a wrong name, profile or login.
        or (is_from_botocore and not re.search("Connect|Timeout|HTTP|SSL|Read", type_name))
    )
    return ErrorClassification(DataError, reason, 1 if is_permanent else connection_attempts)


def _get_response(error: Any) -> tuple[int, Mapping[str, str], str] | None:
    """The status, headers and message of a failed request, from the error of any HTTP client."""
    response, detail = getattr(error, "response", error), ""
    if isinstance(response, dict):  # botocore
        metadata, description = response.get("ResponseMetadata", {}), response.get("Error", {})
        status, headers = metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders")
        detail = description.get("Message") or description.get("Code", "")
    else:  # httpx and requests; aiohttp; gcsfs
        status = next(filter(None, (getattr(response, name, None) for name in ("status_code", "status", "code"))), None)
        headers = getattr(response, "headers", None)
    return (status, headers or {}, detail) if isinstance(status, int) and status >= 300 else None


def _parse_retry_after(value: str) -> float:
    """The header holds either seconds or a date."""
    if date := parsedate_tz(value):
        return max(mktime_tz(date) - time.time(), 0)
    return float(value) if re.fullmatch(r"[0-9]+(\.[0-9]*)?", value) else 0
