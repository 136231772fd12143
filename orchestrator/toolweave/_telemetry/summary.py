"""What telemetry is told of a batch as a whole when it ends."""

from typing import NamedTuple


class Summary(NamedTuple):
    """How a batch ended.

    Attributes:
        calls: How many calls it had.
        failed: How many of them failed. One that awaits approval has not.
        pending: How many requests wait for approval.
        seconds: From its start to its results.
        error: Why it ended early, as an error's code or an exception's type.
    """

    calls: int
    failed: int
    pending: int
    seconds: float
    error: str | None
