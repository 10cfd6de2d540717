"""Processes in a real gloo group, reused by many tests in place of a Ray start each."""

import multiprocessing
import os
import pickle
import shutil
import traceback
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from itertools import accumulate
from multiprocessing.connection import wait
from unittest import mock

import torch
import torch.distributed as dist

from dist_gnn.errors import UserError
from dist_gnn.files.scratch import Scratch
from dist_gnn.loader.remote.server import ShardServer
from dist_gnn.loader.worker import Group, Worker, local_device
from tests.support.simulated_gpu import any_gpu


def _worker(group, workers_per_machine, folder, pipe, device, server):
    machine = sum(group.rank >= end for end in accumulate(workers_per_machine))
    scratch = Scratch(folder / f"machine-{machine}")

    def send(message):
        pipe.send(("message", message))
        pipe.recv()

    local_rank = group.rank - sum(workers_per_machine[:machine])
    return Worker(scratch, device, send, group, workers_per_machine, machine, local_rank, server.open)


def _serve(rank, size, folder, pipe):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=90))
    groups = {count: dist.new_group(list(range(count))) for count in range(1, size + 1)}
    server = ShardServer("127.0.0.1")
    while True:
        job, workers_per_machine, gpus = pipe.recv()
        try:
            with any_gpu() if gpus else nullcontext():
                gloo = groups[sum(workers_per_machine)]
                group = Group(gloo, gloo)  # gloo can sum CUDA tensors too
                result = pickle.loads(job)(
                    _worker(group, workers_per_machine, folder, pipe, local_device(gpus), server)
                )
            pipe.send(("result", result))
        except UserError as error:
            pipe.send(("mistake", error))
        except Exception:
            pipe.send(("crash", traceback.format_exc()))


class GlooGroup:
    def __init__(self, size, folder):
        self._size, self.folder = size, folder

    def __enter__(self):
        context = multiprocessing.get_context("spawn")
        (self.folder / "store").unlink(missing_ok=True)
        self._pipes, ends = zip(*(context.Pipe() for _ in range(self._size)), strict=True)
        self._processes = [
            context.Process(target=_serve, args=(rank, self._size, self.folder, end), daemon=True)
            for rank, end in enumerate(ends)
        ]
        for process in self._processes:
            process.start()
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.join()

    def empty_scratch(self):
        for machine in self.folder.glob("machine-*"):
            shutil.rmtree(machine)

    def run(self, workers_per_machine, gpus, job, receive):
        pipes, outcomes = self._pipes[: sum(workers_per_machine)], {}
        for pipe in pipes:
            pipe.send((pickle.dumps(job), workers_per_machine, gpus))
        while len(outcomes) < len(pipes):
            for pipe in wait([pipe for pipe in pipes if pipe not in outcomes], 120) or [None]:
                kind, value = pipe.recv() if pipe else ("crash", "the workers are stuck")
                if kind == "crash":
                    self.__exit__()
                    self.__enter__()
                    raise AssertionError(value)
                if kind == "message":
                    receive(value)
                    pipe.send(None)
                else:
                    outcomes[pipe] = value
        if isinstance(outcomes[pipes[0]], UserError):
            raise outcomes[pipes[0]]
        return outcomes[pipes[0]]

    def standing_in(self, *workers_per_machine, gpus=0):
        @contextmanager
        def runner(_cluster):
            yield lambda job, receive: self.run(workers_per_machine, gpus, job, receive)

        return mock.patch("dist_gnn.runtime.runner", runner)
