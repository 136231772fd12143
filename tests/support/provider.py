"""A loopback server that speaks a provider's HTTP API, and refuses what that provider would."""

import json
import struct
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.request_rules import check_request, history_in, stored_items
from support.wires import ANTHROPIC, BEDROCK, CHAT, GEMINI, RESPONSES, every


def frame(event):
    """One message of AWS's binary event stream."""
    ((kind, body),) = event.items()
    fields = {":message-type": "event", ":event-type": kind, ":content-type": "application/json"}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack("!BH", 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    payload = json.dumps(body).encode()
    prelude = struct.pack("!II", 16 + len(headers) + len(payload), len(headers))
    message = prelude + struct.pack("!I", zlib.crc32(prelude)) + headers + payload
    return message + struct.pack("!I", zlib.crc32(message))


def server_sent(event):
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def streamed(wire, body, turn, response):
    if wire in (RESPONSES, ANTHROPIC):
        yield from wire.events(response, every(5))
        return
    yield from wire.stream(*turn, split=every(5))
    if wire is BEDROCK:
        yield {"metadata": {"usage": response["usage"]}}
    elif body.get("stream_options", {}).get("include_usage"):
        yield wire.chunk({}) | {"choices": [], "usage": response["usage"]}


@contextmanager
def provider(wire, model, drop=0, edit=None):
    """`model` is given the exchanges so far, and returns the calls to make or the answer.

    `edit` is given each response and its number from 1, and may change it before it is sent.
    The connection closes `drop` bytes before the end of each response.
    """

    exchanged = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append(body)
            try:
                check_request(wire, body, exchanged)
                reply = model(wire.check([*stored_items(body, exchanged), *history_in(body)]))
            except (AssertionError, KeyError) as error:
                message = {"message": f"invalid request: {error!r}"}
                return self.send(400, "application/json", json.dumps({"error": message}).encode())
            turn = ([], reply) if isinstance(reply, str) else (reply, "Checking.")
            response = wire.whole(*turn)
            exchanged.append((body, response))
            for item in (response, *response["output"]) if wire is RESPONSES else ():
                item["id"] += f"_{len(exchanged)}"
            if edit is not None:
                edit(response, len(exchanged))
            if not body.get("stream") and "stream" not in self.path.lower():
                return self.send(200, "application/json", json.dumps(response).encode())
            encode = frame if wire is BEDROCK else server_sent
            events = b"".join(map(encode, streamed(wire, body, turn, response)))
            kind = "application/vnd.amazon.eventstream" if wire is BEDROCK else "text/event-stream"
            self.send(200, kind, events + (b"data: [DONE]\n\n" if wire is CHAT else b""))

        def send(self, status, kind, data):
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data[: len(data) - drop])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


def client_for(wire, url, sync):
    """The provider's own client, and the arguments that each of its requests needs."""
    settings = {"base_url": url, "api_key": "test", "max_retries": 0}
    if wire in (CHAT, RESPONSES):
        import openai

        return (openai.OpenAI if sync else openai.AsyncOpenAI)(**settings), {"model": "m"}
    if wire is ANTHROPIC:
        import anthropic

        client = (anthropic.Anthropic if sync else anthropic.AsyncAnthropic)(**settings)
        return client, {"model": "m", "max_tokens": 1000}
    if wire is GEMINI:
        from google import genai

        client = genai.Client(vertexai=False, api_key="test", http_options={"base_url": url})
        config = genai.types.GenerateContentConfig(system_instruction="Be brief.")
        KEPT.append(client)  # collected, it would close the connections of `aio`
        return client if sync else client.aio, {"model": "m", "config": config}
    import boto3

    keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
    client = boto3.client("bedrock-runtime", "us-east-1", endpoint_url=url, **keys)
    return client, {"modelId": "m"}


KEPT = []
