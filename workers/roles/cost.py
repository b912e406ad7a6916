"""What the workers' calls cost."""

from typing import NamedTuple

from engine.devices.meter import Usage
from workers.pool import Pool


class Cost(NamedTuple):
    """Each rank's time, FLOPs and peak memory for one piece of work."""

    pool: Pool
    usages: list[Usage]  # by rank
