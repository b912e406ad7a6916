"""What the records of all accelerators share, and the NPU's record, which adds little to that."""

import importlib
import importlib.util
from functools import partial
from typing import Any

import torch

from engine.devices.host_limits import usable_cores
from engine.devices.record import HOST_BACKEND, Device

_MOST_THREADS = 16  # the host only converts and copies weights, for which more threads are no faster


def _namespace(name: str) -> Any:
    """Return `torch.<name>`, which a plug-in package called `torch_<name>` may have to add first."""
    if not hasattr(torch, name) and importlib.util.find_spec(f"torch_{name}"):
        importlib.import_module(f"torch_{name}")
    return getattr(torch, name, None)


def _count(name: str) -> int:
    namespace = _namespace(name)
    return namespace.device_count() if namespace is not None and namespace.is_available() else 0


def _bind(name: str, index: int, workers_on_node: int) -> torch.device:
    """Select a device. All stay visible, since a mask per rank can hang oneCCL (uxlfoundation/oneCCL 217)."""
    # Ray limits an actor to one thread by default.
    torch.set_num_threads(min(max(usable_cores() // workers_on_node, 1), _MOST_THREADS))
    _namespace(name).set_device(index)
    _namespace(name).init()  # otherwise a device mesh picks a device of its own
    return torch.device(name, index)


def _free_bytes(name: str, workers_on_node: int) -> int:
    namespace = _namespace(name)
    return namespace.mem_get_info()[0] + namespace.memory_reserved() - namespace.memory_allocated()


def accelerator(name: str, backend: str, **particulars: Any) -> Device:
    """Return the record of a device that torch serves as `torch.<name>`."""
    return Device(
        name=name,
        process_group=f"cpu:{HOST_BACKEND},{name}:{backend}",
        count=partial(_count, name),
        bind=partial(_bind, name),
        synchronize=lambda: _namespace(name).synchronize(),
        free_bytes=partial(_free_bytes, name),
        empty_cache=lambda: _namespace(name).empty_cache(),
        describe=lambda index: _namespace(name).get_device_name(index),
        uuid=lambda index: str(getattr(_namespace(name).get_device_properties(index), "uuid", "")),
        **particulars,
    )


def torch_is_older_than(major: int, minor: int) -> bool:
    return tuple(map(int, torch.__version__.split(".")[:2])) < (major, minor)


NPU = accelerator(
    "npu",
    "hccl",
    ray_resources=("NPU",),
    has_bf16=lambda: _namespace("npu").is_bf16_supported(),
    environment={"RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES": "1"},
    visibility_variable="ASCEND_RT_VISIBLE_DEVICES",
    fused_optimizer=False,
)
