"""Splitting a query's examples into train, val and test, by time if they have times."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from dist_gnn.files.arrays import Arrays
from dist_gnn.files.scratch import digest
from dist_gnn.loader.examples.queries.examples import example_chunks, examples_have_times, query_examples
from dist_gnn.loader.examples.queries.query import Query
from dist_gnn.loader.examples.target import GivenLabels, QueryLabels, TargetedGraph
from dist_gnn.store.indexes.node_arrays import mapped_arrays
from dist_gnn.store.time_spread import TimeSpread
from dist_gnn.tables.schema.definition import NO_SPLIT, SPLITS, TEST, TimeKind

_HELD_OUT_SHARE = 0.2  # the share of the examples that val gets, and that test gets
_ROUNDS = 5


def _by_time(examples: Arrays) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The examples' distinct times, the number of examples at each, and whether their labels differ."""
    by_chunk = []
    for chunk in example_chunks(examples):
        table = pa.table({"time": chunk["times"], "label": chunk["values"].astype(float)})
        by_chunk.append(
            table.group_by("time").aggregate([("label", "count"), ("label", "min"), ("label", "max")])
        )
    totals = [("label_count", "sum"), ("label_min", "min"), ("label_max", "max")]
    by_time = pa.concat_tables(by_chunk).group_by("time").aggregate(totals).sort_by("time")
    labels_differ = by_time["label_min_min"].to_numpy() < by_time["label_max_max"].to_numpy()
    return by_time["time"].to_numpy(), by_time["label_count_sum"].to_numpy(), labels_differ


def _fifths(times: np.ndarray, counts: np.ndarray, closes: np.ndarray) -> tuple[float, float]:
    """The first times of val and test, so that each gets about a fifth of the examples that have a split.

    `counts` has the number of examples at each of the distinct, sorted `times`. An example has no split if
    its window `closes` within the next split. So the number of examples with a split
    depends on the bounds, and the bounds depend on that number. A few rounds of iteration find the bounds.
    """
    before = np.append(0, counts.cumsum())  # the number of examples before each place in `times`

    def stop_before(first: int) -> int:
        """Where a split stops if the next starts at `first`: its windows must have closed by then."""
        return min(first, int(closes.searchsorted(times[first], side="right")))

    def start_for(stop: int, size: float) -> int:
        """Where a split that ends at `stop` starts, to get about `size` examples and at least one time."""
        nearest = int(np.abs(before - (before[stop] - size)).argmin())
        return max(0, min(nearest, stop - 1))

    estimate = before[-1]  # the estimated number of examples that have a split
    for _ in range(_ROUNDS):
        test_start = start_for(len(times), _HELD_OUT_SHARE * estimate)
        val_stop = stop_before(test_start)
        val_start = start_for(val_stop, _HELD_OUT_SHARE * estimate)
        train_size = before[stop_before(val_start)]
        val_size = before[val_stop] - before[val_start]
        test_size = before[-1] - before[test_start]
        # Half a step, so that the estimate does not oscillate.
        estimate = (estimate + train_size + val_size + test_size) / 2
    return float(times[val_start]), float(times[test_start])


def _default_bounds(examples: Arrays, query: Query, kind: TimeKind | None) -> tuple[float, float]:
    """The first times of val and test, if the user gives none."""
    times, counts, labels_differ = _by_time(examples)
    if not query.horizon:
        spread = TimeSpread.from_times(kind, (chunk["times"] for chunk in example_chunks(examples)))
        are_usual = spread.are_usual(times)
        return _fifths(times[are_usual], counts[are_usual], times[are_usual])
    bounds = _fifths(times, counts, query.closes(times, kind))
    if query.ranking:
        return bounds
    # At some times, all examples have the same label. A split with only those times is useless, so then the
    # bounds are chosen among the times at which labels differ.
    varied_times = times[labels_differ]
    varied_splits = np.unique(np.searchsorted(bounds, varied_times, side="right"))
    if len(varied_splits) < len(SPLITS) <= len(varied_times):
        return _fifths(varied_times, counts[labels_differ], query.closes(varied_times, kind))
    return bounds


def split_bounds(stored: TargetedGraph) -> tuple[float, float] | None:
    """The first times of val and test. None unless a query's examples are split by time."""
    query, asked = stored.target.query, stored.target.labels
    if query is None or not isinstance(asked, QueryLabels) or asked.at:
        return None
    examples, _ = query_examples(stored, query, asked)
    if asked.split_times or "splits" in examples:
        return asked.split_times
    return stored.remembered(
        ("bounds", asked), lambda: _default_bounds(examples, query, stored.manifest.time)
    )


def _splits(chunk: Arrays, bounds: tuple[float, float] | None) -> np.ndarray:
    """Each example's split. An example whose window reaches into a later split has none."""
    if bounds is None:
        return chunk.get("splits", np.full(len(chunk["nodes"]), TEST, np.int8))
    splits = np.searchsorted(bounds, chunk["times"], side="right").astype(np.int8)
    split_ends = np.array([*bounds, np.inf])
    splits[chunk["closes"] > split_ends[splits]] = NO_SPLIT
    return splits


def _query_labels(stored: TargetedGraph, query: Query, asked: QueryLabels) -> GivenLabels:
    examples, classes = query_examples(stored, query, asked)
    bounds = split_bounds(stored)

    def chunks(_: TargetedGraph) -> Iterator[Arrays]:
        return ({"splits": _splits(chunk, bounds)} for chunk in example_chunks(examples))

    name = f"splits-{digest(query, asked, bounds, len(examples['nodes']), examples['times'][-1])}"
    labels = pa.array(examples["values"])
    if query.ranking:
        offsets = np.append(0, examples["values"].cumsum()).astype(np.int64)
        labels = pa.LargeListArray.from_arrays(offsets, examples["listed"])
    if classes is not None:
        labels = pa.DictionaryArray.from_arrays(labels, classes)
    splits = mapped_arrays(stored, name, chunks)["splits"]
    times = examples["times"] if examples_have_times(stored, query) else None
    return GivenLabels(examples["nodes"], labels, splits, has_splits=True, times=times)


def given_labels(stored: TargetedGraph) -> GivenLabels | None:
    """The labels that replace the stored ones: a query's, or a table's. None if there are neither."""
    query, asked = stored.target.query, stored.target.labels
    if not isinstance(asked, QueryLabels):
        return asked
    assert query
    return stored.remembered(asked, lambda: _query_labels(stored, query, asked))
