"""An open batch with what drivers need: code that runs calls for a script or another framework."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from .._base.calls import Call, Error, Event
from .._base.requests import Approver, Decisions, Policy
from .._base.values import dump_value
from . import storing
from .admission import NOT_EARLY
from .call_state import CallState
from .feed import checked
from .open_batch import OpenBatch, Submission
from .run import Run


class Driving(TypedDict, total=False):
    """How a driver's batch differs from one that `Orchestrator.open` gives.

    Attributes:
        policy: In place of the orchestrator's.
        approve: Likewise.
        on_event: Called with each `Event`. The batch cannot be iterated.
        name: Names the batch's span. The driver then also names the calls that are to be stored,
            with `key`, and only a driver of the same name can resume the batch.
        undeclared_failures_skip: False lets later writes run after a call has failed whose tool
            declares nothing, or is unknown.
    """

    policy: Policy | None
    approve: Approver | None
    on_event: Callable[[Event], None] | None
    name: str
    undeclared_failures_skip: bool


@dataclass(slots=True)
class Supplied:
    """A call whose answer its driver has already, so that it is neither run nor audited.

    Attributes:
        call: The call.
        value: Its value, which later calls may refer to. It then holds no claims.
        error: Why it did not succeed. It then skips what a call that failed so would.
    """

    call: Call
    value: Any = None
    error: Error | None = None


class DrivenBatch(OpenBatch):
    """What `lowlevel.open_batch` gives. Use every method on the event loop."""

    def __init__(
        self, make_run: Callable[[], Run], driving: Driving, decisions: Decisions | None
    ) -> None:
        super().__init__(make_run)
        self._driving, self._decisions = driving, decisions
        self._lenient = not driving.get("undeclared_failures_skip", True)

    def _take_up(self, run: Run) -> Awaitable[None] | None:
        driving = self._driving
        run.policy = driving.get("policy", run.policy)
        run.approve = driving.get("approve", run.approve)
        run.emit = None if (on_event := driving.get("on_event")) is None else _events_only(on_event)
        if "name" in driving:
            run.span_name = run.driver = driving["name"]
        if self._decisions is None:
            return super()._take_up(run)
        return storing.reopen(run, self._decisions)

    def submit(
        self,
        call: Call,
        *,
        key: str = "",
        early: bool = False,
        attributes: Mapping[str, Any] | None = None,
        untrusted: tuple[str, ...] = (),
        exposed: Sequence[str] = (),
    ) -> Submission:
        """Add a call.

        Args:
            call: The call.
            key: In a batch with a `name`, names the call in the journal and in `Request.key`. It
                starts with a letter and has no dot. A call without one is not stored.
            early: The driver only guesses that it will need the call. Unless that is a read that
                needs no approval and gives no secret, it is answered with the code `not_early`.
                Its span has `toolweave.early`, and stays open for `annotate`.
            attributes: For the call's span.
            untrusted: The untrusted tools whose values the driver may have put into the arguments.
            exposed: The parameters into which it may have put a sensitive value.

        Raises:
            ValueError: An earlier run of the batch had another call under this key.
        """
        run = self._accepting()
        if run.driver is None and run.keyed:
            self._check_repeat([checked(call)])
        elif key and run.keyed:
            run.writer.check_call(checked(call), key)
        (job,) = run.planner.add([checked(call)])
        if (untrusted or exposed) and job.refusal is None:
            job.taint, job.exposed = untrusted, exposed
            run.planner.order(job)
        declined = early and (job.writes or job.holds_secret or job.refusal is not None)
        if declined:
            run.planner.excuse(job)
        (state,) = run.track([job], run.now() - run.began)
        state.early = early
        state.attributes = {**(attributes or {}), "toolweave.early": True} if early else attributes
        if run.driver is not None:
            state.name = key
        if declined:
            state.result, state.source = run.result_of(state, NOT_EARLY), "driver"
        return self._start([state])[0]

    def submit_all(self, calls: Iterable[Call | Supplied]) -> list[Submission]:
        """Add several calls together. A reference may name a later one of them by its id."""
        given: list[Any] = list(calls)
        run = self._accepting()
        if run.driver is None and not any(isinstance(one, Supplied) for one in given):
            return super().submit_all(given)
        plain = [checked(one.call if isinstance(one, Supplied) else one) for one in given]
        first = len(run.calls)
        if run.keyed and run.driver is None:
            self._check_repeat(plain)
        jobs = run.planner.add(plain)
        for one, job in zip(given, run.planner.jobs[first:], strict=True):
            if isinstance(one, Supplied) and one.error is None:
                run.planner.excuse(job)
            elif isinstance(one, Supplied) and one.error is not None:
                run.planner.refuse(job, one.error)
        states = run.track(jobs, run.now() - run.began)
        for one, state in zip(given, states, strict=True):
            if run.driver is not None:
                state.name = ""
            if isinstance(one, Supplied):
                text, media = dump_value(one.value)
                state.result = run.result_of(state, one.error, one.value, text, media)
                state.source = "driver"
        return self._start(states)

    def _start(self, calls: Sequence[CallState]) -> list[Submission]:
        for call in calls if self._lenient else ():
            if call.job.tool is None or not call.job.tool.declared:
                self._local.scheduler.acknowledge(call.step, call.step.order + 1)
        return super()._start(calls)

    def remember(self, name: str, text: str) -> None:
        """Keep text with the batch. With a `key` it is stored before the next write starts.

        Without one, it is stored if the batch pauses.
        """
        self._local.writer.remember(name, text)

    def recall(self, name: str) -> str | None:
        """What `remember` was last given under this name, in this run or an earlier one."""
        return self._local.writer.recall(name)

    def remember_at_finish(self, texts: Mapping[str, str]) -> None:
        """`remember` these, by name, only if this run finishes a batch that paused earlier.

        That is how a driver erases its secrets. A later `resume` must then submit no call.
        """
        self._local.writer.remember_at_finish(texts)

    def holds_secret(self, text: str) -> bool:
        """Whether the text has a secret that this batch knows, or the one around it knew."""
        return bool(self._local.info.secrets.found_in(text))

    def annotate(self, position: int | None, attributes: Mapping[str, Any]) -> None:
        """Add attributes to the span of an early or running call, or with None to the batch's."""
        run = self._local
        if run.observer is None:
            return
        if position is None:
            run.observer.annotate(attributes)
        else:
            call = run.calls[position - 1]
            call.attributes = {**(call.attributes or {}), **attributes}

    def distrust(self) -> None:
        """From now on, treat the batch as one with `untrusted=True`."""
        self._local.planner.distrust()

    def conceal(self, secrets: Collection[str] = ()) -> None:
        """From now on, keep calls' arguments and values out of logs, spans and audit records.

        Args:
            secrets: Texts to mask in requests for approval too.
        """
        self._local.planner.conceal()
        self._local.info.secrets.add(secrets)


def _events_only(on_event: Callable[[Event], None]) -> Callable[[object], None]:
    return lambda event: on_event(event) if isinstance(event, Event) else None
