"""Choosing the ids that get a learned vector."""

import logging

import numpy as np
import pyarrow as pa

from dist_gnn.config import ModelConfig
from dist_gnn.errors import UserError, suggestion
from dist_gnn.store.keys import KeyOrder, key_reader
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.splits import hidden_nodes, visible_edges
from dist_gnn.store.view import View

log = logging.getLogger("dist_gnn")


def _visible_degrees(stored: StoredGraph, view: View) -> np.ndarray:
    """Edges in and out."""
    hidden = hidden_nodes(stored, view)
    degrees = np.zeros(len(hidden), np.int64)
    for of in range(len(stored.manifest.edge_types)):
        for rows in visible_edges(stored, view, ["src"], range(len(hidden)), of):
            ends = np.stack([rows["src"].to_numpy(), rows["dst"].to_numpy()])
            np.add.at(degrees, ends[:, ~hidden[ends].any(axis=0)].reshape(-1), 1)
    return degrees


def embedded_ids(config: ModelConfig, stored: StoredGraph, view: View) -> list[list[str] | None]:
    """Of each type, in the order of their keys. A node without a visible edge gets none."""
    if not config.embeddings:
        return []
    names = stored.manifest.type_names
    chosen = names if config.embeddings is True else config.embeddings
    if unknown := [name for name in chosen if name not in names]:
        raise UserError(
            f"model.embeddings has the unknown type {unknown[0]!r}. {suggestion(unknown[0], names)}"
        )
    degrees = _visible_degrees(stored, view)

    def of_type(node_type: int) -> list[str]:
        nodes = KeyOrder.of(stored, node_type).nodes
        nodes = nodes[degrees[nodes] > 0]
        if len(nodes) > config.max_embeddings:
            log.info(
                "The %s best-connected of %s ids of %s get a vector. model.max_embeddings sets that.",
                f"{config.max_embeddings:,}",
                f"{len(nodes):,}",
                names[node_type],
            )
            nodes = nodes[np.sort(np.argsort(-degrees[nodes], kind="stable")[: config.max_embeddings])]
        return key_reader(stored, node_type)(pa.array(nodes)).cast(pa.string()).to_pylist()

    return [of_type(node_type) if name in chosen else None for node_type, name in enumerate(names)]
