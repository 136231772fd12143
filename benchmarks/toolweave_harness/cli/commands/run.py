"""`toolweave run`."""

import shlex
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Annotated

import typer

from ...files import InputError, read_text
from ...loading import ToolsOption
from ...terminal import note, printable, printing_aside
from ..options import FILE_HELP, CallerOption, McpOption, ScopeOption
from ..tracing import TraceOption, traced

if TYPE_CHECKING:
    from toolweave import SQLiteJournal

    from ..runs import Run

FAILED, PAUSED, INTERRUPTED = 1, 3, 130


def command(
    file: Annotated[
        str | None,
        typer.Argument(
            metavar="FILE", help=f"{FILE_HELP} Or a script, in a file that ends with .py."
        ),
    ] = None,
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
    """Run the calls of a turn and print the result messages, or run a script.

    Calls that need approval are put to you at the terminal. Without a terminal, the batch pauses.

    Exit status: 0 if every call succeeded, 1 if one did not, 2 for bad input, 3 if paused.
    """
    import asyncio

    import anyio

    from toolweave import Caller, Decision, ResumeOptions
    from toolweave.lowlevel import derive

    from ...saved_turn import read_turn
    from ..approval import open_terminal, user
    from ..runs import ScriptRun, TurnRun, reopen, stop_on_sigterm
    from ..tools import own_tools, with_servers

    if (file is None) == (resume is None):
        raise InputError("give either FILE or --resume ID")
    if key is not None and (resume is not None or not key):
        raise InputError("--key takes some text, and goes with FILE")
    if timeout is not None and not 0 < timeout < float("inf"):
        raise InputError("--timeout takes a number of seconds above 0")
    own = own_tools(tools, mcp)
    code = read_text(file) if file and file.lower().endswith(".py") else None
    saved = read_turn(file) if file is not None and code is None else None
    if (key or resume) and journal is None and not own.journal.durable:
        raise InputError(f"--{'key' if key else 'resume'} needs --journal FILE to remember by")
    who = Caller(caller or user() or "user", scope or ()) if caller or scope else None

    with ExitStack() as stack:
        store = own.journal if journal is None else stack.enter_context(closing(_open(journal)))
        terminal = None if yes else stack.enter_context(open_terminal())
        approval = Decision(True, by=f"{user() or 'user'} (--yes)")
        decide = (lambda _: approval) if yes else terminal.ask if terminal else None
        options: ResumeOptions = {"caller": who, "timeout": timeout}
        run: Run | None = None

        async def main() -> None:
            nonlocal run
            stop_on_sigterm()
            async with with_servers(own, mcp) as orchestrator:
                orchestrator = derive(orchestrator, journal=store)
                if read_only:
                    orchestrator = derive(orchestrator, read_only=True)
                if trace:  # or its spans would be missing from the trace that the link names
                    orchestrator = derive(orchestrator, tracer_provider=None)
                if saved is not None:
                    run = TurnRun.of(saved, orchestrator, options)
                    await run.start(saved, key)
                elif code is not None:
                    run = ScriptRun(orchestrator, options)
                    await run.start(code, key)
                else:
                    run = await reopen(orchestrator, str(resume), options)
                if decide is not None:
                    await run.settle(decide)

        stack.enter_context(traced(trace, "run"))
        status = 0
        try:
            with printing_aside():  # what a tool prints is no part of the result
                anyio.run(main)
        except (KeyboardInterrupt, asyncio.CancelledError):
            status = INTERRUPTED
            note("\nInterrupted." + ("" if run and run.id else " Approved calls may have run."))
        if run is not None and run.id:
            outcome = 0 if run.show(history) else FAILED
            given = {"--tools": tools, "--mcp": mcp, "--journal": journal, "--caller": caller}
            again = [word for flag, value in given.items() if value for word in (flag, value)]
            again += [word for one in scope or () for word in ("--scope", one)]
            again += ["--read-only"] * read_only
            if run.pending:
                outcome = PAUSED
                _explain_pause(run, again if store.durable else None)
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


def _explain_pause(run: "Run", again: list[str] | None) -> None:
    """`again` are the options to resume with, or None if the pause was not stored."""
    from ..approval import place

    waiting = [f"{place(request)} ({request.name})" for request in run.pending]
    more = f" and {len(waiting) - 10:,} more" if len(waiting) > 10 else ""
    note(printable(f"Paused. Waiting for approval: {', '.join(waiting[:10])}{more}."), "yellow")
    if again is None:
        note("The pause was not kept. Next time use a terminal, --yes or --journal FILE.")
    else:
        note(f"To decide: {shlex.join(['toolweave', 'run', '--resume', run.id, *again])}")
