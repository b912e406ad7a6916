"""The settings of devices, nodes and pools."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from framework.settings.types import Count, Gibibytes, Group, Positive, Seconds, Text, as_list, setting


class PoolSettings(Group):
    roles: Annotated[
        tuple[Literal["critic", "reference", "reward", "rollout"], ...], BeforeValidator(as_list), Field(min_length=1)
    ]
    nodes: Count = 1
    devices_per_node: Count = 1
    label_selector: dict[str, str] = Field(default_factory=dict)


class ClusterSettings(Group):
    """The devices and nodes that the run uses."""

    launcher: Literal["ray", "inline"] = setting(
        "ray",
        "ray runs a worker process for each device. inline runs everything in this process, on one device and without"
        " Ray.",
    )
    address: Text | None = setting(
        None,
        "The Ray cluster to join, as HOST:PORT or auto. null means the Ray job's cluster or $RAY_ADDRESS, and "
        "otherwise starts a private Ray on this machine.",
    )
    device: Text = setting("auto", "The kind of device: auto, cpu, cuda, xpu, npu, or one that a plug-in registers.")
    nodes: Count = setting(1, "The nodes that train the actor.")
    devices_per_node: Count | None = setting(
        None,
        "The devices to use on each of those nodes, or on the CPU the processes. null means all accelerators, or one "
        "CPU process.",
    )
    label_selector: dict[str, str] = setting(
        {}, "Ray labels that those nodes must have, such as {ray.io/accelerator-type: H100}."
    )
    device_memory_gib: Gibibytes | None = setting(
        None,
        "The most memory to use on each device, in GiB. `plan` takes it as the size of a device that is not here. "
        "null means all that the device has.",
    )
    offload: bool | Literal["auto"] = setting(
        "auto",
        "Move weights and optimizer state to host memory while they are not in use. auto does so where memory needs "
        "it.",
    )
    sharding: Literal["full", "hybrid"] = setting(
        "full",
        "full shards a model over all of its devices (FSDP). hybrid shards it within each node, and keeps a copy on "
        "every node (HSDP).",
    )
    pools: dict[str, PoolSettings] = setting(
        {},
        "Separate devices for some roles, as {NAME: {roles: [...], nodes: 1, devices_per_node: 1, label_selector: "
        "{}}}. The roles are rollout, critic, reference and reward. A role in no pool shares the actor's devices.",
    )
    start_timeout_s: Seconds = setting(
        120.0, "The seconds to wait for the nodes, and for each stage of the workers' start."
    )
    heartbeat_timeout_s: Seconds = setting(
        120.0, "A worker that sends no heartbeat for this many seconds counts as lost."
    )
    stall_timeout_s: Seconds = setting(
        600.0,
        "A worker counts as lost if it has work, but finishes no forward pass or decoding round for this many seconds.",
    )
    min_nodes: Count | None = setting(
        None, "The fewest nodes with which the run may go on after losing some. null means that it needs them all."
    )
    optimize_device_cache: bool | None = setting(
        None, "Empty the device allocator's cache after each phase of a step. null means false."
    )
    force_compile: bool = setting(
        False, "Keep torch.compile on where Windlass would turn it off as unreliable, such as on several XPUs."
    )
    peak_tflops: Positive | None = setting(
        None,
        "The peak TFLOPS of one device, from which MFU is computed. null takes the known figure for the device, or "
        "measures it on the CPU.",
    )

    @property
    def label_selectors(self) -> dict[str, dict[str, str]]:
        """Return the pools' non-empty label selectors, by the name of their setting."""
        others = {f"cluster.pools.{name}.label_selector": pool.label_selector for name, pool in self.pools.items()}
        return {key: value for key, value in {"cluster.label_selector": self.label_selector, **others}.items() if value}
