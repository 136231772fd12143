"""`check`: one watched run of the turns, then other orders, then the report."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypedDict, Unpack

from toolweave import Call, Orchestrator, RunOptions
from toolweave.lowlevel import listing, run_blocking
from toolweave_adapters.frameworks import orchestrator_of

from ..files import InputError
from .findings import out_of_sight, overlaps, reads_that_wrote
from .orders import Reordering
from .report import Finding, Report
from .running import Runner, Turn, TurnRun
from .suggest import suggest
from .watch import Watcher


class CheckOptions(TypedDict, total=False):
    """The options of `check`, which describes them."""

    reset: Callable[[], Any] | None
    state: Callable[[], Any] | None
    allow_writes: bool
    caller: Any
    deps: Any
    ignore: Iterable[str]
    max_pairs: int


async def check(
    tools: Any,
    turns: Iterable[Sequence[Call]],
    *,
    reset: Callable[[], Any] | None = None,
    state: Callable[[], Any] | None = None,
    allow_writes: bool = False,
    caller: Any = None,
    deps: Any = None,
    ignore: Iterable[str] = (),
    max_pairs: int = 100,
) -> Report:
    """Run sample turns, and compare what the tools touch with what they declare.

    The calls really run and are all approved, so point the tools at scratch data.

    Example:
        ```python
        turn = [Call("a", "save", {"name": "todo"}), Call("b", "load", {"name": "todo"})]
        report = await check(orchestrator, [turn], reset=empty_notes, state=all_notes)
        assert report.ok, report
        ```

    The check runs a copy of the orchestrator, one call at a time. Its policy, scopes, limits and
    middleware apply. Its approver, journal, cache, coordinator and recorder are not used, and the
    batches make no spans or metrics. These are watched:

    - Files and folders, through Python's audit events. That misses `stat`, `exists`, and files that
      C code opens or that were open before. A temporary file that came and went is not a write.
      Python cannot remove an audit hook, so an idle one stays in the process.
    - Programs that a tool starts. The working directory and absolute paths among their arguments
      are compared before and after, up to 20,000 files each, without caches and git's index. That
      misses what a program reads, and what it writes elsewhere.
    - SQLite, through its own trace, which removes a trace callback of yours. That misses triggers,
      the tables behind a view, and a connection that another thread opened before the check, unless
      it is instrumented. While the check runs, two threads must not use one connection at the same
      moment: under a trace, Python's sqlite3 then hangs.
    - Other SQL, through OpenTelemetry spans that sqlglot parses. That misses procedures too, and
      bound values: in `orders.id = ?`, the value is taken to be the argument `order_id` or `id`.
    - HTTP, through spans: the method and the URL, but not the body.

    The `check` extra instruments httpx, requests and SQLAlchemy. The instrumentations of aiohttp,
    urllib, urllib3 and the PostgreSQL, MySQL and SQL Server drivers are used if installed. Each is
    turned on for the check alone. One that the application has turned on is read through its tracer
    provider, which must record every span.

    Args:
        tools: An orchestrator, a list of tools, or a framework's agent. It is not changed.
        turns: Each is a list of calls. They run in order, as the turns of one conversation.
        reset: Puts the data back as it was, sync or async. With it, other orders are tried.
        state: Describes the data as something that JSON can hold, sync or async.
        allow_writes: Run writes even though there is no `reset`.
        caller: As for `Orchestrator.run`.
        deps: Likewise.
        ignore: Patterns of things whose findings are accepted, such as `file:*.log`.
        max_pairs: How many pairs of calls to run in both orders, at most.

    Raises:
        InputError: A call is invalid, no tool ran, a write was not allowed, or a hook raised.
    """
    if not isinstance(tools, Orchestrator):
        tools = orchestrator_of(tools) or Orchestrator(tools)
    patterns = [ignore] if isinstance(ignore, str) else list(ignore)

    def ignored(thing: str) -> bool:
        return any(thing == pattern or fnmatchcase(thing, pattern) for pattern in patterns)

    options: RunOptions = {"caller": caller, "deps": deps}
    runner = Runner(tools, options, reset, state)
    samples = [Turn(n, _calls(turn), tools, options) for n, turn in enumerate(turns, 1)]
    _require_runnable(tools, samples, writes=allow_writes or reset is not None)

    await runner.reset()
    with Watcher() as watcher:
        runs = [await runner.run(turn, turn.order, watcher) for turn in samples]
    unseen = [note for run in runs for note in out_of_sight(run)]
    if not (watched := [call for run in runs for call in run.watched]):
        raise InputError(f"no tool ran. {unseen[0]}")
    findings: list[Finding] = []
    for run in runs:
        findings += [*reads_that_wrote(run, ignored), *overlaps(run, ignored, unseen)]
    reordering = Reordering(runner, runs, ignored)
    if reset is not None:
        await reordering.search(max_pairs)

    declarations = [
        suggest(calls, watched)
        for name, tool in tools.tools.items()
        if not tool.declared and (calls := [one for one in watched if one.job.name == name])
    ]
    unseen += [*watcher.unseen, *reordering.unseen, *_not_covered(runner, runs)]
    # One finding for each kind and tools: a hundred calls with one wrong key are one mistake.
    distinct: dict[tuple[str, ...], Finding] = {}
    for finding in findings + reordering.findings:
        distinct.setdefault((finding.kind, *sorted(finding.tools)), finding)
    notes = list(dict.fromkeys(unseen))
    return Report(list(distinct.values()), declarations, notes, len(watched), reordering.tried)


def check_sync(
    tools: Any, turns: Iterable[Sequence[Call]], **options: Unpack[CheckOptions]
) -> Report:
    """`check`, for code that is not async. It takes the same arguments."""
    return run_blocking(check(tools, turns, **options))


def _calls(turn: Any) -> list[Call]:
    calls: list[Any] = list(turn) if isinstance(turn, Iterable) else [None]
    if not all(isinstance(call, Call) for call in calls):
        raise TypeError(
            "turns takes a list of turns, each a list of Call, such as adapter.calls(response)"
        )
    return calls


def _require_runnable(orchestrator: Orchestrator, turns: Sequence[Turn], writes: bool) -> None:
    if not any(turn.calls for turn in turns):
        raise InputError("the turns hold no calls")
    called = {turn.calls[position].name for turn in turns for position in turn.order}
    risky = [
        name
        for name, tool in orchestrator.tools.items()
        if name in called and (not tool.read_only or tool.confirm)
    ]
    if risky and not writes:
        raise InputError(
            f"this would run {listing(risky)} without approval. Point the tools at scratch data,"
            " and give --reset or --allow-writes (in Python, reset= or allow_writes=True)"
        )


def _not_covered(runner: Runner, runs: Sequence[TurnRun]) -> Iterator[str]:
    watched = [call for run in runs for call in run.watched]
    ran = {call.job.name for call in watched}
    visible = {
        call.job.name
        for call in watched
        if call.seen.touches or call.seen.programs or call.seen.servers
    }
    if idle := [name for name in runner.orchestrator.tools if name not in ran]:
        yield f"No turn ran {listing(idle)}."
    if silent := sorted(ran - visible):
        yield f"No file, program, SQL statement or request was seen of {listing(silent)}."
    if runner.state_hook is None:
        yield "Changes to memory or to other processes, since no state function was given."
    if runner.reset_hook is None:
        yield "Other orders of the calls, since no reset function was given."
