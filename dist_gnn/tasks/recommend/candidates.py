"""A training step of a recommender: each source's true destinations, against rivals and random ones.

Rivals come from the source's own past. Random destinations are shared among the step's sources. Both are
samples, and each counts for the destinations that it stands for, so the loss estimates a softmax over all.

With time, a destination's vector depends on the time. So the examples are divided into short periods, a step
takes its examples from one or a few of those, and their negatives are computed as of the period's start.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dist_gnn.files.scratch import Arrays, joined_arrays
from dist_gnn.kernels.hashing import scramble
from dist_gnn.kernels.records import Tensors
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.examples.interactions import destination_type, first_seen, meetings
from dist_gnn.loader.examples.target import TargetedGraph, View
from dist_gnn.loader.shard.local import shared
from dist_gnn.store.indexes.keys import nodes_by_key
from dist_gnn.store.indexes.node_arrays import node_hashes
from dist_gnn.store.sorted_arrays import LOW_HALF, among, ranges
from dist_gnn.store.timeline import Timeline
from dist_gnn.tables.schema.definition import NO_TIME, TimeKind
from dist_gnn.tasks.objectives.objective import Labels
from dist_gnn.tasks.recommend.history import pairs_of, pasts, recency

LEAST_SHARED = 100
_RIVALS = 40  # for each example, on average
_PERIOD_EXAMPLES = 128
_PERIODS = (32, 4096)
_NEVER = -1e4  # the log weight of a destination that is no negative


@dataclass(frozen=True)
class Candidates(Tensors):
    """`nodes` has the sources, their true destinations, their rivals, and each period's random ones."""

    nodes: Tensor
    node_times: Tensor | None
    rows: Tensor  # the source of each true destination, and then of each rival
    true_weights: Tensor
    rival_weights: Tensor  # as logs
    shared_weights: list[Tensor]  # as logs: (sources, random destinations) of each period
    met: Tensor  # the places in `rows` of the pairs that have a past
    inputs: Tensor  # of those pairs

    def __len__(self) -> int:
        return sum(map(len, self.shared_weights))

    def split(self, z: Tensor) -> Sequence[Tensor]:
        """The rows of the sources, of the destinations in `rows`, and of each period's random ones."""
        return z.split([len(self), len(self.rows), *(each.shape[1] for each in self.shared_weights)])

    def _log_totals(self, rivals: Tensor, of_shared: Sequence[Tensor]) -> Tensor:
        """For each source: the log of the weighted sum of exp(value) over its negatives."""
        pieces = zip(of_shared, self.shared_weights, strict=True)
        totals = torch.cat([(values + weights).logsumexp(1) for values, weights in pieces])
        rows, rivals = self.rows[len(self.true_weights) :], rivals + self.rival_weights
        peaks = totals.detach().scatter_reduce(0, rows, rivals.detach(), "amax")
        return peaks + (totals - peaks).exp().index_add(0, rows, (rivals - peaks[rows]).exp()).log()

    def loss(self, own: Tensor, of_shared: Sequence[Tensor], is_binary: bool) -> Tensor:
        """From the logits of the pairs in `rows`, and of each period's sources and random destinations."""
        true, rivals = own.split([len(self.true_weights), len(self.rival_weights)])
        rows = self.rows[: len(true)]
        if not is_binary:
            gaps = self._log_totals(rivals, of_shared)[rows] - true
            return (functional.softplus(gaps) * self.true_weights).sum()
        logs = [(functional.softplus(each) + 1e-20).log() for each in (rivals, *of_shared)]
        count = self._log_totals(torch.zeros_like(rivals), list(map(torch.zeros_like, of_shared)))
        mean = (self._log_totals(logs[0], logs[1:]) - count.clamp(min=0)).exp()
        return ((functional.softplus(-true) + mean[rows]) * self.true_weights).sum()


def true_destinations(examples: Examples) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """An example's nodes are its source and then its destinations. Returns the sources, rows and those."""
    nodes, starts, counts = examples.nodes.numpy(), examples.indptr[:-1].numpy(), examples.sizes.numpy() - 1
    return nodes[starts], np.arange(len(examples)).repeat(counts), nodes[ranges(starts + 1, counts)]


class CandidateSampler:
    def __init__(
        self,
        stored: TargetedGraph,
        labels: Labels,
        view: View,
        splits: Sequence[int],
        training: Iterable[Examples],
    ) -> None:
        """`training` has all machines' training examples, which are those of the `splits`."""
        self._labels = labels
        self._is_strict = view.hides_simultaneous_edges
        self._splits = splits
        self._meetings = meetings(stored)
        self._hashes = node_hashes(stored)
        self._since = first_seen(stored) if stored.manifest.time else None
        self._examples, counts = np.zeros((2, stored.manifest.size), np.int32)  # of sources; of destinations
        times = [np.empty(0)]
        for examples in training:
            sources, _, destinations = true_destinations(examples)
            np.add.at(self._examples, sources, 1)
            np.add.at(counts, destinations, 1)
            times += [examples.times.numpy()] if labels.has_times and examples.times is not None else []
        self._mean_weight = np.sqrt(self._examples).sum() / max(1, self._examples.sum())
        self.periods = _period_starts(np.concatenate(times), stored.manifest.time)
        self._pool = nodes_by_key(stored, destination_type(stored))
        if self._since is not None:
            self._pool = self._pool[self._since[self._pool].argsort(kind="stable")]
            self._pool_times = self._since[self._pool]
        self._popularity = np.append(0, counts[self._pool].cumsum())

    def _example_weights(self, sources: np.ndarray, true_rows: np.ndarray) -> np.ndarray:
        """The metrics are means over sources, so a source with many true destinations gets less for each."""
        if self._labels.top:
            return 1 / np.bincount(true_rows, minlength=len(sources)).clip(1, self._labels.top)
        return self._examples[sources].clip(min=1) ** -0.5 / self._mean_weight

    def _random(self, count: int, time: float, salt: int) -> tuple[np.ndarray, np.ndarray]:
        """Sorted destinations that exist by then, and their log weights. Half are drawn by popularity."""
        size = len(self._pool) if self._since is None else int(self._pool_times.searchsorted(time, "right"))
        if size <= count:
            return np.sort(self._pool[:size]), np.zeros(size, np.float32)
        total = self._popularity[size]
        by_popularity = count // 2 * bool(total)
        evenly = count - by_popularity
        random = np.random.default_rng(salt)
        even, popular = ((np.arange(n) + random.random(n)) / n for n in (evenly, by_popularity))
        drawn = np.append(even * size, self._popularity.searchsorted(popular * total, "right") - 1)
        places, repeats = np.unique(drawn.astype(np.int64).clip(max=size - 1), return_counts=True)
        shares = (self._popularity[places + 1] - self._popularity[places]) / max(1, total)
        weights = np.log(repeats / (evenly / size + by_popularity * shares))
        order = self._pool[places].argsort()
        return self._pool[places][order], weights[order].astype(np.float32)

    def _of_slice(
        self, sources: np.ndarray, times: np.ndarray, true: np.ndarray, random: np.ndarray, salt: int
    ) -> tuple[Arrays, Arrays, np.ndarray]:
        """The true pairs, their rivals, and the pairs with `random` ones that must not be negatives."""
        labels = self._labels
        met = self._meetings.of(sources, until=times if labels.has_times else None)
        pairs = pairs_of(met["rows"], met["destinations"])
        are_links = met["are_links"] if labels.false_links else np.ones(len(pairs), bool)
        are_known = are_links if labels.has_times else are_links & np.isin(met["splits"], self._splits)
        spared = np.append(true, pairs[are_known & random[met["destinations"]]])
        if self._since is not None and labels.has_times:
            true = true[self._since[true & LOW_HALF] <= times[true >> 32]]
        if not labels.scores_pairs:
            if labels.top:  # a query's list may hold what can no longer be recommended
                true = true[~np.isin(true, pairs[are_known])]
            nothing = {"pairs": true[:0], "weights": np.empty(0), "inputs": np.empty((0, 0), np.float32)}
            return {"pairs": true, "inputs": np.empty((len(true), 0), np.float32)}, nothing, spared
        are_now = are_known & (met["times"] == times[met["rows"]]) & self._is_strict
        past = pasts(met, are_known & ~are_now, times, labels.time_unit)
        rows, destinations = past.pairs >> 32, past.pairs & LOW_HALF
        odds = (0.02 + recency(shared(past.inputs)).numpy()).astype(np.float64)
        chances = (_RIVALS * odds / np.bincount(rows, odds)[rows]).clip(max=1)
        of_rows = scramble(self._hashes[sources] + times.view(np.int64) + salt)
        are_drawn = scramble(of_rows[rows] + self._hashes[destinations]) < chances * 2**31
        are_drawn &= ~among(past.pairs, np.sort(np.append(true, pairs[are_now])))[0]
        are_drawn &= destinations != sources[rows]
        rivals = {
            "pairs": past.pairs[are_drawn],
            "weights": -np.log(chances[are_drawn]),
            "inputs": past.inputs[are_drawn],
        }
        return {"pairs": true, "inputs": past.lookup(true)}, rivals, spared

    def make(self, examples: Examples, negatives: int, salt: int) -> Candidates:
        """An example whose `targets` are not 0 adds nothing to the loss."""
        if examples.times is not None:
            examples = examples[examples.times.argsort(stable=True)]
        sources, rows, destinations = true_destinations(examples)
        times = np.full(len(sources), NO_TIME) if examples.times is None else examples.times.numpy()
        starts = self.periods[self.periods.searchsorted(times, "right") - 1] if len(self.periods) else times
        periods, firsts = np.unique(starts, return_index=True)
        draws = [self._random(max(LEAST_SHARED, negatives), time, salt) for time in periods]
        are_random = np.zeros(len(self._hashes), bool)
        for nodes, _ in draws:
            are_random[nodes] = True

        pairs = pairs_of(rows, destinations)
        of_true, of_rivals, spared = [], [], [pairs_of(np.arange(len(sources)), sources)]
        for some in self._meetings.slices(sources):
            shift = some.start << 32
            own = pairs[slice(*rows.searchsorted([some.start, some.stop]))] - shift
            true, rivals, others = self._of_slice(sources[some], times[some], own, are_random, salt)
            of_true.append(true | {"pairs": true["pairs"] + shift})
            of_rivals.append(rivals | {"pairs": rivals["pairs"] + shift})
            spared.append(others + shift)
        true, rivals, pairs = joined_arrays(of_true), joined_arrays(of_rivals), np.concatenate(spared)

        shared_weights = []
        for (nodes, weights), first, stop in zip(draws, firsts, [*firsts[1:], len(sources)], strict=False):
            own = pairs[(pairs >> 32 >= first) & (pairs >> 32 < stop)]
            are_drawn, places = among(own & LOW_HALF, nodes)
            matrix = np.tile(weights, (stop - first, 1))
            matrix[(own >> 32)[are_drawn] - first, places[are_drawn]] = _NEVER
            shared_weights.append(shared(matrix))

        true_rows, rival_rows = true["pairs"] >> 32, rivals["pairs"] >> 32
        columns = [
            sources,
            true["pairs"] & LOW_HALF,
            rivals["pairs"] & LOW_HALF,
            *(each for each, _ in draws),
        ]
        node_times = None
        if self._since is not None:
            of_shared = [np.full(len(each), time) for (each, _), time in zip(draws, periods, strict=True)]
            of_rival = np.maximum(starts[rival_rows], self._since[columns[2]])
            node_times = shared(np.concatenate([times, times[true_rows], of_rival, *of_shared]))
        true_weights = (examples.targets.sum(1) == 0) * shared(self._example_weights(sources, true_rows))
        inputs = np.concatenate([true["inputs"], rivals["inputs"]])
        met = np.flatnonzero(inputs.any(1))
        return Candidates(
            shared(np.concatenate(columns).astype(np.int32)),
            node_times,
            shared(np.append(true_rows, rival_rows)),
            true_weights.float()[true_rows],
            shared(rivals["weights"]).float(),
            shared_weights,
            shared(met),
            shared(inputs[met]),
        )


def _period_starts(times: np.ndarray, kind: TimeKind | None) -> np.ndarray:
    """Some of these times, with about equally many of the others between them. The first is among them."""
    count = np.clip(len(times) // _PERIOD_EXAMPLES, *_PERIODS)
    if not len(times):
        return times
    first = Timeline.of(kind, [times]).usual[0]  # or a stray would set the time of a whole period
    return np.unique(
        np.append(np.sort(times)[np.arange(count) * len(times) // count], min(first, times.max()))
    )
