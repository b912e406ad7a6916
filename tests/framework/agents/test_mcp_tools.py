"""Tools of real MCP servers, over stdio and over HTTP."""

import asyncio
import shlex
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from functools import partial

import psutil
import pytest
from drivers import alive
from harness import ROOT, wait_for

from framework.agents.interface import CallContext, EpisodeBroken, ToolResult
from framework.agents.mcp import McpTools
from framework.errors import InputError

mcp = pytest.importorskip("mcp")
pytestmark = pytest.mark.slow

COMMAND = [sys.executable, str(ROOT / "tests/support/mcp_server.py")]
CONTEXT = CallContext(request_id="", messages=[], tools_kwargs={}, extra_fields={})
SECRETS = ("pw-0123456789", "key-0123456789", "path-0123456789")


def call(tools, name, **arguments):
    """Call a tool on a new event loop, as each step does."""
    return asyncio.run(tools.call(name, arguments, CONTEXT))


def process_of(tools):
    return psutil.Process(int(call(tools, "about").text.split()[0]))


@contextmanager
def http_server(port=0):
    with socket.create_server(("127.0.0.1", port)) as listener:
        server = subprocess.Popen([*COMMAND, "--socket", str(listener.fileno())], pass_fds=[listener.fileno()])
        port = listener.getsockname()[1]
    try:
        yield port
    finally:
        server.kill()
        server.wait()


def assert_serves(tools, *, at_once):
    functions = {schema["function"]["name"]: schema["function"] for schema in tools.schemas}
    assert list(functions) == ["add", "fail", "picture", "meet", "about", "start_child", "wait", "crash"]
    assert functions["add"]["description"] == "Add numbers."
    assert functions["add"]["parameters"]["properties"]["b"]["items"] == {"type": "integer"}
    assert call(tools, "add", a=1, b=[2, 3]) == ToolResult("6")
    assert call(tools, "picture") == ToolResult("A cat:\n[image: image/png]")
    for in_protocol in (False, True):
        result = call(tools, "fail", in_protocol=in_protocol)
        assert result.is_error and "no such city" in result.text
    assert call(tools, "add", a="one").is_error and call(tools, "unknown").is_error
    assert call(tools, "add", a="\ud83d", b=[]).is_error

    async def meet():
        return await asyncio.gather(*(tools.call("meet", {"count": at_once}, CONTEXT) for _ in range(at_once)))

    assert asyncio.run(meet()) == [ToolResult("met")] * at_once


def test_a_command_serves_all_episodes_and_is_restarted_after_a_crash(monkeypatch, capfd):
    monkeypatch.setenv("USERS_OWN", "value")
    with closing(McpTools(f"mcp:{shlex.join(COMMAND)} 'a b' $HOME; --token {SECRETS[1]}", 60)) as tools:
        assert_serves(tools, at_once=20)
        assert " value a b $HOME; " in call(tools, "about").text
        first = process_of(tools)
        with pytest.raises(
            EpisodeBroken, match=r"(?s)The tool crash of the MCP server .* failed.*out of luck"
        ) as error:
            call(tools, "crash")
        assert SECRETS[1] not in str(error.value)
        second, child = process_of(tools), psutil.Process(int(call(tools, "start_child").text))
        assert second != first
    assert not alive([first, second, child])
    assert capfd.readouterr() == ("", "")


def test_a_slow_tool_leaves_its_server_running_and_a_server_that_hangs_is_replaced():
    with closing(McpTools(f"mcp:{shlex.join(COMMAND)}", 1.5)) as tools:
        first = process_of(tools)
        with pytest.raises(EpisodeBroken, match=r"took longer than agent.call_timeout_s=1.5"):
            call(tools, "wait", blocks_all=False)
        assert process_of(tools) == first
        with pytest.raises(EpisodeBroken, match="took longer"):
            call(tools, "wait", blocks_all=True)

        async def ask_at_once():
            return await asyncio.gather(*(tools.call("about", {}, CONTEXT) for _ in range(3)))

        (answer,) = set(asyncio.run(ask_at_once()))
        assert int(answer.text.split()[0]) != first.pid and not alive([first])


def test_a_url_serves_all_episodes_and_is_reached_again_after_an_outage(capfd):
    with http_server() as port:
        tools = McpTools(f"mcp:http://me:{SECRETS[0]}@127.0.0.1:{port}/mcp?api_key={SECRETS[1]}", 60)
        assert_serves(tools, at_once=110)
        with pytest.raises(InputError, match=f"127.0.0.1:{port} cannot be reached") as error:
            McpTools(f"mcp:http://127.0.0.1:{port}/{SECRETS[2]}/mcp", 60)
        said = str(error.value)
    with closing(tools):
        for problem in ("failed", "cannot be reached"):
            with pytest.raises(EpisodeBroken, match=problem) as error:
                call(tools, "add", a=1, b=[])
            said += str(error.value)
        with http_server(port):
            assert call(tools, "add", a=1, b=[1]) == ToolResult("2")
    said += "".join(capfd.readouterr())
    assert not any(secret in said for secret in SECRETS)


def test_a_lost_session_is_renewed_unnoticed_and_one_that_hangs_can_be_closed(monkeypatch):
    monkeypatch.setattr("mcp.Client", partial(mcp.Client, mode="legacy"))  # only older protocols have sessions
    monkeypatch.setattr("framework.agents.mcp._END_TIMEOUT_S", 0.1)
    with http_server() as port:
        tools = McpTools(f"mcp:http://127.0.0.1:{port}/mcp", 1.5)
    with http_server(port), closing(tools):
        McpTools(f"mcp:http://127.0.0.1:{port}/mcp", 60).close()  # this waits for the server to start
        assert call(tools, "add", a=1, b=[1]) == ToolResult("2")
        with pytest.raises(EpisodeBroken, match="took longer"):
            call(tools, "wait", blocks_all=True)


def test_a_server_ends_when_the_driver_is_killed(tmp_path):
    note = tmp_path / "pid"
    server = f"import os, time; open({str(note)!r}, 'w').write(str(os.getpid())); time.sleep(600)"
    script = "import sys; from framework.agents.mcp import McpTools; McpTools(sys.argv[1], 60)"
    driver = subprocess.Popen([sys.executable, "-c", script, f"mcp:{shlex.join([sys.executable, '-c', server])}"])
    try:
        wait_for(lambda: note.exists() and note.read_text())
        process = psutil.Process(int(note.read_text()))
    finally:
        driver.kill()
        driver.wait()
    wait_for(lambda: not alive([process]), timeout_s=30)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("mcp:", "must be mcp: and then a valid URL or command line"),
        ("mcp:server 'open", "must be mcp: and then"),
        (f"mcp:http://me:{SECRETS[0]}@127.0.0.1:port/mcp", "must be mcp: and then"),
        ("mcp:no-such-server", "`no-such-server` cannot be started. FileNotFoundError"),
        (f"mcp:{shlex.quote(sys.executable)} -c 'import absent'", "(?s)cannot be started.*No module named 'absent'"),
    ],
)
def test_a_bad_entry_is_refused(entry, message):
    with pytest.raises(InputError, match=message) as error:
        McpTools(entry, 60)
    assert SECRETS[0] not in str(error.value)


def test_a_command_that_never_answers_is_refused_and_ended(monkeypatch):
    monkeypatch.setattr("framework.agents.mcp._START_TIMEOUT_S", 0.2)
    before = set(psutil.Process().children())
    with pytest.raises(InputError, match=r"no answer in 0.2 s"):
        McpTools("mcp:sleep 600", 60)
    assert not alive(set(psutil.Process().children()) - before)


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(InputError, match=r"windlass-rl\[mcp\]"):
        McpTools("mcp:server", 60)
