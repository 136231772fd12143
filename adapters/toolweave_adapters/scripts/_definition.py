"""What the model is shown: a short lesson, and the tools as typed Python functions."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from toolweave.lowlevel import AnyTool

from .._common.schema_summary import resolve
from ._functions import FINAL_ANSWER, Function, functions_of
from ._outcome import NAME

_LESSON = (
    "Run a Python script that calls the tools as plain functions. You get back what it prints and"
    " its last expression, so print only what you need. Do as much as you can in one script: look"
    " up, filter, branch, then act. Write sequential code with no await: independent reads run in"
    " parallel by themselves. Tools return JSON values. A failed call raises ToolError. {variables}"
    " No files, network, yield, del or exception subclasses. You may import json, re, math,"
    " datetime, collections, itertools, functools, statistics, decimal, csv.{answer}"
)
_VARIABLES = {
    True: "Variables carry over to your next script.",
    False: "Variables do not carry over to your next script.",
}
_ANSWER = (
    f" If the script can write your reply to the user, end it with {FINAL_ANSWER}(text). That ends"
    " the task, and you see nothing more."
)
_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_CONSTRAINTS = ("format", "pattern", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_DEEPEST = 8
# A shape that is written more than once gets a name, if it is at least this long.
_WORTH_NAMING = 40


class Definition(NamedTuple):
    """The tool that runs a script, to be put in a provider's or a framework's own form.

    Attributes:
        name: "run_script".
        description: The lesson, which is under the 1,024 characters that some providers allow.
        schema: One string, `code`, whose description has the tools.
    """

    name: str
    description: str
    schema: dict[str, Any]


def definition(
    tools: Iterable[AnyTool], *, final_answer: bool = False, persistent: bool = True
) -> Definition:
    """Describe `run_script` to a model.

    Args:
        tools: What scripts may call, such as `orchestrator.offered()`.
        final_answer: As given to the `Session`.
        persistent: False if each script will get a new `Session`.
    """
    lesson = _LESSON.format(variables=_VARIABLES[persistent], answer=_ANSWER * final_answer)
    stubs = _Stubs().of(functions_of(tools, final_answer).values())
    code = {"type": "string", "description": f"The script. It can call:\n\n{stubs}"}
    schema = {"properties": {"code": code}, "required": ["code"], "additionalProperties": False}
    return Definition(NAME, lesson, {"type": "object", **schema})


class _Stubs:
    """Writes functions, after the named shapes that they share."""

    def __init__(self) -> None:
        self._shapes: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def of(self, functions: Iterable[Function]) -> str:
        stubs = "\n".join(map(self._stub, functions))
        return "".join(f"{name} = {shape}\n" for name, shape in self._shapes.items()) + stubs

    def _stub(self, function: Function) -> str:
        tool, parameters = function.tool, []
        notes = [tool.description.strip()] if tool.description.strip() else []
        named: dict[str, str] = {}
        for python, name in function.parameters.items():
            schema = tool.schema["properties"][name]
            written = f"{python}: {self._type(schema, tool.schema, named, True)}"
            if name not in tool.schema.get("required", ()):
                has_default = isinstance(schema, Mapping) and "default" in schema
                written += f" = {schema['default']!r}" if has_default else " = ..."
            parameters.append(written)
            if note := _note(schema):
                notes.append(f"{python}: {note}")
        if tool.schema.get("additionalProperties") or (not parameters and "anyOf" in tool.schema):
            parameters.append("**more")
        returns = f" -> {self._type(tool.returns, tool.returns, {}, False)}" if tool.returns else ""
        text = "\n".join(notes).replace('"""', "'''").replace("\n", "\n  ")
        body = f'\n  """{text}"""' if text else " ..."
        return f"def {function.name}({', '.join(parameters)}){returns}:{body}"

    def _type(
        self,
        schema: Any,
        root: Mapping[str, Any],
        named: dict[str, str],
        notes: bool,
        depth: int = 0,
    ) -> str:
        """Args:
        named: What each `$ref` of `root` was written as, so that each is written once.
        notes: Show the descriptions of fields, which a model needs in order to fill them in.
        """
        if not isinstance(schema, Mapping) or depth > _DEEPEST:
            return "Any"

        def inner(part: Any) -> str:
            return self._type(part, root, named, notes, depth + 1)

        if isinstance(pointer := schema.get("$ref"), str):
            if pointer not in named:
                named[pointer] = "dict"  # as seen from inside itself
                shape = self._type(resolve(pointer, root), root, named, notes, depth)
                named[pointer] = self._name(pointer.rpartition("/")[2], shape)
            return named[pointer]
        kind = schema.get("type")
        if choices := [schema["const"]] if "const" in schema else schema.get("enum"):
            return "|".join(map(repr, choices))
        if isinstance(kind, list):
            return "|".join(dict.fromkeys(inner({**schema, "type": one}) for one in kind))
        branches = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
        if branches and "properties" not in schema:
            joint = " & " if "allOf" in schema else "|"
            return joint.join(dict.fromkeys(map(inner, branches)))
        if kind == "array":
            if isinstance(items := schema.get("prefixItems") or schema.get("items"), list):
                return f"[{', '.join(map(inner, items))}]"
            return f"list[{inner(items)}]" if items else "list"
        if fields := schema.get("properties"):
            required = schema.get("required", () if notes else fields)
            written = (
                f"{name if name.isidentifier() else json.dumps(name)}"
                f"{'' if name in required or not notes else '?'}: {inner(field)}"
                + (f" ({note})" if notes and (note := _note(field)) else "")
                for name, field in fields.items()
            )
            shape = f"{{{', '.join(written)}}}"
            return self._names.get(shape, shape)
        if kind == "object":
            values = schema.get("additionalProperties")
            return (
                f"dict[str, {inner(values)}]" if isinstance(values, Mapping) and values else "dict"
            )
        return _TYPES.get(str(kind), "Any")

    def _name(self, wanted: str, shape: str) -> str:
        if len(shape) < _WORTH_NAMING:
            return shape
        if shape not in self._names:
            name = re.sub(r"\W", "_", wanted) or "Shape"
            while name in self._shapes:
                name += "_"
            self._shapes[name], self._names[shape] = shape, name
        return self._names[shape]


def _note(schema: Any) -> str:
    if not isinstance(schema, Mapping):
        return ""
    limits = [f"{word} {schema[word]}" for word in _CONSTRAINTS if word in schema]
    return "; ".join(filter(None, [" ".join(str(schema.get("description", "")).split()), *limits]))
