"""How a failure becomes an `Error` that the model can act on."""

import math
import re
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from .calls import Error
from .text import listing as listing
from .text import nearest as nearest
from .text import printable as printable
from .text import shorten as shorten
from .text import well_formed as well_formed

_MAX_MESSAGE = 2000
MASK = "**********"
CHECK = "Check whether it took effect before calling it again."


class ToolError(Exception):
    """A tool's own way to fail: `raise ToolError("No such order.", code="not_found")`.

    The model reads the words as they are, except for the batch's `Sensitive` values.

    Args:
        message: What went wrong.
        code: A short name for the failure.
        retryable: The failure is transient. Read-only and idempotent tools are then retried.
        retry_after: Seconds to wait, or a `Retry-After` header as it came. Implies `retryable`.
        suggestion: What the model can do about it.
        outcome_unknown: The request may have arrived although no reply came. A write is then
            answered with the code `outcome_unknown`.
    """

    # For a subclass that sets only some of them.
    message, code, retryable = "The tool failed.", "tool_error", False
    retry_after: float | None = None
    suggestion: str | None = None
    outcome_unknown = False

    def __init__(
        self,
        message: str,
        *,
        code: str = "tool_error",
        retryable: bool = False,
        retry_after: float | timedelta | str | None = None,
        suggestion: str | None = None,
        outcome_unknown: bool = False,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.retryable = retryable or retry_after is not None
        if isinstance(retry_after, timedelta):
            retry_after = retry_after.total_seconds()
        self.retry_after = None if retry_after is None else _seconds(str(retry_after))
        self.suggestion = suggestion
        self.outcome_unknown = outcome_unknown


class ForeignError(ToolError):
    """Another exception read as a `ToolError`. Nobody wrote its text for a model to read."""


class Refusal(Exception):
    """Carries the error of a call that will not run out of the stage that found it."""

    def __init__(self, code: str, message: str, suggestion: str | None = None) -> None:
        self.error = Error(code, message, False, suggestion)


def outcome_unknown(cause: str, retryable: bool = False) -> Error:
    return Error(
        "outcome_unknown", f"{cause} It may or may not have taken effect.", retryable, CHECK
    )


_CREDENTIALS = re.compile(
    r"""
      (?P<url>://[^\s/:@]{0,200}:)[^\s/]{1,500}(?=@)
    | (?P<scheme>\b(?:bearer|basic)[ ]+)(?=[a-z]*[\d=._~+/-]|(?-i:.[a-z]*[A-Z]))[\w.~+/=-]{6,}
    | (?P<name>(?:pass(?:word|wd|phrase)|pwd|secret|token|(?:api|access|private|secret)[_ -]?key
                 |authorization|credentials?|signature|cookie|(?<=[?&])(?:key|sig|auth))
               \\?["']?[ ]{0,3}[=:][ ]{0,3}(?:(?:bearer|basic|token)[ ]+)?)
      (?:"[^"]*"|'[^']*'|[^\s&,;]+)
    | (?-i:\b(?:[spr]k[-_][\w-]{16,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|xox[a-z]-[\w-]{10,}
               |A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*))
    | -----BEGIN[A-Z ]{0,20}PRIVATE[ ]KEY-----[^-]*
    """,
    re.IGNORECASE | re.VERBOSE,
)


def mask(text: str) -> str:
    """Hide what looks like a credential, and bound the length."""
    # Masking comes before the final cut, which could otherwise leave half a token unrecognised.
    text = _CREDENTIALS.sub(
        lambda found: (found["url"] or found["scheme"] or found["name"] or "") + MASK,
        text[: 2 * _MAX_MESSAGE],
    )
    return shorten(text, _MAX_MESSAGE).encode(errors="replace").decode()


def error_for_model(error: ToolError, scrub: Callable[[str], str]) -> Error:
    """`error` as a call's result holds it.

    A tool's own words stay whole, and are clipped later as values are. The text of any other
    exception may hold a credential, so it is masked and bounded.

    Args:
        error: What `as_tool_error` gave.
        scrub: Takes the batch's known secrets out of a text.
    """
    clean = mask if isinstance(error, ForeignError) else well_formed
    advice = error.suggestion and clean(scrub(str(error.suggestion)))
    return Error(str(error.code), clean(scrub(str(error.message))), bool(error.retryable), advice)


# Matched by name, so that no client library is imported: the standard library, httpx, requests,
# aiohttp, botocore, redis and the providers' SDKs.
_TIMEOUTS = {"TimeoutError", "TimeoutException", "Timeout", "APITimeoutError", "ReadTimeoutError"}
_TRANSIENT = _TIMEOUTS | {
    "ConnectionError",
    "NetworkError",
    "RemoteProtocolError",
    "ClientConnectionError",
    "APIConnectionError",
    "HTTPClientError",
}


def timed_out(exception: BaseException) -> bool:
    return not _TIMEOUTS.isdisjoint(_kinds(exception))


def as_tool_error(exception: BaseException) -> ToolError:
    """Read any exception as a `ToolError`. Its text is not yet masked."""
    while isinstance(exception, BaseExceptionGroup) and len(exception.exceptions) == 1:
        exception = exception.exceptions[0]
    if isinstance(exception, ToolError):
        return exception
    message = type(exception).__name__
    status, retry_after = None, None
    # These read attributes of a stranger's object, and any of them may raise.
    with suppress(Exception):
        if text := str(exception):
            message += f": {text}"
        status, retry_after = _http_reply(exception)
    if status is None:
        transient = not _TRANSIENT.isdisjoint(_kinds(exception))
        return ForeignError(message, retryable=transient, outcome_unknown=timed_out(exception))
    transient = status in (408, 429) or status >= 500
    return ForeignError(
        message, retryable=transient, retry_after=retry_after if transient else None
    )


def _kinds(exception: BaseException) -> list[str]:
    cause = getattr(exception, "reason", None)  # urllib wraps the socket's error
    return [kind.__name__ for kind in (*type(exception).__mro__, *type(cause).__mro__)]


def _http_reply(exception: BaseException) -> tuple[int | None, float | None]:
    response: Any = getattr(exception, "response", None)
    if isinstance(response, dict):  # botocore
        facts = response.get("ResponseMetadata", {})
        return facts.get("HTTPStatusCode"), _retry_after(facts.get("HTTPHeaders", {}))
    for holder in (response, exception):
        for name in ("status_code", "status", "code"):
            status = getattr(holder, name, None)
            if isinstance(status, int) and 400 <= status <= 599:
                return status, _retry_after(getattr(holder, "headers", None) or {})
    return None, None


def _retry_after(headers: Any) -> float | None:
    return _seconds(headers.get("Retry-After") or headers.get("retry-after") or "")


def _seconds(text: str) -> float | None:
    """`Retry-After` holds seconds or an HTTP date."""
    from email.utils import parsedate_to_datetime

    with suppress(ValueError):
        return max(0.0, float(text)) if math.isfinite(float(text)) else None
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(text).timestamp() - time.time())
    return None
