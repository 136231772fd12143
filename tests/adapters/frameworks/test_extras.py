import subprocess
import sys

import pytest

WITHOUT = """
import sys
for name in ("langgraph", "langchain", "langchain_core", "pydantic_ai", "agents"):
    sys.modules[name] = None
import toolweave, toolweave_adapters
import toolweave_adapters.{module}
"""


@pytest.mark.parametrize(
    ("module", "extra"),
    [
        ("langgraph", "langgraph"),
        ("langchain", "langgraph"),
        ("pydantic_ai", "pydantic-ai"),
        ("openai_agents", "openai-agents"),
    ],
)
def test_a_missing_extra_is_named(module, extra):
    command = [sys.executable, "-c", WITHOUT.format(module=module)]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.stderr.splitlines()[-1].endswith(f"pip install 'toolweave[{extra}]'")
