"""Turns an operation of the document into a tool's arguments, and notes where each one goes."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ._schemas import Schema, Schemas, unused
from ._spec import Node, resolved
from ._styles import STYLES

FORM, MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"
VARIABLE = re.compile(r"\{([^{}/]+)\}")

# OpenAPI ignores parameters named as the first three. The rest decide where a request goes, or
# how it is framed.
_RESERVED_HEADERS = frozenset(
    {"accept", "content-type", "authorization", "proxy-authorization", "cookie", "host"}
    | {"content-length", "transfer-encoding", "connection", "upgrade"}
)
# An object that says no more than this means the same when its properties stand among others.
_PLAIN_OBJECT = frozenset(
    {"type", "properties", "required", "nullable", "title", "description", "example", "examples"}
    | {"xml", "externalDocs", "deprecated", "additionalProperties"}
)


@dataclass(frozen=True, slots=True)
class Parameter:
    """Where one argument goes in a request, other than in its body."""

    name: str
    location: str
    style: str
    explode: bool
    as_json: bool = False


@dataclass(frozen=True, slots=True)
class Body:
    """How arguments become a request's body.

    Attributes:
        argument: The argument that is the whole body, or None if its fields are arguments.
        fields: The arguments that are its fields.
        files: The fields that a multipart body sends as files.
        encoding: The document's rules for the fields of a form, by name.
    """

    media_type: str
    required: bool
    argument: str | None
    fields: Collection[str]
    files: Collection[str]
    encoding: Node


@dataclass(frozen=True, slots=True)
class Operation:
    """One method of one path, with its `parameters` by the name of the tool's argument."""

    method: str
    path: str
    parameters: Mapping[str, Parameter]
    body: Body | None
    accept: str | None
    schema: Schema
    returns: Schema | None


def is_json(media_type: str) -> bool:
    return media_type.partition(";")[0].strip().lower().endswith(("/json", "+json"))


class Operations:
    """Reads the operations of one document.

    Args:
        supplied: The location and name of each parameter that the client sends by itself, with
            headers in lower case. The model neither sees nor replaces them.

    Attributes:
        key_names: The names, in lower case, under which the security schemes send a key.
    """

    def __init__(self, spec: Node, supplied: Collection[tuple[str, str]]) -> None:
        self._spec = spec
        self._requests = Schemas(spec, replies=False)
        self._replies = Schemas(spec, replies=True)
        self._hidden = {*supplied, *(("header", name) for name in _RESERVED_HEADERS)}
        self.key_names: set[str] = set()
        for scheme in ((spec.get("components") or {}).get("securitySchemes") or {}).values():
            with suppress(ValueError):  # in another document
                if (scheme := resolved(scheme, spec)).get("type") == "apiKey":
                    self._hidden.add(_identity(scheme))
                    self.key_names.add(str(scheme.get("name")).lower())

    def read(self, method: str, path: str, item: Node, operation: Node) -> Operation:
        """`operation` is the entry for `method` in `item`, the entry for `path`."""
        if "$ref" in operation:
            raise ValueError("an operation cannot be a $ref; bundle the document into one file")
        parameters: dict[str, Parameter] = {}
        properties: Schema = {}
        required: list[str] = []
        taken: set[str] = set()
        for declared in self._parameters(path, item, operation):
            name, location = str(declared["name"]), declared["in"]
            argument = unused(f"{name}_{location}" if name in taken else name, taken)
            parameters[argument], properties[argument] = _parameter(declared)
            if location == "path" or declared.get("required") is True:
                required.append(argument)
        declared = resolved(operation.get("requestBody"), self._spec)
        body = self._add_body(declared, properties, required)
        accept, returns = self._reply(operation.get("responses") or {})
        schema = self._requests.of_arguments(properties, required)
        return Operation(method, path, parameters, body, accept, schema, returns)

    def trim(self, operations: Iterable[Operation]) -> None:
        """Keep the schemas of these operations' arguments to a size that they can have together."""
        self._requests.trim([operation.schema for operation in operations])

    def _parameters(self, path: str, item: Node, operation: Node) -> list[Node]:
        # A path's variables come first, to keep their names, and count even if undeclared.
        variables = VARIABLE.findall(path)
        found: dict[tuple[str, str], Node] = {
            ("path", name): {"name": name, "in": "path", "schema": {"type": "string"}}
            for name in variables
        }
        for one in (*(item.get("parameters") or ()), *(operation.get("parameters") or ())):
            parameter = resolved(one, self._spec)
            if "name" not in parameter or parameter.get("in") not in STYLES:
                raise ValueError(f"a parameter needs a `name`, and `in` one of {', '.join(STYLES)}")
            location, name = identity = _identity(parameter)
            if name in variables if location == "path" else identity not in self._hidden:
                found[identity] = parameter
        return list(found.values())

    def _add_body(self, declared: Node, properties: Schema, required: list[str]) -> Body | None:
        """Adds the body to the arguments: field by field where that means the same, else whole."""
        if not (content := declared.get("content")):
            return None
        media_type = min(content, key=_preference)
        described = content[media_type] or {}
        schema = described.get("schema") or {}
        if "*" in media_type:
            media_type = "application/json" if _preference(media_type) == 3 else "text/plain"
        if media_type.startswith("multipart/") and not media_type.startswith(MULTIPART):
            raise ValueError(f"a body of type {media_type} is not supported")
        if not is_json(media_type) and not media_type.startswith((FORM, MULTIPART)):
            schema = {"type": "string", "description": f"The text to send, as {media_type}."}
        whole = resolved(schema, self._spec)
        unsent = self._requests.unsent(whole)
        named = whole.get("required")
        essential = [str(n) for n in named if n not in unsent] if isinstance(named, list) else []
        fields = {
            str(name): inner
            for name, inner in (whole.get("properties") or {}).items()
            if name not in unsent
        }
        fields |= {name: {} for name in essential if name not in fields}
        files = [name for name in fields if self._is_file(fields[name])]
        needed = declared.get("required") is True
        encoding = described.get("encoding") or {}
        # An optional body may be left out, although some of its fields are required.
        all_or_nothing = essential and not needed
        if _is_plain(whole) and properties.keys().isdisjoint(fields) and not all_or_nothing:
            properties |= fields
            required += essential
            return Body(media_type, needed, None, frozenset(fields), files, encoding)
        argument = unused("body", set(properties))
        properties[argument] = _with_description(schema, declared)
        required += [argument] * needed
        return Body(media_type, needed, argument, (), files, encoding)

    def _is_file(self, schema: Any, depth: int = 3) -> bool:
        """Whether it is a file, a list of files, or either of them or null."""
        schema = resolved(schema, self._spec)
        if schema.get("format") == "binary" or "contentMediaType" in schema:
            return True
        inner = [schema.get("items"), *(schema.get("anyOf") or schema.get("oneOf") or ())]
        return depth > 0 and any(self._is_file(one, depth - 1) for one in inner if one)

    def _reply(self, responses: Node) -> tuple[str | None, Schema | None]:
        """The media type and schema of the first success that is JSON."""
        # The reply's shape only helps a model to write references, so a tool can do without it.
        with suppress(ValueError):
            for status in sorted(responses, key=str):
                if str(status).startswith("2"):
                    content = resolved(responses[status], self._spec).get("content") or {}
                    for media_type in filter(is_json, sorted(content, key=_preference)):
                        schema = (content[media_type] or {}).get("schema")
                        shown = isinstance(schema, Mapping) and self._replies.standalone(schema)
                        return media_type, shown or None
        return None, None


def _identity(parameter: Node) -> tuple[str, str]:
    location, name = str(parameter.get("in")), str(parameter.get("name"))
    return location, name.lower() if location == "header" else name


def _parameter(declared: Node) -> tuple[Parameter, Any]:
    """How to write a parameter, and the schema of its value."""
    name, location = str(declared["name"]), declared["in"]
    style = declared.get("style") or STYLES[location][0]
    if style not in STYLES[location]:
        raise ValueError(f"the parameter '{name}' cannot have the style '{style}' in a {location}")
    schema, as_json = declared.get("schema"), False
    for media_type, described in (declared.get("content") or {}).items():
        schema, as_json = (described or {}).get("schema"), is_json(media_type)
    explode = declared.get("explode", style == "form")
    return Parameter(name, location, style, explode, as_json), _with_description(schema, declared)


def _with_description(schema: Any, holder: Node) -> Any:
    schema = schema if isinstance(schema, Mapping) else {}
    return {**schema, "description": text} if (text := holder.get("description")) else schema


def _is_plain(schema: Node) -> bool:
    keywords = {keyword for keyword in schema if not str(keyword).startswith("x-")}
    return (
        bool(schema.get("properties"))
        and keywords <= _PLAIN_OBJECT
        and schema.get("additionalProperties", False) is False
    )


def _preference(media_type: str) -> int:
    """Lowest for the type that carries a model's JSON best."""
    tests = (
        media_type.startswith("application/json"),
        is_json(media_type) and "*" not in media_type,
        media_type.startswith((FORM, MULTIPART)),
        is_json(media_type) or media_type in ("*/*", "application/*"),
    )
    return (*tests, True).index(True)
