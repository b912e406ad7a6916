"""Locks and other demands on the file system. Other nodes are processes with another host name."""

import errno
import fcntl
import json
import logging
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from harness import wait_for

from framework import locks
from framework.data.cache import folders as cache
from framework.errors import InputError, RunError
from trainer.store.rundir import RunDirectory
from workers.shared_dir import require_shared

HOLD = """
import socket, sys, pathlib
from framework import locks
socket.gethostname, locks._RENEWAL_S = lambda: sys.argv[2], 0.05
lock = locks.Lock(pathlib.Path(sys.argv[1]))
print(flush=True)
sys.stdin.read()
lock.close()
"""


def unsupported(*_, **__):
    raise OSError(errno.ENOSYS, "Function not implemented")


def within_the_node(*_):
    """Take a lock that succeeds, whatever other nodes hold."""


FILE_SYSTEMS = {
    "shared locks": {},
    "GPFS": {"flock": within_the_node},
    "localflock": {"flock": within_the_node, "lockf": within_the_node},
    "no locks": {"flock": unsupported, "lockf": unsupported},
}


@pytest.fixture(autouse=True)
def quick_renewal(monkeypatch):
    monkeypatch.setattr(locks, "_RENEWAL_S", 0.05)


@pytest.fixture
def hold():
    started = []

    def start(file, host="elsewhere"):
        command = [sys.executable, "-c", HOLD, file, host]
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert started[-1].stdout.readline()
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.mark.parametrize("file_system", FILE_SYSTEMS)
def test_a_living_run_is_named_and_a_killed_one_is_succeeded(tmp_path, hold, monkeypatch, file_system):
    for name, replacement in FILE_SYSTEMS[file_system].items():
        monkeypatch.setattr(fcntl, name, replacement)
    other = hold(tmp_path / ".lock")
    with pytest.raises(InputError, match=f"in use.*process {other.pid} on elsewhere"):
        RunDirectory(str(tmp_path))
    other.kill()
    other.wait()
    monkeypatch.setattr(locks, "_LEASE_S", 0.3)
    RunDirectory(str(tmp_path)).close()


def test_nothing_is_waited_for_after_an_orderly_end_or_a_kill_on_this_host(tmp_path, hold):
    began = time.monotonic()
    hold(tmp_path / ".lock").communicate()
    (killed := hold(tmp_path / ".lock", socket.gethostname())).kill()
    killed.wait()
    RunDirectory(str(tmp_path)).close()
    assert time.monotonic() - began < locks._LEASE_S / 2


def test_a_second_open_in_one_process_is_refused_and_leaves_the_fcntl_lock_held(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_RENEWAL_S", 1000)
    (tmp_path / "link").symlink_to(run := tmp_path / "run")
    with closing(RunDirectory(str(run))):
        with pytest.raises(InputError, match=f"process {os.getpid()} on"):
            RunDirectory(str(tmp_path / "link"))
        rival = "import fcntl; fcntl.lockf(open('.lock.holder', 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
        assert b"BlockingIOError" in subprocess.run([sys.executable, "-c", rival], cwd=run, capture_output=True).stderr


def test_a_run_that_takes_only_flock_excludes_and_is_excluded(tmp_path):
    with (tmp_path / ".lock").open("a") as older:
        with closing(RunDirectory(str(tmp_path))), pytest.raises(BlockingIOError):
            fcntl.flock(older, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(older, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(InputError, match="in use"):
            RunDirectory(str(tmp_path))


def test_a_run_whose_lease_was_taken_over_writes_no_more_steps(tmp_path):
    record = json.dumps({"host": "elsewhere", "pid": 5, "renewed": time.time()})
    with closing(RunDirectory(str(tmp_path))) as directory:
        wait_for(lambda: (tmp_path / ".lock.holder").write_text(record) and directory._lock.lost_to)
        with pytest.raises(RunError, match="taken over by process 5 on elsewhere"):
            directory.append_metrics(1, {})
    assert (tmp_path / ".lock.holder").read_text() == record and not directory.has_results()


def test_the_token_cache_waits_for_a_run_on_another_node(tmp_path, hold, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", within_the_node)
    monkeypatch.setattr(fcntl, "lockf", within_the_node)
    said = []
    monkeypatch.setattr(logging.getLogger("windlass"), "info", lambda text, *values: said.append(text % values))
    other = hold(tmp_path / "key.lock")
    with ThreadPoolExecutor() as threads:
        try:
            waiting = threads.submit(cache._lock, tmp_path / "key")
            wait_for(lambda: any(f"same data: process {other.pid} on elsewhere" in text for text in said), 60)
            assert not waiting.done()
        finally:
            other.communicate()
        waiting.result().close()


@pytest.mark.parametrize("action", ["append to a file", "rename a folder"])
def test_a_mounted_bucket_is_found_out(tmp_path, monkeypatch, action):
    require_shared([], tmp_path)
    plain_open = Path.open

    def without_append(path, mode="r", *arguments, **options):
        return unsupported() if "a" in mode else plain_open(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, *(("open", without_append) if "append" in action else ("rename", unsupported)))
    with pytest.raises(InputError, match=f"run.dir: cannot {action}.*mounted bucket"):
        require_shared([], tmp_path)
    assert not list(tmp_path.iterdir())
