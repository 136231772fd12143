"""The protocol's own conformance suite, against `toolweave serve --http` on loopback."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import conformance_tools

# The one tool scenario that is left out is tools-call-with-logging: the protocol has deprecated
# log messages, and the server sends none.
SCENARIOS = {
    *("server-initialize", "ping", "tools-list", "json-schema-2020-12", "dns-rebinding-protection"),
    *("tools-call-simple-text", "tools-call-image", "tools-call-audio", "tools-call-error"),
    *("tools-call-embedded-resource", "tools-call-mixed-content", "tools-call-with-progress"),
    *("tools-call-elicitation", "tools-call-sampling"),
}


@pytest.mark.parametrize("tools", ["own", "of another server"])
def test_the_tool_scenarios_pass(program, tmp_path, tools):
    suite = program("mcp-conformance")
    entry = conformance_tools.LEGACY_STDIO | {"trusted": True, "askHost": True}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"inner": entry}}))
    source = (
        ["--tools", "conformance_tools:TOOLS"]
        if tools == "own"
        else ["--mcp", tmp_path / "mcp.json"]
    )
    command = [sys.executable, "-m", "toolweave_harness", "serve", "--http", "--port", "0", *source]
    folder = Path(conformance_tools.__file__).parent
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = server.stderr.readline().removeprefix("Serving ").strip()
            assert url.startswith("http://127.0.0.1:")
            # One run of them all is quicker than a process for each. Those of resources fail.
            run = [
                suite,
                "server",
                "--url",
                url,
                "--suite",
                "all",
                "--output-dir",
                tmp_path / "out",
            ]
            subprocess.run(run, cwd=tmp_path, capture_output=True, timeout=200)
            server.send_signal(signal.SIGINT)
            assert "Traceback" not in server.communicate(timeout=60)[1]
        finally:
            server.kill()
    for scenario in SCENARIOS:
        [file] = tmp_path.glob(f"out/server-{scenario}-2*/checks.json")
        checks = json.loads(file.read_text())
        assert {check["status"] for check in checks} == {"SUCCESS"}, checks
