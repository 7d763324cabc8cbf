"""Telling an outage of the storage from an error that will not pass, and trying again during an outage."""

from __future__ import annotations

import errno
import re
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
RETRY_DELAYS = (0.5, 1.0, 2.0, 4.0, 8.0)
_S3_ERROR = re.compile(r"AWS Error (?P<name>[A-Z_]+)(?: \(HTTP status (?P<status>\d+)\))?")
_PASSING_ERRORS = (
    "NETWORK_CONNECTION", "INTERNAL_FAILURE", "SERVICE_UNAVAILABLE", "SLOW_DOWN", "THROTTLING", "REQUEST_TIMEOUT",
    "REQUEST_EXPIRED", "NO_SUCH_UPLOAD",
)  # fmt: skip
_PASSING_STATUSES = (307, 408, 409, 416, 429)  # 416: an object was replaced by a shorter one while it was read
_PASSING_CODES = re.compile(r"ExpiredToken|TokenRefreshRequired|IncompleteBody|BadDigest")
_WRONG_REGION = re.compile(r"HTTP status 301|PermanentRedirect|AuthorizationHeaderMalformed")
_REGION_FIX = "The bucket is in another region; name its own in the URI, as in s3://bucket/run?region=eu-west-1"


def retrying(action: Callable[[], T]) -> T:
    """Call `action`, and try again after a transient error. One that waiting will not cure is raised at once."""
    for delay in RETRY_DELAYS:
        try:
            return action()
        except OSError as error:
            if _WRONG_REGION.search(str(error)) and _REGION_FIX not in str(error):
                raise OSError(f"{error} {_REGION_FIX}") from None
            if not is_transient(error):
                raise
            time.sleep(delay)
    return action()


def is_transient(error: OSError) -> bool:
    """Return whether waiting may cure this error of the storage."""
    if error.errno is None:  # an object store's answer, of which Arrow gives only the text
        if not (answer := _S3_ERROR.search(str(error))):
            return not isinstance(error, FileNotFoundError)
        status = int(answer["status"] or 0)
        if answer["name"] == "UNKNOWN":
            return not 300 <= status < 500 or status in _PASSING_STATUSES or bool(_PASSING_CODES.search(str(error)))
        return answer["name"] in _PASSING_ERRORS
    return isinstance(error, TimeoutError | ConnectionError) or error.errno in (errno.EIO, errno.ESTALE)
