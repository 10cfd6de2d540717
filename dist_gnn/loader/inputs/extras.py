"""Inputs that the graph itself knows. They follow a node's features, in this order:

    its age and cycles | its windows | its degrees | its known label | the row of its id's vector, or 0

That row takes two columns, which the model replaces by the vector.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch.nn import functional

from dist_gnn.kernels.hashing import scramble
from dist_gnn.kernels.records import Tensors, to_device

WITHHELD_TARGETS = 0.5  # of the predicted type's labels and ids, in each epoch
WITHHELD_IDS = 0.1  # of other ids
_ROW_BASE = 1 << 16


@dataclass(frozen=True)
class NodeValues(Tensors):
    """A value for each of some nodes."""

    nodes: Tensor  # ascending; it and `values` end with an entry that stands for all others
    values: Tensor

    @classmethod
    def from_nodes(cls, nodes: Tensor, values: Tensor) -> Self:
        nodes, order = nodes.int().sort()
        last = torch.tensor([2**31 - 1], dtype=torch.int32)
        return cls(
            torch.cat([nodes, last]), torch.cat([values[order], values.new_zeros(1, *values.shape[1:])])
        )

    def find(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """These nodes' values, and whether each node has one."""
        rows = torch.searchsorted(self.nodes, nodes.contiguous())
        return self.values[rows], self.nodes[rows] == nodes


def label_columns(targets: Tensor, width: int) -> Tensor:
    """A class becomes one-hot. Numbers get a last column that says "known"."""
    if targets.dtype == torch.int64:  # a class that the model lacks is one more, which is cut off
        return functional.one_hot(targets, width + 1)[:, :-1].float()
    return functional.pad(targets.view(len(targets), width - 1).float(), (0, 1), value=1)


@dataclass(frozen=True)
class KnownLabels(Tensors):
    targets: NodeValues  # of the training nodes
    width: int

    def columns(self, nodes: Tensor) -> Tensor:
        targets, is_known = self.targets.find(nodes)
        return label_columns(targets, self.width) * is_known[:, None]


def row_columns(rows: Tensor) -> Tensor:
    """Row numbers as two digits. One float32 would round those past 2²⁴ together."""
    return torch.stack([rows // _ROW_BASE, rows % _ROW_BASE], 1).float()


def rows_in_columns(columns: Tensor) -> Tensor:
    return columns[:, 0].long() * _ROW_BASE + columns[:, 1].long()


def chances(hashes: Tensor, nodes: Tensor, salt: int) -> Tensor:
    """A number from 0 to 1 for each node, which follows from its key's hash and the salt."""
    return scramble(hashes[nodes] - salt) / 2**31


@dataclass(frozen=True)
class ExtraInputs(Tensors):
    has_degrees: bool
    predicted_type: int | None  # in a task on nodes
    labels: KnownLabels | None
    ids: Sequence[pa.Array | None]  # of each type that has vectors, as text; their rows count on from 1
    id_rows: NodeValues
    hashes: Tensor | None = None  # of all nodes' keys; only training needs them
    salt: int | None = None  # of an epoch, which then withholds some labels and ids

    def with_new_nodes(self, keys: Sequence[tuple[pa.Array, np.ndarray]]) -> "ExtraInputs":
        """`keys` has each type's new keys and nodes. An id that was trained has its vector."""
        nodes = [self.id_rows.nodes[:-1]]
        rows = [self.id_rows.values[:-1]]
        first = 1
        for ids, (own, their_nodes) in zip(self.ids, keys, strict=True):
            if ids is not None and len(own):
                places = pc.index_in(ids, own)  # this way round, only the new keys are hashed
                nodes.append(torch.from_numpy(their_nodes[places.drop_null().to_numpy()]).int())
                rows.append(torch.from_numpy(first + np.flatnonzero(places.is_valid())).int())
            first += 0 if ids is None else len(ids)
        if not any(map(len, nodes[1:])):
            return self
        return replace(self, id_rows=NodeValues.from_nodes(torch.cat(nodes), torch.cat(rows)))

    def learned(self, node_type: int, nodes: Tensor) -> list[Tensor]:
        """The columns for the labels and ids of some nodes of one type. `Graph` gives the others."""
        is_predicted = node_type == self.predicted_type
        nodes = to_device(nodes, self.id_rows.nodes.device)
        withheld = []
        if self.labels is not None and is_predicted:
            withheld.append(self.labels.columns(nodes))
        if self.ids[node_type] is not None:
            rows, is_known = self.id_rows.find(nodes)
            withheld.append(row_columns(rows * is_known))
        if withheld and self.salt is not None and self.hashes is not None:
            is_kept = chances(self.hashes, nodes, self.salt) >= (
                WITHHELD_TARGETS if is_predicted else WITHHELD_IDS
            )
            withheld = [columns * is_kept[:, None] for columns in withheld]
        return withheld
