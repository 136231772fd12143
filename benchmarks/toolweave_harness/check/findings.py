"""Judges a watched run: reads that wrote, calls that met, and what stayed out of sight."""

import os
from collections.abc import Callable, Iterator

import networkx as nx

from toolweave.lowlevel import READ, USE, conflict, fold, listing, shorten

from .meetings import meetings
from .report import Finding
from .running import TurnRun, Watched
from .touches import Conflict, FileTouch, Touch, action_of

Ignored = Callable[[str], bool]
"""Whether the user has accepted findings about this thing."""


def reads_that_wrote(run: TurnRun, ignored: Ignored) -> Iterator[Finding]:
    """A finding for each call that counts as a read, and changed something."""
    for call in run.watched:
        if call.job.writes:
            continue
        written = [touch for touch in call.seen.touches if touch.writes]
        actions = {str(one): action_of(one) for one in written if not _is_used(one, call)}
        actions |= {path: f"changed {path}" for path in call.changed}
        if things := [thing for thing in actions if not ignored(thing)]:
            tool = call.job.tool
            assert tool is not None
            problem = f"{call} counts as a read, and {actions[things[0]]}."
            yield Finding(
                "read-wrote",
                run.turn.number,
                (tool.name,),
                (call.position,),
                run.scrub(things[0]),
                run.scrub(f"In turn {run.turn.number}, {problem}"),
                "Make its read_only= function false for these arguments."
                if tool.read_only_if
                else "Declare it with writes=. A read is retried, and runs without approval.",
            )


def _is_used(touch: Touch, call: Watched) -> bool:
    """With `uses=`, a read may have a file to itself, such as a cache."""
    if not isinstance(touch, FileTouch):
        return False
    key = ("file", *map(fold, filter(None, touch.path.split(os.sep))))
    return conflict([claim for claim in call.job.keys if claim[1] == USE], [(key, READ)])


def overlaps(run: TurnRun, ignored: Ignored, unseen: list[str]) -> Iterator[Finding]:
    """A finding for each two calls that touched one thing, and whose keys do not conflict.

    Approval and `serial_writes` are no excuse, since they order the writes of one batch only.
    """
    number = run.turn.number
    calls = run.watched
    touches = [[one for one in call.seen.touches if not ignored(str(one))] for call in calls]
    met = meetings(touches, lambda a, b: _kept_apart(run, calls[a], calls[b]))
    for (a, b), (verdict, ours, theirs) in met.items():
        first, second = calls[a], calls[b]
        tools = first.job.name, second.job.name
        if verdict is Conflict.MAYBE:
            names = " and ".join(sorted(tools)) if tools[0] != tools[1] else f"calls of {tools[0]}"
            note = f"Whether {names}, which may overlap, touch the same part of {ours.place}."
            unseen.append(run.scrub(note))
            continue
        written = ours if ours.writes else theirs
        problem = (
            f"In turn {number}, {first} {action_of(ours)}, and {second} {action_of(theirs)}."
            " Their keys let them overlap."
        )
        positions, thing = (first.position, second.position), run.scrub(str(written))
        fix = "Give both a key for it, with writes= on each tool that changes it."
        yield Finding("overlap", number, tools, positions, thing, run.scrub(problem), fix)


def _kept_apart(run: TurnRun, first: Watched, second: Watched) -> bool:
    if conflict(first.job.keys, second.job.keys):
        return True
    before, after = first.position, second.position
    return before != after and nx.has_path(run.turn.needs, before, after)


def out_of_sight(run: TurnRun) -> Iterator[str]:
    """What this turn's calls did, or were meant to do, that the check cannot vouch for."""
    turn = run.turn
    for position, result in run.results.items():
        if (error := result.error) is not None:
            how = shorten(error.message.partition("\n")[0], 200)
            call = f"call {position} ({result.name})"
            yield f"In turn {turn.number}, {call} ended as {error.code}: {how}"
    for one in run.watched:
        name, tool = one.job.name, one.job.tool
        if tool is not None and tool.options.get("sandbox"):
            yield f"{name} runs in a sandbox, where nothing is watched."
        elif one.seen.programs:
            yield (
                f"{name} ran {listing(sorted(set(one.seen.programs)))}. Of a program, only writes"
                " to its working directory and to paths in its arguments are seen."
            )
        for server in one.seen.servers:
            yield (
                f"{name} connected to {server}, and no span says what it did there. Install the"
                " OpenTelemetry instrumentation of its client."
            )
        yield from (run.scrub(f"{name} {note}") for note in one.seen.unseen)
