"""What has entered a session from tools that are `untrusted` or `sensitive`.

A script can put any value into any other, so marks are on the whole session and never come off.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import cast

from toolweave import Policy, Request, Ruling
from toolweave.lowlevel import AnyTool, consult

_BOTH = "The script holds both sensitive and untrusted data, and any call could carry one out."


@dataclass(slots=True)
class Marks:
    """Attributes:
    untrusted: The `untrusted` tools whose values have entered the session.
    sensitive: Whether a sensitive value has.
    conversation: Whether the model that wrote this script had read untrusted content.
    """

    untrusted: list[str] = field(default_factory=list)
    sensitive: bool = False
    conversation: bool = False

    def copy(self, conversation: bool) -> "Marks":
        return Marks(list(self.untrusted), self.sensitive, conversation)

    def reset(self, to: "Marks") -> None:
        self.untrusted, self.sensitive, self.conversation = (
            to.untrusted,
            to.sensitive,
            to.conversation,
        )

    def add(self, other: "Marks") -> None:
        self.untrusted = list(dict.fromkeys([*self.untrusted, *other.untrusted]))
        self.sensitive |= other.sensitive

    def can_mix(self, tools: Collection[AnyTool]) -> bool:
        """Whether a script with these tools can come to have both marks, and so needs `rule`."""
        untrusted = self.conversation or self.untrusted or any(one.untrusted for one in tools)
        return bool(untrusted) and (self.sensitive or any(map(gives_secrets, tools)))

    async def rule(self, policy: Policy | None, request: Request) -> Ruling:
        """`policy`, made to ask even about a read while both marks are on.

        A page can tell the model to fetch a URL with the secret in it.
        """
        verdict, reason = ("allow", None) if policy is None else await consult(policy, request)
        if verdict == "allow" and self.sensitive and (self.conversation or self.untrusted):
            return "ask", _BOTH
        return cast(Ruling, (verdict, reason))


def gives_secrets(tool: AnyTool) -> bool:
    return bool(tool.sensitive or tool.returns_secrets)
