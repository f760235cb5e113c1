"""Says what to set when the ranks cannot reach each other."""

import os
import socket
from contextlib import suppress
from ipaddress import ip_address

import psutil

from hf_autotp import launch


def cure_for_joining() -> str:
    address = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
    interface = cure_for_gloo() if launch.on_cpu() else cure_for_nccl()
    return f"All {launch.rank_count()} ranks must have started, and reach MASTER_ADDR ({address}). {interface}"


def cure_for_gloo() -> str:
    return _interface_cure("GLOO_SOCKET_IFNAME")


def cure_for_nccl() -> str:
    others = "If that is right, NCCL_DEBUG=INFO shows the cause: try NCCL_IB_DISABLE=1 or NCCL_P2P_DISABLE=1."
    return f"{_interface_cure('NCCL_SOCKET_IFNAME')} {others}"


def _interface_cure(variable: str) -> str:
    addresses = _addresses()
    now = f"is {os.environ[variable]!r}" if variable in os.environ else "is not set"
    listed = ", ".join(f"{name} ({address})" for name, address in addresses.items())
    if (name := _interface_to_master(addresses)) is not None:
        return f"{variable} {now}. Set {variable}={name}, which reaches MASTER_ADDR. This host has {listed}."
    return f"{variable} {now}. Set it to the interface that the other nodes can reach. This host has {listed}."


def _addresses() -> dict[str, str]:
    """Returns the IPv4 address of each interface that has one."""
    interfaces = psutil.net_if_addrs().items()
    return {name: each.address for name, own in interfaces for each in own if each.family == socket.AF_INET}


def _interface_to_master(addresses: dict[str, str]) -> str | None:
    with suppress(OSError, KeyError, ValueError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]) or 1))  # which sends nothing
        own = probe.getsockname()[0]
        if not (launch.has_several_nodes() and ip_address(own).is_loopback):
            return next((name for name, address in addresses.items() if address == own), None)
    return None
