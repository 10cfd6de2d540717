"""A source's own past: how often and how lately it met each destination, and a head that scores such pairs.

As in ContextGNN (Yuan et al. 2024), these pairs compete with all others, which have only two vectors.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dist_gnn.files.scratch import Arrays
from dist_gnn.loader.examples.interactions import Interactions, NewEdges
from dist_gnn.store.sorted_arrays import NONE, among, timed_keys

_HALF_LIVES = (0.5, 2, 8, 32)  # in units of `Labels.time_unit`
_VISIT_HALF_LIVES = (3, 12)  # in the source's visits, which are the distinct times of its meetings
_RECENT = 2  # the half-life that `recency` has
_OLDEST = 1e6  # the age of a row without a time
_HIDDEN = 32
WIDTH = 3 * len(_HALF_LIVES) + len(_VISIT_HALF_LIVES) + 7


def pairs_of(rows: np.ndarray, destinations: np.ndarray) -> np.ndarray:
    """A source's row and a destination as one number, which sorts by row."""
    return rows.astype(np.int64) << 32 | destinations


def decayed(ages: np.ndarray, unit: float) -> np.ndarray:
    """How much a meeting of this age adds to `recency`."""
    return np.exp2(ages / (-unit * _HALF_LIVES[_RECENT]))


def recency(inputs: Tensor) -> Tensor:
    """log(1 + a pair's decayed count), from its inputs. The `history` baseline ranks by it."""
    return inputs[..., _RECENT]


class Pasts(NamedTuple):
    pairs: np.ndarray  # ascending
    inputs: np.ndarray  # (pairs, WIDTH); they are never all zero

    def lookup(self, pairs: np.ndarray) -> np.ndarray:
        """These pairs' inputs. They are zeros for a pair that never met."""
        have_met, places = among(pairs, self.pairs)
        inputs = np.zeros((len(pairs), WIDTH), np.float32)
        inputs[have_met] = self.inputs[places[have_met]]
        return inputs


def _firsts(*keys: np.ndarray) -> np.ndarray:
    """Whether each sorted row differs from the one before."""
    are_first = np.arange(len(keys[0])) == 0
    are_first[1:] = np.any([each[1:] != each[:-1] for each in keys], axis=0)
    return are_first


def pasts(met: Arrays, are_past: np.ndarray, times: np.ndarray, unit: float) -> Pasts:
    """Describes the meetings that `are_past`, as of each source's time."""
    order = np.flatnonzero(are_past)
    if not len(order):
        return Pasts(NONE, np.empty((0, WIDTH), np.float32))
    order = order[timed_keys(met["rows"][order], met["times"][order]).argsort(kind="stable")[::-1]]
    rows, destinations = met["rows"][order], met["destinations"][order]
    ages = ((times[rows] - met["times"][order]) / unit).clip(0, _OLDEST)
    are_visits = _firsts(rows, ages)
    visits = are_visits.cumsum()
    later_visits = (visits - np.maximum.accumulate(visits * _firsts(rows))).astype(np.float32)
    ages = ages.astype(np.float32)
    weights = [np.exp2((ages / -half_life).clip(min=-60)) for half_life in _HALF_LIVES]
    of_sources = [np.log1p(np.bincount(rows, each * are_visits)) / 2 for each in weights]
    of_sources += [np.log1p(np.bincount(rows, each)) / 3 for each in weights]
    weights += [np.exp2((later_visits / -half_life).clip(min=-60)) for half_life in _VISIT_HALF_LIVES]

    pairs = pairs_of(rows, destinations)
    order = torch.from_numpy(pairs).argsort(stable=True).numpy()
    starts = np.flatnonzero(_firsts(pairs[order]))
    counts = np.diff(starts, append=len(order))
    last, before_last, first = (order[starts + back] for back in (0, counts > 1, counts - 1))
    usual_gap = (ages[first] - ages[last]) / np.maximum(1, counts - 1)
    spans = [ages[last], ages[first], usual_gap, ages[before_last] - ages[last]]
    columns = [np.log1p(np.add.reduceat(each[order], starts)) for each in weights]
    columns += [np.log1p(counts), *(np.log1p(8 * each) / 2 for each in spans)]
    columns += [np.log1p(later_visits[each]) / 2 for each in (last, first)]
    columns += [each[rows[last]] for each in of_sources]
    return Pasts(pairs[last], np.stack(columns, 1, dtype=np.float32))


def pair_inputs(
    meetings: Interactions,
    nodes: np.ndarray,
    times: np.ndarray,
    unit: float,
    false_links: bool,
    new: NewEdges | None,
) -> np.ndarray:
    """The inputs of links to score. Each row of `nodes` has a source, and then its destinations."""
    found = []
    for some in meetings.slices(nodes[:, 0]):
        own, at = nodes[some], times[some]
        met = meetings.of(own[:, 0], new, at)
        are_past = (met["times"] < at[met["rows"]]) & (met["are_links"] | (not false_links))
        asked = pairs_of(np.arange(len(own))[:, None], own[:, 1:])
        found.append(pasts(met, are_past, at, unit).lookup(asked.reshape(-1)))
    return np.concatenate(found).reshape(len(nodes), WIDTH * (nodes.shape[1] - 1))


def repeated_share(meetings: Interactions, until: float, false_links: bool) -> float:
    """The share of the meetings up to then whose pair had met before."""
    repeated = total = 0
    for met in meetings.everything():
        own = (met["times"] <= until) & (met["are_links"] if false_links else True)
        pairs, places = np.unique(pairs_of(met["rows"], met["destinations"])[own], return_inverse=True)
        firsts = np.full(len(pairs), np.inf)
        np.minimum.at(firsts, places, met["times"][own])
        repeated += int((met["times"][own] > firsts[places]).sum())
        total += len(places)
    return repeated / max(1, total)


class PairHead(nn.Module):
    """The logit of a pair that has a past: an MLP on the pair's inputs and both ends' vectors."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.of_pair = nn.Linear(WIDTH, _HIDDEN)
        self.of_ends = nn.Linear(2 * width, _HIDDEN, bias=False)
        self.rest = nn.Sequential(nn.ReLU(), nn.Linear(_HIDDEN, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, 1))
        nn.init.zeros_(self.of_ends.weight)
        self.of_product = nn.Parameter(torch.zeros(()))

    def forward(self, sources: Tensor, destinations: Tensor, inputs: Tensor) -> Tensor:
        """It starts out near the `history` baseline."""
        hidden = self.of_pair(inputs - 0.5) + self.of_ends(torch.cat([sources, destinations], -1))
        learned = 3 * self.rest(hidden)[..., 0] + self.of_product * (sources * destinations).sum(-1)
        return learned + 4 + 2 * recency(inputs)
