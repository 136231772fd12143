"""The question and answer files of the Berkeley Function Calling Leaderboard (BFCL).

Both are JSON Lines, whatever their suffix, and are joined by `id`.
"""

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict

from toolweave_harness.files import Record, read_json_lines

T = TypeVar("T")

MAY_BE_LEFT_OUT = ""
"""Among an argument's accepted values, this one says that the argument is optional."""

_TYPES = {"dict": "object", "float": "number", "tuple": "array"}


@dataclass(frozen=True, slots=True)
class Function:
    """A tool on offer. `schema` and `returns` are JSON Schema; the name may hold dots."""

    name: str
    description: str
    schema: dict[str, Any]
    returns: dict[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class Question:
    """The messages of each turn, and the functions on offer.

    A multi-turn question lists no functions: it names `classes`, whose functions are in files of
    their own (`read_functions`).
    """

    id: str
    turns: list[list[dict[str, Any]]]
    functions: list[Function]
    classes: list[str]
    record: Record


@dataclass(frozen=True, slots=True)
class Expected:
    """One call of an answer.

    Attributes:
        accepted: The values accepted for each argument. Inside an accepted object, each key again
            has a list of accepted values.
        arguments: The gold arguments: the first accepted value of each.
    """

    name: str
    accepted: dict[str, list[Any]]
    arguments: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Answer:
    """The calls that answer a question, as one list for each turn."""

    id: str
    turns: list[list[Expected]]
    record: Record


class _Line(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: str


class _Function(BaseModel):
    name: str
    description: str = ""
    parameters: dict[str, Any]
    response: dict[str, Any] | None = None

    def convert(self) -> Function:
        returns = json_schema(self.response) if self.response else None
        return Function(self.name, self.description, json_schema(self.parameters), returns)


class _Question(_Line):
    question: list[list[dict[str, Any]]]
    function: list[_Function] = []
    involved_classes: list[str] = []


class _Answer(_Line):
    ground_truth: list[dict[str, dict[str, list[Any]]]]


class _Conversation(_Line):
    ground_truth: list[list[str]]


def read_questions(file: str | Path) -> dict[str, Question]:
    """A file's questions by id, in the order written."""
    return read_by_id(file, question)


def read_functions(file: str | Path) -> list[Function]:
    """The functions in a `multi_turn_func_doc` file."""
    return [record.parse(_Function).convert() for record in read_json_lines(file)]


def read_by_id(file: str | Path, parse: Callable[[Record], T]) -> dict[str, T]:
    """Parse each line of a file whose lines have distinct ids."""
    lines: dict[str, int | None] = {}
    found: dict[str, T] = {}
    for record in read_json_lines(file):
        id = record.parse(_Line).id
        if id in lines:
            raise record.error(f"the id {id!r} is already on line {lines[id]}")
        try:
            lines[id], found[id] = record.line, parse(record)
        except RecursionError:
            raise record.error("JSON nested too deeply") from None
    return found


def question(record: Record) -> Question:
    """Parse one line of a question file."""
    line = record.parse(_Question)
    functions = [function.convert() for function in line.function]
    return Question(line.id, line.question, functions, line.involved_classes, record)


def answer(record: Record, parameters: Mapping[str, list[str]]) -> Answer:
    """Parse one line of an answer file, given the parameter names of each function."""
    truth = record.value.get("ground_truth")
    if isinstance(truth, list) and truth and isinstance(truth[0], list):
        talk = record.parse(_Conversation)
        turns = [[_call(text, parameters, record) for text in turn] for turn in talk.ground_truth]
        return Answer(talk.id, turns, record)
    line = record.parse(_Answer)
    if any(len(call) != 1 for call in line.ground_truth):
        raise record.error("each call in `ground_truth` must have one key, the function's name")
    calls = [
        Expected(name, accepted, _first(accepted))
        for call in line.ground_truth
        for name, accepted in call.items()
    ]
    return Answer(line.id, [calls], record)


def json_schema(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Turn BFCL's dialect (`dict`, `float`, `tuple`, `any`, `optional`) into JSON Schema."""
    converted = {key: value for key, value in schema.items() if key != "optional"}
    kind = converted.get("type")
    if kind == "any":
        del converted["type"]
    elif isinstance(kind, str):
        converted["type"] = _TYPES.get(kind, kind)
    if isinstance(properties := converted.get("properties"), dict):
        converted["properties"] = {name: _subschema(each) for name, each in properties.items()}
    for key in ("items", "additionalProperties"):
        if key in converted:
            converted[key] = _subschema(converted[key])
    return converted


def _subschema(schema: Any) -> Any:
    return json_schema(schema) if isinstance(schema, dict) else schema


def _call(text: str, parameters: Mapping[str, list[str]], record: Record) -> Expected:
    try:
        node = ast.parse(text.strip(), mode="eval").body
        if not isinstance(node, ast.Call):
            raise ValueError
        positional = [ast.literal_eval(each) for each in node.args]
        named = {str(each.arg): ast.literal_eval(each.value) for each in node.keywords}
    except (SyntaxError, ValueError, TypeError, MemoryError):
        raise record.error(f"{text[:80]!r} is not a call with literal arguments") from None
    name = ast.unparse(node.func)
    names = parameters.get(name, [])
    if len(positional) > len(names):
        raise record.error(f"naming the arguments of {text[:80]!r} needs the schema of {name}")
    arguments = dict(zip(names, positional, strict=False)) | named
    return Expected(name, _only(arguments), arguments)


def _only(value: Any) -> Any:
    """Write a plain value the way answers do, as the only one accepted."""
    if isinstance(value, dict):
        return {key: [_only(each)] for key, each in value.items()}
    return [_only(each) for each in value] if isinstance(value, list | tuple) else value


def _first(accepted: Mapping[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return _first(value)
        return [plain(each) for each in value] if isinstance(value, list) else value

    arguments = {}
    for key, values in accepted.items():
        values = values if isinstance(values, list) else [values]
        if values and values[0] != MAY_BE_LEFT_OUT:
            arguments[key] = plain(values[0])
    return arguments
