"""The record of Intel's GPUs."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from engine.devices.accelerator import accelerator, torch_is_older_than
from engine.devices.ipex import load_ipex
from engine.devices.memory import users_allocator_options
from framework.errors import InputError

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_INTEGRATED_GRAPHICS = "0000:00:02.0"
_EXECUTION_UNITS_PER_TILE = 512  # on a Max 1550


def _free_bytes(workers_on_node: int) -> int:
    """Return the free memory. On Battlemage the driver's figure never falls (pytorch 161381), and some give none."""
    total, allocated = torch.xpu.get_device_properties().total_memory, torch.xpu.memory_allocated()
    try:
        return min(_COMMON.free_bytes(workers_on_node), total - allocated)
    except RuntimeError:  # leave a tenth for memory that torch doesn't track
        return int(0.9 * total) - allocated


def _peak_factor(index: int) -> float:
    """Return a device's size in tiles. A Max 1550 appears as two tiles or one card, and some have units disabled."""
    properties = torch.xpu.get_device_properties(index)
    return properties.gpu_eu_count / _EXECUTION_UNITS_PER_TILE if "Max 1550" in properties.name else 1.0


def _has_card() -> bool:
    for folder in _PCI_DEVICES.glob("*"):
        with suppress(OSError):
            is_intel_gpu = ((folder / "vendor").read_text()[:6], (folder / "class").read_text()[:4]) == (
                "0x8086",
                "0x03",
            )
            if is_intel_gpu and folder.name != _INTEGRATED_GRAPHICS:
                return True
    return False


def _why_absent() -> str | None:
    if not _has_card():
        return None
    if getattr(torch.version, "xpu", None) is None:
        return (
            f"This machine has an Intel GPU, but torch {torch.__version__} is built without XPU. Install torch 2.10 or "
            "newer from https://download.pytorch.org/whl/xpu."
        )
    return "torch finds none of this machine's Intel GPUs. Check the Level Zero driver and access to /dev/dri."


def _check(device: torch.device, ranks: int) -> list[str]:
    if device.type != "xpu":
        return []
    if not dist.is_xccl_available():
        raise InputError(f"torch {torch.__version__} is built without XCCL. Install torch 2.10 or newer for XPU.")
    if ranks > 1 and "expandable_segments:True" in users_allocator_options().replace(" ", ""):
        # See intel/torch-xpu-ops 4427.
        raise InputError("expandable_segments:True breaks XCCL's collectives. Take it out of PYTORCH_ALLOC_CONF.")
    warnings = []
    if torch_is_older_than(2, 10):
        warnings.append(
            f"torch {torch.__version__} can neither train with flash attention on XPU nor keep within the device's "
            "memory. Attention is much slower, and running out of memory may hang the device. Use torch 2.10 or newer."
        )
    if ranks > 1 and (launcher := os.environ.get("CCL_PROCESS_LAUNCHER")) != "torchrun":
        warnings.append(f"With CCL_PROCESS_LAUNCHER={launcher}, oneCCL may mistake the ranks' places. Unset it.")
    return warnings


_COMMON = accelerator(
    "xpu",
    "xccl",
    ray_resources=("xpu", "GPU"),  # Ray finds Intel GPUs itself, as GPU, only where dpctl is installed
    has_bf16=lambda: torch.xpu.is_bf16_supported(including_emulation=False),
)
XPU = replace(
    _COMMON,
    free_bytes=_free_bytes,
    driver=lambda index: torch.xpu.get_device_properties(index).driver_version,
    why_absent=_why_absent,
    check=_check,
    load_extensions=load_ipex,
    environment={
        "RAY_EXPERIMENTAL_NOSET_ZE_AFFINITY_MASK": "1",
        "RAY_EXPERIMENTAL_NOSET_ONEAPI_DEVICE_SELECTOR": "1",  # the variable's name before Ray 2.58
        "CCL_ATL_TRANSPORT": "ofi",
        "CCL_PROCESS_LAUNCHER": "torchrun",  # otherwise oneCCL reads MPI's local rank instead of LOCAL_RANK
    },
    visibility_variable="ZE_AFFINITY_MASK",
    allocator_share=0.95,  # when the driver runs out, the device may be lost (intel/torch-xpu-ops 1170)
    leaks_when_emptied=True,  # intel/torch-xpu-ops 3744
    attention="padded",
    compiles=True,
    compiles_on_several=False,
    vllm_sleeps=True,
    peak_tflops={"Max 1550": 419, "Max 1100": 355, "B60": 98, "B580": 110},
    peak_factor=_peak_factor,
)
