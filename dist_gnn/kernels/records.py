"""Frozen records of tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

Value = TypeVar("Value")


def to_device(value: Value, device: torch.device) -> Value:
    """A tensor on the device, or every tensor of a list or a record."""
    moved: Any = value
    if isinstance(value, Tensor):
        # only a copy to a GPU is safe without waiting
        moved = value.to(device, non_blocking=device.type == "cuda")
    elif isinstance(value, Tensors):
        moved = value.to(device)
    elif isinstance(value, list):
        moved = [to_device(item, device) for item in value]
    return moved


@dataclass(frozen=True)
class Tensors:
    """A record that `to` moves to a device, with every tensor in its fields."""

    def to(self, device: torch.device) -> Self:
        return replace(
            self, **{field.name: to_device(getattr(self, field.name), device) for field in fields(self)}
        )


def by_type(types: Tensor, count: int) -> tuple[Sequence[Tensor], Tensor]:
    """Group indices by type. Returns each type's indices, and the permutation that undoes the grouping."""
    if types.is_cpu:  # NumPy sorts one-byte values in linear time
        order = torch.from_numpy(types.char().numpy().argsort(kind="stable"))
        sizes = torch.bincount(types, minlength=count)
    else:  # on a GPU, `bincount` would cost one more synchronisation
        ascending, order = types.int().sort(stable=True)
        sizes = torch.searchsorted(
            ascending, torch.arange(count + 1, dtype=torch.int32, device=types.device)
        ).diff()
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return order.split(sizes.tolist()), places


@dataclass(frozen=True)
class TypedRows(Tensors):
    """Features, whose width depends on the type: node i has the row `tables[types[i]][index[i]]`."""

    tables: list[Tensor]
    types: Tensor
    index: Tensor

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: slice) -> "TypedRows":
        return replace(self, types=self.types[rows], index=self.index[rows])

    def mapped(self, functions: Sequence[Callable[[Tensor], Tensor]]) -> Tensor:
        """Map each type's table to one width with that type's function, and return a row for each node."""
        starts = to_device(torch.tensor([0, *map(len, self.tables)]).cumsum(0), self.index.device)
        joined = torch.cat([function(table) for function, table in zip(functions, self.tables, strict=True)])
        return joined.index_select(0, starts[self.types.long()] + self.index)

    def padded(self) -> Tensor:
        """A row for each node, padded with zeros to the widest type's width."""
        width = max(table.shape[1] for table in self.tables)
        return self.mapped(
            [lambda table: functional.pad(table, (0, width - table.shape[1]))] * len(self.tables)
        )


def map_tables(features: Tensor | TypedRows, function: Callable[[Tensor, int], Tensor]) -> Tensor | TypedRows:
    """Apply `function(rows, node_type)` to each type's table. A plain tensor is the table of type 0."""
    if isinstance(features, Tensor):
        return function(features, 0)
    return replace(
        features, tables=[function(rows, node_type) for node_type, rows in enumerate(features.tables)]
    )


@dataclass(frozen=True)
class Spans(Tensors):
    """How some nodes' edges divide into spans. A node has one span for each incoming edge type."""

    types: Tensor  # (nodes,)
    firsts: Tensor  # (nodes,) each node's first span
    owners: Tensor  # (spans,) each span's node, as an index into these nodes
    counts: Tensor  # (spans,) the number of edges drawn
    totals: Tensor  # (spans,) the number of visible edges, drawn or not
    edge_types: Tensor  # (spans,)
