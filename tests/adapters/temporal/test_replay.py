"""Histories recorded earlier replay, with no server and no tools.

A name in histories/ starts with its format. Format 1 is that of release 0.1.0, and of history.json.
"""

import json

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import (
    Interceptor,
    Replayer,
    WorkflowInboundInterceptor,
    WorkflowOutboundInterceptor,
)
from temporalio.workflow import NondeterminismError

from adapters.temporal.record import HISTORIES, HISTORY
from toolweave_adapters.temporal import BatchWorkflow

pytestmark = pytest.mark.anyio


def noting_inputs(inputs):
    class Outbound(WorkflowOutboundInterceptor):
        def start_activity(self, input):
            inputs.append(input.args[0].payload)
            return super().start_activity(input)

    class Inbound(WorkflowInboundInterceptor):
        def init(self, outbound):
            super().init(Outbound(outbound))

    class Noting(Interceptor):
        def workflow_interceptor_class(self, input):
            return Inbound

    return Noting()


def without_times(payload):
    assignment = json.loads(payload.data)
    del assignment["subjects"][0]["waited"]
    return assignment


def attributes(history, kind):
    return [getattr(event, kind) for event in history.events if event.HasField(kind)]


@pytest.mark.parametrize("path", sorted(HISTORIES.iterdir()), ids=lambda one: one.name)
async def test_a_history_replays_and_gives_each_activity_the_same_input(path):
    """Temporal compares no inputs. But they decide which call runs, and the bytes counted."""
    history, inputs = WorkflowHistory.from_json("recorded", path.read_text()), []
    assert history.events[-1].HasField("workflow_execution_completed_event_attributes")
    replayer = Replayer(workflows=[BatchWorkflow], interceptors=[noting_inputs(inputs)])
    await replayer.replay_workflow(history)
    scheduled = attributes(history, "activity_task_scheduled_event_attributes")
    recorded = [one.input.payloads[0] for one in scheduled]
    assert list(map(without_times, inputs)) == list(map(without_times, recorded))


async def test_a_history_does_not_replay_with_another_decision():
    history = WorkflowHistory.from_json("recorded", HISTORY.read_text())
    await Replayer(workflows=[BatchWorkflow]).replay_workflow(history)
    (signal,) = attributes(history, "workflow_execution_signaled_event_attributes")
    (run,) = signal.input.payloads
    run.data = run.data.replace(b'"approved":false', b'"approved":true')
    with pytest.raises(NondeterminismError):
        await Replayer(workflows=[BatchWorkflow]).replay_workflow(history)
