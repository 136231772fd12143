"""What is stored with a paused turn, so that any process can finish it and write its messages."""

import base64
import json
import secrets
from dataclasses import asdict, dataclass, field
from typing import Any

from toolweave import Call, Error, Media, Result, RunOptions

from .._common.arguments import exact_text
from .draft import WrittenCall
from .media import HistoryLoad
from .sdk_values import Block
from .turn import Usage

# Everything under "more" is optional, so adding to it needs no new version.
_VERSION = 1


@dataclass(slots=True)
class Steps:
    """The parts of a turn that has a script in it, around the part that paused.

    Attributes:
        calls: All the calls of the turn.
        scripts: The positions of the scripts among them.
        finished: The results of the parts before the one that paused.
        options: The options that the later parts must run under.
    """

    calls: list[Call]
    scripts: list[int]
    finished: list[Result]
    options: RunOptions


@dataclass(slots=True)
class PausedTurn:
    """The model's side of a paused turn.

    Attributes:
        format: The name of the adapter that ran it.
        assistant: The assistant's messages.
        calls: The calls that get an answer.
        refusals: By position, why the adapter kept a call from running.
        attachment: What the application's own `attachment` option gave.
        history: The load of the messages before the turn, for the caps on media.
    """

    format: str
    assistant: list[Block]
    calls: list[WrittenCall]
    refusals: dict[int, Error]
    attachment: str | None
    usage: Usage = field(default_factory=Usage)
    unanswered: tuple[Block, ...] = ()
    history: HistoryLoad | None = None
    steps: Steps | None = None

    def dumps(self) -> str:
        """The turn as JSON text."""
        # Bedrock's reasoning holds bytes. The key that marks them is one no model could guess.
        tag = secrets.token_hex(8)
        encode = json.JSONEncoder(
            default=lambda data: {tag: base64.b64encode(data).decode()}
        ).encode
        calls = [[c.block, c.id, c.name, c.position, c.size] for c in self.calls]
        refusals = [[position, asdict(error)] for position, error in self.refusals.items()]
        more = {
            "from_programs": [call.position for call in self.calls if call.from_program],
            "usage": asdict(self.usage),
            "unanswered": self.unanswered,
            "history": self.history and asdict(self.history),
            "steps": self.steps and _dump_steps(self.steps),
        }
        turn = encode([self.assistant, calls, refusals, self.attachment])
        head = {"version": _VERSION, "format": self.format, "bytes": tag}
        return json.dumps(head | {"turn": turn, "more": encode(more)})

    @classmethod
    def loads(cls, text: str | None) -> "PausedTurn":
        """The turn that `dumps` wrote. Raises `ValueError` for any other text."""
        try:
            stored = json.loads(text or "")
            version, tag = stored["version"], stored["bytes"]
        except (ValueError, TypeError, KeyError):
            raise ValueError("it was not started by an adapter") from None
        if version != _VERSION:
            raise ValueError(f"its turn is stored in version {version}, and this is {_VERSION}")
        decode = json.JSONDecoder(
            object_hook=lambda node: base64.b64decode(node[tag]) if tag in node else node
        ).decode
        assistant, calls, refusals, attachment = decode(stored["turn"])
        more = decode(stored.get("more", "{}"))
        programs = set(more.get("from_programs", ()))
        return cls(
            stored["format"],
            assistant,
            [_load_call(programs, *fields) for fields in calls],
            {position: Error(**error) for position, error in refusals},
            attachment,
            Usage(**more.get("usage", {})),
            tuple(more.get("unanswered", ())),
            HistoryLoad(**more["history"]) if more.get("history") else None,
            _load_steps(more["steps"]) if more.get("steps") else None,
        )


def _load_call(
    programs: set[int], block: Block, id: str, name: str, position: int, size: int | None
) -> WrittenCall:
    call = WrittenCall(block, id, name, None)
    call.position, call.size, call.from_program = position, size, position in programs
    return call


def _dump_steps(steps: Steps) -> dict[str, Any]:
    calls = [
        [c.id, c.name, c.arguments if isinstance(c.arguments, str) else exact_text(c.arguments)]
        for c in steps.calls
    ]
    finished = list(map(_dump_result, steps.finished))
    return {
        "calls": calls,
        "scripts": steps.scripts,
        "finished": finished,
        "options": steps.options,
    }


def _load_steps(stored: dict[str, Any]) -> Steps:
    calls = [Call(*fields) for fields in stored["calls"]]
    finished = list(map(_load_result, stored["finished"]))
    return Steps(calls, stored["scripts"], finished, stored["options"])


def _dump_result(result: Result) -> dict[str, Any]:
    kept = ("id", "name", "position", "json", "attempts", "timestamp", "untrusted", "note")
    return {name: getattr(result, name) for name in kept} | {
        "error": result.error and asdict(result.error),
        "media": [[media.data, media.media_type, media.name] for media in result.media],
        "items": result.items and list(map(_dump_result, result.items)),
    }


def _load_result(stored: dict[str, Any]) -> Result:
    converted = {
        "value": json.loads(stored["json"]),
        "untrusted": tuple(stored["untrusted"]),
        "error": stored["error"] and Error(**stored["error"]),
        "media": tuple(Media(*fields) for fields in stored["media"]),
        "items": stored["items"] and tuple(map(_load_result, stored["items"])),
    }
    return Result(**stored | converted)
