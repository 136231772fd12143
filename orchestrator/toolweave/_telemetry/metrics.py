"""The instruments of one meter provider. No attribute takes a value that a model made up."""

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from opentelemetry.metrics import CallbackOptions, Meter, Observation

from .._base.calls import Error
from .._planning.job import Job
from .critical_path import tool_name

if TYPE_CHECKING:
    from .._execution.run import Run

_BUCKETS = [0.01 * 2**power for power in range(14)]  # those of the GenAI conventions
_DENIALS = ("denied", "permission_denied")
_TOOL = "gen_ai.tool.name"


class Metrics:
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
        self._running: dict[Job, str] = {}
        self._seen: dict[str, int] = {}
        meter.create_observable_up_down_counter(
            "toolweave.calls.in_flight", [self._in_flight], "{call}", "Calls that are running."
        )

    def enter(self, job: Job) -> None:
        self._running[job] = job.name
        self._seen[job.name] = 0

    def retry(self, job: Job, error: Error) -> None:
        self._running.pop(job, None)
        self._retries.add(1, {_TOOL: job.name, "error.type": error.code})

    def end(self, job: Job, context: Any) -> None:
        self._running.pop(job, None)
        result, name = job.result, tool_name(job)
        assert result is not None
        for cause, seconds in (job.waited or {}).items():
            self._waits.record(seconds, {_TOOL: name, "toolweave.cause": cause}, context)
        # The items of an `[each]` call are counted, and a paused call when it is decided.
        if job.items is not None or job.provisional:
            return
        facts = {_TOOL: name, "gen_ai.tool.type": "function"}
        if result.error is not None:
            facts["error.type"] = result.error.code
            if result.error.code in _DENIALS and not job.attempts:
                self._denials.add(1, facts, context)
        self._calls.add(1, facts, context)
        if job.started is not None:
            self._duration.record(result.ended - result.started, facts, context)

    def finish(self, run: "Run", context: Any) -> None:
        facts = {} if run.aborted is None else {"error.type": run.aborted.code}
        self._batches.record(run.now() - run.began, facts, context)

    def _in_flight(self, _: CallbackOptions) -> Iterable[Observation]:
        # Copies, because batches go on in other threads.
        counts = self._seen.copy() | Counter(self._running.copy().values())
        return [Observation(count, {_TOOL: name}) for name, count in counts.items()]
