"""The versions that a bug report or a stored run needs."""

import platform
from importlib import metadata

import torch

_PACKAGES = (
    "windlass-rl",
    "torch",
    "transformers",
    "ray",
    "vllm",
    "hydra-core",
    "tokenizers",
    "numpy",
    "pyarrow",
    "intel-extension-for-pytorch",
)


def versions() -> dict[str, str]:
    """Return the versions of Python and of those listed packages that are installed."""
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    installed = {name: package.version for name, package in found.items() if package}
    return {"python": platform.python_version()} | installed | {"torch": str(torch.__version__)}  # names the build
