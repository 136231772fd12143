"""Anthropic's Messages API."""

import base64
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from toolweave import Media, Result

from ..._common.arguments import as_object
from ..._common.definitions import Schema
from ..assembler import Assembler, ProviderError, StreamedCall, StreamSettings, text_of
from ..draft import ENDED_EARLY, Draft, WrittenCall
from ..format import Answer, Format, sdk_call, without
from ..media import IMAGES, Attached, MediaLimits, fits_claude
from ..sdk_values import Block, count, field, plain, without_nulls
from ..strict import ANTHROPIC
from ..turn import Usage

PARAMETER_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
"""The names that Claude takes for a tool's parameters. It does not check nested fields."""

_NORMAL = ("tool_use", "end_turn", "stop_sequence")
_FALLBACK = "fallback"
_EVENTS = ("message_", "content_block_", "ping", "error")
_SERVER_CALLS = ("server_tool_use", "mcp_tool_use")
_THINKING = ("thinking", "redacted_thinking")
_MEDIA = MediaLimits(
    kinds=dict.fromkeys(IMAGES, "image") | dict.fromkeys(["application/pdf", "text/"], "document"),
    request_bytes=32_000_000,
    file_bytes={"image": 5 * 2**20 * 3 // 4},  # 5 MB once it is base64
    files={("image",): 100},
    fits=fits_claude,
)


def _cut_off(reason: Any) -> str | None:
    return None if not reason or reason in _NORMAL else str(reason)


def _stop_reason(message: Any) -> Any:
    """It is null only in what an SDK has gathered from a stream that broke off."""
    if reason := field(message, "stop_reason"):
        return reason
    given = message if isinstance(message, dict) else getattr(message, "model_fields_set", ())
    return ENDED_EARLY if "stop_reason" in given and field(message, "usage") else None


def _written(block: Block) -> WrittenCall:
    written = WrittenCall(block, block.get("id"), block.get("name"), block.get("input"))
    # A toolset's members are the application's to run, and their names may be the same as ours.
    written.toolset = block.get("toolset_name")
    written.from_program = field(block.get("caller"), "type") not in (None, "direct")
    return written


def _container(message: Any) -> Any:
    return field(field(message, "container"), "id")


class _Assembler(Assembler):
    def __init__(self, settings: StreamSettings) -> None:
        super().__init__(settings)
        self._open: dict[Any, StreamedCall | Block] = {}
        self._unfinished: set[int] = set()
        self._stopped: StreamedCall | None = None
        self._withdrawn = 0
        self._reason: str | None = None

    def feed(self, event: Any) -> str | None:
        # Fields are read one by one: the SDK's helper hangs the whole turn so far on its events.
        kind = field(event, "type")
        if kind == "content_block_delta":
            return self._delta(self._open[field(event, "index")], plain(field(event, "delta")))
        if kind == "content_block_start":
            return self._start(field(event, "index"), field(event, "content_block"))
        if kind == "content_block_stop":
            self._stop(field(event, "index"), bool(field(event, "incomplete")))
        elif kind == "message_start":  # whole already, when a program on the server makes the call
            message = field(event, "message")
            for index, block in enumerate(field(message, "content") or ()):
                self._start(index, block)
                self._stop(index, False)
            self._update(message, field(message, "usage"))
        elif kind == "message_delta":
            self._update(field(event, "delta"), field(event, "usage"))
        elif kind == "message_stop" and self._reason:
            self.draft.cut_off = _cut_off(self._reason)
        elif kind == "error":
            raise ProviderError(field(event, "error"))
        return None

    def _update(self, message: Any, usage: Any) -> None:
        """Take in the fields around the content, which come at the start and again at the end."""
        self._reason = field(message, "stop_reason") or self._reason
        self.draft.state = _container(message) or self.draft.state
        self.draft.usage = (self.draft.usage or {}) | without_nulls(plain(usage or {}))

    def _start(self, index: Any, source: Any) -> str | None:
        block = dict(plain(source))
        if block["type"] == "fallback":
            self._withdraw()
        elif self._stopped is not None:
            self._stopped.finish(whole=True)
        self._stopped = None
        if block["type"] == "tool_use":
            self._open[index] = self._add_call(_written(block))
            return None
        if "citations" in block:
            block["citations"] = list(block["citations"] or ()) or None
        self._open[index] = self._add_block(block)
        self._unfinished.add(id(block))
        return text_of(block.get("text") or "") if block["type"] == "text" else None

    def _delta(self, part: StreamedCall | Block, delta: Block) -> str | None:
        kind = delta["type"]
        if isinstance(part, StreamedCall):
            self._add_fragment(part, delta.get("partial_json") or "")
        elif kind == "text_delta":
            self._texts.add(part, "text", delta["text"])
            return text_of(delta["text"])
        elif kind in ("thinking_delta", "signature_delta", "input_json_delta"):
            key = "partial_json" if kind == "input_json_delta" else kind.removesuffix("_delta")
            self._texts.add(part, key, delta[key])
        elif kind == "citations_delta":
            self._spend(len(repr(delta)))
            part["citations"] = part.get("citations") or []
            part["citations"].append(delta["citation"])
        elif kind == "compaction_delta":
            part |= {key: delta[key] for key in ("content", "encrypted_content") if key in delta}
        return None

    def _stop(self, index: Any, incomplete: bool) -> None:
        part = self._open.pop(index, None)
        if isinstance(part, StreamedCall):
            if incomplete or part.closed:
                part.written.withdrawn = incomplete
                part.finish(whole=True)
            else:  # a turn that is cut off stops its last block too, so wait for what follows
                self._stopped = part
        elif part is not None and incomplete:
            part["text"] = None
        elif part is not None:
            self._unfinished.discard(id(part))

    def _withdraw(self) -> None:
        """Another model takes over. The calls of the one that declined are not to be answered."""
        for call in self._calls[self._withdrawn :]:
            call.complete = call.written.withdrawn = True
            if call.written.position:
                self.retracted.append(call.written)
                self._defect = _FALLBACK  # the only way to stop a write that is in the batch
        self._withdrawn = len(self._calls)

    def _close(self) -> None:
        kept: list[WrittenCall | Block] = []
        for part in self.draft.parts:
            if isinstance(part, dict):
                if id(part) in self._unfinished and (
                    part["type"] != "text" or not part.get("text")
                ):
                    continue
                if text := part.pop("partial_json", None):
                    part["input"] = as_object(text)
            kept.append(part)
        self.draft.parts[:] = kept


def _media(media: Media) -> Block:
    if media.media_type.startswith("text/"):
        text = media.data.decode(errors="replace")
        source = {"type": "text", "media_type": "text/plain", "data": text}
        return {"type": "document", "source": source}
    data = base64.b64encode(media.data).decode()
    source = {"type": "base64", "media_type": media.media_type, "data": data}
    return {"type": "image" if media.media_type in IMAGES else "document", "source": source}


def _sendable(block: Block) -> bool:
    if block["type"] == "text":
        return isinstance(text := block.get("text"), str) and bool(text.strip())
    return True


def _without_loose_ends(blocks: list[Block]) -> list[Block]:
    """A turn that was cut off, less the blocks that the API takes only with what follows them."""
    answered = [
        block.get("tool_use_id") or field(block.get("caller"), "tool_id") for block in blocks
    ]
    ids = {id for id in answered if isinstance(id, str)}
    kept = [
        block
        for block in blocks
        if (block["type"] not in _SERVER_CALLS or str(block.get("id")) in ids)
        and (block["type"] != "thinking" or block.get("signature"))
    ]
    while kept and kept[-1]["type"] in _THINKING:
        kept.pop()
    return kept


class MessagesFormat(Format):
    """The Messages API."""

    name = "AnthropicMessages"
    takes = "a message, its content"
    tool_name = re.compile(r"[A-Za-z0-9_-]{1,128}")
    parameter_name = PARAMETER_NAME
    strict = ANTHROPIC
    media = _MEDIA
    binds_tools = True
    declined = ("refusal", "schema_enforcement_failed")
    unfinished = ("pause_turn", "compaction")
    malformed = (_FALLBACK,)

    def define(
        self, name: str, description: str, schema: Schema, fields: Mapping[str, Any]
    ) -> list[Block]:
        return [{"name": name, "description": description, "input_schema": schema, **fields}]

    def assembler(self, settings: StreamSettings) -> Assembler:
        return _Assembler(settings)

    def usage(self, reported: Any) -> Usage:
        cached = count(reported, "cache_read_input_tokens")
        read = cached + count(reported, "input_tokens", "cache_creation_input_tokens")
        return Usage(read, count(reported, "output_tokens"), cached)

    @staticmethod
    def is_event(item: Any) -> bool:
        return isinstance(kind := field(item, "type"), str) and kind.startswith(_EVENTS)

    def read(self, source: Any) -> Draft:
        content = source if isinstance(source, list | tuple) else field(source, "content")
        if content is None or field(source, "tool_calls"):
            raise KeyError("content blocks")
        if isinstance(content, str):
            content = [{"type": "text", "text": content}]
        parts: list[WrittenCall | Block] = []
        withdrawn = 0
        for block in map(plain, content):
            if block["type"] in ("function_call", "response.created"):
                raise TypeError("it is in OpenAI's format")
            if block["type"] == "fallback":  # the calls of a model that went on to decline
                for part in parts[withdrawn:]:
                    if isinstance(part, WrittenCall):
                        part.withdrawn = True
                withdrawn = len(parts)
            parts.append(_written(block) if block["type"] == "tool_use" else block)
        cut_off = _cut_off(_stop_reason(source))
        return Draft(parts, cut_off, None, field(source, "usage"), _container(source))

    def call(self, call: WrittenCall, arguments: Any) -> Block:
        return {**without_nulls(call.block), "id": call.id, "name": call.name, "input": arguments}

    def assistant(self, draft: Draft, blocks: list[Block]) -> list[Block]:
        blocks = list(filter(_sendable, blocks))
        if draft.cut_off and draft.cut_off not in self.unfinished:
            blocks = _without_loose_ends(blocks)
        return [{"role": "assistant", "content": blocks}] if blocks else []

    def carries_media(self, result: Result) -> bool:
        return result.ok  # a result with `is_error` may hold only text

    def attached(self, block: Block) -> Attached | None:
        if block.get("type") != "image" or "source" not in block:
            return None
        data = field(block["source"], "data")
        return Attached("image", base64.b64decode(data) if isinstance(data, str) else b"")

    def answers(self, answers: Iterable[Answer]) -> list[Block]:
        blocks = []
        for call, text, result in answers:
            block: Block = {"type": "tool_result", "tool_use_id": call.id, "content": text}
            if result.error is not None:
                block["is_error"] = True
            if result.media:
                block["content"] = [{"type": "text", "text": text}, *map(_media, result.media)]
            if toolset := call.block.get("toolset_name"):
                block["toolset_name"] = toolset
            blocks.append(block)
        return [{"role": "user", "content": blocks}]

    def text(self, messages: list[Block]) -> str:
        return "".join(b["text"] for m in messages for b in m["content"] if b["type"] == "text")

    def request(
        self, client: Any, messages: list[Any], tools: list[Block], stream: bool, arguments: Block
    ) -> Callable[[], Any]:
        api = client.beta if "betas" in arguments else client
        return sdk_call(api.messages.create, arguments, tools, stream, messages=messages)

    def unforced(self, arguments: Block) -> Block:
        choice = arguments.get("tool_choice")
        if not isinstance(choice, dict) or choice.get("type") not in ("any", "tool"):
            return arguments
        return arguments | {"tool_choice": without(choice, "name") | {"type": "auto"}}

    def continued(self, arguments: Block, state: str) -> Block:
        # Server tools refuse to go on outside their container. One that the application named wins.
        given = arguments.get("container")
        if isinstance(given, dict):
            return arguments | {"container": given | {"id": given.get("id") or state}}
        return arguments | {"container": given or state}
