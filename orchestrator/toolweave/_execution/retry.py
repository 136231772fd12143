"""Words an attempt's failure for the model, and decides whether to try again."""

import random
from collections.abc import Callable
from typing import NamedTuple

from .._base.calls import Error
from .._base.errors import (
    CHECK,
    ForeignError,
    Refusal,
    as_tool_error,
    error_for_model,
    outcome_unknown,
)
from .._base.text import shorten
from .._planning.job import Job
from .._scheduling.gate import MAX_PAUSE

FIRST_BACKOFF, MAX_BACKOFF = 0.2, 10.0
LOST = Error("outcome_unknown", "Its hold on what it touches was lost while it ran.", False, CHECK)
_UNLEASED = Error("resource_busy", "Not run: its hold on what it touches was lost.", True)


class Failure(NamedTuple):
    """How an attempt went wrong.

    Attributes:
        error: What the model is told, if there is no other attempt.
        transient: The tool began, and the same call might succeed later.
        retry_after: Seconds that the service asked to be left alone.
        unknown: It was a write, and may have taken effect.
    """

    error: Error
    transient: bool = False
    retry_after: float | None = None
    unknown: bool = False

    def retry_in(self, job: Job, attempts: int) -> float | None:
        """Seconds until the job's next attempt, if it is to have one."""
        assert job.tool is not None
        asked, retries = self.retry_after or 0, job.tool.max_retries if job.idempotent else 0
        if not self.transient or attempts > retries or asked > MAX_PAUSE:
            return None
        backoff: float = min(MAX_BACKOFF, FIRST_BACKOFF * 2 ** min(attempts - 1, 16))
        return max(asked, backoff * random.uniform(0.5, 1))


def failure_of(
    job: Job,
    stopped: Error | None,
    raised: BaseException | None,
    began: bool,
    scrub: Callable[[str], str],
) -> Failure:
    """What an attempt's end means.

    Args:
        job: Its call.
        stopped: Why the batch stopped it, if it did.
        raised: What the tool raised. None for a cancellation.
        began: Whether the tool was started.
        scrub: Takes the batch's secrets out of a text.
    """
    own = None
    if stopped is not None or raised is None:
        error = stopped or Error("cancelled", "The tool was cancelled from within.")
    elif isinstance(raised, Refusal):
        error = raised.error
    else:
        own = as_tool_error(raised)
        error = error_for_model(own, scrub)
    if not began:
        return Failure(_UNLEASED if error is LOST else error)
    transient, retry_after = error.retryable, None if own is None else own.retry_after
    cut_short = stopped is not None or raised is None or error.code == "cancelled"
    if job.writes and (cut_short or (own is not None and own.outcome_unknown)):
        error = outcome_unknown(shorten(error.message, 2000), job.idempotent)
        return Failure(error, transient, retry_after, unknown=True)
    if transient and not job.idempotent and isinstance(own, ForeignError):
        error = Error(error.code, error.message, False, CHECK)
    return Failure(error, transient, retry_after)
