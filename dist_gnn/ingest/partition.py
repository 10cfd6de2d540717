"""From a node table and an edge table to a stored graph, stage by stage.

A stage is some tasks that map files in the spill to other files. Tasks do all the work on rows and edges.
The driver holds only some numbers for each node.
"""

import logging
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from dist_gnn.columns import Roles
from dist_gnn.errors import UserError, listed
from dist_gnn.ingest.adjacency import Adjacency
from dist_gnn.ingest.assignment import read_assignment
from dist_gnn.ingest.communities import find_communities
from dist_gnn.ingest.edges import edge_roles, join_edges
from dist_gnn.ingest.graphs import read_graphs
from dist_gnn.ingest.merge import merge_edges
from dist_gnn.ingest.nodes import Nodes, node_roles, read_nodes
from dist_gnn.ingest.options import Options, Tables, used_columns
from dist_gnn.ingest.parts import choose_parts, community_limit
from dist_gnn.ingest.ranking import rank_nodes
from dist_gnn.ingest.renumber import Numbering, number_nodes, sort_rows
from dist_gnn.ingest.stages import Stages
from dist_gnn.ingest.write import write_files
from dist_gnn.store.manifest import Manifest, NodeType, Relation
from dist_gnn.store.writer import GraphWriter
from dist_gnn.tables.masks import split_columns
from dist_gnn.tables.source import Table

log = logging.getLogger("dist_gnn")

_DEFAULT_PARTS = 8


@dataclass(frozen=True)
class _Read:
    nodes: Nodes
    edge_roles: Roles
    has_graphs: bool
    parts: int


def _show_roles(table: Table, roles: Roles) -> None:
    groups = {role: [name] for role, name in roles.names.items()}
    groups["split"] = split_columns(table, roles.names.get("split"))
    for feature in roles.features:
        kind = f"list of {feature.width}" if feature.kind == "list" else feature.kind
        groups.setdefault(f"feature ({kind})", []).append(feature.name)
    used = set(used_columns(table, roles))
    groups["unused"] = [name for name in table.columns if name not in used]
    lines = [f"  {role}: {listed(names, 30)}" for role, names in groups.items() if names]
    log.info("\n".join([f"Columns of {table.name}", *lines]))


def _read(stages: Stages, tables: Tables, options: Options) -> _Read:
    of_nodes, labels = node_roles(tables.nodes, options.reading)
    of_edges = edge_roles(tables.edges, options.reading)
    _show_roles(tables.nodes, of_nodes)
    _show_roles(tables.edges, of_edges)
    nodes = read_nodes(stages, tables.nodes, of_nodes, labels)
    rank_nodes(stages, tables.nodes, nodes)
    has_graphs = read_graphs(tables.graphs, stages.spill, nodes, options.reading.decimal)
    if tables.assignment:
        given = read_assignment(tables.assignment, stages.spill, nodes)
        if options.parts not in (None, given.max() + 1):
            raise UserError(
                f"--parts is {options.parts}, but --assignment has {given.max() + 1}. Leave --parts out."
            )
        stages.spill.save("assignment", given)
    parts = options.parts or min(_DEFAULT_PARTS, 1 + len(nodes) // 1000)
    if parts > len(nodes):
        raise UserError(f"--parts is {parts}, but there are only {len(nodes)} nodes. Ask for fewer.")
    return _Read(nodes, of_edges, has_graphs, parts)


def _find_communities(stages: Stages, read: _Read, adjacency: Adjacency) -> None:
    if not read.has_graphs:  # or each graph is one
        find_communities(stages, adjacency, community_limit(len(read.nodes), read.parts))


def _choose_parts(stages: Stages, read: _Read, adjacency: Adjacency, are_given: bool) -> Numbering:
    if are_given:
        parts = stages.spill.load("assignment", np.int32)
    else:
        parts = choose_parts(stages, adjacency, read.parts, keep_whole=read.has_graphs)
    return number_nodes(stages.spill, parts, read.has_graphs)


def partition_tables(stages: Stages, tables: Tables, options: Options, writer: GraphWriter) -> None:
    """All input is read and checked before a file of the graph is written."""
    read = stages.run("reading nodes", _read, tables, options)
    nodes = read.nodes
    roles = read.edge_roles
    directed = options.directed
    joined = stages.run(
        "joining edges",
        join_edges,
        tables.edges,
        roles,
        nodes,
        directed,
        options.drop_unknown,
        uses_up=("join-",),
    )
    adjacency = stages.run(
        "merging edges",
        merge_edges,
        tables.edges.name,
        roles,
        nodes,
        joined,
        directed,
        options.merge,
        uses_up=("entries-",),
    )
    if options.merge == "sum":  # repeats weigh something even without the column
        roles = replace(roles, names={"weight": "weight"} | roles.names)
    stages.run("finding communities", _find_communities, read, adjacency)
    numbering = stages.run("choosing parts", _choose_parts, read, adjacency, tables.assignment is not None)
    rows = stages.run(
        "sorting rows",
        sort_rows,
        nodes,
        roles,
        adjacency,
        numbering,
        uses_up=("features-", "neighbours-", "columns-"),
    )
    repeats = joined.rows - joined.unknown - joined.self_loops - adjacency.entries // 2
    dropped = {"self_loops": joined.self_loops, "unknown_ids": joined.unknown, "repeats": repeats}
    node_type = NodeType(
        key_type="integer" if pa.types.is_integer(nodes.key_type) else "text", roles=nodes.roles
    )
    relation = Relation(direction="forward" if directed else "undirected", merge=options.merge, roles=roles)
    width = sum(feature.width for feature in roles.features)
    with stages.timed("writing files"), writer.writing(stages.spill.launch) as folder:
        version = write_files(
            stages, folder, nodes, joined.label_type, width, numbering, rows, read.has_graphs, dropped
        )
        writer.finish(Manifest(node_types=[node_type], relations=[relation], versions=[version]))
    stages.remove([*rows.nodes.shuffle.files, *rows.edges.shuffle.files])
