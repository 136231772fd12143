"""The names of tools and parameters as a provider takes them, and back again."""

import re
from collections.abc import Iterable

from toolweave.lowlevel import AnyTool

from .._common.definitions import Schema, portable, shown_names, with_note
from .format import Format

# Models are trained on tools inside a namespace, which some servers fail to take off.
_IN_NAMESPACE = re.compile(r"(?:functions?|default_api|tools?)[.:/](.+?)(?::\d+)?")
# Keywords at a schema's root that spell out parameter names. Calls are still checked against them.
_NAMING_KEYWORDS = frozenset(
    {"dependentRequired", "dependentSchemas", "propertyNames", "if", "then", "else"}
)


class Names:
    """What one provider is shown of each name.

    Attributes:
        shown: Each tool's name as the model sees it, by its registered name.
        registered: The other way round.
        unchanged: The tools whose own names, and those of whose parameters, need no mapping.
        parameters: For each tool that has renamed parameters, their real names by shown name.
    """

    def __init__(self, tools: Iterable[AnyTool], format: Format) -> None:
        by_name = {tool.name: tool for tool in tools}
        self._accepted = format.tool_name
        self.shown = shown_names(by_name, format.tool_name)
        self.registered = {safe: name for name, safe in self.shown.items()}
        self.parameters: dict[str, dict[str, str]] = {}
        if format.parameter_name is not None:
            for name, tool in by_name.items():
                shown = shown_names(tool.parameters, format.parameter_name)
                if renamed := {safe: real for real, safe in shown.items() if safe != real}:
                    self.parameters[name] = renamed
        same = {name for name, safe in self.shown.items() if safe == name}
        self.unchanged = frozenset(same - self.parameters.keys())

    def resolve(self, written: str) -> tuple[str, str]:
        """For a name as a model wrote it: the tool that it means, and a name for the history."""
        known = written in self.registered or written in self.shown
        if not known and (inner := _IN_NAMESPACE.fullmatch(written)):
            written = inner[1]
        name = self.registered.get(written, written)
        if name in self.shown:
            return name, self.shown[name]
        if self._accepted.fullmatch(written):
            return name, written
        return name, portable(written) if written else "unnamed"

    def rename_parameters(self, tool: str, schema: Schema) -> Schema:
        """The tool's schema with the parameter names that the provider takes."""
        if tool not in self.parameters:
            return schema
        shown = {real: safe for safe, real in self.parameters[tool].items()}
        renamed = {key: value for key, value in schema.items() if key not in _NAMING_KEYWORDS}
        # Descriptions and errors use the real name, so the model has to know it.
        renamed["properties"] = {
            shown.get(name, name): with_note(inner, f"Stands for {name}")
            if name in shown
            else inner
            for name, inner in schema["properties"].items()
        }
        if "required" in schema:
            renamed["required"] = [shown.get(name, name) for name in schema["required"]]
        return renamed
