"""The record of NVIDIA's GPUs."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engine.devices.accelerator import accelerator, torch_is_older_than
from framework.errors import InputError

_DRIVER_FILE = Path("/proc/driver/nvidia/version")
_OLDEST_DRIVER = {"11": 450, "12": 525, "13": 580}  # by CUDA's major version
_has_captured = False


def _bind(index: int, workers_on_node: int) -> torch.device:
    # From Hopper on, SDPA prefers cuDNN. That builds a plan for every new shape, gives NaN gradients at some lengths
    # (pytorch 196678), and can corrupt decoding (pytorch 193893).
    torch.backends.cuda.enable_cudnn_sdp(False)
    return _COMMON.bind(index, workers_on_node)


def _driver(index: int) -> str | None:
    with suppress(OSError):
        return next(iter(re.findall(r"\b\d{3}\.\d+[.\d]*", _DRIVER_FILE.read_text())), None)
    return None


def _why_absent() -> str | None:
    if (driver := _driver(0)) is None:
        return None
    if (build := torch.version.cuda) is None:
        return f"This machine has NVIDIA's driver, but torch {torch.__version__} is built without CUDA. PyPI's has it."
    if int(driver[:3]) < (oldest := _OLDEST_DRIVER.get(build.partition(".")[0], 0)):
        return (
            f"NVIDIA's driver {driver} is too old for torch {torch.__version__}, whose CUDA {build} needs driver "
            f"{oldest} or newer. Update the driver, or install a build of torch for an older CUDA."
        )
    return None


def _check(device: torch.device, ranks: int) -> list[str]:
    if device.type != "cuda" or torch.version.cuda is None:  # ROCm also calls itself CUDA
        return []
    name, (major, minor) = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
    built = [(kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", str(torch.cuda.get_arch_list()))]
    # Machine code runs on later devices of its own generation, and PTX on all later ones.
    runs = (number <= 10 * major + minor and (kind == "compute" or number // 10 == major) for kind, number in built)
    if built and not any(runs):
        wanted = "CUDA 12.8 or newer" if major >= 10 else "CUDA 12.6"
        raise InputError(
            f"torch {torch.__version__} has no kernels for the {name}, whose compute capability is {major}.{minor}. "
            f"Install a build of torch for {wanted}."
        )
    if major < 8:
        return [f"The {name} has neither bf16 nor flash attention, so it is slow. Both need an A100 or a newer GPU."]
    if torch_is_older_than(2, 11):
        return [f"On torch {torch.__version__}, attention takes a call per sequence. torch 2.11 or newer takes one."]
    return []


def _capture(call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Capture the call as a CUDA graph. It runs once first, since libraries can't initialise during a capture.

    A device synchronisation would spoil the capture and leave torch in a bad state. So until a capture has succeeded,
    which happens in the probe, that first run raises an error on any synchronisation. Later, that debug mode would also
    affect a save that runs in the background.
    """
    global _has_captured
    mode = torch.cuda.get_sync_debug_mode()
    graph, stream = torch.cuda.CUDAGraph(), _capturing_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda.set_sync_debug_mode(mode if _has_captured else "error")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):  # a save may use the device
            output = call()
    torch.cuda.current_stream().wait_stream(stream)
    _has_captured = True

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


@cache
def _capturing_stream() -> Any:
    """Return the one stream for all captures, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream()


_COMMON = accelerator(
    "cuda", "nccl", ray_resources=("GPU",), has_bf16=lambda: torch.cuda.is_bf16_supported(including_emulation=False)
)
CUDA = replace(
    _COMMON,
    bind=_bind,
    driver=_driver,
    why_absent=_why_absent,
    check=_check,
    environment={"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"},
    visibility_variable="CUDA_VISIBLE_DEVICES",
    # Micro-batches of every size beside a large KV cache would otherwise cut the memory into unusable pieces.
    allocator_options="expandable_segments:True",
    attention="varlen",
    compiles=True,
    capture=_capture,
    reads_block_tables=True,
    vllm_sleeps=True,
    vllm_compiles=True,
    peak_tflops={
        "GB200": 2500,
        "B200": 2250,
        "H200 NVL": 835,
        "H200": 989,
        "H100 NVL": 835,
        "H100 PCIe": 756,
        "H100 80GB HBM3": 989,
        "L40S": 362,
        "A100": 312,
    },
)
