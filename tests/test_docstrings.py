"""Every public name has a docstring that describes its parameters, and is in the API reference."""

import re
from pathlib import Path

import griffe
import pytest

ROOT = Path(__file__).parent.parent
LOADER = griffe.GriffeLoader(search_paths=[ROOT / "orchestrator", ROOT / "adapters"])
CORE, ADAPTERS = LOADER.load("toolweave"), LOADER.load("toolweave_adapters")
MODULES = [CORE, ADAPTERS, *(m for m in ADAPTERS.modules.values() if not m.name.startswith("_"))]

# Applications are handed these, and never construct them.
HANDED_OUT = {"Batch", "BatchWorkflow", "OpenBatch", "Plan", "Results", "Submission", "TurnBatch"}
# The parameters of their methods are a framework's, which calls them and documents them.
CALLED_BY_A_FRAMEWORK = {"BatchWorkflow", "ToolNode", "Toolweave", "ToolweaveMiddleware"}


def docstring(member):
    """Its own, or that of the method which it overrides."""
    bases = member.parent.mro() if member.parent.is_class else []
    for candidate in [
        member,
        *(base[member.name] for base in bases if member.name in base.members),
    ]:
        if candidate.docstring:
            return candidate.docstring.value
    return ""


def undescribed(function, text):
    """The parameters that have no entry in the text, and do not stand in it as code."""
    return [
        name
        for name in (parameter.name for parameter in function.parameters)
        if not re.match(r"self$|cls$|_", name)
        and not re.search(rf"^ +\**{name}:|`\**{name}\b|\b{name}`", text, re.MULTILINE)
    ]


def gaps(member):
    text = docstring(member)
    if not text:
        yield f"{member.path} has no docstring"
    if member.docstring:  # The site logs a malformed section, and is built all the same.
        member.docstring.parse("google", warn_missing_types=False, warn_unknown_params=False)
    missing = []
    if member.is_class:
        if "__init__" in member.members and member.name not in HANDED_OUT:
            names = undescribed(member["__init__"], text + docstring(member["__init__"]))
            missing = [n for n in names if n not in member.members or not member[n].docstring]
        for name, inner in member.members.items():
            if (inner.is_function or "property" in inner.labels) and not name.startswith("_"):
                yield from gaps(inner)
    elif member.is_function and member.parent.name not in CALLED_BY_A_FRAMEWORK:
        # "`run`, for code that is not async" takes the parameters of `run`.
        if original := re.match(r"`(\w+)`, ", text):
            text += "\n" + docstring(member.parent[original[1]])
        missing = undescribed(member, text)
    if missing:
        yield f"{member.path} does not describe {', '.join(missing)}"


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.path)
def test_public_names_are_described(module, caplog):
    assert module.docstring and module.exports
    members = [module[name] for name in module.exports]
    targets = [member.final_target if member.is_alias else member for member in members]
    assert [gap for target in targets for gap in gaps(target)] == []
    assert caplog.messages == []


def test_the_reference_has_every_public_module():
    pages = "".join(page.read_text("utf-8") for page in (ROOT / "docs" / "api").glob("*.md"))
    shown = re.findall(r"^::: (\S+)", pages, re.MULTILINE)
    assert {module.path for module in MODULES} <= set(shown)
