import enum
import json
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field
from typer.testing import CliRunner

from toolweave import tool
from toolweave_harness.cli.main import app
from toolweave_harness.lint import review

GOOD = "Look up the delivery details, to answer a customer."


def defined(name="get_order", description=GOOD, **properties):
    schema = {
        "properties": {
            key: {"type": "string", "description": each} if isinstance(each, str) else each
            for key, each in properties.items()
        }
    }
    return tool(lambda **_: None, name=name, description=description, schema=schema, reads=[])


def found(*tools, **options):
    return [(each.rule, each.parameter) for each in review(tools, **options)]


@pytest.mark.parametrize(
    ("bad", "rule", "parameter"),
    [
        (defined("process"), "vague-name", None),
        (defined("getData2"), "vague-name", None),
        (defined(description=" "), "missing-description", None),
        (defined(description="Gets the orders."), "thin-description", None),
        (defined(order_id=""), "undescribed-parameter", "order_id"),
        (defined(status="Which to list."), "wants-enum", "status"),
        (defined(speed="Either standard or express."), "wants-enum", "speed"),
        (defined(scale="'celsius' or 'fahrenheit'"), "wants-enum", "scale"),
        (defined(command="What to run."), "do-anything", "command"),
        (defined("run_python", code="The program."), "do-anything", "code"),
        (defined(query="A SQL statement."), "do-anything", "query"),
        (defined("fetch_page", url="The page."), "do-anything", "url"),
    ],
)
def test_a_fault_gives_one_finding(bad, rule, parameter):
    assert found(bad) == [(rule, parameter)]


@pytest.mark.parametrize(
    "good",
    [
        defined(description="注文の配送状況を調べます"),
        defined("t_test"),
        defined(code="The discount code."),
        defined("run_report", zip_code="Where the stores are."),
        defined("search_orders", query="Words to look for."),
        defined("save_bookmark", url="The page."),
        defined(city="A city, such as 'Oslo' or 'Rome'."),
        defined(status={"type": "string", "enum": ["open"], "description": "Which to list."}),
        defined("fetch_page", url={"type": "string", "pattern": "^/", "description": "The page."}),
    ],
)
def test_a_look_alike_gives_none(good):
    assert found(good) == []


class Size(enum.Enum):
    """How large the box is."""

    SMALL = "small"


class Part(BaseModel):
    priority: str | None = Field(description="How soon it is needed.")
    parts: list["Part"]
    note: str


def test_type_hints_are_followed_into_recursive_models():
    def order_parts(
        part: Part,
        size: Size,
        mode: Literal["air"],
        count: Annotated[int, Field(description="Boxes")],
    ):
        """Ask the warehouse to send spares.

        Args:
            mode: How it travels.
        """

    assert found(tool(order_parts)) == [
        ("wants-enum", "part.priority"),
        ("undescribed-parameter", "part.note"),
        ("undeclared-effects", None),
    ]


def declared(name, **options):
    described = {"type": "integer", "description": "Which one."}
    schema = {"properties": dict.fromkeys(["order_id", "status", "path"], described)}
    return tool(lambda **_: None, name=name, description=GOOD, schema=schema, **options)


@pytest.mark.parametrize(
    ("name", "options", "flagged"),
    [
        ("delete_order", {"reads": "order:{order_id}"}, True),
        ("shop_sendInvoice", {"read_only": True}, True),
        ("get_or_create_order", {"reads": "order:"}, True),
        ("update_status", {"reads": "order:"}, True),
        ("delete_order", {"writes": "order:"}, False),
        ("delete_order", {"writes": "order:", "read_only": lambda status: status == 0}, False),
        ("get_refund", {"reads": "order:"}, False),
        ("refund_policy", {"reads": "policy:"}, False),
        ("can_cancel_order", {"reads": "order:"}, False),
        ("remove_duplicates", {"reads": []}, False),
    ],
)
def test_a_write_declared_as_a_read(name, options, flagged):
    assert found(declared(name, **options)) == [("write-declared-as-read", None)] * flagged


@pytest.mark.parametrize(
    ("key", "parameter"),
    [
        ("order:order_id", "order_id"),
        ("order:{caller.tenant}/order_id", "order_id"),
        ("order:$order_id", "order_id"),
        ("order:{{order_id}}", "order_id"),
        ("file:path", "path"),
        ("order:caller.id", "caller.id"),
        ("order:{order_id}/status", None),
        ("order:order_id:{order_id}", None),
        ("shop:status", None),
        ("status:", None),
    ],
)
def test_a_parameter_without_braces(key, parameter):
    expected = [("missing-braces", parameter)] if parameter else []
    assert found(declared("set_shop_status", writes=key)) == expected


@pytest.mark.parametrize(
    ("usual", "other", "flagged"),
    [
        ("order:{order_id}", "orders:", True),
        ("db:shop/category", "db:shop/categories/{order_id}", True),
        ("order:{order_id}", "order-{order_id}", True),
        ("line_item:", "line-item:", True),
        ("customer:", "cusotmer:", True),
        ("order:", "Order:{order_id}", False),
        ("order:", ["orders:", "order:{order_id}"], False),
        ("order:", "border:", False),
        ("shard1:", "shard2:", False),
        ("shop:order", "depot:orders", False),
        ("file:log", "file:logs", False),
    ],
)
def test_keys_that_were_meant_to_be_one(usual, other, flagged):
    tools = [declared("list_orders", reads=other)]
    tools += [declared(name, writes=usual) for name in ("ship_order", "cancel_order")]
    findings = [(one.rule, one.tool) for one in review(tools)]
    assert findings == [("similar-keys", "list_orders")] * flagged


def test_too_many_tools():
    tools = [defined(f"get_order_{n}") for n in range(21)]
    assert found(*tools) == [("too-many-tools", None)]
    assert found(*tools[1:]) == found(*tools, max_tools=21) == []


def test_a_sandbox_excuses_a_shell_but_a_worker_does_not(program):
    from subprocess import getoutput

    from toolweave_adapters.sandbox import Sandbox, Workers

    program("bwrap")
    for runner, flagged in ((Sandbox(), False), (Workers(), True)):
        shell = tool(getoutput, schema={"properties": {"cmd": {"type": "string"}}}, sandbox=runner)
        assert (("do-anything", "cmd") in found(shell)) == flagged


@pytest.fixture
def lint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "linted.py").write_text(
        "from toolweave import tool\n"
        "print('importing')\n"
        "tools = [tool(lambda: 1, name='[red]order\\x1b[2J', reads=[])]\n"
    )
    return lambda *words: CliRunner().invoke(app, ["lint", *words], catch_exceptions=False)


def test_findings_fail_the_command_and_say_how_to_fix(lint):
    [finding] = json.loads(lint("linted:tools", "--json").stdout)["findings"]
    done = lint("linted:tools")
    assert done.exit_code == 1
    assert finding["fix"] in " ".join(done.stdout.split())
    assert "[red]order" in done.stdout
    assert "\x1b" not in done.stdout


@pytest.mark.parametrize(
    ("ignore", "status"),
    [
        ("missing-description", 0),
        ("missing-description:[red]order\x1b[2J", 0),
        ("vague-name", 1),
        ("missing-description:other", 2),
        ("misspelt", 2),
    ],
)
def test_ignoring(lint, ignore, status):
    assert lint("linted:tools", "--ignore", ignore).exit_code == status


def test_tools_that_cannot_be_loaded(lint):
    assert lint("linted:nothing").exit_code == 2
