"""The scheduler alone, with no loop and no tools. Its rules are checked after every event."""

import random

from toolweave import Error
from toolweave._scheduling.scheduler import ASK, BIND, SETTLE, START, Scheduler
from toolweave._scheduling.step import GONE, ITEM_SPACE, RUNNING, Step

KEYS = [("a",), ("a", "1"), ("a", "2"), ("b",), ("b", "1")]
FAILED, DENIED, CANCELLED = Error("tool_error", ""), Error("denied", ""), Error("cancelled", "")


def step(position, *claims, **more):
    writes = any(mode == "writes" for _, mode in claims)
    return Step(position * ITEM_SPACE, position, "t", list(claims), writes, **more)


def clash(first, second):
    return any(
        one[: len(other)] == other[: len(one)] and {mode, other_mode} != {"reads"}
        for one, mode in first.claims
        for other, other_mode in second.claims
    )


class Driver:
    """Carries out commands at once, and lets running steps end in a random order."""

    def __init__(self, seed, ending):
        rng = random.Random(seed)
        self.ending = random.Random(f"{seed} {ending}")
        self.scheduler = Scheduler()
        self.steps, self.fates, self.asks = [], {}, set()
        self.running, self.asking, self.settled = [], [], []
        for position in range(1, rng.randint(2, 14)):
            claims = [
                (rng.choice(KEYS), rng.choice(["reads", "reads", "writes", "uses"]))
                for _ in range(rng.randint(0, 2))
            ]
            sources, preconditions = (
                [one for one in self.steps if rng.random() < chance] for chance in (0.1, 0.05)
            )
            made = step(position, *claims, sources=sources, preconditions=preconditions)
            self.steps.append(made)
            self.fates[made] = rng.choices([None, FAILED, DENIED], [8, 1, 1])[0]
            if self.fates[made] is DENIED or rng.random() < 0.1:
                self.asks.add(made)

    def run(self, abort_after=None):
        scheduler = self.scheduler
        scheduler.close()
        for one in self.steps:
            scheduler.add(one)
            if not one.sources:
                scheduler.bound(one, one in self.asks)
            self.carry_out()
        while self.running or self.asking:
            if abort_after is not None and len(self.settled) >= abort_after:
                scheduler.abort(self.steps, lambda one: None if one in self.running else CANCELLED)
                self.asking.clear()
                abort_after = None
            elif (one := self.ending.choice(self.running + self.asking)) in self.running:
                self.running.remove(one)
                scheduler.answer(one, self.fates[one], True)
            else:
                self.asking.remove(one)
                if self.fates[one] is DENIED:
                    scheduler.answer(one, DENIED)
                else:
                    scheduler.approve(one)
            self.carry_out()
        assert sorted(self.settled, key=lambda one: one.order) == self.steps
        assert all(one.state is GONE for one in self.steps)
        return [one.error and one.error.code for one in self.steps]

    def carry_out(self):
        scheduler = self.scheduler
        while scheduler.commands:
            command, one = scheduler.commands.popleft()
            if command is SETTLE:
                self.settled.append(one)
            elif command is START:
                self.running.append(one)
            elif command is ASK:
                self.asking.append(one)
            elif command is BIND and not one.answered and not scheduler.skip_if_starved(one):
                scheduler.bound(one, one in self.asks)
        self.check()

    def check(self):
        added = self.scheduler.steps
        assert self.scheduler.unanswered == sum(not one.answered for one in added)
        assert len(self.settled) == len(set(self.settled)) == len(added) - self.scheduler.unanswered
        assert set(self.running) == {one for one in added if one.state is RUNNING}
        for one in added:
            needed = [*one.sources, *(one.preconditions if one.writes else ())]
            ahead = [
                e for e in added if e.order < one.order and e.state is not GONE and clash(e, one)
            ]
            if one in self.running:
                assert not ahead and all(e.answered and e.error is None for e in needed)
                assert one.approved or one not in self.asks
            elif not one.answered and one not in self.asking:  # nothing waits without a reason
                assert ahead or not all(e.answered for e in needed)


def test_the_rules_hold_and_the_outcome_does_not_depend_on_which_step_ends_first():
    seen = set()
    for seed in range(400):
        first, *others = (Driver(seed, ending).run() for ending in range(3))
        assert others == [first, first], seed
        seen.update(first)
    assert seen == {None, "tool_error", "denied", "skipped"}


def test_an_abort_at_any_moment_answers_every_step_once():
    seen = set()
    for seed in range(300):
        seen.update(Driver(seed, 0).run(abort_after=seed % 5))
    assert "cancelled" in seen


def started(scheduler):
    commands, scheduler.commands = scheduler.commands, type(scheduler.commands)()
    return [one.position for command, one in commands if command is START]


def test_writes_wait_for_the_end_of_the_turn():
    scheduler = Scheduler()
    for one in step(1, (("a",), "writes")), step(2, (("b",), "reads")):
        scheduler.add(one)
        scheduler.bound(one)
    assert started(scheduler) == [2]
    scheduler.close()
    assert started(scheduler) == [1]


def test_an_acknowledged_failure_skips_only_what_was_added_before():
    scheduler = Scheduler()
    scheduler.close()
    first = step(1, (("a",), "writes"))
    holder = step(2, (("b",), "writes"))
    before = step(3, (("a", "1"), "writes"), (("b",), "writes"))
    after = step(4, (("a", "2"), "writes"))
    for one in first, holder, before:
        scheduler.add(one)
        scheduler.bound(one)
    scheduler.answer(first, FAILED, True)
    scheduler.acknowledge(first, after.order)
    scheduler.add(after)
    scheduler.bound(after)
    scheduler.answer(holder, None, True)
    assert started(scheduler) == [1, 2, 4] and before.error.code == "skipped"
