from .calls import TurnCall
from .declared import DeclaredTool
from .task_turn import TaskTurn
from .thread_turn import ThreadTurn
from .toolbox import DropInOptions, Toolbox

__all__ = ["DeclaredTool", "DropInOptions", "TaskTurn", "ThreadTurn", "Toolbox", "TurnCall"]
