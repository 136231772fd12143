"""What the model is shown: a short lesson, and the tools as typed Python functions."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from toolweave.lowlevel import AnyTool

from .._common.schema_summary import resolve
from .._common.script_names import RUN_SCRIPT
from ._functions import FINAL_ANSWER, Function, functions_of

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
_DEEPEST = 16
_MARKER = re.compile("\0\\d+\0")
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
    return Definition(RUN_SCRIPT, lesson, {"type": "object", **schema})


class _Stubs:
    """Writes functions, after the shapes that they share.

    A shape is first written as a marker. Once all are known, those that are used more than once get
    a name, and the others are written in place.
    """

    def __init__(self) -> None:
        self._markers: dict[str, str] = {}
        self._wanted_names: dict[str, str] = {}

    def of(self, functions: Iterable[Function]) -> str:
        stubs = "\n".join(map(self._stub, functions))
        uses = Counter(_MARKER.findall("".join([stubs, *self._markers])))
        written: dict[str, str] = {}
        named: dict[str, str] = {}
        for shape, marker in self._markers.items():  # inner shapes come before outer ones
            written[marker] = _MARKER.sub(lambda inner: written.get(inner[0], ""), shape)
            if uses[marker] > 1 and len(written[marker]) >= _WORTH_NAMING:
                name = self._wanted_names[marker]
                name = name if name not in named else f"{name}{len(named)}"
                named[name], written[marker] = written[marker], name
        shared = "".join(f"{name} = {shape}\n" for name, shape in named.items())
        return shared + _MARKER.sub(lambda marker: written.get(marker[0], ""), stubs)

    def _stub(self, function: Function) -> str:
        tool, parameters = function.tool, []
        notes = [tool.description.strip()] if tool.description.strip() else []
        types = _Types(tool.schema, self._mark, for_arguments=True)
        for python, name in function.parameters.items():
            schema = tool.schema["properties"][name]
            written = f"{python}: {types.of(schema, name)}"
            if name not in tool.schema.get("required", ()):
                has_default = isinstance(schema, Mapping) and "default" in schema
                written += f" = {schema['default']!r}" if has_default else " = ..."
            parameters.append(written)
            if note := _note(schema):
                notes.append(f"{python}: {note}")
        if tool.schema.get("additionalProperties") or {"anyOf", "oneOf"} & tool.schema.keys():
            parameters.append("**more")
        head = f"def {function.name}({', '.join(parameters)})"
        if tool.returns:
            types = _Types(tool.returns, self._mark, for_arguments=False)
            head += f" -> {types.of(tool.returns, f'{function.name}_result')}"
        text = "\n".join(notes).replace('"""', "'''").replace("\n", "\n  ")
        return f'{head}:\n  """{text}"""' if text else f"{head}: ..."

    def _mark(self, shape: str, name: str) -> str:
        marker = self._markers.setdefault(shape, f"\0{len(self._markers)}\0")
        words = re.findall(r"[^\W_]+", name) or ["Shape"]
        self._wanted_names.setdefault(marker, "".join(one[0].upper() + one[1:] for one in words))
        return marker


class _Types:
    """Writes the parts of one schema as Python types, with `{name: type}` for an object.

    Args:
        mark: Gives the marker of a shape, for which it is offered a name.
        for_arguments: Also show which fields are optional, and their descriptions.
    """

    def __init__(
        self, root: Mapping[str, Any], mark: Callable[[str, str], str], for_arguments: bool
    ) -> None:
        self._root, self._mark, self._for_arguments = root, mark, for_arguments
        self._referred: dict[str, str] = {}

    def of(self, schema: Any, name: str, depth: int = 0) -> str:
        if not isinstance(schema, Mapping) or depth > _DEEPEST:
            return "Any"
        inner = partial(self.of, name=name, depth=depth + 1)
        if isinstance(pointer := schema.get("$ref"), str):
            if pointer not in self._referred:
                self._referred[pointer] = "dict"  # as seen from inside itself
                name = pointer.rpartition("/")[2]
                shape = inner(resolve(pointer, self._root), name=name)
                self._referred[pointer] = (
                    shape if _MARKER.fullmatch(shape) else self._mark(shape, name)
                )
            return self._referred[pointer]
        kind = schema.get("type")
        if choices := [schema["const"]] if "const" in schema else schema.get("enum"):
            return self._mark("|".join(map(repr, choices)), name)
        if isinstance(kind, list):
            return "|".join(dict.fromkeys(inner({**schema, "type": one}) for one in kind))
        branches = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
        if branches and "properties" not in schema:
            return (" & " if "allOf" in schema else "|").join(dict.fromkeys(map(inner, branches)))
        if kind == "array":
            if isinstance(items := schema.get("prefixItems") or schema.get("items"), list):
                return f"[{', '.join(map(inner, items))}]"
            return f"list[{inner(items)}]" if items else "list"
        if schema.get("properties"):
            return self._mark(self._fields(schema, depth), str(schema.get("title") or name))
        if kind == "object":
            values = schema.get("additionalProperties")
            return f"dict[str, {inner(values)}]" if isinstance(values, Mapping) else "dict"
        return _TYPES.get(str(kind), "Any")

    def _fields(self, schema: Mapping[str, Any], depth: int) -> str:
        fields = []
        for name, field in schema["properties"].items():
            optional = self._for_arguments and name not in schema.get("required", ())
            note = _note(field) if self._for_arguments else ""
            key = name if name.isidentifier() else json.dumps(name)
            written = f"{key}{'?' * optional}: {self.of(field, name, depth + 1)}"
            fields.append(f"{written} ({note})" if note else written)
        return f"{{{', '.join(fields)}}}"


def _note(schema: Any) -> str:
    if not isinstance(schema, Mapping):
        return ""
    limits = [f"{word} {schema[word]}" for word in _CONSTRAINTS if word in schema]
    return "; ".join(filter(None, [" ".join(str(schema.get("description", "")).split()), *limits]))
