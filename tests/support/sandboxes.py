"""The mark for tests that need a working sandbox."""

import pytest

from framework.sandbox import Limits, SandboxError, require_sandbox


def _why_not():
    try:
        require_sandbox(Limits())
    except SandboxError as error:
        return str(error).splitlines()[0]
    return ""


needs_sandbox = pytest.mark.skipif(bool(reason := _why_not()), reason=reason)
