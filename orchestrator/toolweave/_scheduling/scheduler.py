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
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from .._base.calls import Error
from .._base.errors import listing
from .claim_table import ClaimTable, conflict
from .claims import USE, WRITE, Claim

ITEM_SPACE = 1 << 32
"""The gap between the orders of two calls. The items of an `[each]` call go in between."""


class Command(Enum):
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
    """It may have made a link. `narrow` the steps it has `covered`, then report `release`."""


NARROW, BIND, ASK, START, SETTLE, REKEY = Command


class State(Enum):
    UNBOUND = auto()
    WAITING = auto()
    ASKING = auto()
    RUNNING = auto()
    """Started, or answered while its thread runs on. Only the driver can move it on."""
    GONE = auto()


UNBOUND, WAITING, ASKING, RUNNING, GONE = State


@dataclass(slots=True, eq=False, repr=False)
class Step:
    """A call, as far as scheduling goes.

    Attributes:
        missing: How many of its sources are unanswered.
        cause: The step whose failure, denial or pause is at the root of this one being skipped.
        provisional: Its answer stands only until the batch is resumed.
        waited_for: What last held it back, as one of `CAUSES`.
        after: The step whose end let it go.
    """

    order: int = field(init=False)
    position: int = field(init=False)
    name: str = field(init=False)
    claims: Sequence[Claim] = field(init=False)
    writes: bool = False
    needs_approval: bool = False
    sources: Sequence["Step"] = ()
    parent: "Step | None" = None
    item: int | None = None

    state: State = UNBOUND
    answered: bool = False
    error: Error | None = None
    dependents: "list[Step] | None" = None
    items: "Sequence[Step] | None" = None
    missing: int = 0
    approved: bool = False
    attempts: int = 0
    cause: "Step | None" = None
    provisional: bool = False
    waited_for: str | None = None
    after: "Step | None" = None

    @property
    def label(self) -> str:
        item = "" if self.item is None else f"[{self.item}]"
        return f"call {self.position}{item} ({self.name})"


class Scheduler:
    """One batch's steps.

    Attributes:
        unanswered: How many steps have no answer yet.
        rekeys: Whether a step may claim a file, whose key a write can change.
    """

    __slots__ = (
        "_cut",
        "_held",
        "_marks",
        "_open",
        "_table",
        "commands",
        "rekeys",
        "unanswered",
    )

    def __init__(self, *, rekeys: bool = False) -> None:
        self.commands: deque[tuple[Command, Step]] = deque()
        self.unanswered = 0
        self.rekeys = rekeys
        self._table: ClaimTable[Step] = ClaimTable()
        self._open = True
        self._cut: Error | None = None
        self._held: list[Step] = []
        # Steps that left the table without succeeding, by what that means for later ones.
        self._marks: dict[str, ClaimTable[Step]] = {}

    def add(self, step: Step) -> None:
        """The next step in order. If it has no sources, report as for `BIND` without being told."""
        self.unanswered += 1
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
        """No more steps will come. With `cut`, the turn ended badly and no write may run."""
        self._open, self._cut = False, cut
        while self._held:
            held, self._held = self._held, []
            self._advance(held)

    def narrow(self, step: Step, claims: Sequence[Claim]) -> None:
        if claims != step.claims and step.state in (UNBOUND, WAITING):
            step.claims = claims
            woken = self._table.remove(step.order)
            self._table.add(step.order, step, claims)
            self._advance([step, *woken], step.after)

    def bound(self, step: Step) -> None:
        """Its arguments and claims are final, and it is permitted."""
        step.state = WAITING
        if self._table.wait(step.order, step.claims):
            step.waited_for = "claims"
        elif self._reached(step):
            self._advance(self._leave(step), step)

    def expand(self, step: Step, items: Sequence[Step]) -> None:
        """An `[each]` step gives its place to its items. Report each as for `BIND`."""
        step.items, step.missing, step.state = items, len(items), GONE
        for item in items:
            self.add(item)
        self._advance(self._table.remove(step.order), step.after)
        if not items:
            self._settle(step, None)

    def approve(self, step: Step) -> None:
        step.approved = True
        self.bound(step)

    def pause(self, step: Step, error: Error) -> None:
        """Nobody is here to approve it."""
        step.provisional = True
        self.answer(step, error)

    def answer(self, step: Step, error: Error | None, *, still_running: bool = False) -> None:
        """The step ran, or will not. If it is `still_running`, report `release` or `give_up`."""
        self._settle(step, error)
        if still_running:
            self._skip_writes_behind(step)
        elif step.state is RUNNING:
            if woken := self._leave(step):
                self._advance(woken, step)
        else:
            step.state = WAITING
            self._advance([step], step.after)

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
        return sorted(found, key=lambda other: other.order)

    def _advance(self, steps: Sequence[Step], after: Step | None = None) -> None:
        # A loop, not recursion: one failure can pass down a line of 10,000 writes.
        work = deque((step, after) for step in steps)
        while work:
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
        if self._marks and self._hindered(step):
            return True
        if step.needs_approval and not step.approved:
            step.state = ASKING
            self.commands.append((ASK, step))
        else:
            step.state = RUNNING
            self.commands.append((START, step))
        return False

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
                self._mark("denied" if _denied(step) else "failed", step, _effects(step))
        return self._table.remove(step.order)

    def _mark(self, kind: str, step: Step, claims: Sequence[Claim]) -> None:
        self._marks.setdefault(kind, ClaimTable()).add(step.order, step, claims)

    def _marked(self, kind: str, step: Step, claims: Sequence[Claim]) -> Step | None:
        table = self._marks.get(kind)
        return table.first_before(step.order, claims) if table else None

    def _skip_writes_behind(self, stuck: Step) -> None:
        """They will be skipped whenever it ends, so the batch need not wait to say so."""
        if stuck.writes:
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
            self._skip(step, max(lacking, key=_gravity), "It uses")
            step.state = WAITING
            self._advance([step], step.after)
        return bool(lacking)

    def _skip(self, step: Step, culprit: Step, relation: str) -> None:
        step.cause = root = culprit.cause or culprit
        step.provisional = culprit.provisional
        assert root.error is not None
        fate = _FATES.get(root.error.code, f"failed ({root.error.code})")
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
        first, error = max(failed, key=lambda pair: _gravity(pair[0]))
        parent.provisional = first.provisional
        indexes = listing(item.item for item, _ in failed)
        message = (
            f"{len(failed)} of {len(parent.items)} items did not succeed (indexes: {indexes}). "
            f"Item {first.item}: {error.message}"
        )
        # Calling it again would repeat the items that succeeded.
        self._settle(parent, Error(error.code, message, False, error.suggestion))


_FATES = {"needs_approval": "is waiting for approval", "denied": "was denied"}


def _denied(step: Step) -> bool:
    """A tool that ran and then said "denied" has failed like any other."""
    root = step.cause or step
    return root.error is not None and root.error.code == "denied" and not root.attempts


def _gravity(step: Step) -> tuple[bool, bool]:
    """Among several unsuccessful steps, a pause leaves all open, and a failure beats a denial."""
    return step.provisional, not _denied(step)


def _effects(step: Step) -> list[Claim]:
    """Taking turns at a session says nothing about whether one write relies on another."""
    return [claim for claim in step.claims if claim[1] != USE]
