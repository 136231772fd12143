"""Images and files never get a request refused, however many the conversation has gathered."""

import io
import json

import pytest
from PIL import Image

from adapters.providers.test_agent_loop import REFUND, says, talk
from support.shop import Shop
from support.wires import ANTHROPIC, BEDROCK, RESPONSES
from toolweave import Media, Orchestrator, tool

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("loopback_only")]

claude = pytest.mark.parametrize("wire", [ANTHROPIC, BEDROCK], ids=repr)


@tool(reads=[])
async def shots(height: int, count: int = 1, format: str = "PNG") -> list[Media]:
    data = io.BytesIO()
    Image.new("L", (8, height)).save(data, format)
    return [Media(data.getvalue(), "image/png")] * count


@tool(reads=[])
async def file(size: int, kind: str = "application/pdf") -> Media:
    return Media(b"x" * size, kind)


async def left_out(wire, *calls):
    turns = [[(f"k{n}", name, arguments)] for n, (name, arguments) in enumerate(calls)]
    run, _ = await talk(wire, Orchestrator([shots, file]), says(*turns), max_repeats=None)
    assert run.stop == "answered"
    return [one.answer.get("media_not_attached", 0) for one in wire.check(run.messages)]


@claude
async def test_pixels_are_capped_whatever_the_image_is_labelled(wire):
    sizes = [(8000, "PNG"), (8001, "PNG"), (10, "JPEG"), (9000, "GIF"), (9000, "WEBP")]
    calls = [("shots", {"height": height, "format": format}) for height, format in sizes]
    assert await left_out(wire, *calls) == [0, 1, 0, 1, 1]


@pytest.mark.parametrize(
    ("turns", "missing"),
    [
        ([(2001, 1), (10, 25)], [0, 6]),
        ([(10, 20), (2001, 1), (2000, 1)], [0, 1, 0]),
        ([(10, 60), (10, 60)], [0, 20]),
    ],
    ids=["large one first", "large one last", "a hundred"],
)
async def test_anthropics_caps_on_images_hold_over_the_history(turns, missing):
    calls = [("shots", {"height": height, "count": count}) for height, count in turns]
    assert await left_out(ANTHROPIC, *calls) == missing


async def test_bedrock_counts_documents_and_images_over_the_history():
    calls = [*[("file", {"size": 9})] * 6, ("shots", {"height": 9, "count": 16})]
    assert await left_out(BEDROCK, *calls) == [0, 0, 0, 0, 0, 1, 1]


async def test_files_cannot_outgrow_a_request():
    adapter, history = ANTHROPIC.adapter(Orchestrator([file])), []
    for size in (13_000_000, 13_000_000, 9_000_000):
        response = ANTHROPIC.whole([(f"k{len(history)}", "file", {"size": size})])
        history += (await adapter.run(response, history=history)).messages
    missing = [one.answer.get("media_not_attached") for one in ANTHROPIC.check(history)]
    assert missing == [None, 1, None] and len(json.dumps(history)) < 32_000_000

    unseen = await adapter.run(ANTHROPIC.whole([("a", "file", {"size": 13_000_000})]))
    assert ANTHROPIC.check(unseen.messages)[0].answer["media_not_attached"] == 1


async def test_a_resumed_turn_remembers_how_full_the_history_was():
    first, second = ([(id, "shots", {"height": 9, "count": 15})] for id in "ab")
    model = says(first, [*second, *REFUND])
    run, _ = await talk(BEDROCK, Shop(shots).orchestrator, model, approve=True)
    assert BEDROCK.check(run.messages)[1].answer["media_not_attached"] == 10


async def test_responses_takes_only_some_audio():
    calls = [("file", {"size": 9, "kind": kind}) for kind in ("audio/flac", "audio/wav")]
    assert await left_out(RESPONSES, *calls) == [1, 0]
