"""Giving a hosted shard what its batches need besides edges and features: inputs, a clock and histories."""

from collections.abc import Callable, Collection
from dataclasses import replace

from torch import Tensor

from dist_gnn.loader.clock import ByNode, Clock
from dist_gnn.loader.features.history import History
from dist_gnn.loader.hosting import HostedShard
from dist_gnn.loader.inputs.input import Input, OpenedGraph
from dist_gnn.loader.inputs.withholding import Withholding
from dist_gnn.store.indexes.node_arrays import node_hashes, node_times
from dist_gnn.store.links import link_changes


def with_time(hosted: HostedShard, draws_latest: bool) -> HostedShard:
    """The shard with a clock and each type's history, if its graph has times. Every worker calls this."""
    spec = hosted.shard_spec
    stored = spec.stored
    if not (time_kind := stored.manifest.time):
        return hosted
    relations = stored.manifest.relations
    with hosted.worker.group.together():
        clock = Clock(
            time_kind,
            ByNode(node_times(stored)),
            ByNode(node_hashes(stored)),
            draws_latest,
            are_links=tuple(relations[each.relation].is_link for each in stored.manifest.edge_types),
            has_late_links=any(len(rows) for rows, _ in link_changes(stored)),
        )
        histories = [
            History.stored(stored, node_type, encoder) for node_type, encoder in enumerate(spec.encoders)
        ]
    return replace(hosted, clock=clock, histories=histories)


def with_inputs(
    hosted: HostedShard,
    inputs: Collection[Input],
    training_labels: Callable[[], tuple[Tensor, Tensor]],
    withholding: Withholding,
) -> HostedShard:
    """The shard with a reader for each input. Every worker calls this."""
    graph = OpenedGraph(hosted.shard_spec.stored, hosted.views, training_labels, withholding)
    with hosted.worker.group.together():
        extras = [fitted.open(graph) for fitted in inputs]
    return replace(hosted, extras=extras, extras_read={fitted.reach() for fitted in inputs})
