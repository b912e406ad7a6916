"""Start Ray on this node, with its accelerators declared as Windlass asks for them. It runs until it is ended.

Any other argument goes to `ray start`: --head on the first node, and --address HOST:PORT on the others.
"""

import argparse
import json
import os
import sys

from engine.registry import find_device
from framework.errors import InputError
from trainer.plugins import load_plugins


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--device", default="auto", help="as cluster.device; one that is named has to be there")
    parser.add_argument("--plugin", action="append", default=[], help="as run.plugins")
    ours, theirs = parser.parse_known_args()
    load_plugins(ours.plugin)
    device = find_device(ours.device)
    if not (count := device.count()):
        raise InputError(f"torch finds no {device.name} device on this node. Check the driver and the build of torch.")
    resources = dict.fromkeys(device.ray_resources[:1], count)
    print(f"This node declares {resources or 'no accelerator'}.", flush=True)
    # GPU is always given, so that Ray does not find the same devices and declare them a second time.
    declared = [f"--num-gpus={resources.pop('GPU', 0)}", f"--resources={json.dumps(resources)}"]
    start = ["-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats", *declared, *theirs]
    os.execv(sys.executable, [sys.executable, *start])


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
