"""A request's results as MCP's answer to it. Text is clipped and marked as for any model."""

import json
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mcp import types
from pydantic_core import to_json

from toolweave import Media, Result
from toolweave.lowlevel import loads

from .._common import run_batch
from .._common.render import MAX_RESULT_SIZE, render, render_all
from ._content import EXTRA, block_of, split
from ._listing import OutputSchema


def answer_one(result: Result, output: OutputSchema | None = None) -> types.CallToolResult:
    """The answer to a call of one tool, whose published output schema is `output`."""
    answer = types.CallToolResult(content=_blocks(result), is_error=not result.ok)
    if not result.ok:
        return answer
    if output is None:
        # Some hosts show the model this in place of the text, so it must need no mark or clipping.
        plain = not result.untrusted and len(result.json) <= MAX_RESULT_SIZE and not result.media
        if plain and result.json[0] == "{" and split(result.value)[0] is not None:
            answer.structured_content = _data(result, result.json)
        return answer
    content = _content(result, result.json, output)
    if (misfit := output.misfit(content)) and result.media:
        # A server's schema promises the base64 text that a `Media` has taken the place of.
        content = _content(result, to_json(result.value, fallback=_encoded).decode(), output)
        misfit = output.misfit(content)
    if misfit is None:
        answer.structured_content = content
        return answer
    # A host drops a success that breaks the schema, but shows an error to its model.
    note = f"It ran, so do not repeat it. Its value breaks its output schema ({misfit[:200]}):"
    return types.CallToolResult(
        content=[types.TextContent(text=note), *answer.content], is_error=True
    )


def answer_batch(results: Sequence[Result]) -> types.CallToolResult:
    """The answer to `run_batch`."""
    text = run_batch.join(render_all(results), all(result.ok for result in results))
    media = [block_of(one) for result in results for one in result.media]
    # A host may send a failed call again, and with it the calls that succeeded.
    partly = any(result.ok or result.attempts for result in results)
    return types.CallToolResult(content=[types.TextContent(text=text), *media], is_error=not partly)


def _data(result: Result, text: str) -> Any:
    """The value's JSON form, less the blocks that came beside a server's structured content."""
    data = loads(text)
    if isinstance(data, dict) and split(result.value)[1]:
        data.pop(EXTRA, None)
    return data


def _content(result: Result, text: str, output: OutputSchema) -> Any:
    data = _data(result, text)
    # A server's list is under `result` already if blocks came beside it.
    is_wrapped = (
        isinstance(result.value, dict) and EXTRA in result.value and data.keys() == {"result"}
    )
    return {"result": data} if output.wraps and not is_wrapped else data


def _encoded(value: object) -> str:
    return b64encode(value.data).decode() if isinstance(value, Media) else str(value)


def _blocks(result: Result) -> list[types.ContentBlock]:
    data, parts = split(result.value) if result.ok else (None, [])
    if not parts:
        return [block_of(render(result, envelope=False)), *map(block_of, result.media)]
    blocks = [block_of(part) for part in parts]
    if data is not None:
        blocks.insert(0, block_of(json.dumps(_data(result, result.json), ensure_ascii=False)))
    own = {id(part) for part in parts}
    blocks += (block_of(one) for one in result.media if id(one) not in own)
    if result.untrusted and not any(_text_in(block) is not None for block in blocks):
        blocks.insert(0, block_of(result.json))  # to carry the mark
    texts = [text for block in blocks if (text := _text_in(block)) is not None]
    alone = [replace(result, value=text, json=to_json(text).decode()) for text in texts]
    rendered = iter(render_all(alone, envelope=False, max_turn_size=MAX_RESULT_SIZE))
    return [b if _text_in(b) is None else _with_text(b, next(rendered)) for b in blocks]


def _text_in(block: types.ContentBlock) -> str | None:
    holder = block.resource if isinstance(block, types.EmbeddedResource) else block
    if isinstance(holder, types.TextContent | types.TextResourceContents) and holder.text.strip():
        return holder.text
    return None


def _with_text(block: types.ContentBlock, text: str) -> types.ContentBlock:
    if isinstance(block, types.EmbeddedResource):
        return block.model_copy(
            update={"resource": block.resource.model_copy(update={"text": text})}
        )
    return block.model_copy(update={"text": text})
