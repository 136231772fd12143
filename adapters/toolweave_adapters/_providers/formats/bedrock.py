"""Amazon Bedrock's Converse and ConverseStream, as boto3 gives and takes them."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from toolweave import Media

from ..._common.definitions import Schema
from ..adapter import Adapter, Answer
from ..assembler import Arguments, Assembler, ProviderError, Setting, text_of
from ..draft import Block, Draft, Written, as_object, plain
from ..strict import ANTHROPIC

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
# How many of a kind one message may hold, and how many bytes each.
_CAPS = {"image": (20, 3_750_000), "document": (5, 4_500_000), "video": (1, 18_000_000)}


def _cut_off(reason: Any) -> str | None:
    return None if not reason or reason in _NORMAL else str(reason)


def _part(block: Block) -> Written | Block:
    use = block.get("toolUse")
    if use is None or use.get("type") == "server_tool_use":
        return block
    return Written(block, use.get("toolUseId"), use.get("name"), use.get("input"))


def _blank(block: Block) -> bool:
    return "text" in block and not str(block["text"]).strip()


class _Assembler(Assembler):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._open: dict[Any, Arguments | Block] = {}
        self._kinds: dict[Any, str | None] = {}
        self._stopped: Arguments | None = None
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

    def _start(self, index: Any, block: Block) -> Arguments | Block:
        self._stop(index)
        self._kinds[index] = next(iter(block), None)
        if self._stopped is not None:
            self._stopped.finish(whole=True)
            self._stopped = None
        part = _part(block)
        self._open[index] = (
            self._add_call(part) if isinstance(part, Written) else self._add_block(part)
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
        if isinstance(part, Arguments):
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
        kept: list[Written | Block] = []
        for part in self.draft.parts:
            if isinstance(part, Written):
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


class BedrockConverse(Adapter):
    """The Converse API. Pass `tools()` as `toolConfig={"tools": ...}`.

    Attributes:
        error_status: Mark a failed result with `status`. Amazon documents that field only for
            Nova and Claude: set this to False for a model that refuses it.
    """

    error_status = True

    _INPUT = "a response, its message"
    _ASSEMBLER = _Assembler
    _STRICT = ANTHROPIC

    def _define(self, name: str, description: str, schema: Schema, strict: bool) -> Block:
        spec = {"name": name, "description": description or name, "inputSchema": {"json": schema}}
        return {"toolSpec": spec | {"strict": True} if strict else spec}

    @staticmethod
    def _is_event(item: Any) -> bool:
        return isinstance(item, dict) and not _EVENTS.isdisjoint(item)

    def _read(self, source: Any) -> Draft:
        source = plain(source)
        message = source["output"]["message"] if "output" in source else source
        blocks = [plain(block) for block in message["content"]]
        if any("type" in block for block in blocks):
            raise TypeError("its content is in another provider's format")
        parts = [_part(block) for block in blocks if not _blank(block)]
        draft = Draft(parts, _cut_off(source.get("stopReason")))
        draft.doubt_last_call()
        return draft

    def _call(self, call: Written, arguments: Any) -> Block:
        repaired = {"toolUseId": call.id, "name": call.name, "input": arguments}
        return {"toolUse": call.block["toolUse"] | repaired}

    def _assistant(self, draft: Draft, blocks: list[Block]) -> list[Block]:
        blocks = [block for block in blocks if not _blank(block)]
        if draft.cut_off:
            blocks = _without_loose_ends(blocks)
        return [{"role": "assistant", "content": blocks}] if blocks else []

    def _takes(self, media: Media, attached: list[Media]) -> bool:
        if media.media_type not in _FORMATS:
            return False
        kind = _FORMATS[media.media_type][0]
        count, size = _CAPS[kind]
        alike = sum(_FORMATS[other.media_type][0] == kind for other in attached)
        return alike < count and len(media.data) <= size

    def _answers(self, answers: list[Answer]) -> list[Block]:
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

    def _text(self, messages: list[Block]) -> str:
        return "".join(
            piece.get("text", "")
            for message in messages
            for block in message["content"]
            for piece in block.get("citationsContent", {}).get("content", [block])
        )

    def _user(self, text: str) -> Block:
        return {"role": "user", "content": [{"text": text}]}

    def _request(
        self, client: Any, messages: list[Any], tools: list[Block], stream: bool, request: Block
    ) -> Callable[[], Any]:
        config = request.get("toolConfig", {})
        tools = [*tools, *config.get("tools", ())]
        extra = {"toolConfig": config | {"tools": tools}} if tools else {}
        ask = client.converse_stream if stream else client.converse
        return partial(ask, **(request | extra | {"messages": messages}))
