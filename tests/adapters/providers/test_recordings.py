"""Responses that real providers sent, and odd shapes that real servers are known to send."""

import copy
import json

import pytest

from support.wires import BY_NAME
from toolweave import Orchestrator, tool
from toolweave_adapters import ProviderError
from toolweave_adapters._providers.detect import detect

pytestmark = pytest.mark.anyio


def recordings(shared_data):
    folder = shared_data / "wire"
    cases = json.loads((folder / "index.json").read_text())
    assert len(cases) == 85
    for case in cases:
        text = (folder / case["body"]).read_text()
        if case["streamed"]:
            lines = [line[5:].strip() for line in text.split("\n") if line.startswith("data:")]
            body = [json.loads(line) for line in lines if line != "[DONE]"]
        else:
            body = json.loads(text)
        reply = case["reply"] and json.loads((folder / case["reply"]).read_text())
        yield case, body, json.loads((folder / case["expected"]).read_text()), reply


def as_sdk(case, body):
    """The objects that the provider's SDK makes of a body."""
    import anthropic._models
    import openai._models
    from anthropic.types import beta
    from google.genai.types import GenerateContentResponse
    from openai.types import chat, responses

    if case["format"] == "bedrock-converse":
        return body
    if case["format"] == "gemini":

        def build(value):
            return GenerateContentResponse._from_response(response=copy.deepcopy(value), kwargs={})
    else:
        models, *kinds = {
            "openai-chat": (openai._models, chat.ChatCompletion, chat.ChatCompletionChunk),
            "openai-responses": (openai._models, responses.Response, responses.ResponseStreamEvent),
            "anthropic": (anthropic._models, beta.BetaMessage, beta.BetaRawMessageStreamEvent),
        }[case["format"]]

        def build(value):
            return models.construct_type(type_=kinds[case["streamed"]], value=value)

    if case["streamed"]:
        return [build(event) for event in body if event.get("type") != "ping"]
    return build(body)


def recorder(name, ran):
    async def record(**arguments):
        ran.append((name, arguments))
        return "done"

    schema = {"type": "object", "additionalProperties": True}
    return tool(record, name=name, schema=schema, confirm=False)


def opaque(value):
    """Every signature and piece of encrypted reasoning, in one spelling of base64."""
    if isinstance(value, list):
        return {found for inner in value for found in opaque(inner)}
    if not isinstance(value, dict) or value.get("type") == "response.output_item.added":
        return set()
    if value.get("type") == "response.completed":  # it encrypts the same reasoning afresh
        return set()
    keys = ("signature", "thoughtSignature", "thought_signature", "encrypted_content")
    own = {value[key].replace("-", "+").replace("_", "/") for key in keys if value.get(key)}
    return own | opaque(list(value.values()))


@pytest.mark.parametrize("form", ["dicts", "sdk"])
async def test_every_recording_gives_its_calls_and_a_valid_reply(shared_data, form):
    for case, body, expected, reply in recordings(shared_data):
        wire, ran, name = BY_NAME[case["format"]], [], case["name"]
        tools = [recorder(name, ran) for name in {call["name"] for call in expected}]
        adapter = wire.adapter(Orchestrator(tools))
        source = as_sdk(case, body) if form == "sdk" else body
        before = copy.deepcopy(source)
        if "error" in name:
            with pytest.raises(ProviderError, match="Tool call validation failed"):
                await adapter.run(source)
            continue
        turn = await adapter.run(source)

        assert ran == [(call["name"], call["arguments"]) for call in expected], name
        exchanges = wire.check(turn.messages)
        assert [(one.name, one.arguments) for one in exchanges] == ran, name
        for one, call in zip(exchanges, expected, strict=True):
            assert one.id == (call["id"] or one.id), name
        assert turn.cut_off is None, name
        assert opaque(turn.messages) == opaque(body), name
        assert source == before, name
        assert detect(body) is wire.adapter, name
        if reply:
            ours = turn.messages[-len(reply) :]
            assert list(map(outline, ours)) == list(map(outline, reply)), name


def outline(message):
    blocks = message.get("parts") or message.get("content")
    kinds = (
        [b.get("type") or next(iter(b)) for b in blocks] if message.get("role") == "user" else []
    )
    return message.get("role"), message.get("type"), kinds


async def test_every_quirk_runs_what_is_accepted_and_explains_the_rest(shared_data):
    lines = (shared_data / "quirks.jsonl").read_text().splitlines()
    assert len(lines) == 41
    ran = []

    @tool(read_only=True)
    async def get_weather(city: str, days: int = 1, tags: list[str] = []) -> str:  # noqa: B006
        ran.append(["get_weather", {"city": city, "days": days, "tags": tags}])
        return "sun"

    @tool(read_only=True)
    async def now() -> str:
        ran.append(["now", {}])
        return "noon"

    for case in map(json.loads, lines):
        ran.clear()
        wire, name = BY_NAME[case["format"]], case["name"]
        adapter = wire.adapter(Orchestrator([get_weather, now]))
        before = copy.deepcopy(case["input"])
        answers = []
        for source in case["input"] if case["kind"] == "turns" else [case["input"]]:
            turn = await adapter.run(source)
            answers += [one.answer for one in wire.check(turn.messages)]
            assert opaque(turn.messages) == opaque(source), name

        assert ran in case["accepted_runs"], name
        assert answers and sum(answer["ok"] for answer in answers) == len(ran), name
        assert all(answer["ok"] or answer["message"] for answer in answers), name
        assert case["input"] == before, name
