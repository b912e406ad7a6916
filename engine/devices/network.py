"""Telling the collective libraries which network interface to use."""

import platform

import psutil

# By default, gloo resolves the host's name, often to loopback, and oneCCL takes the first interface that it finds.
_RENDEZVOUS = ("GLOO_SOCKET_IFNAME", "CCL_KVS_IFACE")


def loopback_environment() -> dict[str, str]:
    """Return the variables that confine a single-machine run to the loopback interface."""
    return dict.fromkeys([*_RENDEZVOUS, "NCCL_SOCKET_IFNAME"], "lo0" if platform.system() == "Darwin" else "lo")


def interface_environment(address: str) -> dict[str, str]:
    """Return the variables that make ranks meet on the interface with this address."""
    interfaces = psutil.net_if_addrs().items()
    names = [name for name, entries in interfaces for entry in entries if entry.address == address]
    return dict.fromkeys(_RENDEZVOUS, names[0]) if names else {}
