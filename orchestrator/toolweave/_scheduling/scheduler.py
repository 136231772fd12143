"""Decides when each call of one batch may go. It does no I/O and reads no clock.

A driver reports events by calling methods, then carries out `commands` in order.

Rules:

1. A step goes once the steps whose values it uses are answered, and no earlier step with a
   conflicting claim is left in the table.
2. Being answered and leaving the table are separate. A step that will never run is answered at
   once but keeps its place, or those behind it would overtake one that still runs ahead of it.
3. What an unsuccessful step does to later ones is settled as it leaves the table. Its claims are
   final then and every step it conflicts with is still waiting, so the outcome of a batch does not
   depend on the order in which its calls finish.
4. A write also waits for its preconditions, and is skipped if one did not succeed.
5. A failure does not skip the steps that were added once it had been `acknowledge`d. Whoever added
   those knew of it.
"""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from enum import Enum, auto
from operator import attrgetter

from .._base.calls import Error
from .._base.text import listing, shorten
from .claim_table import ClaimTable, conflict
from .claims import USE, WRITE, Claim
from .step import ASKING, GONE, RUNNING, UNBOUND, WAITING, Step


class Command(Enum):
    """What the scheduler asks its driver to do about a step."""

    NARROW = auto()
    """Some values that the step uses have arrived. Report its claims with `narrow`."""
    BIND = auto()
    """All have. Report `bound`, `answer` or `expand`."""
    ASK = auto()
    """It needs approval. Report `approve`, `answer` or `pause`."""
    START = auto()
    """Run it. Report `answer`."""
    SETTLE = auto()
    """It has its answer."""
    REKEY = auto()
    """It may have made a link. Report `rekey` until it returns False, then `release`."""


NARROW, BIND, ASK, START, SETTLE, REKEY = Command


class Scheduler:
    """Orders the steps of one batch.

    Args:
        rekeys: Whether a step may claim a file, whose key a write can change.

    Attributes:
        commands: What the driver has yet to carry out, oldest first.
        steps: All that have been added.
        unanswered: How many steps have no answer yet.
        left: If the driver sets this to a list, each step is appended as it leaves the table.
    """

    __slots__ = (
        "_acknowledged",
        "_cut",
        "_guarded",
        "_held",
        "_marks",
        "_open",
        "_table",
        "_unguarded",
        "commands",
        "left",
        "rekeys",
        "steps",
        "unanswered",
    )

    def __init__(self, rekeys: bool = False) -> None:
        self.commands: deque[tuple[Command, Step]] = deque()
        self.steps: list[Step] = []
        self.unanswered = 0
        self.left: list[Step] | None = None
        self.rekeys = rekeys
        self._table: ClaimTable[Step] = ClaimTable()
        self._acknowledged = 0
        self._open = True
        self._cut: Error | None = None
        self._held: list[Step] = []
        # Writes that wait for a precondition, and those whose precondition has just been answered.
        self._guarded: dict[Step, list[Step]] = {}
        self._unguarded: list[tuple[Step, Step | None]] = []
        # Steps that left the table without succeeding, by what that means for later ones.
        self._marks: dict[str, ClaimTable[Step]] = {}

    def add(self, step: Step) -> None:
        """The next step in order. If it has no sources, report as for `BIND` without being told."""
        self.unanswered += 1
        self.steps.append(step)
        self._table.add(step.order, step, step.claims)
        if step.sources:
            for source in step.sources:
                if not source.answered:
                    step.missing += 1
                    if source.dependents is None:
                        source.dependents = []
                    source.dependents.append(step)
            if step.missing < len(step.sources):
                self._source_answered(step)

    def close(self, cut: Error | None = None) -> None:
        """Stop holding writes back. With `cut`, the model's turn ended badly and none may run."""
        self._open, self._cut = False, cut
        while self._held:
            held, self._held = self._held, []
            self._advance(held)

    def narrow(self, step: Step, claims: Sequence[Claim], writes: bool | None = None) -> None:
        """More is known of what a step that has not started touches, or of whether it writes."""
        if step.state is RUNNING or step.state is GONE:
            return
        if writes is not None:
            step.writes = writes
        if claims != step.claims:
            step.claims = claims
            woken = self._table.remove(step.order)
            self._table.add(step.order, step, claims)
            self._advance([step, *woken], step.after)

    def bound(self, step: Step, needs_approval: bool = False) -> None:
        """The step's arguments and claims are final, and it is permitted."""
        step.state = WAITING
        if needs_approval:
            step.needs_approval = True
        if self._table.wait(step.order, step.claims):
            step.waited_for = "claims"
        elif self._reached(step):
            self._advance(self._leave(step), step)

    def expand(self, step: Step, items: Sequence[Step]) -> None:
        """An `[each]` step gives its place to its items. Report each as for `BIND`."""
        step.items, step.missing, step.state = items, len(items), GONE
        for item in items:
            item.acknowledged = step.acknowledged
            self.add(item)
        if not items:
            self._settle(step, None)
        self._advance(self._table.remove(step.order), step.after)

    def approve(self, step: Step) -> None:
        """The step that was asked about may run."""
        step.approved = True
        self.bound(step)

    def pause(self, step: Step, error: Error) -> None:
        """Nobody is here to approve the step. It is answered with `error`, for now."""
        step.provisional = True
        self.answer(step, error)

    def answer(
        self, step: Step, error: Error | None, ran: bool = False, still_running: bool = False
    ) -> None:
        """The step `ran`, or will not. If it is `still_running`, report `release` or `give_up`."""
        step.ran = ran
        self._settle(step, error)
        if still_running:
            self._skip_writes_behind(step)
            self._advance(())
        elif step.state is RUNNING:
            if (woken := self._leave(step)) or self._unguarded:
                self._advance(woken, step)
        else:
            step.state = WAITING
            self._advance([step], step.after)

    def abort(self, steps: Sequence[Step], stop: Callable[[Step], Error | None]) -> None:
        """Answer those of the steps, and of their items, that have no answer yet.

        Args:
            steps: Those to end.
            stop: Gives a step's answer. For one that runs, it gives None and stops it instead.
        """
        leaves = {one for step in steps for one in ([step] if step.items is None else step.items)}
        # Last first, so that no step is skipped for another's having been cancelled.
        for step in sorted(leaves, key=attrgetter("order"), reverse=True):
            if not step.answered and (error := stop(step)) is not None and not step.answered:
                self.answer(step, error)

    def acknowledge(self, step: Step, order: int) -> None:
        """Whoever adds the steps from `order` on has seen this one's answer."""
        self._acknowledged = max(self._acknowledged, order)
        for one in (step, *(step.items or ())):
            if not one.acknowledged:
                one.acknowledged = order
                if one.state is GONE and one.items is None and _blocks_writes(one):
                    self._marks[_fate(one)].remove(one.order)
                    self._mark_failure(one)

    def withdraw(self, step: Step, error: Error) -> None:
        """As the batch ends: nothing will come of this step's pause after all."""
        step.provisional, step.error = False, error

    def retract(self, steps: Collection[Step], add_again: Callable[[], None]) -> None:
        """Forget steps that are not running, among them all that use them or are their items.

        Args:
            steps: None is a write that has left the table.
            add_again: Adds new steps in their places, before any other can move up.
        """
        woken: list[Step] = []
        for step in steps:
            self.unanswered -= not step.answered
            if step.state is not GONE:
                woken += self._table.remove(step.order)
            step.answered, step.state = True, GONE
        self.steps[:] = [step for step in self.steps if step not in steps]
        for step in self.steps:
            if step.dependents:
                step.dependents = [one for one in step.dependents if one not in steps]
        add_again()
        self._advance(woken)

    def release(self, step: Step) -> None:
        """An answered step has no more reason to keep its place."""
        if step.state is RUNNING:
            self._advance(self._leave(step, rekeyed=True), step)

    def give_up(self, step: Step) -> None:
        """Its thread runs on. Steps that conflict with it are not to wait any longer."""
        if step.state is RUNNING:
            self._mark("busy", step, step.claims)
            self.release(step)

    def covered(self, step: Step) -> list[Step]:
        """The waiting steps whose file keys `step` may have changed."""
        keys = [key for key, mode in step.claims if mode == WRITE and key[:1] in ((), ("file",))]
        found = {other for key in keys for other in self._table.covered(step.order, key)}
        return sorted(found, key=attrgetter("order"))

    def rekey(self, step: Step, claims_of: Callable[[Step], Sequence[Claim]]) -> bool:
        """On `REKEY`: narrow the steps that are `covered`. Returns whether to do so once more.

        `covered` stops at the next write of the same key. If that one moves, there may be others.
        """
        moved = False
        for other in self.covered(step):
            if other.state in (UNBOUND, WAITING):
                before = other.claims
                self.narrow(other, claims_of(other))
                moved = moved or other.claims != before
        return moved

    def _advance(self, steps: Sequence[Step], after: Step | None = None) -> None:
        # A loop, not recursion: one failure can pass down a line of 10,000 writes.
        work = deque((step, after) for step in steps)
        while work or self._unguarded:
            if not work:
                work += self._unguarded
                self._unguarded.clear()
            step, after = work.popleft()
            if step.state is WAITING:
                step.after = after or step.after
                if self._table.wait(step.order, step.claims):
                    step.waited_for = "claims"
                elif self._reached(step):
                    work.extend((woken, step) for woken in self._leave(step))

    def _reached(self, step: Step) -> bool:
        """Nothing stands ahead of the step. Returns True if it is to leave without running."""
        if step.answered:
            return True
        if (self._open or self._cut) and (step.writes or step.needs_approval):
            if self._cut:
                self._settle(step, self._cut)
                return True
            step.waited_for = "turn"
            self._held.append(step)
            return False
        if step.preconditions and step.writes and self._lacks_precondition(step):
            return step.answered
        if self._marks and self._hindered(step):
            return True
        if step.needs_approval and not step.approved:
            step.state = ASKING
            self.commands.append((ASK, step))
        else:
            step.state = RUNNING
            self.commands.append((START, step))
        return False

    def _lacks_precondition(self, step: Step) -> bool:
        """Makes the step wait for a precondition that has no answer, or skips it for a bad one."""
        for one in reversed(step.preconditions):  # the last tends to end last
            if not one.answered:
                step.waited_for = "claims"
                self._guarded.setdefault(one, []).append(step)
                return True
        if failed := [one for one in step.preconditions if one.error is not None]:
            self._skip(step, max(failed, key=_precedence), "It must follow a success of")
        return bool(failed)

    def _hindered(self, step: Step) -> bool:
        """Answers the step if an earlier one that it conflicts with stops it from running."""
        effects = _effects(step) if step.writes else ()
        culprit = self._marked("failed", step, effects)
        if culprit is None and not step.needs_approval:
            culprit = self._marked("denied", step, effects)
        # One that needs approval is asked first, so that all requests are put together.
        if culprit is None and (step.approved or not step.needs_approval):
            culprit = self._marked("paused", step, step.claims)
        if culprit is not None:
            self._skip(step, culprit, "It comes after")
        elif busy := self._marked("busy", step, step.claims):
            message = f"Not run: {busy.label} is still running and could not be stopped."
            self._settle(step, Error("resource_busy", message, True, "Try again later."))
        return step.answered

    def _leave(self, step: Step, *, rekeyed: bool = False) -> Sequence[Step]:
        if self.rekeys and step.writes and not rekeyed and self.covered(step):
            step.state = RUNNING
            self.commands.append((REKEY, step))
            return ()
        step.state = GONE
        if step.error is not None:
            if step.provisional:
                self._mark("paused", step, step.claims)
            elif step.writes:
                self._mark_failure(step)
        if self.left is not None:
            self.left.append(step)
        return self._table.remove(step.order)

    def _mark(self, kind: str, step: Step, claims: Sequence[Claim]) -> None:
        self._marks.setdefault(kind, ClaimTable()).add(step.order, step, claims)

    def _mark_failure(self, step: Step) -> None:
        self._mark(_fate(step) + _SEEN * bool(step.acknowledged), step, _effects(step))

    def _marked(self, kind: str, step: Step, claims: Sequence[Claim]) -> Step | None:
        table = self._marks.get(kind)
        if table and (first := table.first_before(step.order, claims)):
            return first
        if step.order < self._acknowledged and (table := self._marks.get(kind + _SEEN)):
            for other in table.opposing(claims):
                if other.order < step.order < other.acknowledged:
                    return other
        return None

    def _skip_writes_behind(self, stuck: Step) -> None:
        """They will be skipped whenever it ends, so the batch need not wait to say so."""
        if stuck.writes and stuck.error is not None:
            for step in list(self._table.opposing(_effects(stuck))):
                waiting = step.state is WAITING and not step.answered and step.order > stuck.order
                if waiting and step.writes and conflict(_effects(stuck), _effects(step)):
                    self._skip(step, stuck, "It comes after")

    def _settle(self, step: Step, error: Error | None) -> None:
        step.answered, step.error = True, error
        self.unanswered -= 1
        self.commands.append((SETTLE, step))
        if step.dependents:
            for dependent in step.dependents:
                dependent.missing -= 1
                dependent.after = step
                self._source_answered(dependent)
        if self._guarded:
            self._unguarded += [(write, step) for write in self._guarded.pop(step, ())]
        if (parent := step.parent) is not None:
            parent.missing -= 1
            parent.after = step
            if not parent.missing:
                self._gather(parent)

    def _source_answered(self, step: Step) -> None:
        # Even a step that is sure to be skipped narrows first, so that the claims it leaves behind
        # are the same whichever source was answered first.
        self.commands.append((NARROW if step.missing else BIND, step))

    def skip_if_starved(self, step: Step) -> bool:
        """On `BIND`, after `narrow`: answers the step if a value that it uses will not come."""
        lacking = [source for source in step.sources if source.error is not None]
        if lacking:
            self._skip(step, max(lacking, key=_precedence), "It uses")
            step.state = WAITING
            self._advance([step], step.after)
        return bool(lacking)

    def _skip(self, step: Step, culprit: Step, relation: str) -> None:
        step.cause = root = culprit.cause or culprit
        step.provisional = culprit.provisional
        assert root.error is not None
        fate = _WORDING.get(root.error.code, f"failed ({root.error.code})")
        chain = "which" if culprit is root else f"which did not run because {root.label}"
        message = f"Not run. {relation} {culprit.label}, {chain} {fate}."
        if step.provisional:
            advice = "Do not call it again: it runs once the approval is decided."
        else:
            advice = f"Deal with {root.label} first, then call this again if it is still needed."
        self._settle(step, Error("skipped", message, False, advice))

    def _gather(self, parent: Step) -> None:
        """An `[each]` step succeeds if all of its items did."""
        assert parent.items is not None
        failed = [(item, item.error) for item in parent.items if item.error is not None]
        if not failed:
            self._settle(parent, None)
            return
        first, error = max(failed, key=lambda pair: _precedence(pair[0]))
        parent.provisional = first.provisional
        indexes = listing(item.item for item, _ in failed)
        message = (
            f"{len(failed)} of {len(parent.items)} items did not succeed (indexes: {indexes}). "
            f"Item {first.item}: {shorten(error.message, 2000)}"
        )
        # Calling it again would repeat the items that succeeded.
        self._settle(parent, Error(error.code, message, False, error.suggestion))


_WORDING = {"needs_approval": "is waiting for approval", "denied": "was denied"}
_SEEN = ", acknowledged"


def _blocks_writes(step: Step) -> bool:
    return step.error is not None and step.writes and not step.provisional


def _fate(step: Step) -> str:
    return "denied" if _denied(step) else "failed"


def _denied(step: Step) -> bool:
    """A tool that ran and then said "denied" has failed like any other."""
    root = step.cause or step
    return root.error is not None and root.error.code == "denied" and not root.ran


def _precedence(step: Step) -> tuple[bool, bool]:
    """Among several unsuccessful steps, a pause leaves all open, and a failure beats a denial."""
    return step.provisional, not _denied(step)


def _effects(step: Step) -> list[Claim]:
    """Taking turns at a session says nothing about whether one write relies on another."""
    return [claim for claim in step.claims if claim[1] != USE]
