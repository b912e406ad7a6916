"""What code in the sandbox can see and use, and how a sandbox that does not work is refused."""

import os
import re
import socket
import subprocess
import sys
import uuid
import venv

import psutil
import pytest
from harness import wait_for
from sandboxes import needs_sandbox

from framework import sandbox
from framework.sandbox import Limits, SandboxError, python_tool, run_python

LOAD = f"import runpy; box = runpy.run_path({sandbox.__file__!r})\n"


def tool(**limits):
    return python_tool(**Limits(**limits)._asdict())


def running(word):
    return [one for one in psutil.process_iter(["cmdline"]) if word in (one.info["cmdline"] or ())]


def sleeper(word):
    return (
        f"import subprocess, sys; subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(30)', {word!r}])\n"
    )


@needs_sandbox
def test_the_tool_answers_as_a_notebook_does():
    python = tool()
    assert python("x = 6\nprint('é')\nx * 7") == "é\n42"
    assert python("print(1)") == "1"
    assert python("x = 1") == python("") == "The code printed nothing."
    assert python("x").endswith("NameError: name 'x' is not defined")
    assert python("print(1)\n1 / 0").startswith('1\nTraceback (most recent call last):\n  File "/tmp/main.py", line 2')
    assert "SyntaxError" in python("def")
    assert python("raise SystemExit(3)") == "The code ended with status 3."
    assert python("import numpy; int(numpy.arange(4).sum())") == "6"
    assert python("import multiprocessing as m\ndef f(x): return -x\nm.Pool(2).map(f, [1, 2])") == "[-1, -2]"


@needs_sandbox
def test_stdin_is_a_file_of_any_size():
    code = "import os; print(os.fstat(0).st_size, len(open('/dev/stdin').read()))"
    assert run_python(code, Limits(), stdin="é" * 500_000) == ("1000000 500000\n", "", 0, None)


@needs_sandbox
def test_a_failure_before_the_code_runs_is_not_blamed_on_the_code(monkeypatch):
    monkeypatch.setattr(sandbox, "_STARTER", sandbox._STARTER.replace("os.fork()", "os.close(-1)"))
    with pytest.raises(SandboxError, match="before it ran the code"):
        run_python("", Limits())


@needs_sandbox
def test_the_code_has_no_files_variables_or_network_of_ours(tmp_path, monkeypatch):
    (secret := tmp_path / "secret.txt").write_text("mine")
    monkeypatch.setenv("OUR_VARIABLE", "mine")
    python = tool()
    assert python(f"import os; [os.path.exists(p) for p in {[str(secret), __file__]}]") == "[False, False]"
    assert "mine" not in python("import os; print(os.environ, open('/proc/1/environ').read())")
    assert python("import os; sorted(p for p in os.listdir('/proc') if p.isdigit())") == "['1', '2']"
    writable = "import os, site; [p for p in ['/', '/dev', '/tmp', *site.getsitepackages()] if os.access(p, os.W_OK)]"
    assert python(writable) == "['/tmp']"
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert "ConnectionRefusedError" in python(f"import socket; socket.create_connection({server.getsockname()})")


@needs_sandbox
def test_an_environment_that_is_also_the_project_shows_only_its_packages(tmp_path):
    venv.create(tmp_path, symlinks=True)
    packages = next(tmp_path.glob("lib/python*/site-packages"))
    (home := packages / "home").mkdir()
    files = [packages / "installed.py", tmp_path / "rows.py", tmp_path / "lib/own.py", tmp_path / "bin/own", home / "a"]
    for file in files:
        file.touch()
    (packages / "editable.pth").write_text(str(tmp_path))
    code = f"import os, installed; print([os.path.exists(p) for p in {list(map(str, files))}])"
    program = LOAD + f"print(*box['run_python']({code!r}, box['Limits']())[:2])"
    variables = os.environ | {"HOME": str(home)}
    said = subprocess.check_output([tmp_path / "bin/python", "-c", program], cwd=tmp_path, env=variables, text=True)
    assert said.strip() == "[True, False, False, False, False]"


CHILDREN = "import os, time\nfor _ in range({}):\n    if not os.fork():\n        {}; time.sleep({}); os._exit(0)\n"
THREADS = "import threading, time\nfor _ in range(40): threading.Thread(target=time.sleep, args=[1]).start()"


@needs_sandbox
@pytest.mark.parametrize(
    ("limits", "code", "said"),
    [
        ({"timeout_s": 1}, "import os, time; os.close(1); os.close(2); time.sleep(20)", "ran for more than 1 s"),
        ({"processes": 8}, CHILDREN.format(40, "pass", 5) + "os.wait()", "more than 8 processes"),
        ({"processes": 8}, THREADS, "more than 8 processes"),
        ({"memory_mib": 64}, "x = b'x' * (128 << 20)", "more than 64 MiB"),
        ({"memory_mib": 64}, CHILDREN.format(4, "x = b'x' * (30 << 20)", 5) + "os.wait()", "more than 64 MiB"),
        (
            {"memory_mib": 64},
            "with open('a', 'wb') as f:\n for _ in range(80): f.write(bytes(1 << 20))",
            "space|64 MiB",
        ),
        ({}, "import os; os.memfd_create('uncounted')", "PermissionError|AttributeError"),
        (
            {"output_kib": 1},
            "print('x' * 100_000)",
            r"^x{1024}\nThe code was stopped, because it printed more than 1 K",
        ),
        ({"memory_mib": 64}, "x = b'x' * (30 << 20)\n" + CHILDREN.format(4, "pass", 0.2) + "os.wait()[1]", "^0$"),
    ],
)
def test_the_limits_hold_for_all_processes_together(limits, code, said):
    assert re.search(said, tool(**limits)(code))


@needs_sandbox
def test_nothing_outlives_the_code_or_the_caller():
    word = uuid.uuid4().hex
    assert run_python(sleeper(word), Limits()).status == 0
    wait_for(lambda: not running(word))
    code = sleeper(word) + "import time; time.sleep(30)"
    with subprocess.Popen([sys.executable, "-c", LOAD + f"box['run_python']({code!r}, box['Limits'](30))"]) as caller:
        wait_for(lambda: running(word))
        caller.kill()
    wait_for(lambda: not running(word))


@needs_sandbox
def test_no_zombie_is_left_to_a_container_without_an_init():
    adopt = "import ctypes, psutil; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)\n"  # PR_SET_CHILD_SUBREAPER
    runs = "for code in ('', 'while 1: print(1)'): box['run_python'](code, box['Limits']())\n"
    program = adopt + LOAD + runs + "print(psutil.Process().children())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


@needs_sandbox
def test_limits_that_nothing_can_run_in_are_refused():
    with pytest.raises(SandboxError, match="Python does not run in the sandbox"):
        tool(memory_mib=1)


def test_without_a_sandbox_the_cause_and_the_remedy_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "platform", "linux")
    with pytest.raises(SandboxError, match="apt-get install bubblewrap"):
        tool()
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(SandboxError, match=r"(?s)No permissions to create.*Docker.*AppArmor"):
        tool()
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(SandboxError, match="needs Linux"):
        tool()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root owns the devices")
def test_root_cannot_change_modes_and_can_still_copy_files():
    code = "import os, shutil\nshutil.copy2('main.py', 'a')\nos.chmod('a', 0)\nprint(os.stat('a').st_mode & 0o600)"
    assert run_python(code, Limits()).stdout == f"{0o600}\n"
