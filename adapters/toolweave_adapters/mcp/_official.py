"""What the tools of the official filesystem, git and memory servers touch.

A `file:` key must be the file that the server will open, so paths are read here as each server
reads them. Where that depends on something only its process knows, the key is every file.
"""

import os
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any
from unicodedata import normalize

from mcp import Client
from mcp.types import TextContent, Tool

from toolweave.lowlevel import hook

Declarations = dict[str, dict[str, Any]]

_EVERY_FILE = "file:"


async def declarations_for(client: Client, listed: Sequence[Tool]) -> Declarations:
    """Options by tool name, if the server says that it is one of the three."""
    parameters = {one.name: one.input_schema.get("properties", {}) for one in listed}
    match client.server_info and client.server_info.name:
        case "secure-filesystem-server" if "list_allowed_directories" in parameters:
            known = await _filesystem(client)
        case "mcp-git":
            known = _git()
        case "memory-server":
            known = _memory()
        case _:
            known = {}
    return {
        name: options
        for name, options in known.items()
        if name in parameters and _fits(options, parameters[name])
    }


def _fits(options: dict[str, Any], parameters: dict[str, Any]) -> bool:
    """Another version of a server may name its parameters otherwise."""
    try:
        return all(
            hook(keys, parameters)[1] is not parameters
            for keys in options.values()
            if callable(keys)
        )
    except TypeError:
        return False


class _Folders:
    """The filesystem server's allowed directories, or none if they can change."""

    def __init__(self, allowed: Sequence[str]) -> None:
        self._allowed = allowed

    def keys(self, *paths: str) -> list[str]:
        return [f"file:{one}" for path in paths for one in self._spellings(path)]

    def made(self, path: str) -> list[str]:
        """Missing parents are made too, and a later call may write into one of them."""
        return [f"file:{one and _first_missing(one)}" for one in self._spellings(path)]

    def _spellings(self, path: str) -> list[str]:
        # The server opens an existing name that differs from the given one only in Unicode form.
        found = self._absolute(path)
        if found.isascii():
            return [found]
        return list(dict.fromkeys([found, normalize("NFC", found), normalize("NFD", found)]))

    def _absolute(self, path: str) -> str:
        """Empty if unknown. The server drops `..` before it follows links, unlike the system."""
        if os.path.isabs(path):
            return os.path.normpath(path)
        if path == "~" or path.startswith("~/") or not self._allowed:
            return ""
        tried = [os.path.normpath(os.path.join(folder, path)) for folder in self._allowed]
        return next(filter(self._allows, tried), tried[0])

    def _allows(self, path: str) -> bool:
        return any((path + os.sep).startswith(os.path.join(one, "")) for one in self._allowed)


def _first_missing(path: str) -> str:
    while (parent := os.path.dirname(path)) != path and not os.path.exists(parent):
        path = parent
    return path


async def _filesystem(client: Client) -> Declarations:
    answer = await client.call_tool("list_allowed_directories", {})
    text = "".join(block.text for block in answer.content if isinstance(block, TextContent))
    allowed = text.split("\n")[1:]
    # In a container or on another machine, it may follow links that cannot be seen from here.
    if answer.is_error or not allowed or not all(map(os.path.isdir, allowed)):
        return {}
    # The client's roots replace the allowed directories, at any time.
    folders = _Folders(() if client.list_roots_callback else allowed)
    readers = (
        *("read_file", "read_text_file", "read_media_file", "get_file_info", "search_files"),
        *("list_directory", "list_directory_with_sizes", "directory_tree"),
    )
    return {
        **{name: {"reads": lambda path: folders.keys(path)} for name in readers},
        "read_multiple_files": {"reads": lambda paths: folders.keys(*paths)},
        "list_allowed_directories": {"reads": []},
        "write_file": {"writes": lambda path: folders.keys(path)},
        "edit_file": {"writes": lambda path: folders.keys(path)},
        "create_directory": {"writes": folders.made},
        "move_file": {"writes": lambda source, destination: folders.keys(source, destination)},
    }


def _repository(repo_path: str) -> list[str]:
    # The server expands `~` and variables, and starts a relative path at its own directory.
    path = PurePath(repo_path)
    certain = path.is_absolute() and ".." not in path.parts and not {"$", "%"} & set(repo_path)
    tree = path.parent if path.name == ".git" else path
    visible = certain and os.path.isdir(tree)
    # Linked work trees share their branches. The server runs one call at a time anyway.
    return [f"file:{tree}" if visible else _EVERY_FILE, "mcp:mcp-git/repositories"]


def _git() -> Declarations:
    readers = ("status", "diff_unstaged", "diff_staged", "diff", "log", "show", "branch")
    # Each claims the whole tree: a commit runs hooks, which may rewrite any file in it.
    writers = ("add", "commit", "reset", "create_branch", "checkout")
    return {
        **{f"git_{name}": {"reads": _repository} for name in readers},
        **{f"git_{name}": {"writes": _repository} for name in writers},
    }


def _memory() -> Declarations:
    # Every write loads and saves the whole graph, so no narrower key is safe. It is the same key
    # for every such server, because they share one file unless told otherwise.
    graph = "mcp:memory-server/graph"
    readers = ("read_graph", "search_nodes", "open_nodes")
    writers = (
        *("create_entities", "create_relations", "add_observations"),
        *("delete_entities", "delete_relations", "delete_observations"),
    )
    return {
        **{name: {"reads": graph} for name in readers},
        **{name: {"writes": graph} for name in writers},
    }
