import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from toolweave import Call
from toolweave_harness.check import check_sync


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working directory. What is imported from it is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def checked():
    """Checks one turn, whose calls are each a tool's name, or a name and arguments."""

    def check(tools, *calls, **options):
        calls = [(call, {}) if isinstance(call, str) else call for call in calls]
        turn = [Call(f"c{position}", *call) for position, call in enumerate(calls, 1)]
        return check_sync(tools, [turn], allow_writes=True, **options)

    return check


@pytest.fixture
def found(checked):
    """The same, giving each finding's kind, positions and thing."""

    def findings(*arguments, **options):
        report = checked(*arguments, **options)
        return [(one.kind, *one.positions, one.thing) for one in report.findings]

    return findings


@pytest.fixture(scope="session")
def host():
    """The address of a server on loopback that answers every request with 204."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.send_response(204)
            self.end_headers()

        do_GET = do_PUT = do_POST = do_DELETE = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()
