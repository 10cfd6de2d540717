"""From a node table and an edge table to a stored graph, stage by stage."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Event
from typing import Literal

import duckdb
import numpy as np
import pyarrow as pa

from dist_gnn.columns import TRAIN, Roles
from dist_gnn.errors import UserError, listed
from dist_gnn.ingest.adjacency import build_adjacency
from dist_gnn.ingest.assignment import read_assignment
from dist_gnn.ingest.communities import find_communities
from dist_gnn.ingest.edges import Edges, edge_roles, read_edges
from dist_gnn.ingest.graphs import placed, read_graphs
from dist_gnn.ingest.nodes import Nodes, node_roles, read_nodes
from dist_gnn.ingest.options import Reading
from dist_gnn.ingest.parts import choose_parts, community_limit
from dist_gnn.ingest.write import Numbering, write_edges, write_keys, write_nodes
from dist_gnn.store.manifest import GRAPH_INDEX, Manifest, Part
from dist_gnn.store.writer import GraphWriter
from dist_gnn.tables.database import connect
from dist_gnn.tables.masks import split_columns
from dist_gnn.tables.source import Table

log = logging.getLogger("dist_gnn")

MAX_PARTS = 4096
_DEFAULT_PARTS = 8
_STAGES = (
    "nodes read",
    "edges joined and merged",
    "communities found",
    "parts chosen",
    "files written",
)


@contextmanager
def _stage(name: str) -> Iterator[None]:
    started = time.perf_counter()
    try:
        yield
    except duckdb.OutOfMemoryException as error:
        raise UserError(
            f"{str(error).splitlines()[0]}. Raise --memory, or give --scratch a larger disk."
        ) from error
    except duckdb.IOException as error:
        raise UserError(f"{str(error).splitlines()[0]}. Give --scratch a disk with more room.") from error
    pa.default_memory_pool().release_unused()
    log.info(
        "[%d/%d] %s in %.1f s", _STAGES.index(name) + 1, len(_STAGES), name, time.perf_counter() - started
    )


def _show_roles(table: Table, roles: Roles) -> None:
    groups = {role: [name] for role, name in roles.names.items()}
    groups["split"] = split_columns(table, roles.names.get("split"))
    for feature in roles.features:
        kind = f"list of {feature.width}" if feature.kind == "list" else feature.kind
        groups.setdefault(f"feature ({kind})", []).append(feature.name)
    used = {name for names in groups.values() for name in names}
    groups["unused"] = [name for name in table.columns if name not in used]
    lines = [f"  {role}: {listed(names, 30)}" for role, names in groups.items() if names]
    log.info("\n".join([f"Columns of {table.name}", *lines]))


def partition_tables(
    node_table: Table,
    edge_table: Table,
    graph_table: Table | None,
    assignment: Table | None,
    writer: GraphWriter,
    reading: Reading,
    folder: Path,
    *,
    parts: int | None,
    memory: int,
    directed: bool,
    merge: Literal["max", "sum"],
    drop_unknown: bool,
) -> None:
    """All input is read and checked before the destination is touched."""
    of_nodes, labels = node_roles(node_table, reading)
    of_edges = edge_roles(edge_table, reading)
    _show_roles(node_table, of_nodes)
    _show_roles(edge_table, of_edges)
    with connect(folder, memory // 2) as database:  # the other half is for our own windows
        database.execute("SET preserve_insertion_order = false")
        with _stage("nodes read"):
            nodes = read_nodes(node_table, of_nodes, labels, database, folder)
            graphs = read_graphs(graph_table, nodes, reading.decimal, database)
            given = read_assignment(assignment, database, nodes) if assignment else None
            if given is not None and parts not in (None, given.max() + 1):
                raise UserError(
                    f"--parts is {parts}, but --assignment has {given.max() + 1}. Leave --parts out."
                )
            count = min(_DEFAULT_PARTS, 1 + len(nodes) // 1000) if parts is None else parts
            if count > len(nodes):
                raise UserError(f"--parts is {count}, but there are only {len(nodes)} nodes. Ask for fewer.")
        with _stage("edges joined and merged"):
            edges = read_edges(
                edge_table,
                of_edges,
                database,
                nodes.key_type,
                directed,
                merge,
                drop_unknown,
                memory // 2,
            )
        with _stage("communities found"):
            adjacency = build_adjacency(database, len(nodes), folder, memory // 4)
            communities = nodes.graphs
            if communities is None:
                communities = find_communities(adjacency, community_limit(len(nodes), count))
        with _stage("parts chosen"):
            training = nodes.splits == TRAIN
            if given is None:
                given = choose_parts(adjacency, communities, training, count, nodes.graphs is not None)
            numbering = Numbering.of(given, communities)
            training_nodes = np.bincount(given[training], minlength=len(numbering.bounds) - 1)
            graphs = None if graphs is None else placed(graphs, nodes, numbering)
            del adjacency, communities, given
        with _stage("files written"), writer.writing():
            edge_counts, cut = _write_files(writer, database, nodes, edges, graphs, numbering, folder, memory)
            sizes = zip(np.diff(numbering.bounds).tolist(), edge_counts, training_nodes.tolist(), strict=True)
            manifest = Manifest(
                directed=directed,
                merge=merge,
                key_type="integer" if pa.types.is_integer(nodes.key_type) else "text",
                node_roles=nodes.roles,
                edge_roles=edges.roles,
                parts=[Part(nodes=n, edges=e, training_nodes=t) for n, e, t in sizes],
                cut_edges=cut,
                files=dict(sorted(writer.files.items())),
                dropped=edges.dropped,
            )
            writer.finish(manifest)


def _write_files(
    writer: GraphWriter,
    database: duckdb.DuckDBPyConnection,
    nodes: Nodes,
    edges: Edges,
    graphs: pa.Table | None,
    numbering: Numbering,
    folder: Path,
    memory: int,
) -> tuple[list[int], int]:
    """Returns the parts' numbers of edges, and how many edges join two parts."""
    stop = Event()
    with ThreadPoolExecutor(1) as beside, ExitStack() as leaving:
        leaving.callback(stop.set)
        node_files = beside.submit(write_nodes, writer, nodes, numbering, folder, memory, stop)
        counts = write_edges(writer, database, edges, numbering, folder)
        write_keys(writer, database, nodes, numbering, folder)
        if graphs is not None:
            with writer.parquet(GRAPH_INDEX, graphs.schema, folder) as file:
                file.write_table(graphs)
        node_files.result()
    return counts
