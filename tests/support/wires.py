"""Each provider's side of the wire: what it sends, and what history it refuses.

Written from the providers' documentation and SDK types, with no help from the adapters.
"""

import json
import re
from dataclasses import dataclass
from itertools import groupby

from toolweave_adapters import (
    AnthropicMessages,
    BedrockConverse,
    GeminiContent,
    OpenAIChat,
    OpenAIResponses,
)

SIGNATURE = "c2lnbmVkKz8/Pg=="


@dataclass
class Exchange:
    """A call in a history, with its answer."""

    id: str
    name: str
    arguments: dict
    text: str
    flagged: bool | None = None

    @property
    def answer(self):
        return json.loads(self.text)


def whole_text(text):
    return [text]


def every(size):
    return lambda text: [text[at : at + size] for at in range(0, len(text), size)]


def as_text(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


class Wire:
    """`calls` are `(id, name, arguments)`. `cut` ends a turn for lack of tokens."""

    name_pattern = r"[A-Za-z0-9_-]{1,64}"
    needs_ids = True

    def __repr__(self):
        return self.name

    def check(self, messages):
        """The exchanges in a history. Raises `AssertionError` where the provider answers 400."""
        json.dumps(messages, allow_nan=False, ensure_ascii=False, default=bytes.hex).encode()
        exchanges = []
        for calls, answers in self.rounds(messages):
            assert [call[0] for call in calls] == [a[0] for a in answers], "unpaired results"
            ids = [call[0] for call in calls if call[0] is not None or self.needs_ids]
            assert len(set(ids)) == len(ids), "repeated ids"
            assert all(isinstance(id, str) and id for id in ids), "no id"
            for (id, name, arguments), (_, text, flagged) in zip(calls, answers, strict=True):
                assert re.fullmatch(self.name_pattern, name), "bad name"
                assert isinstance(arguments, dict), "arguments are not an object"
                assert text.strip(), "empty result"
                exchanges.append(Exchange(id, name, arguments, text, flagged))
        return exchanges

    def rounds(self, messages):
        """For formats that answer a turn in one message."""
        calls = []
        for message in messages:
            answers = self.answers_in(message)
            if calls or answers:
                assert message["role"] == "user", "calls must be answered next"
                yield calls, answers
            calls = self.calls_in(message)
        assert not calls, "unanswered calls"


class Chat(Wire):
    name, adapter = "openai-chat", OpenAIChat

    def whole(self, calls, text="", cut=False):
        message = {"role": "assistant", "content": text or None, "refusal": None, "annotations": []}
        if calls:
            message["tool_calls"] = [
                {"id": id, "type": "function", "function": {"name": name, "arguments": as_text(a)}}
                for id, name, a in calls
            ]
        choice = {"index": 0, "message": message, "finish_reason": self.reason(calls, cut)}
        return {
            "id": "c",
            "object": "chat.completion",
            "created": 0,
            "model": "m",
            "choices": [choice],
            "usage": self.usage,
        }

    usage = {  # noqa: RUF012
        "prompt_tokens": 100,
        "completion_tokens": 20,
        "prompt_tokens_details": {"cached_tokens": 60},
    }

    def reason(self, calls, cut):
        return "length" if cut else "tool_calls" if calls else "stop"

    def chunk(self, delta, reason=None):
        choice = {"index": 0, "delta": delta, "finish_reason": reason}
        return {"id": "c", "object": "chat.completion.chunk", "model": "m", "choices": [choice]}

    def stream(self, calls, text="", cut=False, split=whole_text):
        yield self.chunk({"role": "assistant"})
        for piece in split(text) if text else ():
            yield self.chunk({"content": piece})
        for index, (id, name, arguments) in enumerate(calls):
            function = {"name": name, "arguments": ""}
            header = {"index": index, "id": id, "type": "function", "function": function}
            yield self.chunk({"tool_calls": [header]})
            for piece in split(as_text(arguments)):
                yield self.chunk(
                    {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}
                )
        yield self.chunk({}, self.reason(calls, cut))

    error = {"error": {"message": "overloaded", "type": "server_error"}}  # noqa: RUF012

    def rounds(self, messages):
        calls, answers = [], []
        for message in messages:
            if message["role"] == "tool":
                answers.append((message["tool_call_id"], message["content"], None))
                continue
            yield calls, answers
            assert message.get("tool_calls") != [], "empty tool_calls"
            assert message.get("tool_calls") or message["content"] is not None, "no content"
            assert not message.keys() & {"annotations", "parsed", "function_call"}
            calls, answers = [self.call(entry) for entry in message.get("tool_calls", ())], []
        yield calls, answers

    def call(self, entry):
        if entry["type"] == "custom":
            return entry["id"], entry["custom"]["name"], {}
        assert entry["type"] == "function" and entry["function"].keys() == {"name", "arguments"}
        return entry["id"], entry["function"]["name"], json.loads(entry["function"]["arguments"])

    def definitions(self, tools):
        functions = [tool["function"] for tool in tools]
        return [(f["name"], f["description"], f["parameters"], f.get("strict")) for f in functions]


class Responses(Wire):
    name, adapter = "openai-responses", OpenAIResponses

    def whole(self, calls, text="", cut=False):
        output = [
            {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": SIGNATURE}
        ]
        if text:
            content = [{"type": "output_text", "text": text, "annotations": []}]
            message = {"type": "message", "id": "msg_1", "role": "assistant", "content": content}
            output.append(message | {"status": "completed"})
        for index, (id, name, arguments) in enumerate(calls):
            item = {"type": "function_call", "id": f"fc_{index}", "call_id": id, "name": name}
            output.append(item | {"arguments": as_text(arguments), "status": "completed"})
        return {
            "id": "resp_1",
            "object": "response",
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": output,
            "usage": {
                "input_tokens": 100,
                "output_tokens": 20,
                "input_tokens_details": {"cached_tokens": 60},
            },
        }

    def stream(self, calls, text="", cut=False, split=whole_text):
        return self.events(self.whole(calls, text, cut), split)

    def events(self, response, split):
        begun = response | {"status": "in_progress", "output": []}
        yield {"type": "response.created", "response": begun}
        blank = {"arguments": "", "content": [], "encrypted_content": "x", "status": "in_progress"}
        for index, item in enumerate(response["output"]):
            at = {"output_index": index}
            added = {key: blank.get(key, value) for key, value in item.items()}
            yield {"type": "response.output_item.added", "item": added, **at}
            if item["type"] == "message":
                at["content_index"] = 0
                part = {"type": "output_text", "text": "", "annotations": []}
                yield {"type": "response.content_part.added", "part": part, **at}
                for piece in split(item["content"][0]["text"]):
                    delta = {"delta": piece, "item_id": "msg_1", "logprobs": []}
                    yield {"type": "response.output_text.delta", **delta, **at}
            for piece in split(item["arguments"]) if item["type"] == "function_call" else ():
                yield {"type": "response.function_call_arguments.delta", "delta": piece, **at}
            yield {"type": "response.output_item.done", "item": item, **at}
        yield {"type": f"response.{response['status']}", "response": response}

    error = {"type": "error", "code": "server_error", "message": "overloaded"}  # noqa: RUF012

    def rounds(self, messages):
        for item, following in zip(messages, [*messages[1:], {}], strict=False):
            assert None not in item.values() and not item.keys() & {"async_", "parsed_arguments"}
            if item.get("type") == "reasoning":
                assert item.get("encrypted_content") != "x", "unfinished reasoning"
                assert following.get("type") and following.get("role") != "user", "lone reasoning"
        calls = []
        for answering, items in groupby(
            messages, lambda i: i.get("type", "").endswith("call_output")
        ):
            if answering:
                yield calls, [(i["call_id"], first_text(i["output"]), None) for i in items]
                calls = []
            else:
                calls = [
                    (i["call_id"], i["name"], json.loads(i.get("arguments", "{}")))
                    for i in items
                    if i.get("type") in ("function_call", "custom_tool_call")
                ]
        assert not calls, "unanswered calls"

    def definitions(self, tools):
        return [(f["name"], f["description"], f["parameters"], f["strict"]) for f in tools]


def first_text(content):
    return content if isinstance(content, str) else content[0]["text"]


class Anthropic(Wire):
    name, adapter = "anthropic", AnthropicMessages
    name_pattern = r"[A-Za-z0-9_-]{1,128}"

    def whole(self, calls, text="", cut=False):
        content = [{"type": "thinking", "thinking": "Let me see.", "signature": SIGNATURE}]
        content += [{"type": "text", "text": text}] if text else []
        content += [{"type": "tool_use", "id": id, "name": n, "input": a} for id, n, a in calls]
        return {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "model": "m",
            "content": content,
            "stop_reason": "max_tokens" if cut else "tool_use" if calls else "end_turn",
            "usage": {
                "input_tokens": 30,
                "cache_creation_input_tokens": 10,
                "cache_read_input_tokens": 60,
                "output_tokens": 20,
            },
        }

    def stream(self, calls, text="", cut=False, split=whole_text):
        return self.events(self.whole(calls, text, cut), split)

    def events(self, message, split):
        begun = {"content": [], "stop_reason": None, "container": None}
        begun["usage"] = message["usage"] | {"output_tokens": 1}
        yield {"type": "message_start", "message": message | begun}
        blank = {"thinking": "", "signature": "", "text": "", "input": {}}
        for index, block in enumerate(message["content"]):
            begun = {key: blank.get(key, value) for key, value in block.items()}
            yield {"type": "content_block_start", "index": index, "content_block": begun}
            deltas = []
            if "input" in block and block["input"] != {}:
                pieces = split(as_text(block["input"]))
                deltas = [{"type": "input_json_delta", "partial_json": one} for one in pieces]
            for key in ("thinking", "text"):
                deltas += [{"type": f"{key}_delta", key: p} for p in split(block.get(key, "")) if p]
            if "signature" in block:
                deltas.append({"type": "signature_delta", "signature": SIGNATURE})
            for delta in deltas:
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        delta = {"stop_reason": message["stop_reason"], "container": message.get("container")}
        yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": 20}}
        yield {"type": "message_stop"}

    error = {"type": "error", "error": {"type": "api_error", "message": "overloaded"}}  # noqa: RUF012

    def blocks(self, message):
        content = message["content"]
        assert content, "empty message"
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def calls_in(self, message):
        blocks = self.blocks(message)
        assert blocks[-1]["type"] != "thinking", "ends in thinking"
        for block in blocks:
            assert block["type"] != "text" or block["text"].strip(), "blank text"
            assert block["type"] != "thinking" or block["signature"], "unsigned thinking"
            assert not block.keys() & {"parsed_output", "partial_json"}
        return [(b["id"], b["name"], b["input"]) for b in blocks if b["type"] == "tool_use"]

    def answers_in(self, message):
        results = [block for block in self.blocks(message) if block["type"] == "tool_result"]
        assert self.blocks(message)[: len(results)] == results, "results must come first"
        return [(b["tool_use_id"], first_text(b["content"]), "is_error" in b) for b in results]

    def definitions(self, tools):
        return [(f["name"], f["description"], f["input_schema"], f.get("strict")) for f in tools]


class Gemini(Wire):
    name, adapter = "gemini", GeminiContent
    name_pattern = r"[A-Za-z_][A-Za-z0-9_.:-]{0,127}"
    needs_ids = False

    def response(self, parts, reason=None):
        candidate = {"content": {"role": "model", "parts": parts}, "index": 0}
        if not reason:
            return {"candidates": [candidate]}
        usage = {"promptTokenCount": 100, "cachedContentTokenCount": 60}
        usage |= {"candidatesTokenCount": 15, "thoughtsTokenCount": 5}
        return {"candidates": [candidate | {"finishReason": reason}], "usageMetadata": usage}

    def call_parts(self, calls):
        parts = [{"functionCall": {"id": id, "name": name, "args": a}} for id, name, a in calls]
        return [parts[0] | {"thoughtSignature": SIGNATURE}, *parts[1:]] if parts else []

    def whole(self, calls, text="", cut=False):
        parts = ([{"text": text}] if text else []) + self.call_parts(calls)
        return self.response(parts, "MAX_TOKENS" if cut else "STOP")

    def stream(self, calls, text="", cut=False, split=whole_text):
        for piece in split(text) if text else ():
            yield self.response([{"text": piece}])
        for part in self.call_parts(calls):
            yield self.response([part])
        yield self.response([{"text": ""}], "MAX_TOKENS" if cut else "STOP")

    error = {"error": {"code": 503, "message": "overloaded"}}  # noqa: RUF012

    def calls_in(self, message):
        assert message["parts"], "empty content"
        calls = [part["functionCall"] for part in message["parts"] if "functionCall" in part]
        assert all(call.keys() - {"id"} == {"name", "args"} for call in calls)
        return [(call.get("id"), call["name"], call["args"]) for call in calls]

    def answers_in(self, message):
        answers = []
        for part in message["parts"]:
            if answer := part.get("functionResponse"):
                ((key, value),) = answer["response"].items()
                assert not re.search(r'(?<!\\)"\$ref":', json.dumps(value)), "unknown media"
                answers.append((answer.get("id"), as_text(value), key == "error"))
        return answers

    def definitions(self, tools):
        declared = [f for group in tools for f in group["functionDeclarations"]]
        # Older SDKs describe a Python function in Gemini's own dialect, which we never write.
        declared = [f for f in declared if "parameters" not in f]
        schemas = [f.get("parametersJsonSchema") or f["parameters_json_schema"] for f in declared]
        return [
            (f["name"], f["description"], s, None) for f, s in zip(declared, schemas, strict=True)
        ]


class Vertex(Gemini):
    """Streams each argument by its path."""

    name = "vertex"

    def stream(self, calls, text="", cut=False, split=whole_text):
        for event in super().stream(calls, text, cut, split):
            (part,) = event["candidates"][0]["content"]["parts"]
            if (call := part.get("functionCall")) is None:
                yield event
                continue
            header = {"id": call["id"], "name": call["name"], "willContinue": True}
            yield self.response([part | {"functionCall": header}])
            for piece in self.pieces("$", call["args"], split):
                yield self.response(
                    [{"functionCall": {"partialArgs": [piece], "willContinue": True}}]
                )
            yield self.response([{"functionCall": {}}])

    def pieces(self, path, value, split):
        if isinstance(value, dict):
            for key, inner in value.items():
                step = f".{key}" if key.isalpha() else f"[{json.dumps(key)}]"
                yield from self.pieces(path + step, inner, split)
        elif isinstance(value, list):
            for index, inner in enumerate(value):
                yield from self.pieces(f"{path}[{index}]", inner, split)
        elif isinstance(value, str):
            for text in split(value):
                yield {"jsonPath": path, "stringValue": text, "willContinue": True}
            yield {"jsonPath": path, "stringValue": ""}
        elif value is None:
            yield {"jsonPath": path, "nullValue": "NULL_VALUE"}
        else:
            yield {
                "jsonPath": path,
                "boolValue" if isinstance(value, bool) else "numberValue": value,
            }


class Bedrock(Wire):
    name, adapter = "bedrock-converse", BedrockConverse

    def whole(self, calls, text="", cut=False):
        reasoning = {"reasoningText": {"text": "Let me see.", "signature": SIGNATURE}}
        content = [{"reasoningContent": reasoning}] + ([{"text": text}] if text else [])
        content += [{"toolUse": {"toolUseId": id, "name": n, "input": a}} for id, n, a in calls]
        return {
            "output": {"message": {"role": "assistant", "content": content}},
            "stopReason": "max_tokens" if cut else "tool_use" if calls else "end_turn",
            "usage": {"inputTokens": 40, "cacheReadInputTokens": 60, "outputTokens": 20},
        }

    def stream(self, calls, text="", cut=False, split=whole_text):
        response = self.whole(calls, text, cut)
        yield {"messageStart": {"role": "assistant"}}
        for index, block in enumerate(response["output"]["message"]["content"]):
            at = {"contentBlockIndex": index}
            if use := block.get("toolUse"):
                start = {"toolUse": {"toolUseId": use["toolUseId"], "name": use["name"]}}
                yield {"contentBlockStart": {"start": start, **at}}
                pieces = split(as_text(use["input"])) if use["input"] != {} else [""]
                deltas = [{"toolUse": {"input": piece}} for piece in pieces]
            elif "text" in block:
                deltas = [{"text": piece} for piece in split(text)]
            else:
                deltas = [{"reasoningContent": {"text": piece}} for piece in split("Let me see.")]
                deltas.append({"reasoningContent": {"signature": SIGNATURE}})
            for delta in deltas:
                yield {"contentBlockDelta": {"delta": delta, **at}}
            yield {"contentBlockStop": at}
        yield {"messageStop": {"stopReason": response["stopReason"]}}

    error = {"throttlingException": {"message": "overloaded"}}  # noqa: RUF012

    def calls_in(self, message):
        assert message["content"], "empty message"
        assert "reasoningContent" not in message["content"][-1], "ends in reasoning"
        for block in message["content"]:
            assert len(block) == 1, "a block has one member"
            assert block.get("text", "x").strip(), "blank text"
        uses = [block["toolUse"] for block in message["content"] if "toolUse" in block]
        ours = [use for use in uses if use.get("type") != "server_tool_use"]
        return [(use["toolUseId"], use["name"], use["input"]) for use in ours]

    def answers_in(self, message):
        blocks = message["content"] if message["role"] == "user" else []
        results = [block["toolResult"] for block in blocks if "toolResult" in block]
        return [(r["toolUseId"], first_text(r["content"]), "status" in r) for r in results]

    def definitions(self, tools):
        specs = [tool["toolSpec"] for tool in tools]
        assert all(spec["description"] for spec in specs)
        return [
            (s["name"], s["description"], s["inputSchema"]["json"], s.get("strict")) for s in specs
        ]


CHAT, RESPONSES, ANTHROPIC, GEMINI, BEDROCK = WIRES = [
    Chat(),
    Responses(),
    Anthropic(),
    Gemini(),
    Bedrock(),
]
VERTEX = Vertex()
STREAMS = [*WIRES, VERTEX]
BY_NAME = {wire.name: wire for wire in WIRES}
