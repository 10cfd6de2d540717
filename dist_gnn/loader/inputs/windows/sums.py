"""`model.windows`: exact counts, sums and means of a node's neighbours in an example's recent past."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from pydantic import BaseModel
from torch import Tensor

from dist_gnn.files.scratch import Arrays, joined_arrays
from dist_gnn.kernels.segments import ends_until
from dist_gnn.loader.examples.queries.query import duration_text
from dist_gnn.loader.examples.target import TargetedGraph, View
from dist_gnn.loader.features.encoder import softened
from dist_gnn.loader.inputs.clock import Clock
from dist_gnn.loader.inputs.windows.prefix_sums import (
    RequestSources,
    Summed,
    add_far,
    ledger_pieces,
    stored_ledger,
)
from dist_gnn.loader.shard.local import shared
from dist_gnn.store.indexes.far_sums import FarSums
from dist_gnn.store.sorted_arrays import among
from dist_gnn.store.updates.delta import Delta
from dist_gnn.tables.schema.definition import DAY, NO_TIME, TimeKind

_SUM_UNIT = 2  # a large sum, as an input


class RelationWindows(BaseModel):
    """What is summed over one edge type, and the sizes that make inputs of the results."""

    edge_type: int
    node_type: int  # at which its edges end
    title: str  # of the neighbours
    lengths: list[float]
    columns: list[Summed]
    scales: list[list[float]] = []  # for each window: a large count, and a large sum of each column
    centres: list[float] = []  # of each column's means
    spreads: list[float] = []

    def titles(self, kind: TimeKind | None) -> list[str]:
        """A name for each input. The count comes twice, on two scales."""
        names = [f"{self.title}: count"] * 2
        for what, otherwise in (("sum", "count of distinct times"), ("mean", "distinct times over count")):
            names += [
                f"{self.title}: " + (f"{what} of {each.title}" if each.feature else otherwise)
                for each in self.columns
            ]
        windowed = [
            f"{name} in the last {duration_text(length, kind)}" for length in self.lengths for name in names
        ]
        return windowed + [
            f"{self.title}: {'days' if kind == 'date' else 'time'} since the {end}"
            for end in ("first", "last")
        ]

    def inputs(self, found: "Totals", at: Tensor, clock: Clock) -> Tensor:
        sums = found.sums[:, :, : 1 + len(self.columns)] / np.array(self.scales)
        means = np.nan_to_num((found.means - self.centres) / np.array(self.spreads))
        rows = np.concatenate(
            [np.log1p(found.sums[:, :, :1]) / 2, softened(_SUM_UNIT * sums), softened(means)], axis=2
        )
        ages = clock.ages(at.cpu()[:, None], torch.from_numpy(found.ends))
        return torch.cat([torch.from_numpy(rows).flatten(1).float(), ages], 1).to(at.device)

    def values(self, found: "Totals", at: float, kind: TimeKind | None) -> np.ndarray:
        """The first node's inputs in the user's own units."""
        rows = np.hstack([found.sums[0, :, :1], found.sums[0, :, : 1 + len(self.columns)], found.means[0]])
        ages = np.where(np.isfinite(found.ends[0]), at - found.ends[0], np.nan)
        return np.append(rows, ages / (DAY if kind == "date" else 1))


class Totals(NamedTuple):
    sums: np.ndarray  # (nodes, windows, a ledger's terms)
    ends: np.ndarray  # (nodes, 2): the times of the first and the last edge, or NO_TIME

    @property
    def means(self) -> np.ndarray:
        values, counts = np.split(self.sums[:, :, 1:], 2, axis=2)
        return values / np.where(counts > 0.5, counts, np.nan)


def _up_to(ledger: Arrays, nodes: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each node's sums up to each of its times, and where its entries start and stop by then."""
    is_there, rows = among(nodes, ledger["nodes"])
    starts = ledger["indptr"][rows].repeat(times.shape[1])
    stops = ledger["indptr"][rows + is_there].repeat(times.shape[1])
    stops = ends_until(*map(shared, (ledger["times"], starts, stops, times.reshape(-1)))).numpy()
    sums = np.zeros((len(starts), ledger["sums"].shape[1]))
    sums[stops > starts] = ledger["sums"][stops[stops > starts] - 1]
    return sums.reshape(*times.shape, sums.shape[1]), starts.reshape(times.shape), stops.reshape(times.shape)


PrefixSums = Sequence[Arrays]
"""The main ledger of an edge type, and then that of each window."""


def totals(
    own: RelationWindows, layers: Sequence[PrefixSums], nodes: np.ndarray, at: np.ndarray, until: np.ndarray
) -> Totals:
    """The windows go back from `at`.

    `until` is the latest time of an edge that is seen, which is `at` or just before.
    """
    times = np.column_stack([until, at[:, None] - np.array(own.lengths)])
    sums = np.zeros((len(nodes), len(own.lengths), 1 + 2 * len(own.columns)))
    ends = np.tile([np.inf, NO_TIME], (len(nodes), 1))
    far, each_window = FarSums(sums.size), np.eye(len(own.lengths))
    for main, *late in layers:
        found, starts, stops = _up_to(main, nodes, times)
        sums += found[:, :1] - found[:, 1:]
        add_far(far, main, nodes, times, np.vstack([each_window.sum(0), -each_window]))
        rows = np.flatnonzero(stops[:, 0] > starts[:, 0])
        ends[rows, 0] = np.minimum(ends[rows, 0], main["times"][starts[rows, 0]])
        ends[rows, 1] = np.maximum(ends[rows, 1], main["times"][stops[rows, 0] - 1])
        for window, ledger in enumerate(late):
            if len(ledger["nodes"]):
                for side, time in enumerate([at, times[:, 1 + window]]):  # what came, and what has left
                    asked = 2 * nodes.astype(np.int64) + side, time[:, None]
                    sums[:, window] += _up_to(ledger, *asked)[0][:, 0]
                    add_far(far, ledger, *asked, each_window[[window]])
    return Totals(far.plus(sums), np.where(ends == np.inf, NO_TIME, ends))


def stored_prefix_sums(stored: TargetedGraph, view: View, own: RelationWindows) -> PrefixSums:
    return [
        stored_ledger(stored, view, own.edge_type, own.columns, length) for length in [None, *own.lengths]
    ]


def request_prefix_sums(
    relations: Sequence[RelationWindows], delta: Delta, edges: Sequence[tuple[int, pa.RecordBatch]]
) -> list[PrefixSums | None]:
    """`edges` has the request's new edges of each edge type."""
    sources, by_type = RequestSources(delta), {of: rows for of, rows in edges if len(rows)}
    return [
        [
            joined_arrays(ledger_pieces(sources, own.columns, [by_type[own.edge_type]], length))
            for length in [None, *own.lengths]
        ]
        if own.edge_type in by_type
        else None
        for own in relations
    ]


def _without_stored_times(own: RelationWindows, stored: Arrays, new: Arrays) -> Arrays:
    """A request's main ledger, which counts no time as distinct that the node has in the stored ledger."""
    counts = np.diff(new["indptr"])
    nodes, times = new["nodes"].repeat(counts), new["times"]
    _, _, stops = _up_to(stored, nodes, np.column_stack([np.nextafter(times, NO_TIME), times]))
    is_first = (np.diff(nodes, prepend=-1) != 0) | (times != np.roll(times, 1))
    repeated = np.append(0, (is_first & (stops[:, 1] > stops[:, 0])).cumsum())
    surplus = repeated[1:] - repeated[new["indptr"][:-1]].repeat(counts)
    is_counted = [False, *(each.feature is None for each in own.columns), *[False] * len(own.columns)]
    return new | {"sums": new["sums"] - np.outer(surplus, is_counted)}


@dataclass(frozen=True)
class Windows:
    relations: Sequence[RelationWindows]
    layers: Sequence[Sequence[PrefixSums]]  # for each of those: the stored graph's, and then a request's

    def with_new_edges(self, ledgers: Sequence[PrefixSums | None]) -> "Windows":
        layers = [
            [*old, [_without_stored_times(own, old[0][0], new[0]), *new[1:]]] if new else old
            for own, old, new in zip(self.relations, self.layers, ledgers, strict=True)
        ]
        return replace(self, layers=layers)

    def of(
        self, node_type: int, nodes: Tensor, at: Tensor, clock: Clock
    ) -> Iterator[tuple[RelationWindows, Totals]]:
        arrays = nodes.cpu().numpy(), at.cpu().numpy(), clock.horizon(at).cpu().numpy()
        for own, layers in zip(self.relations, self.layers, strict=True):
            if own.node_type == node_type:
                yield own, totals(own, layers, *arrays)
