"""OpenAI's Chat Completions, and the many servers that copy it more or less closely."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..._common.definitions import Schema
from ..assembler import Assembler, ProviderError, StreamedCall, StreamSettings, joined, text_of
from ..draft import FREE_TEXT, Draft, WrittenCall
from ..format import Answer, Format, sdk_call, without
from ..sdk_values import Block, count, field, plain
from ..strict import OPENAI
from ..turn import Usage
from . import openai_shared

# Compatible servers pass on their own model's word for a normal end.
_NORMAL = frozenset(
    {"tool_calls", "stop", "function_call", "tool_call", "tool_use", "end_turn", "stop_sequence"}
    | {"eos", "eos_token"}
)
# DeepSeek wants `reasoning_content` back even when it is empty.
_KEPT_EMPTY = frozenset({"content", "reasoning_content"})
_NOT_SENT = frozenset(
    {"tool_calls", "function_call", "annotations", "audio", "parsed", "channel", "token_id"}
)
_BARE_MESSAGE_KEYS = frozenset({"role", "content", "tool_calls"})
_CALL_KEYS = frozenset({"id", "type", "function", "index", "custom"})
_STREAMED_TEXT = frozenset(
    {"content", "refusal", "reasoning", "reasoning_content", "reasoning_text"}
)
_NO_REASON = "the stream ended without a finish_reason"


def _cut_off(reason: Any, message: Block) -> str | None:
    if message.get("refusal"):
        return "refusal"
    return None if not reason or reason.lower() in _NORMAL else str(reason)


def _written(source: Any) -> WrittenCall:
    entry = source if type(source) is dict else plain(source)
    if entry.get("type") == "custom":
        written = WrittenCall(entry, entry.get("id"), entry["custom"].get("name"), None)
        written.refusal = FREE_TEXT
        return written
    function = entry.get("function") or {}
    return WrittenCall(entry, entry.get("id"), function.get("name"), function.get("arguments"))


class _Assembler(Assembler):
    """Neither `index` nor `id` marks a new call on every server, so the name decides too."""

    def __init__(self, settings: StreamSettings, require_finish_reason: bool) -> None:
        super().__init__(settings)
        self.draft.cut_off = _NO_REASON
        self._require_finish_reason = require_finish_reason
        self._head: Block = {}
        self.draft.head = self._head
        self._by_index: dict[Any, StreamedCall] = {}
        self._by_id: dict[str, StreamedCall] = {}
        self._finished = 0
        self._repeats: set[WrittenCall] = set()
        self._details: dict[Any, Block] = {}
        self._thoughts: list[Block] = []
        self._thinking: list[Block] = []

    def feed(self, event: Any) -> str | None:
        if error := field(event, "error"):
            raise ProviderError(error)
        text = None
        # The SDK's `stream()` helper wraps each chunk, and adds events that have no choices.
        chunk = field(event, "chunk") or event
        self.draft.usage = field(chunk, "usage") or self.draft.usage
        for choice in field(chunk, "choices") or ():
            if field(choice, "index"):
                continue
            if error := field(choice, "error"):
                raise ProviderError(error)
            delta = plain(field(choice, "delta") or {})
            for key, value in delta.items():
                if value is not None:
                    self._merge(key, value)
            text = _content_text(delta.get("content")) or delta.get("refusal")
            if (reason := field(choice, "finish_reason")) and reason != "null":
                self._finish(reason)
        return text

    def _finish(self, reason: str) -> None:
        self.draft.cut_off = _cut_off(reason, self._head)
        # Some servers send a second, normal reason with the usage.
        self._defect = self._defect or self.draft.cut_off

    def _merge(self, key: str, value: Any) -> None:
        head = self._head
        if key == "tool_calls":
            for entry in value:
                self._entry(plain(entry))
        elif key == "function_call":
            if value.get("name") or value.get("arguments"):
                self._entry({"function": value})
        elif key == "reasoning_details":
            for detail in value:
                self._detail(detail)
        elif key == "thinking_blocks":
            self._spend(len(repr(value)))
            self._thinking += (p | {"thinking": text_of(p.get("thinking") or "")} for p in value)
        elif key == "content" and isinstance(value, list):  # Mistral, while it thinks
            self._spend(len(repr(value)))
            self._thoughts += [part for part in value if part["type"] != "text"]
            self._texts.add(head, key, _content_text(value))
        elif key in _STREAMED_TEXT:
            self._texts.add(head, key, value)
        elif key != "role" and value and head.get(key) != value:
            self._spend(len(key) + len(repr(value)))
            head[key] = value

    def _detail(self, detail: Block) -> None:
        """OpenRouter streams a signed block of reasoning in pieces, and wants it back whole."""
        identity = (detail.get("type"), detail.get("index"), detail.get("data"))
        if (block := self._details.get(identity)) is None:
            block = self._details[identity] = {}
            self._head.setdefault("reasoning_details", []).append(block)
        for key, value in detail.items():
            if key in ("text", "summary") and isinstance(value, str):
                self._texts.add(block, key, value)
            elif value not in (None, "") and block.get(key) != value:
                self._spend(len(key) + len(repr(value)))
                block[key] = value

    def _entry(self, entry: Block) -> None:
        function = entry.get("function") or {}
        if entry.get("type") == "custom":
            self._by_index[entry.get("index")] = self._add_call(_written(entry))
            return
        id, name = text_of(entry.get("id") or ""), text_of(function.get("name") or "")
        fragment = function.get("arguments") or ""
        if not isinstance(fragment, str):
            fragment = json.dumps(fragment)
        call = self._continued(entry.get("index"), id, name, fragment)
        if call is None:
            if not (id or name or fragment):
                return
            call = self._begin(entry, id, name)
        elif not call.complete:
            self._amend(call, entry, id, name)
        self._add_fragment(call, fragment)
        self._complete()

    def _continued(self, index: Any, id: str, name: str, fragment: str) -> StreamedCall | None:
        """The call that a delta belongs to, or None if it begins one."""
        call = self._by_index.get(index) if index is not None else None
        if call is None:
            if index is not None and (name or (id and id not in self._by_id)):
                return None
            call = self._by_id.get(id) or (self._calls[-1] if self._calls else None)
        elif id and id != call.written.id and not name:
            call = self._by_id.get(id, call)
        if call is None or not name or not call.written.name:
            return call
        current = call.written
        if call.closed or (id and current.id and id != current.id and not call.begun):
            return None
        if call.begun:  # the name may come with every fragment
            same = name == current.name and (not id or not current.id or id == current.id)
            return call if same or (name == current.name and fragment[:1] not in "{") else None
        both_known = None not in (self._parameter_count(current.name), self._parameter_count(name))
        apart = both_known and name != current.name
        return None if apart and self._parameter_count(current.name + name) is None else call

    def _begin(self, entry: Block, id: str, name: str) -> StreamedCall:
        before = self._by_index.get(entry.get("index"))
        call = self._add_call(WrittenCall(dict(entry), id, name, None))
        if (
            before
            and before.closed
            and before.written.name == name
            and id in ("", before.written.id)
        ):
            self._repeats.add(call.written)
        self._by_index[entry.get("index")] = call
        if id:
            self._by_id[id] = call
        return call

    def _amend(self, call: StreamedCall, entry: Block, id: str, name: str) -> None:
        written = call.written
        written.id = written.id or id
        if name and (not written.name or not call.begun) and len(written.name) < 1000:
            repeated = self._parameter_count(name) is not None and name.startswith(written.name)
            written.name = name if repeated else written.name + name
        if extra := entry.get("extra_content"):
            written.block["extra_content"] = extra

    def _complete(self) -> None:
        while self._finished < len(self._calls) and self._ready(
            call := self._calls[self._finished]
        ):
            call.finish(whole=True)
            self._finished += 1

    def _ready(self, call: StreamedCall) -> bool:
        written = call.written
        if not written.name or (call.begun and not call.closed):
            return False
        if call.closed and not call.empty_object:
            return True
        # `{}`, or nothing at all, may stand in for arguments that are yet to come.
        followed = call is not self._calls[-1]
        if self._parameter_count(written.name) == 0:
            return call.closed or (followed and written not in self._repeats)
        return call.closed and followed and not call.rest

    def _close(self) -> None:
        if self._head.get("refusal"):
            self.draft.cut_off = "refusal"
        if thoughts := self._thoughts:
            text = self._head.get("content")
            self._head["content"] = thoughts + ([{"type": "text", "text": text}] if text else [])
        if signed := _signed(self._thinking):
            self._head["thinking_blocks"] = signed
        # A header that is sent again after its call, and gets no arguments, is no call.
        self._waiting = deque(c for c in self._waiting if c.begun or c.written not in self._repeats)
        if self.draft.cut_off is _NO_REASON and not self._require_finish_reason and self._whole():
            self.draft.cut_off = None
        # vLLM reports `tool_calls` even when it ran out of tokens in the middle of one.
        if self.draft.cut_off is None and self._calls and self._calls[-1].unclosed:
            self.draft.cut_off = "the stream ended in a call's arguments"

    def _whole(self) -> bool:
        """Whether what has arrived could be all of a turn."""
        if not self._calls:
            return bool(self._head.get("content"))
        return all(c.closed or self._parameter_count(c.written.name) == 0 for c in self._waiting)


def _signed(pieces: list[Block]) -> list[Block]:
    """LiteLLM streams Claude's thinking in pieces, and Claude takes back only whole blocks."""
    blocks: list[Block] = []
    texts: list[str] = []
    for piece in pieces:
        if piece.get("type") == "redacted_thinking":
            blocks.append({"type": piece["type"], "data": piece.get("data")})
        elif piece.get("signature"):
            # In some versions the piece that is signed repeats the whole text.
            before, last = joined(texts), piece["thinking"]
            blocks.append(piece | {"thinking": before if last == before else before + last})
            texts = []
        else:
            texts.append(piece["thinking"])
    return blocks


def _content_text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content if part.get("type") == "text")
    return text_of(content or "")


class ChatFormat(Format):
    """Chat Completions. `OpenAIChat` explains `require_finish_reason`."""

    name = "OpenAIChat"
    takes = "a chat completion, its message"
    max_tools = 128
    max_description = 1024
    strict = OPENAI
    arguments_type = str
    declined = ("refusal", "content_filter")
    require_finish_reason = True

    def define(
        self, name: str, description: str, schema: Schema, fields: Mapping[str, Any]
    ) -> list[Block]:
        function: Block = {"name": name, "description": description, "parameters": schema}
        entry: Block = {"type": "function", "function": function}
        # Gateways such as OpenRouter and LiteLLM read their own fields beside `function`.
        for key, value in fields.items():
            (function if key == "strict" else entry)[key] = value
        return [entry]

    def assembler(self, settings: StreamSettings) -> Assembler:
        return _Assembler(settings, self.require_finish_reason)

    def usage(self, reported: Any) -> Usage:
        cached = count(field(reported, "prompt_tokens_details"), "cached_tokens")
        return Usage(count(reported, "prompt_tokens"), count(reported, "completion_tokens"), cached)

    @staticmethod
    def is_event(item: Any) -> bool:
        choices = field(field(item, "chunk") or item, "choices")
        return isinstance(choices, list) and not any(field(one, "message") for one in choices)

    def read(self, source: Any) -> Draft:
        reason = usage = None
        # A bare message, which has a role, is spared the search for the parts around one.
        if type(message := source) is not dict or "role" not in source:
            if choices := field(source, "choices"):
                source, usage = choices[0], field(source, "usage")
            if message := field(source, "message"):  # a choice, or a response of Ollama's own API
                reason = field(source, "finish_reason") or field(source, "done_reason")
            message = plain(message or source)
        entries = message.get("tool_calls")
        if not entries:
            _require_assistant(message)
            legacy = message.get("function_call")
            entries = [{"function": legacy}] if legacy and legacy.get("name") else ()
        return Draft([*map(_written, entries)], _cut_off(reason, message), message, usage)

    def call(self, call: WrittenCall, arguments: Any) -> Block:
        block = call.block
        if block.get("type") == "custom":
            return {"id": call.id, "type": "custom", "custom": block["custom"]}
        function = {"name": call.name, "arguments": arguments}
        entry = {"id": call.id, "type": "function", "function": function}
        if _CALL_KEYS.issuperset(block):
            return entry
        extra = {key: value for key, value in block.items() if value and key not in _CALL_KEYS}
        return entry | extra  # such as Gemini's signature

    def assistant(self, draft: Draft, blocks: list[Block]) -> list[Block]:
        head = draft.head or {}
        if blocks and _BARE_MESSAGE_KEYS.issuperset(head):
            return [{"role": "assistant", "content": head.get("content"), "tool_calls": blocks}]
        message: Block = {"role": "assistant", "content": None}
        for key, value in head.items():
            if key not in _NOT_SENT and (value or (key in _KEPT_EMPTY and value is not None)):
                message[key] = value
        if "audio" in head and (audio := field(head["audio"], "id")):
            message["audio"] = {"id": audio}
        if blocks:
            message["tool_calls"] = blocks
        elif not message["content"] and "audio" not in message:
            if "refusal" not in message:
                return []
            message["content"] = message["refusal"]  # without calls, content is required
        return [message]

    def answers(self, answers: Iterable[Answer]) -> list[Block]:
        return [{"role": "tool", "tool_call_id": c.id, "content": text} for c, text, _ in answers]

    def text(self, messages: list[Block]) -> str:
        return "".join(_content_text(message["content"]) for message in messages)

    def request(
        self, client: Any, messages: list[Any], tools: list[Block], stream: bool, arguments: Block
    ) -> Callable[[], Any]:
        # OpenAI counts a stream's tokens only if asked. Mistral refuses fields that it lacks.
        if stream and "mistral" not in str(getattr(client, "base_url", "")):
            arguments = {"stream_options": {"include_usage": True}} | arguments
        if arguments.get("stream_options") is None:
            arguments = without(arguments, "stream_options")
        return sdk_call(client.chat.completions.create, arguments, tools, stream, messages=messages)

    def unforced(self, arguments: Block) -> Block:
        return openai_shared.unforced(arguments)


def _require_assistant(message: Block) -> None:
    if message.get("role", "assistant") != "assistant":
        raise TypeError(f"its role is {message['role']!r}")
    if not message.keys() & {"role", "content", "tool_calls", "function_call"}:
        raise KeyError("choices")
    content = message.get("content")
    if isinstance(content, list) and any(
        field(part, "type") == "tool_use" or field(part, "toolUse") for part in content
    ):
        raise TypeError("its calls are in another provider's format")
