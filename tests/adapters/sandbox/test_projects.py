"""Whole projects, started as their authors would start them."""

import json
import subprocess
import sys
import textwrap
import time
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("bwrap")

TOOLS = """
import os
from pathlib import Path
from pydantic import BaseModel
from toolweave import Call, Orchestrator, tool
from toolweave_adapters.sandbox import Sandbox

class Look(BaseModel):
    folder: str

@tool(reads=[], sandbox=Sandbox())
def look(at: Look) -> list:
    from shop.parts.prices import VAT
    return [VAT, [path.name for path in Path(at.folder).rglob("*") if path.is_file()]]

def main():
    call = Call("", "look", {"at": {"folder": str(Path(__file__).parent)}})
    [result] = Orchestrator([look]).run_sync([call])
    print(result.json if result.ok else result.error)
"""
GUARD = 'if __name__ == "__main__":\n    main()\n'


def lay_out(folder, files):
    files = {
        ".env": "KEY=1",
        "shop/.env": "KEY=2",
        "shop/__init__.py": "",
        "shop/settings.py": "KEY = 3",
        "shop/parts/prices.py": "from ..rates import VAT",
        "shop/rates.py": "VAT = 20",
    } | files
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def python(folder, *arguments, executable=sys.executable):
    return subprocess.run([executable, *arguments], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("file", "arguments"),
    [
        ("app.py", ["app.py"]),
        ("shop/app.py", ["-m", "shop.app"]),
        ("shop/app.py", ["-c", "import shop.app; shop.app.main()"]),
    ],
    ids=["script", "-m", "imported"],
)
def test_the_tool_has_its_imports_and_sees_no_file_of_the_project(tmp_path, file, arguments):
    lay_out(tmp_path, {file: TOOLS + GUARD})
    done = python(tmp_path, *arguments)
    assert done.stdout == "[20,[]]\n", done.stderr


@pytest.mark.parametrize("place", [".", "share/shop"])
def test_a_project_inside_pythons_own_prefix_stays_hidden(tmp_path, place):
    venv.create(tmp_path, symlinks=True)
    [packages] = tmp_path.glob("lib/*/site-packages")
    (packages / "host.pth").write_text("\n".join(each for each in sys.path if each))
    script = TOOLS.replace('Path(at.folder).rglob("*")', 'Path(at.folder).glob("*env")')
    lay_out(tmp_path / place, {"app.py": script + GUARD})
    done = python(tmp_path / place, "app.py", executable=tmp_path / "bin/python")
    assert done.stdout == "[20,[]]\n", done.stderr


def test_a_module_that_the_tool_does_not_import_is_not_sent(tmp_path):
    script = TOOLS.replace("from shop.parts.prices import VAT", "VAT = __import__('shop.settings')")
    lay_out(tmp_path, {"app.py": script + GUARD.replace("main()", "import shop.settings; main()")})
    assert "ModuleNotFoundError" in python(tmp_path, "app.py").stdout


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (TOOLS + "main()", "would run the whole script again"),
        (TOOLS + "Path('.env').read_text()\n" + GUARD, "there raised FileNotFoundError"),
        ('if __name__ == "__main__":' + textwrap.indent(TOOLS, "    "), "does not define it"),
    ],
    ids=["no guard", "reads on import", "under the guard"],
)
def test_a_module_that_cannot_serve_is_refused_at_registration(tmp_path, script, reason):
    lay_out(tmp_path, {"app.py": script})
    done = python(tmp_path, "app.py")
    assert done.returncode == 1
    assert reason in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("runner", ["Sandbox(write='.')", "Workers()"])
def test_a_tools_process_ends_with_its_host(tmp_path, runner, orphan_lives):
    script = f"""
        import sys
        sys.path.append({json.dumps(str(Path(__file__).parents[2] / "support"))})
        import anyio, sandbox_tools
        from toolweave_adapters.sandbox import Sandbox, Workers
        anyio.run(lambda: {runner}.wrap(sandbox_tools.hold)(folder="."))
    """
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(script)], cwd=tmp_path) as host:
        while host.poll() is None and not (tmp_path / "ready").exists():
            time.sleep(0.01)
        assert orphan_lives()
        host.kill()
    deadline = time.monotonic() + 20
    while orphan_lives():
        assert time.monotonic() < deadline
        time.sleep(0.01)
