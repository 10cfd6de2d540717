"""Where an epoch's time and traffic go."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dist_gnn.graph.batch import MiniBatch
from dist_gnn.graph.interface import Graph
from dist_gnn.training.learner import Learner
from dist_gnn.workers.worker import Worker


class Stopwatch:
    """Sampling and fetching overlap computing, so they are charged only for the time that a step waited."""

    def __init__(self, graph: Graph, learner: Learner, worker: Worker) -> None:
        self._graph, self._learner, self._group = graph, learner, worker.group
        self.loss = torch.zeros((), dtype=torch.float64, device=worker.device)  # read rarely: it stalls a GPU
        self._bytes = graph.remote_bytes
        self._restart()

    def _restart(self) -> None:
        self.loss.zero_()
        self._learner.waiting_seconds = self._sampling = self._fetching = 0.0
        self._started = self._idle_since = time.perf_counter()

    @contextmanager
    def step(self, batch: MiniBatch) -> Iterator[None]:
        stalled = (time.perf_counter() - self._idle_since) / (batch.sampling_seconds + batch.fetching_seconds)
        self._sampling += stalled * batch.sampling_seconds
        self._fetching += stalled * batch.fetching_seconds
        yield
        self._idle_since = time.perf_counter()

    def agree(self, opinion: bool) -> bool:
        """Whether any worker holds this opinion."""
        verdict = bool(self._group.sum(torch.tensor(int(opinion))))
        self._learner.waiting_seconds += time.perf_counter() - self._idle_since
        self._idle_since = time.perf_counter()
        return verdict

    def lap(self) -> dict[str, float]:
        """Since the last lap: the loss, all workers' traffic, and their mean times."""
        loss, fetched = float(self.loss), self._graph.remote_bytes
        own = [
            time.perf_counter() - self._started,
            self._sampling,
            self._fetching,
            self._learner.waiting_seconds,
        ]
        *sums, traffic = self._group.sum(
            torch.tensor([*own, fetched - self._bytes], dtype=torch.float64)
        ).tolist()
        total, sampling, fetching, waiting = (seconds / self._group.size for seconds in sums)
        self._bytes = fetched
        self._restart()
        return {
            "loss": loss,
            "remote_bytes": traffic,
            "train_seconds": total,
            "sampling_seconds": sampling,
            "fetching_seconds": fetching,
            "computing_seconds": total - sampling - fetching - waiting,
            "waiting_seconds": waiting,
        }
