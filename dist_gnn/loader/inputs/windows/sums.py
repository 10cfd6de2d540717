"""Exact counts, sums and means of a node's neighbours in an example's recent past."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from pydantic import BaseModel
from torch import Tensor

from dist_gnn.files.arrays import Arrays, joined_arrays
from dist_gnn.kernels.segments import ends_until
from dist_gnn.loader.clock import Clock
from dist_gnn.loader.examples.queries.query import duration_text
from dist_gnn.loader.examples.target import TargetedGraph, View
from dist_gnn.loader.features.encoder import softened
from dist_gnn.loader.features.quantiles import BinEdges
from dist_gnn.loader.inputs.windows.prefix_sums import (
    UNTIL_NEXT,
    add_far,
    mapped_prefix_sums,
    prefix_sum_chunks,
)
from dist_gnn.loader.inputs.windows.terms import RequestSources, Summed
from dist_gnn.loader.shard.local import shared
from dist_gnn.store.indexes.far_sums import FarSums
from dist_gnn.store.indexes.paths import new_path_edges
from dist_gnn.store.sorted_arrays import among
from dist_gnn.store.updates.delta import Delta
from dist_gnn.tables.schema.definition import DAY, NO_TIME, LinkPath, TimeKind

_SUM_UNIT = 2  # the input that a large sum is scaled to


class RelationWindows(BaseModel):
    """What is summed over one edge type, and the scales that bring the results near 1."""

    edge_type: int
    node_type: int  # the type of the edges' destinations
    through: int | None = None  # a second link, if the edges are followed on to where that one leads
    title: str  # what the inputs' names call the neighbours
    lengths: list[float]
    columns: list[Summed]
    scales: list[list[float]] = []  # for each window: a large count, and a large sum of each column
    centres: list[float] = []  # for each column: the median of its means over windows
    spreads: list[float] = []
    gives_latest: bool = False  # whether each column's latest value is an input too
    bins: BinEdges = {}

    @property
    def latest_columns(self) -> list[int]:
        return [place for place, column in enumerate(self.columns) if self.gives_latest and column.feature]

    def titles(self, kind: TimeKind | None) -> list[str]:
        """A name for each input. The count comes twice, on two scales."""
        names = [f"{self.title}: count"] * 2
        for statistic, for_times in (
            ("sum", "count of distinct times"),
            ("mean", "distinct times over count"),
        ):
            names += [
                f"{self.title}: " + (f"{statistic} of {column.title}" if column.feature else for_times)
                for column in self.columns
            ]
        unit = "days" if kind == "date" else "time"
        windowed = [
            f"{name} in the last {duration_text(length, kind)}" for length in self.lengths for name in names
        ]
        latest = [f"{self.title}: latest {self.columns[place].title}" for place in self.latest_columns]
        return windowed + latest + [f"{self.title}: {unit} since the {end}" for end in ("first", "last")]

    def scaled(self, totals: "Totals") -> np.ndarray:
        """The input columns that come before the ages."""
        sums = totals.sums[:, :, : 1 + len(self.columns)] / np.array(self.scales)
        means = np.nan_to_num((totals.means - self.centres) / np.array(self.spreads))
        rows = np.concatenate(
            [np.log1p(totals.sums[:, :, :1]) / 2, softened(_SUM_UNIT * sums), softened(means)], axis=2
        )
        latest = np.nan_to_num((totals.latest - self.centres) / np.array(self.spreads))
        windowed = rows.reshape(len(rows), rows.shape[1] * rows.shape[2])
        return np.hstack([windowed, softened(latest[:, self.latest_columns])])

    def inputs(self, totals: "Totals", at: Tensor, clock: Clock) -> Tensor:
        """The totals as input columns, in the order of `titles`."""
        ages = clock.ages(at.cpu()[:, None], torch.from_numpy(totals.ends))
        return torch.cat([torch.from_numpy(self.scaled(totals)).float(), ages], 1).to(at.device)

    def values(self, totals: "Totals", at: float, kind: TimeKind | None) -> np.ndarray:
        """The first node's inputs in the user's own units."""
        rows = np.hstack([totals.sums[0, :, :1], totals.sums[0, :, : 1 + len(self.columns)], totals.means[0]])
        ages = np.where(np.isfinite(totals.ends[0]), at - totals.ends[0], np.nan)
        return np.concatenate(
            [*rows, totals.latest[0, self.latest_columns], ages / (DAY if kind == "date" else 1)]
        )


def _means(sums: np.ndarray) -> np.ndarray:
    values, counts = np.split(sums[..., 1:], 2, axis=-1)
    return values / np.where(counts > 0.5, counts, np.nan)


class Totals(NamedTuple):
    sums: np.ndarray  # (nodes, windows, terms): the count, each column's sum, and its count of values
    ends: np.ndarray  # (nodes, 2): the times of the first and the last edge, or NO_TIME
    latest: np.ndarray  # (nodes, columns): the mean over the edges of the last time, or NaN

    @property
    def means(self) -> np.ndarray:
        return _means(self.sums)


def _up_to(
    prefix_sums: Arrays, nodes: np.ndarray, times: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each node's sums up to each of its times, and the range of the entries that they cover."""
    is_there, rows = among(nodes, prefix_sums["nodes"])
    starts = prefix_sums["indptr"][rows].repeat(times.shape[1])
    stops = prefix_sums["indptr"][rows + is_there].repeat(times.shape[1])
    stops = ends_until(*map(shared, (prefix_sums["times"], starts, stops, times.reshape(-1)))).numpy()
    sums = np.zeros((len(starts), prefix_sums["sums"].shape[1]))
    sums[stops > starts] = prefix_sums["sums"][stops[stops > starts] - 1]
    return sums.reshape(*times.shape, sums.shape[1]), starts.reshape(times.shape), stops.reshape(times.shape)


PrefixSums = Sequence[Arrays]
"""An edge type's main prefix sums. Then those of late values: for the latest edges, and for each window."""


def _table_lengths(relation: RelationWindows) -> list[float | None]:
    return [None, UNTIL_NEXT, *relation.lengths]


def _latest(layers: Sequence[PrefixSums], nodes: np.ndarray, last: np.ndarray, at: np.ndarray) -> np.ndarray:
    """Each column's mean over each node's edges of its `last` time, with the values known `at` its time."""
    sums = np.zeros((len(nodes), 1, layers[0][0]["sums"].shape[1]))
    far = FarSums(sums.size)

    def add_between(table: Arrays, keys: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Add the entries after `starts` and up to `ends`, and say which keys have any."""
        times = np.column_stack([ends, starts])
        up_to, _, stops = _up_to(table, keys, times)
        sums[:] += up_to[:, :1] - up_to[:, 1:]
        add_far(far, table, keys, times, np.array([[1.0], [-1.0]]))
        return np.asarray(stops[:, 0] > stops[:, 1])

    for main, late, *_ in layers:
        has_last = add_between(main, nodes, np.nextafter(last, NO_TIME), last)
        if len(late["nodes"]):
            add_between(late, 2 * nodes.astype(np.int64), last, np.where(has_last, at, last))
    return _means(far.plus(sums)[:, 0])


def totals(
    relation: RelationWindows,
    layers: Sequence[PrefixSums],
    nodes: np.ndarray,
    at: np.ndarray,
    until: np.ndarray,
) -> Totals:
    """Each node's sums over its windows, which go back from `at`.

    `layers` has the stored graph's prefix sums, and then a request's.
    `until` is the latest time of an edge that is seen, which is `at` or just before.
    """
    times = np.column_stack([until, at[:, None] - np.array(relation.lengths)])
    sums = np.zeros((len(nodes), len(relation.lengths), 1 + 2 * len(relation.columns)))
    ends = np.tile([np.inf, NO_TIME], (len(nodes), 1))
    far, by_window = FarSums(sums.size), np.eye(len(relation.lengths))
    for main, _, *late in layers:
        up_to, starts, stops = _up_to(main, nodes, times)
        sums += up_to[:, :1] - up_to[:, 1:]
        add_far(far, main, nodes, times, np.vstack([by_window.sum(0), -by_window]))
        rows = np.flatnonzero(stops[:, 0] > starts[:, 0])
        ends[rows, 0] = np.minimum(ends[rows, 0], main["times"][starts[rows, 0]])
        ends[rows, 1] = np.maximum(ends[rows, 1], main["times"][stops[rows, 0] - 1])
        for window, prefix_sums in enumerate(late):
            if len(prefix_sums["nodes"]):
                for side, time in enumerate([at, times[:, 1 + window]]):  # what came, and what has left
                    entries = 2 * nodes.astype(np.int64) + side, time[:, None]
                    sums[:, window] += _up_to(prefix_sums, *entries)[0][:, 0]
                    add_far(far, prefix_sums, *entries, by_window[[window]])
    if relation.latest_columns:
        latest = _latest(layers, nodes, ends[:, 1], at)
    else:
        latest = np.full((len(nodes), len(relation.columns)), np.nan)
    return Totals(far.plus(sums), np.where(ends == np.inf, NO_TIME, ends), latest)


def stored_prefix_sums(stored: TargetedGraph, view: View, relation: RelationWindows) -> PrefixSums:
    """The prefix sums over the stored edges that `view` shows, mapped from the scratch folder."""
    return [
        mapped_prefix_sums(stored, view, relation.edge_type, relation.columns, length, relation.through)
        for length in _table_lengths(relation)
    ]


def request_prefix_sums(
    relations: Sequence[RelationWindows], delta: Delta, edges: Sequence[tuple[int, pa.RecordBatch]]
) -> list[PrefixSums | None]:
    """For each relation: the prefix sums over a request's new `edges`, or None if it has none."""
    sources = RequestSources(delta)
    edges_by_type = {edge_type: rows for edge_type, rows in edges if len(rows)}

    def summed(relation: RelationWindows) -> PrefixSums | None:
        rows, manifest = edges_by_type.get(relation.edge_type), delta.stored.manifest
        if rows is not None and relation.through is not None:
            path = LinkPath(manifest.edge_types[relation.edge_type].relation, relation.through)
            onward = edges_by_type.get(manifest.metagraph.edge_types_of(path.second)[0])
            rows = new_path_edges(delta.stored, path, rows, onward)
        if rows is None or not len(rows):
            return None
        return [
            joined_arrays(prefix_sum_chunks(sources, relation.columns, [rows], length))
            for length in _table_lengths(relation)
        ]

    return list(map(summed, relations))


def without_stored_times(relation: RelationWindows, stored: PrefixSums, new: PrefixSums) -> PrefixSums:
    """A request's prefix sums, with a corrected count of distinct times.

    If a node already has a stored edge at some time, a new edge at that time must not count it again.
    """
    main = new[0]
    counts = np.diff(main["indptr"])
    nodes, times = main["nodes"].repeat(counts), main["times"]
    _, _, stops = _up_to(stored[0], nodes, np.column_stack([np.nextafter(times, NO_TIME), times]))
    is_first_of_time = (np.diff(nodes, prepend=-1) != 0) | (times != np.roll(times, 1))
    is_stored_time = stops[:, 1] > stops[:, 0]
    repeats = np.append(0, (is_first_of_time & is_stored_time).cumsum())
    surplus = repeats[1:] - repeats[main["indptr"][:-1]].repeat(counts)
    counts_times = np.zeros(1 + 2 * len(relation.columns), bool)
    counts_times[1 : 1 + len(relation.columns)] = [column.feature is None for column in relation.columns]
    return [main | {"sums": main["sums"] - np.outer(surplus, counts_times)}, *new[1:]]
