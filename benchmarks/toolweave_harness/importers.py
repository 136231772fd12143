"""Plans written for other systems, as calls, with local stand-ins for their tools.

The formats are NESTFUL's, BFCL's parallel answers, and LLMCompiler's numbered steps.
"""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, JsonValue

from toolweave import Call
from toolweave_harness import bfcl
from toolweave_harness.bfcl import Function
from toolweave_harness.files import InputError, Record, decode, read_json_lines, read_text
from toolweave_harness.imported_plan import ImportedPlan as ImportedPlan
from toolweave_harness.stand_ins import stand_ins as stand_ins

File = str | Path

_KINDS = {"float": "number", "int": "integer", "bool": "boolean", "enum": "string"} | {
    kind: kind for kind in ("string", "number", "integer", "boolean", "array", "object")
}
# One gold plan lacks the opening `$`, so the start of the text may stand for it.
_VARIABLE = re.compile(r"(?:\$|^)([A-Za-z_]\w{0,50})((?:\.[^$.\[\]{}]+|\[\d{1,3}\]){0,30})\$")
_NEXT = re.compile(r"[^\s,]")
_STEP = re.compile(r"(\d{1,9})[.:)]\s*(.*)")
_STEP_CALL = re.compile(r"([A-Za-z_][\w.-]*)\s*(\(.*)")
_STEP_VALUE = re.compile(r"\$\{(\d{1,9})\}|\$(\d{1,9})(?!\d)")
_STRING_OR_VALUE = re.compile(rf"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')|{_STEP_VALUE.pattern}""")


def read_plans(file: File, tools: File | None = None) -> list[ImportedPlan]:
    """The plans in a file of any of the three formats, told apart by content.

    - NESTFUL: `file` has plans, as a JSON list or JSON Lines, and `tools` is the spec file.
      `$var1.field$` refers to the latest earlier call with that label.
    - BFCL: `file` has single-turn `possible_answer` lines, and `tools` is the question file. Each
      argument takes its first accepted value.
    - LLMCompiler: `file` has numbered steps that end at `join()`, and `tools` is a NESTFUL spec
      file that names positional arguments. `$1` and `${1}` are references, but a `$100` that is no
      step is text.

    A malformed file raises `InputError` with its name, the line and the cause.

    Args:
        tools: NESTFUL's specs or BFCL's questions, for the tools' schemas.
    """
    # Read once: the file may be standard input.
    text = read_text(file)
    if not text.lstrip().startswith(("[", "{")):
        return _llmcompiler(text, file, read_specs(tools) if tools else [])
    records = _records(text, file)
    if records and isinstance(records[0].value, dict) and "ground_truth" in records[0].value:
        return _bfcl(records, tools)
    return _nestful(records, tools)


def read_nestful(file: File, specs: File | None = None) -> list[ImportedPlan]:
    """NESTFUL's gold plans. `$var1.id$` becomes a reference to the latest call so labelled."""
    return _nestful(_records(read_text(file), file), specs)


def read_bfcl(answers: File, questions: File | None = None) -> list[ImportedPlan]:
    """BFCL's single-turn answers, each argument taking its first accepted value."""
    return _bfcl(list(read_json_lines(answers)), questions)


def read_specs(file: File) -> list[Function]:
    """The tools in a NESTFUL spec file."""
    return [record.parse(_Spec).convert() for record in _records(read_text(file), file)]


def _records(text: str, file: File) -> list[Record]:
    """The values of a JSON list, or JSON values one after another, each with its line."""
    listed = text.lstrip().startswith("[")
    if listed:
        decode(text, file, None)  # so that a fault between the values is named too
    records: list[Record] = []
    at, line = text.index("[") + 1 if listed else 0, 1
    counted = 0
    while (found := _NEXT.search(text, at)) and not (listed and found[0] == "]"):
        line += text.count("\n", counted, found.start())
        counted = found.start()
        try:
            _, at = json.JSONDecoder().raw_decode(text, counted)
        except json.JSONDecodeError as error:
            cause = f"not valid JSON: {error.msg} (column {error.colno})"
            raise InputError(cause, file=file, line=error.lineno) from None
        except (ValueError, RecursionError):
            at = len(text)  # `decode` names the fault
        records.append(Record(decode(text[counted:at], file, line), file, line))
    if not records:
        raise InputError("holds no plans or tools", file=file)
    return records


def _reference(calls: list[Call], position: int, path: str = "") -> str:
    name = calls[position - 1].name
    check = f":{name}" if re.fullmatch(r"[\w-]+", name) else ""
    return f"{{{{call:{position}{check}{path}}}}}"


def _translated(value: Any, pattern: re.Pattern[str], to: Callable[[re.Match[str]], str]) -> Any:
    if isinstance(value, str):
        return pattern.sub(to, value)
    if isinstance(value, list | tuple):
        return [_translated(inner, pattern, to) for inner in value]
    if isinstance(value, dict):
        return {key: _translated(inner, pattern, to) for key, inner in value.items()}
    return value


class _Step(BaseModel):
    name: str
    arguments: dict[str, JsonValue] = {}
    label: str | None = None


class _Task(BaseModel):
    input: str = ""
    output: list[_Step]


class _Spec(BaseModel):
    name: str
    description: str = ""
    path_parameters: dict[str, dict[str, Any]] = {}
    query_parameters: dict[str, dict[str, Any]] = {}
    parameters: dict[str, dict[str, Any]] = {}
    output_parameters: dict[str, Any] = {}

    def convert(self) -> Function:
        given = self.path_parameters | self.query_parameters | self.parameters
        schema = {
            "type": "object",
            "properties": {name: _schema(spec) for name, spec in given.items()},
            "required": [name for name, spec in given.items() if spec.get("required") is True],
        }
        returns = _schema({"type": "object", "properties": self.output_parameters})
        return Function(self.name, self.description, schema, returns)


def _schema(spec: Any) -> dict[str, Any]:
    """A NESTFUL parameter as JSON Schema. A type that JSON does not have, a date say, is text."""
    spec = spec if isinstance(spec, dict) else {"type": spec}
    schema: dict[str, Any] = {}
    if kind := spec.get("type"):
        schema["type"] = _KINDS.get(str(kind).lower(), "string")
    if isinstance(spec.get("description"), str):
        schema["description"] = spec["description"]
    choices = spec.get("enum") or spec.get("allowed_values") or spec.get("possible_values")
    if isinstance(choices, list) and schema.get("type") == "string":
        schema["enum"] = choices
    if isinstance(spec.get("properties"), dict):
        schema["properties"] = {name: _schema(one) for name, one in spec["properties"].items()}
    if "items" in spec:
        schema["items"] = _schema(spec["items"])
    return schema


def _nestful(records: list[Record], specs: File | None) -> list[ImportedPlan]:
    known = {function.name: function for function in read_specs(specs)} if specs else {}
    plans = []
    for number, record in enumerate(records):
        task = record.parse(_Task)
        calls = _nestful_calls(task, record)
        names = dict.fromkeys(call.name for call in calls)
        if specs and (missing := [name for name in names if name not in known]):
            raise record.error(f"{specs} has no tool called {missing[0]!r}")
        functions = [known[name] for name in names if name in known]
        plans.append(ImportedPlan(f"nestful_{number}", task.input, calls, functions))
    return plans


def _nestful_calls(task: _Task, record: Record) -> list[Call]:
    calls: list[Call] = []
    labels: dict[str, int] = {}

    def refer(found: re.Match[str]) -> str:
        if found[1] in labels:
            return _reference(calls, labels[found[1]], found[2])
        if re.fullmatch(r"var_?\d+", found[1], re.IGNORECASE):
            raise record.error(f"call {len(calls) + 1}: no earlier call is labelled {found[1]!r}")
        return found[0]

    for step in task.output:
        if step.name != "var_result":  # it only says which values answer the question
            arguments = _translated(step.arguments, _VARIABLE, refer)
            calls.append(Call(f"call_{len(calls) + 1}", step.name, arguments))
            if step.label:
                labels[step.label.strip("$ ")] = len(calls)
    return calls


def _bfcl(records: list[Record], questions: File | None) -> list[ImportedPlan]:
    asked = bfcl.read_questions(questions) if questions else {}
    plans = []
    for record in records:
        if any(isinstance(turn, list) for turn in record.parse(_Truth).ground_truth):
            raise record.error("this is a conversation; only single-turn answers are plans")
        answer = bfcl.answer(record, {})
        steps = enumerate(answer.turns[0], 1)
        plan = ImportedPlan(
            answer.id, "", [Call(f"call_{n}", s.name, s.arguments) for n, s in steps]
        )
        if questions:
            if (question := asked.get(answer.id)) is None:
                raise record.error(f"{questions} has no question with the id {answer.id!r}")
            said = (message.get("content") for turn in question.turns for message in turn)
            plan.question, plan.functions = "\n".join(map(str, said)), question.functions
        plans.append(plan)
    return plans


class _Truth(BaseModel):
    ground_truth: list[Any]


def _llmcompiler(text: str, file: File, functions: list[Function]) -> list[ImportedPlan]:
    parameters = {one.name: list(one.schema["properties"]) for one in functions}
    plans: list[ImportedPlan] = []
    for question, steps in _step_lists(text, file):
        calls: list[Call] = []
        positions: dict[int, int] = {}
        numbers = {number for number, _ in steps}
        for number, record in steps:
            if number in positions:
                raise record.error(f"there is already a step {number}")
            name, arguments = _step(record, parameters)
            refer = partial(_step_value, calls, positions, numbers, record)
            calls.append(Call(f"call_{number}", name, _translated(arguments, _STEP_VALUE, refer)))
            positions[number] = len(calls)
        plans.append(ImportedPlan(f"plan_{len(plans)}", question, calls, functions))
    if not plans:
        raise InputError('holds no plan; expected JSON, or steps such as 1. search("x")', file=file)
    return plans


def _step_lists(text: str, file: File) -> Iterator[tuple[str, list[tuple[int, Record]]]]:
    question = ""
    steps: list[tuple[int, Record]] = []
    for number, line in enumerate([*map(str.strip, text.split("\n")), "###"], 1):
        step = _STEP.fullmatch(line := line.removesuffix("<END_OF_PLAN>").rstrip() or line)
        if step and not step[2].lower().startswith("join("):
            steps.append((int(step[1]), Record(step[2], file, number)))
        elif step or line.lower().startswith(("###", "<end_of_plan>", "question:")):
            if steps:
                yield question, steps
                question, steps = "", []
            if line.lower().startswith("question:"):
                question = line.partition(":")[2].strip()
        elif steps and _STEP_CALL.fullmatch(line):
            raise InputError("this step has no number", file=file, line=number)


def _step(record: Record, parameters: Mapping[str, list[str]]) -> tuple[str, dict[str, Any]]:
    try:
        if (found := _STEP_CALL.fullmatch(record.value)) is None:
            raise ValueError
        # A `$1` outside quotes is not Python.
        source = _STRING_OR_VALUE.sub(lambda one: one[1] or f'"${{{one[2] or one[3]}}}"', found[2])
        node = ast.parse(f"f{source}", mode="eval").body
        if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name):
            raise ValueError
        positional = [ast.literal_eval(value) for value in node.args]
        named = {one.arg or "": ast.literal_eval(one.value) for one in node.keywords}
        json.dumps([positional, named], allow_nan=False)
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        raise record.error(f"{record.value[:80]!r} is not a call with literal arguments") from None
    names = parameters.get(found[1], [f"arg{n + 1}" for n in range(len(positional))])
    arguments = dict(zip(names, positional, strict=False)) | named
    if "" in named or len(arguments) < len(node.args) + len(node.keywords):
        raise record.error(f"{found[1]} is given too many arguments, or one of them twice")
    return found[1], arguments


def _step_value(
    calls: list[Call],
    earlier: dict[int, int],
    numbers: set[int],
    record: Record,
    found: re.Match[str],
) -> str:
    number = int(found[1] or found[2])
    if number in earlier:
        return _reference(calls, earlier[number])
    if found[1] or number in numbers:
        raise record.error(f"{found[0]} is not the value of an earlier step")
    return found[0]  # a price
