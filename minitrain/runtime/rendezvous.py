"""Find the job's other ranks, on this host and on others."""

import os
import socket
import time
import uuid
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist


def join(device: torch.device, timeout: timedelta) -> None:
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    store: dist.Store = dist.HashStore()
    if size > 1:
        store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
        store = dist.PrefixStore(_name_this_start(store, rank, size), store)
    _choose_gloo_interface(one_host=size == int(os.environ.get("LOCAL_WORLD_SIZE", size)))
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def _name_this_start(store: dist.Store, rank: int, size: int) -> str:
    """After a restart, torchrun's store still holds the addresses of dead ranks.

    Its count of restarts differs between hosts, so the living ranks agree on a fresh name.
    """
    mine = uuid.uuid4().hex
    if rank > 0:
        store.set(f"asks/{rank}", mine)
        name = store.get(f"answer/{mine}").decode()
        store.add(f"answered/{name}", 1)
        return name
    while store.add(f"answered/{mine}", 0) < size - 1:
        for asker in store.multi_get([f"asks/{other}" for other in range(1, size)]):
            store.set(f"answer/{asker.decode()}", mine)
        time.sleep(0.01)
    return mine


def _choose_gloo_interface(one_host: bool) -> None:
    """Left alone, gloo offers peers the address of the host's name, which is often a loopback."""
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return
    address = "127.0.0.1" if one_host else address_towards(os.environ["MASTER_ADDR"])[0]
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ["GLOO_SOCKET_IFNAME"] = interface


def address_towards(host: str) -> tuple[str, str]:
    """This host's address on the route to `host`, and that host's."""
    family, *_, target = socket.getaddrinfo(host, 1)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # sends nothing, but picks the route
        return probe.getsockname()[0], str(target[0])
