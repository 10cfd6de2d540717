"""The facts that `inspect` gives."""

from typing import Any

from dist_gnn.config import parse_yaml
from dist_gnn.files import Location
from dist_gnn.store.reader import StoredGraph
from dist_gnn.training.run_folder import CONFIG, RESULT, STATUS, RunFolder


def describe_graph(location: Location) -> dict[str, Any]:
    manifest = StoredGraph(location).manifest

    def balance(sizes: list[int]) -> float:
        return max(sizes) * len(sizes) / sum(sizes) if sum(sizes) else 1.0

    return {
        "kind": "graph",
        "nodes": manifest.nodes,
        "edges": manifest.edges,
        "directed": manifest.directed,
        "weighted": "weight" in manifest.edge_roles.names,
        "features": sum(feature.width for feature in manifest.node_roles.features),
        "training_nodes": sum(part.training_nodes for part in manifest.parts),
        "parts": len(manifest.parts),
        "edge_cut": manifest.cut_edges / max(manifest.edges, 1),
        "balance": balance([part.nodes for part in manifest.parts]),
        "edge_balance": balance([part.edges for part in manifest.parts]),
        "training_balance": balance([part.training_nodes for part in manifest.parts]),
        "dropped": manifest.dropped,
        "bytes": sum(file.size for file in manifest.files.values()),
        "fingerprint": manifest.fingerprint,
    }


def describe_run(location: Location) -> dict[str, Any]:
    folder = RunFolder(location)
    config, result = parse_yaml((location / CONFIG).read(), CONFIG), folder.read(RESULT)
    status = {
        key: value for key, value in folder.read(STATUS).items() if key in ("workers", "machines", "restarts")
    }
    about = {"kind": "run", "status": "finished" if result else "unfinished"}
    about |= {"task": config["task"], "model": config["model"]["name"], "graph": config["graph"]}
    return about | (result or {"metric": config["train"]["metric"], **status, "epochs": folder.epochs()})
