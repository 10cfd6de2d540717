"""A source's history: how often and how lately it met each destination, and a head that scores such pairs.

As in ContextGNN (Yuan et al. 2024), pairs with a history are ranked together with all other pairs, whose
score is just the product of their two ends' vectors.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dist_gnn.files.arrays import Arrays
from dist_gnn.loader.examples.interactions import NewEdges, target_interactions
from dist_gnn.loader.examples.target import TargetedGraph
from dist_gnn.store.sorted_arrays import NONE, among, timed_keys
from dist_gnn.tasks.objectives.objective import Labels
from dist_gnn.tasks.recommend.packed import packed

_HALF_LIVES = (0.5, 2, 8, 32)  # in units of `Labels.time_unit`
_VISIT_HALF_LIVES = (3, 12)  # in the source's visits, which are the distinct times of its interactions
_RECENT = 2  # the place in `_HALF_LIVES` of the half-life that `recency` has
_OLDEST = 1e6  # the age of a row without a time
_HIDDEN = 32
WIDTH = 3 * len(_HALF_LIVES) + len(_VISIT_HALF_LIVES) + 7  # the number of inputs for each pair


def decayed(ages: np.ndarray, unit: float) -> np.ndarray:
    """How much an interaction of each age adds to the decayed count in `recency`."""
    return np.exp2(ages / (-unit * _HALF_LIVES[_RECENT]))


def recency(inputs: Tensor) -> Tensor:
    """log(1 + a pair's decayed count), from the pair's inputs. The `history` baseline ranks by it."""
    return inputs[..., _RECENT]


class PairInputs(NamedTuple):
    """Packed pairs that have a history, with the `PairHead`'s inputs for each."""

    pairs: np.ndarray  # ascending
    inputs: np.ndarray  # (pairs, WIDTH); no row is all zeros

    def lookup(self, pairs: np.ndarray) -> np.ndarray:
        """The inputs of any packed pairs. A pair without a history gets zeros."""
        have_history, places = among(pairs, self.pairs)
        inputs = np.zeros((len(pairs), WIDTH), np.float32)
        inputs[have_history] = self.inputs[places[have_history]]
        return inputs


def _are_first(*keys: np.ndarray) -> np.ndarray:
    """Whether each sorted row differs from the one before."""
    are_first = np.arange(len(keys[0])) == 0
    are_first[1:] = np.any([key[1:] != key[:-1] for key in keys], axis=0)
    return are_first


def _decay(ages: np.ndarray, half_life: float) -> np.ndarray:
    return np.exp2((ages / -half_life).clip(min=-60))


def _pair_inputs(rows: np.ndarray, destinations: np.ndarray, ages: np.ndarray) -> PairInputs:
    """Summarises interactions by pair. Each source's interactions must lie together, the latest first."""
    starts_visit = _are_first(rows, ages)
    visits = starts_visit.cumsum()
    visits_since = (visits - np.maximum.accumulate(visits * _are_first(rows))).astype(np.float32)
    ages = ages.astype(np.float32)
    by_age = [_decay(ages, half_life) for half_life in _HALF_LIVES]
    by_visits = [_decay(visits_since, half_life) for half_life in _VISIT_HALF_LIVES]

    pairs = packed(rows, destinations)
    order = torch.from_numpy(pairs).argsort(stable=True).numpy()
    starts = np.flatnonzero(_are_first(pairs[order]))
    counts = np.diff(starts, append=len(order))
    last = order[starts]
    before_last = order[starts + (counts > 1)]
    first = order[starts + counts - 1]
    mean_interval = (ages[first] - ages[last]) / np.maximum(1, counts - 1)
    durations = [ages[last], ages[first], mean_interval, ages[before_last] - ages[last]]

    # Trained weights depend on the order and the scales of these columns.
    columns = [np.log1p(np.add.reduceat(weights[order], starts)) for weights in by_age + by_visits]
    columns.append(np.log1p(counts))
    columns += [np.log1p(8 * duration) / 2 for duration in durations]
    columns += [np.log1p(visits_since[places]) / 2 for places in (last, first)]
    # How active the source is, with any destination: its decayed visits, and its decayed interactions.
    activity = [np.log1p(np.bincount(rows, weights * starts_visit)) / 2 for weights in by_age]
    activity += [np.log1p(np.bincount(rows, weights)) / 3 for weights in by_age]
    columns += [by_source[rows[last]] for by_source in activity]
    return PairInputs(pairs[last], np.stack(columns, 1, dtype=np.float32))


class History:
    """The target's interactions, read as one run's `Labels` say."""

    def __init__(self, stored: TargetedGraph, labels: Labels) -> None:
        self._interactions = target_interactions(stored)
        self._labels = labels

    def slices(self, sources: np.ndarray) -> list[slice]:
        return self._interactions.slices(sources)

    def read(
        self, sources: np.ndarray, new: NewEdges | None = None, until: np.ndarray | None = None
    ) -> Arrays:
        """The columns of `Interactions.read`, always with `are_links`: a label of 0 may mark a false link."""
        interactions = self._interactions.read(sources, new, until)
        if self._labels.false_links:
            return interactions
        return interactions | {"are_links": np.ones(len(interactions["rows"]), bool)}

    def everything(self) -> Iterator[Arrays]:
        """All sources' interactions, in chunks."""
        sources = self._interactions.sources
        return (self.read(sources[rows]) for rows in self.slices(sources))

    def summarise(self, interactions: Arrays, are_counted: np.ndarray, times: np.ndarray) -> PairInputs:
        """The pair head's inputs for the pairs among the interactions that `are_counted`.

        `times` has a time for each source, from which the ages of its interactions are measured.
        """
        order = np.flatnonzero(are_counted)
        if not len(order):
            return PairInputs(NONE, np.empty((0, WIDTH), np.float32))
        keys = timed_keys(interactions["rows"][order], interactions["times"][order])
        order = order[keys.argsort(kind="stable")[::-1]]
        rows = interactions["rows"][order]
        ages = (times[rows] - interactions["times"][order]) / self._labels.time_unit
        return _pair_inputs(rows, interactions["destinations"][order], ages.clip(0, _OLDEST))

    def pair_inputs(self, nodes: np.ndarray, times: np.ndarray, new: NewEdges | None = None) -> np.ndarray:
        """Inputs of shape (examples, destinations, WIDTH), from the links before each example's time.

        Each row of `nodes` has a source, and then its destinations.
        """
        chunks = []
        for rows in self.slices(nodes[:, 0]):
            sources, destinations, until = nodes[rows, 0], nodes[rows, 1:], times[rows]
            interactions = self.read(sources, new, until)
            are_earlier = interactions["times"] < until[interactions["rows"]]
            earlier = self.summarise(interactions, are_earlier & interactions["are_links"], until)
            chunks.append(earlier.lookup(packed(np.arange(len(sources))[:, None], destinations).reshape(-1)))
        return np.concatenate(chunks).reshape(len(nodes), nodes.shape[1] - 1, WIDTH)

    def repeated_share(self, until: float) -> float:
        """The share of the links up to that time whose pair had an earlier link."""
        repeated = total = 0
        for interactions in self.everything():
            are_counted = (interactions["times"] <= until) & interactions["are_links"]
            times = interactions["times"][are_counted]
            pairs = packed(interactions["rows"], interactions["destinations"])[are_counted]
            distinct, places = np.unique(pairs, return_inverse=True)
            first_times = np.full(len(distinct), np.inf)
            np.minimum.at(first_times, places, times)
            repeated += int((times > first_times[places]).sum())
            total += len(pairs)
        return repeated / max(1, total)


class PairHead(nn.Module):
    """The logit of a pair that has a history: an MLP on the pair's inputs and both ends' vectors."""

    def __init__(self, width: int) -> None:
        super().__init__()
        # Stored weights have these attributes' names as their keys.
        self.of_pair = nn.Linear(WIDTH, _HIDDEN)
        self.of_ends = nn.Linear(2 * width, _HIDDEN, bias=False)
        self.rest = nn.Sequential(nn.ReLU(), nn.Linear(_HIDDEN, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, 1))
        nn.init.zeros_(self.of_ends.weight)
        self.of_product = nn.Parameter(torch.zeros(()))

    def forward(self, sources: Tensor, destinations: Tensor, inputs: Tensor) -> Tensor:
        hidden = self.of_pair(inputs - 0.5) + self.of_ends(torch.cat([sources, destinations], -1))
        learned = 3 * self.rest(hidden)[..., 0] + self.of_product * (sources * destinations).sum(-1)
        return learned + 4 + 2 * recency(inputs)  # so an untrained head ranks like the `history` baseline
