"""A Ray cluster's nodes, and the placement groups that reserve them."""

import logging
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from engine.registry import known_devices
from framework.errors import InputError, brief
from framework.settings import ClusterSettings
from workers.nodes import Node, this_node
from workers.placement import Plan, PoolShape, TooSmall, plan_on
from workers.pool import Pool
from workers.ray_pool import RayPool, start_pools
from workers.variables import process_environment

log = logging.getLogger("windlass")


class RaySite:
    def __init__(self, cluster: ClusterSettings, roles: Collection[str], local: tuple[Plan, Path] | None) -> None:
        """A private Ray comes with the plan that it was started for, and a folder for its ranks to meet in."""
        self._cluster, self._roles, self._local = cluster, roles, local
        self._surveyed: dict[str, Node] = {}

    def nodes(self) -> list[Node]:
        """Each node is asked itself: the driver's may have no accelerator, and GPU doesn't say whose it is."""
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
                node, id=node_id, address=entry["NodeManagerAddress"], resources=resources
            )
        return sorted((self._surveyed[node_id] for node_id in alive), key=lambda node: (node.hostname, node.address))

    def plan(self, may_shrink: bool = False) -> Plan:
        if self._local:
            return self._local[0]
        timeout_s = self._cluster.start_timeout_s
        deadline, has_said = time.monotonic() + timeout_s, False
        while True:
            try:
                return plan_on(self.nodes(), self._cluster, self._roles)
            except TooSmall as error:
                if time.monotonic() > deadline:
                    if may_shrink and (plan := self._smaller_plan()):
                        return plan
                    raise InputError(f"{error}\nNo more came within cluster.start_timeout_s={timeout_s:g}.") from None
                if not has_said:
                    log.info("%s\nWaiting up to %g s for more nodes.", error, timeout_s)
                has_said = True
                time.sleep(1)

    def _smaller_plan(self) -> Plan | None:
        cluster = self._cluster
        for nodes in range(cluster.nodes - 1, (cluster.min_nodes or cluster.nodes) - 1, -1):
            with suppress(TooSmall):
                return plan_on(self.nodes(), cluster.model_copy(update={"nodes": nodes}), self._roles)
        return None

    def start(self, plan: Plan) -> dict[str, Pool]:
        # The widest first, or a narrow pool might take a place on the only node that the wide one fits.
        groups = {p.name: self._reserve(plan, p) for p in sorted(plan.pools, key=lambda p: -p.devices_per_node)}
        node_ids = {
            name: [node for _, node in sorted(ray.util.placement_group_table(group)["bundles_to_node_id"].items())]
            for name, group in groups.items()
        }
        seats = plan.seats(node_ids, hybrid=self._cluster.sharding == "hybrid")
        pools = {name: RayPool(plan, groups[name], seats[name], self._cluster) for name in seats}
        start_pools(pools, self._cluster.start_timeout_s, self._local[1] if self._local else None)
        return dict(pools)

    def _reserve(self, plan: Plan, pool: PoolShape) -> Any:
        able = {"ray.io/node-id": f"in({','.join(node.id for node in plan.nodes)})"}
        group = ray.util.placement_group(
            plan.bundles(pool), "STRICT_SPREAD", bundle_label_selector=None if self._local else [able] * pool.nodes
        )
        if not group.wait(timeout_s := self._cluster.start_timeout_s):
            available = ray.available_resources()
            free = ", ".join(f"{available.get(name, 0):g} {name}" for name in plan.per_worker)
            raise InputError(
                f"Asked for {plan}. The nodes for {', '.join(pool.roles)} were not free within "
                f"cluster.start_timeout_s={timeout_s:g}; does another job hold them? Free in all: {free}. Found:"
                + "".join(f"\n  {node}" for node in self.nodes())
            )
        return group
