"""Gemini's `generateContent`, on the Gemini API or Vertex AI.

What goes back has the camelCase keys of the REST API, which the SDK takes too.
"""

import base64
import copy
import json
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from toolweave import Error, Media
from toolweave.lowlevel import loads

from ..._common.definitions import Schema
from ..assembler import (
    Assembler,
    GrowingTexts,
    ProviderError,
    StreamedCall,
    StreamSettings,
    text_of,
)
from ..draft import ENDED_EARLY, Draft, WrittenCall
from ..format import Answer, Format, without
from ..media import Attached, MediaLimits
from ..sdk_values import Block, count, field, plain
from ..turn import Usage

_MEDIA = MediaLimits(
    kinds={
        **dict.fromkeys(["image/png", "image/jpeg", "image/webp"], "image"),
        **dict.fromkeys(["application/pdf", "text/plain"], "document"),
    },
    request_bytes=100_000_000,
    file_bytes={"image": 7_000_000},  # on Vertex AI
    files={("image",): 900},
)
_NO_CANDIDATES = "the response has no candidates"
_STEP = re.compile(r"""\.([^.\[]+)|\[(\d{1,9})\]|\[(['"])((?:(?!\3)[^\\]|\\.)*)\3\]""")
_LONG_NUMBER = re.compile(r"[0-9][0-9]{15}")

_PAIRED_BY_ORDER = {"pairedByOrder": True}


def _camel(source: Any) -> Block:
    """One level of an object, whichever way its keys are spelled, without the absent ones."""
    return {
        re.sub("_(.)", lambda found: found[1].upper(), key) if "_" in key else key: value
        for key, value in plain(source).items()
        if value is not None
    }


def _candidate(response: Any) -> Block | None:
    for candidate in map(_camel, field(response, "candidates") or ()):
        if not candidate.get("index"):
            return candidate
    return None


def _blocked(response: Any) -> str | None:
    feedback = field(response, "promptFeedback") or field(response, "prompt_feedback")
    return _word(_camel(feedback or {}).get("blockReason"))


def _usage(response: Any) -> Any:
    return field(response, "usageMetadata") or field(response, "usage_metadata")


def _word(reason: Any) -> str | None:
    return str(getattr(reason, "value", reason)) if reason else None


def _written(part: Block, response: Any) -> WrittenCall:
    call = plain(part["functionCall"])
    # Vertex AI, whose responses alone have a `createTime`, has refused ids where it gave none.
    if not call.get("id") and (field(response, "createTime") or field(response, "create_time")):
        part = part | {"functionCall": _PAIRED_BY_ORDER}
    return WrittenCall(part, call.get("id"), call.get("name"), call.get("args"))


def _named(call: WrittenCall) -> Block:
    if call.block["functionCall"] == _PAIRED_BY_ORDER:
        return {"name": call.name}
    return {"id": call.id, "name": call.name}


class _Assembler(Assembler):
    def __init__(self, settings: StreamSettings) -> None:
        super().__init__(settings)
        self._partial: StreamedCall | None = None
        self._pieces = GrowingTexts(self._spend)
        self._growing: dict[str, Block] = {}
        self._slots: list[tuple[Any, Any, Block]] = []

    def feed(self, event: Any) -> str | None:
        if error := field(event, "error"):
            raise ProviderError(error)
        if usage := _usage(event):
            self.draft.usage = _camel(usage)
        if (candidate := _candidate(event)) is None:
            self.draft.cut_off = _blocked(event) or self.draft.cut_off
            return None
        said = ""
        for part in map(_camel, field(candidate.get("content"), "parts") or ()):
            if "functionCall" in part:
                self._call(part, _camel(part["functionCall"]), event)
            elif "text" in part and part.keys() <= {"text", "thought"}:
                self._text(part)
            else:  # a signature belongs to its own part, which must not be merged
                self._add_block(part)
            said += "" if part.get("thought") else text_of(part.get("text", ""))
        reason = _word(candidate.get("finishReason"))
        if reason and reason != "FINISH_REASON_UNSPECIFIED":
            self.draft.cut_off = None if reason == "STOP" else reason
            self._defect = self._defect or self.draft.cut_off
        return said

    def _text(self, part: Block) -> None:
        last = self.draft.parts[-1] if self.draft.parts else None
        if not isinstance(last, dict) or last != part | {"text": ""}:
            last = self._add_block(part | {"text": ""})
        self._texts.add(last, "text", part["text"])

    def _call(self, part: Block, call: Block, event: Any) -> None:
        """A call comes whole, or on Vertex AI as values by path until `willContinue` ends."""
        if call.get("name") and self._partial is not None:
            self._end(whole=False)
        if self._partial is None:
            if not call:
                return
            self._partial = self._add_call(_written(part, event))
            if call.keys() & {"willContinue", "partialArgs"}:  # never build on the caller's `args`
                self._partial.written.arguments = copy.deepcopy(call.get("args", {}))
        written = self._partial.written
        if "thoughtSignature" in part:
            written.block.setdefault("thoughtSignature", part["thoughtSignature"])
        for piece in call.get("partialArgs", ()):
            try:
                self._place(written, piece)
            except (LookupError, TypeError, ValueError):
                message = "The arguments were streamed in pieces that do not fit together."
                written.refusal = Error("invalid_arguments", message, False, "Make the call again.")
        if not call.get("willContinue"):
            self._end(whole=True)

    def _place(self, written: WrittenCall, source: Any) -> None:
        piece = _camel(source)
        path = text_of(piece["jsonPath"])
        if (string := self._growing.pop(path, None)) is None:
            self._spend(len(path) + 1)
            holder, key = _slot(written.arguments, path)
            if "stringValue" not in piece:
                number = piece.get("numberValue")
                if isinstance(number, float) and number.is_integer():
                    number = int(number)
                holder[key] = piece.get("boolValue", number)
                return
            self._slots.append((holder, key, string := {}))
        self._pieces.add(string, "text", piece.get("stringValue", ""))
        if piece.get("willContinue"):
            self._growing[path] = string

    def _end(self, whole: bool) -> None:
        assert self._partial is not None
        self._pieces.join()
        for holder, key, string in self._slots:
            holder[key] = string.get("text", "")
        self._partial.finish(whole)
        self._partial, self._growing, self._slots = None, {}, []

    def _close(self) -> None:
        if self._partial is not None:
            self._end(whole=False)
            self._defect = self._defect or ENDED_EARLY


def _slot(root: Any, path: str) -> tuple[Any, Any]:
    """The list or object that holds the value at a JSON path, made if need be, and its key."""
    steps: list[str | int] = []
    at = 1
    while found := _STEP.match(path, at):
        quoted = found[4] and json.loads(f'"{_requoted(found[4])}"')
        steps.append(int(found[2]) if found[2] else found[1] or quoted)
        at = found.end()
    if path[:1] != "$" or at < len(path) or not 0 < len(steps) <= 200:
        raise ValueError(path)
    holder = root
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        fresh: Any = None if following is None else [] if isinstance(following, int) else {}
        if isinstance(step, int) != isinstance(holder, list):
            raise TypeError(path)
        if isinstance(holder, dict):
            holder.setdefault(step, fresh)
        elif step == len(holder):
            holder.append(fresh)
        inner = holder[step]  # a gap in a list raises here
        if following is not None:
            holder = inner
    return holder, steps[-1]


def _requoted(name: str) -> str:
    """The inside of a JSON path's quoted name, as the inside of a JSON string."""
    return re.sub(r'\\.|"', lambda found: {"\\'": "'", '"': '\\"'}.get(found[0], found[0]), name)


def _media(media: Media) -> Block:
    data = base64.b64encode(media.data).decode()
    return {"inlineData": {"mimeType": media.media_type, "data": data}}


class GenerateContentFormat(Format):
    """`generateContent`, in which a history is a list of contents."""

    name = "GeminiContent"
    takes = "a response, its candidate or content"
    # Gemini takes `.` and `:` too, but in a reference they would end the tool's name.
    tool_name = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,127}")
    media = _MEDIA
    calls_arrive_whole = True
    parses_results = True
    declined = (
        *("SAFETY", "PROHIBITED_CONTENT", "RECITATION", "BLOCKLIST", "SPII", "LANGUAGE"),
        *("IMAGE_SAFETY", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION"),
        *("ESCALATION", "MODEL_ARMOR", "PUP_LIMITED_DISABLED"),
    )
    malformed = ("MALFORMED_FUNCTION_CALL", "MALFORMED_RESPONSE", _NO_CANDIDATES)

    def define(
        self, name: str, description: str, schema: Schema, fields: Mapping[str, Any]
    ) -> list[Block]:
        declaration = {"name": name, "description": description, "parametersJsonSchema": schema}
        return [{**declaration, **fields}]

    def assembler(self, settings: StreamSettings) -> Assembler:
        return _Assembler(settings)

    def usage(self, reported: Any) -> Usage:
        return Usage(
            count(reported, "promptTokenCount", "toolUsePromptTokenCount"),
            count(reported, "candidatesTokenCount", "thoughtsTokenCount"),
            count(reported, "cachedContentTokenCount"),
        )

    def group(self, definitions: list[Block]) -> list[Block]:
        return [{"functionDeclarations": definitions}] if definitions else []

    @staticmethod
    def is_event(item: Any) -> bool:
        keys = ("candidates", "promptFeedback", "prompt_feedback", "usageMetadata")
        return any(field(item, key) is not None for key in keys)

    def read(self, source: Any) -> Draft:
        usage = _camel(_usage(source) or {})
        if reason := _blocked(source):
            return Draft([], reason, usage=usage)
        found = _candidate(source) or _camel(source)
        if not found.keys() & {"content", "parts", "finishReason"}:
            if found.keys() & {"candidates", "usageMetadata", "modelVersion", "responseId"}:
                return Draft([], _NO_CANDIDATES, usage=usage)
            raise KeyError("candidates")
        reason = _word(found.get("finishReason"))
        content = plain(found.get("content", found))
        parts = map(_camel, content.get("parts") or ())
        return Draft(
            [_written(part, source) if "functionCall" in part else part for part in parts],
            None if reason == "STOP" else reason,
            usage=usage,
        )

    def call(self, call: WrittenCall, arguments: Any) -> Block:
        return {**call.block, "functionCall": _named(call) | {"args": arguments}}

    def assistant(self, draft: Draft, blocks: list[Block]) -> list[Block]:
        parts = [part for part in blocks if part.get("text") or part.keys() - {"text", "thought"}]
        return [{"role": "model", "parts": parts}] if parts else []

    def attached(self, block: Block) -> Attached | None:
        media_type = block.get("mimeType") or block.get("mime_type")
        return Attached("image") if str(media_type).startswith("image/") else None

    def answers(self, answers: Iterable[Answer]) -> list[Block]:
        parts = []
        for call, text, result in answers:
            # Untrusted content stays text, since parsing would undo its escapes.
            value = text if result.untrusted else _parsed(text)
            key = "output" if result.error is None else "error"
            response = _named(call) | {"response": {key: value}}
            if result.media:
                response["parts"] = list(map(_media, result.media))
            parts.append({"functionResponse": response})
        return [{"role": "user", "parts": parts}]

    def text(self, messages: list[Block]) -> str:
        parts = (part for message in messages for part in message["parts"])
        return "".join(part.get("text", "") for part in parts if not part.get("thought"))

    def message(self, text: str, *, from_user: bool) -> Block:
        return {"role": "user" if from_user else "model", "parts": [{"text": text}]}

    def request(
        self, client: Any, messages: list[Any], tools: list[Block], stream: bool, arguments: Block
    ) -> Callable[[], Any]:
        tools = [*tools, *self.own_tools(arguments)]
        ours = {"tools": tools or None, "automatic_function_calling": {"disable": True}}
        ask = client.models.generate_content_stream if stream else client.models.generate_content
        config = _config(arguments) | ours
        return partial(ask, **(arguments | {"contents": messages, "config": config}))

    def own_tools(self, arguments: Block) -> list[Any]:
        return list(_config(arguments).get("tools") or ())

    def unforced(self, arguments: Block) -> Block:
        config = _config(arguments)
        key = "toolConfig" if "toolConfig" in config else "tool_config"
        tool_config = _camel(config.get(key) or {})
        calling = _camel(tool_config.get("functionCallingConfig", {}))
        if str(_word(calling.get("mode"))).upper() != "ANY":
            return arguments
        calling = without(calling, "allowedFunctionNames") | {"mode": "AUTO"}
        tool_config["functionCallingConfig"] = calling
        return arguments | {"config": config | {key: tool_config}}


def _config(arguments: Block) -> Block:
    """A request's `config` as a dict. What is inside stays as it is: it may not be JSON."""
    config = arguments.get("config") or {}
    if isinstance(config, dict):
        return config
    return {key: value for key, value in config if value is not None}


def _parsed(text: str) -> Any:
    # Gemini takes a `$ref` key for a reference to media, and holds every number as a double.
    if '"$ref"' in text or _LONG_NUMBER.search(text):
        return text
    try:
        return loads(text)
    except ValueError:  # too deep to parse, and so too deep for the API
        return text
