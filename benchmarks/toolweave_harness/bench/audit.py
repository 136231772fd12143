"""Reads audit records for the execution metrics."""

import asyncio
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from toolweave_harness.audit import opened
from toolweave_harness.files import InputError, read_json_lines
from toolweave_harness.loading import load_object

from .metrics import Execution


class _Audit(BaseModel):
    event: str
    time: float
    batch: str
    position: int
    item: int | None = None
    error: str | None
    attempts: int


def from_journal(source: str) -> Execution:
    """`source` is a SQLite journal, its records as JSON Lines, or `module:name`."""
    execution = Execution()
    execution.add_records(_records(source))
    return execution


def _records(source: str) -> list[dict[str, Any]]:
    file = Path(source)
    if file.is_file() and file.suffix != ".py":
        with file.open("rb") as start:
            if start.read(15) != b"SQLite format 3":
                return [one.parse(_Audit).model_dump() for one in read_json_lines(file)]
        with opened(source, "") as journal:
            return asyncio.run(journal.audit())
    if ":" not in source:
        cause = "is a module" if file.is_file() else "no such file"
        raise InputError(f"{cause}; give a journal's file, or module:name", file=source)
    found = load_object(source)
    journal = getattr(found, "journal", found)
    if not hasattr(journal, "audit"):
        raise InputError(f"{source} is neither a journal nor an orchestrator")
    records: list[dict[str, Any]] = asyncio.run(journal.audit())
    return records
