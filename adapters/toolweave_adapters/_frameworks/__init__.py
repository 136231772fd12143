"""What every agent framework needs: its tools as ours, and its calls as one batch."""

from .seat import Answer, Fate, Reply, Seat
from .toolbox import HostOptions, HostTool, Toolbox
from .turn import PATIENCE, HostedTurn

__all__ = [
    "PATIENCE",
    "Answer",
    "Fate",
    "HostOptions",
    "HostTool",
    "HostedTurn",
    "Reply",
    "Seat",
    "Toolbox",
]
