"""Running model-written Python under bubblewrap, without the network or the user's files, and within limits.

The processes that run tools load this file by its path, so it imports only the standard library.
"""

import errno
import functools
import json
import marshal
import os
import re
import select
import shutil
import signal
import site
import socket
import struct
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Literal, NamedTuple

_START_TIMEOUT_S = 30.0
_SECONDS_BETWEEN_LOOKS = 0.01
# All of /usr would be too much, since images often keep the project in /usr/src or /usr/local.
_SYSTEM = [f"{top}/{name}" for top in ("", "/usr") for name in ("bin", "sbin", "lib", "lib64", "libexec")]
_SYSTEM += ["/usr/local/lib", "/usr/share/zoneinfo", "/etc/ld.so.cache", "/etc/alternatives"]
# For each machine: seccomp's name for it, the number of `socket`, and the numbers of the forbidden system calls. Those
# are ptrace, process_vm_writev, shmget, semget, msgget, memfd_create, add_key, request_key and keyctl.
_SYSTEM_CALLS = {
    "x86_64": (0xC000003E, 41, (101, 311, 29, 64, 68, 319, 248, 249, 250)),
    "aarch64": (0xC00000B7, 198, (117, 271, 194, 190, 186, 279, 217, 218, 219)),
}
# The numbers of the forms of chmod and setxattr, with which root could change the modes of the machine's /dev/null.
_MODE_CALLS = {"x86_64": (90, 91, 268, 452, 188, 189, 190, 463), "aarch64": (52, 53, 452, 5, 6, 7, 463)}
_IO_URING_SETUP, _MEMFD_SECRET, _AF_VSOCK = 425, 447, 40

# The sandbox's first program. It reports its start, gets the code once it is watched, and reports that it will run it.
# It stays as process 1, since bubblewrap would leave its own as a zombie in a container that has no init.
_STARTER = """
def start():
    import marshal, os, resource, sys
    channel = open(int(sys.argv.pop()), "r+b", buffering=0)
    channel.write(b"!")
    code, stdin, interactive, limits = marshal.loads(channel.readall())
    if child := os.fork():
        while (ended := os.wait())[0] != child:
            pass
        status = os.waitstatus_to_exitcode(ended[1])
        os._exit(status if status >= 0 else 128 - status)
    for name, text in (("main.py", code), ("stdin", stdin)):
        with open(name, "wb") as file:
            file.write(text)
    os.dup2(os.open("stdin", os.O_RDONLY), 0)
    os.unlink("stdin")
    for name, most in limits.items():
        hard = resource.getrlimit(getattr(resource, name))[1]
        resource.setrlimit(getattr(resource, name), (most if hard < 0 else min(most, hard),) * 2)
    channel.write(b"!")
    channel.close()
    names, path = globals(), os.path.abspath("main.py")
    del names["start"]
    names["__file__"] = sys.argv[0] = path
    try:
        if interactive:
            import ast
            body = compile(code, path, "exec", ast.PyCF_ONLY_AST).body
            last = [body.pop()] if body and isinstance(body[-1], ast.Expr) else []
            exec(compile(ast.Module(body, []), path, "exec"), names)
            exec(compile(ast.Interactive(last), path, "single"), names)
        else:
            exec(compile(code, path, "exec"), names)
    except Exception as error:
        sys.excepthook(type(error), error.with_traceback(error.__traceback__.tb_next), error.__traceback__)
        sys.exit(1)
start()
"""

Limit = Literal["time", "memory", "processes", "output"]


class SandboxError(Exception):
    """The sandbox does not work. This says nothing about the code that it was to run."""


class Limits(NamedTuple):
    timeout_s: float = 10.0
    memory_mib: int = 1024  # for all processes and the files in /tmp together
    processes: int = 64  # threads count too
    output_kib: int = 64  # for each of stdout and stderr


class Finished(NamedTuple):
    stdout: str
    stderr: str
    status: int
    limit: Limit | None  # the limit that ended the code


def run_python(code: str, limits: Limits, *, stdin: str = "", interactive: bool = False) -> Finished:
    """Run code in a new sandbox. With `interactive`, output is unbuffered and a last bare expression is printed."""
    rlimits = {"RLIMIT_DATA": limits.memory_mib << 20, "RLIMIT_CORE": 0, "RLIMIT_NOFILE": 256, "RLIMIT_MSGQUEUE": 0}
    with ExitStack() as stack:
        try:
            process, channel, root = _start(stack, limits, unbuffered=interactive)
            # Older kernels count all of the user's processes, and not just the sandbox's. None limits root's.
            if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (5, 14):
                rlimits["RLIMIT_NPROC"] = limits.processes + 1  # process 1 is not the code's
            proc, tmp = (_closing(stack, os.open(root / name, os.O_RDONLY)) for name in ("proc", "tmp"))
            texts = [text.encode(errors="replace") for text in (code, stdin)]
            channel.sendall(marshal.dumps((*texts, interactive, rlimits)))
            channel.shutdown(socket.SHUT_WR)
            finished = _watch(process, limits, proc=proc, tmp=tmp)
            if not finished.limit and not channel.recv(1):
                raise SandboxError(f"The sandbox failed before it ran the code: {finished.stderr.strip()[-200:]}")
            return finished
        except OSError as error:
            raise SandboxError(f"The sandbox could not be started or watched: {error}") from None


def require_sandbox(limits: Limits) -> None:
    """Raise a SandboxError with the cause and the remedy, unless code can run here within these limits."""
    finished = run_python("import json; print(6 * 7)", limits._replace(timeout_s=_START_TIMEOUT_S))
    if finished.stdout != "42\n" or finished.limit:
        cause = _exceeded(finished.limit, limits) if finished.limit else f"ended with {finished.stderr[-400:]!r}"
        raise SandboxError(f"Python does not run in the sandbox: a trivial program {cause}.")


def python_tool(*, timeout_s: float, memory_mib: int, processes: int, output_kib: int) -> Callable[[str], str]:
    """Check that the sandbox works, and return the tool `python`."""
    limits = Limits(timeout_s=timeout_s, memory_mib=memory_mib, processes=processes, output_kib=output_kib)
    require_sandbox(limits)

    def python(code: str) -> str:
        """Run Python code and return what it prints. Each call starts afresh, and has no network.

        Args:
            code: The Python code to run.
        """
        if not isinstance(code, str):
            raise TypeError(f"code has to be a string, not {type(code).__name__}")
        finished = run_python(code, limits, interactive=True)
        parts = [finished.stdout.rstrip(), finished.stderr.rstrip()]
        if finished.limit:
            parts.append(f"The code was stopped, because it {_exceeded(finished.limit, limits)}.")
        elif finished.status and not parts[1]:
            parts.append(f"The code ended with status {finished.status}.")
        return "\n".join(filter(None, parts)) or "The code printed nothing."

    return python


def _exceeded(limit: Limit, limits: Limits) -> str:
    return {
        "time": f"ran for more than {limits.timeout_s:g} s",
        "memory": f"needed more than {limits.memory_mib} MiB of memory",
        "processes": f"needed more than {limits.processes} processes and threads",
        "output": f"printed more than {limits.output_kib} KiB",
    }[limit]


def _closing(stack: ExitStack, descriptor: int) -> int:
    stack.callback(os.close, descriptor)
    return descriptor


def _start(stack: ExitStack, limits: Limits, *, unbuffered: bool) -> tuple[subprocess.Popen, socket.socket, Path]:
    """Start a sandbox that ends with the stack. Return its process, the socket for its code, and its root folder."""
    command = _bubblewrap(limits)
    with ExitStack() as passed:
        (channel, their_channel), (info, their_info), (rules, their_rules) = socket.socketpair(), os.pipe(), os.pipe()
        stack.enter_context(channel).settimeout(_START_TIMEOUT_S)
        _closing(stack, info)
        descriptors = [_closing(passed, one) for one in (their_channel.detach(), their_info, rules)]
        with open(their_rules, "wb") as stream:
            command += ["--seccomp", str(rules)] if stream.write(_seccomp_filter()) else []
        command += ["--info-fd", str(their_info), sys.executable, "-usB" if unbuffered else "-sB", "-c", _STARTER]
        process = subprocess.Popen(
            [*command, str(descriptors[0])],
            env={},
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    stack.enter_context(process)
    stack.callback(process.kill)
    if not channel.recv(1):
        said = process.communicate()[1].decode(errors="replace").strip()[-400:]
        raise SandboxError(f"The sandbox did not start: {said or f'status {process.returncode}'}\n{_remedy(said)}")
    first_pid = json.loads(os.read(info, 4096))["child-pid"]
    stack.callback(_end, process, first_pid)
    return process, channel, Path(f"/proc/{first_pid}/root")


def _end(process: subprocess.Popen, first_pid: int) -> None:
    """Kill the sandbox's process 1, so that the kernel kills the others, and let bubblewrap reap it."""
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.kill(first_pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_START_TIMEOUT_S)


def _remedy(said: str) -> str:
    if not re.search("namespace|not permitted|permission", said, re.IGNORECASE):
        return f"Check that bubblewrap works, and that {sys.executable} needs no files outside its own installation."
    return (
        "bubblewrap needs user namespaces. In Docker, start the container with --security-opt seccomp=unconfined "
        "--security-opt apparmor=unconfined --security-opt systempaths=unconfined. On Ubuntu 24.04 or later, give "
        "bwrap an AppArmor profile that allows `userns`. Elsewhere, the sysctl user.max_user_namespaces must not be 0."
    )


def _bubblewrap(limits: Limits) -> list[str]:
    """Return the command that makes a sandbox, without the program to run in it."""
    if sys.platform != "linux":
        raise SandboxError(
            "Model-written code runs only under bubblewrap, which needs Linux. Use a Linux machine or VM."
        )
    if (program := shutil.which("bwrap")) is None:
        raise SandboxError(
            "Model-written code runs only under bubblewrap, and bwrap is not on the PATH. "
            "Install it on each node that runs such code, for example with `apt-get install bubblewrap`."
        )
    command = [program, "--unshare-all", "--unshare-user", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    command += ["--as-pid-1", *(["--disable-userns"] if "--disable-userns" in _help(program) else [])]
    command += ["--size", str(limits.memory_mib << 19)] if "--size" in _help(program) else []
    command += ["--tmpfs", "/tmp", "--chdir", "/tmp", "--hostname", "sandbox", "--proc", "/proc"]
    for name in ("null", "zero", "random", "urandom"):
        command += ["--dev-bind", f"/dev/{name}", f"/dev/{name}"]
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        command += ["--symlink", f"/proc/self/fd/{number}", f"/dev/{name}"]
    command += ["--symlink", "/tmp", "/dev/shm", *_view(Path(os.path.expanduser("~")), Path.cwd())]
    variables = {"PATH": f"{os.path.dirname(sys.executable)}:/usr/bin:/bin", "HOME": "/tmp", "PYTHONUTF8": "1"}
    variables |= {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    if site.ENABLE_USER_SITE:
        variables["PYTHONPATH"] = site.getusersitepackages()
    if (libraries := f"{sys.base_prefix}/lib") in os.environ.get("LD_LIBRARY_PATH", "").split(":"):
        variables["LD_LIBRARY_PATH"] = libraries
    for name, value in variables.items():
        command += ["--setenv", name, value]
    return [*command, "--remount-ro", "/proc", "--remount-ro", "/"]


@functools.cache
def _help(program: str) -> str:
    return subprocess.run([program, "--help"], capture_output=True, text=True, stdin=subprocess.DEVNULL).stdout


@functools.cache
def _view(*private: Path) -> list[str]:
    """Return the arguments that show the system and the interpreter read-only, and nothing else of these folders."""
    private = tuple(folder.resolve() for folder in private)
    executable = Path(sys.executable)
    wanted: list[str | Path] = [
        *_SYSTEM,
        executable.resolve(),
        Path(sys.prefix, "pyvenv.cfg"),
        sysconfig.get_path("stdlib"),
    ]
    wanted += [sysconfig.get_config_var("DESTSHARED") or sysconfig.get_path("stdlib"), *site.getsitepackages()]
    wanted += [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    for prefix in map(Path, {sys.prefix, sys.base_prefix}):
        # A prefix may be the home or the project, whose lib folder has the user's own files beside shared libraries.
        is_users = any(folder.is_relative_to(prefix.resolve()) for folder in private)
        wanted += prefix.glob("lib/*.so*") if is_users else [prefix / "lib"]
    shown = {name for path in map(Path, wanted) if path.exists() for name in (path, path.resolve())}
    hidden = {
        path / folder.relative_to(path.resolve())
        for path in shown
        for folder in private
        if path.resolve() in folder.parents
    } - shown
    arguments, mounted = [], list[Path]()
    for path in sorted({*shown, *hidden, executable}):  # a folder comes before what is in it
        nearest = next((folder for folder in reversed(mounted) if folder in path.parents), None)
        if (nearest in shown) != (path in hidden):
            continue
        if path in hidden:
            arguments += ["--tmpfs", str(path)]
        else:
            arguments += ["--ro-bind" if path in shown else "--symlink", str(path.resolve()), str(path)]
        mounted.append(path)
    return arguments + [word for path in mounted if path in hidden for word in ("--remount-ro", str(path))]


def _seccomp_filter() -> bytes:
    """Return a BPF program that forbids what namespaces do not confine, and memory that the watcher cannot count."""
    if os.uname().machine not in _SYSTEM_CALLS:
        return b""
    machine, socket_call, forbidden = _SYSTEM_CALLS[os.uname().machine]
    load, if_equal, if_at_least, answer = 0x20, 0x15, 0x35, 0x06
    refuse, allow = (answer, 0, 0, 0x50000 | errno.EPERM), (answer, 0, 0, 0x7FFF0000)
    # An instruction is an operation, how many to skip if it is true and if it is false, and an operand.
    program = [(load, 0, 0, 4), (if_equal, 1, 0, machine), refuse]
    program += [(load, 0, 0, 0), (if_at_least, 0, 1, 0x40000000), refuse]  # the x32 ABI has other numbers
    for number in (*forbidden, _IO_URING_SETUP, _MEMFD_SECRET):
        program += [(if_equal, 0, 1, number), refuse]
    for number in _MODE_CALLS[os.uname().machine] if os.geteuid() == 0 else ():
        program += [(if_equal, 0, 1, number), (answer, 0, 0, 0x50000)]  # they do nothing, so that copying files works
    program += [(if_equal, 0, 3, socket_call), (load, 0, 0, 16), (if_equal, 0, 1, _AF_VSOCK), refuse, allow]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)


def _watch(process: subprocess.Popen, limits: Limits, *, proc: int, tmp: int) -> Finished:
    """Collect a sandbox's output until it ends or exceeds a limit. `proc` and `tmp` are its own /proc and /tmp."""
    assert process.stdout and process.stderr
    outputs, poller = {stream.fileno(): bytearray() for stream in (process.stdout, process.stderr)}, select.poll()
    for descriptor in outputs:
        poller.register(descriptor, select.POLLIN)
    limit: Limit | None = None
    began, open_streams, most_bytes = time.monotonic(), len(outputs), limits.output_kib << 10
    while open_streams and not limit:  # bubblewrap itself keeps both streams open until the code ends
        for descriptor, _ in poller.poll(1000 * _SECONDS_BETWEEN_LOOKS):
            outputs[descriptor] += (chunk := os.read(descriptor, 1 << 16))
            if not chunk:
                poller.unregister(descriptor)
                open_streams -= 1
        if max(map(len, outputs.values())) > most_bytes:
            limit = "output"
        elif open_streams:
            limit = "time" if time.monotonic() - began > limits.timeout_s else _overuse(limits, proc=proc, tmp=tmp)
    status = 128 + signal.SIGKILL if limit else process.wait()
    if status < 0:
        raise SandboxError(f"The sandbox was killed from outside, by signal {-status}.")
    stdout, stderr = (output[:most_bytes].decode(errors="replace") for output in outputs.values())
    if status and not limit:  # the kernel's own limits show as errors in the code
        last = stderr.rstrip().rpartition("\n")[2]
        if re.match(r"[\w.]*MemoryError|OSError: \[Errno 12\]", last):
            limit = "memory"
        elif re.match(r"BlockingIOError: \[Errno 11\]|RuntimeError: can't start new thread", last):
            limit = "processes"
    return Finished(stdout, stderr, status, limit)


def _overuse(limits: Limits, *, proc: int, tmp: int) -> Limit | None:
    """Return the limit that the sandbox's processes exceed together, which no rlimit can tell."""
    threads: list[list[str]] = []
    for pid in os.listdir(proc):
        if pid.isdigit() and pid != "1":
            with suppress(FileNotFoundError, ProcessLookupError):
                folder = f"/proc/self/fd/{proc}/{pid}/task"
                threads.append([f"{folder}/{thread}" for thread in os.listdir(folder)])
            if sum(map(len, threads)) > limits.processes:
                return "processes"
    files = os.fstatvfs(tmp)
    files_kib = (files.f_blocks - files.f_bfree) * files.f_frsize // 1024 + files.f_files - files.f_ffree
    left_kib = (limits.memory_mib << 10) - files_kib
    if sum(map(_resident_kib, threads)) <= left_kib:
        return None
    # The shares grow as forks exit, so a count during which some do is too high. A second count has to confirm it.
    return "memory" if all(sum(map(_share_kib, threads)) > left_kib for _ in range(2)) else None


def _resident_kib(threads: list[str]) -> int:
    return _kib(threads, "status", "RssAnon|RssShmem|VmSwap") or 0


def _share_kib(threads: list[str]) -> int:
    """Return a process's proportional size, which is slower to read but counts the pages that forks share only once."""
    share = _kib(threads, "smaps_rollup", "Pss_Anon|Pss_Shmem|SwapPss")
    return _resident_kib(threads) if share is None else share  # read again, since the process may have just exited


def _kib(threads: list[str], file: str, fields: str) -> int | None:
    """Add up these fields of a process's file in /proc, as the first of its threads that is still alive has them."""
    for thread in threads:
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            if found := re.findall(rf"(?m)^(?:{fields}):\s*(\d+)".encode(), Path(thread, file).read_bytes()):
                return sum(map(int, found))
    return None
