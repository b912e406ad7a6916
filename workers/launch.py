"""Choosing where a run's workers live: inline, in a private Ray, or on a Ray cluster."""

import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager

from engine.registry import find_device
from engine.sampler.backend import choose_backend, vllm_version
from framework.settings.schema import ClusterSettings, Settings
from workers.inline import InlineSite
from workers.placement import plan_here
from workers.pool import Site


def cluster_address(cluster: ClusterSettings) -> str | None:
    """Return the address of the cluster to join, or None for this machine. In a Ray job, Ray sets RAY_ADDRESS."""
    address = None if cluster.launcher == "inline" else cluster.address or os.environ.get("RAY_ADDRESS")
    return None if address in ("", "local") else address  # "local" is Ray's word for a new instance


def check_request(settings: Settings, roles: Collection[str]) -> None:
    """Refuse a request for devices or a back end that clearly can't be met, before anything is fetched or started."""
    if cluster_address(cluster := settings.cluster) is None:
        plan = plan_here(cluster, roles)
        for pool in (pool for pool in plan.pools if "rollout" in pool.roles):
            choose_backend(settings.rollout, plan.device, [vllm_version()], pool.devices_per_node, is_alone=False)
    elif cluster.device != "auto":
        find_device(cluster.device)


@contextmanager
def open_site(cluster: ClusterSettings, roles: Collection[str]) -> Iterator[Site]:
    with ExitStack() as stack:
        if cluster.launcher == "inline":
            yield InlineSite(plan_here(cluster, roles), cluster, stack)
            return
        # Import Ray only here: the inline launcher never needs it, and it reads some variables on import.
        from workers.ray.connect import joined_ray, private_ray

        address, local = cluster_address(cluster), None
        if address is None:
            plan = plan_here(cluster, roles)
            local = plan, stack.enter_context(private_ray(plan.nodes[0].resources, cluster))
        else:
            stack.enter_context(joined_ray(address, cluster))
        from workers.ray.site import RaySite

        yield stack.enter_context(closing(RaySite(cluster, roles, local)))
