"""Makes a tool of each operation, and declares what it touches from its method."""

import inspect
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urljoin

from toolweave import Tool, ToolOptions, tool

from .._common.declare import Declare, layered, options_for
from .._common.scope import scoped
from ._operations import Operation, Operations
from ._replies import READS, send, send_async
from ._requests import Routes, build_request
from ._schemas import unused
from ._spec import Node, read_spec, resolved

if TYPE_CHECKING:
    import httpx

# Not TRACE, whose reply is the request with its credentials.
_METHODS = ("get", "head", "options", "post", "put", "patch", "delete")
# What a document of the wrong shape makes its reader raise, besides our own ValueErrors.
_MALFORMED = (ValueError, TypeError, AttributeError, RecursionError)


@dataclass
class _BadDeclaration(Exception):
    """The user's mistake, which raises, as against the document's, which only warns."""

    cause: Exception


class _Entry(NamedTuple):
    """An operation as the document has it, inside the `item` for its path."""

    method: str
    path: str
    item: Node
    operation: Node

    @property
    def tags(self) -> list[str]:
        tags = self.operation.get("tags") or ()
        return list(map(str, tags if isinstance(tags, list | tuple) else [tags]))


def load_tools(
    spec: Mapping[str, Any] | str | os.PathLike[str],
    client: "httpx.Client | httpx.AsyncClient",
    *,
    declare: Declare | None = None,
    only: Collection[str] | None = None,
    prefix: str | None = None,
    max_reply_size: int = 10_000_000,
) -> list[Tool[..., Any]]:
    """One tool for each operation of an API, named by its `operationId`.

    Example:
        ```python
        client = httpx.AsyncClient(base_url="https://shop.example/v1", auth=auth)
        orchestrator = Orchestrator(load_tools("openapi.json", client))
        ```

    GET, HEAD and OPTIONS read the API, and the other methods write it. PUT and DELETE are
    idempotent, and every value is untrusted. An operation that cannot be made a tool is left out,
    with a warning that says why.

    An operation without an `operationId` is named like `get_orders_id`. Each tool has its
    operation's tags, and these arguments, of which those that the model leaves out are not sent:

    - One for each path, query, header or cookie parameter, sent in its `style`. A second `id`, in a
      header, is `id_header`. A parameter that the client already sends, or that a security scheme
      names, is hidden from the model.
    - One for each field of a body that is a plain object, except `readOnly` fields. Any other body,
      or one that shares a name with a parameter, is the argument `body`. JSON, forms and multipart
      are sent as such; a file's content, and a body of any other type, is text.

    A reply of JSON or text is the value, and any other type is `Media`. An empty reply is `None`,
    or `{"location": ...}` if it has that header. A 4xx or 5xx is an error with the status and up to
    64,000 bytes of the body, without the request's credentials.

    A redirect is followed only below `base_url`, whatever the client's `follow_redirects`. A write
    that a 301 or 302 would turn into a GET is `outcome_unknown`. A value in a path is
    percent-encoded, slashes included. It is refused if it is empty, has `.` or `..` as a segment,
    or would spell another operation's path, as `me` would in `/users/{id}` beside `/users/me`.

    No `$ref` outside the document is fetched, so bundle a document that is split into files. An
    operation is left out if it needs one, or has `servers` of its own that are neither the
    document's nor the client's. TRACE, callbacks and webhooks give no tools.

    Each tool holds a copy of the components that its arguments lead to. Past 5,000 copies in all,
    the tools with the most keep only their nearest, and leave the rest for the server to check.
    Loading fewer operations, with `only`, keeps more.

    Args:
        spec: An OpenAPI 3.0 or 3.1 document, or the path of a JSON or YAML file.
        client: Sends the requests, all of them below its `base_url`. It brings the credentials and
            timeouts, and stays the caller's to close.
        declare: Options of `tool` by name or pattern. Names are without the prefix.
        only: Names, patterns or tags of the operations to load; by default, all.
        prefix: Put before each name: with `shop`, `get_order` becomes `shop_get_order`.
        max_reply_size: Bytes of one reply. A call with a longer one fails as `too_large`.

    Raises:
        ValueError: `spec` is not such a document, the client has no `base_url`, or an entry of
            `declare` or `only` matches nothing.
    """
    document = read_spec(spec)
    if not client.base_url.host or client.base_url.query:
        raise ValueError("the client needs the API's address, without a query, as its base_url")
    if max_reply_size < 1:
        raise ValueError("max_reply_size must be 1 or more")
    entries = _named(list(_entries(document)))
    declared = options_for(entries, declare)
    routes = Routes((entry.method, entry.path) for entry in entries.values())
    operations = Operations(document, _supplied_by(client))
    # By server, since two clients or two versions of one API reach the same data.
    key = "api:" + re.sub(r"[:/{}]", "_", client.base_url.netloc.decode())
    prefix = f"{prefix}_" if prefix and prefix[-1].isalnum() else prefix or ""

    base_url = str(client.base_url.copy_with(userinfo=b""))
    read = {}
    for name in _chosen(entries, only):
        with _leaving_out_if_malformed(entries[name]):
            _check_server(entries[name], document, base_url)
            read[name] = operations.read(*entries[name])
    operations.trim(read.values())
    tools = []
    for name, operation in read.items():
        with _leaving_out_if_malformed(entries[name]):
            call = _function(client, routes, operation, max_reply_size, operations.key_names)
            defaults = _defaults(prefix + name, entries[name], operation, key)
            tools.append(_make_tool(call, defaults, declared[name], key))
    return tools


@contextmanager
def _leaving_out_if_malformed(entry: _Entry) -> Iterator[None]:
    """One broken operation must not cost the user the others."""
    try:
        yield
    except _BadDeclaration as error:
        raise error.cause from None
    except _MALFORMED as error:
        warnings.warn(f"OpenAPI: left out {entry.method} {entry.path}: {error}", stacklevel=4)


def _entries(spec: Node) -> Iterator[_Entry]:
    for path, item in (spec.get("paths") or {}).items():
        try:
            if not str(path).startswith(("/", "x-")):
                raise ValueError("a path starts with a slash")
            item = resolved(item, spec) if path.startswith("/") else {}
        except ValueError as error:
            warnings.warn(f"OpenAPI: left out {path}: {error}", stacklevel=3)
            continue
        for method, operation in item.items():
            if str(method).lower() in _METHODS and isinstance(operation, Mapping):
                yield _Entry(method.upper(), path, item, operation)


def _named(entries: list[_Entry]) -> dict[str, _Entry]:
    taken: set[str] = set()
    named = {}
    for entry in entries:
        made_up = "_".join([entry.method.lower(), *re.findall(r"\w+", entry.path)])
        name = re.sub(r"[\s<>]+", "_", str(entry.operation.get("operationId") or made_up))
        named[unused(name, taken)] = entry
    return named


def _chosen(entries: Mapping[str, _Entry], only: Collection[str] | None) -> list[str]:
    if only is None:
        return list(entries)
    chosen = set()
    for word in [only] if isinstance(only, str) else only:
        found = {n for n in entries if word in (n, *entries[n].tags) or fnmatchcase(n, word)}
        if not found:
            raise ValueError(f"only: '{word}' is no operation's name or tag")
        chosen |= found
    return [name for name in entries if name in chosen]


def _supplied_by(client: "httpx.Client | httpx.AsyncClient") -> set[tuple[str, str]]:
    names = {"header": client.headers, "query": client.params, "cookie": client.cookies}
    return {(location, name) for location in names for name in names[location]}


def _check_server(entry: _Entry, spec: Node, base_url: str) -> None:
    """An operation that lives elsewhere could be taken for another by the client's server."""

    def addresses(node: Node) -> set[str]:
        found = set()
        for server in node.get("servers") or ():
            url = str(server.get("url", ""))
            for name, variable in (server.get("variables") or {}).items():
                url = url.replace(f"{{{name}}}", str(variable.get("default")))
            found.add(urljoin(base_url, url).rstrip("/"))
        return found

    own = addresses(entry.operation) or addresses(entry.item)
    if own and own.isdisjoint({*addresses(spec), base_url.rstrip("/")}):
        raise ValueError(f"it is served by {min(own)}; load it with a client for that address")


def _function(
    client: Any, routes: Routes, operation: Operation, max_size: int, key_names: Collection[str]
) -> Callable[..., Any]:
    def call(**arguments: Any) -> Any:
        request = build_request(client, routes, operation, arguments)
        return send(client, request, max_size, key_names)

    async def call_async(**arguments: Any) -> Any:
        request = build_request(client, routes, operation, arguments)
        return await send_async(client, request, max_size, key_names)

    # Not by class, so that the clients of httpx's forks work too.
    return call_async if inspect.iscoroutinefunction(client.send) else call


def _defaults(name: str, entry: _Entry, operation: Operation, key: str) -> ToolOptions:
    fields = {**entry.item, **entry.operation}
    texts = (str(fields.get(field) or "").strip() for field in ("summary", "description"))
    description = "\n".join(dict.fromkeys(filter(None, texts))) or f"{entry.method} {entry.path}"
    options: ToolOptions = {
        "name": name,
        "description": "Deprecated. " * (fields.get("deprecated") is True) + description,
        "schema": operation.schema,
        "returns": operation.returns,
        "tags": entry.tags,
        "idempotent": entry.method in ("PUT", "DELETE"),
        "untrusted": True,
    }
    return layered(options, {"reads" if entry.method in READS else "writes": key})


def _make_tool(
    call: Callable[..., Any], defaults: ToolOptions, declared: ToolOptions, key: str
) -> Tool[..., Any]:
    try:
        return tool(call, **_with_declared(defaults, declared, key))
    except (TypeError, ValueError) as error:
        tool(call, **defaults)  # raises too if the document is at fault
        raise _BadDeclaration(error) from None


def _with_declared(defaults: ToolOptions, declared: ToolOptions, key: str) -> ToolOptions:
    """The user's keys are claimed below the API's too, to meet the tools that claim all of it."""
    options = layered(defaults, declared)
    if declared.get("reads") is None and declared.get("writes") is None:
        read_only = declared.get("read_only", "reads" in defaults)
        options["reads" if read_only is True else "writes"] = key
        return options
    return scoped(options, key)
