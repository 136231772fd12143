"""OpenAI's Responses API."""

import base64
import mimetypes
from collections.abc import Callable, Iterable, Mapping
from math import ceil
from typing import Any

from toolweave import Media

from ..._common.definitions import Schema
from ..assembler import Assembler, ProviderError, StreamedCall, StreamSettings, text_of
from ..draft import FREE_TEXT, INCOMPLETE, Draft, WrittenCall
from ..format import Answer, Format, sdk_call
from ..media import IMAGES, Attached, MediaLimits
from ..sdk_values import Block, count, field, plain
from ..strict import OPENAI
from ..turn import Usage
from . import openai_shared

_CALLS = ("function_call", "custom_tool_call")
# Built-in tools that the application runs, unless the same output holds their results.
_APPLICATION_CALLS = ("computer_call", "local_shell_call", "shell_call", "apply_patch_call")
_ENDS = ("response.completed", "response.incomplete", "response.failed", "response.cancelled")
# A plain `model_dump()` fills absent fields with None, which the API refuses, except for these.
_NEEDED_IF_NULL = frozenset({"code", "outputs", "result"})
_OUTPUT_ONLY = frozenset({"created_by", "parsed", "parsed_arguments"})
# Fields that hold the API's own objects. In others, such as a tool's schema, a null is data.
_PARTS = ("content", "action", "results", "output")
_AUDIO = ("audio/wav", "audio/mpeg", "audio/mp4", "audio/webm", "audio/ogg")
_MEDIA = MediaLimits(
    kinds={
        **dict.fromkeys(IMAGES, "image"),
        **dict.fromkeys(_AUDIO, "audio"),
        **dict.fromkeys(["application/pdf", "text/"], "document"),
    },
    request_bytes=50_000_000,
    files={("image",): 1500},
    fits=lambda width, height, _: ceil(width / 32) * ceil(height / 32) <= 30_000,
)


def _item(source: Any) -> Block:
    """A copy of an item, or of a part of one, with only the fields that an input may have."""
    item = {
        key: value
        for key, value in plain(source).items()
        if (value is not None or key in _NEEDED_IF_NULL) and key not in _OUTPUT_ONLY
    }
    if "async_" in item:  # what a plain `model_dump()` makes of it
        item["async"] = item.pop("async_")
    if (kind := item.get("type")) in ("tool_use", "message_start"):
        raise TypeError("it is in Anthropic's format")
    for key in () if kind == "function_call" else _PARTS:
        if isinstance(inner := item.get(key), list):
            item[key] = [one if isinstance(one, str) else _item(one) for one in inner]
        elif isinstance(inner, dict):
            item[key] = _item(inner)
    return item


def _written(item: Block) -> WrittenCall:
    # The namespace is left out of the name: it holds tools that the application put in it.
    written = WrittenCall(item, item.get("call_id"), item.get("name"), item.get("arguments"))
    written.from_program = field(item.get("caller"), "type") == "program"
    if item["type"] == "custom_tool_call":
        written.refusal = FREE_TEXT
    elif item.get("status") == "incomplete":
        written.refusal = INCOMPLETE
    return written


def _cut_off(status: Any, response: Any) -> str | None:
    if status in (None, "", "completed"):
        return None
    reason = field(field(response, "incomplete_details"), "reason")
    return str(reason or field(field(response, "error"), "message") or status)


def _flaw(parts: list[WrittenCall | Block]) -> str | None:
    """What the items themselves say is wrong with a turn."""
    for part in parts:
        item = part.block if isinstance(part, WrittenCall) else part
        if item.get("status") == "incomplete" and item.get("type") in (*_CALLS, "message"):
            return "incomplete"
        content = item.get("content") if item.get("type") == "message" else None
        if isinstance(content, list) and any(field(one, "type") == "refusal" for one in content):
            return "refusal"
    return None


class _Assembler(Assembler):
    def __init__(self, settings: StreamSettings) -> None:
        super().__init__(settings)
        self._open: dict[Any, StreamedCall | Block] = {}
        self._abandoned: list[Block] = []
        self._said: dict[int, Block] = {}
        self._done: set[Any] = set()

    def feed(self, event: Any) -> str | None:
        kind, index = field(event, "type"), field(event, "output_index")
        if kind == "response.function_call_arguments.delta":
            if isinstance(call := self._open.get(index), StreamedCall):
                self._add_fragment(call, field(event, "delta"))
        elif kind in ("response.output_text.delta", "response.refusal.delta"):
            text = text_of(field(event, "delta"))
            if isinstance(item := self._open.get(index), dict):
                self._texts.add(self._said.setdefault(id(item), {}), "text", text)
            return text
        elif kind == "response.output_item.added":
            self._begin(index, _item(field(event, "item")))
        elif kind == "response.output_item.done":
            self._end(index, _item(field(event, "item")))
        elif kind in _ENDS:
            self._finish(kind.removeprefix("response."), field(event, "response"))
        elif kind == "error" or (kind is None and field(event, "error")):
            raise ProviderError(field(event, "error") or plain(event))
        return None

    def _begin(self, index: Any, item: Block) -> None:
        if isinstance(earlier := self._open.get(index), dict):
            self._abandoned.append(earlier)
        if item["type"] in _CALLS:
            self._open[index] = self._add_call(_written(item))
        else:
            self._open[index] = self._add_block(item)

    def _end(self, index: Any, item: Block) -> None:
        if index not in self._open:
            self._begin(index, dict(item))
        part = self._open.pop(index)
        self._done.add(index)
        self._spend(len(repr(item)))
        if isinstance(part, dict):
            # Only now does reasoning have its final encrypted content.
            part.clear()
            part.update(item)
            return
        written, final = part.written, _written(part.written.block | {"status": "completed"} | item)
        if final.arguments:
            part.complete, part.rest = True, []
            written.arguments = final.arguments
        else:
            part.finish(whole=True)
        written.block, written.id, written.name = final.block, final.id, final.name
        written.refusal = final.refusal or written.refusal
        written.from_program = final.from_program

    def _finish(self, status: str, response: Any) -> None:
        # Some servers leave out an item's own events, and have it only here.
        output = field(response, "output") or ()
        missing = len(output) > len(self.draft.parts)
        for index, item in enumerate(output):
            if index in self._open or (missing and index not in self._done):
                self._end(index, _item(item))
        if status == "completed":
            status = field(response, "status")
        self.draft.cut_off = _cut_off(status, response)
        self.draft.usage, self.draft.state = field(response, "usage"), field(response, "id")

    def _close(self) -> None:
        dropped = set()
        for item in (*self._abandoned, *self._open.values()):
            if isinstance(item, dict):
                if item["type"] == "message" and (text := self._said.get(id(item), {}).get("text")):
                    content = [{"type": "output_text", "text": text, "annotations": []}]
                    status = "incomplete" if self.draft.cut_off else "completed"
                    item |= {"content": content, "status": status}
                else:
                    dropped.add(id(item))
        self.draft.parts[:] = [part for part in self.draft.parts if id(part) not in dropped]
        self._defect = _flaw(self.draft.parts)


def _media(media: Media) -> Block:
    url = f"data:{media.media_type};base64,{base64.b64encode(media.data).decode()}"
    if media.media_type in IMAGES:
        return {"type": "input_image", "image_url": url}
    if media.media_type in _AUDIO:
        return {"type": "input_audio", "audio_url": url}
    name = media.name or f"file{mimetypes.guess_extension(media.media_type) or '.txt'}"
    return {"type": "input_file", "filename": name, "file_data": url}


def _needs_application(item: Block) -> bool:
    return (
        item.get("type") in (*_APPLICATION_CALLS, "mcp_approval_request")
        or item.get("execution") == "client"
    )


class ResponsesFormat(Format):
    """The Responses API, in which a history is a list of items."""

    name = "OpenAIResponses"
    takes = "a response, its output list"
    strict = OPENAI
    media = _MEDIA
    arguments_type = str
    declined = ("refusal", "content_filter")

    def define(
        self, name: str, description: str, schema: Schema, fields: Mapping[str, Any]
    ) -> list[Block]:
        # Left unsaid, `strict` would be tried on a schema that was not made for it.
        function = {"name": name, "description": description, "parameters": schema}
        return [{"type": "function", **function, "strict": False, **fields}]

    def assembler(self, settings: StreamSettings) -> Assembler:
        return _Assembler(settings)

    def usage(self, reported: Any) -> Usage:
        cached = count(field(reported, "input_tokens_details"), "cached_tokens")
        return Usage(count(reported, "input_tokens"), count(reported, "output_tokens"), cached)

    def unanswered(self, messages: list[Block]) -> tuple[Block, ...]:
        if not (asking := list(filter(_needs_application, messages))):
            return ()
        answered = [one.get("call_id") for one in messages if str(one["type"]).endswith("_output")]
        return tuple(one for one in asking if not (id := one.get("call_id")) or id not in answered)

    @staticmethod
    def is_event(item: Any) -> bool:
        kind = field(item, "type")
        return isinstance(kind, str) and (kind.startswith("response.") or kind == "error")

    def read(self, source: Any) -> Draft:
        cut_off = usage = id = None
        if not isinstance(source, list | tuple):
            usage, id = field(source, "usage"), field(source, "id")
            cut_off = _cut_off(field(source, "status"), source)
            if (source := field(source, "output")) is None:
                raise KeyError("output")
        items = map(_item, source)
        parts = [_written(item) if item["type"] in _CALLS else item for item in items]
        return Draft(parts, cut_off or _flaw(parts), None, usage, id)

    def call(self, call: WrittenCall, arguments: Any) -> Block:
        item = {**call.block, "call_id": call.id, "name": call.name}
        if item["type"] == "function_call":
            item["arguments"] = arguments
        if item.get("status") == "in_progress":
            item["status"] = "incomplete"
        return item

    def assistant(self, draft: Draft, blocks: list[Block]) -> list[Block]:
        # The API refuses reasoning without the item that it led to, and two items with one id.
        while blocks and blocks[-1].get("type") == "reasoning":
            blocks.pop()
        ids = set()
        for item in blocks:
            if item.get("type") in _CALLS and isinstance(id := item.get("id"), str):
                if id in ids or not id:
                    del item["id"]
                ids.add(id)
        return blocks

    def attached(self, block: Block) -> Attached | None:
        return Attached("image") if block.get("type") == "input_image" else None

    def answers(self, answers: Iterable[Answer]) -> list[Block]:
        items = []
        for call, text, result in answers:
            item = {"type": f"{call.block['type']}_output", "call_id": call.id, "output": text}
            if result.media:
                item["output"] = [{"type": "input_text", "text": text}, *map(_media, result.media)]
            if "caller" in call.block:
                item["caller"] = call.block["caller"]
            items.append(item)
        return items

    def text(self, messages: list[Block]) -> str:
        spoken = [item for item in messages if item["type"] == "message"]
        final = [item for item in spoken if item.get("phase") != "commentary"] or spoken
        said = (part for item in final for part in item["content"])
        return "".join(part.get("text") or part.get("refusal") or "" for part in said)

    def request(
        self, client: Any, messages: list[Any], tools: list[Block], stream: bool, arguments: Block
    ) -> Callable[[], Any]:
        return sdk_call(client.responses.create, arguments, tools, stream, input=messages)

    def unforced(self, arguments: Block) -> Block:
        return openai_shared.unforced(arguments)

    def continued(self, arguments: Block, state: str) -> Block:
        return arguments | {"previous_response_id": state} if _chained(arguments) else arguments

    def stores_history(self, arguments: Block) -> bool:
        return bool(arguments.get("conversation")) or _chained(arguments)


def _chained(arguments: Block) -> bool:
    """Whether each request is to name the response before it. None begins such a chain."""
    return (
        "previous_response_id" in arguments
        and arguments.get("store") is not False
        and not arguments.get("conversation")
    )
