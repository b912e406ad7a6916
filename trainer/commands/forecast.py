"""The memory model for a run that has no workers, and the changes that would make it fit."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from engine.devices import Device
from engine.devices.world import Seat, describe_hardware
from engine.model.footprint import measure
from engine.registry import find_device, known_devices
from engine.sampler.backend import NEWEST_VLLM, choose_backend, vllm_version
from framework.dotted import changed, value_of
from framework.errors import InputError
from framework.models.adapters import find_adapter, find_base
from framework.models.buckets import BUCKET_BYTES, BUCKETS_IN_FLIGHT
from framework.models.sources import find_model
from framework.planning.fitting import Fit, fit_pool, work_of
from framework.planning.memory import WORKER_BYTES, Footprint, driver_bytes
from framework.roles import ROLES, roles_of
from framework.sampling import Backend
from framework.settings.schema import PoolSettings, Settings
from trainer.startup.roles import spec_of
from workers.launch import cluster_address
from workers.placement import PoolShape, pool_shapes

_BATCH_BYTES_PER_TOKEN = 40  # its id, its mask and its columns
_MOST_PER_NODE, _MOST_NODES, _SHORTEST_TOKENS = 8, 128, 64
_AUTOMATIC = [f"{role}.tokens_per_micro_batch" for role in ("actor", "critic", "reward.model")]
_AUTOMATIC += [
    "actor.activation_checkpointing",
    "critic.activation_checkpointing",
    "rollout.cache_gib",
    "cluster.offload",
]


@dataclass(frozen=True)
class PoolForecast:
    shape: PoolShape
    fit: Fit
    host_bytes: dict[str, int]  # per node


@dataclass(frozen=True)
class Forecast:
    device: str
    pools: list[PoolForecast]  # the actor's comes first

    @property
    def fits(self) -> bool:
        return all(pool.fit.fits for pool in self.pools)


class Forecaster:
    """Forecasts memory for these settings, and for others with the same models and kind of device."""

    def __init__(self, settings: Settings) -> None:
        self._settings, cluster = settings, settings.cluster
        self._device, is_here = _device(settings), cluster.device_memory_gib is None
        if is_here and not self._device.count():
            raise InputError(
                f"There is no {self._device.name} device here. Give its size as cluster.device_memory_gib."
            )
        if is_here and cluster_address(cluster) is not None:
            raise InputError("`plan` does not ask a cluster. Give its cluster.device and cluster.device_memory_gib.")
        policy = find_base(settings.model, weights=False)
        self.sources = dict.fromkeys(roles_of(settings), policy)
        for role in self.sources:
            if path := ROLES[role].own_path(settings):
                key = ROLES[role].model_key
                revision = value_of(settings, f"{key}.revision")
                self.sources[role] = find_model(
                    f"{key}.path", path, policy.trust_remote_code, revision=revision, weights=False
                )
        self._adapter = find_adapter(settings.model.lora, 0)

    def forecast(self, settings: Settings) -> Forecast:
        cluster, device = settings.cluster, self._device
        is_here = cluster.device_memory_gib is None
        has_bf16 = device.has_bf16() if is_here or not device.ray_resources else True
        is_bf16 = has_bf16 if settings.model.dtype == "auto" else settings.model.dtype == "bf16"
        dtype = torch.bfloat16 if is_bf16 else torch.float32
        all_of_a_node = device.count() if is_here and cluster.launcher == "ray" else 1
        shapes, pools = pool_shapes(cluster, roles_of(settings), device, all_of_a_node), []
        for shape in shapes:
            on_one_node = all(other.nodes == 1 for other in shapes)
            neighbours = sum(other.size for other in shapes) if on_one_node else shape.devices_per_node
            seat = Seat(device, 0, shape.nodes, shape.devices_per_node, neighbours, cluster.sharding == "hybrid")
            hardware = describe_hardware(seat, settings, dtype.itemsize, is_here=is_here)
            footprints = {role: self._footprint(role, settings, dtype) for role in shape.roles}
            fit = fit_pool(settings, footprints, hardware, _backend(settings, device, shape), trains=True)
            pools.append(PoolForecast(shape, fit, _host_bytes(settings, shape, fit)))
        return Forecast(device.name, pools)

    def _footprint(self, role: str, settings: Settings, dtype: torch.dtype) -> Footprint:
        adapter = self._adapter or find_adapter(settings.model.lora, 0)  # a remedy may add one
        spec = spec_of(role, settings, self.sources[role], adapter, trains=True)
        return measure(spec.source, spec.head, dtype, spec.adapter, spec.fast_path)

    def remedies(self) -> list[list[str]]:
        """Return sets of overrides, each of which makes the run fit.

        They reset settings to `auto` where that is needed.
        """
        settings, found = self._settings, []
        automatic = {key: "auto" for key in _AUTOMATIC if value_of(settings, key) != "auto"}
        automatic = {key: "auto" for key in automatic if "critic" in roles_of(settings) or not key.startswith("critic")}
        is_enough = self._fits(automatic)
        for trials in [[automatic], *_trials(settings, self.forecast(settings))]:
            trials = trials if is_enough else [automatic | changes for changes in trials]
            if changes := next(filter(self._fits, trials), None):
                found.append(
                    [text for k, v in changes.items() if value_of(settings, k) != v for text in _overrides(k, v)]
                )
        return found

    def _fits(self, changes: dict[str, Any]) -> bool:
        try:
            return self.forecast(changed(self._settings, changes)).fits
        except InputError:  # such as LoRA on a model that peft cannot adapt
            return False


def _device(settings: Settings) -> Device:
    """Return the device to plan for. Without an accelerator here, a size alone means the preferred accelerator."""
    device = find_device(settings.cluster.device)
    is_absent = settings.cluster.device == "auto" and settings.cluster.device_memory_gib and not device.ray_resources
    return known_devices()[0] if is_absent else device


def _backend(settings: Settings, device: Device, shape: PoolShape) -> Backend:
    """Choose the back end as on this machine, except that settings that need vLLM are taken to find it."""
    rollout = settings.rollout
    if "rollout" not in shape.roles:
        return Backend("native")
    version = "{}.{}".format(*NEWEST_VLLM) if rollout.needing_vllm else vllm_version()
    return choose_backend(rollout, device, [version], shape.devices_per_node, is_alone=len(shape.roles) == 1)[0]


def export_bytes(settings: Settings, fit: Fit) -> int:
    """Return the size of the weights that the actor of this pool exports."""
    model = fit.models["actor"].model
    itemsize = 2 if model.is_stored_in_bf16 and settings.model.export_dtype == "source" else 4
    return (model.parameters + model.only_exported) * itemsize


def _host_bytes(settings: Settings, shape: PoolShape, fit: Fit) -> dict[str, int]:
    workers, actor = shape.devices_per_node, fit.models.get("actor")
    batch = work_of("actor", settings, shape.nodes, is_update=False).tokens(False) * _BATCH_BYTES_PER_TOKEN
    relays = settings.algorithm.is_online and (actor is None) != (fit.sampler is None)
    bucket = BUCKET_BYTES
    if fit.sampler:  # a bucket is never less than one layer
        model = fit.sampler.model
        bucket = max(bucket, fit.hardware.itemsize * max(model.vocabulary * model.width, model.largest_layer))
    staging = workers * sum(model.saved_bytes for model in fit.models.values())
    return {
        "workers": workers * (fit.peak_bytes if fit.hardware.is_host else WORKER_BYTES),
        "driver_and_ray": driver_bytes(settings),
        "offload": workers * fit.offloaded_bytes,
        "checkpoint_staging": staging,
        "export_beyond_staging": max(export_bytes(settings, fit) - staging, 0) if actor else 0,
        "weight_slots": BUCKETS_IN_FLIGHT * bucket if actor is None and fit.sampler else 0,
        "object_store": (batch + relays * BUCKETS_IN_FLIGHT * bucket) * (settings.cluster.launcher == "ray"),
    }


def _trials(settings: Settings, forecast: Forecast) -> Iterator[list[dict[str, Any]]]:
    """Yield, for each kind of remedy, a list of ever stronger changes."""
    shape, hardware = forecast.pools[0].shape, forecast.pools[0].fit.hardware
    if not settings.model.fast_path:
        yield [{"model.fast_path": True}]
    if not hardware.is_host:
        per_node, ray = max(shape.devices_per_node, _MOST_PER_NODE), {"cluster.launcher": "ray"}
        yield [
            ray | {"cluster.sharding": "full", "cluster.devices_per_node": min(size, per_node), "cluster.nodes": nodes}
            for size in (shape.size * 2**power for power in range(11))
            if (nodes := -(-size // per_node)) <= _MOST_NODES
        ]
        if "rollout" in shape.roles and not settings.cluster.pools:
            own = {"cluster.pools": {"sampling": PoolSettings(roles=("rollout",))}}
            yield [ray | {"cluster.devices_per_node": shape.devices_per_node} | own]
    if not settings.model.lora.is_on:
        yield [{"model.lora.rank": 16}]
    if hardware.itemsize == 4:
        yield [{"model.dtype": "bf16"}]
    online = settings.algorithm.is_online
    lengths = ["data.max_prompt_tokens", "rollout.max_new_tokens"] if online else ["data.max_tokens"]
    shorter = [{key: value_of(settings, key) >> power for key in lengths} for power in range(1, 12)]
    yield [limits for limits in shorter if min(limits.values()) and sum(limits.values()) >= _SHORTEST_TOKENS]


def _overrides(key: str, value: Any) -> list[str]:
    if key == "cluster.pools":
        return [f"{key}.{name}.roles={pool.roles[0]}" for name, pool in value.items()]
    return [f"{key}={str(value).lower()}"]
