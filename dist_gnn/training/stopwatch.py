"""Where an epoch's time goes."""

import time
from collections.abc import Iterable, Iterator

import torch

from dist_gnn.training.feed import Step
from dist_gnn.workers.group import Group


class Stopwatch:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._restart()

    def _restart(self) -> None:
        self._started = time.perf_counter()
        self._waited_before = self._group.waiting_seconds
        self._sampling = 0.0
        self._fetching = 0.0

    def timing(self, steps: Iterable[Step]) -> Iterator[Step]:
        """Batches are prepared while steps compute. So only the time that a step waits for one counts."""
        asked_at = time.perf_counter()
        for step in steps:
            waited = time.perf_counter() - asked_at
            share = step.batch.sampling_seconds / (step.batch.sampling_seconds + step.batch.fetching_seconds)
            self._sampling += waited * share
            self._fetching += waited * (1 - share)
            yield step
            asked_at = time.perf_counter()

    def lap(self) -> dict[str, float]:
        """The seconds since the last lap, as means over the workers. Every worker calls this."""
        total = time.perf_counter() - self._started
        waiting = self._group.waiting_seconds - self._waited_before
        own = {
            "train_seconds": total,
            "sampling_seconds": self._sampling,
            "fetching_seconds": self._fetching,
            "computing_seconds": total - self._sampling - self._fetching - waiting,
            "waiting_seconds": waiting,
        }
        means = self._group.sum(torch.tensor(list(own.values()), dtype=torch.float64)) / self._group.size
        self._restart()
        return dict(zip(own, means.tolist(), strict=True))
