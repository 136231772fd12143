"""HTTP requests, from the spans of the real instrumentations."""

import socket

import httpx
import pytest
import requests
from opentelemetry.instrumentation.httpx import HTTPXClientInstrumentor
from opentelemetry.instrumentation.requests import RequestsInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import SecretStr

from toolweave import tool


@pytest.fixture(params=["httpx", "async httpx", "requests"])
def send(request, host):
    """A function for a tool. Where the client allows, it is made before the check."""
    with httpx.Client(trust_env=False) as client, requests.Session() as session:
        session.trust_env = False

        def send(method: str, path: str) -> None:
            sender = client if request.param == "httpx" else session
            sender.request(method, f"http://{host}{path}")

        async def send_async(method: str, path: str) -> None:
            async with httpx.AsyncClient(trust_env=False, verify=False) as client:
                await client.request(method, f"http://{host}{path}")

        yield send_async if request.param == "async httpx" else send


def calls(*lines):
    words = map(str.split, lines)
    return [(name, {"method": method, "path": path}) for name, method, path in words]


def test_methods_tell_reads_from_writes(found, send, host):
    tools = [tool(send, name="get", reads="a:"), tool(send, name="put", writes="b:")]
    order = f"http:{host}/orders/1"
    assert found(tools, *calls("put PUT /orders/1", "get GET /orders/2")) == []
    assert found(tools, *calls("get DELETE /orders/1?key=secret")) == [("read-wrote", 1, order)]
    meeting = calls("put PUT /orders/1", "get GET /orders/1/")
    assert found(tools, *meeting) == [("overlap", 1, 2, order)]
    assert found(tools, *calls("get POST /search"), ignore="http:*/search") == []


def test_what_a_url_does_not_settle_is_said(checked, send, host):
    post = tool(send, name="post", writes="a:{method}")
    report = checked([post], *calls("post POST /orders", "post PUT /orders/1"))
    assert report.ok
    assert f"calls of post, which may overlap, touch the same part of http:{host}" in str(report)
    assert "connected to" not in str(report)
    assert not HTTPXClientInstrumentor().is_instrumented_by_opentelemetry


def test_the_applications_own_instrumentation_is_read_and_left_on(checked, host):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    @tool(reads=[])
    def notify(token: SecretStr) -> None:
        with requests.Session() as session:
            session.trust_env = False
            session.post(f"http://{host}/hooks/{token.get_secret_value()}")

    RequestsInstrumentor().instrument(tracer_provider=provider)
    try:
        report = checked([notify], ("notify", {"token": "hunter22"}))
        notify(SecretStr("later"))
    finally:
        RequestsInstrumentor().uninstrument()
    assert [one.thing for one in report.findings] == [f"http:{host}/hooks/**********"]
    assert "hunter22" not in str(report)
    assert len(exporter.get_finished_spans()) == 2


def test_a_connection_with_no_span_is_said(checked, host):
    @tool(reads=[])
    def dial() -> None:
        socket.create_connection(host.split(":")).close()

    assert checked([dial], "dial").unseen[0].startswith(f"dial connected to {host}, and no span")
