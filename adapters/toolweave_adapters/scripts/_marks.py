"""What has entered a session from tools that are `untrusted` or `sensitive`.

A script can put any value into any other, so marks are on the whole session and never come off.
Each argument that is not written out in its call then counts as a reference to such a value, and
the batch asks for approval by the rules that it has for those.
"""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Marks:
    """Attributes:
    untrusted: The `untrusted` tools whose values have entered the session.
    sensitive: Whether a sensitive value has.
    """

    untrusted: list[str] = field(default_factory=list)
    sensitive: bool = False

    def add(self, other: "Marks") -> None:
        self.untrusted = list(dict.fromkeys([*self.untrusted, *other.untrusted]))
        self.sensitive |= other.sensitive
