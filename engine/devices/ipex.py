"""Loading Intel's extension for PyTorch (IPEX). Its last release is 2.8, since later versions of torch include it."""

import importlib
from importlib import metadata

from framework.errors import brief

_DISTRIBUTION = "intel-extension-for-pytorch"


def load_ipex() -> str | None:
    """Import IPEX if it is installed, and return a note on the outcome, or None if it is not installed.

    It is skipped beside another minor version of torch, where importing it fails.
    """
    try:
        theirs, ours = metadata.version(_DISTRIBUTION), metadata.version("torch")
    except metadata.PackageNotFoundError:
        return None
    if theirs.split(".")[:2] != ours.split(".")[:2]:
        return f"{_DISTRIBUTION} {theirs} does not match torch {ours}, so the run goes on without it."
    try:
        importlib.import_module(_DISTRIBUTION.replace("-", "_"))
    except Exception as error:  # it is optional, and its native libraries fail in many ways
        return f"{_DISTRIBUTION} {theirs} failed to load, so the run goes on without it. {brief(error)}"
    return f"{_DISTRIBUTION} {theirs} is loaded."
