"""How a failure becomes an `Error` that the model can act on."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

from .calls import Error
from .client_errors import judge, retry_after_seconds
from .text import well_formed

_LONGEST_SECRET = 6000

MASK = "**********"
"""Stands for a secret."""

CHECK = "Check whether it took effect before calling it again."
"""The suggestion for a write that may have been carried out."""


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
        self.retry_after = None if retry_after is None else retry_after_seconds(str(retry_after))
        self.suggestion = suggestion
        self.outcome_unknown = outcome_unknown


class ForeignError(ToolError):
    """Another exception read as a `ToolError`. Nobody wrote its text for a model to read."""


class Refusal(Exception):
    """Raised for a call that will not run, and caught to make its result.

    It takes the `code`, `message` and `suggestion` of an `Error`, which it holds as `error`.
    """

    def __init__(self, code: str, message: str, suggestion: str | None = None) -> None:
        self.error = Error(code, message, False, suggestion)


def outcome_unknown(cause: str, retryable: bool = False) -> Error:
    """The error of a write that may have been carried out. `cause` says what happened."""
    cause += "" if cause.endswith((".", "!", "?")) else "."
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
               |A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|(?<!-)eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*))
    | -----BEGIN[A-Z ]{0,20}PRIVATE[ ]KEY-----[^-]*
    """,
    re.IGNORECASE | re.VERBOSE,
)


def mask(text: str, *, limit: int | None = 2000) -> str:
    """`text` without what looks like a credential.

    Args:
        text: From an exception or another program.
        limit: About how many characters to keep, of the start and the end. None keeps all.
    """
    if limit is None:
        return well_formed(_masked(text))
    # Masking comes before the final cut, which could otherwise leave half a token unrecognised.
    searched, tail = limit + _LONGEST_SECRET, limit // 3
    if len(text) > 2 * searched:
        start, end = _masked(text[:searched]), _masked(text[-searched:])
    elif len(start := (end := _masked(text))) <= limit:
        return well_formed(start)
    return well_formed(f"{start[: limit - tail]}…{end[len(end) - tail :]}")


def _masked(text: str) -> str:
    return _CREDENTIALS.sub(
        lambda found: (found["url"] or found["scheme"] or found["name"] or "") + MASK, text
    )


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


def as_tool_error(exception: BaseException) -> ToolError:
    """Any exception as a `ToolError`, which says whether to retry. Its text is not yet masked."""
    while isinstance(exception, BaseExceptionGroup) and len(exception.exceptions) == 1:
        exception = exception.exceptions[0]
    if isinstance(exception, ToolError):
        return exception
    message = type(exception).__name__
    with suppress(Exception):  # its `__str__` may raise
        if text := str(exception):
            message += f": {text}"
    transient, unknown, retry_after = judge(exception)
    return ForeignError(
        message, retryable=transient, retry_after=retry_after, outcome_unknown=unknown
    )
