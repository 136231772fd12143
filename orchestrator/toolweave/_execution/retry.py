"""Words an attempt's failure for the model, and decides whether to try again."""

import random
from collections.abc import Callable
from typing import NamedTuple

from .._base.calls import Error
from .._base.errors import CHECK, Refusal, ToolError, as_tool_error, outcome_unknown, timed_out
from .._planning.job import Job
from .._scheduling.gate import MAX_PAUSE

FIRST_BACKOFF, MAX_BACKOFF = 0.2, 10.0
LOST = Error("outcome_unknown", "Its hold on what it touches was lost while it ran.", False, CHECK)
_UNLEASED = Error("resource_busy", "Not run: its hold on what it touches was lost.", True)


class Failure(NamedTuple):
    """Attributes:
    transient: The tool began, and the same call might succeed later.
    """

    error: Error
    transient: bool = False
    retry_after: float | None = None

    def retry_in(self, job: Job) -> float | None:
        """Seconds until the job's next attempt, if it is to have one."""
        asked = self.retry_after or 0
        if not self.transient or job.attempts > job.tool.retries or asked > MAX_PAUSE:
            return None
        backoff: float = min(MAX_BACKOFF, FIRST_BACKOFF * 2 ** min(job.attempts - 1, 16))
        return max(asked, backoff * random.uniform(0.5, 1))


def failure_of(
    job: Job,
    stopped: Error | None,
    raised: BaseException | None,
    began: bool,
    clean: Callable[[object], str],
) -> Failure:
    """`raised` is None for a cancellation, which is ours if the attempt was `stopped`."""
    retry_after = None
    if stopped is not None or raised is None:
        error = stopped or Error("cancelled", "The tool was cancelled from within.")
    elif isinstance(raised, Refusal):
        error = raised.error
    else:
        own = as_tool_error(raised)
        advice = own.suggestion and clean(own.suggestion)
        error = Error(str(own.code), clean(own.message), bool(own.retryable), advice)
        retry_after = own.retry_after
    if not began:
        return Failure(_UNLEASED if error is LOST else error)
    transient = error.retryable
    cut_short = stopped is not None or raised is None or error.code == "cancelled"
    if job.writes and (cut_short or (raised is not None and timed_out(raised))):
        error = job.unknown = outcome_unknown(error.message, job.tool.idempotent)
    elif transient and not job.tool.idempotent and not isinstance(raised, ToolError):
        error = Error(error.code, error.message, False, CHECK)
    return Failure(error, transient, retry_after)
