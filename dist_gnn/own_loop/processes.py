"""This process's place among the ranks of the user's `torch.distributed` job."""

import ipaddress
import os
import socket
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist

from dist_gnn.errors import UserError
from dist_gnn.files.scratch import Scratch
from dist_gnn.loader.remote.server import ShardServer
from dist_gnn.loader.worker import Group, Worker

_TIMEOUT = timedelta(hours=12)  # long, since ranks wait while a shard is built


def rank_and_size() -> tuple[int, int]:
    """This process's rank and the number of ranks, as the user's default process group has them now."""
    return (
        (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)
    )


def joined_group() -> Group:
    """All ranks, in a gloo group of their own, whose operations never mix with the user's."""
    if rank_and_size()[1] == 1:
        return Group()
    return Group(dist.new_group(backend="gloo", timeout=_TIMEOUT), dist.group.WORLD)


def _resolved(name: str) -> str:
    try:
        addresses = socket.getaddrinfo(name.strip("[]"), None, type=socket.SOCK_STREAM)
    except OSError as error:
        raise UserError(f"MASTER_ADDR is {name!r}, which cannot be resolved: {error}.") from error
    return str(min(addresses, key=lambda address: address[0] != socket.AF_INET)[4][0])


def _listening_address(group: Group) -> str:
    """The address by which the other ranks reach this machine: that of its route to `MASTER_ADDR`."""
    name = os.environ.get("MASTER_ADDR")
    with group.together():
        master = _resolved(name) if name else None
    hosts, masters = zip(*group.gather((socket.gethostname(), master)), strict=True)
    # A machine often resolves its own name to loopback, so another rank's answer is better.
    outside = [address for address in masters if address and not ipaddress.ip_address(address).is_loopback]
    if not outside:
        if len(set(hosts)) > 1 and not any(masters):
            raise UserError(
                "The ranks are on several machines, which find each other by MASTER_ADDR, and that is not "
                "set. Set it to the address of rank 0's machine, as torchrun does."
            )
        return "127.0.0.1"
    with socket.socket(socket.AF_INET6 if ":" in outside[0] else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((outside[0], 9))  # this only chooses a route, and sends nothing
        return probe.getsockname()[0]


def joined_worker(group: Group, scratch: Scratch, stack: ExitStack) -> Worker:
    """This rank as a worker. On several machines it has a shard server, which ends with `stack`."""
    worker = Worker.in_group(group, socket.gethostname(), scratch, torch.device("cpu"))
    if worker.machines == 1:
        return worker
    server = stack.enter_context(closing(ShardServer(_listening_address(group))))
    return replace(worker, serve=server.open)
