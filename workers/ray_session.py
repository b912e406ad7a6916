"""Joining a Ray cluster, or starting a private one that stays on this machine and leaves nothing behind."""

import logging
import os
import secrets
import signal
import site
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, chdir, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from framework.errors import InputError, brief
from workers.pool import environment

# Ray reads some of these on import, so it is imported below, once they are set.
_ALWAYS = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would copy the working directory to the workers
    "RAY_COLOR_PREFIX": "0",  # it colours workers' output even in a log file
}
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: listen on loopback only
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",  # ours have an environment of their own, so these would sit idle
    "RAY_prestart_worker_first_driver": "0",
    "RAY_AUTH_MODE": "token",  # other users of this machine can reach loopback too
}
_TOKEN = secrets.token_hex(32)  # Ray reads it once per process
_ANSWER_TIMEOUT_S = 15.0
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"  # how a conversation with Ray's head begins


@contextmanager
def private_ray(resources: Mapping[str, float]) -> Iterator[Path]:
    """Yields a folder that lasts as long as it does."""
    with _session(_PRIVATE | {"RAY_AUTH_TOKEN": _TOKEN}) as scratch:
        # Unless this file is in its home, Ray's head asks the cloud metadata addresses where it is running.
        (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
        home = str(Path.home())
        with environment({"HOME": str(scratch), "PYTHONUSERBASE": site.getuserbase()}):
            _init(
                "local",
                scratch,
                num_cpus=int(resources["CPU"]),
                num_gpus=int(resources.get("GPU", 0)),
                resources={name: amount for name, amount in resources.items() if name not in ("CPU", "GPU")},
                include_dashboard=False,
                runtime_env={"env_vars": {"HOME": home}},
                _temp_dir=str(scratch),
            )
        yield scratch


@contextmanager
def joined_ray(address: str, timeout_s: float) -> Iterator[None]:
    if "://" in address:
        raise InputError(
            f"The address {address} (cluster.address or RAY_ADDRESS) is for Ray's job server or client. Submit the "
            "command there with `ray job submit`, or run it on a node and give the head's HOST:PORT."
        )
    with _session({}) as scratch:
        if address != "auto":
            _require_answer(address, min(timeout_s, _ANSWER_TIMEOUT_S))
        try:
            _init(address, scratch)
        except Exception as error:  # Ray's own errors share no narrower base
            raise InputError(f"cluster.address={address}: cannot join a Ray cluster there. {brief(error)}") from None
        yield


def _require_answer(address: str, timeout_s: float) -> None:
    """Left to itself, Ray keeps trying for many minutes."""
    if not address.rpartition(":")[2].isdigit():
        raise InputError(f"cluster.address={address} is neither auto nor HOST:PORT, such as head:6379.")
    host, _, port = address.rpartition(":")
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            with socket.create_connection((host.strip("[]"), int(port)), timeout_s) as connection:
                connection.sendall(_HTTP2_PREFACE)
                answer = connection.recv(9)
            break
        except (OSError, OverflowError) as error:
            if time.monotonic() > deadline:
                raise InputError(
                    f"cluster.address={address}: no answer within {timeout_s:g} s. Is Ray's head running there? "
                    f"{brief(error)}"
                ) from None
            time.sleep(0.5)
    if answer.startswith((b"HTTP", b"SSH", b"-ERR")):
        raise InputError(f"cluster.address={address}: what answers there is not Ray's head, whose usual port is 6379.")


@contextmanager
def _session(variables: Mapping[str, str]) -> Iterator[Path]:
    with ExitStack() as stack:
        stack.enter_context(environment({**_ALWAYS, **variables}))
        # Not $TMPDIR, which may be too long for the paths of Ray's sockets.
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory("", "windlass-", "/tmp", True)))
        import ray

        if ray.is_initialized():
            raise InputError("This process has already called ray.init. Windlass has to make that call itself.")
        stack.callback(_shut_down, {child.pid for child in psutil.Process().children()}, scratch)
        yield scratch


def _init(address: str, scratch: Path, **options: Any) -> None:
    import ray

    on_terminate = signal.getsignal(signal.SIGTERM)
    # Ray would put the working directory, with a user's engine.py, first on the workers' import path.
    with chdir(scratch):
        ray.init(address, logging_level=logging.ERROR, **options)
    with suppress(ValueError):  # off the main thread, where Ray has not replaced the handler either
        signal.signal(signal.SIGTERM, on_terminate)


def _shut_down(older_children: set[int], scratch: Path) -> None:
    """`ray.shutdown` neither waits for workers and agents nor knows the processes of a start that was interrupted."""
    import ray

    ours = []
    for child in psutil.Process(os.getpid()).children():
        with suppress(psutil.Error):
            if child.pid not in older_children and str(scratch) in " ".join(child.cmdline()):
                ours += [child, *child.children(recursive=True)]
    try:
        ray.shutdown()
    finally:
        for process in ours:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(ours, timeout=3)
