import copy

import pytest

from support.wires import WIRES


@pytest.fixture
def loopback_only(monkeypatch):
    """Keeps the SDKs from a proxy, and boto3 from looking for an instance's credentials."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture(params=WIRES, ids=repr)
def wire(request):
    return request.param


@pytest.fixture(params=["whole", "stream"])
def play(request, wire):
    """Run a turn, check that it could be sent back, and give it with its exchanges."""

    async def play(adapter, calls, cut=False, **options):
        source = getattr(wire, request.param)(calls, "On it.", cut)
        source = source if request.param == "whole" else list(source)
        before = copy.deepcopy(source)
        turn = await adapter.run(source, **options)
        assert repr(source) == repr(before)
        return turn, wire.check(turn.messages)

    return play
