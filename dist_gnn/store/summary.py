"""A stored graph's sizes, cut and balance."""

from typing import Any

from dist_gnn.store.manifest import Manifest
from dist_gnn.store.reader import StoredGraph
from dist_gnn.tables.schema.definition import Roles


def _width(roles: Roles) -> int:
    return sum(feature.width for feature in roles.inputs)


def _columns(roles: Roles) -> dict[str, Any]:
    return {"features": _width(roles), "label": roles.names.get("label")}


def _by_type(manifest: Manifest) -> dict[str, list[dict[str, Any]]]:
    """A row for each node type and for each relation."""
    edges = [0] * len(manifest.relations)
    for edge_type, count in zip(manifest.edge_types, manifest.edges_by_type, strict=True):
        edges[edge_type.relation] += count
    types = [
        {"type": node_type.name, "nodes": count} | _columns(node_type.roles)
        for node_type, count in zip(manifest.node_types, manifest.nodes_by_type, strict=True)
    ]
    relations = [
        {
            "relation": relation.name,
            "src": relation.src,
            "dst": relation.dst,
            "direction": relation.direction,
            "edges": count,
            **_columns(relation.roles),
        }
        for relation, count in zip(manifest.relations, edges, strict=True)
    ]
    return {"types": types, "relations": relations}


def _balance(sizes: list[int]) -> float:
    """The largest size, as a multiple of the mean."""
    return max(sizes) * len(sizes) / sum(sizes) if sum(sizes) else 1.0


def _reason_to_compact(manifest: Manifest) -> str | None:
    base = manifest.base
    changed = sum(update.changed_rows for update in manifest.layers) / (base.size + sum(base.edges_by_type))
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
    """A summary from the manifest alone. The parts, the cut and the balances describe the base."""
    manifest = stored.manifest
    summary = {
        "kind": "graph",
        "version": manifest.latest.number,
        "nodes": manifest.nodes,
        "edges": manifest.edges,
        "directed": manifest.directed,
        "weighted": manifest.weighted,
        "features": sum(_width(node_type.roles) for node_type in manifest.node_types),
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
    if manifest.is_updated:
        summary |= _versions(manifest)
    if not manifest.is_plain:
        summary |= _by_type(manifest)
    return summary
