"""How a model sees time."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from dist_gnn.loader.sources import Neighbours
from dist_gnn.tables.schema.definition import DAY, NO_TIME, TimeKind

_AGE_SCALE = 0.25  # brings an age of years near the size of a standardised feature


def moment(time: float) -> Tensor:
    """A time as a tensor that holds for all nodes."""
    return torch.tensor(time, dtype=torch.float64)


@dataclass(frozen=True)
class ByNode:
    """A value for each node. The stored nodes' values are a memory-mapped array on the host."""

    stored: np.ndarray
    new: np.ndarray = field(default_factory=lambda: np.empty(0))

    def __getitem__(self, nodes: np.ndarray) -> np.ndarray:
        values = self.stored[nodes.clip(max=len(self.stored) - 1)]
        is_new = nodes >= len(self.stored)
        values[is_new] = self.new[nodes[is_new] - len(self.stored)]
        return values


@dataclass(frozen=True)
class Clock:
    """The times of a graph's nodes, and the rules by which an example sees edges of the past."""

    kind: TimeKind
    node_times: ByNode
    hashes: ByNode  # each key's hash, which breaks ties between edges with the same time
    draws_latest: bool = False
    is_strict: bool = False  # the same as `View.hides_simultaneous_edges`
    are_links: tuple[bool, ...] = ()  # by edge type
    has_late_links: bool = False  # whether some link began after both of its ends

    def horizon(self, at: Tensor) -> Tensor:
        """The latest time of an edge that an example at the time `at` sees."""
        return at.nextafter(torch.full_like(at, NO_TIME)) if self.is_strict else at

    def with_new_nodes(self, times: np.ndarray, hashes: np.ndarray, has_late_links: bool) -> "Clock":
        """The clock that also knows the times and key hashes of a request's new nodes."""
        return replace(
            self,
            node_times=replace(self.node_times, new=times),
            hashes=replace(self.hashes, new=hashes),
            has_late_links=self.has_late_links or has_late_links,
        )

    def times_for_ages(self, nodes: Tensor, edge_types: Tensor, neighbours: Neighbours) -> Tensor:
        """The times from which the ages of these spans' edges count.

        A link is as old as its younger end, however late it began. So a graph that was kept in step with its
        tables gives the same ages as one that is partitioned from them afresh.
        """
        assert neighbours.times is not None
        if not self.has_late_links:
            return neighbours.times
        counts = neighbours.counts.cpu().numpy()
        ends = self.node_times[nodes.cpu().numpy()].repeat(counts)
        younger = np.maximum(ends, self.node_times[neighbours.sources.cpu().numpy()])
        is_link = np.array(self.are_links)[edge_types.cpu().numpy()].repeat(counts)
        times = np.where(is_link, younger, neighbours.times.cpu().numpy())
        return torch.from_numpy(times).to(neighbours.times.device)

    def ages(self, at: Tensor, times: Tensor) -> Tensor:
        """Ages as a model's inputs: 1 + log(1 + age), scaled. A row without a time gets 0."""
        ages = (at - times).float().div_(DAY if self.kind == "date" else 1).clamp_(min=0)
        return ages.log1p_().add_(1).mul_(_AGE_SCALE).nan_to_num_(0, 0)
