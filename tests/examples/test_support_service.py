"""examples/support_service.py under uvicorn, over HTTP."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def service():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "uvicorn", "support_service:app", "--log-level", "warning"]
        command += ["--app-dir", EXAMPLES, "--fd", str(listener.fileno())]
        server = subprocess.Popen(command, pass_fds=[listener.fileno()])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
            yield client
    finally:
        server.terminate()
        server.wait()


def as_(token):
    return {"Authorization": f"Bearer {token}"}


def chat(service, token, text):
    events = []
    with service.stream("POST", "/chat", json={"text": text}, headers=as_(token)) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        for line in response.iter_lines():
            field, _, value = line.partition(": ")
            if field == "event":
                kind = value
            elif field == "data":
                events.append((kind, json.loads(value)))
    return events


def order_of(service, token):
    turn = chat(service, token, "order 1001")[-1][1]
    return json.loads(turn["messages"][1]["content"])["data"]


def test_a_refund_is_streamed_paused_and_approved_by_a_later_request(service):
    *events, (last, turn) = chat(service, "acme-customer", "Refund order 1001, please")
    steps = [(kind, data["tool"], data.get("error")) for kind, data in events]
    assert steps[:2] == [("started", "get_order", None), ("finished", "get_order", None)]
    assert ("finished", "refund_order", "needs_approval") in steps
    assert steps[-1] == ("finished", "track_parcel", None)
    (request,) = turn["pending"]
    assert (last, request["tool"]) == ("turn", "refund_order")
    assert request["arguments"] == {"order_id": 1001, "amount": 40}

    def decide(token, **changes):
        verdict = {"key": request["key"], "approved": True, **changes}
        return service.post(f"/approvals/{request['batch']}", json=verdict, headers=as_(token))

    def waiting(token):
        return service.get("/approvals", headers=as_(token)).json()

    assert (waiting("acme-supervisor"), waiting("globex-supervisor")) == ([request], [])
    refused = [decide(token) for token in ("nobody", "acme-customer", "globex-supervisor")]
    assert [response.status_code for response in refused] == [401, 403, 404]
    assert decide("acme-supervisor", key="1").status_code == 404
    assert order_of(service, "acme-customer")["refunded"] == 0

    def approve_less(_):
        return decide("acme-supervisor", arguments={"order_id": 1001, "amount": 15})

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(approve_less, range(4)))
    assert {answer.status_code for answer in answers} <= {200, 404}
    done = min(answers, key=lambda answer: answer.status_code).json()
    assert json.loads(done["messages"][-1]["content"])["data"] == "refunded 15"
    assert waiting("acme-supervisor") == []
    assert order_of(service, "acme-customer")["refunded"] == 15
    untouched = {"total": 95, "tracking_no": "GX-2", "refunded": 0, "note": ""}
    assert order_of(service, "globex-customer") == untouched


def test_writes_that_overlap_each_commit_their_own_session(service):
    def complain(_):
        return chat(service, "acme-customer", "1001, 1002 and 7 came damaged")

    with ThreadPoolExecutor(4) as pool:
        events = [data for stream in pool.map(complain, range(4)) for _, data in stream]
    errors = [one["error"] for one in events if one.get("tool") == "add_note" and "error" in one]
    assert (errors.count(None), errors.count("tool_error")) == (8, 4)
    assert order_of(service, "acme-customer")["note"] == "Damaged.\n" * 4


def test_one_tenant_using_up_its_rate_does_not_slow_another(service):
    def waited(token):
        events = chat(service, token, "Where is 1001?")
        return sum(data["waited"]["rate"] for kind, data in events if kind == "finished")

    service.get("/approvals")  # the server is up
    with ThreadPoolExecutor(14) as pool:
        waits = list(pool.map(waited, ["acme-customer"] * 12 + ["globex-customer"] * 2))
    assert max(waits[:12]) > 0
    assert waits[12:] == [0, 0]
