"""Reads a journal's audit records out, as they come, for a terminal, a program or a spreadsheet."""

import csv
import io
import os
import sqlite3
import sys
from collections import deque
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TextIO

from toolweave import Journal, SQLiteJournal
from toolweave.lowlevel import Record, shorten

from .files import InputError
from .terminal import printable, to_json

_COLUMNS = (
    *("time", "event", "caller", "tool", "ok", "error", "message", "written", "resolved", "result"),
    *("attempts", "reason", "approved", "decided_by", "untrusted", "prompt"),
    *("batch", "position", "item", "call_id", "trace_id", "proposed"),
)
_ROW = "{:20}  {:7}  {:16}  {:18}  {:17}  {:12}  {}\n"


@contextmanager
def opened(where: str, namespace: str) -> Iterator[Journal]:
    """An existing journal. What goes wrong with it becomes an `InputError`."""
    try:
        if "://" in where:
            from toolweave_adapters.redis import RedisJournal

            yield RedisJournal(where, namespace=namespace, allow_volatile=True)
        elif (path := Path(where).expanduser()).is_file() and path.stat().st_size:
            yield SQLiteJournal(path)
        else:
            raise InputError(f"there is no journal at {where}")
    except BrokenPipeError:  # whoever read the output has seen enough
        raise
    except (ValueError, OSError, ImportError, sqlite3.Error) as error:
        raise InputError(str(error)) from None


@contextmanager
def destination(path: Path | None, format: str) -> Iterator[TextIO]:
    if path is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", newline="")
        yield sys.stdout
        return
    try:  # as private as the journal
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise InputError(f"{path} exists already; export to a new file") from None
    try:
        # Without the mark, Excel does not read a CSV file as UTF-8.
        encoding = "utf-8-sig" if format == "csv" else "utf-8"
        with open(descriptor, "w", encoding=encoding, newline="") as stream:
            yield stream
    except BaseException:
        path.unlink()  # or it could be taken for the whole
        raise


async def matching(
    records: AsyncIterator[Record], wanted: Mapping[str, Sequence[str]], last: int | None
) -> AsyncIterator[Record]:
    newest: deque[Record] = deque(maxlen=last)
    async for record in records:
        if all(_is_among(record, field, values) for field, values in wanted.items()):
            if last:
                newest.append(record)
            else:
                yield record
    for record in newest:
        yield record


def _is_among(record: Record, field: str, values: Sequence[str]) -> bool:
    value = record.get(field)
    if field == "caller" and value and value.partition(" (tenant ")[0] in values:
        return True
    return value in values


async def export(records: AsyncIterator[Record], format: str, stream: TextIO) -> int:
    """Returns how many records there were."""
    sheet, count = csv.writer(stream, quoting=csv.QUOTE_ALL), 0
    if format == "csv":
        sheet.writerow(_COLUMNS)
    async for record in records:
        if format == "jsonl":
            stream.write(to_json({"version": 1} | record, indent=None) + "\n")
        elif format == "csv":
            record["time"] = iso(record["time"], "milliseconds")
            sheet.writerow(_cell(record.get(column)) for column in _COLUMNS)
        else:
            if not count:
                names = "TIME", "EVENT", "CALLER", "TOOL", "OUTCOME", "DECIDED BY", "ARGUMENTS"
                stream.write(_ROW.format(*names))
            stream.write(_row(record))
        count += 1
    return count


def iso(seconds: float, precision: str = "seconds") -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat("T", precision).replace("+00:00", "Z")


def _row(record: Record) -> str:
    arguments = record["written"] if record["resolved"] is None else record["resolved"]
    cells = (
        iso(record["time"]),
        record["event"],
        record["caller"],
        record["tool"],
        "ok" if record["ok"] else record["error"],
        record["decided_by"],
        to_json(arguments, indent=None),
    )
    return _ROW.format(*(printable(shorten(str(cell or "-"))) for cell in cells))


def _cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    if value is None or isinstance(value, int | float):
        return value
    text = printable(value, lines=True) if isinstance(value, str) else to_json(value, indent=None)
    starts = "=+-@\N{FULLWIDTH EQUALS SIGN}\N{FULLWIDTH PLUS SIGN}\N{FULLWIDTH HYPHEN-MINUS}"
    is_formula = text.lstrip().startswith((*starts, "\N{FULLWIDTH COMMERCIAL AT}"))
    return f"'{text}" if is_formula else text
