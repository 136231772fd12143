"""What a running batch shows of itself to permissions, the journal and telemetry.

Those three read these records and never change them, so none of them needs to know the executor.
"""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

from .._base.calls import Result
from .._base.errors import as_tool_error, mask
from .._base.log import logger
from .._base.requests import Decision
from .._scheduling.step import Step
from .config import Config
from .job import Job
from .redaction import Secrets


class BatchInfo:
    """Which batch this is, and whose.

    Attributes:
        id: Names the batch in the journal, in logs and in traces.
        trace_id: Its trace as 32 hex digits, if it has one.
        has_secrets: Its tools take or return secrets, or it may have been handed another batch's.
    """

    __slots__ = ("_secrets", "caller", "config", "deps", "has_secrets", "id", "trace_id")

    def __init__(self, id: str, config: Config, caller: Any, deps: Any) -> None:
        self.id = id
        self.config = config
        self.caller = caller
        self.deps = deps
        self.trace_id: str | None = None
        self.has_secrets = config.has_secrets
        self._secrets: Secrets | None = None

    @property
    def secrets(self) -> Secrets:
        """The secrets that the batch has seen so far."""
        if self._secrets is None:
            self._secrets = Secrets()
        return self._secrets

    def share_secrets(self, outer: "BatchInfo") -> None:
        """Mask what the batch masks whose tool has started this one, and have it do likewise."""
        if outer.has_secrets:
            self._secrets, self.has_secrets = outer.secrets, True

    def describe(self, error: BaseException) -> str:
        """An exception from the application's code as text fit for the model and for records."""
        return mask(self.secrets.scrub(str(as_tool_error(error).message)))

    def complain(self, event: str, error: BaseException, **facts: str) -> None:
        """Log that a hook or the journal raised."""
        with suppress(Exception):  # a full disk fails the log too, and the batch must still end
            if log := logger("toolweave", logging.ERROR):
                cause = self.describe(error)
                log.error(event, **facts, batch=self.id, error=cause, trace_id=self.trace_id)


class CallRecord(Protocol):
    """One call, or one item of an `[each]` call, as far as it has got."""

    @property
    def job(self) -> Job:
        """Its tool, arguments and claims."""

    @property
    def step(self) -> Step:
        """Its state in the scheduler."""

    @property
    def place(self) -> str:
        """Names it in the journal: `3`, or `3.0` for an item, or the name that a driver gave."""

    @property
    def items(self) -> "Sequence[CallRecord] | None":
        """For an `[each]` call, the records of its items."""

    @property
    def result(self) -> Result | None:
        """Its answer, once it has one."""

    @property
    def attempts(self) -> int:
        """How many times its tool has been started."""

    @property
    def started(self) -> float | None:
        """When its first attempt in this run began, on the loop's clock."""

    @property
    def since(self) -> float:
        """When its last wait ended, in seconds from the start of the batch."""

    @property
    def waited(self) -> Mapping[str, float] | None:
        """Seconds spent waiting, by cause."""

    @property
    def reason(self) -> str:
        """Why it needs approval, if it does."""

    @property
    def decision(self) -> Decision | None:
        """The answer to its request for approval."""

    @property
    def proposed(self) -> Any:
        """If the decision changed its arguments, those that were shown, fit to record."""

    @property
    def source(self) -> str | None:
        """Where its answer came from if it did not run: cache, journal, driver or middleware."""

    @property
    def attributes(self) -> Mapping[str, Any] | None:
        """What its driver wants on its span."""
