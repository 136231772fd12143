"""The instruments of one meter provider. No attribute takes a value that a model made up."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from opentelemetry.metrics import CallbackOptions, Meter, Observation

from .._base.calls import Error
from .._planning.records import CallRecord
from .critical_path import tool_name
from .summary import Summary

_BUCKETS = [0.01 * 2**power for power in range(14)]  # those of the GenAI conventions
_DENIALS = ("denied", "permission_denied")
_TOOL = "gen_ai.tool.name"


class Metrics:
    """Counts and times the calls of every batch that reports to one meter."""

    def __init__(self, meter: Meter) -> None:
        def seconds(name: str, description: str) -> Any:
            return meter.create_histogram(
                name, "s", description, explicit_bucket_boundaries_advisory=_BUCKETS
            )

        self._duration = seconds(
            "gen_ai.execute_tool.duration", "From a call's first attempt to its answer."
        )
        self._waits = seconds("toolweave.wait.duration", "What a call waited for one cause.")
        self._batches = seconds("toolweave.batch.duration", "From a batch's start to its results.")
        self._calls = meter.create_counter(
            "toolweave.calls", "{call}", "Calls answered, whether or not they ran."
        )
        self._retries = meter.create_counter(
            "toolweave.retries", "{attempt}", "Attempts that failed and were to be made again."
        )
        self._denials = meter.create_counter(
            "toolweave.denials", "{call}", "Calls that a person, a policy or a scope refused."
        )
        # Counted when it is collected, which spares each call two trips through the SDK.
        self._running: dict[CallRecord, str] = {}
        self._seen: dict[str, int] = {}
        meter.create_observable_up_down_counter(
            "toolweave.calls.in_flight", [self._in_flight], "{call}", "Calls that are running."
        )

    def entered(self, call: CallRecord) -> None:
        """An attempt has begun."""
        self._running[call] = call.job.name
        self._seen[call.job.name] = 0

    def retrying(self, call: CallRecord, error: Error) -> None:
        """An attempt has failed, and another will follow."""
        self._running.pop(call, None)
        self._retries.add(1, {_TOOL: call.job.name, "error.type": error.code})

    def answered(self, call: CallRecord, context: Any) -> None:
        """The call has its result. `context` holds the span that exemplars are to name."""
        self._running.pop(call, None)
        result, name = call.result, tool_name(call.job)
        assert result is not None
        for cause, seconds in (call.waited or {}).items():
            self._waits.record(seconds, {_TOOL: name, "toolweave.cause": cause}, context)
        # The items of an `[each]` call are counted, and a paused call when it is decided.
        if call.items is not None or call.step.provisional:
            return
        facts = {_TOOL: name, "gen_ai.tool.type": "function"}
        if result.error is not None:
            facts["error.type"] = result.error.code
            if result.error.code in _DENIALS and not call.attempts:
                self._denials.add(1, facts, context)
        self._calls.add(1, facts, context)
        if call.started is not None:
            self._duration.record(result.ended - result.started, facts, context)

    def finished(self, summary: Summary, context: Any) -> None:
        """A batch has ended."""
        facts = {} if summary.error is None else {"error.type": summary.error}
        self._batches.record(summary.seconds, facts, context)

    def _in_flight(self, _: CallbackOptions) -> Iterable[Observation]:
        # Copies, because batches go on in other threads.
        counts = self._seen.copy() | Counter(self._running.copy().values())
        return [Observation(count, {_TOOL: name}) for name, count in counts.items()]
