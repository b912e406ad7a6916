"""A Ray cluster's nodes, and the placement groups that reserve them."""

import logging
import time
from collections.abc import Collection
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from engine.progress import bounded_wait
from engine.registry import known_devices
from framework.agents.hosts import ProcessHosts
from framework.agents.interface import Hosts
from framework.errors import InputError, brief
from framework.settings.schema import ClusterSettings
from workers.nodes import Node, this_node
from workers.placement import Placement, PoolShape, TooSmall, can_work, plan_on
from workers.pool import Pool
from workers.ray.autoscaler import Demand, has_autoscaler, placement_group
from workers.ray.pool import RayPool, start_pools
from workers.ray.spread import SpreadProcesses
from workers.variables import process_environment

log = logging.getLogger("windlass")


class RaySite:
    def __init__(self, cluster: ClusterSettings, roles: Collection[str], local: tuple[Placement, Path] | None) -> None:
        """Set up the site.

        For a private Ray, `local` has the plan it was started for and a folder for the rendezvous.
        """
        self._cluster, self._roles, self._local = cluster, roles, local
        self._surveyed: dict[str, Node] = {}
        self._taken: set[str] = set()  # the nodes that have workers
        self._stack = ExitStack()

    def close(self) -> None:
        self._stack.close()

    def nodes(self) -> list[Node]:
        """Ask each node what it has. The driver's may have no accelerator, and Ray's GPU resource names no vendor."""
        if self._local:
            return list(self._local[0].nodes)
        alive = {entry["NodeID"]: entry for entry in ray.nodes() if entry["Alive"]}
        kinds = known_devices()
        survey: Any = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(this_node)
        calls = {
            node_id: survey.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
                runtime_env={"env_vars": process_environment(kinds)},
            ).remote(kinds)
            for node_id in alive.keys() - self._surveyed.keys()
        }
        deadline = time.monotonic() + max(self._cluster.start_timeout_s, 60)  # they have to import torch
        for node_id, call in calls.items():
            entry = alive[node_id]
            try:
                node = ray.get(call, timeout=max(deadline - time.monotonic(), 0.1))
            except ray.exceptions.RayError as error:
                node = Node(entry["NodeManagerHostname"], failure=brief(getattr(error, "cause", None) or error))
            wanted = {"CPU", *(name for kind in kinds for name in kind.ray_resources)}
            resources = {name: amount for name, amount in entry["Resources"].items() if name in wanted}
            self._surveyed[node_id] = replace(
                node, id=node_id, address=entry["NodeManagerAddress"], resources=resources, labels=entry["Labels"]
            )
        return sorted((self._surveyed[node_id] for node_id in alive), key=lambda node: (node.hostname, node.address))

    def plan(self, may_shrink: bool = False) -> Placement:
        if self._local:
            return self._local[0]
        with closing(Demand()) as demand:
            plan = self._wait_for_nodes(demand, may_shrink)
        if self._cluster.device == "auto" and plan.resource is None:
            log.warning(
                "No node of the cluster has an accelerator, so the run uses CPUs. "
                "Set cluster.device=cpu to silence this."
            )
        return plan

    def _wait_for_nodes(self, demand: Demand, may_shrink: bool) -> Placement:
        timeout_s = self._cluster.start_timeout_s
        deadline, has_said = time.monotonic() + timeout_s, False
        while True:
            try:
                return self._plan_for(self._cluster)
            except TooSmall as error:
                if time.monotonic() > deadline:
                    if may_shrink and (plan := self._smaller_plan()):
                        return plan
                    raise InputError(f"{error}\nNo more came within cluster.start_timeout_s={timeout_s:g}.") from None
                demand.ask_for(error.wanted)
                if not has_said:
                    log.info("%s\nWaiting up to %g s for more nodes.", error, timeout_s)
                has_said = True
                time.sleep(1)

    def _plan_for(self, cluster: ClusterSettings) -> Placement:
        nodes = self.nodes()
        is_open = cluster.device == "auto" and not any(n.devices for n in nodes if n.matches(cluster.label_selector))
        return plan_on(nodes, cluster, self._roles, may_grow=is_open and self._has_autoscaler)

    @cached_property
    def _has_autoscaler(self) -> bool:
        return has_autoscaler(max(self._cluster.start_timeout_s, 60))

    def _smaller_plan(self) -> Placement | None:
        cluster = self._cluster
        for nodes in range(cluster.nodes - 1, (cluster.min_nodes or cluster.nodes) - 1, -1):
            with suppress(TooSmall):
                return self._plan_for(cluster.model_copy(update={"nodes": nodes}))
        return None

    def start(self, plan: Placement) -> dict[str, Pool]:
        groups = {pool.name: self._reserve(plan, pool) for pool in plan.placing_order}
        node_ids = {
            name: [node for _, node in sorted(ray.util.placement_group_table(group)["bundles_to_node_id"].items())]
            for name, group in groups.items()
        }
        self._taken = {node_id for ids in node_ids.values() for node_id in ids}
        for node in () if self._local else self.nodes():  # this surveys those that have joined since the plan
            if node.id in self._taken and not can_work(node, plan.device):
                raise InputError(
                    f"Ray chose a new node that cannot run {plan.device.name} workers. Mend it, or keep the run off "
                    f"its kind with cluster.label_selector.\n  {node}"
                )
        seats = plan.seats(node_ids, hybrid=self._cluster.sharding == "hybrid")
        pools = {name: RayPool(plan, groups[name], seats[name], self._cluster) for name in seats}
        start_pools(pools, self._cluster.start_timeout_s, self._local[1] if self._local else None)
        return dict(pools)

    def spread_hosts(self, hosts: ProcessHosts) -> Hosts:
        if self._local or not hosts.setup.entries:  # a private Ray has only the driver's node
            return hosts
        processes = self._stack.enter_context(closing(SpreadProcesses(hosts.setup, self._taken, self._cluster)))
        with bounded_wait():
            processes.load()
        return hosts.on(processes, len(self._taken))

    def _reserve(self, plan: Placement, pool: PoolShape) -> Any:
        # Naming the nodes to avoid, rather than those to use, lets an autoscaler add nodes where ours are busy.
        unable = ",".join(node.id for node in self._surveyed.values() if not can_work(node, plan.device))
        avoided = {"ray.io/node-id": f"!in({unable})"} if unable else {}
        group = placement_group(plan, pool, {**avoided, **pool.label_selector})
        if not group.wait(timeout_s := self._cluster.start_timeout_s):
            available = ray.available_resources()
            free = ", ".join(f"{available.get(name, 0):g} {name}" for name in plan.per_worker)
            raise InputError(
                f"Asked for {plan}. The nodes for {', '.join(pool.roles)} were not free within "
                f"cluster.start_timeout_s={timeout_s:g}; does another job hold them? Free in all: {free}. Found:"
                + "".join(f"\n  {node}" for node in self.nodes())
            )
        return group
