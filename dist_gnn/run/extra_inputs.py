"""What a model needs of a stored graph besides its shard: `ExtraInputs`, and a `Clock`."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch

from dist_gnn.loader.examples.target import TargetedGraph
from dist_gnn.loader.features.history import History
from dist_gnn.loader.hosting import HostedShard
from dist_gnn.loader.inputs.clock import ByNode, Clock
from dist_gnn.loader.inputs.extras import ExtraInputs, KnownLabels, NodeValues
from dist_gnn.loader.inputs.windows.sums import Windows, stored_prefix_sums
from dist_gnn.loader.shard.local import shared
from dist_gnn.run.spec import ModelSpec
from dist_gnn.store.indexes.keys import key_index
from dist_gnn.store.indexes.node_arrays import node_hashes, node_times
from dist_gnn.tables.cells.values import keys_like
from dist_gnn.tasks.task import Task


def known_labels(task: Task, stored: TargetedGraph) -> KnownLabels:
    examples = task.examples(stored, range(stored.manifest.size), task.training_splits)
    labels = task.objective.labels
    targets = examples.targets.clamp(-labels.far, labels.far) if labels.far else examples.targets
    return KnownLabels(NodeValues.from_nodes(examples.nodes, targets), labels.input_width)


def _id_rows(ids: list[pa.Array | None], stored: TargetedGraph) -> NodeValues:
    found = [np.full(1, -1)]  # row 0 is nobody's
    for node_type, own in enumerate(ids):
        if own is not None:
            index = key_index(stored, node_type)
            found.append(index.find(keys_like(own, index.type)))
    nodes = torch.from_numpy(np.concatenate(found))
    return NodeValues.from_nodes(nodes[nodes >= 0], (nodes >= 0).nonzero()[:, 0].int())


def _extra_inputs(model_spec: ModelSpec, stored: TargetedGraph, training: bool) -> ExtraInputs | None:
    config = model_spec.config.model
    if not model_spec.has_extra_inputs:
        return None
    task = model_spec.task()
    by_type = model_spec.embedded_ids or [None] * len(model_spec.encoders)
    ids = [None if own is None else pa.array(own, pa.string()) for own in by_type]
    return ExtraInputs(
        has_degrees=model_spec.has_degree_inputs,
        predicted_type=model_spec.target_type if task.takes_labels else None,
        labels=known_labels(task, stored) if config.label_inputs else None,
        ids=ids,
        id_rows=_id_rows(ids, stored),
        hashes=shared(node_hashes(stored))
        if training and (config.label_inputs or model_spec.embedded_ids)
        else None,
    )


def with_inputs(hosted: HostedShard, model_spec: ModelSpec, training: bool = False) -> HostedShard:
    """Add the extra inputs and the clock to a hosted shard. Every worker calls this."""
    stored = hosted.shard_spec.stored
    draws_latest = model_spec.config.sampling.method == "latest"
    with hosted.worker.group.together():
        kind = model_spec.time
        clock = kind and Clock(
            kind,
            ByNode(node_times(stored)),
            ByNode(node_hashes(stored)),
            model_spec.timed_types,
            model_spec.time_cycles,
            draws_latest,
        )
        encoders = enumerate(model_spec.encoders.values() if kind else ())
        histories = [History.stored(stored, of, encoder) for of, encoder in encoders]
        spec = hosted.shard_spec
        views = {False: spec.view.with_all_nodes()} | ({True: spec.view} if spec.hides_nodes else {})
        relations = model_spec.windows
        windows = {
            hides: Windows(relations, [[stored_prefix_sums(stored, view, own)] for own in relations])
            for hides, view in views.items()
            if relations
        }
        return replace(
            hosted,
            windows=windows,
            extras=_extra_inputs(model_spec, stored, training),
            clock=clock,
            histories=histories,
        )
