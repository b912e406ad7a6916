"""Several hosts on one machine: each has its own network and mount namespaces, its own name and a local disk."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from harness import ROOT, wait_for

HEAD = "10.77.0.1"


def can_make_hosts():
    tools = all(map(shutil.which, ["ip", "unshare", "nsenter", "mount"]))
    probe = "ip link add eth0 type veth peer name eth1 && ip link add eth2 type bridge"
    return tools and subprocess.run(["unshare", "--net", "--mount", "sh", "-c", probe]).returncode == 0


class Host:
    """A host reaches the other hosts of its cluster and nothing else, since it has no default route."""

    def __init__(self, name, address, folder, local, environment):
        """Start the host, with a folder at the path `local` that no other host sees."""
        self.name, self.address, self.local, self.environment = name, address, local, environment
        (folder / name).mkdir()
        mounts = {local: folder / name, "/etc/hosts": folder / "hosts", "/etc/resolv.conf": os.devnull}
        setup = [f"hostname {name}", *(f"mount --bind {source} {target}" for target, source in mounts.items())]
        script = "; ".join([*setup, "ip link set lo up", "echo", "exec sleep infinity"])
        self._anchor = subprocess.Popen(
            ["unshare", "--net", "--mount", "--uts", "sh", "-ec", script], stdout=subprocess.PIPE
        )
        assert self._anchor.stdout.readline()
        self.pid, self._namespace = self._anchor.pid, os.readlink(f"/proc/{self._anchor.pid}/ns/net")
        self._started = [self._anchor]

    def command(self, *command, cwd="/"):
        enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts", "env", f"--chdir={cwd}"]
        return [*enter, *map(str, command)]

    def run(self, *command, cwd="/", **variables):
        environment = self.environment | variables
        return subprocess.run(
            self.command(*command, cwd=cwd), env=environment, capture_output=True, text=True, timeout=400
        )

    def shell(self, script):
        subprocess.run(self.command("sh", "-ec", script), check=True)

    def start(self, *command, log, cwd="/", **variables):
        with log.open("w") as output:
            process = subprocess.Popen(
                self.command(*command, cwd=cwd), env=self.environment | variables, stdout=output, stderr=output
            )
        self._started.append(process)
        return process

    def processes(self):
        """Return the processes in this host's network namespace, which were all started through it."""
        found = []
        for process in psutil.process_iter():
            with suppress(OSError):
                if os.readlink(f"/proc/{process.pid}/ns/net") == self._namespace:
                    found.append(process)
        return found

    def close(self):
        while processes := self.processes():
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            time.sleep(0.1)
        for process in self._started:
            process.wait()
        self._anchor.stdout.close()


@contextmanager
def network(folder, names):
    """Yield hosts that a bridge in the first one connects. They share `folder`, but not their `local` folders."""
    if not can_make_hosts():
        pytest.skip("cannot make network namespaces here")
    with ExitStack() as stack:
        local = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))  # short, for Ray's sockets
        (folder / "ray_bootstrap_config.yaml").write_text("{}")  # in HOME, it keeps Ray off the metadata addresses
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
            "HOME": str(folder),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": str(local),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "WINDLASS_LOCK_DIR": str(local),
        }
        addresses = {name: f"10.77.0.{number}" for number, name in enumerate(names, start=1)}
        (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{a} {n}\n" for n, a in addresses.items()))
        hosts = []
        for name, address in addresses.items():
            host = Host(name, address, folder, local, environment)
            stack.callback(host.close)
            hosts.append(host)
            if address == HEAD:
                host.shell("ip link add eth0 type bridge")
            else:
                hosts[0].shell(
                    f"ip link add {name} type veth peer name eth0 netns {host.pid}; ip link set {name} master eth0 up"
                )
            host.shell(f"ip address add {host.address}/24 dev eth0; ip link set eth0 up")
        yield hosts


class Cluster:
    """A head with neither accelerators nor CPUs for workers, and nodes with stand-in devices."""

    def __init__(self, folder, hosts, kind, node_variables):
        self.head, *self.nodes = self.hosts = hosts
        self.local, self.kind = self.head.local, kind
        self._start(self.head, folder, "--head", "--num-cpus=0", f"--dashboard-host={HEAD}")
        started = [
            self._start(
                node,
                folder,
                f"--address={HEAD}:6379",
                "--num-cpus=4",
                wait=False,
                STAND_IN_DEVICES=f"{kind}:2",
                **variables,
            )
            for node, variables in zip(self.nodes, node_variables, strict=True)
        ]
        for wait in started:
            wait()

    def _start(self, host, folder, *options, wait=True, **variables):
        log = folder / f"{host.name}.log"
        starter = [
            sys.executable,
            ROOT / "scripts" / "start_node.py",
            "--plugin=stand_in",
            "--object-store-memory=200000000",
        ]
        process = host.start(*starter, "--interface=eth0", *options, log=log, **variables)

        def until_started():
            wait_for(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()

        return until_started() if wait else until_started

    def job(self, verb, *arguments, **options):
        return self.head.run("ray", "job", verb, f"--address=http://{HEAD}:8265", *arguments, **options)
