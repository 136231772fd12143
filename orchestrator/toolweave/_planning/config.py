"""An orchestrator's tools and the settings that say how calls to them are planned."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from .._base.options import Sizes
from .._base.text import listing
from .._tools.tool import AnyTool


@dataclass(frozen=True, slots=True, eq=False)
class Config:
    """Fixed for the life of an orchestrator. `Orchestrator` describes the settings.

    The last six attributes follow from the tools, so that what no tool uses, no batch pays for.

    Attributes:
        policy_asks: There is a policy, so until it has ruled on a write, that may need approval.
        names_files: Some tool may claim a `file:` key.
        has_secrets: Some tool takes or returns a secret.
        has_scopes: Some tool requires a scope.
        has_limits: Some tool has a limit.
        has_preconditions: Some tool has `precondition=True`.
        orders_writes: Some call may have to keep its order with every write of its batch.
    """

    tools: Mapping[str, AnyTool]
    sizes: Sizes
    serial_writes: bool
    read_only: bool
    policy_asks: bool
    approval_ttl: float
    record_content: bool
    names_files: bool = field(init=False)
    has_secrets: bool = field(init=False)
    has_scopes: bool = field(init=False)
    has_limits: bool = field(init=False)
    has_preconditions: bool = field(init=False)
    orders_writes: bool = field(init=False)

    def __post_init__(self) -> None:
        tools = self.tools.values()
        gives_secrets = any(tool.sensitive or tool.returns_secrets for tool in tools)
        may_ask = gives_secrets or any(tool.confirm or tool.untrusted for tool in tools)
        derived = {
            "names_files": any(tool.declaration.names_files for tool in tools),
            "has_secrets": gives_secrets or any(tool.secrets for tool in tools),
            "has_scopes": any(tool.scopes for tool in tools),
            "has_limits": any(tool.needs for tool in tools),
            "has_preconditions": any(tool.precondition for tool in tools),
            "orders_writes": self.serial_writes or self.policy_asks or may_ask,
        }
        for name, value in derived.items():
            object.__setattr__(self, name, value)

    def offered(self, only: Collection[str] | None, untrusted: bool) -> list[AnyTool]:
        """The tools that a batch with these options may call."""
        tools = list(self.tools.values())
        if only is not None:
            wanted = {only} if isinstance(only, str) else set(only)
            if unknown := wanted.difference(self.tools, *(one.tags for one in tools)):
                raise ValueError(f"only= names no tool and no tag: {listing(sorted(unknown))}")
            tools = [one for one in tools if one.name in wanted or one.tags & wanted]
        if self.read_only:
            tools = [one for one in tools if one.read_only or one.read_only_if]
        return [one for one in tools if not (untrusted and one.sensitive)]
