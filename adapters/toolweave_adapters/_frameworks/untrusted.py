"""Whether a framework's conversation holds untrusted content.

Reading the history, rather than keeping a flag, also covers one that was stored and loaded again,
and one that another agent has added to.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from .._common.render import UNTRUSTED
from .declared import DeclaredTool

Entry = tuple[str | None, Any]
"""A part of a history: the name of the tool that it came from, if any, and its content."""

FETCHED: Entry = None, object()
"""Stands for a page or an MCP result that the provider fetched itself."""


def holds_untrusted(history: Iterable[Entry], tools: Mapping[str, DeclaredTool]) -> bool:
    """Whether a history has a result of an untrusted tool, or what the provider fetched.

    The notice that untrusted values get counts wherever it stands, so also if another agent's tool
    gave it. A tool's name counts too, since an error in the framework's words has no notice.
    What the provider fetched counts only if one of `tools` is untrusted. Otherwise an agent that
    declares nothing would have all its calls denied after a web search.
    """
    for entry in history:
        name, content = entry
        if entry is FETCHED:
            if any(tool.untrusted for tool in tools.values()):
                return True
        elif (name is not None and name in tools and tools[name].untrusted) or _has_notice(content):
            return True
    return False


def _has_notice(content: Any) -> bool:
    if isinstance(content, str):
        return UNTRUSTED in content
    return isinstance(content, list) and any(
        isinstance(text := block.get("text") if isinstance(block, dict) else block, str)
        and UNTRUSTED in text
        for block in content
    )
