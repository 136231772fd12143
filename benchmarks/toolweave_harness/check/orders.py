"""Runs two calls that the plan leaves unordered both ways round, and compares the outcomes.

Any order that a plan allows can be reached from the written one by swapping such neighbours. So
each pair is run side by side, after the calls that must come first, and the run stops there: a
later write could hide the difference. A difference then belongs to that pair and no other.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product

from toolweave.lowlevel import conflict, listing, loads, shorten

from .findings import Ignored
from .report import Finding
from .running import Facts, Runner, TurnRun, differences, facts_of

_REPEATS = 6
"""How often a difference must come again. A value that flips at random, such as a duration of
0.000 or 0.001 s, then passes for one of order less than once in 8,000 times."""


@dataclass(frozen=True, slots=True)
class _Pair:
    """Two calls of a turn that may overlap, and the calls to run ahead of them."""

    run: TurnRun
    first: int
    second: int
    second_needs: frozenset[int] | set[int]

    @property
    def tools(self) -> tuple[str, str]:
        calls = self.run.turn.calls
        return calls[self.first].name, calls[self.second].name

    @property
    def ahead(self) -> list[int]:
        order = self.run.turn.order
        at = order.index(self.first)
        return order[:at] + [one for one in order[at + 1 :] if one in self.second_needs]


@dataclass(slots=True)
class Reordering:
    """The search for pairs whose order matters.

    Attributes:
        runs: The watched run of each turn.
        tried: How many pairs have been run both ways.
    """

    runner: Runner
    runs: Sequence[TurnRun]
    ignored: Ignored
    findings: list[Finding] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)
    tried: int = 0

    async def search(self, max_pairs: int) -> None:
        """Try up to this many pairs, and stop trying two tools once they have a finding."""
        left_out = 0
        for pair in self._by_promise():
            if any(sorted(one.tools) == sorted(pair.tools) for one in self.findings):
                continue
            if self.tried < max_pairs:
                self.tried += 1
                await self._try(pair)
            else:
                left_out += 1
        if left_out:
            self.unseen.append(f"The order of {left_out:,} more pairs, past the most to try.")

    def _by_promise(self) -> list[_Pair]:
        """Pairs with a write come first, and each two tools get one try before any gets two."""
        count: Counter[frozenset[str]] = Counter()
        ranked = []
        for run in self.runs:
            writers = _writers(run)
            for pair in _unordered(run):
                count[tools := frozenset(pair.tools)] += 1
                ranked.append((writers.isdisjoint((pair.first, pair.second)), count[tools], pair))
        return [pair for *_, pair in sorted(ranked, key=lambda one: one[:2])]

    async def _try(self, pair: _Pair) -> None:
        orders = [pair.first, pair.second], [pair.second, pair.first]
        written, swapped = [await self._outcome(pair, order) for order in orders]
        if not (paths := [one for one in differences(written, swapped) if not self.ignored(one)]):
            return
        # Again, to tell the order from chance. In turns, so that a clock cannot tick unnoticed.
        moving: set[str] = set()
        for order, before in [*zip(orders, (written, swapped), strict=True)] * _REPEATS:
            if not moving.issuperset(paths):
                moving.update(differences(before, await self._outcome(pair, order)))
        scrub, number = pair.run.scrub, pair.run.turn.number
        if not (steady := [path for path in paths if path not in moving]):
            kinds = sorted({path.partition("/")[0] for path in paths})
            note = f"Whether order changes {listing(kinds)}, which varies in any one order too."
            self.unseen.append(scrub(note))
            return
        path = steady[0]
        jobs = [job for each in pair.run.jobs.values() for job in each]
        values = [shorten(scrub(one.get(path, "absent")), 80) for one in (written, swapped)]
        how = f"is {values[0]} as written, and {values[1]} the other way round"
        if any(job.holds_secret for job in jobs):
            how = "differs the other way round"
        calls = [f"call {at} ({name})" for at, name in zip(orders[0], pair.tools, strict=True)]
        problem = f"In turn {number}, {' and '.join(calls)} may overlap, but {scrub(path)} {how}."
        fix = "Give both a key for what they share, with writes= on each tool that changes it."
        self.findings.append(
            Finding("order", number, pair.tools, tuple(orders[0]), scrub(path), problem, fix)
        )

    async def _outcome(self, pair: _Pair, order: list[int]) -> Facts:
        turn = pair.run.turn
        await self.runner.reset()
        for earlier in self.runs[: turn.number - 1]:
            if _writers(earlier):
                await self.runner.run(earlier.turn, earlier.turn.order)
        run = await self.runner.run(turn, pair.ahead + order)
        facts = await self.runner.state()
        for position in sorted(order):
            result = run.results[position]
            # Not the message, in which a call's number is its place in this order.
            value = result.error.code if result.error else loads(result.json or "null")
            name = f"result:{result.name}"
            name += f"#{position}" * (pair.tools[0] == pair.tools[1])
            facts |= {path.rstrip("/"): one for path, one in facts_of(value, f"{name}/").items()}
        return facts


def _writers(run: TurnRun) -> set[int]:
    return {
        call.position
        for call in run.watched
        if call.job.writes or call.changed or any(touch.writes for touch in call.seen.touches)
    }


def _unordered(run: TurnRun) -> Iterator[_Pair]:
    """The pairs of calls that ran, of which neither waits for the other, even through a third."""
    ran = {call.position for call in run.watched}
    # An `[each]` call has the claims of its items.
    claims = {at: [job.claims for job in jobs[1:] or jobs] for at, jobs in run.jobs.items()}
    waits_for: dict[int, set[int]] = {}
    for second in run.turn.order:
        needs: set[int] = set()
        for first in reversed(waits_for):
            if first not in needs and (
                run.turn.needs.has_edge(first, second)
                or any(conflict(*both) for both in product(claims[first], claims[second]))
            ):
                needs |= {first, *waits_for[first]}
        for first in waits_for:
            if first not in needs and first in ran and second in ran:
                yield _Pair(run, first, second, needs)
        waits_for[second] = needs
