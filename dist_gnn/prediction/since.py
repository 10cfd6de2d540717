"""`predict --since N`: the nodes whose prediction can have changed since that version of the graph."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

from dist_gnn.loader.examples.examples import KeyedExamples
from dist_gnn.loader.examples.queries.times import default_time
from dist_gnn.loader.examples.target import TargetedGraph
from dist_gnn.loader.hosting import HostedShard
from dist_gnn.loader.worker import Worker
from dist_gnn.prediction.requests import Request
from dist_gnn.store.changes import changed_since
from dist_gnn.store.history import revision_times
from dist_gnn.store.indexes.node_arrays import node_times
from dist_gnn.store.times import scan_edges
from dist_gnn.tables.schema.definition import NO_TIME
from dist_gnn.tasks.task import Task


@dataclass(frozen=True)
class ChangedNodes:
    """Masks of the nodes whose prediction may have changed since an earlier version of the graph."""

    changed: np.ndarray  # within the model's reach of a changed row or edge
    aged: np.ndarray  # within the model's reach of a row with a time, if the graph's latest time has moved
    then: TargetedGraph  # the earlier version
    task: Task
    at: float | None  # the value of --at

    def _covered_then(self, keyed_examples: KeyedExamples, has_own_times: bool) -> np.ndarray:
        """The nodes of these examples that passed the query's WHERE in the earlier version."""
        if self.then.manifest.time:
            latest = self.task.default_time(self.then)
            keyed_examples = keyed_examples.predicted_at(
                latest if self.at is None and not has_own_times else self.at, latest
            )
        return keyed_examples.passing(self.then).examples.nodes.numpy()

    def among(self, keyed_examples: KeyedExamples, has_own_times: bool) -> KeyedExamples:
        """The examples to predict again. One with its own time is unaffected if the latest time moves."""
        nodes = keyed_examples.examples.nodes.numpy()
        times = keyed_examples.examples.node_times
        have_aged = self.aged[nodes]
        if has_own_times and times is not None:
            have_aged &= times.numpy() == NO_TIME
        are_wanted = self.changed[nodes] | have_aged
        if _has_where(self.then) and not are_wanted.all():  # WHERE may read rows that the model does not
            are_wanted |= ~np.isin(
                nodes, self._covered_then(keyed_examples.touching(~are_wanted), has_own_times)
            )
        return keyed_examples.touching(are_wanted)


def _has_where(stored: TargetedGraph) -> bool:
    return bool(stored.target.query and stored.target.query.where)


def _edges(stored: TargetedGraph, worker: Worker) -> Iterator[pa.RecordBatch]:
    """This worker's share of the edges, of all types."""
    for edge_type in range(len(stored.manifest.edge_types)):
        yield from scan_edges(stored, ["src"], worker.share(stored.manifest.size), edge_type)


def _united(mask: np.ndarray, worker: Worker) -> np.ndarray:
    """The union of all workers' masks."""
    return worker.group.sum(torch.from_numpy(mask).int()).numpy() > 0 if worker.group.size > 1 else mask


def _within_reach(stored: TargetedGraph, mask: np.ndarray, hops: int, worker: Worker) -> np.ndarray:
    """A mask of the nodes in `mask`, and of all nodes that their messages reach within `hops`."""
    for _ in range(hops):
        if not mask.any() or mask.all():
            break
        further = mask.copy()
        with worker.group.together():
            for rows in _edges(stored, worker):
                further[rows["dst"].to_numpy()[mask[rows["src"].to_numpy()]]] = True
        mask = _united(further, worker)
    return mask


def _with_ages(stored: TargetedGraph, worker: Worker) -> np.ndarray:
    """The nodes that have a time, a revision, a late value, or an edge with a time."""
    mask = node_times(stored) > NO_TIME
    with worker.group.together():
        for nodes, _ in revision_times(stored):
            mask[nodes] = True
        for rows in _edges(stored, worker):
            mask[rows["dst"].to_numpy()[rows["since"].to_numpy() > NO_TIME]] = True
    return _united(mask, worker)


def _has_time_moved(stored: TargetedGraph, version: int) -> bool:
    """Whether the default time of a prediction differs from what it was when that version was made.

    It can move without an update: rows that were dated ahead may have come into the past since.
    """
    then = stored.at_version(version)
    return default_time(then, then.manifest.latest.made_at) != default_time(stored)


def changed_nodes(hosted: HostedShard, task: Task, request: Request, hops: int) -> ChangedNodes | None:
    """The nodes that --since covers, or None for all of them. Every worker calls this."""
    if request.since is None:
        return None
    stored, worker = hosted.shard_spec.stored, hosted.worker
    with worker.group.together():
        then = stored.at_version(request.since)
        changed = np.zeros(stored.manifest.size, bool)
        changed[changed_since(stored, request.since)] = True
        has_aged = (
            bool(stored.manifest.time) and request.at is None and _has_time_moved(stored, request.since)
        )
        # If the earlier version's default time has moved too, the nodes that WHERE covered then are unknown.
        is_unsure = has_aged and _has_where(stored) and _has_time_moved(then, request.since)
    has_aged = worker.group.any(has_aged)
    if worker.group.any(is_unsure):
        return None
    if request.top and (has_aged or request.since < stored.manifest.latest.number):
        return None  # any destination may enter a ranking
    aged = _with_ages(stored, worker) if has_aged else np.zeros_like(changed)
    # A row can be part of its neighbours' inputs: their windows sum the row's values, and the row's time
    # decides when its edges count in their degrees. In either case, a change reaches one hop further.
    reads_neighbours = "neighbours" in hosted.extras_read
    reach = hops + 1 if reads_neighbours or any(stored.manifest.timed_types) else hops
    if "two hops" in hosted.extras_read:
        reach = hops + 2
    changed = _within_reach(stored, changed, reach, worker)
    return ChangedNodes(changed, _within_reach(stored, aged, hops, worker), then, task, request.at)
