"""Between MCP's content blocks and a tool's value.

A value is plain text, lists and dictionaries, so that references and providers can read it. The
two subclasses here remember which of those were blocks, so that `serve` can pass them on as such.
"""

import re
from base64 import b64decode, b64encode
from typing import Any
from urllib.parse import quote

from mcp import types

from toolweave import Media
from toolweave.lowlevel import leaves, loads

EXTRA = "_content"
"""The key of the blocks that a server sent beside its structured content."""

_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:\S+")


class _Parts(list[Any]):
    """A list with one element for each block of an answer."""


class _Resource(dict[str, Any]):
    """The fields of a link or of an embedded text resource."""


def value_of(result: types.CallToolResult) -> Any:
    """The structured content, or else the one block, or else the list of blocks."""
    encoded: dict[str, Media] = {}
    parts = _Parts(_part(block, encoded) for block in result.content)
    value = result.structured_content
    if value is None:
        return parts[0] if len(parts) == 1 else parts or None
    if encoded:
        value = _with_media(value, encoded)
    others = _Parts(_beyond(value, parts))
    if not others:
        return value
    if isinstance(value, dict) and EXTRA not in value:
        return value | {EXTRA: others}
    return {"result": value, EXTRA: others}


def _beyond(value: Any, parts: list[Any]) -> list[Any]:
    """Blocks usually repeat the value, a field of it, or a list in it. These are the rest."""
    copies = [value, *value.values()] if isinstance(value, dict) else [value]
    if parts in copies:
        return []
    others = [part for part in parts if part not in copies]
    decoded = [_decoded(part) for part in others]
    if decoded in copies:
        return []
    others = [part for part, plain in zip(others, decoded, strict=True) if plain not in copies]
    if any(isinstance(part, Media) for part in others):
        placed = {id(leaf) for leaf in leaves(value) if isinstance(leaf, Media)}
        return [part for part in others if id(part) not in placed]
    return others


def _decoded(part: Any) -> Any:
    try:
        return loads(part) if isinstance(part, str) else part
    except ValueError:
        return part


def _part(block: types.ContentBlock, encoded: dict[str, Media]) -> Any:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent() | types.AudioContent():
            return encoded.setdefault(block.data, Media(b64decode(block.data), block.mime_type))
        case types.EmbeddedResource(resource=types.BlobResourceContents() as file):
            kind = file.mime_type or "application/octet-stream"
            return encoded.setdefault(file.blob, Media(b64decode(file.blob), kind, file.uri))
    described = block.resource if isinstance(block, types.EmbeddedResource) else block
    return _Resource(
        described.model_dump(mode="json", by_alias=True, exclude_none=True, exclude={"meta"})
    )


def _with_media(value: Any, encoded: dict[str, Media]) -> Any:
    """A model is to get an image once, and not as base64 text as well."""
    if isinstance(value, dict):
        return {key: _with_media(inner, encoded) for key, inner in value.items()}
    if isinstance(value, list):
        return [_with_media(inner, encoded) for inner in value]
    return encoded.get(value, value) if value and isinstance(value, str) else value


def text_of(result: types.CallToolResult) -> str:
    """The text blocks of an answer, one to a line."""
    return "\n".join(one.text for one in result.content if isinstance(one, types.TextContent))


def split(value: Any) -> tuple[Any, list[Any]]:
    """A value's data, or None if it is all blocks, and the parts of it that are blocks."""
    if isinstance(value, Media) or _is_block(value):
        return None, [value]
    if isinstance(value, _Parts):
        return None, value
    # A tool of the user's own may return the SDK's blocks, among text and media.
    if isinstance(value, list) and value and all(map(_may_be_block, value)):
        return (None, value) if any(map(_is_block, value)) else (value, [])
    if isinstance(value, dict) and isinstance(value.get(EXTRA), _Parts):
        return value, value[EXTRA]
    return value, []


def _is_block(value: Any) -> bool:
    return isinstance(value, _Resource | types.ContentBlock)


def _may_be_block(value: Any) -> bool:
    return isinstance(value, str | Media) or _is_block(value)


def block_of(part: str | Media | _Resource | types.ContentBlock) -> types.ContentBlock:
    """The block that a part of a value came from, or stands for."""
    if isinstance(part, str):
        return types.TextContent(text=part)
    if isinstance(part, _Resource):
        if part.get("type") == "resource_link":
            return types.ResourceLink.model_validate(part)
        return types.EmbeddedResource(resource=types.TextResourceContents.model_validate(part))
    if not isinstance(part, Media):
        return part
    data, uri = b64encode(part.data).decode(), part.name or "file"
    if not _URI.fullmatch(uri):
        if part.media_type.startswith("image/"):
            return types.ImageContent(data=data, mime_type=part.media_type)
        if part.media_type.startswith("audio/"):
            return types.AudioContent(data=data, mime_type=part.media_type)
        uri = f"attachment:{quote(uri)}"
    file = types.BlobResourceContents(uri=uri, mime_type=part.media_type, blob=data)
    return types.EmbeddedResource(resource=file)
