"""Whether a Ray cluster has an autoscaler, and asking it for nodes."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
import ray

from framework.errors import InputError, brief
from workers.placement import Placement, PoolShape

_HEAD = "node:__internal_head__"  # a resource that only the head declares
_RELEASE_TIMEOUT_S = 10.0


def placement_group(plan: Placement, pool: PoolShape, selector: Mapping[str, str]) -> Any:
    """Ask Ray for a pool's nodes. An autoscaler adds nodes for as long as the group is pending."""
    selectors = [dict(selector)] * pool.nodes if selector else None
    return ray.util.placement_group(plan.bundles(pool), "STRICT_SPREAD", bundle_label_selector=selectors)


class Demand:
    """What a run that waits for nodes asks the autoscaler for, in the form of placement groups.

    `request_resources` would not do: a cluster has one such request, which each job overwrites, which outlives a
    killed driver, and which counts nodes that are busy with other jobs.
    """

    def __init__(self) -> None:
        self._wanted: list[tuple[str | None, tuple[PoolShape, ...]]] = []
        self._groups: list[Any] = []

    def ask_for(self, plans: Sequence[Placement]) -> None:
        """Replace the earlier demand, unless it is the same."""
        if (wanted := [(plan.resource, plan.pools) for plan in plans]) != self._wanted:
            self.close()
            self._wanted = wanted
            self._groups = [placement_group(p, pool, pool.label_selector) for p in plans for pool in p.placing_order]

    def close(self) -> None:
        """Withdraw the demand, and wait until Ray shows its devices as free.

        Until then, a new placement group would start yet another node.
        """
        ids = [group.id.hex() for group in self._groups]  # the resources that a group holds have its id in their names
        for group in self._groups:
            ray.util.remove_placement_group(group)
        self._wanted, self._groups = [], []
        deadline = time.monotonic() + _RELEASE_TIMEOUT_S
        while ids and time.monotonic() < deadline:
            time.sleep(0.2)
            ids = [held for held in ids if any(held in name for name in ray.available_resources())]


def has_autoscaler(timeout_s: float) -> bool:
    """Return whether the cluster can grow, judging by the head's monitor process. Ray has no call for this.

    On a fixed cluster, the monitor runs without an autoscaling config. `ray up` gives it one, and KubeRay's autoscaler
    replaces it with a container of its own.
    """

    # This is nested, so that Ray pickles it by value and the head does not import torch.
    def has_plain_monitor(session: str) -> bool:
        commands = (" ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))
        monitors = [text for text in commands if session in text and "/autoscaler/" in text and "monitor.py" in text]
        return any("--autoscaling-config" not in text for text in monitors)

    head = next(entry for entry in ray.nodes() if entry["Alive"] and _HEAD in entry["Resources"])
    task: Any = ray.remote(num_cpus=0, max_calls=1, resources={_HEAD: 0.001})(has_plain_monitor)
    try:
        return not ray.get(task.remote(Path(head["RayletSocketName"]).parents[1].name), timeout=timeout_s)
    except ray.exceptions.RayError as error:
        raise InputError(
            f"No node has an accelerator, and the head did not say whether more can come. Set cluster.device. "
            f"{brief(error)}"
        ) from None
