"""Keeps a tool node's finished calls over an interrupt, and gives each call its own answers.

LangGraph runs an interrupted node again from its start, and hands answers to its `interrupt()`
calls in the order in which they come. For a node of several calls, that would repeat those that
had finished, and could give one call's approval to another.

PRIVATE NAMES. LangGraph's public remedy is a task for each call, which triples what a call costs.
So this module, alone, uses the node's scratchpad: the node takes the place of one answer for its
own record, and each call gets a scratchpad and a checkpoint namespace of its own.
`test_langgraph_resuming.py` fails if LangGraph changes any of this.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.types import Interrupt

_CHECKPOINTER = "__pregel_checkpointer"
_SCRATCHPAD = "__pregel_scratchpad"
_SEND = "__pregel_send"
_ANSWERS_BY_ID = "__pregel_resume_map"
_RESUME = "__resume__"

_TASKS_PER_CALL = 1_000_000


class NodeRecord:
    """What one turn of a node keeps in the checkpoint while it is interrupted.

    Attributes:
        finished: The output of each call that has ended, by its index as text.
    """

    @staticmethod
    def is_kept(config: RunnableConfig) -> bool:
        """Whether the node runs in a graph that can be resumed."""
        given = config.get("configurable", {})
        return given.get(_CHECKPOINTER) is not None and _SCRATCHPAD in given

    def __init__(self, config: RunnableConfig, call_ids: Sequence[str]) -> None:
        self._given = given = config["configurable"]
        self._node = node = given[_SCRATCHPAD]
        self._place = place = node.interrupt_counter()
        stored: Any = node.resume[place] if place < len(node.resume) else None
        self._resumed = isinstance(stored, dict) and stored.get("calls") == list(call_ids)
        if not self._resumed:
            stored = {"calls": list(call_ids), "finished": {}, "answers": {}, "asked": {}}
            node.resume[place : place + 1] = [stored]
        self._stored = stored
        self.finished: dict[str, Any] = self._stored["finished"]
        self._number_tasks_by_call()

    def _number_tasks_by_call(self) -> None:
        """A `@task` is known by its number in the node, which finished calls must not shift."""
        node, own = self._node, self._node.call_counter

        def number() -> int:
            config = var_child_runnable_config.get() or {}
            current = config.get("configurable", {}).get(_SCRATCHPAD, node)
            return int(own() if current.call_counter is number else current.call_counter())

        object.__setattr__(node, "call_counter", number)

    def isolate(self, index: int, config: RunnableConfig) -> None:
        """Change the config of one call, so that its interrupts and subgraphs are its own."""
        key, given = str(index), self._given
        # LangGraph passes over a part that is a number. The 0 tells it from LangGraph's own.
        namespace = f"{given['checkpoint_ns']}|0{index}"
        answers = self._stored["answers"].setdefault(key, [])
        asked = self._stored["asked"].get(key, ())
        if asked and (by_id := given.get(_ANSWERS_BY_ID)):
            # Its other ids are of graphs that the tool runs, which find their answers themselves.
            places = namespace, f"{namespace}|{len(answers)}"
            own = {Interrupt.from_ns(None, place).id for place in places}
            answers += [by_id[one] for one in asked if one in own and one in by_id]
        scratchpad = replace(
            self._node,
            resume=answers,
            interrupt_counter=count().__next__,
            subgraph_counter=count().__next__,
            call_counter=count((index + 1) * _TASKS_PER_CALL).__next__,
            # An answer without an id is for the call that asked.
            get_null_resume=self._node.get_null_resume if asked else _no_answer,
        )
        changes = {"checkpoint_ns": namespace, _SCRATCHPAD: scratchpad, _SEND: self._send}
        config["configurable"] = config["configurable"] | changes

    def _send(self, writes: Sequence[tuple[str, Any]]) -> None:
        if others := [write for write in writes if write[0] != _RESUME]:
            self._given[_SEND](others)

    def note_asked(self, index: int, interrupts: Sequence[Interrupt]) -> None:
        """The call stopped with these questions."""
        self._stored["asked"][str(index)] = [one.id for one in interrupts]

    def take_back(self, index: int) -> None:
        """The call's last answer was not valid, and is to be given again."""
        if self._given.get(_ANSWERS_BY_ID):
            del self._stored["answers"][str(index)][-1:]

    def save(self, *, complete: bool) -> None:
        """Put the record in the checkpoint. A `complete` turn has its results there anyway."""
        if complete and not self._resumed:
            self._node.resume[self._place] = None
        self._given[_SEND]([(_RESUME, self._node.resume[: self._place + 1])])


def _no_answer(consume: bool = False) -> None:
    return None
