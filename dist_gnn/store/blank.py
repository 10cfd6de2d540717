"""For --graph none: an empty stored graph with a run's types and columns. Every given row is new to it."""

from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from dist_gnn.files import Location
from dist_gnn.files.scratch import Scratch, digest
from dist_gnn.store.indexes.keys import write_index
from dist_gnn.store.manifest import HELD_OUT_INDEX, MANIFEST, TYPE_INDEX, Manifest, Part, Version, part_file
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.writer import DataFolder
from dist_gnn.tables.cells.features import null_column
from dist_gnn.tables.schema.definition import NO_TIME, Schema

Columns = dict[str, pa.Array]


def _write(tables: Schema, path: Path) -> None:
    """Write a graph of one node, because no array may be empty. No key names that node."""
    folder = DataFolder(Location(path))

    def save(name: str, columns: Columns, rows: int = 1) -> None:
        with folder.parquet(name, pa.table(columns).schema, path) as file:
            file.write_table(pa.table(columns)[:rows])

    node = pa.array([0])
    never = pa.array([NO_TIME])
    null = pa.nulls(1, pa.string())
    for node_type, definition in enumerate(tables.node_types):
        key = node.cast(definition.arrow_key_type)
        features = {feature.stored_name: null_column(feature, 1) for feature in definition.roles.features}
        save(
            part_file(0, "nodes", node_type),
            {"node": node, "id": key, "label": null, "split": null, "time": never} | features,
            rows=1 if node_type == 0 else 0,
        )
        write_index(folder, node_type, [], definition.arrow_key_type, path)
    no_edges = {"dst": node, "src": node, "split": null, "time": never}
    for edge_type in range(len(tables.edge_types)):
        save(part_file(0, "edges", edge_type), no_edges, rows=0)
    save(TYPE_INDEX, {"type": pa.array(np.zeros(1, np.int8))})
    save(HELD_OUT_INDEX, {"held_out": pa.array([False])})
    version = Version(
        folder="",
        parts=[Part(nodes=1, edges=0, training_nodes=0)],
        size=1,
        training_nodes=0,
        fingerprint=digest(tables.model_dump_json()),
        files=folder.written,
        dropped={},
        nodes_by_type=[1] + [0] * (len(tables.node_types) - 1),
        edges_by_type=[0] * len(tables.edge_types),
    )
    (path / MANIFEST).write_text(Manifest(**dict(tables), versions=[version]).model_dump_json())


def blank_graph(tables: Schema) -> StoredGraph:
    """A stored graph with these types and columns, and no node that a key can name."""
    scratch = Scratch()
    with scratch.kept(f"blank-graph-{digest(tables.model_dump_json())}", partial(_write, tables), 0) as path:
        stored = StoredGraph(Location(path), scratch)
    stored.is_blank = True
    return stored
