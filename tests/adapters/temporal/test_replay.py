"""A history recorded earlier replays, with no server and no tools."""

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer
from temporalio.workflow import NondeterminismError

from adapters.temporal.record import HISTORY
from toolweave_adapters.temporal import BatchWorkflow

pytestmark = pytest.mark.anyio


@pytest.fixture
def history():
    return WorkflowHistory.from_json("recorded", HISTORY.read_text())


async def test_the_recorded_history_replays(history):
    assert history.events[-1].HasField("workflow_execution_completed_event_attributes")
    replayed = await Replayer(workflows=[BatchWorkflow]).replay_workflow(history)
    assert replayed.replay_failure is None


async def test_a_history_with_another_decision_does_not(history):
    kind = "workflow_execution_signaled_event_attributes"
    (signal,) = (getattr(event, kind) for event in history.events if event.HasField(kind))
    (visit,) = signal.input.payloads
    visit.data = visit.data.replace(b'"approved":false', b'"approved":true')
    with pytest.raises(NondeterminismError):
        await Replayer(workflows=[BatchWorkflow]).replay_workflow(history)
