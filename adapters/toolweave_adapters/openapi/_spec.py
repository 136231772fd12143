"""Reads an OpenAPI document, and follows the `$ref`s inside it. Nothing is ever fetched."""

import json
import os
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from toolweave.lowlevel import shorten

from .._common.extras import needs_extra

Node = Mapping[Any, Any]

# PyYAML follows YAML 1.1, where `no` is false, `12:30` is 750 and `2024-01-01` is a date. OpenAPI
# asks for 1.2, which reads only these as anything but text.
_YAML_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}
_MAX_NESTING = 200


def read_spec(source: Node | str | os.PathLike[str]) -> Node:
    """The document that `source` is or names, once it is known to be OpenAPI 3.0 or 3.1."""
    if isinstance(source, str) and re.match(r"\s*(https?://|\{)|.*\n", source):
        raise ValueError(
            "spec takes a parsed document or a file's path, not a URL or text;"
            " try client.get(url).json()"
        )
    spec = source if isinstance(source, Mapping) else _read_file(Path(source))
    if isinstance(spec, Mapping) and "swagger" in spec:
        raise ValueError("this is Swagger 2.0; convert it to OpenAPI 3, as with swagger2openapi")
    if not isinstance(spec, Mapping) or "openapi" not in spec:
        raise ValueError("this is not an OpenAPI document: it has no `openapi` field")
    if not re.match(r"3\.[01]\b", version := str(spec["openapi"])):
        raise ValueError(f"OpenAPI {shorten(version)} is not supported; 3.0 and 3.1 are")
    if not isinstance(spec.get("paths") or {}, Mapping):
        raise ValueError("`paths` must map each path to its operations")
    return spec


def _read_file(path: Path) -> Any:
    data = path.expanduser().read_bytes()
    try:
        return _parse_yaml(data) if path.suffix.lower() in (".yaml", ".yml") else json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from None


def _parse_yaml(data: bytes) -> Any:
    with needs_extra("openapi"):
        import yaml

    try:
        depth = 0
        for event in yaml.parse(data, _yaml_loader()):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > _MAX_NESTING:  # the loader in C has no limit, and would overflow the stack
                raise ValueError(f"it nests deeper than {_MAX_NESTING} levels")
        return yaml.load(data, _yaml_loader())
    except yaml.YAMLError as error:
        raise ValueError(error) from None


@cache
def _yaml_loader() -> Any:
    import yaml

    safe = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
    loader: Any = type("Loader", (safe,), {"yaml_implicit_resolvers": {}})
    for kind, pattern in _YAML_SCALARS.items():
        loader.add_implicit_resolver(f"tag:yaml.org,2002:{kind}", re.compile(f"({pattern})$"), None)
    return loader


def target_of(pointer: Any, spec: Node) -> Any:
    """What a `$ref` points at.

    Raises:
        ValueError: It is in another document, or nowhere.
    """
    if not str(pointer).startswith("#/"):
        raise ValueError(f"the $ref '{pointer}' is outside the document, and is never fetched")
    target: Any = spec
    for step in unquote(pointer).split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        try:
            # In YAML, a status code is often a number.
            target = target[int(step) if step.isdigit() and step not in target else step]
        except (LookupError, TypeError):
            raise ValueError(f"the $ref '{pointer}' leads nowhere") from None
    return target


def resolved(node: Any, spec: Node) -> Node:
    """The object that `node` is or refers to. Fields beside a `$ref` override the target's."""
    seen = set()
    while isinstance(node, Mapping) and "$ref" in node:
        if (pointer := str(node["$ref"])) in seen:
            raise ValueError(f"the $ref '{pointer}' refers to itself")
        seen.add(pointer)
        beside = {name: value for name, value in node.items() if name != "$ref"}
        node = target_of(pointer, spec)
        node = {**node, **beside} if beside and isinstance(node, Mapping) else node
    return node if isinstance(node, Mapping) else {}
