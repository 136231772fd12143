"""Tools made from a FastAPI application's own description, calling it on loopback."""

import asyncio
import socket
import threading
from typing import Annotated

import httpx
import pytest
import uvicorn
from fastapi import (
    Body,
    Cookie,
    FastAPI,
    Form,
    Header,
    HTTPException,
    Query,
    Request,
    Response,
    UploadFile,
)
from fastapi.responses import PlainTextResponse, RedirectResponse, StreamingResponse
from pydantic import BaseModel, SecretStr

from toolweave import Call, Orchestrator
from toolweave_adapters import OpenAIChat
from toolweave_adapters.openapi import load_tools

pytestmark = pytest.mark.anyio

api = FastAPI(generate_unique_id_function=lambda route: route.name)
stock, seen = {}, []


class Item(BaseModel):
    name: str
    count: int = 1
    note: str | None = "none"
    parts: list["Item"] = []


class Change(BaseModel):
    count: int = 0
    note: str | None = "none"


class Login(BaseModel):
    user: str
    password: SecretStr


@api.get("/items/all")
def list_items() -> list[Item]:
    return list(stock.values())


@api.get("/items/{name}")
def get_item(name: str) -> Item:
    if name not in stock:
        raise HTTPException(404, f"No item is called {name}.")
    return stock[name]


@api.get("/items/{name}/cost")
def get_cost(name: str) -> int:
    return 99


@api.post("/items", status_code=201)
async def add_item(item: Item) -> Item:
    await asyncio.sleep(0.02)
    stock[item.name] = item
    return item


@api.patch("/items/{name}")
def change_item(name: str, change: Change) -> dict:
    return change.model_dump(exclude_unset=True)


@api.put("/items/{name}")
def replace_item(name: str, item: Item) -> list[str]:
    return [name, item.name]


@api.delete("/items/{name}", status_code=204)
def remove_item(name: str) -> None:
    del stock[name]


@api.get("/files/{path:path}")
def read_file(path: str) -> str:
    return path


@api.get("/search")
def search(
    request: Request,
    text: str,
    tag: Annotated[list[str], Query()] = (),
    exact: bool | None = None,
    x_locale: Annotated[str, Header()] = "",
    x_tenant: Annotated[str, Header()] = "",
    theme: Annotated[str, Cookie()] = "",
) -> list:
    return [text, tag, exact, x_locale, x_tenant, theme, request.query_params.get("key")]


@api.post("/sum")
def add_up(numbers: Annotated[list[int], Body()]) -> int:
    return sum(numbers)


@api.post("/login")
def log_in(login: Login) -> bool:
    return login.password.get_secret_value() == "correct horse"


@api.post("/form")
def send_form(name: Annotated[str, Form()], sizes: Annotated[list[int], Form()]) -> list:
    return [name, sizes]


@api.post("/upload")
async def upload(file: UploadFile, title: Annotated[str, Form()]) -> list[str]:
    return [title, (await file.read()).decode()]


@api.get("/label")
def get_label(kind: str):
    return Response(b"\x89PNG", media_type=kind) if "/" in kind else PlainTextResponse("Zoë")


@api.get("/endless")
def endless():
    return StreamingResponse(iter([b"x" * 1000] * 10_000), media_type="text/plain")


def busy_once():
    if len(seen) == 1:
        raise HTTPException(503, "Busy.", {"Retry-After": "0"})


def redirect(to: str, status: int):
    return RedirectResponse(to, status)


for method in ("get", "post", "put", "delete"):
    getattr(api, method)("/busy", name=f"{method}_busy")(busy_once)
    getattr(api, method)("/redirect", name=f"{method}_redirect")(redirect)

site = FastAPI()
site.mount("/v1", api)


async def logged(scope, receive, send):
    seen.append(f"{scope['method']} {scope['raw_path'].decode()}")
    await site(scope, receive, send)


@pytest.fixture(scope="module")
def base_url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(logged, lifespan="off", log_config=None, ws="none"))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        server.should_exit = True
        thread.join()


@pytest.fixture(params=[httpx.AsyncClient, httpx.Client])
async def client(request, base_url):
    stock.clear()
    seen.clear()
    client = request.param(
        base_url=base_url,
        headers={"X-Tenant": "ours"},
        params={"key": "k1"},
        follow_redirects=True,
        trust_env=False,
        verify=False,  # there is no TLS here, and loading the authorities takes most of a test
    )
    yield client
    await client.aclose() if request.param is httpx.AsyncClient else client.close()


@pytest.fixture
def shop(client):
    tools = load_tools(api.openapi(), client, max_reply_size=50_000)
    return Orchestrator(tools, approve=lambda request: True)


@pytest.fixture
def call(shop):
    async def one(tool, /, **arguments):
        return (await shop.run([Call("a", tool, arguments)]))[0]

    return one


async def test_a_batch_means_what_it_would_in_order(shop):
    added, got, listed, removed, gone = await shop.run(
        [
            Call("a", "add_item", {"name": "bolt", "count": "3", "parts": [{"name": "nut"}]}),
            Call("b", "get_item", {"name": "bolt"}),
            Call("c", "list_items"),
            Call("d", "remove_item", {"name": "{{call:3[0].name}}"}),
            Call("e", "get_item", {"name": "bolt"}),
        ]
    )
    assert (got.value["count"], got.value["parts"][0]["name"]) == (3, "nut")
    assert listed.value == [added.value] and added.untrusted == ("add_item",)
    assert removed.ok and removed.value is None
    assert gone.error.message == 'HTTP 404 Not Found: {"detail":"No item is called bolt."}'


async def test_the_model_reads_an_error_body_as_untrusted(shop):
    function = {"name": "get_item", "arguments": '{"name": "ghost"}'}
    message = {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]}
    answer = (await OpenAIChat(shop).run(message)).messages[-1]["content"]
    assert "No item is called ghost." in answer and "untrusted" in answer


async def test_parameters_arrive_as_written_beside_the_clients_own(call):
    given = {"text": "a&b=c #é+", "tag": ["x,y", "z"], "exact": False, "x-locale": "nb NO"}
    found = await call("search", **given, theme="dark")
    assert found.value == ["a&b=c #é+", ["x,y", "z"], False, "nb NO", "ours", "dark", "k1"]
    assert (await call("search", text="", exact=None)).value == ["", [], None, "", "ours", "", "k1"]


@pytest.mark.parametrize("given", [{"x-tenant": "theirs"}, {"x-locale": "en\r\nX-Tenant: theirs"}])
async def test_the_model_cannot_replace_the_clients_header(call, given):
    assert (await call("search", text="", **given)).error.code == "invalid_arguments"
    assert seen == []


async def test_bodies_of_every_kind_arrive(call):
    assert (await call("add_up", body=[1, 2])).value == 3
    assert (await call("replace_item", name="a", body={"name": "b"})).value == ["a", "b"]
    assert (await call("send_form", name="é&=+", sizes=[1, 2])).value == ["é&=+", [1, 2]]
    assert (await call("upload", file="one\r\ntwo", title="é")).value == ["é", "one\r\ntwo"]


async def test_a_field_that_is_left_out_is_not_sent_and_a_null_is(call):
    assert (await call("change_item", name="a")).value == {}
    assert (await call("change_item", name="a", note=None)).value == {"note": None}


async def test_a_password_is_sent_and_not_recorded(shop, call):
    assert (await call("log_in", user="ann", password="correct horse")).value is True
    records = await shop.journal.audit()
    assert records[-1]["resolved"]["user"] == "ann" and "horse" not in str(records)


@pytest.mark.parametrize("name", ["a b", "é?x=1#y", "100%", "%2e%2e", "a.b", "...", "x;y"])
async def test_a_value_stays_in_its_segment(call, name):
    stock[name] = Item(name=name)
    assert (await call("get_item", name=name)).value["name"] == name


@pytest.mark.parametrize(
    "name", ["", "/", ".", "..", "../search", "..\\search", "a/../b", "a/cost", "a/cost/", "all"]
)
async def test_a_value_that_would_reach_another_operation_is_not_sent(call, name):
    assert (await call("get_item", name=name)).error.code == "invalid_arguments"
    assert seen == []


async def test_a_slash_that_leads_nowhere_else_is_sent_encoded(call):
    assert (await call("read_file", path="src/a.py")).value == "src/a.py"
    assert seen == ["GET /v1/files/src%2Fa.py"]


async def test_a_redirect_is_followed_only_within_the_api(call, base_url):
    assert (await call("get_redirect", to="/v1/items/all", status=302)).value == []
    other_host = base_url.replace("127.0.0.1", "localhost")
    for outside in ("/admin", "/v10", "/v1/%2e%2e/admin", f"{other_host}/items/all?sig=s3cret"):
        seen.clear()
        error = (await call("get_redirect", to=outside, status=307)).error
        assert "outside the API" in error.message and "s3cret" not in error.message
        assert seen == ["GET /v1/redirect"]


async def test_a_redirected_write_is_reported_as_what_it_was(call):
    assert (await call("post_redirect", to="/v1/items/all", status=303)).value == []
    unknown = await call("post_redirect", to="/v1/items/all", status=302)
    assert unknown.error.code == "outcome_unknown"
    done = await call("put_redirect", to="/v1/items/ghost", status=303)
    assert done.error.message.startswith("The request succeeded") and not done.error.retryable


@pytest.mark.parametrize(("method", "sent"), [("get", 2), ("put", 2), ("delete", 2), ("post", 1)])
async def test_only_what_is_safe_to_repeat_is_retried(call, method, sent):
    assert (await call(f"{method}_busy")).ok is (sent == 2)
    assert len(seen) == sent


async def test_replies_that_are_not_json(call):
    assert (await call("get_label", kind="text")).value == "Zoë"
    (picture,) = (await call("get_label", kind="image/png")).media
    assert (picture.data, picture.media_type) == (b"\x89PNG", "image/png")
    assert (await call("endless")).error.code == "too_large"
