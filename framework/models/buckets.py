"""Dividing a model's weights into the buckets in which they travel to a sampler."""

import re
from collections import defaultdict
from collections.abc import Mapping

BUCKET_BYTES = 2**28
BUCKETS_IN_FLIGHT = 2  # between two pools


def layer_of(name: str) -> str:
    """Return the numbered block that a weight is in, or else its own module."""
    block = re.match(r".*?\.\d+(?=\.)", name)
    return block[0] if block else name.rpartition(".")[0]


def bucketed(sizes: Mapping[str, int]) -> list[list[str]]:
    """Group weight names into buckets of at most BUCKET_BYTES.

    A layer stays whole even above that limit, since a sampler may fuse its weights.
    """
    layers = defaultdict(list)
    for name in sizes:
        layers[layer_of(name)].append(name)
    buckets: list[list[str]] = []
    room = 0
    for names in layers.values():
        if (size := sum(sizes[name] for name in names)) > room or not buckets:
            buckets.append([])
            room = BUCKET_BYTES
        buckets[-1] += names
        room -= size
    return buckets
