"""A pool as Ray actors in a placement group, one per device."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from engine.devices import interface_environment, loopback_environment
from engine.devices.world import Seat
from engine.progress import count_compiling_as_slow
from framework.errors import InputError, RunError, brief
from framework.models.buckets import BUCKETS_IN_FLIGHT
from framework.settings.schema import ClusterSettings
from workers.placement import Placement
from workers.pool import Leg, is_slow
from workers.process.bootstrap import Seated, WorkerProcess
from workers.ray.calls import Caller, Late
from workers.ray.heartbeat import Target, Watch, start_heartbeat
from workers.variables import drivers_interfaces, process_environment

T = TypeVar("T")


class _RayWorkerProcess(WorkerProcess):
    def take_assigned_device(self, resource: str | None, is_private: bool, interfaces: Mapping[str, str]) -> Seated:
        """Take the device that Ray chose, unless it is a private Ray, which knows nothing of other runs."""
        start_heartbeat(self._cluster)
        assigned = None if is_private else ray.get_runtime_context().get_accelerator_ids().get(resource or "")
        network = loopback_environment() if is_private else interface_environment(ray.util.get_node_ip_address())
        defaults = {**self._seat.device.environment, **network, **interfaces}
        return self.take_device(defaults, assigned[0] if assigned else None)

    def join(self) -> None:
        super().join()
        count_compiling_as_slow()

    @ray.method(num_returns=2)
    def run_for_others(self, method: Callable[..., T]) -> tuple[T, None]:
        """Return the result and an empty one, which shows the driver a failure without fetching the first."""
        return self.run(None, method), None


class RayPool:
    def __init__(self, plan: Placement, group: Any, seats: Sequence[Seat], cluster: ClusterSettings) -> None:
        self.device, self.size, self.resource = plan.device, len(seats), plan.resource
        self.devices_per_node = seats[0].ranks_per_node
        self.seated: list[Seated] = []
        self._caller, self._cluster = Caller(), cluster
        self._sent: dict[Any, int] = {}  # the rank of each call that `receive` has yet to return
        node_ids = ray.util.placement_group_table(group)["bundles_to_node_id"]
        nodes = {entry["NodeID"]: entry for entry in ray.nodes()}
        self.nodes = [nodes[node_ids[seat.rank // seat.ranks_per_node]] for seat in seats]
        host: Any = ray.remote(_RayWorkerProcess)
        self.hosts = [
            host.options(
                num_cpus=1,
                enable_task_events=False,  # Ray's head would keep a record of every call
                num_gpus=plan.per_worker.get("GPU", 0),
                resources={name: 1 for name in plan.per_worker if name not in ("CPU", "GPU")},
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, seat.rank // seat.ranks_per_node),
                runtime_env={"env_vars": process_environment([plan.device])},
            ).remote(seat, cluster)
            for seat in seats
        ]
        self._targets = [
            Target(host, f"rank {rank} on {node['NodeManagerHostname']} ({node['NodeManagerAddress']})")
            for rank, (host, node) in enumerate(zip(self.hosts, self.nodes, strict=True))
        ]

    def map(
        self,
        method: Callable[..., T],
        arguments: Iterable[tuple[Any, ...]],
        *,
        role: str | None = None,
        timeout_s: float | None = None,
    ) -> list[T]:
        calls = [host.run.remote(role, method, *own) for host, own in zip(self.hosts, arguments, strict=True)]
        watch = Watch(self._targets, self._cluster, is_slow=is_slow(method))
        return self._caller.results(self.named(calls), watch, timeout_s)

    def send(self, rank: int, method: Callable[..., Any], arguments: tuple[Any, ...], *, role: str) -> None:
        self._sent[self.hosts[rank].run.remote(role, method, *arguments)] = rank

    def receive(self) -> tuple[int, Any]:
        calls = {call: self._targets[rank] for call, rank in self._sent.items()}
        place, result = next(self._caller.arrivals(calls, Watch(calls.values(), self._cluster, is_slow=False)))
        return self._sent.pop(list(calls)[place]), result

    def abandon(self) -> None:
        self._caller.give_up("The run is ending.")

    def relay(self, legs: Iterable[Leg], target: "RayPool") -> None:
        """Pass the results through Ray's object store, not the driver.

        The next leg is prepared while one is in transit.
        """
        travelling: deque[tuple[Leg, dict[Any, Target]]] = deque()
        receivers = [Target(host, f"the sampler's {name}") for host, name in target._targets]
        watch = Watch([*self._targets, *receivers], self._cluster, is_slow=False)  # either pool may wait for the other

        def finish_oldest() -> None:
            leg, calls = travelling.popleft()
            leg.finish(self._caller.results(calls, watch)[self.size :])

        for leg in legs:
            sent, ended = zip(*(host.run_for_others.remote(leg.send) for host in self.hosts), strict=True)
            received = {one.host.run.remote(None, leg.receive, *sent): one for one in receivers}
            travelling.append((leg, self.named(ended) | received))
            if len(travelling) == BUCKETS_IN_FLIGHT:
                finish_oldest()
        while travelling:
            finish_oldest()

    def named(self, calls: Sequence[Any]) -> dict[Any, Target]:
        """Pair each rank's call with how a message names its worker."""
        return dict(zip(calls, self._targets, strict=True))


def start_pools(pools: Mapping[str, RayPool], timeout_s: float, private_folder: Path | None) -> None:
    """Take all pools through the stages of the start together, each stage within the time limit."""

    def stage(goal: str, advice: str, call: Callable[[str, Any], Any]) -> list[Any]:
        calls: dict[Any, Target] = {}
        for name, pool in pools.items():
            named = pool.named([call(name, host) for host in pool.hosts])
            calls |= {started: Target(host, f"{name} {worker}") for started, (host, worker) in named.items()}
        try:
            return Caller().results(calls, None, timeout_s)
        except Late as error:
            raise InputError(f"Asked {len(calls)} worker(s) to {goal}. {error} {advice}") from None
        except ray.exceptions.RayTaskError as error:
            raise RunError(f"A worker failed to {goal}. {brief(error.cause)} {advice}") from None

    is_private = private_folder is not None
    seated = iter(
        stage(
            "start and take a device",
            "Check the device's driver there, or raise cluster.start_timeout_s.",
            lambda name, host: host.take_assigned_device.remote(pools[name].resource, is_private, drivers_interfaces()),
        )
    )
    for pool in pools.values():
        pool.seated = [next(seated) for _ in pool.hosts]
    _require_distinct_devices(list(pools.values()))
    # On one machine the ranks meet in a file, because torch's TCP store asks the name server about its clients.
    stores = {
        name: private_folder / f"store-{number}"
        if private_folder
        else pool.hosts[0].open_store.remote(pool.nodes[0]["NodeManagerAddress"])
        for number, (name, pool) in enumerate(pools.items())
    }
    stage(
        "reach rank 0",
        "Nodes have to reach each other on any TCP port.",
        lambda name, host: host.reach_store.remote(stores[name]),
    )
    stage(
        "join their process group",
        "Check the collective library's network settings, such as NCCL_SOCKET_IFNAME or FI_PROVIDER.",
        lambda name, host: host.join.remote(),
    )


def _require_distinct_devices(pools: Sequence[RayPool]) -> None:
    taken = [(n["NodeID"], s.device_index) for pool in pools for n, s in zip(pool.nodes, pool.seated, strict=True)]
    if pools[0].resource and len(set(taken)) < len(taken):
        raise InputError(
            f"Ray's ids for {pools[0].resource} do not fit {pools[0].device.visibility_variable}, so two workers got "
            "one device. Start the nodes with scripts/start_node.py."
        )
