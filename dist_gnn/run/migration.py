"""All that is known of runs of earlier formats. `model.json` is brought up to date as it is read."""

import json
import logging
from collections.abc import Sequence

import numpy as np

from dist_gnn.files import Location
from dist_gnn.store.changes import changed_rows
from dist_gnn.store.old_formats import Json, keep_old_readings
from dist_gnn.store.reader import StoredGraph
from dist_gnn.tables.schema.definition import (
    Feature,
    NodeType,
    Relation,
    RelationShape,
    Roles,
    Schema,
    metagraph_of,
)

log = logging.getLogger("dist_gnn")


def _from_format_1(content: Json) -> None:
    """Format 1 has one node encoder, and only the width of the edges' list of features."""
    width = content.pop("edge_width")
    edge_encoder = {"columns": [{"feature": {"name": "features", "kind": "list", "width": width}}]}
    content["encoders"] = {"node": content.pop("encoder")}
    content["relations"] = [{"direction": "undirected"}]
    content["edge_encoders"] = [edge_encoder if width else None]


def _from_format_2(content: Json) -> None:
    """Format 2 read some cells differently, numbered updated graphs by part, and had no `inductive: auto`."""
    tables = content.get("tables") or {}
    if tables:
        keep_old_readings(tables)
    content["numbers_by_part"] = True
    train = content["config"]["train"]
    if train["inductive"] or tables.get("time"):
        content["also_resumed_by"] = {"train.inductive": [True, "auto"]}
    has_untimed_examples = tables.get("time") and not content["labels"].get("has_times")
    if has_untimed_examples and content["config"]["task"].startswith(("node", "graph")):
        train["inductive"] = False  # it hid no held-out node, whatever the config said


def _from_format_3(content: Json) -> None:
    """Format 3 has a field or a setting for each extra input, where format 4 has `inputs`."""
    model = content["config"]["model"]
    inputs: Json = {}
    schema = Schema.model_validate(content["tables"]) if content.get("tables") else None
    if schema and schema.time:
        cycles = content.get("time_cycles", {})
        timed_types = [str(node_type) for node_type, is_timed in enumerate(schema.timed_types) if is_timed]
        inputs["ages"] = {"cycles": {node_type: cycles.get(node_type, []) for node_type in timed_types}}
        if windows := content.get("windows"):
            inputs["windows"] = {"relations": windows, "time_kind": schema.time}
    if model.get("degree_inputs") or content.get("has_direction_inputs"):
        relations = [RelationShape.model_validate(relation) for relation in content["relations"]]
        incoming = metagraph_of(list(content["encoders"]), relations).incoming
        inputs["degrees"] = {"widths": [len(edge_types) for edge_types in incoming]}
    if model.get("label_inputs"):
        from dist_gnn.tasks.objectives.objective import Labels  # late, since `inspect` needs no torch

        width = Labels.model_validate(content["labels"]).input_width
        inputs["known_labels"] = {"node_type": content.get("target_type", 0), "width": width}
    if model.get("embeddings"):
        inputs["ids"] = {"ids": content["embedded_ids"], "width": model["embedding_width"]}
    content["inputs"] = inputs


def migrate(content: Json) -> None:
    """Bring the content of a `model.json` to the current format, in place."""
    if "encoder" in content:  # `format` cannot tell: a resumed run of format 1 still says 1, but lacks this
        _from_format_1(content)
    if content["format"] <= 2:
        _from_format_2(content)
    if content["format"] <= 3:
        _from_format_3(content)
        content["format"] = 4


def numbers_by_part(stored: StoredGraph) -> np.ndarray:
    """Each node's number in a run of format 2.

    Removed nodes leave no gaps in the numbers, and a part's new nodes follow its old nodes.
    """
    manifest = stored.manifest
    are_alive = stored.are_alive()
    parts = np.zeros(manifest.size, np.int64)
    parts[: manifest.base.size] = np.repeat(np.arange(len(manifest.parts)), list(map(len, manifest.parts)))
    for node_type in range(len(manifest.node_types)):
        rows = changed_rows(stored, "nodes", node_type, ["node", "part"])
        parts[rows["node"].to_numpy()] = rows["part"].to_numpy()
    order = parts.argsort(kind="stable")
    numbers = np.zeros(manifest.size, np.int32)
    numbers[order[are_alive[order]]] = np.arange(are_alive.sum())
    return numbers


def guessed_schema(
    run: Location, node_features: Sequence[Feature], edge_features: Sequence[Feature]
) -> Schema:
    """The schema that --graph none needs, for a run of format 1, which does not store one."""
    log.warning(
        "%s is of format 1, which does not say how its tables were read. "
        "The tables are taken to have the columns id, src and dst, and undirected edges.",
        run,
    )
    edge_roles = Roles({"src": "src", "dst": "dst"}, tuple(edge_features))
    return Schema(
        node_types=[NodeType(key_type="integer", roles=Roles({"id": "id"}, tuple(node_features)))],
        relations=[Relation(direction="undirected", merge="max", roles=edge_roles)],
    )


def moved_files(successor: Location) -> list[str] | None:
    """The files that a killed command of format 2 was moving into place one by one, or None."""
    moves = (successor / ".moves.json").read_if_there()
    return json.loads(moves)["new"] if moves else None
