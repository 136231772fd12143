"""Documents in forms that FastAPI does not write, with requests caught before they are sent."""

import json
import sys
from datetime import date

import anyio
import httpx
import pytest

from toolweave import Call, Orchestrator
from toolweave_adapters.openapi import _schemas, load_tools

TEXT = {"type": "string"}


def document(operation, method="get", path="/x", version="3.0.3", **components):
    paths = {path: {method: {"operationId": "op", **operation}}}
    return {"openapi": version, "paths": paths, "components": components}


def with_body(schema, media_type="application/json", encoding=None, **components):
    content = {media_type: {"schema": schema, "encoding": encoding}}
    return document({"requestBody": {"required": True, "content": content}}, "post", **components)


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


class Api:
    def __init__(self):
        self.sent, self.reply = [], httpx.Response(204)
        transport = httpx.MockTransport(lambda request: self.sent.append(request) or self.reply)
        self.client = httpx.Client(base_url="http://api.test/v1", transport=transport)

    def call(self, spec, /, **arguments):
        orchestrator = Orchestrator(load_tools(spec, self.client), approve=lambda request: True)
        return orchestrator.run_sync([Call("a", "op", arguments)])[0]

    def request(self, spec, /, **arguments):
        assert (result := self.call(spec, **arguments)).ok, result.error
        return self.sent[-1]


@pytest.fixture
def api():
    return Api()


@pytest.mark.parametrize(
    ("location", "style", "explode", "expected"),
    [
        ("path", None, None, ["/a%2C", "/a,b%20c", "/R,1,G,true"]),
        ("path", "simple", True, ["/a%2C", "/a,b%20c", "/R=1,G=true"]),
        ("path", "label", False, ["/.a%2C", "/.a,b%20c", "/.R,1,G,true"]),
        ("path", "label", True, ["/.a%2C", "/.a.b%20c", "/.R=1.G=true"]),
        ("path", "matrix", False, ["/;c=a%2C", "/;c=a,b%20c", "/;c=R,1,G,true"]),
        ("path", "matrix", True, ["/;c=a%2C", "/;c=a;c=b%20c", "/;R=1;G=true"]),
        ("query", None, None, ["?c=a%2C", "?c=a&c=b%20c", "?R=1&G=true"]),
        ("query", "form", False, ["?c=a%2C", "?c=a,b%20c", "?c=R,1,G,true"]),
        ("query", "pipeDelimited", None, ["?c=a%2C", "?c=a%7Cb%20c", "?c=R%7C1%7CG%7Ctrue"]),
        ("query", "spaceDelimited", None, ["?c=a%2C", "?c=a%20b%20c", "?c=R%201%20G%20true"]),
        (
            "query",
            "deepObject",
            True,
            ["?c=a%2C", "?c%5B0%5D=a&c%5B1%5D=b%20c", "?c%5BR%5D=1&c%5BG%5D=true"],
        ),
    ],
)
def test_styles(api, location, style, explode, expected):
    parameter = {"name": "c", "in": location, "style": style, "schema": {}}
    parameter |= {} if explode is None else {"explode": explode}
    spec = document({"parameters": [parameter]}, path="/x/{c}" if location == "path" else "/x")
    values = ["a,", ["a", "b c"], {"R": 1, "G": True}]
    targets = [api.request(spec, c=value).url.raw_path.decode() for value in values]
    assert targets == [f"/v1/x{tail}" for tail in expected]


def test_parameters_are_shared_overridden_and_told_apart(api):
    own = [
        {"name": "page", "in": "query", "schema": {"type": "integer"}},
        {"name": "id", "in": "header", "schema": TEXT},
        {"name": "where", "in": "query", "content": {"application/json": {"schema": {}}}},
        {"name": "session", "in": "cookie", "schema": TEXT},
    ]
    shared = {"Page": {"name": "page", "in": "query", "required": True, "schema": {"enum": [1]}}}
    spec = document({"parameters": own}, path="/x/{id}?v=2#one", parameters=shared)
    spec["paths"]["/x/{id}?v=2#one"]["parameters"] = [{"$ref": "#/components/parameters/Page"}]
    sent = api.request(spec, id="7", id_header="h", page=5, where={"a": "b"}, session="s; admin=1")
    assert (sent.url.path, sent.headers["id"]) == ("/v1/x/7", "h")
    assert dict(sent.url.params) == {"v": "2", "page": "5", "where": '{"a":"b"}'}
    assert sent.headers["cookie"] == "session=s%3B%20admin=1"


def test_a_cookie_keeps_its_value_beside_the_clients_and_through_a_redirect():
    def serve(request):
        if request.url.path == "/x":
            return httpx.Response(307, headers={"location": "/y", "set-cookie": "seen=2"})
        return httpx.Response(200, json=sorted(request.headers["cookie"].split("; ")))

    spec = document({"parameters": [{"name": "who", "in": "cookie", "schema": TEXT}]})
    for own in ({"cookies": {"id": "7"}}, {"headers": {"Cookie": "id=7"}}):
        client = httpx.Client(base_url="http://a.test", transport=httpx.MockTransport(serve), **own)
        assert load_tools(spec, client)[0](who="a+b@c/=") == ["id=7", "seen=2", "who=a+b@c/="]


@pytest.mark.parametrize("kind", [httpx.Client, httpx.AsyncClient])
def test_a_write_that_a_303_accepted_is_not_repeated_when_its_outcome_is_out_of_reach(kind):
    sent = []

    def serve(request):
        sent.append(request.method)
        if request.method == "GET":
            raise httpx.ConnectError("refused")
        return httpx.Response(303, headers={"location": "/x/1"})

    api = Api()
    api.client = kind(base_url="http://api.test", transport=httpx.MockTransport(serve))
    error = api.call(document({}, "put")).error
    assert (sent, error.retryable) == (["PUT", "GET"], False)
    assert error.message.startswith("The request succeeded")


def test_credentials_are_the_clients_alone(api):
    api.client.params = {"token": "s3cret-s3cret"}
    api.client.headers["Authorization"] = "Bearer 0123456789"
    names = {"token": "query", "X-Key": "header", "Host": "header", "filter": "query"}
    parameters = [{"name": name, "in": location} for name, location in names.items()]
    schemes = {"key": {"type": "apiKey", "in": "header", "name": "x-key"}}
    spec = document({"parameters": parameters}, securitySchemes=schemes)
    assert list(load_tools(spec, api.client)[0].schema["properties"]) == ["filter"]
    assert api.call(spec, filter={"token": "mine"}).error.code == "invalid_arguments"
    api.reply = httpx.Response(401, text="password: too short; s3cret-s3cret, 0123456789")
    message = api.call(spec).error.message
    assert message == "HTTP 401 Unauthorized: password: too short; **********, **********"


def test_credentials_are_masked_in_cookies_in_a_quoted_address_and_under_any_name(api):
    api.client.params = {"appid": "s3cret/s3cret==", "version": "2024-01-01"}
    api.client.cookies = {"sid": "0123456789"}
    spec = document({}, securitySchemes={"key": {"type": "apiKey", "in": "query", "name": "appid"}})
    api.reply = httpx.Response(401, text="0123456789 s3cret%2Fs3cret%3D%3D 2024-01-01")
    assert api.call(spec).error.message == "HTTP 401 Unauthorized: ********** ********** 2024-01-01"


def test_schemas_of_3_0_mean_what_their_authors_meant(api):
    base = {"properties": {"id": {"type": "integer", "readOnly": True}, "xml": TEXT}}
    own = {
        "owner": {"type": "string", "nullable": True},
        "age": {"type": "integer", "minimum": 0, "exclusiveMinimum": True},
        "born": {"type": "string", "enum": [date(2024, 1, 1)]},
        "litter": {"type": "array", "items": ref("Pet")},
    }
    pet = {"allOf": [ref("Base"), {"properties": own}], "required": ["id", "age"]}
    spec = with_body(ref("Pet"), schemas={"Base": base, "Pet": pet})
    body = {"owner": None, "age": 1, "born": "2024-01-01", "xml": "x", "litter": [{"age": 2}]}
    assert json.loads(api.request(spec, body=body).content) == body
    assert api.call(spec, body={"age": 0}).error.code == "invalid_arguments"


def test_a_read_only_field_is_not_asked_for_but_a_parameter_of_its_type_is(api):
    pet = {"properties": {"id": ref("Id"), "name": TEXT}, "required": ["id", "name", "age"]}
    spec = with_body(pet, schemas={"Id": {"type": "integer", "readOnly": True}})
    spec["paths"]["/x"]["parameters"] = [{"name": "id", "in": "query", "schema": ref("Id")}]
    sent = api.request(spec, id=7, name="Rex", age=2)
    assert (sent.url.query, json.loads(sent.content)) == (b"id=7", {"name": "Rex", "age": 2})


def test_a_discriminator_admits_each_kind(api):
    kinds = {"Cat": {"properties": {"kind": TEXT}}, "Dog": {"properties": {"kind": TEXT}}}
    told = {"discriminator": {"propertyName": "kind"}}
    union = with_body({"oneOf": [ref("Cat"), ref("Dog")], **told}, schemas=kinds)
    assert api.call(union, body={"kind": "Dog"}).ok
    assert api.call(with_body(kinds["Cat"] | told), body={"kind": "Dog", "barks": True}).ok


def test_an_optional_body_may_be_left_out(api):
    spec = with_body({"properties": {"a": TEXT}, "required": ["a"]})
    spec["paths"]["/x"]["post"]["requestBody"]["required"] = False
    assert api.request(spec).content == b""
    assert api.request(spec, body={"a": "b"}).content == b'{"a": "b"}'


def test_a_body_keeps_its_media_type(api):
    sent = api.request(with_body({"properties": {"a": TEXT}}, "application/merge-patch+json"), a="")
    assert sent.headers["content-type"] == "application/merge-patch+json"
    assert api.request(with_body({"type": "object"}, "text/xml"), body="<a/>").content == b"<a/>"
    form = "application/x-www-form-urlencoded"
    spec = with_body({"properties": {"a": {}, "b": {}}}, form, {"a": {"style": "deepObject"}})
    sent = api.request(spec, a={"x": [1]}, b={"y": 2})
    assert sent.content == b"a%5Bx%5D%5B0%5D=1&b=%7B%22y%22%3A2%7D"


def test_names_descriptions_and_reply_shapes(api):
    reply = {200: {"content": {"application/json": {"schema": ref("Pet")}}}}
    pet = {"properties": {"id": TEXT, "pin": {"writeOnly": True}}}
    paths = {
        "/pets/{id}": {"get": {"summary": "Get one.", "responses": reply}, "trace": {}},
        "/a": {"get": {"operationId": "list all", "deprecated": True, "tags": ["old"]}},
        "/b": {"get": {"operationId": "list all"}},
        "x-internal": True,
    }
    spec = {"openapi": "3.1.0", "paths": paths, "components": {"schemas": {"Pet": pet}}}
    tools = load_tools(spec, api.client, prefix="zoo")
    assert {one.name: one.description for one in tools} == {
        "zoo_get_pets_id": "Get one.",
        "zoo_list_all": "Deprecated. GET /a",
        "zoo_list_all_2": "GET /b",
    }
    assert tools[0].returns["$defs"]["Pet"] == {"properties": {"id": TEXT}}
    chosen = load_tools(spec, api.client, only=["old", "get_*"])
    assert [one.name for one in chosen] == ["get_pets_id", "list_all"]
    with pytest.raises(ValueError, match="'odl' is no operation"):
        load_tools(spec, api.client, only=["odl"])


def test_what_waits_for_what(api):
    methods = ("get", "head", "put", "post", "delete")
    spec = {"openapi": "3.1.0", "paths": {"/{id}": {m: {"operationId": m} for m in methods}}}
    other = httpx.Client(base_url="http://other.test", transport=httpx.MockTransport(print))

    def waits(written, **declare):
        declare = {"*": {"confirm": False}, **declare}
        tools = load_tools(spec, api.client, declare=declare) + load_tools(spec, other, prefix="o")
        calls = [Call("", name, {"id": id}) for name, id in map(str.split, written.split(", "))]
        return sorted(Orchestrator(tools).plan(calls).graph.edges)

    assert waits("get 1, head 1, put 2, o_get 1, get 3") == [(1, 3), (2, 3), (3, 5)]
    assert waits("get 1, post 1, put 1", post={"read_only": True}) == [(1, 3), (2, 3)]
    narrow = {"get": {"reads": "pet:{id}"}, "put": {"writes": "pet:{id}"}}
    assert waits("get 1, put 2, get 2", **narrow) == [(2, 3)]
    assert waits("get 1, delete 2", **narrow) == [(1, 2)]
    with pytest.raises(ValueError, match="'nothing'"):
        load_tools(spec, api.client, declare={"get": {"reads": "pet:{nothing}"}})


def doubling(levels):
    schema = TEXT
    for _ in range(levels):
        schema = {"anyOf": [schema, schema]}
    return schema


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (with_body({"$ref": "http://api.test/v1/pet.json"}), "never fetched"),
        (with_body({"properties": {"a": {"$ref": "pet.yaml#/Pet"}}}), "never fetched"),
        (with_body(ref("Gone")), "leads nowhere"),
        (with_body(ref("A"), schemas={"A": ref("A")}), "refers to itself"),
        (with_body(doubling(60)), "more than 200,000 values"),
        (document({"parameters": [{"name": "a", "in": "body"}]}), "`in` one of"),
        (document({"servers": [{"url": "https://uploads.test"}]}), "by https://uploads.test"),
        (document({"servers": [{"url": "/{v}", "variables": {"v": {"default": 2}}}]}), "test/2;"),
        (document({"$ref": "get.yaml"}), "bundle the document"),
        (document({}, path="http://other.test/x"), "starts with a slash"),
    ],
)
def test_a_broken_operation_is_left_out_alone(api, broken, cause):
    spec = broken | {"paths": broken["paths"] | {"/fine": {"get": {}}}}
    with pytest.warns(UserWarning, match=cause):
        assert [one.name for one in load_tools(spec, api.client)] == ["get_fine"]
    assert api.sent == []


def test_no_path_of_the_document_leaves_the_base_url(api):
    assert api.request(document({}, path="//other.test/x")).url == "http://api.test/v1/other.test/x"
    assert not api.call(document({}, path="/../admin")).ok
    assert len(api.sent) == 1


YAML = """\
openapi: 3.0.3
x-shared: &query {in: query}
paths:
  /x:
    get:
      operationId: op
      parameters:
        - <<: *query
          name: on
          schema: {enum: [NO, yes, 12:30, 2024-01-01, 007, 1e3, 5, true, =, Zoë]}
"""
CHOICES = ["NO", "yes", "12:30", "2024-01-01", "007", 1000.0, 5, True, "=", "Zoë"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["api.json", "API.YML"])
def test_files_as_people_save_them(api, tmp_path, name, encoding):
    spec = document({"parameters": [{"name": "on", "in": "query", "schema": {"enum": CHOICES}}]})
    text = json.dumps(spec, indent=1, ensure_ascii=False) if name == "api.json" else YAML
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    (loaded,) = load_tools(tmp_path / name, api.client)
    assert loaded.schema["properties"]["on"]["enum"] == CHOICES


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", '{"swagger": "2.0"}', "Swagger 2.0"),
        ("a.json", '{"openapi": "4.0.0"}', "4.0.0 is not supported"),
        ("a.json", "[]", "no `openapi` field"),
        ("a.json", '{\n"openapi": ', r"a\.json cannot be read.*line 2"),
        ("a.yaml", "a: b\n c: d", r"(?s)a\.yaml cannot be read.*line 2"),
        ("a.yaml", "a: !!python/name:os.getcwd", "cannot be read"),
        pytest.param("a.yaml", "- " * 100_000, "deeper than 200", id="deep"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(api, tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=cause):
        load_tools(str(tmp_path / name), api.client)


def test_other_mistakes_are_named(api, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="not a URL"):
        load_tools("http://api.test/v1/openapi.json", api.client)
    with pytest.raises(ValueError, match="base_url"):
        load_tools(document({}), httpx.Client(transport=httpx.MockTransport(print)))
    (tmp_path / "a.yaml").write_text(YAML)
    monkeypatch.setitem(sys.modules, "yaml", None)
    with pytest.raises(ImportError, match=r"toolweave\[openapi\]"):
        load_tools(tmp_path / "a.yaml", api.client)


def ring(count, **more):
    """Each operation's body leads to every component, and the last of those has a password."""
    schemas = {
        f"C{n}": {"properties": {"n": {"type": "integer"}, "next": ref(f"C{(n + 1) % count}")}}
        for n in range(count)
    }
    schemas[f"C{count - 1}"]["properties"] |= {"pin": {**TEXT, "format": "password"}, **more}
    bodies = ({"content": {"application/json": {"schema": ref(name)}}} for name in schemas)
    paths = {f"/{n}": {"post": {"requestBody": body}} for n, body in enumerate(bodies)}
    return {"openapi": "3.1.0", "paths": paths, "components": {"schemas": schemas}}


def test_components_that_all_lead_to_each_other_are_not_copied_into_every_tool(api, monkeypatch):
    def nested(depth, innermost):
        return {"next": nested(depth - 1, innermost)} if depth else innermost

    def error_of(arguments):
        return orchestrator.run_sync([Call("a", "post_0", arguments)])[0].error

    monkeypatch.setattr(_schemas, "_MAX_COPIES", 300)
    tools = load_tools(ring(30), api.client)
    orchestrator = Orchestrator(tools, approve=lambda request: True)
    assert {len(one.schema["$defs"]) for one in tools} == {11}  # ten, and one for the rest
    assert error_of(nested(10, {"n": "x"})).code == "invalid_arguments"
    assert error_of(deep := nested(29, {"n": 1, "pin": "hunter2"})) is None
    assert json.loads(api.sent[-1].content) == deep
    assert "hunter2" not in repr(anyio.run(orchestrator.journal.audit))
    assert len(load_tools(ring(30), api.client, only=["post_0"])[0].schema["$defs"]) == 30
    negated = ring(30, other={"not": ref("C0")})
    assert len(load_tools(negated, api.client)[0].schema["$defs"]) == 30


def test_a_secret_of_several_words_in_a_header_is_masked_whole(api):
    spec = document({"parameters": [{"name": "X-Password", "in": "header", "schema": TEXT}]})
    api.reply = httpx.Response(401, text="not correct horse batteries")
    error = api.call(spec, **{"X-Password": "correct horse batteries"}).error
    assert error.message == "HTTP 401 Unauthorized: not **********"
