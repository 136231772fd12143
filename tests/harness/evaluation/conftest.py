import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner


@pytest.fixture
def toolweave(tmp_path, monkeypatch):
    """Runs the command in a temporary folder."""
    from toolweave_harness.cli.main import app

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    return lambda *words, **options: CliRunner().invoke(
        app, [str(word) for word in words], catch_exceptions=False, **options
    )


@pytest.fixture
def save(tmp_path):
    def save(name, lines):
        (tmp_path / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
        return name

    return save


class Model(ThreadingHTTPServer):
    """A Chat Completions endpoint on loopback that answers with `reply(request)`."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.options = ["--endpoint", f"http://127.0.0.1:{self.server_port}/v1", "--model", "m"]
        self.seen = []

    @staticmethod
    def calling(*calls, finish_reason="tool_calls"):
        message = {"role": "assistant", "content": None if calls else "Done."}
        if calls:
            message["tool_calls"] = [
                {"id": f"c{n}", "type": "function", "function": {"name": name, "arguments": text}}
                for n, (name, text) in enumerate((name, json.dumps(each)) for name, each in calls)
            ]
        return 200, {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((request, self.headers))
        status, body = (404, {})
        if self.path == "/v1/chat/completions":
            status, body = self.server.reply(request)
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def model():
    with Model() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
