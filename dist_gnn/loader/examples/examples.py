"""The things that a task predicts, each made of some nodes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dist_gnn.kernels.records import Tensors
from dist_gnn.kernels.segments import offsets, spans
from dist_gnn.loader.examples.queries.values import pass_where
from dist_gnn.loader.examples.target import TargetedGraph
from dist_gnn.tables.schema.definition import NO_SPLIT, NO_TIME


@dataclass(frozen=True)
class Examples(Tensors):
    nodes: Tensor  # int32: the nodes of all examples, concatenated
    sizes: Tensor  # (examples,) how many nodes each has
    targets: Tensor  # (examples, …); without labels, its width is 0
    features: Tensor  # (examples, width): edge features
    # (examples,) float64, in a graph with time; may be None if there are no examples.
    times: Tensor | None = None
    weights: Tensor | None = None  # (examples,) float32, as the column `weight` of `labels` gives them

    @classmethod
    def ragged(cls, nodes: Tensor, sizes: Tensor) -> "Examples":
        return cls(nodes.int(), sizes.int(), torch.empty(len(sizes), 0), torch.empty(len(sizes), 0))

    @classmethod
    def from_columns(cls, *columns: np.ndarray | Tensor) -> "Examples":
        """Examples that each have one node from each column, such as a source and a destination."""
        nodes = torch.from_numpy(np.column_stack(columns).astype(np.int32))
        return cls.ragged(nodes.view(-1), torch.full((len(nodes),), nodes.shape[1]))

    @staticmethod
    def join(chunks: Sequence["Examples"]) -> "Examples":
        """The examples of all chunks, one after another."""
        columns = {}
        for field in fields(Examples):
            values = [getattr(chunk, field.name) for chunk in chunks]
            if present := [tensor for tensor in values if tensor is not None]:
                # An empty chunk may not know its widths.
                columns[field.name] = torch.cat([tensor for tensor in present if len(tensor)] or present[:1])
        return Examples(**columns)

    def at(self, times: np.ndarray | float | None) -> "Examples":
        """These examples with times: one for each example, or one for all."""
        if times is None:
            return self
        return replace(self, times=torch.tensor(np.broadcast_to(times, len(self)), dtype=torch.float64))

    @property
    def node_times(self) -> Tensor | None:
        """The time of each of `nodes`, which is its example's time."""
        if self.times is None:
            return None
        return self.times.repeat_interleave(self.sizes, output_size=len(self.nodes))

    @cached_property
    def indptr(self) -> Tensor:
        return offsets(self.sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, rows: Tensor | slice) -> "Examples":
        nodes = self.nodes[spans(self.indptr[:-1][rows], self.sizes[rows])]
        times = None if self.times is None else self.times[rows]
        weights = None if self.weights is None else self.weights[rows]
        return Examples(nodes, self.sizes[rows], self.targets[rows], self.features[rows], times, weights)

    def slices(self, nodes: int) -> Iterator[slice]:
        """Divides the examples into slices of about `nodes` nodes.

        If there are no examples, it yields one empty slice.
        """
        if len(self.nodes) <= nodes:
            yield slice(0, len(self))
            return
        start = 0
        for count in (self.indptr[:-1] // nodes).unique_consecutive(return_counts=True)[1].tolist():
            yield slice(start, start := start + count)


@dataclass(frozen=True)
class KeyedExamples:
    """Examples as users know them, before a task has read their labels."""

    examples: Examples
    keys: dict[str, pa.Array]  # the columns that identify each example in a prediction
    labels: pa.Array
    splits: np.ndarray

    @classmethod
    def without_splits(
        cls, examples: Examples, labels: pa.Array | None = None, **keys: pa.Array
    ) -> "KeyedExamples":
        count = len(examples)
        return cls(examples, keys, pa.nulls(count) if labels is None else labels, np.full(count, NO_SPLIT))

    def __getitem__(self, rows: slice) -> "KeyedExamples":
        if rows == slice(0, len(self.splits)):
            return self
        keys = {name: column[rows] for name, column in self.keys.items()}
        return KeyedExamples(self.examples[rows], keys, self.labels[rows], self.splits[rows])

    def predicted_at(self, at: float | None, latest: float) -> "KeyedExamples":
        """The stored examples that exist `at` that time, to be predicted at that time.

        Without `at`, each example keeps its own time, or gets `latest` if it has none.
        """
        own_times = (
            np.full(len(self.splits), NO_TIME) if self.examples.times is None else self.examples.times.numpy()
        )
        if at is None:
            return replace(self, examples=self.examples.at(np.where(own_times > NO_TIME, own_times, latest)))
        existing = self._taken(np.flatnonzero(own_times <= at))
        return replace(existing, examples=existing.examples.at(at))

    def passing(self, stored: TargetedGraph) -> "KeyedExamples":
        """The examples whose stored node passes the WHERE of the target's query, if there is one."""
        if (query := stored.target.query) is None:
            return self
        times = self.examples.times
        passes = pass_where(
            stored, query, self.examples.nodes.numpy(), None if times is None else times.numpy()
        )
        return self._taken(np.flatnonzero(passes))

    def touching(self, are_wanted: np.ndarray) -> "KeyedExamples":
        """The examples that have a wanted node. `are_wanted` has an entry for each of `examples.nodes`."""
        rows = np.repeat(np.arange(len(self.splits)), self.examples.sizes.numpy())
        return self._taken(np.unique(rows[are_wanted]))

    def _taken(self, rows: np.ndarray) -> "KeyedExamples":
        keys = {name: column.take(rows) for name, column in self.keys.items()}
        return KeyedExamples(
            self.examples[torch.from_numpy(rows)], keys, self.labels.take(rows), self.splits[rows]
        )
