"""What OpenAI's two APIs have in common."""

from ..format import without
from ..sdk_values import Block, field


def unforced(arguments: Block) -> Block:
    """A request's arguments without a `tool_choice` that demands a call."""
    choice = arguments.get("tool_choice")
    if choice in (None, "auto", "none"):
        return arguments
    if field(choice, "type") != "allowed_tools":
        return without(arguments, "tool_choice")
    # The list of allowed tools still holds. Chat nests it one level deeper than Responses.
    if allowed := field(choice, "allowed_tools"):
        return arguments | {"tool_choice": {**choice, "allowed_tools": allowed | {"mode": "auto"}}}
    return arguments | {"tool_choice": {**choice, "mode": "auto"}}
