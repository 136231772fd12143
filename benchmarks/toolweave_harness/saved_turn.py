"""A model's turn that was saved to a file, for `plan`, `run` and `bench`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from toolweave import Call, Orchestrator
from toolweave_adapters import Adapter, OpenAIChat, ProviderError
from toolweave_adapters._providers.detect import detect

from .files import InputError, Record, decode, json_lines, read_json, read_text

_EXPECTED = 'a response, an assistant message, or a list like [{"name": ..., "arguments": {...}}]'


class _ListedCall(BaseModel):
    # Were a misspelt `arguments` ignored, the tool would run on its defaults.
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    id: str | None = None
    type: str | None = None
    name: str
    arguments: Any = Field(None, validation_alias=AliasChoices("arguments", "args"))


@dataclass(frozen=True, slots=True)
class SavedTurn:
    file: str
    format: type[Adapter]
    source: Any

    def calls(self, orchestrator: Orchestrator) -> list[Call]:
        try:
            return self.format(orchestrator).calls(self.source)
        except (ValueError, TypeError, ProviderError) as error:
            raise InputError(str(error), file=self.file) from None


def read_turn(file: str) -> SavedTurn:
    return as_turn(read_json(file), file)


def read_turns(file: str | Path) -> list[SavedTurn]:
    """The one turn that `read_turn` would give, one on each line, or a list of lists of calls."""
    text = read_text(file)
    first, _, rest = text.strip().partition("\n")
    if not first or (rest and _is_json(first)):
        return [as_turn(one.value, f"{file}, line {one.line}") for one in json_lines(text, file)]
    saved = decode(text, file, None)
    if isinstance(saved, list) and saved and all(isinstance(one, list) for one in saved):
        return [as_turn(one, f"{file}, turn {number}") for number, one in enumerate(saved, 1)]
    return [as_turn(saved, str(file))]


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def as_turn(saved: Any, where: str) -> SavedTurn:
    """A plain list of calls is taken as a Chat Completions message, and so is answered as one."""
    if (adapter := detect(saved)) is None:
        saved = _as_message(saved, where)
        adapter = detect(saved) or OpenAIChat
    return SavedTurn(where, adapter, saved)


def _as_message(saved: Any, file: str) -> dict[str, Any]:
    if isinstance(saved, dict):
        if saved.get("error"):
            raise InputError(f"holds an error, not a response: {saved['error']}", file=file)
        saved = [saved] if saved.keys() & {"name", "function"} else saved.get("calls")
    if not isinstance(saved, list):
        raise InputError(f"expected {_EXPECTED}", file=file)
    keys = {key for entry in saved if isinstance(entry, dict) for key in entry}
    if "role" in keys:
        raise InputError(
            "holds a conversation; give one assistant message (`jq '.[-1]'`)", file=file
        )
    if "functionCall" in keys:
        return {"role": "model", "parts": saved}
    if "toolUse" in keys:
        return {"role": "assistant", "content": saved}
    entries = [_entry(entry, position, file) for position, entry in enumerate(saved, 1)]
    # Ids that are the same on every run, unless they might be taken.
    if "id" not in keys:
        entries = [{**entry, "id": f"call_{number}"} for number, entry in enumerate(entries, 1)]
    return {"role": "assistant", "tool_calls": entries}


def _entry(entry: Any, position: int, file: str) -> dict[str, Any]:
    if isinstance(entry, dict) and isinstance(entry.get("function"), dict):
        return entry
    name = "standard input" if file == "-" else file
    call = Record(entry, f"{name}, call {position}").parse(_ListedCall)
    return {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
