"""How long torch's threads spin while they wait for each other. OpenMP reads that once, as torch is imported."""

import os

# libgomp's default of 300,000 rounds lasts for milliseconds. Beside a busy process, a thread then spends its share of
# the core on waiting for one that is not running. This many still bridge the gap between two operations.
_SPIN_COUNT = "3000"


def spin_variables() -> dict[str, str]:
    """Return the variable that shortens the wait, or the user's own choice if there is one."""
    own = {name: os.environ[name] for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT") if name in os.environ}
    return own or {"GOMP_SPINCOUNT": _SPIN_COUNT}
