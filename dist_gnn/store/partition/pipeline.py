"""From tables of nodes and edges to a stored graph, stage by stage.

A stage is a set of tasks that read files in the spill folder and write other files there. Tasks do all the
work on rows and edges. The driver holds only a few numbers for each node.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from dist_gnn.errors import UserError
from dist_gnn.store.manifest import MAX_NODES, Manifest, Version
from dist_gnn.store.partition.clustering.adjacency import Adjacency
from dist_gnn.store.partition.clustering.communities import find_communities
from dist_gnn.store.partition.clustering.parts import choose_parts, community_limit
from dist_gnn.store.partition.merge import merge_edges
from dist_gnn.store.partition.options import Options
from dist_gnn.store.partition.reading.edges import Joined, join_edges
from dist_gnn.store.partition.reading.graphs import read_graphs
from dist_gnn.store.partition.reading.named_nodes import add_named_nodes
from dist_gnn.store.partition.reading.nodes import TypeNodes, read_nodes
from dist_gnn.store.partition.reading.positions import position_nodes, read_assignment
from dist_gnn.store.partition.reading.revisions import position_revisions, with_revisions
from dist_gnn.store.partition.reading.roles import edge_roles, node_roles
from dist_gnn.store.partition.reading.sources import EdgeSource, NodeSource, Sources, in_terms_of
from dist_gnn.store.partition.reading.times import common_kind, save_times
from dist_gnn.store.partition.renumber import Numbering, number_nodes, sort_rows
from dist_gnn.store.partition.stages import Stages
from dist_gnn.store.partition.write import write_files
from dist_gnn.store.writer import GraphWriter
from dist_gnn.tables.schema.definition import NodeType, Relation, Roles, Schema, TimeKind

_DEFAULT_PARTS = 8


@dataclass(frozen=True)
class Read:
    """The result of the stage "reading nodes"."""

    types: list[TypeNodes]
    edge_roles: list[Roles]  # by relation
    has_graphs: bool
    parts: int
    time: TimeKind | None
    has_assignment: bool = False


def _read_type(stages: Stages, node_type: int, sources: Sources, options: Options) -> TypeNodes:
    source = sources.nodes[node_type]
    nodes = TypeNodes(Roles({"id": "id"}), pa.int64(), pa.string(), 0, [])
    if source.table:
        with in_terms_of(source.key):
            nodes = read_nodes(
                stages, node_type, source.table, *node_roles(source.table, source.schema, options)
            )
            nodes = with_revisions(stages, nodes, source.table.name)
    if options.add_unknown or source.schema.add_unknown or not source.table:
        nodes = add_named_nodes(stages, node_type, source, nodes, sources.edges)
    return nodes


def _read(stages: Stages, sources: Sources, options: Options) -> Read:
    types = [_read_type(stages, node_type, sources, options) for node_type in range(len(sources.nodes))]
    roles_by_relation = []
    for source in sources.edges:
        with in_terms_of(source.key):
            roles_by_relation.append(edge_roles(source, options, types[source.types[0]]))
    names = [(source.table or sources.edges[0].table).name for source in sources.nodes]
    count = sum(map(len, types))
    if not count:
        raise UserError(f"{names[0]} has no rows. A graph needs at least one node.")
    if count > MAX_NODES:
        raise UserError(f"There are {count:,} nodes; a graph holds at most {MAX_NODES:,}.")
    position_nodes(stages, types, names)
    position_revisions(stages, types)
    tables = [source.table for source in sources.nodes] + [source.table for source in sources.edges]
    time = common_kind(
        list(zip(tables, [*(nodes.roles for nodes in types), *roles_by_relation], strict=True))
    )
    if any("time" in nodes.roles.names for nodes in types):
        save_times(stages, sources.nodes, types)
    has_graphs = len(types) == 1 and read_graphs(sources.graphs, stages.spill, types[0], options.decimal)
    if sources.assignment:
        given = read_assignment(sources.assignment, stages.spill, types[0])
        if options.parts not in (None, given.max() + 1):
            raise UserError(
                f"--parts is {options.parts}, but --assignment has {given.max() + 1}. Leave --parts out."
            )
        stages.spill.save("assignment", given)
    parts = options.parts or min(_DEFAULT_PARTS, 1 + count // 1000)
    if parts > count:
        raise UserError(f"--parts is {parts}, but there are only {count} nodes. Ask for fewer.")
    return Read(types, roles_by_relation, has_graphs, parts, time, sources.assignment is not None)


def _find_communities(stages: Stages, read: Read, adjacency: Adjacency) -> None:
    if not read.has_graphs:  # otherwise each graph is already a community
        find_communities(stages, adjacency, community_limit(adjacency.nodes, read.parts))


def _choose_parts(stages: Stages, read: Read, adjacency: Adjacency) -> Numbering:
    if read.has_assignment:
        parts = stages.spill.load("assignment", np.int32)
    else:
        parts = choose_parts(stages, adjacency, read.parts, keep_whole=read.has_graphs)
    return number_nodes(stages.spill, parts, read.has_graphs)


def _node_type(source: NodeSource, nodes: TypeNodes, options: Options) -> NodeType:
    return NodeType(
        name=source.name,
        key_type="integer" if pa.types.is_integer(nodes.key_type) else "text",
        roles=nodes.roles,
        has_table=source.table is not None,
        adds_unknown=options.add_unknown or source.schema.add_unknown or source.table is None,
    )


def _relation(source: EdgeSource, roles: Roles, type_names: list[str], options: Options) -> Relation:
    merge = "max" if source.is_link else options.merge
    if merge == "sum":  # summed repeats give an edge a weight, even if the table has no weight column
        roles = replace(roles, names={"weight": "weight"} | roles.names)
    if source.is_link:  # the times that it was read with belong to its type's revisions
        roles = Roles({end: roles.names[end] for end in ("src", "dst")}, has_history=roles.has_history)
    src, dst = (type_names[end] for end in source.types)
    return Relation(
        name=source.name,
        src=src,
        dst=dst,
        direction=source.direction,
        merge=merge,
        roles=roles,
        is_link=source.is_link,
        shared_table=source.shared_table,
    )


def partition_tables(stages: Stages, sources: Sources, options: Options, writer: GraphWriter) -> None:
    """Runs all stages. All input is read and checked before any file of the graph is written."""
    read = stages.run("reading nodes", _read, sources, options, uses_up=("named-",))
    tables = sources.edges, read.edge_roles, read.types
    joined = stages.run("joining edges", join_edges, *tables, options.drop_unknown, uses_up=("join-",))
    names = [source.name for source in sources.nodes]
    described = Schema(
        node_types=[_node_type(*pair, options) for pair in zip(sources.nodes, read.types, strict=True)],
        relations=[
            _relation(*pair, names, options) for pair in zip(sources.edges, read.edge_roles, strict=True)
        ],
        time=read.time,
        drops_unknown=options.drop_unknown,
    )

    def make_manifest(version: Version) -> Manifest:
        return Manifest(**dict(described), versions=[version])

    store_joined(stages, read, joined, described, writer, make_manifest)


def store_joined(
    stages: Stages,
    read: Read,
    joined: list[Joined],
    described: Schema,
    writer: GraphWriter,
    make_manifest: Callable[[Version], Manifest],
) -> None:
    """Runs the stages from merging edges to the commit, which `partition` and --compact share."""
    relations = described.relations
    merged = stages.run(
        "merging edges", merge_edges, relations, read.edge_roles, read.types, joined, uses_up=("entries-",)
    )
    adjacency = merged.adjacency
    stages.run("finding communities", _find_communities, read, adjacency)
    numbering = stages.run("choosing parts", _choose_parts, read, adjacency)
    roles = [relation.roles for relation in relations]
    tables = read.types, roles, described.edge_types, adjacency, numbering
    rows = stages.run("sorting rows", sort_rows, *tables, uses_up=("features-", "neighbours-", "columns-"))
    dropped = {
        "self_loops": sum(edges.self_loops for edges in joined),
        "unknown_ids": sum(edges.unknown for edges in joined),
    }
    dropped["repeats"] = sum(edges.rows for edges in joined) - sum(dropped.values()) - sum(merged.edges)
    columns = [
        (joined[edge_type.relation].label_type, roles[edge_type.relation])
        for edge_type in described.edge_types
    ]
    writer.make_room()
    with stages.timed("writing files"), writer.writing() as folder:
        version = write_files(stages, folder, read.types, columns, numbering, rows, read.has_graphs, dropped)
        writer.commit(make_manifest(version))
    sorted_tables = [*rows.nodes, *rows.edges, *rows.history.values()]
    stages.remove([file for table in sorted_tables for file in table.shuffle.files])
