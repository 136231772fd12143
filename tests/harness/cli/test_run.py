import json
import shlex
import socket
import sys

import pytest

from support.collector import collecting

RUN = ("run", "-", "--tools", "desk")
ASKED = "Run it? [y/N] "
ADD, THEN = {"a": 1, "b": 2}, {"a": "{{call:1}}", "b": 39}


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


def answers(messages):
    """The data or the error code of each Chat Completions result."""
    messages = json.loads(messages) if isinstance(messages, str) else messages
    contents = [json.loads(message["content"]) for message in messages]
    return [content["data"] if content["ok"] else content["error"] for content in contents]


def sent(folder):
    file = folder / "sent.txt"
    return file.read_text(encoding="utf-8").splitlines() if file.exists() else []


def two(shape):
    return [shape("one", ADD), shape("two", THEN)]


CHAT = two(lambda id, a: {"id": id, "function": {"name": "add", "arguments": json.dumps(a)}})
RESPONSES = two(
    lambda id, a: {
        "type": "function_call",
        "call_id": id,
        "name": "add",
        "arguments": json.dumps(a),
    }
)
ANTHROPIC = two(lambda id, a: {"type": "tool_use", "id": id, "name": "add", "input": a})
GEMINI = two(lambda id, a: {"functionCall": {"id": id, "name": "add", "args": a}})
BEDROCK = two(lambda id, a: {"toolUse": {"toolUseId": id, "name": "add", "input": a}})
LISTED = two(lambda id, a: {"id": id, "name": "add", "arguments": a})
MESSAGE = {"role": "assistant", "tool_calls": CHAT}


@pytest.mark.parametrize(
    ("turn", "mark"),
    [
        (LISTED, "tool_call_id"),
        ({"id": "question", "calls": LISTED}, "tool_call_id"),
        (two(lambda _, a: {"name": "add", "arguments": json.dumps(a)}), '"call_2"'),
        (
            two(lambda id, a: {"id": id, "name": "add", "args": a, "type": "tool_call"}),
            "tool_call_id",
        ),
        (CHAT, "tool_call_id"),
        (MESSAGE, "tool_call_id"),
        ({"choices": [{"message": MESSAGE, "finish_reason": "tool_calls"}]}, "tool_call_id"),
        (RESPONSES, "function_call_output"),
        ({"status": "completed", "output": RESPONSES}, "function_call_output"),
        (ANTHROPIC, "tool_result"),
        ({"role": "assistant", "content": ANTHROPIC, "stop_reason": "tool_use"}, "tool_result"),
        (GEMINI, "functionResponse"),
        (
            {
                "candidates": [
                    {"content": {"role": "model", "parts": GEMINI}, "finishReason": "STOP"}
                ]
            },
            "functionResponse",
        ),
        (BEDROCK, "toolResult"),
        (
            {
                "output": {"message": {"role": "assistant", "content": BEDROCK}},
                "stopReason": "tool_use",
            },
            "toolResult",
        ),
    ],
)
def test_each_form_of_a_turn_is_answered_in_its_own_format(toolweave, turn, mark):
    done = toolweave(*RUN, turn=turn)
    assert done.exit_code == 0, done.stderr
    printed = json.dumps(json.loads(done.stdout)).replace("\\", "").replace(" ", "")
    assert mark in printed
    assert '"data":42' in printed
    assert "{{call" not in printed
    assert "noise from a tool" in done.stderr
    assert "{{call:1}}" in toolweave(*RUN, "--history", turn=turn).stdout


def test_a_file_as_windows_saves_it(toolweave, folder):
    text = json.dumps([call("echo", value="Zoë")], indent=2, ensure_ascii=False)
    (folder / "turn.json").write_text(f"\n{text}\n\n", encoding="utf-8-sig", newline="\r\n")
    assert answers(toolweave("run", "turn.json", "--tools", "desk").stdout) == ["Zoë"]


@pytest.mark.parametrize(
    ("turn", "cause"),
    [
        ("", "standard input: is empty"),
        ('[\n{"name": "add",}]', "line 2: not valid JSON"),
        (b"\xff\xfe[\x00]\x00", "not UTF-8"),
        (7, "expected a response, an assistant message, or a list"),
        ({"model": "gpt"}, "expected a response"),
        ({"error": {"message": "Overloaded\x1b[2J"}}, "holds an error, not a response"),
        ([{"role": "user", "content": "hi"}, MESSAGE], "holds a conversation"),
        ([call("send", text="x"), {"name": "add", "argumnts": ADD}], "call 2: `argumnts`"),
        ([call("send", text="x"), {"arguments": ADD}], "call 2: `name` is missing"),
        ([call("send", text="x"), "add"], "call 2: Input should be a JSON object"),
        ({"choices": [7]}, "standard input: OpenAIChat takes"),
    ],
)
def test_bad_input_names_its_cause_and_runs_nothing(toolweave, folder, turn, cause):
    done = toolweave(*RUN, "--yes", turn=turn)
    assert (done.exit_code, done.stdout, sent(folder)) == (2, "", [])
    assert cause in done.stderr
    assert "\x1b" not in done.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["run", "-"], "--tools module:name"),
        (["run", "--tools", "desk"], "either FILE or --resume"),
        (["run", "missing.json", "--tools", "desk"], "missing.json: cannot be read"),
        ([*RUN, "--key", "k"], "--key needs --journal"),
        ([*RUN, "--timeout", "nan"], "--timeout takes"),
        ([*RUN, "--journal", "desk.py"], "cannot be opened as a journal"),
        ([*RUN, "--journal", "no/such/folder.db"], "folder.db: cannot be opened"),
        (
            ["run", "--resume", "x", "--tools", "desk", "--journal", "j.db"],
            "has no paused batch 'x'",
        ),
        (["rnu"], "Did you mean 'run'?"),
    ],
)
def test_bad_options_name_their_cause(toolweave, words, cause):
    done = toolweave(*words, turn=LISTED)
    assert done.exit_code == 2
    assert cause in done.stderr


def test_a_failed_call_is_answered_and_sets_the_exit_status(toolweave):
    done = toolweave(*RUN, "--timeout", 0.5, turn=[call("ad"), call("echo", value=1), call("hang")])
    assert (done.exit_code, answers(done.stdout)) == (1, ["unknown_tool", 1, "skipped"])
    done = toolweave(*RUN, "--timeout", 0.1, turn=[call("hang")])
    assert (done.exit_code, answers(done.stdout)) == (1, ["outcome_unknown"])


def test_output_holds_no_character_that_a_terminal_obeys(toolweave):
    hostile = "[red]\x1b]0;title\x07\x9b2J\u202e\U000e0041é"
    done = toolweave(*RUN, turn=[{"id": hostile, **call("echo", value=hostile)}])
    assert answers(done.stdout) == [hostile]
    assert done.stdout.replace("\n", "").isprintable()


def test_scopes_and_read_only(toolweave, folder):
    turn = [call("whoami"), call("send", text="x")]
    done = toolweave(*RUN, "--yes", "--read-only", turn=turn)
    assert answers(done.stdout) == ["permission_denied"] * 2
    done = toolweave(*RUN, "--yes", "--caller", "ops", "--scope", "admin", turn=turn)
    assert (answers(done.stdout), sent(folder)) == (["ops", "X"], ["x"])


def test_a_turn_that_was_cut_off_makes_no_write(toolweave, folder):
    blocks = [{"type": "tool_use", "id": "a", "name": "send", "input": {"text": "x"}}]
    turn = {"role": "assistant", "content": blocks, "stop_reason": "max_tokens"}
    done = toolweave(*RUN, "--yes", turn=turn)
    assert (done.exit_code, sent(folder)) == (1, [])
    assert "cut off (max_tokens)" in done.stderr


def test_without_a_terminal_the_batch_pauses_and_the_printed_command_resumes_it(process, folder):
    turn = [{"type": "tool_use", "id": "a", "name": "send", "input": {"text": "x"}}]
    paused = process(*RUN, "--journal", "my journal.db", "--caller", "ops", turn=turn)
    assert (paused.returncode, sent(folder)) == (3, [])
    assert "needs_approval" in paused.stdout
    again = shlex.split(paused.stderr.partition("To decide: toolweave ")[2])
    assert "another caller" in process(*again, "--caller", "other", "--yes").stderr
    first, second = process(*again, "--yes"), process(*again)
    assert (first.returncode, second.returncode, sent(folder)) == (0, 0, ["x"])
    assert json.loads(first.stdout)[0]["content"][0]["type"] == "tool_result"
    assert first.stdout == second.stdout


def test_a_key_runs_a_turn_once(toolweave, folder):
    words = (*RUN, "--yes", "--journal", "j.db", "--key", "night-1")
    first, second = (toolweave(*words, turn=[call("send", text="x")]) for _ in range(2))
    assert (first.stdout, sent(folder)) == (second.stdout, ["x"])
    other = toolweave(*words, turn=[call("send", text="y")])
    assert (other.exit_code, sent(folder)) == (2, ["x"])
    assert "different calls" in other.stderr


def test_the_terminal_is_asked_with_resolved_arguments_while_the_turn_is_piped(at_terminal, folder):
    turn = [
        call("echo", value=["a\x1b[2K\r\u202e", "b"]),
        call("send", text="{{call:1[each]}}"),
        call("send", text="c"),
        call("send", text="after {{call:3}}"),
    ]
    run = at_terminal(turn).on(ASKED, "n\n").on(ASKED, "perhaps\n").on(ASKED, "\n")
    status, messages = run.on(ASKED, "YES\n").on(ASKED, "y\n").end()
    assert (status, answers(messages)[1:]) == (1, ["denied", "C", "AFTER C"])
    assert sent(folder) == ["c", "after C"]
    assert "Call 2[0], send, needs approval." in run.screen
    assert r'"text": "a\u001b[2K\r\u202e"' in run.screen
    assert '"text": "after C"' in run.screen


@pytest.mark.parametrize(("key", "status"), [("\x04", 3), ("\x03", 130)])
def test_leaving_the_question_leaves_the_call_pending(at_terminal, folder, key, status):
    ended, messages = at_terminal([call("add"), call("send", text="x")]).on(ASKED, key).end()
    assert (ended, answers(messages), sent(folder)) == (status, [0, "needs_approval"], [])


@pytest.mark.parametrize("by", ["Ctrl-C", "SIGTERM"])
def test_an_interrupted_batch_still_prints_an_answer_for_every_call(at_terminal, by):
    turn = [call("add"), call("hang"), call("hang")]
    run = at_terminal(turn)
    run = run.on("hanging", "\x03") if by == "Ctrl-C" else run.on("hanging", "").terminate()
    status, messages = run.end()
    assert (status, answers(messages)[1:]) == (130, ["outcome_unknown", "cancelled"])


def test_mcp_servers_tools_join_the_modules(toolweave, process, folder):
    (folder / "server.py").write_text(
        "from mcp.server import MCPServer\n"
        "server = MCPServer('maths')\n"
        "@server.tool()\n"
        "def double(n: int) -> str: return f'twice is {2 * n}'\n"
        "server.run()\n"
    )
    entry = {"command": sys.executable, "args": ["server.py"], "declare": {"double": {"reads": []}}}
    (folder / "mcp.json").write_text(json.dumps({"mcpServers": {"maths": entry}}))
    turn = [call("add", a=20, b=1), call("double", n="{{call:1}}")]
    done = process(*RUN, "--mcp", "mcp.json", turn=turn)
    assert done.returncode == 0, done.stderr
    assert "twice is 42" in done.stdout
    planned = process("plan", "-", "--mcp", "mcp.json", turn=[call("double", n=1)])
    assert planned.stdout == "1 double waits for nothing\n"


def test_trace_prints_a_link_only_if_the_trace_arrived(process):
    with collecting() as collector:
        done = process(*RUN, "--trace", turn=LISTED, OTEL_EXPORTER_OTLP_ENDPOINT=collector.url)
    [trace_id] = {span.trace_id.hex() for span in collector.spans}
    assert done.stderr.endswith(f"Trace: http://localhost:16686/trace/{trace_id}\n")

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        done = process(*RUN, "--trace", turn=LISTED, OTEL_EXPORTER_OTLP_ENDPOINT=endpoint)
    assert (done.returncode, answers(done.stdout)) == (0, [3, 42])
    assert done.stderr.splitlines()[-1].startswith("The trace was not delivered.")


@pytest.mark.parametrize("words", [["run"], ["bench", "--json", "--only", "none", "--repeat", "1"]])
def test_a_program_that_a_tool_starts_does_not_spoil_the_json(process, folder, words):
    (folder / "turn.json").write_text('[{"name": "spawn"}]')
    done = process(*words, "turn.json", "--tools", "desk")
    assert json.loads(done.stdout) and "noise from a program" in done.stderr


def test_a_pause_that_cannot_be_resumed_says_why(process, folder):
    (folder / "boss.py").write_text(
        "from desk import send\n"
        "from toolweave import Call, Orchestrator, tool\n"
        "@tool(confirm=False)\n"
        "async def delegate() -> None:\n"
        "    await Orchestrator([send]).run([Call('', 'send', {'text': 'x'})])\n"
        "tools = [delegate]\n"
    )
    paused = process("run", "-", "--tools", "boss:tools", "--journal", "j", turn=[call("delegate")])
    done = process(*shlex.split(paused.stderr.rpartition("To decide: toolweave")[2]))
    assert done.returncode == 2 and "give both one journal" in done.stderr
