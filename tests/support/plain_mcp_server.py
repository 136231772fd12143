"""An MCP server of 2025-11-25 without the SDK, so it starts at once and can break the rules.

`plain_mcp_server.py FOLDER` serves stdio, and logs each start and call to FOLDER/log. It does not
start while FOLDER/broken exists. `over_http` serves it from a thread.
"""

import json
import os
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PRICE = {"type": "object", "properties": {"price": {"type": "number", "nullable": True}}}


def listed(name, read_only=False, **fields):
    hints = {"readOnlyHint": read_only, "openWorldHint": False}
    return {"name": name, "inputSchema": {"type": "object"}, "annotations": hints, **fields}


class Plain:
    def __init__(self, log):
        self.log = log
        self.tools = [
            *(listed(name) for name in ("put", "die", "relist")),
            listed("get", read_only=True),
            listed("price", read_only=True, outputSchema=PRICE),
        ]

    def reply(self, message):
        result = self.result(message["method"], message.get("params", {}))
        error = {"error": {"code": -32601, "message": "Method not found"}}
        return {"jsonrpc": "2.0", "id": message["id"]} | ({"result": result} if result else error)

    def result(self, method, params):
        if method == "initialize":
            self.log("start")
            return {
                "protocolVersion": "2025-11-25",
                "capabilities": {"tools": {"listChanged": True}},
                "serverInfo": {"name": "plain", "version": "1"},
            }
        if method == "tools/list":
            return {"tools": self.tools}
        if method == "tools/call":
            self.log(params["name"])
            return self.call(params["name"], **params.get("arguments", {}))

    def call(self, name, value=None, until=None):
        while until and not os.path.exists(until):  # it ignores cancellation
            time.sleep(0.005)
        if name == "die":
            os._exit(1)
        if name == "relist":
            self.tools = [listed("relist"), *(listed(*one) for one in value)]
            write({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"})
        if name == "price":
            return {"content": [], "structuredContent": {"price": value}}
        if until:
            self.log("done")
        return {"content": [{"type": "text", "text": str(os.getpid())}]}


def write(message):
    os.write(1, json.dumps(message).encode() + b"\n")


class PlainHTTP:
    """Set `fail` to a status, headers and a body to answer calls with, or change `session`."""

    def __init__(self):
        self.log, self.headers = [], []
        self.plain = Plain(self.log.append)
        self.session, self.expired_status, self.fail = "first", 404, None

    def respond(self, headers, message):
        self.headers.append(headers)
        if "id" not in message:
            return 202, {}, ""
        opens = message["method"] in ("initialize", "server/discover")
        if not opens and headers["mcp-session-id"] != self.session:
            error = {
                "id": None,
                "jsonrpc": "2.0",
                "error": {"code": -32000, "message": "No session"},
            }
            return self.expired_status, {"content-type": "application/json"}, json.dumps(error)
        reply = json.dumps(self.plain.reply(message))
        if self.fail and message["method"] == "tools/call":
            return self.fail
        stream = {"content-type": "text/event-stream", "mcp-session-id": self.session}
        return 200, stream, f"data: {reply}\n\n"


@contextmanager
def over_http():
    state = PlainHTTP()

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            self.send_error(405)

        do_DELETE = do_GET

        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["content-length"])))
            status, headers, body = state.respond(self.headers, message)
            if status is None:
                return  # the connection drops
            self.send_response(status)
            for name, value in (headers | {"content-length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body.encode())

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{server.server_port}/mcp"
        try:
            yield state
        finally:
            server.shutdown()


def entry(folder, **more):
    """Its entry in a configuration."""
    ours = {"trusted": True, "declare": {"*": {"confirm": False}}}
    return {"command": sys.executable, "args": ["-S", __file__, str(folder)], **ours, **more}


if __name__ == "__main__":
    folder = Path(sys.argv[1])

    def log(line):
        with open(folder / "log", "a") as file:
            print(line, file=file)

    if (folder / "broken").exists():
        sys.exit(log("broken"))
    plain = Plain(log)
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            threading.Thread(target=lambda m=message: write(plain.reply(m)), daemon=True).start()
