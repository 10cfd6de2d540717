"""`update --sync`: the delta that makes a graph agree with whole tables.

Each table is compared in pieces, so memory holds only the differences, and a byte for each node.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import pyarrow as pa

from dist_gnn.errors import UserError, listed
from dist_gnn.store.changes import find_edges
from dist_gnn.store.indexes.keys import key_reader
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.sorted_arrays import NONE
from dist_gnn.store.updates.counts import Counts, table_sizes
from dist_gnn.store.updates.delta import Delta, row_reader
from dist_gnn.store.updates.sync_edges import EdgeComparison
from dist_gnn.store.updates.sync_ids import SyncedIds
from dist_gnn.store.updates.sync_nodes import NodeComparison, NodeDifferences
from dist_gnn.tables.named import Named, by_name, edges_by_name
from dist_gnn.tables.rows import RowReader, Rows
from dist_gnn.tables.schema.definition import NodeType, Relation


def _coming_keys(ids: SyncedIds, reader: RowReader, nodes: Named) -> dict[int, pa.Array]:
    """For each type: the keys in its table that the graph lacks, as text."""
    coming = {}
    for node_type, source in nodes:

        def keep(_: int, __: int, read: Callable[[], Rows], node_type: int = node_type) -> np.ndarray:
            return np.flatnonzero(ids.find(node_type, read().columns["id"]) < 0)

        if not ids.is_keyless(node_type):
            keys = replace(reader, keep=keep).nodes(node_type, source).columns["id"]
            coming[node_type] = ids.text(node_type, keys)
    return coming


def _still_linked(
    stored: StoredGraph, nodes: np.ndarray, relations: list[int], removed: np.ndarray
) -> np.ndarray:
    """Which of these sorted nodes have a stored edge of these relations to a node not `removed`."""
    ends = [NONE]
    for number, edge_type in enumerate(stored.manifest.edge_types):
        if len(nodes) and edge_type.relation in relations:
            edges = find_edges(stored, number, ["dst", "src"], into=nodes)
            ends.append(edges["dst"].to_numpy()[~np.isin(edges["src"].to_numpy(), removed)])
    return np.isin(nodes, np.concatenate(ends))


def _remove_gone(
    delta: Delta, ids: SyncedIds, by_type: Mapping[int, NodeDifferences], edges: Named, keeps_past: bool
) -> None:
    """Remove the nodes whose rows are gone. If unknown ids are nodes, one still named stays, blank."""
    stored, manifest = delta.stored, delta.stored.manifest
    links = [link for node_type in by_type for link in manifest.links(node_type)]
    unseen = sorted(set(range(len(manifest.relations))) - {*links, *dict(edges)})
    all_gone = np.concatenate([NONE, *(differences.gone for differences in by_type.values())])
    for node_type, differences in by_type.items():
        gone, definition = differences.gone, manifest.node_types[node_type]
        stays = ids.are_named[gone]
        if definition.adds_unknown:
            stays[~stays] = _still_linked(stored, gone[~stays], unseen, all_gone)
            if keeps_past:  # no row was deleted, so the links that it once had stay in the past
                were_linked = ~stays & differences.are_bare
                stays[were_linked] = _still_linked(stored, gone[were_linked], links, all_gone)
            delta.empty(node_type, gone[stays & ~differences.are_bare])
            gone = gone[~stays]
        elif stays.any() and not ids.drops_unknown:
            keys = key_reader(stored, node_type)(pa.array(gone[stays][:6])).to_pylist()
            raise UserError(
                f"{stays.sum():,} row(s) of {definition.name} are gone, but other rows still name them: "
                f"{listed(keys)}. Mend those rows, or drop their links with --drop-unknown."
            )
        delta.ids.remove(node_type, gone)


def synced_delta(delta: Delta, nodes: Any, edges: Any, drop_unknown: bool, staging: Path) -> None:
    """Fill and resolve an empty delta. `nodes` and `edges` map names to whole tables."""
    stored, manifest = delta.stored, delta.stored.manifest
    node_tables = by_name(nodes, "--nodes", manifest.type_names, None)
    edge_tables = edges_by_name(edges, "--edges", manifest, None)
    tables: list[NodeType | Relation] = [manifest.node_types[number] for number, _ in node_tables]
    tables += [manifest.relations[number] for number, _ in edge_tables]
    for table in tables:
        if embedded := [feature.name for feature in table.roles.features if feature.text_model]:
            raise UserError(
                f"--sync cannot compare {listed(embedded)} of {table.name}, since the graph keeps only "
                f"a model's embedding of that text. Leave {table.name} out of the schema, "
                "and update it with --nodes or --edges."
            )
    ids = SyncedIds(stored, drop_unknown or manifest.drops_unknown)
    reader = row_reader(stored, drop_unknown)
    if ids.drops_unknown:
        ids.coming = _coming_keys(ids, reader, node_tables)
    by_type = {
        number: NodeComparison(ids, reader, number, source, delta.keeps_past).differences(
            Path(mkdtemp(dir=staging))
        )
        for number, source in node_tables
    }
    by_relation = {
        number: EdgeComparison(ids, reader, number, source).differences(Path(mkdtemp(dir=staging)))
        for number, source in edge_tables
    }
    for number, differences in by_relation.items():
        delta.relation(number).remove_entries(differences.removals)
    _remove_gone(delta, ids, by_type, edge_tables, delta.keeps_past)
    delta.add(
        [(number, differences.rows) for number, differences in by_type.items() if len(differences.rows)],
        [(number, differences.rows) for number, differences in by_relation.items()],
    )
    delta.resolve(is_snapshot=True)


def refuse_large_removals(stored: StoredGraph, counts: Counts) -> None:
    """Refuse to remove over half of a table. That is more often a failed export than the truth."""
    for name, size in table_sizes(stored.manifest).items():
        if 2 * (removed := counts["removed"][name]) > size:
            raise UserError(
                f"--sync would remove {removed:,} of the {size:,} rows of {name}, so nothing was changed. "
                "Check that the schema gives the whole table. If it does, add --force."
            )
