import subprocess
import sys

import pytest

from toolweave.lowlevel import engine_of
from toolweave_harness.files import InputError
from toolweave_harness.loading import load_orchestrator

HEAD = "from toolweave import Orchestrator, tool\ndef plain(): ...\none = tool(plain, name='one')\n"
APP = HEAD + "several = [one, plain]\nclass Box: inner = Orchestrator([plain])\nnumber = 3\n"


@pytest.mark.parametrize(
    ("spec", "names"),
    [
        ("my_app", ["one"]),
        ("my_app.py", ["one"]),
        ("my_app:one", ["one"]),
        ("my_app:plain", ["plain"]),
        ("./my_app.py:several", ["one", "plain"]),
        ("my_app:Box.inner", ["plain"]),
    ],
)
def test_what_a_name_can_be(folder, spec, names):
    (folder / "my_app.py").write_text(APP)
    assert list(load_orchestrator(spec).tools) == names


def test_a_modules_orchestrator_is_preferred_to_its_bare_tools(folder):
    (folder / "my_app.py").write_text(HEAD + "guarded = Orchestrator([one], read_only=True)")
    assert engine_of(load_orchestrator("my_app")).config.read_only


def test_a_path_into_a_package_keeps_its_relative_imports(folder):
    package = folder / "src" / "my_package"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("")
    (package / "base.py").write_text(HEAD)
    (package / "tools.py").write_text("from .base import one")
    assert list(load_orchestrator("src/my_package/tools.py").tools) == ["one"]


@pytest.mark.parametrize(
    ("source", "spec", "cause"),
    [
        (APP, "absent:tools", "no module 'absent'"),
        (APP, "absent.py:tools", "absent.py: no such file"),
        (APP, ":tools", "names no module"),
        (APP, "my_app:sevral", "did you mean 'several'"),
        (APP, "my_app:number", "of type int"),
        (APP, "my_app:Box", "of type type"),
        (HEAD + "twice = [plain, tool(plain)]", "my_app:twice", "two tools are named 'plain'"),
        (HEAD + "a, b = Orchestrator(), Orchestrator()", "my_app", "my_app:a or my_app:b"),
        ("def plain(): ...", "my_app", "no orchestrator and no @tool function"),
        ("\nimport absent", "my_app", "line 2: importing my_app raised ModuleNotFoundError"),
        ("\ndef (", "my_app", "my_app.py, line 2: importing my_app raised SyntaxError"),
        ("raise SystemExit(0)", "my_app", "raised SystemExit"),
    ],
)
def test_a_mistake_names_its_cause(folder, source, spec, cause):
    (folder / "my_app.py").write_text(source)
    with pytest.raises(InputError) as raised:
        load_orchestrator(spec)
    assert cause in str(raised.value)


def test_a_file_is_not_mistaken_for_a_loaded_module_of_its_name(folder):
    (folder / "json.py").write_text(HEAD)
    with pytest.raises(InputError, match="another module is already named 'json'"):
        load_orchestrator("json.py")


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "toolweave_harness", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and "demo" in done.stdout
    assert not imported & {"pydantic", "networkx", "opentelemetry", "matplotlib", "mcp", "anyio"}
