"""Collecting a model's predictions in a file, so that a run can stop at any point and go on."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import anyio

from toolweave_harness.bfcl import read_by_id
from toolweave_harness.evaluation.endpoint import Ask, Endpoint, Unanswered
from toolweave_harness.evaluation.questions import Question, made, wire_names
from toolweave_harness.files import InputError

_OPENING = b'{"version": 1, "request": "'


async def collect(
    questions: Sequence[Question],
    endpoint: Endpoint,
    file: Path,
    advance: Callable[[], None] = lambda: None,
) -> dict[str, str]:
    """Ask what `file` does not answer yet, and append each answer as it comes.

    Returns:
        By id, why a question is still unanswered.
    """
    requests = {question.id: _request(question, endpoint) for question in questions}
    failures: dict[str, str] = {}

    async def work(ask: Ask, output: BinaryIO) -> None:
        while waiting:
            question = waiting.pop()
            try:
                reply = await ask(requests[question.id])
            except Unanswered as failure:
                failures[question.id] = str(failure)
                # Requests under way are paid for, so they are left to finish.
                while failure.hopeless and waiting:
                    failures[waiting.pop().id] = str(failure)
            else:
                output.write(_line(question, requests[question.id], reply.calls))
                output.flush()
            advance()

    async with endpoint.connect() as ask:
        with _open(file) as output:
            answered = _answered(file, output, requests)
            waiting = [question for question in questions[::-1] if question.id not in answered]
            for _ in range(len(questions) - len(waiting)):
                advance()
            async with anyio.create_task_group() as workers:
                for _ in range(min(endpoint.concurrency, len(waiting))):
                    workers.start_soon(work, ask, output)
    return failures


def _request(question: Question, endpoint: Endpoint) -> dict[str, Any]:
    if len(question.turns) != 1 or "involved_classes" in question.record.value:
        raise question.record.error(
            "a conversation cannot be asked live, since its later turns need its tools' results; "
            "score it from --predictions"
        )
    if not question.functions:
        raise question.record.error("the question offers no tools: list `tools`, or give --tools")
    spelling = {name: wire for wire, name in _names(question).items()}
    tools = [
        {
            "type": "function",
            "function": {
                "name": spelling[function.name],
                "description": function.description,
                "parameters": function.schema,
            },
        }
        for function in question.functions
    ]
    return endpoint.request(question.turns[0], tools)


def _names(question: Question) -> dict[str, str]:
    return wire_names(function.name for function in question.functions)


def _digest(request: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()[:16]


def _line(question: Question, request: dict[str, Any], calls: list[dict[str, Any]]) -> bytes:
    names = _names(question)
    line = {
        "version": 1,
        "request": _digest(request),
        "model": request["model"],
        "id": question.id,
        "calls": [
            {"name": names.get(call.name, call.name), "arguments": call.arguments}
            for call in (made(**call) for call in calls)
        ],
    }
    return json.dumps(line).encode() + b"\n"


def _open(file: Path) -> BinaryIO:
    if str(file) == "-":
        raise InputError("a live run saves its predictions, so --predictions must name a file")
    try:
        output = file.open("a+b")
    except OSError as error:
        raise InputError(f"cannot be written: {error.strerror}", file=file) from None
    if os.name == "posix":
        import fcntl

        # Some network file systems have no locks, which is no reason to refuse the run.
        with suppress(OSError):
            try:
                fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                output.close()
                raise InputError("another run is writing to it", file=file) from None
    return output


def _answered(file: Path, output: BinaryIO, requests: dict[str, dict[str, Any]]) -> set[str]:
    """The ids that an earlier run of the same requests saved."""
    output.seek(0)
    last = output.read().rpartition(b"\n")[2]
    if last and _OPENING.startswith(last[: len(_OPENING)]):
        try:
            json.loads(last)
        except ValueError:
            # The earlier run was killed in the middle of this line.
            output.truncate(output.tell() - len(last))
            last = b""
    records = read_by_id(file, lambda record: record)
    models = {request["model"] for request in requests.values()}
    for id, record in records.items():
        changed = id in requests and record.value.get("request") != _digest(requests[id])
        if changed or str(record.value.get("model")) not in models:
            raise record.error(
                "this prediction was made with another model, question or --body; "
                "name a new file with --predictions"
            )
    if last:
        output.write(b"\n")
    return set(records)
