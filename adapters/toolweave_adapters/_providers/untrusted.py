"""Whether a history holds outside content.

Reading the history, rather than keeping a flag, also covers one that was stored and loaded again.
"""

from typing import Any

from .._common.fetched import FETCHED_BY_PROVIDER
from .._common.render import UNTRUSTED
from .sdk_values import Block, field, objects_in
from .settings import Settings


def holds_untrusted(settings: Settings, messages: Any) -> bool:
    """Whether `messages` hold an untrusted tool's result, or a page that the provider fetched."""
    tools, registered = settings.orchestrator.tools, settings.names.registered

    def untrusted(block: Block) -> bool:
        if block.get("type") in FETCHED_BY_PROVIDER:
            return True
        # A provider's program gets its results bare, so there only the call shows it.
        if field(block.get("caller"), "type") not in (None, "direct"):
            name = registered.get(str(block.get("name")))
            if name is not None and tools[name].untrusted:
                return True
        return any(isinstance(value, str) and UNTRUSTED in value for value in block.values())

    return any(map(untrusted, objects_in(messages)))
