"""Real clients' exceptions, from a server on loopback."""

import asyncio
import json
import socket
import subprocess
import threading
import urllib.error
import urllib.request
from concurrent.futures.process import BrokenProcessPool
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import httpx
import openai
import pytest
import requests
import urllib3

from toolweave import Call, Orchestrator, ToolError, tool
from toolweave._base.client_errors import Verdict, judge

PERMANENT, TRANSIENT, NO_REPLY = Verdict(), Verdict(True), Verdict(True, True)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        status, headers, body = self.server.reply
        if status == "drop":
            return
        data = json.dumps(body).encode()
        self.send_response(200 if status in ("cut", "stall") else status)
        length = len(data) + 99 * (status in ("cut", "stall"))
        for name, value in {"content-length": length, **headers}.items():
            self.send_header(name, value)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(data)
        if status == "stall":
            self.rfile.read(1)  # until the client gives up

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def replying():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, socket.socket() as unused:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        unused.bind(("127.0.0.1", 0))

        def url(status, body=None, **headers):
            server.reply = status, {k.replace("_", "-"): v for k, v in headers.items()}, body or {}
            listener = unused if status == "refuse" else server.socket
            return f"http://127.0.0.1:{listener.getsockname()[1]}"

        yield url
        server.shutdown()


def with_aiohttp(url, seconds):
    async def post():
        timeout = aiohttp.ClientTimeout(seconds)
        async with aiohttp.request("POST", url, timeout=timeout, raise_for_status=True) as response:
            await response.read()

    asyncio.run(post())


def with_openai(url, seconds=30):
    openai.OpenAI(base_url=url, api_key="x", max_retries=0, timeout=seconds).models.list()


def with_boto(url, seconds=30):
    import boto3
    from botocore.config import Config

    config = Config(retries={"total_max_attempts": 1}, read_timeout=seconds)
    keys = {"aws_access_key_id": "x", "aws_secret_access_key": "x", "region_name": "us-east-1"}
    boto3.client("dynamodb", endpoint_url=url, config=config, **keys).list_tables()


CLIENTS = {
    "urllib": lambda url, seconds: urllib.request.urlopen(url, b"", seconds).read(),
    "httpx": lambda url, seconds: httpx.post(url, timeout=seconds).raise_for_status(),
    "requests": lambda url, seconds: requests.post(url, timeout=seconds).raise_for_status(),
    "urllib3": lambda url, seconds: urllib3.request("POST", url, timeout=seconds, retries=0),
    "aiohttp": with_aiohttp,
    "openai": with_openai,
    "botocore": with_boto,
}


def verdict(send, *arguments):
    with pytest.raises(Exception) as raised:
        send(*arguments)
    return judge(raised.value)


@pytest.mark.parametrize("client", CLIENTS)
def test_a_lost_reply_is_told_from_a_request_that_never_left(replying, client):
    assert verdict(CLIENTS[client], replying("refuse"), 30) == TRANSIENT
    assert verdict(CLIENTS[client], replying("drop"), 30) == NO_REPLY
    assert verdict(CLIENTS[client], replying("cut"), 30) == NO_REPLY
    assert verdict(CLIENTS[client], replying("stall"), 0.1) == NO_REPLY


@pytest.mark.parametrize("client", ["urllib", "httpx", "requests", "aiohttp"])
def test_statuses(replying, client):
    def of(status, **headers):
        return verdict(CLIENTS[client], replying(status, **headers), 30)

    assert [of(404), of(403), of(501), of(503), of(504)] == [*[PERMANENT] * 3, TRANSIENT, NO_REPLY]
    assert of(429, Retry_After="3") == of(403, retry_after="3") == Verdict(True, False, 3)


def test_each_services_own_signals(replying):
    from google import genai

    def with_genai(url):
        options = {"base_url": url, "retry_options": {"attempts": 1}}
        with genai.Client(api_key="x", http_options=options) as client:
            client.models.generate_content(model="m", contents="x")

    assert verdict(with_openai, replying(429, retry_after_ms="1500")).retry_after == 1.5
    assert verdict(with_openai, replying(409)) == TRANSIENT
    assert verdict(with_openai, replying(500, x_should_retry="false")) == PERMANENT
    out_of_money = {"error": {"code": "insufficient_quota"}}
    assert verdict(with_openai, replying(429, out_of_money)) == PERMANENT
    assert verdict(with_boto, replying(400, {"__type": "ThrottlingException"})) == TRANSIENT
    assert verdict(with_boto, replying(400, {"__type": "ValidationException"})) == PERMANENT
    retry_info = {"error": {"code": 429, "details": [{"retryDelay": "30s"}]}}
    assert verdict(with_genai, replying(429, retry_info)).retry_after == 30


def caused(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (urllib.error.URLError(socket.gaierror(socket.EAI_AGAIN, "")), TRANSIENT),
        (urllib.error.URLError(socket.gaierror(socket.EAI_NONAME, "")), PERMANENT),
        (urllib.error.URLError("unknown url type"), PERMANENT),
        (subprocess.TimeoutExpired("git", 1), NO_REPLY),
        (BrokenProcessPool(), Verdict(False, True)),
        (httpx.LocalProtocolError(""), PERMANENT),
        (caused(RuntimeError(), TimeoutError()), Verdict(False, True)),
        (ExceptionGroup("", [ValueError(), TimeoutError()]), Verdict(False, True)),
        (ValueError(), PERMANENT),
    ],
)
def test_other_failures(error, expected):
    assert judge(error) == expected


def answer(error):
    def pay():
        raise error

    paying = Orchestrator([tool(pay, writes="k", confirm=False)])
    return paying.run_sync([Call("a", "pay")])[0].error


def test_a_write_without_a_reply_may_have_happened():
    assert answer(ConnectionResetError()).code == "outcome_unknown"
    assert answer(ToolError("No answer.", outcome_unknown=True)).code == "outcome_unknown"
    assert answer(ConnectionRefusedError()).code == "tool_error"


def test_a_tools_own_words_are_whole_and_other_text_is_masked_at_both_ends():
    text = "token = lexer.next()\n" + "line\n" * 10_000 + "FAILED password=hunter2"
    assert answer(ToolError(text)).message == text
    masked = answer(RuntimeError(text)).message
    assert masked.startswith("RuntimeError: token = **********")
    assert masked.endswith("FAILED password=**********")
    assert len(masked) < 2100
