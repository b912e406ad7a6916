"""Recognising the failures that devices and their libraries report as a plain RuntimeError."""

import torch

# Level Zero also reports exhaustion as a lack of resources (pytorch 177714, intel/torch-xpu-ops 3155).
_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "OUT_OF_DEVICE_MEMORY",
    "OUT_OF_RESOURCES",
    "_ALLOC_FAILED",
    "bad_alloc",
)
# An illegal address or a failed assertion is not listed, since it would happen again after a restart.
_LOST = (
    "DEVICE_LOST",
    "DEVICE_REQUIRES_RESET",
    "oneCCL",
    "NCCL error",
    "uncorrectable ECC error",
    "uncorrectable NVLink error",
    "unspecified launch failure",
)


def _says(error: BaseException, phrases: tuple[str, ...]) -> bool:
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)


def is_out_of_memory(error: BaseException) -> bool:
    return _says(error, _OUT_OF_MEMORY) or isinstance(error, MemoryError | torch.OutOfMemoryError)


def is_device_lost(error: BaseException) -> bool:
    """Return whether the device or its collective library has failed, so that only a new process can go on."""
    return _says(error, _LOST)
