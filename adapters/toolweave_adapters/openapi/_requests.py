"""Builds the HTTP request for a call. Whatever its arguments hold, it goes to that operation."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from glob import escape as escape_pattern
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from toolweave import ToolError

from ._operations import FORM, MULTIPART, VARIABLE, Body, Operation, is_json
from ._styles import as_pairs, as_string, as_text

if TYPE_CHECKING:
    import httpx

_IN_COOKIE = "!#$&'()*+/:<=>?@[]^`{|}"  # RFC 6265's punctuation, less `%`


def segments(path: str) -> list[str]:
    """A path as the most lenient server reads it: decoded first, and with `\\` for `/`."""
    return [segment for segment in unquote(path).replace("\\", "/").split("/") if segment]


def is_below(url: "httpx.URL", base: "httpx.URL") -> bool:
    """Whether `url` is on the same server as `base`, at its path or under it."""
    path, prefix = (segments(one.raw_path.decode().partition("?")[0]) for one in (url, base))
    same_server = (url.scheme, url.host, url.port) == (base.scheme, base.host, base.port)
    return same_server and path[: len(prefix)] == prefix and not _climbs(path)


def _climbs(path: list[str]) -> bool:
    # Some servers read `..;x` as `..`.
    return any(segment.partition(";")[0] in (".", "..") for segment in path)


class Routes:
    """Every path of the API, to tell when a value would turn one operation into another.

    Encoding is not enough for that. `/users/{id}` with `me` is `/users/me`, and since many servers
    decode before they route, with `7/keys` it is `/users/{id}/keys`.
    """

    def __init__(self, operations: Iterable[tuple[str, str]]) -> None:
        self._root = _Branch()
        for method, path in operations:
            branch = self._root
            for segment in (method, *segments(_bare(path))):
                if VARIABLE.search(segment):
                    pattern = VARIABLE.sub("*", escape_pattern(segment))
                    branch = branch.by_pattern.setdefault(pattern, _Branch())
                else:
                    branch = branch.by_text.setdefault(segment, _Branch())
            branch.paths.append(_bare(path))

    def rival(self, method: str, own: str, path: list[str]) -> str | None:
        """Another path of the API that a server could take `path` for, sooner than `own`."""
        branches = [self._root]
        for segment in (method, *path):
            branches = [inner for branch in branches for inner in branch.matching(segment)]
        for other in (other for branch in branches for other in branch.paths if other != own):
            if len(path) != len(segments(own)) or _fixed(other) > _fixed(own):
                return other
        return None


@dataclass(slots=True)
class _Branch:
    """The paths that end after some segments, and those that go on, by their next segment."""

    paths: list[str] = field(default_factory=list)
    by_text: dict[str, "_Branch"] = field(default_factory=dict)
    by_pattern: dict[str, "_Branch"] = field(default_factory=dict)

    def matching(self, segment: str) -> Iterator["_Branch"]:
        if segment in self.by_text:
            yield self.by_text[segment]
        for pattern, branch in self.by_pattern.items():
            if fnmatchcase(segment, pattern):
                yield branch


def _bare(path: str) -> str:
    """Some documents tell operations apart by a query or a fragment in the path."""
    return re.split("[?#]", path)[0]


def _fixed(path: str) -> int:
    """How much of a path is not variables. A server prefers the path with more."""
    return len(VARIABLE.sub("", path).strip("/"))


def build_request(
    client: "httpx.Client | httpx.AsyncClient",
    routes: Routes,
    operation: Operation,
    arguments: Mapping[str, Any],
) -> "httpx.Request":
    """The request for a call whose arguments have been validated.

    Raises:
        ToolError: A value cannot be sent where it belongs.
    """
    variables: dict[str, str] = {}
    headers: dict[str, str] = {}
    pairs: dict[str, list[tuple[str, str]]] = {"query": [], "cookie": []}
    for argument, one in operation.parameters.items():
        if (value := arguments.get(argument)) is None:
            continue
        value = json.dumps(value, separators=(",", ":")) if one.as_json else value
        if one.location == "path":
            variables[one.name] = as_string(one.name, value, one.style, one.explode)
        elif one.location == "header":
            headers[one.name] = text = as_string(one.name, value, one.style, one.explode, str)
            if not (text.isascii() and text.isprintable() and text == text.strip()):
                raise _refused(f"{argument} goes in a header, which takes one trimmed ASCII line.")
        else:
            pairs[one.location] += as_pairs(one.name, value, one.style, one.explode)
    # An object's keys become names in the query, and must not stand in for the client's own.
    for location, supplied in (("query", client.params), ("cookie", client.cookies)):
        if clashes := {unquote(name) for name, _ in pairs[location]}.intersection(supplied):
            raise _refused(f"'{min(clashes)}' is set by the application.")
    if operation.accept and client.headers.get("accept", "*/*") == "*/*":
        headers["Accept"] = f"{operation.accept}, */*;q=0.1"

    base = client.base_url
    path = _fill_path(operation, variables, routes)
    url = base.copy_with(raw_path=base.raw_path + path.lstrip("/").encode())
    content = _content(operation.body, arguments, headers) if operation.body else {}
    request = client.build_request(operation.method, url, headers=headers, **content)
    # Many servers do not decode a cookie, so only what it cannot hold stays encoded.
    cookies = {name: quote(unquote(text), safe=_IN_COOKIE) for name, text in pairs["cookie"]}
    add_cookies(request, cookies)
    # Added afterwards, because httpx would encode the styles' delimiters.
    fixed = quote(operation.path.partition("#")[0].partition("?")[2], safe="=&%")
    if query := "&".join(filter(None, [fixed, *map("=".join, pairs["query"])])):
        own = request.url.query
        request.url = request.url.copy_with(query=own + b"&" * bool(own) + query.encode())
    return request


def cookies_of(request: "httpx.Request") -> dict[str, str]:
    pairs = (pair.strip().partition("=") for pair in request.headers.get("cookie", "").split(";"))
    return {name: value for name, _, value in pairs if name}


def add_cookies(request: "httpx.Request", cookies: Mapping[str, str]) -> None:
    """Those that the request has already are the client's, and stay as they are."""
    own = cookies_of(request)
    if added := [f"{name}={value}" for name, value in cookies.items() if name not in own]:
        request.headers["Cookie"] = "; ".join([*request.headers.get_list("cookie"), *added])


def _fill_path(operation: Operation, variables: Mapping[str, str], routes: Routes) -> str:
    template = _bare(operation.path)
    parts = VARIABLE.split(template)  # fixed text and names, by turns
    for name in parts[1::2]:
        if not segments(variables.get(name, "")):
            raise _refused(f"{name} is part of the path, and cannot be empty.")
    path = "".join(
        variables[part] if index % 2 else quote(part, safe="/%:@!$&'()*+,;=")
        for index, part in enumerate(parts)
    )
    if _climbs(decoded := segments(path)):
        raise _refused("A value in the path cannot be or hold '.' or '..' as a segment.")
    if variables and (rival := routes.rival(operation.method, template, decoded)):
        raise _refused(f"These values would make it {operation.method} {rival}, another operation.")
    return path


def _content(body: Body, arguments: Mapping[str, Any], headers: dict[str, str]) -> dict[str, Any]:
    """The body as options of `build_request`. Its type goes into `headers`."""
    if body.argument is None:
        value = {name: inner for name, inner in arguments.items() if name in body.fields}
        if not value and not body.required:
            return {}
    elif body.argument in arguments:
        value = arguments[body.argument]
    else:
        return {}
    if body.media_type.startswith((FORM, MULTIPART)) and not isinstance(value, dict):
        raise _refused(f"{body.argument} is sent as a form, so it must be an object.")
    if body.media_type.startswith(MULTIPART):
        return {"files": _form_parts(body, value)}  # httpx gives the type, with its boundary
    headers["Content-Type"] = body.media_type
    if body.media_type.startswith(FORM):
        return {"content": "&".join(map("=".join, _form_pairs(body, value)))}
    return {"content": json.dumps(value) if is_json(body.media_type) else value}


def _form_pairs(body: Body, fields: Mapping[str, Any]) -> Iterable[tuple[str, str]]:
    for name, value in fields.items():
        rules = body.encoding.get(name) or {}
        style = rules.get("style", "form")
        if isinstance(value, dict) and not rules.keys() & {"style", "explode"}:
            value = as_text(value)  # without a style, an object is sent as JSON
        if value is not None:
            yield from as_pairs(name, value, style, rules.get("explode", style == "form"))


def _form_parts(body: Body, fields: Mapping[str, Any]) -> list[tuple[str, Any]]:
    parts = []
    for name, value in fields.items():
        declared = str((body.encoding.get(name) or {}).get("contentType", ""))
        for one in value if isinstance(value, list) else [value] * (value is not None):
            kind = "application/json" if isinstance(one, dict | list) else None
            kind = declared if declared and not set(",*") & set(declared) else kind
            file_name = name if name in body.files else None
            parts.append((name, (file_name, as_text(one).encode(), kind)))
    return parts


def _refused(cause: str) -> ToolError:
    return ToolError(f"Not sent. {cause}", code="invalid_arguments")
