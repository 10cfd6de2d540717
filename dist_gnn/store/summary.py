"""A stored graph's sizes, cut and balance."""

from typing import Any

from dist_gnn.columns import Roles
from dist_gnn.store.manifest import Manifest
from dist_gnn.store.reader import StoredGraph


def _width(roles: Roles) -> int:
    return sum(feature.width for feature in roles.features)


def _by_type(manifest: Manifest) -> dict[str, list[dict[str, Any]]]:
    edges = [0] * len(manifest.relations)
    for edge_type, count in zip(manifest.edge_types, manifest.edges_by_type, strict=True):
        edges[edge_type.relation] += count
    return {
        "types": [
            {"type": each.name, "nodes": count, "features": _width(each.roles)}
            | {"label": each.roles.names.get("label")}
            for each, count in zip(manifest.node_types, manifest.nodes_by_type, strict=True)
        ],
        "relations": [
            {"relation": each.name, "src": each.src, "dst": each.dst, "direction": each.direction}
            | {"edges": count, "features": _width(each.roles), "label": each.roles.names.get("label")}
            for each, count in zip(manifest.relations, edges, strict=True)
        ],
    }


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
        "weighted": manifest.weighted,
        "features": sum(_width(each.roles) for each in manifest.node_types),
        "training_nodes": sum(part.training_nodes for part in manifest.parts),
        "parts": len(manifest.parts),
        "edge_cut": manifest.base.cut_edges / max(manifest.edges, 1),
        "balance": balance([part.nodes for part in manifest.parts]),
        "edge_balance": balance([part.edges for part in manifest.parts]),
        "training_balance": balance([part.training_nodes for part in manifest.parts]),
        "dropped": manifest.base.dropped,
        "bytes": sum(file.size for file in manifest.files.values()),
        "fingerprint": manifest.fingerprint,
    } | ({} if manifest.is_plain else _by_type(manifest))
