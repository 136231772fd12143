"""Which of the tools' images and files can be sent, under a provider's limits.

A provider's caps are on a whole request, and each request repeats the history. So one file too many
would get every later request refused. Old files are never taken out to make space, because Claude
refuses a history that has changed under a thinking block. The new file is left out instead.
"""

import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from toolweave import Media

from .sdk_values import Block, objects_in

IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")

_TURN_BYTES = 20_000_000
# Kept free in a request for the definitions, and for the text of the turns to come.
_TEXT_BYTES = 2_000_000
_SIGNATURES = {
    b"\x89PNG\r\n": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF8": "image/gif",
    b"RIFF": "image/webp",
}


class Attached(NamedTuple):
    """A file that a history holds.

    Attributes:
        kind: "image", "document", "audio" or "video".
        data: Its content, where that is given and matters.
    """

    kind: str
    data: bytes = b""


@dataclass(frozen=True, kw_only=True)
class MediaLimits:
    """What one provider takes in tool results.

    Attributes:
        kinds: The kind of each media type that it takes. "text/" stands for all text types.
        request_bytes: The size of a request, in which files are base64.
        file_bytes: By kind, the size of one file.
        files: How many files a request may hold, of the kinds in each key together.
        fits: Whether it takes an image of this width and height, in a request of so many images.
    """

    kinds: Mapping[str, str] = field(default_factory=dict)
    request_bytes: int = 0
    file_bytes: Mapping[str, int] = field(default_factory=dict)
    files: Mapping[tuple[str, ...], int] = field(default_factory=dict)
    fits: Callable[[int, int, int], bool] = lambda width, height, images: True


def fits_claude(width: int, height: int, images: int) -> bool:
    """Claude takes 8,000 pixels a side, but only 2,000 in a request of more than 20 images."""
    return max(width, height) <= (8000 if images <= 20 else 2000)


@dataclass(slots=True)
class HistoryLoad:
    """How much of a provider's caps the messages before a turn have used.

    Attributes:
        size: Their bytes in a request.
        files: How many files they hold, by kind.
        largest: The width and height of the image with the longest side.
    """

    size: int = 0
    files: dict[str, int] = field(default_factory=dict)
    largest: tuple[int, int] = (0, 0)

    @classmethod
    def of(cls, history: Any, attached: Callable[[Block], Attached | None]) -> "HistoryLoad":
        """Measure `history`. `attached` tells which of its objects are files."""
        load = cls()
        for block in objects_in(history):
            for key, value in block.items():
                load.size += len(key) + _request_size(value)
            if file := attached(block):
                load.add(file.kind, _pixels(file.data) if file.kind == "image" else (0, 0))
        return load

    def add(self, kind: str, pixels: tuple[int, int]) -> None:
        """Count one more file."""
        self.files[kind] = self.files.get(kind, 0) + 1
        self.largest = max(self.largest, pixels, key=max)


class MediaBudget:
    """Admits one turn's files in order, while the provider's caps allow.

    Args:
        before: The load of the history, or None if the application did not show the history.
        text_size: The bytes of text files that the turn may hold. A model reads them like any
            other output, so they must not be a way round the clipping.
    """

    def __init__(self, limits: MediaLimits, before: HistoryLoad | None, text_size: int) -> None:
        self._limits = limits
        self._load = HistoryLoad(0, dict(before.files), before.largest) if before else HistoryLoad()
        free = (limits.request_bytes - _TEXT_BYTES - (before.size if before else 0)) * 3 // 4
        self._bytes_left = min(free, _TURN_BYTES)
        self._text_left = text_size
        # An unseen history may hold files too, so no one file gets most of the request.
        self._file_bytes = free if before else free // 2

    def admit(self, media: Media) -> Media | None:
        """`media` as it is to be sent, or None if it must be left out."""
        limits, load, size = self._limits, self._load, len(media.data)
        media_type = _true_type(media)
        is_text = media_type.startswith("text/")
        kind = limits.kinds.get(media_type) or (limits.kinds.get("text/") if is_text else None)
        if kind is None or not size or media.data.isspace() or (is_text and size > self._text_left):
            return None
        if size > min(self._bytes_left, self._file_bytes, limits.file_bytes.get(kind, size)):
            return None
        for kinds, most in limits.files.items():
            if kind in kinds and sum(load.files.get(one, 0) for one in kinds) >= most:
                return None
        pixels = (0, 0)
        if kind == "image":
            pixels, images = _pixels(media.data), load.files.get(kind, 0) + 1
            # One more image can lower the cap for those that are there already.
            if not (limits.fits(*pixels, images) and limits.fits(*load.largest, images)):
                return None
        load.add(kind, pixels)
        self._bytes_left -= size
        self._text_left -= size if is_text else 0
        return Media(media.data, media_type, media.name)


def _true_type(media: Media) -> str:
    """The media type without its parameters. Claude refuses a JPEG that is labelled as a PNG."""
    stated = media.media_type.partition(";")[0].strip().lower()
    if stated.startswith("image/"):
        for signature, media_type in _SIGNATURES.items():
            if media.data.startswith(signature):
                return media_type
    return stated


def _pixels(image: bytes) -> tuple[int, int]:
    """An image's width and height, or zeros if its header cannot be read."""
    # Few applications return images, and it loads urllib.
    import imagesize  # type: ignore[import-untyped]

    width, height = imagesize.get(io.BytesIO(image))
    return max(width, 0), max(height, 0)


def _request_size(value: Any) -> int:
    """About how many bytes one field takes in a request, the objects inside it aside."""
    if isinstance(value, bytes):
        return len(value) * 4 // 3
    if isinstance(value, str):
        return len(value) if value.isascii() else len(value.encode(errors="replace"))
    return 8
