"""The versions that a bug report or a stored run needs."""

import platform
from importlib import metadata

_PACKAGES = (
    "windlass-rl",
    "torch",
    "transformers",
    "ray",
    "hydra-core",
    "tokenizers",
    "numpy",
    "pyarrow",
    "intel-extension-for-pytorch",
)


def versions() -> dict[str, str]:
    """Of Python, and of those packages that are installed."""
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    return {"python": platform.python_version()} | {name: package.version for name, package in found.items() if package}
