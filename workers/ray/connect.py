"""Joining a Ray cluster, or starting a private one that stays on this machine and leaves nothing behind."""

import logging
import secrets
import signal
import site
import socket
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, chdir, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from framework.errors import InputError, brief
from framework.guardian import Guardian
from framework.settings.schema import ClusterSettings
from workers.pool import environment
from workers.variables import NODE_VARIABLES

if TYPE_CHECKING:
    from workers.ray.head import HeadWatch

# Ray reads some of these on import, so it is imported below, once they are set.
_ALWAYS = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would copy the working directory to the workers
    "RAY_COLOR_PREFIX": "0",  # it colours workers' output even in a log file
}
_PRIVATE = NODE_VARIABLES | {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: listen on loopback only
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",  # our workers have their own environment, so prestarted ones would sit idle
    "RAY_prestart_worker_first_driver": "0",
    "RAY_AUTH_MODE": "token",  # other users of this machine can reach loopback too
    "SPT_NOENV": "1",  # Ray's process titles would overwrite the environment, by which the guardian finds them
    # Otherwise Ray would end the driver, which can start a new head instead.
    "RAY_gcs_rpc_server_reconnect_timeout_s": "86400",
}
_TOKEN = secrets.token_hex(32)  # Ray reads it once per process
_ANSWER_TIMEOUT_S = 15.0
_SIGN_OFF_S = 0.5
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"  # how a conversation with Ray's head begins


@contextmanager
def private_ray(resources: Mapping[str, float], cluster: ClusterSettings) -> Iterator[Path]:
    """Start a Ray on this machine, and yield a scratch folder that lasts as long as that Ray does."""
    with _session(_PRIVATE | {"RAY_AUTH_TOKEN": _TOKEN}, cluster) as (scratch, guardian, watch):
        # Unless this file is in its home directory, Ray's head queries cloud metadata addresses to learn where it runs.
        (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
        home = str(Path.home())
        with environment({"HOME": str(scratch), "PYTHONUSERBASE": site.getuserbase(), **guardian.mark}), _shielding():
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
        with watch.asking():
            yield scratch


@contextmanager
def _shielding() -> Iterator[None]:
    """Block SIGTERM and SIGHUP in the processes that start meanwhile, so that the driver has workers to save with.

    `timeout`, containers and schedulers signal a whole process group or job. Ray does the same for SIGINT.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGHUP))
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def joined_ray(address: str, cluster: ClusterSettings) -> Iterator[None]:
    if "://" in address:
        raise InputError(
            f"The address {address} (cluster.address or RAY_ADDRESS) is for Ray's job server or client. Submit the "
            "command there with `ray job submit`, or run it on a node and give the head's HOST:PORT."
        )
    with _session({}, cluster) as (scratch, _, watch):
        if address != "auto":
            require_answer(address, min(cluster.start_timeout_s, _ANSWER_TIMEOUT_S))
        try:
            _init(address, scratch)
        except Exception as error:  # Ray's own errors share no narrower base
            raise InputError(f"cluster.address={address}: cannot join a Ray cluster there. {brief(error)}") from None
        with watch.asking():
            yield


def require_answer(address: str, timeout_s: float) -> None:
    """Refuse an address at which no Ray head answers in time. Ray itself would keep trying for many minutes."""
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
def _session(variables: Mapping[str, str], cluster: ClusterSettings) -> Iterator[tuple[Path, Guardian, "HeadWatch"]]:
    with ExitStack() as stack:
        stack.enter_context(environment({**_ALWAYS, **variables}))
        # Use /tmp, since $TMPDIR may be too long for the paths of Ray's sockets.
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory("", "windlass-", "/tmp", True)))
        import ray

        from workers.ray.head import HeadWatch

        if ray.is_initialized():
            raise InputError("This process has already called ray.init. Windlass has to make that call itself.")
        watch = stack.enter_context(closing(HeadWatch(cluster.heartbeat_timeout_s)))
        stack.callback(_shut_down, guardian := Guardian(scratch))
        yield scratch, guardian, watch


def _init(address: str, scratch: Path, **options: Any) -> None:
    import ray

    on_terminate = signal.getsignal(signal.SIGTERM)
    # Ray would put the working directory, with a user's engine.py, first on the workers' import path.
    try:
        with chdir(scratch):
            ray.init(address, logging_level=logging.ERROR, **options)
    except SystemExit as error:  # Ray's handler exits with the signal's bare number
        raise SystemExit(128 + signal.SIGTERM if error.code == signal.SIGTERM else error.code) from None
    finally:
        with suppress(ValueError):  # off the main thread, where Ray has not replaced the handler either
            signal.signal(signal.SIGTERM, on_terminate)


def _shut_down(guardian: Guardian) -> None:
    """Leave Ray. The guardian kills a private Ray's processes once the driver has had a moment to sign off.

    `ray.shutdown` would wait for ever for a head that hangs. It neither waits for workers and agents, nor knows the
    processes of a start that was interrupted.
    """
    import ray

    (killing := threading.Timer(_SIGN_OFF_S, guardian.close)).start()
    try:
        ray.shutdown()
    finally:
        killing.join()
