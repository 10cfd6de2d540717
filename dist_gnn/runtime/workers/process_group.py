"""Joining Ray Train's workers in a torch process group.

Torch's defaults listen on every interface and advertise the host name, which often resolves to
loopback. Here both use the address that Ray knows the machine by.
"""

import os
import threading
import uuid
from concurrent.futures import Future
from datetime import timedelta

import psutil
import ray
import ray.train
import torch
import torch.distributed as dist
from ray.train.collective import broadcast_from_rank_zero

from dist_gnn.errors import UserError
from dist_gnn.loader.remote.server import listen
from dist_gnn.loader.worker import Group
from dist_gnn.runtime import ray_internals

# Long, since workers wait while a shard is built. Ray Train's health checks find dead peers.
_GLOO_TIMEOUT = timedelta(hours=12)
# GPUs wait for each other only within a step: all else is on gloo. Past this, torch ends the worker, and
# Ray Train restarts the job.
_NCCL_TIMEOUT = timedelta(minutes=10)
_NCCL_START_SECONDS = 120


def _interface(address: str) -> str:
    """The name of the network interface with this address. All of 127.0.0.0/8 counts as loopback."""
    address = "127.0.0.1" if address.startswith("127.") else address
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return ""


def _rendezvous_store(address: str, rank: int, size: int) -> dist.Store:
    if address.startswith("127."):  # one host, where a TCP store would still ask a name server about it
        return dist.FileStore(
            broadcast_from_rank_zero(f"{ray_internals.session_folder()}/{uuid.uuid4().hex}"), size
        )
    listener = listen(address) if rank == 0 else None
    host, port = broadcast_from_rank_zero(listener.getsockname()[:2] if listener else None)
    handle = listener.detach() if listener else None
    # From torch 2.4 to 2.7, the default server is libuv's, which refuses a socket that it did not open.
    return dist.TCPStore(host, port, size, rank == 0, master_listen_fd=handle, use_libuv=False)


def connect_gpus(group: Group, device: torch.device, seconds: float) -> None:
    """Run a first all-reduce, so that NCCL takes its GPU memory before we measure what is free.

    Torch's timeout does not cover connecting, so the all-reduce runs on a thread that can be abandoned.
    """
    outcome = Future[None]()

    def first_sum() -> None:
        try:
            torch.cuda.set_device(device)
            group.sum(torch.ones(1 << 22, device=device))
            torch.cuda.synchronize(device)
            outcome.set_result(None)
        except RuntimeError as error:
            outcome.set_exception(error)

    threading.Thread(target=first_sum, name="nccl-start", daemon=True).start()
    try:
        outcome.result(seconds)
    except TimeoutError:
        raise UserError(
            f"The GPUs did not connect over NCCL within {seconds:g} s. Open all ports between the machines, "
            "and check NCCL_SOCKET_IFNAME. On one machine, try NCCL_P2P_DISABLE=1. "
            "NCCL_DEBUG=INFO puts the details in Ray's worker logs."
        ) from None


def join_group(device: torch.device) -> Group:
    """Join the job's other workers: over gloo, and also over NCCL if the device is a GPU."""
    context = ray.train.get_context()
    address = ray.util.get_node_ip_address()
    rank = context.get_world_rank()
    size = context.get_world_size()
    if interface := _interface(address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    store = _rendezvous_store(address, rank, size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_GLOO_TIMEOUT)
    if device.type != "cuda":
        return Group(dist.group.WORLD)
    group = Group(dist.group.WORLD, dist.new_group(backend="nccl", timeout=_NCCL_TIMEOUT))
    group.barrier()  # so that a slow starter does not count as a hang
    connect_gpus(group, device, _NCCL_START_SECONDS)
    return group
