"""A stored graph's sizes, cut and balance."""

from typing import Any

from dist_gnn.store.manifest import Manifest
from dist_gnn.store.reader import StoredGraph
from dist_gnn.tables.schema.definition import Roles


def _width(roles: Roles) -> int:
    return sum(feature.width for feature in roles.inputs)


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


def _balance(sizes: list[int]) -> float:
    return max(sizes) * len(sizes) / sum(sizes) if sum(sizes) else 1.0


def _reason_to_compact(manifest: Manifest) -> str | None:
    base = manifest.base
    changed = sum(each.changed_rows for each in manifest.layers) / (base.size + sum(base.edges_by_type))
    new = len(manifest.new_nodes) / base.size
    if changed > 0.1:
        return f"updates hold {changed:.0%} as many rows as the base, and every reader keeps them in memory"
    return f"updates have added {new:.0%} more nodes, which belong to no part" if new > 0.1 else None


def _versions(manifest: Manifest) -> dict[str, Any]:
    reason = _reason_to_compact(manifest)
    return {
        "oldest_version": manifest.base.number,
        "compacting": f"`dist-gnn update --compact` would pay: {reason}" if reason else "not needed yet",
    }


def describe_graph(stored: StoredGraph) -> dict[str, Any]:
    """What the manifest alone tells. The parts, the cut and the balances are those of the base."""
    manifest = stored.manifest

    return (
        {
            "kind": "graph",
            "version": manifest.latest.number,
            "nodes": manifest.nodes,
            "edges": manifest.edges,
            "directed": manifest.directed,
            "weighted": manifest.weighted,
            "features": sum(_width(each.roles) for each in manifest.node_types),
            "training_nodes": manifest.latest.training_nodes,
            "parts": len(manifest.base.parts),
            "edge_cut": manifest.base.cut_edges / max(sum(manifest.base.edges_by_type), 1),
            "balance": _balance([part.nodes for part in manifest.base.parts]),
            "edge_balance": _balance([part.edges for part in manifest.base.parts]),
            "training_balance": _balance([part.training_nodes for part in manifest.base.parts]),
            "dropped": manifest.latest.dropped,
            "bytes": sum(file.size for file in manifest.paths.values()),
            "fingerprint": manifest.fingerprint,
        }
        | (_versions(manifest) if manifest.is_updated else {})
        | ({} if manifest.is_plain else _by_type(manifest))
    )
