"""What a node has. Every node of a cluster imports this at the start of a run, so it imports little."""

import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from engine.devices import Device
from engine.registry import unusable_accelerators
from framework.versions import versions


@dataclass(frozen=True)
class Node:
    hostname: str
    devices: Mapping[str, int] = field(default_factory=dict)  # the accelerators that torch finds, by kind
    resources: Mapping[str, float] = field(default_factory=dict)  # what it declares to Ray
    versions: Mapping[str, str] = field(default_factory=dict)
    id: str = ""
    address: str = "127.0.0.1"
    failure: str | None = None  # why Windlass does not run there
    labels: Mapping[str, str] = field(default_factory=dict)  # the node's Ray labels
    unusable: Sequence[str] = ()  # why torch does not find accelerators that it has

    def matches(self, selector: Mapping[str, str]) -> bool:
        """Return whether the labels meet a Ray selector, whose conditions are `a`, `!a`, `in(a,b)` or `!in(a,b)`."""
        for name, condition in selector.items():
            values = condition.removeprefix("!").removeprefix("in(").removesuffix(")").replace(" ", "").split(",")
            if (self.labels.get(name) in values) == condition.startswith("!"):
                return False
        return True

    def __str__(self) -> str:
        declared = ", ".join(f"{amount:g} {name}" for name, amount in sorted(self.resources.items())) or "nothing"
        found = ", ".join(f"{count} {name}" for name, count in self.devices.items()) or "no accelerator"
        found = ". ".join([found, *self.unusable])
        state = f"Windlass does not run there: {self.failure}" if self.failure else f"torch finds {found}"
        return f"{self.hostname} ({self.address}) declares {declared}; {state}"


def this_node(kinds: Sequence[Device]) -> Node:
    devices = {kind.name: count for kind in kinds if kind.ray_resources and (count := kind.count())}
    return Node(socket.gethostname(), devices, versions=versions(), unusable=unusable_accelerators(kinds))
