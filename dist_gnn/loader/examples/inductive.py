"""`train.inductive: auto`: how many held-out nodes can be hidden before training loses its graph.

With 10% of the nodes for training, hiding all others leaves 1% of the edges. A model then learns to ignore
neighbours. So in that case only some held-out nodes are hidden, and only the hidden ones are scored.
"""

import logging

import numpy as np

from dist_gnn.loader.examples.splits import hidden_nodes, labelled_nodes
from dist_gnn.loader.examples.target import TargetedGraph, View
from dist_gnn.store.indexes.node_arrays import node_hashes
from dist_gnn.tables.schema.definition import TRAIN

log = logging.getLogger("dist_gnn")

LEAST_KEPT_EDGES = 1 / 3
_MOST_HIDDEN_NODES = 1 / 5
_INDUCTIVE = View(hides_held_out_nodes=True)


def kept_edges(stored: TargetedGraph) -> float:
    """The share of the training nodes' incoming edges that inductive training sees."""
    hidden = hidden_nodes(stored, _INDUCTIVE)
    if not hidden.any():
        return 1.0
    is_training = np.zeros(len(hidden), bool)
    for rows, labels, splits in labelled_nodes(stored, []):
        is_training[rows["node"].to_numpy()] = (splits == TRAIN) & np.asarray(labels.is_valid())
    total = lost = 0
    for number, edge_type in enumerate(stored.manifest.edge_types):
        if edge_type.dst != stored.target.node_type:
            continue
        for rows in stored.scan("edges", ["src"], type_index=number):
            sources = rows["src"].to_numpy()[is_training[rows["dst"].to_numpy()]]
            total += len(sources)
            lost += int(hidden[sources].sum())
    return 1 - lost / max(1, total)


def with_enough_edges(stored: TargetedGraph) -> tuple[TargetedGraph, float]:
    """The graph and its `kept_edges`. If too few edges would be kept, fewer nodes are held out."""
    kept = kept_edges(stored)
    if kept >= LEAST_KEPT_EDGES:
        log.info(
            "Training is inductive: it sees no validation or test node, and %.0f%% of its nodes' edges.",
            100 * kept,
        )
        return stored, kept
    hashes = node_hashes(stored)[hidden_nodes(stored, _INDUCTIVE)]
    count = max(1, int(_MOST_HIDDEN_NODES * stored.manifest.nodes_by_type[stored.target.node_type]))
    if len(hashes) <= count:
        return stored, kept
    bound = int(np.partition(hashes, count - 1)[count - 1])
    stored = stored.with_target(held_out_up_to=bound)
    log.info(
        "Hiding all %s validation and test nodes would leave the training nodes %.0f%% of their edges. "
        "So %s of them are hidden and scored, and the others count as unlabelled.",
        f"{len(hashes):,}",
        100 * kept,
        f"{count:,}",
    )
    return stored, kept_edges(stored)


def thin_graph_warnings(kept: float) -> list[str]:
    if kept >= LEAST_KEPT_EDGES:
        return []
    return [
        f"Inductive training sees only {kept:.1%} of the training nodes' edges, so the model learns little "
        "from neighbours. Hold out fewer nodes, or set train.inductive to auto or false."
    ]
