import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from toolweave_harness.files import InputError


class Event(StrEnum):
    intent = "intent"
    write = "write"
    request = "request"
    refusal = "refusal"


class Format(StrEnum):
    table = "table"
    jsonl = "jsonl"
    csv = "csv"


Words = list[str] | None
_WHEN = "an age such as 90m, 12h or 30d, or an ISO 8601 time (UTC unless it has an offset)"


def command(
    journal: Annotated[
        str, typer.Argument(metavar="JOURNAL", help="A SQLite journal's file, or a Redis URL.")
    ],
    tool: Annotated[
        Words, typer.Option(metavar="NAME", help="Only this tool. Filters may be repeated.")
    ] = None,
    caller: Annotated[Words, typer.Option(metavar="ID", help="Only this caller.")] = None,
    event: Annotated[list[Event] | None, typer.Option(help="Only this kind of record.")] = None,
    error: Annotated[Words, typer.Option(metavar="CODE", help="Only this error code.")] = None,
    decided_by: Annotated[
        Words, typer.Option(metavar="NAME", help="Only what this person decided.")
    ] = None,
    batch: Annotated[Words, typer.Option(metavar="ID", help="Only this batch.")] = None,
    trace: Annotated[Words, typer.Option(metavar="ID", help="Only this trace.")] = None,
    since: Annotated[str | None, typer.Option(metavar="WHEN", help=f"From {_WHEN}.")] = None,
    until: Annotated[str | None, typer.Option(metavar="WHEN", help="Before this.")] = None,
    last: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Only the newest so many.")
    ] = None,
    format: Annotated[
        Format | None, typer.Option(help="By default a table, or what --output's name implies.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Export to this new file.")
    ] = None,
    prune: Annotated[
        str | None,
        typer.Option(metavar="WHEN", help="Delete older records and finished batches instead."),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Prune without asking.")] = False,
    namespace: Annotated[str, typer.Option(help="Of a journal on Redis.")] = "toolweave",
) -> None:
    """List, export or prune a journal's audit records."""
    import asyncio
    import math

    from toolweave_harness import audit

    filters = {
        "tool": tool,
        "caller": caller,
        "event": event,
        "error": error,
        "decided_by": decided_by,
        "batch": batch,
        "trace_id": trace,
    }
    wanted = {field: list(map(str, values)) for field, values in filters.items() if values}
    if prune is not None:
        if wanted or any(one is not None for one in (since, until, last, format, output)):
            raise InputError("--prune goes by age alone; it takes no filter and exports nothing")
        before = _moment("--prune", prune)
        with audit.opened(journal, namespace) as store:
            question = f"Delete all from before {audit.iso(before)}? Its keys can then run again."
            if yes or typer.confirm(question, abort=True, err=True):
                batches, records = asyncio.run(store.prune(before))
                typer.echo(f"Deleted batches: {batches:,}. Deleted audit records: {records:,}.")
        return
    if format is None:
        by_name = Format.csv if output and output.suffix.lower() == ".csv" else Format.jsonl
        format = by_name if output else Format.table
    start = 0.0 if since is None else _moment("--since", since)
    end = math.inf if until is None else _moment("--until", until)
    with audit.opened(journal, namespace) as store, audit.destination(output, format) as stream:
        found = audit.matching(store.records(start, end), wanted, last)
        count = asyncio.run(audit.export(found, format, stream))
    if output or not count:
        typer.echo(f"Records: {count:,}.", err=True)


def _moment(option: str, text: str) -> float:
    import re
    from datetime import UTC, datetime

    if age := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhdw])", text.strip()):
        seconds = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}[age[2]]
        return max(0.0, time.time() - float(age[1]) * seconds)
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        raise InputError(f"{option}: '{text}' is not {_WHEN}") from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
