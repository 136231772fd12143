"""Anthropic's Messages API."""

import base64
import re
from collections.abc import Callable
from typing import Any

from toolweave import Media

from ..._common.definitions import Schema
from ..adapter import Adapter, Answer, sdk_call
from ..assembler import Arguments, Assembler, ProviderError, Setting, text_of
from ..draft import ENDED_EARLY, Block, Draft, Written, as_object, field, plain, without_nulls
from ..strict import ANTHROPIC

_NORMAL = ("tool_use", "end_turn", "stop_sequence")
_EVENTS = ("message_", "content_block_", "ping", "error")
_SERVER_CALLS = ("server_tool_use", "mcp_tool_use")
_THINKING = ("thinking", "redacted_thinking")
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_IMAGE_SIZE = 5 * 2**20 * 3 // 4  # 5 MB once it is base64


def _cut_off(reason: Any) -> str | None:
    return None if not reason or reason in _NORMAL else str(reason)


def _stop_reason(message: Any) -> Any:
    """It is null only in what an SDK has gathered from a stream that broke off."""
    if reason := field(message, "stop_reason"):
        return reason
    given = message if isinstance(message, dict) else getattr(message, "model_fields_set", ())
    return ENDED_EARLY if "stop_reason" in given and field(message, "usage") else None


def _written(block: Block) -> Written:
    # A toolset's members are the host's to run, and their names may be the same as ours.
    scope = block.get("toolset_name")
    return Written(block, block.get("id"), block.get("name"), block.get("input"), scope)


class _Assembler(Assembler):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._open: dict[Any, Arguments | Block] = {}
        self._unfinished: set[int] = set()
        self._stopped: Arguments | None = None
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
            self._reason = field(message, "stop_reason")
        elif kind == "message_delta":
            self._reason = field(field(event, "delta"), "stop_reason") or self._reason
        elif kind == "message_stop" and self._reason:
            self.draft.cut_off = _cut_off(self._reason)
        elif kind == "error":
            raise ProviderError(field(event, "error"))
        return None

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

    def _delta(self, part: Arguments | Block, delta: Block) -> str | None:
        kind = delta["type"]
        if isinstance(part, Arguments):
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
        if isinstance(part, Arguments):
            if incomplete or part.closed:
                part.written.void = incomplete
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
            call.complete = call.written.void = True
            if call.written.position:
                self.withdrawn.append(call.written)
                self._spoiled = "fallback"  # the only way to stop a write that is in the batch
        self._withdrawn = len(self._calls)

    def _close(self) -> None:
        kept: list[Written | Block] = []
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
    return {"type": "image" if media.media_type in _IMAGES else "document", "source": source}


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


class AnthropicMessages(Adapter):
    """The Messages API, from Anthropic or through a cloud's Anthropic client."""

    _INPUT = "a message, its content"
    _ASSEMBLER = _Assembler
    _NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")
    _STRICT = ANTHROPIC
    _GOES_ON = ("pause_turn", "compaction")

    def _define(self, name: str, description: str, schema: Schema, strict: bool) -> Block:
        definition: Block = {"name": name, "description": description, "input_schema": schema}
        return definition | {"strict": True} if strict else definition

    @staticmethod
    def _is_event(item: Any) -> bool:
        return isinstance(kind := field(item, "type"), str) and kind.startswith(_EVENTS)

    def _read(self, source: Any) -> Draft:
        content = source if isinstance(source, list | tuple) else field(source, "content")
        if content is None or field(source, "tool_calls"):
            raise KeyError("content blocks")
        if isinstance(content, str):
            content = [{"type": "text", "text": content}]
        parts: list[Written | Block] = []
        withdrawn = 0
        for block in map(plain, content):
            if block["type"] in ("function_call", "response.created"):
                raise TypeError("it is in OpenAI's format")
            if block["type"] == "fallback":  # the calls of a model that went on to decline
                for part in parts[withdrawn:]:
                    if isinstance(part, Written):
                        part.void = True
                withdrawn = len(parts)
            parts.append(_written(block) if block["type"] == "tool_use" else block)
        draft = Draft(parts, _cut_off(_stop_reason(source)))
        draft.doubt_last_call()
        return draft

    def _call(self, call: Written, arguments: Any) -> Block:
        return {**without_nulls(call.block), "id": call.id, "name": call.name, "input": arguments}

    def _assistant(self, draft: Draft, blocks: list[Block]) -> list[Block]:
        blocks = list(filter(_sendable, blocks))
        if draft.cut_off and draft.cut_off not in self._GOES_ON:
            blocks = _without_loose_ends(blocks)
        return [{"role": "assistant", "content": blocks}] if blocks else []

    def _takes(self, media: Media, attached: list[Media]) -> bool:
        if media.media_type in _IMAGES:
            return len(media.data) <= _IMAGE_SIZE
        return (
            media.media_type.startswith(("application/pdf", "text/")) and not media.data.isspace()
        )

    def _answers(self, answers: list[Answer]) -> list[Block]:
        blocks = []
        for call, text, result in answers:
            block: Block = {"type": "tool_result", "tool_use_id": call.id, "content": text}
            if result.error is not None:
                block["is_error"] = True
            # A program on the server that made the call can be given only text.
            elif result.media and field(call.block.get("caller"), "type") in (None, "direct"):
                block["content"] = [{"type": "text", "text": text}, *map(_media, result.media)]
            if toolset := call.block.get("toolset_name"):
                block["toolset_name"] = toolset
            blocks.append(block)
        return [{"role": "user", "content": blocks}]

    def _text(self, messages: list[Block]) -> str:
        return "".join(b["text"] for m in messages for b in m["content"] if b["type"] == "text")

    def _request(
        self, client: Any, messages: list[Any], tools: list[Block], stream: bool, request: Block
    ) -> Callable[[], Any]:
        api = client.beta if "betas" in request else client
        return sdk_call(api.messages.create, request, tools, stream, messages=messages)
