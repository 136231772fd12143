"""Amazon Bedrock's Converse and ConverseStream, as boto3 gives and takes them."""

import zlib
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from toolweave import Media

from ..._common.arguments import as_object
from ..._common.definitions import Schema
from ..assembler import Assembler, ProviderError, StreamedCall, StreamSettings, text_of
from ..draft import Draft, WrittenCall
from ..format import Answer, Format, without
from ..media import Attached, MediaLimits, fits_claude
from ..sdk_values import Block, count, field, objects_in, plain
from ..strict import ANTHROPIC
from ..turn import Usage
from .anthropic import PARAMETER_NAME

_NORMAL = ("tool_use", "end_turn", "stop_sequence")
_EVENTS = frozenset(
    {"messageStart", "contentBlockStart", "contentBlockDelta", "contentBlockStop", "messageStop"}
)
_OFFICE = "application/vnd.openxmlformats-officedocument"
_FORMATS = {
    **{f"image/{name}": ("image", name) for name in ("png", "jpeg", "gif", "webp")},
    **{f"video/{name}": ("video", name) for name in ("mp4", "webm", "mpeg")},
    "video/quicktime": ("video", "mov"),
    "video/x-matroska": ("video", "mkv"),
    "application/pdf": ("document", "pdf"),
    "application/msword": ("document", "doc"),
    "application/vnd.ms-excel": ("document", "xls"),
    f"{_OFFICE}.wordprocessingml.document": ("document", "docx"),
    f"{_OFFICE}.spreadsheetml.sheet": ("document", "xlsx"),
    "text/csv": ("document", "csv"),
    "text/html": ("document", "html"),
    "text/markdown": ("document", "md"),
    "text/plain": ("document", "txt"),
}
_MEDIA = MediaLimits(
    kinds={media_type: kind for media_type, (kind, _) in _FORMATS.items()},
    request_bytes=26_000_000,
    file_bytes={"image": 3_750_000, "document": 4_500_000},
    files={("image", "document"): 20, ("document",): 5, ("video",): 1},
    fits=fits_claude,
)


def _cut_off(reason: Any) -> str | None:
    return None if not reason or reason in _NORMAL else str(reason)


def _part(block: Block) -> WrittenCall | Block:
    use = block.get("toolUse")
    if use is None or use.get("type") == "server_tool_use":
        return block
    return WrittenCall(block, use.get("toolUseId"), use.get("name"), use.get("input"))


def _blank(block: Block) -> bool:
    """Blank text, or the stub that boto3 leaves of a kind of block that is newer than it is."""
    return not str(block["text"]).strip() if "text" in block else "SDK_UNKNOWN_MEMBER" in block


class _Assembler(Assembler):
    def __init__(self, settings: StreamSettings) -> None:
        super().__init__(settings)
        self._open: dict[Any, StreamedCall | Block] = {}
        self._kinds: dict[Any, str | None] = {}
        self._stopped: StreamedCall | None = None
        self._finished: set[int] = set()
        self._bytes: list[tuple[Block, str, bytearray]] = []

    def feed(self, event: Any) -> str | None:
        event = plain(event)
        if (body := event.get("contentBlockDelta")) is not None:
            return self._delta(body.get("contentBlockIndex"), body["delta"])
        if (body := event.get("contentBlockStart")) is not None:
            if start := {kind: {**fields} for kind, fields in body["start"].items()}:
                self._start(body.get("contentBlockIndex"), start)
        elif (body := event.get("contentBlockStop")) is not None:
            self._stop(body.get("contentBlockIndex"))
        elif (body := event.get("messageStop")) is not None:
            self.draft.cut_off = _cut_off(body["stopReason"])
        elif (body := event.get("metadata")) is not None:
            self.draft.usage = body.get("usage")
        for name, details in event.items():
            if name.endswith("Exception"):
                raise ProviderError(details)
        return None

    def _stop(self, index: Any) -> None:
        part = self._open.pop(index, None)
        if isinstance(part, dict):
            self._finished.add(id(part))
        elif part is not None and part.closed:
            part.finish(whole=True)
        elif part is not None:  # a turn that is cut off stops its last block too
            self._stopped = part

    def _start(self, index: Any, block: Block) -> StreamedCall | Block:
        self._stop(index)
        self._kinds[index] = next(iter(block), None)
        if self._stopped is not None:
            self._stopped.finish(whole=True)
            self._stopped = None
        part = _part(block)
        self._open[index] = (
            self._add_call(part) if isinstance(part, WrittenCall) else self._add_block(part)
        )
        return self._open[index]

    def _delta(self, index: Any, delta: Block) -> str | None:
        # Kimi sends empty text around every block. It does not show that a call was finished.
        if not delta or delta.get("text") == "":
            return None
        kind = "text" if "citation" in delta else next(iter(delta))
        # Text and reasoning have no start event, and from some models nor has a call.
        if (part := self._open.get(index)) is None or self._kinds[index] != kind:
            header = {"toolUse": delta["toolUse"] | {"input": None}} if kind == "toolUse" else {}
            part = self._start(index, header)
            self._kinds[index] = kind
        if isinstance(part, StreamedCall):
            self._add_fragment(part, delta["toolUse"].get("input"))
        elif "text" in delta:
            self._texts.add(part, "text", delta["text"])
            return text_of(delta["text"])
        elif "toolUse" in delta:
            self._texts.add(part["toolUse"], "input", delta["toolUse"]["input"])
        elif "reasoningContent" in delta:
            reasoning = part.setdefault("reasoningContent", {})
            for key, value in delta["reasoningContent"].items():
                if key == "redactedContent":
                    self._add_bytes(reasoning, key, value)
                else:
                    self._texts.add(reasoning.setdefault("reasoningText", {"text": ""}), key, value)
        elif "image" in delta:
            source = part["image"].setdefault("source", {})
            self._add_bytes(source, "bytes", delta["image"].get("source", {}).get("bytes", b""))
        elif "toolResult" in delta:
            self._spend(len(repr(delta)))
            part["toolResult"].setdefault("content", []).extend(delta["toolResult"])
        elif "citation" in delta:
            self._spend(len(repr(delta)))
            part.setdefault("citations", []).append(delta["citation"])
        return None

    def _add_bytes(self, block: Block, key: str, data: bytes | str) -> None:
        if isinstance(data, str):  # base64, in events that did not pass through boto3
            self._texts.add(block, key, data)
            return
        self._spend(len(data))
        if not isinstance(block.get(key), bytearray):
            self._bytes.append((block, key, block.setdefault(key, bytearray())))
        block[key] += data

    def _close(self) -> None:
        for block, key, data in self._bytes:
            block[key] = bytes(data)
        kept: list[WrittenCall | Block] = []
        for part in self.draft.parts:
            if isinstance(part, WrittenCall):
                kept.append(part)
            elif "citations" in part:
                if not part.get("text", "").strip():
                    continue
                cited = {
                    "content": [{"text": part["text"]}],
                    "citations": part["citations"],
                }
                kept.append({"citationsContent": cited})
            elif part and ("text" in part or id(part) in self._finished or not self.draft.cut_off):
                if use := part.get("toolUse"):
                    use["input"] = as_object(use.get("input"))
                if result := part.get("toolResult"):
                    result.setdefault("content", [])
                kept.append(part)
        self.draft.parts[:] = kept


def _media(media: Media, name: str) -> Block:
    kind, format = _FORMATS[media.media_type]
    block = {"format": format, "source": {"bytes": media.data}}
    # Not the file's own name: names must differ, have few characters, and are read as a prompt.
    return {kind: block | {"name": name} if kind == "document" else block}


def _without_loose_ends(blocks: list[Block]) -> list[Block]:
    """A turn that was cut off, less the blocks that the API takes only with what follows them."""
    answered = {str(b["toolResult"].get("toolUseId")) for b in blocks if "toolResult" in b}
    kept = [
        block
        for block in blocks
        if (use := block.get("toolUse") or {}).get("type") != "server_tool_use"
        or str(use.get("toolUseId")) in answered
    ]
    while kept and "reasoningContent" in kept[-1]:
        kept.pop()
    return kept


class ConverseFormat(Format):
    """The Converse API. `BedrockConverse` explains `error_status`."""

    name = "BedrockConverse"
    takes = "a response, its message"
    parameter_name = PARAMETER_NAME
    strict = ANTHROPIC
    media = _MEDIA
    binds_tools = True
    declined = ("guardrail_intervened", "content_filtered", "refusal")
    malformed = ("malformed_tool_use", "malformed_model_output")
    error_status = True

    def define(
        self, name: str, description: str, schema: Schema, fields: Mapping[str, Any]
    ) -> list[Block]:
        spec = {"name": name, "description": description or name, "inputSchema": {"json": schema}}
        entries: list[Block] = [{"toolSpec": spec | without(dict(fields), "cachePoint")}]
        if "cachePoint" in fields:  # an entry of its own, behind the tools that it caches
            entries.append({"cachePoint": fields["cachePoint"]})
        return entries

    def assembler(self, settings: StreamSettings) -> Assembler:
        return _Assembler(settings)

    def usage(self, reported: Any) -> Usage:
        cached = count(reported, "cacheReadInputTokens")
        read = cached + count(reported, "inputTokens", "cacheWriteInputTokens")
        return Usage(read, count(reported, "outputTokens"), cached)

    @staticmethod
    def is_event(item: Any) -> bool:
        return isinstance(item, dict) and not _EVENTS.isdisjoint(item)

    def read(self, source: Any) -> Draft:
        source = plain(source)
        message = source["output"]["message"] if "output" in source else source
        blocks = [plain(block) for block in message["content"]]
        if any("type" in block for block in blocks):
            raise TypeError("its content is in another provider's format")
        parts = [_part(block) for block in blocks if not _blank(block)]
        return Draft(parts, _cut_off(source.get("stopReason")), None, source.get("usage"))

    def call(self, call: WrittenCall, arguments: Any) -> Block:
        repaired = {"toolUseId": call.id, "name": call.name, "input": arguments}
        return {"toolUse": call.block["toolUse"] | repaired}

    def assistant(self, draft: Draft, blocks: list[Block]) -> list[Block]:
        blocks = [block for block in blocks if not _blank(block)]
        if draft.cut_off:
            blocks = _without_loose_ends(blocks)
        return [{"role": "assistant", "content": blocks}] if blocks else []

    def attached(self, block: Block) -> Attached | None:
        for kind in ("image", "document", "video"):
            if source := field(block.get(kind), "source"):
                data = field(source, "bytes")
                return Attached(kind, data if isinstance(data, bytes) else b"")
        return None

    def answers(self, answers: Iterable[Answer]) -> list[Block]:
        blocks = []
        for call, text, result in answers:
            block: Block = {"toolUseId": call.id, "content": [{"text": text}]}
            for media in result.media:
                name = f"file {zlib.crc32(call.id.encode()):08x}-{len(block['content'])}"
                block["content"].append(_media(media, name))
            if result.error is not None and self.error_status:
                block["status"] = "error"
            blocks.append({"toolResult": block})
        return [{"role": "user", "content": blocks}]

    def text(self, messages: list[Block]) -> str:
        return "".join(
            piece.get("text", "")
            for message in messages
            for block in message["content"]
            for piece in block.get("citationsContent", {}).get("content", [block])
        )

    def message(self, text: str, *, from_user: bool) -> Block:
        return {"role": "user" if from_user else "assistant", "content": [{"text": text}]}

    def request(
        self, client: Any, messages: list[Any], tools: list[Block], stream: bool, arguments: Block
    ) -> Callable[[], Any]:
        tools = [*tools, *self.own_tools(arguments)]
        # Converse refuses a history with calls in it unless the request has a tool.
        if not tools and any("toolUse" in block for block in objects_in(messages)):
            tools = self.define("no_tools", "Do not call this.", {"type": "object"}, {})
        extra = {"toolConfig": arguments.get("toolConfig", {}) | {"tools": tools}} if tools else {}
        ask = client.converse_stream if stream else client.converse
        return partial(ask, **(arguments | extra | {"messages": messages}))

    def own_tools(self, arguments: Block) -> list[Any]:
        return list(arguments.get("toolConfig", {}).get("tools", ()))

    def unforced(self, arguments: Block) -> Block:
        # The only choice that forces nothing is `auto`, which is the default.
        if "toolConfig" not in arguments:
            return arguments
        return arguments | {"toolConfig": without(arguments["toolConfig"], "toolChoice")}
