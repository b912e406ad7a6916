"""Which environment variables Ray's nodes and workers get."""

import os
import re
from collections.abc import Iterable

from engine.devices import Device

# These are for any Ray node that Windlass starts. By default Ray frees objects once a second, by which time a transfer
# of weights has filled gigabytes of its store, in fresh pages that cost more than the copy itself. It also runs workers
# at nice 15, where any busy process beside them takes nearly all of a core.
NODE_VARIABLES = {"RAY_free_objects_period_milliseconds": "0", "RAY_worker_niceness": "0"}
_FORWARDED = ("NCCL_", "GLOO_", "CCL_", "HCCL_", "FI_", "VLLM_", "PYTORCH_", "TORCH_NCCL_", "TORCH_DISTRIBUTED_")
# Ray shows a worker's variables on its dashboard, so secrets are not forwarded. Nor are variables that identify one
# process or node.
_KEPT_BACK = re.compile(r"_(KEY|SECRET|PASSWORD|TOKEN|HOST_IP|HOSTID|IF_IP|LOCAL_RANK|LOCAL_SIZE)(_|$)")
_INTERFACES = ("_IFNAME", "_IFACE", "_HCA")


def _forwarded() -> dict[str, str]:
    return {n: value for n, value in os.environ.items() if n.startswith(_FORWARDED) and not _KEPT_BACK.search(n)}


def process_environment(devices: Iterable[Device]) -> dict[str, str]:
    """Return the variables that a worker's process starts with. They replace its node's own."""
    ours = {name: value for device in devices for name, value in device.environment.items()}
    ours["RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO"] = "0"  # Ray would hide devices from a worker with a custom resource
    needed_at_start = {
        n: os.environ.get(n, value) for n, value in ours.items() if n.startswith(("RAY_", "GLIBC_")) or n in os.environ
    }
    return needed_at_start | {name: value for name, value in _forwarded().items() if not name.endswith(_INTERFACES)}


def drivers_interfaces() -> dict[str, str]:
    """Return the variables that name network interfaces. Nodes differ in those, so a node's own value comes first."""
    return {name: value for name, value in _forwarded().items() if name.endswith(_INTERFACES)}
