"""The things that a task predicts, each made of some nodes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dist_gnn.columns import NO_SPLIT
from dist_gnn.kernels.records import Tensors
from dist_gnn.kernels.segments import offsets, spans


@dataclass(frozen=True)
class Examples(Tensors):
    nodes: Tensor  # int32: one example's after another's
    sizes: Tensor  # (examples,) how many nodes each has
    targets: Tensor  # (examples, …); of no width where there are none
    features: Tensor  # (examples, width): an edge's own

    @classmethod
    def ragged(cls, nodes: Tensor, sizes: Tensor) -> "Examples":
        return cls(nodes.int(), sizes.int(), torch.empty(len(sizes), 0), torch.empty(len(sizes), 0))

    @classmethod
    def of(cls, *columns: np.ndarray | Tensor) -> "Examples":
        """Each example has one node from each column."""
        nodes = torch.from_numpy(np.column_stack(columns).astype(np.int32))
        return cls.ragged(nodes.view(-1), torch.full((len(nodes),), nodes.shape[1]))

    @staticmethod
    def join(pieces: Sequence["Examples"]) -> "Examples":
        return Examples(
            *(torch.cat([getattr(piece, field.name) for piece in pieces]) for field in fields(Examples))
        )

    @cached_property
    def indptr(self) -> Tensor:
        return offsets(self.sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, rows: Tensor | slice) -> "Examples":
        nodes = self.nodes[spans(self.indptr[:-1][rows], self.sizes[rows])]
        return Examples(nodes, self.sizes[rows], self.targets[rows], self.features[rows])

    def slices(self, nodes: int) -> Iterator[slice]:
        """Runs of examples with about so many nodes; at least one, even if empty."""
        start = 0
        for count in (self.indptr[:-1] // nodes).unique_consecutive(return_counts=True)[1].tolist() or [0]:
            yield slice(start, start := start + count)


@dataclass(frozen=True)
class KeyedExamples:
    """Examples as users know them, before a task has read their labels."""

    examples: Examples
    keys: dict[str, pa.Array]  # the columns that name each in a prediction
    labels: pa.Array
    splits: np.ndarray

    @classmethod
    def asked(cls, examples: Examples, labels: pa.Array | None = None, **keys: pa.Array) -> "KeyedExamples":
        count = len(examples)
        return cls(examples, keys, pa.nulls(count) if labels is None else labels, np.full(count, NO_SPLIT))

    def __getitem__(self, rows: slice) -> "KeyedExamples":
        keys = {name: column[rows] for name, column in self.keys.items()}
        return KeyedExamples(self.examples[rows], keys, self.labels[rows], self.splits[rows])
