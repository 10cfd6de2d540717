"""Draws the `Candidates` of a training step.

With time, a destination's vector depends on the time. So the examples are divided into short periods, a step
takes its examples from one or a few periods, and negatives are computed as of their period's start.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from dist_gnn.kernels.hashing import scramble
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.examples.interactions import destination_type, first_seen
from dist_gnn.loader.examples.target import TargetedGraph, View
from dist_gnn.loader.shard.local import shared
from dist_gnn.store.indexes.keys import nodes_by_key
from dist_gnn.store.indexes.node_arrays import node_hashes
from dist_gnn.store.sorted_arrays import among, ranges
from dist_gnn.store.time_spread import TimeSpread
from dist_gnn.tables.schema.definition import NO_TIME, TimeKind
from dist_gnn.tasks.objectives.objective import Labels
from dist_gnn.tasks.recommend.candidates import Candidates
from dist_gnn.tasks.recommend.history import History, PairInputs, recency
from dist_gnn.tasks.recommend.packed import (
    destination_nodes,
    packed,
    self_pairs,
    shifted,
    source_rows,
    within,
)

LEAST_RANDOM = 100  # random destinations for each period of a step
_HARD_NEGATIVES = 40  # for each example, on average
_LEAST_ODDS = 0.02  # a pair's weight in the draw of hard negatives, once its recency has decayed to 0
_PERIOD_EXAMPLES = 128
_PERIODS = (32, 4096)  # the fewest and the most
_NEVER = -1e4  # the log weight of a destination that must not count as a negative


class _RandomDestinations(NamedTuple):
    nodes: np.ndarray  # ascending
    log_weights: np.ndarray


class _Pairs(NamedTuple):
    """The pairs of a step that depend on the sources' histories. They are packed as in `packed.py`."""

    true: np.ndarray
    true_inputs: np.ndarray  # for the pair head; without a pair head, it has no columns
    hard: np.ndarray
    hard_inputs: np.ndarray
    hard_log_weights: np.ndarray
    excluded: np.ndarray  # these pairs must not become random negatives

    def shifted(self, rows: int) -> "_Pairs":
        return self._replace(
            true=shifted(self.true, rows),
            hard=shifted(self.hard, rows),
            excluded=shifted(self.excluded, rows),
        )


def sources_and_pairs(examples: Examples) -> tuple[np.ndarray, np.ndarray]:
    """The examples' sources, and their true pairs, packed. An example is a source and its destinations."""
    nodes, starts = examples.nodes.numpy(), examples.indptr[:-1].numpy()
    counts = examples.sizes.numpy() - 1
    return nodes[starts], packed(np.arange(len(examples)).repeat(counts), nodes[ranges(starts + 1, counts)])


def _period_starts(times: np.ndarray, kind: TimeKind | None) -> np.ndarray:
    """The starts of periods that hold about equally many of these times."""
    if not len(times):
        return times
    count = np.clip(len(times) // _PERIOD_EXAMPLES, *_PERIODS)
    quantiles = np.sort(times)[np.arange(count) * len(times) // count]
    # A period also starts at the first time that is not a stray. Otherwise one very early row would start the
    # first period, and all of that period's negatives would be computed as of that early time.
    first_usual = TimeSpread.from_times(kind, [times]).usual[0]
    return np.unique(np.append(quantiles, min(first_usual, times.max())))


def _random_log_weights(random: _RandomDestinations, rows: range, excluded: np.ndarray) -> Tensor:
    """One period's log weights: a row for each of its sources, and a column for each random destination."""
    excluded = excluded[(source_rows(excluded) >= rows.start) & (source_rows(excluded) < rows.stop)]
    are_drawn, columns = among(destination_nodes(excluded), random.nodes)
    matrix = np.tile(random.log_weights, (len(rows), 1))
    matrix[source_rows(excluded)[are_drawn] - rows.start, columns[are_drawn]] = _NEVER
    return shared(matrix)


class CandidateSampler:
    def __init__(
        self,
        stored: TargetedGraph,
        labels: Labels,
        view: View,
        splits: Sequence[int],
        training: Iterable[Examples],
    ) -> None:
        """`training` has all machines' training examples, which are the examples of the `splits`."""
        self._labels = labels
        self._hides_simultaneous = view.hides_simultaneous_edges
        self._splits = splits
        self._history = History(stored, labels)
        self._hashes = node_hashes(stored)
        self._first_seen = first_seen(stored) if stored.manifest.time else None

        self._source_counts, destination_counts = np.zeros((2, stored.manifest.size), np.int32)
        times = [np.empty(0)]
        for examples in training:
            sources, pairs = sources_and_pairs(examples)
            np.add.at(self._source_counts, sources, 1)
            np.add.at(destination_counts, destination_nodes(pairs), 1)
            if labels.has_times and examples.times is not None:
                times.append(examples.times.numpy())
        self._mean_weight = np.sqrt(self._source_counts).sum() / max(1, self._source_counts.sum())
        self.periods = _period_starts(np.concatenate(times), stored.manifest.time)

        # With time, the pool is in time order, so the destinations that exist at any time are a prefix.
        self._pool = nodes_by_key(stored, destination_type(stored))
        if self._first_seen is not None:
            self._pool = self._pool[self._first_seen[self._pool].argsort(kind="stable")]
            self._pool_times = self._first_seen[self._pool]
        self._count_sums = np.append(0, destination_counts[self._pool].cumsum())

    def _example_weights(self, sources: np.ndarray, true_rows: np.ndarray) -> np.ndarray:
        """Each example's weight in the loss.

        The metrics are means over sources, so a source with many true destinations gets less weight for each.
        """
        if self._labels.top:
            return 1 / np.bincount(true_rows, minlength=len(sources)).clip(1, self._labels.top)
        return self._source_counts[sources].clip(min=1) ** -0.5 / self._mean_weight

    def _random_destinations(self, count: int, time: float, seed: int) -> _RandomDestinations:
        """Draws `count` of the destinations that exist at that time: half evenly, and half by popularity."""
        size = len(self._pool)
        if self._first_seen is not None:
            size = int(self._pool_times.searchsorted(time, "right"))
        if size <= count:
            return _RandomDestinations(np.sort(self._pool[:size]), np.zeros(size, np.float32))
        total = self._count_sums[size]
        by_popularity = count // 2 if total else 0
        evenly = count - by_popularity
        random = np.random.default_rng(seed)

        def stratified(draws: int) -> np.ndarray:
            return (np.arange(draws) + random.random(draws)) / draws

        even_places = stratified(evenly) * size
        popular_places = self._count_sums.searchsorted(stratified(by_popularity) * total, "right") - 1
        drawn = np.append(even_places, popular_places).astype(np.int64).clip(max=size - 1)
        places, times_drawn = np.unique(drawn, return_counts=True)
        shares = (self._count_sums[places + 1] - self._count_sums[places]) / max(1, total)
        expected_draws = evenly / size + by_popularity * shares
        log_weights = np.log(times_drawn / expected_draws).astype(np.float32)
        order = self._pool[places].argsort()
        return _RandomDestinations(self._pool[places][order], log_weights[order])

    def _hard_negatives(
        self, earlier: PairInputs, sources: np.ndarray, times: np.ndarray, positives: np.ndarray, seed: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draws among the `earlier` pairs, preferring recent ones. Returns a mask, and every pair's chance.

        Hashes of the keys decide, so the draw is the same however the examples are spread over workers.
        """
        rows, destinations = source_rows(earlier.pairs), destination_nodes(earlier.pairs)
        odds = (_LEAST_ODDS + recency(shared(earlier.inputs)).numpy()).astype(np.float64)
        chances = (_HARD_NEGATIVES * odds / np.bincount(rows, odds)[rows]).clip(max=1)
        example_hashes = scramble(self._hashes[sources] + times.view(np.int64) + seed)
        are_drawn = scramble(example_hashes[rows] + self._hashes[destinations]) < chances * 2**31
        are_positive, _ = among(earlier.pairs, np.sort(positives))
        return are_drawn & ~are_positive & (destinations != sources[rows]), chances

    def _pairs(
        self, sources: np.ndarray, times: np.ndarray, true: np.ndarray, is_random: np.ndarray, seed: int
    ) -> _Pairs:
        """Reads these sources' histories. `is_random` says of each node whether it is a random negative."""
        labels = self._labels
        interactions = self._history.read(sources, until=times if labels.has_times else None)
        pairs = packed(interactions["rows"], interactions["destinations"])

        # Training knows the links up to each example's time, or else the links of the training splits.
        are_known = interactions["are_links"]
        if not labels.has_times:
            are_known = are_known & np.isin(interactions["splits"], self._splits)
        excluded = np.append(true, pairs[are_known & is_random[interactions["destinations"]]])

        # A destination that does not exist yet cannot be recommended.
        if labels.has_times and self._first_seen is not None:
            true = true[self._first_seen[destination_nodes(true)] <= times[source_rows(true)]]

        if not labels.scores_pairs:
            if labels.top:  # a query's list may hold repeats, which are not recommended
                true = true[~np.isin(true, pairs[are_known])]
            no_inputs = np.empty((len(true), 0), np.float32)
            return _Pairs(true, no_inputs, true[:0], no_inputs[:0], np.empty(0), excluded)

        # If links at the example's own time are hidden, they count neither as history nor as negatives.
        are_hidden = np.zeros_like(are_known)
        if self._hides_simultaneous:
            are_hidden = are_known & (interactions["times"] == times[interactions["rows"]])
        earlier = self._history.summarise(interactions, are_known & ~are_hidden, times)
        positives = np.append(true, pairs[are_hidden])
        are_hard, chances = self._hard_negatives(earlier, sources, times, positives, seed)
        return _Pairs(
            true=true,
            true_inputs=earlier.lookup(true),
            hard=earlier.pairs[are_hard],
            hard_inputs=earlier.inputs[are_hard],
            hard_log_weights=-np.log(chances[are_hard]),
            excluded=excluded,
        )

    def _pairs_in_slices(
        self,
        sources: np.ndarray,
        times: np.ndarray,
        true: np.ndarray,
        random: Sequence[_RandomDestinations],
        seed: int,
    ) -> _Pairs:
        """`_pairs` for all of a step's sources, with only some of their histories in memory at once."""
        is_random = np.zeros(len(self._hashes), bool)
        for drawn in random:
            is_random[drawn.nodes] = True
        slices = []
        for rows in self._history.slices(sources):
            pairs = self._pairs(sources[rows], times[rows], within(true, rows), is_random, seed)
            slices.append(pairs.shifted(rows.start))
        return _Pairs(*map(np.concatenate, zip(*slices, strict=True)))

    def sample(self, examples: Examples, negatives: int, seed: int) -> Candidates:
        """The step for these examples. An example whose `targets` are not 0 gets the weight 0."""
        if examples.times is not None:
            examples = examples[examples.times.argsort(stable=True)]
        sources, true = sources_and_pairs(examples)
        times = np.full(len(sources), NO_TIME) if examples.times is None else examples.times.numpy()
        starts = self.periods[self.periods.searchsorted(times, "right") - 1] if len(self.periods) else times
        periods, first_rows = np.unique(starts, return_index=True)

        random = [self._random_destinations(max(LEAST_RANDOM, negatives), time, seed) for time in periods]
        pairs = self._pairs_in_slices(sources, times, true, random, seed)
        excluded = np.append(self_pairs(sources), pairs.excluded)
        period_rows = [range(*ends) for ends in pairwise([*first_rows, len(sources)])]
        random_log_weights = [
            _random_log_weights(drawn, rows, excluded)
            for drawn, rows in zip(random, period_rows, strict=True)
        ]

        true_rows, hard_rows = source_rows(pairs.true), source_rows(pairs.hard)
        hard_nodes = destination_nodes(pairs.hard)
        nodes = [sources, destination_nodes(pairs.true), hard_nodes, *(drawn.nodes for drawn in random)]
        node_times = None
        if self._first_seen is not None:
            hard_times = np.maximum(starts[hard_rows], self._first_seen[hard_nodes])
            random_times = periods.repeat([len(drawn.nodes) for drawn in random])
            node_times = shared(np.concatenate([times, times[true_rows], hard_times, random_times]))

        weights = (examples.targets.sum(1) == 0) * shared(self._example_weights(sources, true_rows))
        inputs = np.concatenate([pairs.true_inputs, pairs.hard_inputs])
        with_history = np.flatnonzero(inputs.any(1))
        return Candidates(
            nodes=shared(np.concatenate(nodes).astype(np.int32)),
            node_times=node_times,
            rows=shared(np.append(true_rows, hard_rows)),
            true_weights=weights.float()[true_rows],
            hard_log_weights=shared(pairs.hard_log_weights).float(),
            random_log_weights=random_log_weights,
            with_history=shared(with_history),
            inputs=shared(inputs[with_history]),
        )
