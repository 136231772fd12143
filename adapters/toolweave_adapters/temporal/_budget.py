"""Keeps a batch inside the limits of a Temporal server with its default settings.

Past 2 MB a payload fails its task, past 4 MB a workflow task fails, and either is retried for ever.
Past 50 MB or 51,200 events the workflow is terminated. Results reach the history before the
workflow hears of them, so space for the largest allowed is set aside before a call starts.
"""

from toolweave import Error

MAX_SECONDS = 3650 * 24 * 3600.0
"""Stands for "for ever" in a timer."""

MAX_CALLS = 2_000
MAX_VALUE = 1_000_000
MAX_PAYLOAD = 1_400_000
MAX_HISTORY = 36_000_000
"""These leave a margin for a codec that encrypts and then encodes in base64."""

MAX_REPORTS = 3_000
"""Reports of progress in a batch. Each is a signal, of which Temporal takes 10,000."""

_MAX_TASK = 1_700_000
"""The reply to a query may travel in the same message."""
_MAX_RUNNING = 1_000
_EVENTS = 2_000
"""Bytes of the events around one activity, those of the workflow task that follows included."""

FULL = Error(
    "too_large",
    f"Not run: a durable batch holds {MAX_HISTORY:,} bytes of arguments and values, and is full.",
    False,
    "Call it again in a later turn.",
)
OVERSIZE = Error(
    "too_large",
    f"Not run: with its references filled in, a durable call may take {MAX_VALUE:,} bytes.",
    False,
    "Send less, or refer to a smaller part of the value.",
)


class HistoryBudget:
    """The bytes in a workflow's history, and in its present task.

    It counts for itself: the server's own figure may differ between a run and its replay.
    """

    def __init__(self, max_value_size: int) -> None:
        self._max_value_size = max_value_size
        self._used = 0
        self._in_task = 0
        self._reports = 0

    def spend(self, size: int) -> None:
        """The workflow has put this many bytes in its history."""
        self.receive(size + _EVENTS // 2)
        self._in_task += size + _EVENTS // 2

    def receive(self, size: int) -> None:
        """An activity or a client has."""
        self._used += size

    def receive_report(self, size: int) -> None:
        """A call has reported its progress."""
        self.receive(size + _EVENTS // 2)
        self._reports += 1

    def reports_each(self, calls: int) -> int:
        """How many reports a call may send, if this many calls may yet send as many."""
        return max(0, MAX_REPORTS - self._reports) // calls

    def admits(self, size: int, running: int) -> bool:
        """Whether a call with an input of this size can start beside those that run."""
        return running < _MAX_RUNNING and self._free(running + 1) >= size

    def admits_check(self, running: int) -> bool:
        """Checks may overdraw, so that they seldom wait for the calls that take up the budget."""
        return self._free(running) > -MAX_VALUE // 2

    def _free(self, running: int) -> int:
        return MAX_HISTORY - self._used - running * (self._max_value_size + _EVENTS)

    def task_admits(self, size: int) -> bool:
        """Whether this much more fits in the message that ends the workflow's task."""
        return not self._in_task or self._in_task + size <= _MAX_TASK

    def new_task(self) -> None:
        """The workflow has waited, so its next commands go in another message."""
        self._in_task = 0
