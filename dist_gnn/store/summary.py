"""A stored graph's sizes, cut and balance."""

from typing import Any

from dist_gnn.store.reader import StoredGraph


def describe_graph(stored: StoredGraph) -> dict[str, Any]:
    """What the manifest alone tells."""
    manifest = stored.manifest

    def balance(sizes: list[int]) -> float:
        return max(sizes) * len(sizes) / sum(sizes) if sum(sizes) else 1.0

    return {
        "kind": "graph",
        "version": manifest.versions[-1].number,
        "nodes": manifest.nodes,
        "edges": manifest.edges,
        "directed": manifest.directed,
        "weighted": "weight" in manifest.edge_roles.names,
        "features": sum(feature.width for feature in manifest.node_roles.features),
        "training_nodes": sum(part.training_nodes for part in manifest.parts),
        "parts": len(manifest.parts),
        "edge_cut": manifest.base.cut_edges / max(manifest.edges, 1),
        "balance": balance([part.nodes for part in manifest.parts]),
        "edge_balance": balance([part.edges for part in manifest.parts]),
        "training_balance": balance([part.training_nodes for part in manifest.parts]),
        "dropped": manifest.base.dropped,
        "bytes": sum(file.size for file in manifest.files.values()),
        "fingerprint": manifest.fingerprint,
    }
