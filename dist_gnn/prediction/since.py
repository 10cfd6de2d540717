"""`predict --since N`: the nodes whose prediction can have changed since that version of the graph."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

from dist_gnn.graph.worker import Worker
from dist_gnn.prediction.questions import Question
from dist_gnn.store.changes import changed_since
from dist_gnn.store.history import revision_times
from dist_gnn.store.node_arrays import node_times
from dist_gnn.store.query_times import default_time
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.times import scan_edges
from dist_gnn.tables.schema import NO_TIME
from dist_gnn.tasks.examples import KeyedExamples


@dataclass(frozen=True)
class Moved:
    """Two masks over all nodes."""

    changed: np.ndarray  # within the model's reach of a changed row or edge
    aged: np.ndarray  # within its reach of a row with a time, if the graph's latest time has moved

    def among(self, stored: KeyedExamples, has_own_times: bool) -> KeyedExamples:
        """An example with a time of its own is always predicted at that time, so it does not age."""
        nodes = stored.examples.nodes.numpy()
        times = stored.examples.node_times
        ages = times.numpy() == NO_TIME if has_own_times and times is not None else True
        return stored.touching(self.changed[nodes] | (self.aged[nodes] & ages))


def _edges(stored: StoredGraph, worker: Worker) -> Iterator[pa.RecordBatch]:
    """The worker's share."""
    for of in range(len(stored.manifest.edge_types)):
        yield from scan_edges(stored, ["src"], worker.span(stored.manifest.size), of)


def _united(mask: np.ndarray, worker: Worker) -> np.ndarray:
    """The union of all workers' masks."""
    return worker.group.sum(torch.from_numpy(mask).int()).numpy() > 0 if worker.group.size > 1 else mask


def _within_reach(stored: StoredGraph, mask: np.ndarray, hops: int, worker: Worker) -> np.ndarray:
    """These nodes, and all that their messages get to in so many hops."""
    for _ in range(hops):
        if not mask.any() or mask.all():
            break
        further = mask.copy()
        with worker.group.together():
            for rows in _edges(stored, worker):
                further[rows["dst"].to_numpy()[mask[rows["src"].to_numpy()]]] = True
        mask = _united(further, worker)
    return mask


def _with_ages(stored: StoredGraph, worker: Worker) -> np.ndarray:
    """The nodes that have a time, a later version, a late value, or an edge with a time."""
    mask = node_times(stored) > NO_TIME
    with worker.group.together():
        for nodes, _ in revision_times(stored):
            mask[nodes] = True
        for rows in _edges(stored, worker):
            mask[rows["dst"].to_numpy()[rows["since"].to_numpy() > NO_TIME]] = True
    return _united(mask, worker)


def _has_time_moved(stored: StoredGraph, version: int) -> bool:
    """Rows that were dated ahead when that version was made may have come into the past since."""
    then = stored.at_version(version)
    return default_time(then, then.manifest.latest.made_at) != default_time(stored)


def moved_since(stored: StoredGraph, question: Question, hops: int, worker: Worker) -> Moved | None:
    """The nodes that --since covers, or None for all of them. Every worker calls this."""
    if question.since is None:
        return None
    with worker.group.together():
        changed = np.zeros(stored.manifest.size, bool)
        changed[changed_since(stored, question.since)] = True
        ages = bool(stored.manifest.time) and question.at is None and _has_time_moved(stored, question.since)
    ages = worker.group.any(ages)
    if question.top and (ages or question.since < stored.manifest.latest.number):
        return None  # any destination may enter a ranking
    aged = _with_ages(stored, worker) if ages else np.zeros_like(changed)
    # A node's time is its edges' time too, so a new one changes its neighbours' degrees.
    further = any(stored.manifest.timed_types)
    return Moved(
        _within_reach(stored, changed, hops + further, worker), _within_reach(stored, aged, hops, worker)
    )
