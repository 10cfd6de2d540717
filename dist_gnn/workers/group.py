"""The workers of a job, and what they do together."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from dist_gnn.errors import UserError

T = TypeVar("T")


class Group:
    """A lone process, unless given torch's process groups: `host` for the CPU and `device` for GPUs."""

    def __init__(self, host: Any = None, device: Any = None) -> None:
        self._host = host
        self._device = device
        self.rank = 0 if host is None else dist.get_rank(host)
        self.size = 1 if host is None else dist.get_world_size(host)
        self.waiting_seconds = 0.0  # spent in `sum` so far

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            started = time.perf_counter()
            dist.all_reduce(tensor, group=self._device if tensor.is_cuda else self._host)
            self.waiting_seconds += time.perf_counter() - started
        return tensor

    def total(self, count: int) -> int:
        return int(self.sum(torch.tensor(int(count))))

    def any(self, holds: bool) -> bool:
        return self.total(holds) > 0

    def barrier(self) -> None:
        self.total(0)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._host)
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        """Wait for all at the end. One worker's `UserError` becomes everyone's, so none is left waiting."""
        problem = None
        try:
            yield
        except UserError as error:
            problem = error
        if problem := next((found for found in self.gather(problem) if found), None):
            raise problem
