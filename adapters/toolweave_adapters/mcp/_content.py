"""Between MCP's content blocks and a tool's value."""

from base64 import b64decode, b64encode
from typing import Any
from urllib.parse import quote

from mcp import types

from toolweave import Media
from toolweave.lowlevel import leaves, loads


def value_of(result: types.CallToolResult) -> Any:
    """The structured content, or else the one block, or else the list of blocks."""
    encoded: dict[str, Media] = {}
    parts = [_part(block, encoded) for block in result.content]
    value = result.structured_content
    if value is None:
        return parts[0] if len(parts) == 1 else parts or None
    if encoded:
        value = _with_media(value, encoded)
    others = _beyond(value, parts)
    if not others:
        return value
    if isinstance(value, dict) and "_content" not in value:
        return value | {"_content": others}
    return {"result": value, "_content": others}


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
    return described.model_dump(mode="json", by_alias=True, exclude_none=True, exclude={"meta"})


def _with_media(value: Any, encoded: dict[str, Media]) -> Any:
    """A model is to get an image once, and not as base64 text as well."""
    if isinstance(value, dict):
        return {key: _with_media(inner, encoded) for key, inner in value.items()}
    if isinstance(value, list):
        return [_with_media(inner, encoded) for inner in value]
    return encoded.get(value, value) if value and isinstance(value, str) else value


def text_of(result: types.CallToolResult) -> str:
    return "\n".join(one.text for one in result.content if isinstance(one, types.TextContent))


def block_of(media: Media) -> types.ContentBlock:
    data = b64encode(media.data).decode()
    if media.media_type.startswith("image/"):
        return types.ImageContent(data=data, mime_type=media.media_type)
    if media.media_type.startswith("audio/"):
        return types.AudioContent(data=data, mime_type=media.media_type)
    uri = f"attachment:{quote(media.name or 'file')}"
    file = types.BlobResourceContents(uri=uri, mime_type=media.media_type, blob=data)
    return types.EmbeddedResource(resource=file)
