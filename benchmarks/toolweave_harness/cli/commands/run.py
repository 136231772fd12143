"""`toolweave run`."""

import shlex
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Annotated

import typer

from ...files import InputError
from ...loading import ToolsOption
from ...terminal import note, print_json, printable, printing_aside
from ..options import FILE_HELP, CallerOption, McpOption, ScopeOption
from ..tracing import TraceOption, traced

if TYPE_CHECKING:
    from toolweave import SQLiteJournal
    from toolweave_adapters import Turn

FAILED, PAUSED, INTERRUPTED = 1, 3, 130


def command(
    file: Annotated[str | None, typer.Argument(metavar="FILE", help=FILE_HELP)] = None,
    tools: ToolsOption = None,
    mcp: McpOption = None,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Approve every call without asking.")
    ] = False,
    read_only: Annotated[bool, typer.Option("--read-only", help="Refuse every write.")] = False,
    journal: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Keep audit records and paused batches in SQLite."),
    ] = None,
    resume: Annotated[
        str | None, typer.Option(metavar="ID", help="Continue a paused batch, in place of FILE.")
    ] = None,
    key: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="A second run with this key repeats no call."),
    ] = None,
    caller: CallerOption = None,
    scope: ScopeOption = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Cancel what has not finished by then."),
    ] = None,
    history: Annotated[
        bool, typer.Option("--history", help="Print the assistant's turn before the results.")
    ] = False,
    trace: TraceOption = False,
) -> None:
    """Run the calls of a turn and print the result messages.

    Calls that need approval are put to you at the terminal. Without a terminal, the batch pauses.

    Exit status: 0 if every call succeeded, 1 if one did not, 2 for bad input, 3 if paused.
    """
    import asyncio

    import anyio

    from toolweave import Caller, Decision
    from toolweave.lowlevel import derive

    from ..approval import open_terminal, user
    from ..saved import own_tools, read_turn, with_servers
    from ..session import Session, result_messages, stop_on_sigterm

    if (file is None) == (resume is None):
        raise InputError("give either FILE or --resume ID")
    if key is not None and (resume is not None or not key):
        raise InputError("--key takes some text, and goes with FILE")
    if timeout is not None and not 0 < timeout < float("inf"):
        raise InputError("--timeout takes a number of seconds above 0")
    own = own_tools(tools, mcp)
    saved = None if file is None else read_turn(file)
    if (key or resume) and journal is None and not own.journal.durable:
        raise InputError(f"--{'key' if key else 'resume'} needs --journal FILE to remember by")
    who = Caller(caller or user() or "user", scope or ()) if caller or scope else None

    with ExitStack() as stack:
        store = own.journal if journal is None else stack.enter_context(closing(_open(journal)))
        terminal = None if yes else stack.enter_context(open_terminal())
        approval = Decision(True, by=f"{user() or 'user'} (--yes)")
        decide = (lambda _: approval) if yes else terminal.ask if terminal else None
        session = Session({"caller": who, "timeout": timeout}, decide)

        async def main() -> None:
            stop_on_sigterm()
            async with with_servers(own, mcp) as orchestrator:
                orchestrator = derive(orchestrator, journal=store)
                if read_only:
                    orchestrator = derive(orchestrator, read_only=True)
                if trace:  # or its spans would be missing from the trace that the link names
                    orchestrator = derive(orchestrator, tracer_provider=None)
                if saved is not None:
                    await session.run(orchestrator, saved, key)
                else:
                    await session.resume(orchestrator, str(resume))

        stack.enter_context(traced(trace, "run"))
        status = 0
        try:
            with printing_aside():  # what a tool prints is no part of the result
                anyio.run(main)
        except (KeyboardInterrupt, asyncio.CancelledError):
            status = INTERRUPTED
            note("\nInterrupted." + ("" if session.turn else " Approved calls may have run."))
        if (turn := session.turn) is not None:
            print_json(turn.messages if history else result_messages(turn))
            given = {"--tools": tools, "--mcp": mcp, "--journal": journal, "--caller": caller}
            again = [word for flag, value in given.items() if value for word in (flag, value)]
            again += [word for one in scope or () for word in ("--scope", one)]
            again += ["--read-only"] * read_only
            outcome = _report(turn, again if store.durable else None)
            status = status or outcome
    raise typer.Exit(status)


def _open(path: str) -> "SQLiteJournal":
    from toolweave import SQLiteJournal

    try:
        return SQLiteJournal(path)
    except OSError as error:
        raise InputError(f"cannot be opened: {error.strerror}", file=path) from None
    except (ValueError, NotImplementedError) as error:
        raise InputError(str(error)) from None


def _report(turn: "Turn", again: list[str] | None) -> int:
    """Say what a reader of the JSON might miss, and give the exit status."""
    from ..approval import place

    results = turn.results
    if turn.cut_off is not None:
        note(printable(f"The turn was cut off ({turn.cut_off}), so no write ran."), "yellow")
    if turn.pending:
        waiting = [f"{place(request)} ({request.name})" for request in turn.pending]
        more = f" and {len(waiting) - 10:,} more" if len(waiting) > 10 else ""
        note(printable(f"Paused. Waiting for approval: {', '.join(waiting[:10])}{more}."), "yellow")
        if again is None:
            note("The pause was not kept. Next time use a terminal, --yes or --journal FILE.")
        else:
            note(f"To decide: {shlex.join(['toolweave', 'run', '--resume', results.id, *again])}")
        return PAUSED
    if not results:
        note("The turn has no tool calls.")
    if failed := sum(not result.ok for result in results):
        note(f"{failed:,} of {len(results):,} calls did not succeed.", "yellow")
    return FAILED if failed else 0
