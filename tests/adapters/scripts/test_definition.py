from typing import Annotated, Literal

from pydantic import BaseModel, Field

from toolweave import tool
from toolweave_adapters.scripts import definition


class Order(BaseModel):
    id: int
    status: Literal["open", "paid"]
    lines: list[tuple[str, float]]
    parent: "Order | None"


class Filter(BaseModel):
    since: str = Field("", description="An ISO date.")


def get_order(id: Annotated[int, Field(ge=1)]) -> Order:
    """Look an order up.

    Args:
        id: From the receipt.
    """


def search(where: Filter, limit: int = 10) -> list[Order]: ...


def stubs(*tools):
    text = definition(tools).schema["properties"]["code"]["description"]
    return text.partition("\n\n")[2]


def test_stubs_have_types_defaults_descriptions_and_return_shapes():
    assert stubs(tool(search)).startswith(
        "def search(where: {since?: str (An ISO date.)}, limit: int = 10) -> list[{id: int, "
        "status: 'open'|'paid', lines: list[[str, float]], parent: dict|None}]: ..."
    )
    assert '"""Look an order up.\n  id: From the receipt.; minimum 1"""' in stubs(tool(get_order))


def test_a_shape_that_is_used_twice_is_written_once():
    text = stubs(tool(get_order), tool(get_order, name="cancel"))
    assert text.count("-> Order:") == 2
    assert text.count("lines:") == 1


def test_definitions_that_double_at_each_level_stay_short():
    refer = [{"$ref": f"#/$defs/d{n}"} for n in range(41)]
    levels = {f"d{n}": {"properties": {"a": refer[n + 1], "b": refer[n + 1]}} for n in range(40)}
    returns = {**refer[0], "$defs": {**levels, "d40": {"type": "string"}}}
    assert len(stubs(tool(search, returns=returns))) < 2000


def test_the_lesson_fits_every_provider_and_says_what_is_on():
    full, bare = definition([], final_answer=True), definition([], persistent=False)
    assert len(full.description) < 1024
    assert "final_answer(text)" in full.description
    assert "final_answer" not in bare.description
    assert "do not carry over" in bare.description
