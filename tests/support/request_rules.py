"""What each provider refuses in a request as a whole. `wires` has the rules for a history.

Written from the providers' SDKs and from their error messages in public bug reports, with no help
from the adapters. Each check raises `AssertionError` where the provider answers 400.
"""

import base64
import io
import json
import re

import jsonschema_rs

from support.wires import ANTHROPIC, BEDROCK, CHAT, RESPONSES


def objects(value):
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for inner in value:
            yield from objects(inner)


def history_in(body):
    return body.get("messages") or body.get("input") or body["contents"]


def raw_tools_in(body):
    return body.get("tools") or body.get("toolConfig", {}).get("tools", [])


def tools_in(wire, body):
    """The functions among a request's tools, without the provider's built-in ones."""
    marks = {"function", "parameters", "input_schema", "functionDeclarations", "toolSpec"}
    return wire.definitions([tool for tool in raw_tools_in(body) if tool.keys() & marks])


def check_request(wire, body, earlier):
    """`earlier` holds the `(request, response)` pairs of the conversation so far."""
    definitions = tools_in(wire, body)
    assert len({name for name, *_ in definitions}) == len(definitions), "tool names must be unique"
    for name, description, schema, _ in definitions:
        assert re.fullmatch(wire.name_pattern, name), "bad tool name"
        json.dumps(schema, allow_nan=False)
        draft = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
        assert jsonschema_rs.meta.is_valid(schema | draft), "not JSON Schema 2020-12"
        assert schema["type"] == "object" and not schema.keys() & {"anyOf", "oneOf", "allOf"}
        assert wire is not CHAT or len(description) <= 1024, "description too long"
        for key in schema.get("properties", ()) if wire in (ANTHROPIC, BEDROCK) else ():
            assert re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", key), "bad property key"
    assert wire is not CHAT or len(definitions) <= 128, "too many tools"
    {ANTHROPIC: anthropic, BEDROCK: bedrock, RESPONSES: responses}.get(wire, lambda *_: None)(
        body, list(objects(history_in(body))), earlier
    )


def claude(body, thinking, images, earlier):
    if thinking and earlier:
        assert raw_tools_in(body) == raw_tools_in(earlier[0][0]), "tools changed under thinking"
    for media_type, data in images:
        from PIL import Image, UnidentifiedImageError

        try:
            image = Image.open(io.BytesIO(base64.b64decode(data)))
        except UnidentifiedImageError:  # tests use a few bytes where the content does not matter
            continue
        assert image.format.lower() in media_type, "the image is of another type"
        assert max(image.size) <= (8000 if len(images) <= 20 else 2000), "image too large"


def anthropic(body, blocks, earlier):
    sources = [block["source"] for block in blocks if block.get("type") == "image"]
    images = [(source["media_type"], source["data"]) for source in sources]
    claude(body, any(block.get("type") == "thinking" for block in blocks), images, earlier)
    assert len(images) <= 100 and len(json.dumps(body)) <= 32_000_000, "request too large"
    for block in blocks:
        if block.get("is_error") and isinstance(block["content"], list):
            assert {part["type"] for part in block["content"]} == {"text"}, "an error is text"
    cached = [tool for tool in raw_tools_in(body) if "cache_control" in tool]
    assert len(cached) <= 4 and not any(tool.get("defer_loading") for tool in cached)
    if earlier and (container := earlier[-1][1].get("container")):
        sent = body.get("container")
        assert container["id"] == (sent["id"] if isinstance(sent, dict) else sent), "no container"


def bedrock(body, blocks, earlier):
    found = [block["image"] for block in blocks if "image" in block]
    images = [(image["format"], image["source"]["bytes"]) for image in found]
    claude(body, any("reasoningContent" in block for block in blocks), images, earlier)
    names = [block["document"]["name"] for block in blocks if "document" in block]
    assert len(set(names)) == len(names) <= 5, "too many documents, or two of one name"
    assert len(images) + len(names) <= 20, "too many images and documents"
    assert raw_tools_in(body) or not any("toolUse" in block for block in blocks), "no toolConfig"


def responses(body, blocks, earlier):
    assert not any("created_by" in item for item in body["input"]), "unknown parameter"
    for block in blocks:
        if block.get("type") == "input_audio":
            assert re.match("data:audio/(wav|mpeg|mp4|webm|ogg);", block["audio_url"])
    stored = {item.get("id") for item in stored_items(body, earlier)} - {None}
    assert not stored & {item.get("id") for item in body["input"]}, "duplicate item"


def stored_items(body, earlier):
    """The items that the Responses API puts before a request's own."""
    if body.get("conversation"):
        return [item for sent, reply in earlier for item in (*sent["input"], *reply["output"])]
    for sent, reply in earlier if body.get("previous_response_id") else ():
        if reply["id"] == body["previous_response_id"]:
            return [*stored_items(sent, earlier), *sent["input"], *reply["output"]]
    return []
