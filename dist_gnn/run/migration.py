"""Runs of earlier formats, turned into today's records as they are opened."""

import json
import logging
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from dist_gnn.files import Location
from dist_gnn.store.changes import changed_rows
from dist_gnn.store.manifest import Manifest
from dist_gnn.store.old_formats import Json, keep_old_readings
from dist_gnn.store.reader import StoredGraph
from dist_gnn.tables.schema.definition import (
    Feature,
    NodeType,
    Relation,
    Roles,
    Schema,
)

log = logging.getLogger("dist_gnn")


def numbered_by_part(run_format: int, manifest: Manifest) -> bool:
    """Runs of format 2 closed an updated graph's gaps, and put a part's new nodes after its old ones."""
    return run_format <= 2 and manifest.is_updated


def numbers_of_format_2(
    manifest: Manifest, are_alive: np.ndarray, changes: Sequence[pa.RecordBatch]
) -> np.ndarray:
    """Each node's number in such a run. `changes` has the `node` and `part` of each type's changed rows."""
    parts = np.zeros(manifest.size, np.int64)
    parts[: manifest.base.size] = np.repeat(np.arange(len(manifest.parts)), list(map(len, manifest.parts)))
    for rows in changes:
        parts[rows["node"].to_numpy()] = rows["part"].to_numpy()
    order = parts.argsort(kind="stable")
    numbers = np.zeros(manifest.size, np.int32)
    numbers[order[are_alive[order]]] = np.arange(are_alive.sum())
    return numbers


def current_model_json(content: Json) -> Json:
    """Bring a `model.json` of any format up to date. A key that it lacks defaults to what the run did."""
    if "encoder" in content:  # format 1 has one encoder, and the width of the edges' list
        width = content["edge_width"]
        of_edges = {"columns": [{"feature": {"name": "features", "kind": "list", "width": width}}]}
        content = content | {
            "encoders": {"node": content["encoder"]},
            "relations": [{"direction": "undirected"}],
            "edge_encoders": [of_edges if width else None],
        }
    if content["format"] < 3 and content.get("tables"):
        keep_old_readings(content["tables"])
    has_untimed_examples = (content.get("tables") or {}).get("time") and not content["labels"].get(
        "has_times"
    )
    if (
        content["format"] == 2
        and has_untimed_examples
        and content["config"]["task"].startswith(("node", "graph"))
    ):
        content["config"]["train"]["inductive"] = False  # it hid no held-out node, whatever the config said
    return content


def keeps_inductive(run_format: int, stored_value: object, has_time: bool) -> bool:
    """Whether `true` or `auto` resumes a run as it was trained. Formats 1 and 2 had no `auto`."""
    return run_format < 3 and bool(stored_value or has_time)


def schema_of_format_1(run: Location, of_nodes: Sequence[Feature], of_edges: Sequence[Feature]) -> Schema:
    """Guess the schema that --graph none needs. A run of format 1 does not store it."""
    log.warning(
        "%s is of format 1, which does not say how its tables were read. "
        "They are taken to have the columns id, src and dst, and undirected edges.",
        run,
    )
    ends = Roles({"src": "src", "dst": "dst"}, tuple(of_edges))
    return Schema(
        node_types=[NodeType(key_type="integer", roles=Roles({"id": "id"}, tuple(of_nodes)))],
        relations=[Relation(direction="undirected", merge="max", roles=ends)],
    )


def moved_files(successor: Location) -> list[str] | None:
    """Format 2 moved a new run's files into place one by one. These are their names, if it was killed."""
    moves = (successor / ".moves.json").read_if_there()
    return json.loads(moves)["new"] if moves else None


def dense_numbers(stored: StoredGraph, run_format: int) -> np.ndarray:
    """Node numbers that skip no removed node, as a run of this format has them."""
    if not numbered_by_part(run_format, stored.manifest):
        return stored.dense_numbers()
    types = range(len(stored.manifest.node_types))
    changes = [changed_rows(stored, "nodes", node_type, ["node", "part"]) for node_type in types]
    return numbers_of_format_2(stored.manifest, stored.are_alive(), changes)
