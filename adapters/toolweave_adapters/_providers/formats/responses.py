"""OpenAI's Responses API."""

import base64
import mimetypes
from collections.abc import Callable
from typing import Any

from toolweave import Error, Media

from ..._common.definitions import Schema
from ..adapter import Adapter, Answer, sdk_call
from ..assembler import Arguments, Assembler, ProviderError, Setting, text_of
from ..draft import INCOMPLETE, Block, Draft, Written, field, plain, without_nulls
from ..strict import OPENAI

_CALLS = ("function_call", "custom_tool_call")
_ENDS = ("response.completed", "response.incomplete", "response.failed", "response.cancelled")
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_FREE_TEXT = Error("invalid_arguments", "This tool takes JSON arguments, not free text.")


def _item(source: Any) -> Block:
    item = without_nulls(plain(source))
    if "async_" in item:  # what a plain `model_dump()` makes of it
        item["async"] = item.pop("async_")
    item.pop("parsed_arguments", None)
    if item["type"] in ("tool_use", "message_start"):
        raise TypeError("it is in Anthropic's format")
    return item


def _written(item: Block) -> Written:
    # The namespace is left out of the name: it holds tools that the host itself put in it.
    written = Written(item, item.get("call_id"), item.get("name"), item.get("arguments"))
    if item["type"] == "custom_tool_call":
        written.refusal = _FREE_TEXT
    elif item.get("status") == "incomplete":
        written.refusal = INCOMPLETE
    return written


def _cut_off(status: Any, response: Any) -> str | None:
    if status in (None, "", "completed"):
        return None
    reason = field(field(response, "incomplete_details"), "reason")
    return str(reason or field(field(response, "error"), "message") or status)


def _flaw(parts: list[Written | Block]) -> str | None:
    """What the items themselves say is wrong with a turn."""
    for part in parts:
        item = part.block if isinstance(part, Written) else part
        if item.get("status") == "incomplete" and item.get("type") in (*_CALLS, "message"):
            return "incomplete"
        content = item.get("content") if item.get("type") == "message" else None
        if isinstance(content, list) and any(field(one, "type") == "refusal" for one in content):
            return "refusal"
    return None


class _Assembler(Assembler):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._open: dict[Any, Arguments | Block] = {}
        self._abandoned: list[Block] = []
        self._said: dict[int, Block] = {}
        self._done: set[Any] = set()

    def feed(self, event: Any) -> str | None:
        kind, index = field(event, "type"), field(event, "output_index")
        if kind == "response.function_call_arguments.delta":
            if isinstance(call := self._open.get(index), Arguments):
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
        self._spoiled = _flaw(self.draft.parts)


def _media(media: Media) -> Block:
    url = f"data:{media.media_type};base64,{base64.b64encode(media.data).decode()}"
    if media.media_type in _IMAGES:
        return {"type": "input_image", "image_url": url}
    if media.media_type.startswith("audio/"):
        return {"type": "input_audio", "audio_url": url}
    name = media.name or f"file{mimetypes.guess_extension(media.media_type) or '.txt'}"
    return {"type": "input_file", "filename": name, "file_data": url}


class OpenAIResponses(Adapter):
    """The Responses API. `turn.messages` are input items: the output, then the results."""

    _INPUT = "a response, its output list"
    _ASSEMBLER = _Assembler
    _STRICT = OPENAI
    _ARGUMENTS = str

    def _define(self, name: str, description: str, schema: Schema, strict: bool) -> Block:
        # Left unsaid, `strict` would be tried on a schema that was not made for it.
        function = {"name": name, "description": description, "parameters": schema}
        return {"type": "function", **function, "strict": strict}

    @staticmethod
    def _is_event(item: Any) -> bool:
        kind = field(item, "type")
        return isinstance(kind, str) and (kind.startswith("response.") or kind == "error")

    def _read(self, source: Any) -> Draft:
        cut_off = None
        if not isinstance(source, list | tuple):
            cut_off = _cut_off(field(source, "status"), source)
            if (source := field(source, "output")) is None:
                raise KeyError("output")
        items = map(_item, source)
        parts = [_written(item) if item["type"] in _CALLS else item for item in items]
        draft = Draft(parts, cut_off or _flaw(parts))
        draft.doubt_last_call()
        return draft

    def _call(self, call: Written, arguments: Any) -> Block:
        item = {**call.block, "call_id": call.id, "name": call.name}
        if item["type"] == "function_call":
            item["arguments"] = arguments
        if item.get("status") == "in_progress":
            item["status"] = "incomplete"
        return item

    def _assistant(self, draft: Draft, blocks: list[Block]) -> list[Block]:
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

    def _takes(self, media: Media, attached: list[Media]) -> bool:
        return media.media_type.startswith((*_IMAGES, "application/pdf", "text/", "audio/"))

    def _answers(self, answers: list[Answer]) -> list[Block]:
        items = []
        for call, text, result in answers:
            item = {"type": f"{call.block['type']}_output", "call_id": call.id, "output": text}
            if result.media:
                item["output"] = [{"type": "input_text", "text": text}, *map(_media, result.media)]
            if "caller" in call.block:
                item["caller"] = call.block["caller"]
            items.append(item)
        return items

    def _text(self, messages: list[Block]) -> str:
        said = (part for item in messages if item["type"] == "message" for part in item["content"])
        return "".join(part.get("text") or part.get("refusal") or "" for part in said)

    def _request(
        self, client: Any, messages: list[Any], tools: list[Block], stream: bool, request: Block
    ) -> Callable[[], Any]:
        return sdk_call(client.responses.create, request, tools, stream, input=messages)
