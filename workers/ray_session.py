"""Joining a Ray cluster, or starting a private one that stays on this machine and leaves nothing behind."""

import logging
import os
import secrets
import signal
import site
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from framework.errors import InputError, brief
from workers.pool import PoolShape, environment

# Ray reads some of these on import, so it is imported below, once they are set.
_ALWAYS = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would copy the working directory to the workers
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # it would hide devices from a worker that holds a custom resource
}
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: listen on loopback only
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",  # other users of this machine can reach loopback too
}
_TOKEN = secrets.token_hex(32)  # Ray reads it once per process


@contextmanager
def ray_session(shape: PoolShape) -> Iterator[Path]:
    """Yields a folder on this machine that lasts as long as the session."""
    with ExitStack() as stack:
        stack.enter_context(environment(_ALWAYS))
        # Not $TMPDIR, which may be too long for the paths of Ray's sockets.
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory("", "windlass-", "/tmp", True)))
        if shape.address is None:
            stack.enter_context(environment(_PRIVATE | {"RAY_AUTH_TOKEN": _TOKEN}))
        import ray

        if ray.is_initialized():
            raise InputError("This process has already called ray.init. Windlass has to make that call itself.")
        stack.callback(_shut_down, {child.pid for child in psutil.Process().children()}, scratch)
        # Ray would put the working directory, with a user's engine.py, first on the workers' import path.
        with chdir(scratch):
            if shape.address is None:
                _start_private(shape, scratch)
            else:
                _join(shape.address)
        yield scratch


def _init(address: str, **options: Any) -> None:
    import ray

    on_terminate = signal.getsignal(signal.SIGTERM)
    ray.init(address, logging_level=logging.ERROR, **options)
    with suppress(ValueError):  # off the main thread, where Ray has not replaced the handler either
        signal.signal(signal.SIGTERM, on_terminate)


def _start_private(shape: PoolShape, scratch: Path) -> None:
    resource, count = shape.device.ray_resource, shape.devices_per_node
    # Unless this file is in its home, Ray's head asks the cloud metadata addresses where it is running.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    home = str(Path.home())
    with environment({"HOME": str(scratch), "PYTHONUSERBASE": site.getuserbase()}):
        _init(
            "local",
            num_cpus=count,
            num_gpus=count if resource == "GPU" else 0,
            resources={resource: count} if resource not in (None, "GPU") else None,
            include_dashboard=False,
            runtime_env={"env_vars": {"HOME": home}},
            _temp_dir=str(scratch),
        )


def _join(address: str) -> None:
    try:
        _init(address)
    except Exception as error:  # Ray's own errors share no narrower base
        raise InputError(f"cluster.address={address}: cannot join a Ray cluster there. {brief(error)}") from None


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
