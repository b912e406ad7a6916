"""Start Ray on this node, with its accelerators declared as Windlass asks for them. It runs until it is ended.

Any other argument goes to `ray start`: --head on the first node, and --address HOST:PORT on the others.
"""

import argparse
import json
import os
import socket
import sys

import psutil

from engine.registry import find_device
from framework.errors import InputError
from trainer.startup.plugins import load_plugins
from workers.variables import NODE_VARIABLES

_LONGEST_TMPDIR = 32  # a socket's path has at most 107 bytes, and Ray adds about 70 to TMPDIR


def address_of(interface: str) -> str:
    addresses = {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)  # so that an interface's first address counts
        if entry.family == socket.AF_INET
    }
    if interface not in addresses:
        raise InputError(
            f"--interface={interface}: {socket.gethostname()} has no such interface with an IPv4 address. "
            f"It has {', '.join(addresses)}."
        )
    return addresses[interface]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--device", default="auto", help="as cluster.device; one that is named has to be there")
    parser.add_argument("--plugin", action="append", default=[], help="as run.plugins")
    parser.add_argument("--interface", help="the network for Ray, gloo and weight transfers, such as hsn0 or ib0")
    ours, theirs = parser.parse_known_args()
    if ours.interface:
        theirs.append(f"--node-ip-address={address_of(ours.interface)}")
    if "RAY_TMPDIR" not in os.environ and len(os.fsencode(os.environ.get("TMPDIR", ""))) > _LONGEST_TMPDIR:
        print("TMPDIR is too long for the paths of sockets, so this node uses /tmp.", flush=True)
        os.environ.update(TMPDIR="/tmp", RAY_TMPDIR="/tmp")
    load_plugins(ours.plugin)
    device = find_device(ours.device)
    if not (count := device.count()):
        why = device.why_absent() or "Check the driver and the build of torch."
        raise InputError(f"torch finds no {device.name} device on this node. {why}")
    resources = dict.fromkeys(device.ray_resources[:1], count)
    print(f"This node declares {resources or 'no accelerator'}.", flush=True)
    # GPU is always given, so that Ray does not find the same devices and declare them a second time.
    declared = [f"--num-gpus={resources.pop('GPU', 0)}", f"--resources={json.dumps(resources)}"]
    start = ["-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats", *declared, *theirs]
    os.execve(sys.executable, [sys.executable, *start], NODE_VARIABLES | dict(os.environ))


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
