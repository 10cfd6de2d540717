"""Whether a target's examples have times, and splitting them in time order."""

import logging
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from dist_gnn.errors import UserError
from dist_gnn.loader.examples.queries.splits import given_labels
from dist_gnn.loader.examples.splits import node_examples, split_edges
from dist_gnn.loader.examples.target import TargetedGraph
from dist_gnn.store.time_spread import TimeSpread
from dist_gnn.store.times import scan_edges
from dist_gnn.tables.cells.times import one_time, time_text
from dist_gnn.tables.schema.definition import NO_TIME, SPLITS

log = logging.getLogger("dist_gnn")

_SHARES = (0.6, 0.8)


def examples_have_times(stored: TargetedGraph, unit: str) -> bool:
    """Whether the target's examples have times. `unit` is "nodes", "edges", "links" or "graphs"."""
    given = given_labels(stored)
    if unit == "nodes":
        return stored.manifest.timed_types[stored.target.node_type] or bool(given and given.times is not None)
    return unit != "graphs" and stored.manifest.is_timed(stored.target.relation)


def _has_splits(stored: TargetedGraph, unit: str) -> bool:
    if given := given_labels(stored):
        return given.has_splits
    return "split" in (stored.target_type if unit == "nodes" else stored.target_relation).roles.names


def _times(stored: TargetedGraph, unit: str) -> Iterator[np.ndarray]:
    if unit == "nodes":
        for _, labels, _, times in node_examples(stored, []):
            assert times is not None
            yield times[np.asarray(labels.is_valid())]
        return
    labelled = ["label"] if unit == "edges" and "label" in stored.target_relation.roles.names else []
    for rows in scan_edges(stored, labelled, range(stored.manifest.size), stored.target_edge_type):
        yield (rows.filter(rows["label"].is_valid()) if labelled else rows)["since"].to_numpy()


def _default_split_times(times: np.ndarray) -> tuple[float, float] | None:
    """The times that split the examples 60/20/20, as nearly as ties allow. None if all times are equal."""
    distinct, counts = np.unique(times, return_counts=True)
    if len(distinct) < 2:
        return None
    earlier = (counts.cumsum() - counts) / counts.sum()
    val, test = (int(np.abs(earlier - share).argmin()) for share in _SHARES)
    val = max(1, min(val, len(distinct) - 2))
    return float(distinct[val]), float(distinct[min(max(test, val + 1), len(distinct) - 1)])


def with_time_splits(stored: TargetedGraph, unit: str, given: Sequence[str] | None = None) -> TargetedGraph:
    """The graph with its examples split by time, at `given` (`train.split_times`) or else 60/20/20.

    Without `given`, examples that have no times or have a `split` column keep their splits.
    """
    has_times = examples_have_times(stored, unit)
    if given is None:
        if not has_times or _has_splits(stored, unit):
            return stored
        times = np.concatenate([np.empty(0), *_times(stored, unit)])
        bounds = _default_split_times(
            times[TimeSpread.from_times(stored.manifest.time, [times]).are_usual(times)]
        )
    else:
        bounds = (
            one_time(given[0], stored.manifest, "train.split_times"),
            one_time(given[1], stored.manifest, "train.split_times"),
        )
        if not has_times:
            raise UserError(
                "train.split_times is set, but the examples have no times. Add a column `time` to `labels`."
            )
        if bounds[0] > bounds[1]:
            raise UserError(f"train.split_times is {list(given)}. Give the first validation time first.")
        if _has_splits(stored, unit):
            log.warning("train.split_times replaces the `split` column.")
    return stored.with_target(split_times=bounds)


def _split_time_ranges(stored: TargetedGraph, on_nodes: bool) -> dict[str, tuple[float, float]]:
    if on_nodes:
        batches = ((splits, times) for _, _, splits, times in node_examples(stored, []))
    else:
        edges = split_edges(stored, [], range(stored.manifest.size), stored.target_edge_type)
        batches = ((splits, rows["since"].to_numpy()) for rows, splits in edges)
    time_ranges = dict[str, tuple[float, float]]()
    for splits, times in batches:
        assert times is not None
        for code, name in enumerate(SPLITS):
            split_times = np.append(times[(splits == code) & (times > NO_TIME)], time_ranges.get(name, ()))
            if len(split_times):
                time_ranges[name] = split_times.min(), split_times.max()
    return {name: time_ranges[name] for name in SPLITS if name in time_ranges}


def overlap_warnings(stored: TargetedGraph, on_nodes: bool, name: str) -> tuple[dict[str, Any], list[str]]:
    """The first and last time of each of the target's splits, and a warning if they overlap."""
    time_ranges = _split_time_ranges(stored, on_nodes)
    kind = stored.manifest.time
    warnings = [
        f"The splits of {name} overlap in time: {early} goes on until "
        f"{time_text(time_ranges[early][1], kind)}, "
        f"but {late} begins at {time_text(time_ranges[late][0], kind)}. Scores will flatter the model. "
        "Set train.split_times, or leave `split` out."
        for early, late in pairwise(time_ranges)
        if time_ranges[early][1] > time_ranges[late][0]
    ]
    return time_ranges, warnings[:1]
