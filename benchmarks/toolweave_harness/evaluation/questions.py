"""Questions, answers and predictions, from BFCL's files or our own, in one shape."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, model_validator

from toolweave_harness import bfcl
from toolweave_harness.bfcl import Expected, Function
from toolweave_harness.files import InputError, Record

MAX_CALLS = 1000
"""In one answer or prediction. Pairing them compares each call with each."""


@dataclass(frozen=True, slots=True)
class Made:
    """A call with plain arguments. They are text only where a model wrote no JSON object."""

    name: str
    arguments: dict[str, Any] | str


@dataclass(frozen=True, slots=True)
class Question:
    """What a model is asked, in one list of messages a turn, and the calls that it should make."""

    id: str
    turns: list[list[dict[str, Any]]]
    functions: list[Function]
    answer: Sequence[Made | Expected]
    record: Record


class _Call(BaseModel):
    # A misspelt `arguments` would otherwise be scored as a call that has none.
    model_config = ConfigDict(extra="forbid")

    name: str
    arguments: Any = None
    id: Any = None
    type: Any = None


class _Versioned(BaseModel):
    version: Literal[1] = 1


class _Calls(_Versioned):
    calls: list[_Call]


class _Tool(BaseModel):
    name: str
    description: str = ""
    parameters: dict[str, Any]

    @model_validator(mode="before")
    @classmethod
    def _unwrap(cls, tool: Any) -> Any:
        return tool.get("function", tool) if isinstance(tool, dict) else tool


class _Question(_Versioned):
    prompt: str | None = None
    messages: list[dict[str, Any]] = []
    tools: list[_Tool] = []


def read_questions(
    file: Path, answers: Path | None, tools: Sequence[Function] = ()
) -> list[Question]:
    """Join questions with their answers. `tools` are offered to questions that list none."""
    records = bfcl.read_by_id(file, lambda record: record)
    if not records:
        raise InputError("holds no questions", file=file)
    given = bfcl.read_by_id(answers, lambda record: record) if answers else {}
    shared = list(tools)
    if not shared and any("involved_classes" in record.value for record in records.values()):
        docs = sorted((file.parent / "multi_turn_func_doc").glob("*.json"))
        shared = [function for doc in docs for function in bfcl.read_functions(doc)]

    questions = []
    for id, record in records.items():
        try:
            turns, functions = _asked(record)
            functions = functions or shared
            if id in given or "calls" in record.value:
                answer = _answer(given.get(id, record), functions)
            elif "irrelevance" in id and "question" in record.value:
                # BFCL publishes no answers for these: the right thing is to call nothing.
                answer = []
            else:
                where = f"in {answers}" if answers else "(give a file of them with --answers)"
                raise record.error(f"the question {id!r} has no answer {where}")
        except RecursionError:
            raise record.error("JSON nested too deeply") from None
        questions.append(Question(id, turns, functions, answer, record))
    return questions


def read_predictions(file: Path, ids: Collection[str]) -> dict[str, list[Made]]:
    def parse(record: Record) -> list[Made]:
        if (id := str(record.value["id"])) not in ids:
            raise record.error(f"no question has the id {id!r}")
        return _calls(record)

    return bfcl.read_by_id(file, parse)


def made(name: str, arguments: Mapping[str, Any] | str | None) -> Made:
    """A call whose arguments are an object or, as providers send them, the JSON text of one."""
    if not isinstance(arguments, str):
        return Made(name, dict(arguments or {}))
    try:
        decoded = json.loads(arguments.strip() or "{}")
    except (ValueError, RecursionError):
        decoded = None
    return Made(name, decoded if isinstance(decoded, dict) else arguments)


def wire_names(names: Iterable[str]) -> dict[str, str]:
    """Each name by a distinct spelling that OpenAI accepts: 64 letters, digits, `_` and `-`."""
    spelled = {name: re.sub(r"[^a-zA-Z0-9_-]", "_", name)[:64] for name in names}
    wire = {name: name for name, spelling in spelled.items() if name == spelling}
    for name, spelling in spelled.items():
        number = 1
        while wire.setdefault(spelling, name) != name:
            number += 1
            spelling = f"{spelled[name][:58]}_{number}"
    return wire


def _asked(record: Record) -> tuple[list[list[dict[str, Any]]], list[Function]]:
    if isinstance(record.value.get("question"), list):
        question = bfcl.question(record)
        return question.turns, question.functions
    line = record.parse(_Question)
    if line.prompt is None and not line.messages:
        raise record.error("a question needs `prompt` or `messages`, or BFCL's `question` list")
    prompt = [] if line.prompt is None else [{"role": "user", "content": line.prompt}]
    functions = [Function(tool.name, tool.description, tool.parameters) for tool in line.tools]
    return [line.messages + prompt], functions


def _answer(record: Record, functions: Sequence[Function]) -> Sequence[Made | Expected]:
    calls: Sequence[Made | Expected]
    if "ground_truth" in record.value:
        parameters = {each.name: list(each.schema.get("properties", ())) for each in functions}
        calls = [call for turn in bfcl.answer(record, parameters).turns for call in turn]
        if calls and isinstance(record.value["ground_truth"][0], list):
            # A conversation's answer has one value for each argument, and "" is such a value.
            calls = [Made(call.name, call.arguments) for call in calls]
        _check_size(calls, record)
    else:
        calls = _calls(record)
    offered = {function.name for function in functions}
    for call in calls:
        if isinstance(call.arguments, str):
            raise record.error(f"the arguments of {call.name!r} are not a JSON object")
        if offered and call.name not in offered:
            raise record.error(f"the answer calls {call.name!r}, which its question does not offer")
    return calls


def _calls(record: Record) -> list[Made]:
    calls = record.parse(_Calls).calls
    _check_size(calls, record)
    for index, call in enumerate(calls):
        if not isinstance(call.arguments, dict | str | None):
            raise record.error(f"`calls[{index}].arguments` should be an object or its JSON text")
    return [made(call.name, call.arguments) for call in calls]


def _check_size(calls: Sequence[object], record: Record) -> None:
    if len(calls) > MAX_CALLS:
        raise record.error(f"{len(calls)} calls, where one question may have {MAX_CALLS}")
