"""What the four drop-ins share: a framework's tools with their declarations, and its turns.

A drop-in changes when calls run and nothing else. The framework still validates, approves and runs
each call, and words its failures. The subpackages hold what is particular to one framework.
"""

from .calls import Answer, Execute, Reply, Status, TurnCall
from .declared import DeclaredTool
from .toolbox import DropInOptions, Toolbox
from .turn import Turn
from .values import snapshot

__all__ = [
    "Answer",
    "DeclaredTool",
    "DropInOptions",
    "Execute",
    "Reply",
    "Status",
    "Toolbox",
    "Turn",
    "TurnCall",
    "snapshot",
]
