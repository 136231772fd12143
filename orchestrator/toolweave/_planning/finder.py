"""Finds any of many secrets in a text, in time that does not grow with their number."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_LONGEST_HEAD = 64
_INSIDE_WORD = re.compile(r"\B")


@dataclass(slots=True)
class _Group:
    """Secrets of about one length. `lengths` are by their first characters, the "head"."""

    texts: list[str] = field(default_factory=list)
    lengths: dict[str, set[int]] = field(default_factory=dict)


class Finder:
    """A growing set of texts to look for.

    A sub-agent in another thread may add to it at any time. So loops go over copies, and a text is
    in `texts` only once it can be found.

    Attributes:
        texts: All of them.
    """

    def __init__(self) -> None:
        self.texts: set[str] = set()
        self._groups: dict[int, _Group] = {}  # by the size of their heads: 1, 2, 4 and so on

    def add(self, text: str) -> None:
        """Look for this too from now on."""
        if text and text not in self.texts:
            size = min(1 << len(text).bit_length() - 1, _LONGEST_HEAD)
            group = self._groups.setdefault(size, _Group())
            group.texts.append(text)
            group.lengths.setdefault(text[:size], set()).add(len(text))
            self.texts.add(text)

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        """Where each occurrence starts and stops, in no order."""
        for size, group in self._groups.copy().items():
            for start, stop in self._occurrences(text, size, group) if size <= len(text) else ():
                # Hiding every "7" in a text would leave nothing to read.
                if not (
                    stop - start < 4
                    and text[start:stop].isalnum()
                    and (_INSIDE_WORD.match(text, start) or _INSIDE_WORD.match(text, stop))
                ):
                    yield start, stop

    def _occurrences(self, text: str, size: int, group: _Group) -> Iterator[tuple[int, int]]:
        """Searches for each secret if there are few, and else looks up each position."""
        positions = range(len(text) - size + 1)
        # Costs are in characters searched. A step in Python is worth about a hundred.
        if len(group.texts) * (100 + len(text)) > len(positions) * (100 + size):
            lengths = group.lengths
            for at in [at for at in positions if text[at : at + size] in lengths]:
                for length in [*lengths[text[at : at + size]]]:
                    if text[at : at + length] in self.texts:
                        yield at, min(at + length, len(text))
            return
        for secret in group.texts:
            at = text.find(secret)
            while at >= 0:
                yield at, at + len(secret)
                at = text.find(secret, at + len(secret))
