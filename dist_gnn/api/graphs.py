"""Making graphs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

from dist_gnn.api import PathLike, TableLike, Tables, check_choices, cluster_of, within
from dist_gnn.errors import UserError

if TYPE_CHECKING:
    from dist_gnn.files import Location
    from dist_gnn.store.partition.stages import Stages


@contextmanager
def open_stages(
    out: "Location", identity: object, memory: str, scratch: PathLike | None, workers: int, wait: float | None
) -> Iterator["Stages"]:
    """The stages of partitioning into `out`. An interrupted command with the same `identity` resumes."""
    import pyarrow as pa

    from dist_gnn import __version__
    from dist_gnn.files.scratch import digest
    from dist_gnn.runtime import task_pool
    from dist_gnn.store.partition.options import LEAST_TASK_MEMORY, parse_memory
    from dist_gnn.store.partition.stages import Stages, open_spill

    budget = parse_memory(memory)
    threads = min(pa.cpu_count(), budget // LEAST_TASK_MEMORY)
    with (
        task_pool(cluster_of(workers, wait), threads, "dist_gnn.store.partition.pipeline") as pool,
        open_spill(out, None if scratch is None else str(scratch), is_shared=workers > 0) as spill,
    ):
        task_memory = budget if workers else budget // threads
        yield Stages(pool, spill, task_memory, digest(__version__, identity))


def generate(
    nodes: int,
    out: PathLike,
    *,
    edges: int | None = None,
    features: int = 32,
    classes: int = 8,
    community_size: int = 500,
    train_fraction: float = 0.6,
    new_nodes: int = 0,
    seed: int = 0,
    overwrite: bool = False,
) -> None:
    """Write the tables of a synthetic graph with communities and skewed degrees.

    Example: dist-gnn generate --nodes 20000 --out data/demo

    Args:
        nodes: The number of nodes.
        out: The folder for nodes.parquet and edges.parquet.
        edges: The number of edge rows; ten for each node by default.
        features: The number of features of each node.
        classes: The number of classes.
        community_size: The number of nodes in a community.
        train_fraction: The share of nodes in the train split. val and test get a third as many each.
        new_nodes: Also write this many later nodes, to new_nodes.parquet and new_edges.parquet.
        seed: The seed of all random draws.
        overwrite: Replace tables that are already in the folder.
    """
    from dist_gnn.files import Location
    from dist_gnn.store.partition.generate import Recipe, generate_tables

    within("--nodes", nodes, 1, 2**31 - 2)
    within("--train-fraction", train_fraction, 0, 1)
    within("--features", features, 1)
    within("--classes", classes, 1)
    within("--community-size", community_size, 1)
    within("--edges", edges, 0)
    within("--new-nodes", new_nodes, 0)
    within("--seed", seed, 0)
    folder = Location(out)
    names = ["nodes.parquet", "edges.parquet"]
    if new_nodes:
        names += ["new_nodes.parquet", "new_edges.parquet"]
    for name in names:
        if (folder / name).exists() and not overwrite:
            raise UserError(f"{folder / name} already exists. Add --overwrite to replace it.")
    edges = 10 * nodes if edges is None else edges
    generate_tables(
        Recipe(nodes, edges, features, classes, community_size, train_fraction, new_nodes, seed), folder
    )


def partition(
    nodes: TableLike | None = None,
    edges: TableLike | None = None,
    out: PathLike | None = None,
    *,
    schema: PathLike | Mapping[str, Any] | None = None,
    graphs: TableLike | None = None,
    parts: int | None = None,
    directed: bool = False,
    direction: Literal["undirected", "forward", "both"] | None = None,
    merge: Literal["max", "sum"] = "max",
    drop_unknown: bool = False,
    add_unknown: bool = False,
    memory: str = "2GB",
    scratch: PathLike | None = None,
    dtype: Literal["float32", "float16"] = "float32",
    assignment: TableLike | None = None,
    id_column: str = "id",
    label_column: str | None = None,
    split_column: str | None = None,
    graph_column: str | None = None,
    src_column: str = "src",
    dst_column: str = "dst",
    weight_column: str | None = None,
    relation_column: str | None = None,
    time_column: str | None = None,
    edge_time_column: str | None = None,
    features: Sequence[str] | str | None = None,
    exclude: Sequence[str] | str = (),
    categorical: Sequence[str] | str = (),
    text: Sequence[str] | str = (),
    text_model: str | None = None,
    edge_features: Sequence[str] | str | None = None,
    node_header: Sequence[str] | str | None = None,
    edge_header: Sequence[str] | str | None = None,
    decimal: Literal[".", ","] | None = None,
    dates: Literal["dmy", "mdy", "ymd"] | None = None,
    workers: int = 0,
    wait: float | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Build a stored graph from a node table and an edge table, or from a schema of several tables.

    Example: dist-gnn partition --nodes nodes.csv --edges edges.csv --out graphs/mine

    Returns the graph's sizes, cut and balance. In Python, `schema` may also be a mapping, or be given as its
    two sections, `nodes` and `edges`.

    Args:
        nodes: The node table: a file, folder, glob or URI.
        edges: The edge table: a file, folder, glob or URI.
        out: The folder or URI for the stored graph.
        schema: A YAML file that describes several tables, in place of --nodes and --edges.
        graphs: A table of id, label and split, for tasks on graphs.
        parts: The number of parts; 8 by default, and fewer for a tiny graph.
        directed: Messages flow only from src to dst.
        direction: Which way messages flow. `forward` is --directed, and `both` keeps the two ways apart.
        merge: How the weights of repeated edges merge.
        drop_unknown: Drop edges to ids that the node table lacks.
        add_unknown: Add a node without features for each id that the node table lacks.
        memory: Memory for sorts and buffers. With --workers, each worker has this much.
        scratch: A local folder for what does not fit in memory.
        dtype: The type of stored features. float16 takes half the room.
        assignment: A table of id and part, to use instead of partitioning the graph here.
        id_column: The column of ids, or a,b for several. @index is pandas' index, and @row counts rows.
        label_column: The column of the nodes' labels; 'label' by default.
        split_column: The column that says train, val or test; 'split' by default.
        graph_column: The column that says which graph each node is in; 'graph' by default.
        src_column: The column of the ids where edges start.
        dst_column: The column of the ids where edges end.
        weight_column: The column of the edges' weights; 'weight' by default.
        relation_column: A column of the edges. Each of its values becomes a relation.
        time_column: The column that says when each node came, in dates or numbers.
        edge_time_column: The column that says when each edge came, in dates or numbers.
        features: Use only these feature columns: a,b,c. Or a .npy matrix with a row for each node.
        exclude: Leave out these columns: a,b,c.
        categorical: Treat these columns as categories: a,b,c.
        text: Read these columns as language: a,b,c.
        text_model: Embed the --text columns with this sentence-transformers model or folder.
        edge_features: The edges' feature columns: a,b,c. Or a .npy matrix with a row for each edge.
        node_header: Column names, if the node files have none: id,...,label.
        edge_header: Column names, if the edge files have none: src,dst.
        decimal: The decimal mark, where it is ambiguous.
        dates: The order of day, month and year, where it is ambiguous.
        workers: The number of Ray workers; 0 runs in this process.
        wait: Seconds to wait for room on the cluster; 900 by default.
        overwrite: Replace a graph that is already in the folder.
    """
    arguments = dict(locals())

    from dist_gnn.files import Location
    from dist_gnn.files.scratch import Scratch
    from dist_gnn.runtime import refuse_uploaded_folder
    from dist_gnn.store.partition.options import MAX_PARTS, Options, parse_memory
    from dist_gnn.store.partition.reading.sources import open_sources
    from dist_gnn.store.reader import StoredGraph
    from dist_gnn.store.summary import describe_graph
    from dist_gnn.store.writer import GraphWriter
    from dist_gnn.tables.beside import with_matrices
    from dist_gnn.tables.databases.copies import SHARED_COPIES, copied
    from dist_gnn.tables.schema.file import is_schema_section, read_schema
    from dist_gnn.tables.schema.flags import TABLE_FLAGS, refuse_table_flags, schema_of_flags

    within("--parts", parts, 1, MAX_PARTS)
    check_choices(partition, arguments)
    if out is None:
        raise UserError("Say where the graph goes, with --out.")
    if drop_unknown and add_unknown:
        raise UserError("--drop-unknown and --add-unknown contradict each other. Keep one.")
    if schema is None and is_schema_section(nodes):
        schema = {"nodes": arguments.pop("nodes"), "edges": arguments.pop("edges") or {}}
    flags = {name: arguments.get(name, default) for name, default in TABLE_FLAGS.items()}
    described = schema_of_flags(flags) if schema is None else read_schema(schema)
    if schema is not None:
        refuse_table_flags(flags)
    if text_model and not any(table.text for table in (*described.nodes.values(), *described.edges.values())):
        raise UserError("--text-model has no column to read. Name some with --text, or `text` in the schema.")
    options = Options(parts, merge, drop_unknown, add_unknown, decimal, dates, dtype == "float16", text_model)
    location = Location(out)
    refuse_uploaded_folder(location)
    writer = GraphWriter.for_partition(location, overwrite)
    shared = location / SHARED_COPIES if workers else None
    with (
        Scratch(scratch).temporary() as staging,
        copied(described, staging, parse_memory(memory), shared) as tables,
    ):
        sources = open_sources(with_matrices(tables), schema is None, graphs, assignment)
        with open_stages(location, (options, sources.stamp), memory, scratch, workers, wait) as stages:
            from dist_gnn.store.partition.pipeline import partition_tables

            partition_tables(stages, sources, options, writer)
    return describe_graph(StoredGraph(writer.location))


def schema(source: PathLike, out: PathLike, *, overwrite: bool = False) -> dict[str, Any]:
    """Draft a schema from a database's keys, or from a folder's files. Comments mark each guess.

    Example: dist-gnn schema postgresql://host/shop --out graph.yaml

    Returns the drafted `types`, the tables that were `left_out`, and the number of `guesses`.

    Args:
        source: A postgresql:// URL, a SQLite or DuckDB file, or a folder of tables.
        out: The YAML file to write, for `partition --schema`.
        overwrite: Replace the file if it exists.
    """
    from dist_gnn.files import Location
    from dist_gnn.files.scratch import Scratch
    from dist_gnn.tables.schema.draft import draft_schema

    file = Location(out)
    if file.exists() and not overwrite:
        raise UserError(f"{file} already exists. Add --overwrite to replace it.")
    with Scratch().temporary() as staging:
        text, summary = draft_schema(str(source), file.parent, staging)
    file.write(text.encode())
    return summary


def labels(
    graph: PathLike,
    query: str,
    out: PathLike,
    *,
    at: Tables = None,
    every: str | None = None,
    split_times: Sequence[str] | str | None = None,
) -> dict[str, Any]:
    """Write the examples of a query as a table of id, time, label and split.

    Example: dist-gnn labels graphs/shop --query "PREDICT user.age > 40 FOR EACH user" --out labels.csv

    Returns a summary of the examples.

    Args:
        graph: A stored graph.
        query: What to predict, as a PREDICT query.
        out: The Parquet or CSV file to write.
        at: Only the examples at this time, without splits. It may be repeated.
        every: The time between examples, such as '30 days', like the setting train.every.
        split_times: The first time of val and the first time of test, as a,b, like train.split_times.
    """
    from dist_gnn.api.outputs import check_replaceable
    from dist_gnn.files import Location
    from dist_gnn.files.scratch import Scratch
    from dist_gnn.loader.examples.queries.labels import describe_labels, label_tables
    from dist_gnn.loader.examples.queries.target import with_query
    from dist_gnn.store.reader import StoredGraph
    from dist_gnn.tables.output import TableWriter

    check_replaceable(Location(out), [])
    writer = TableWriter(Location(out), {"classes": "[]", "query": query})
    times = None
    if at is not None:
        times = list(at) if isinstance(at, Iterable) and not isinstance(at, str) else [at]
    bounds = split_times.split(",") if isinstance(split_times, str) else split_times
    stored = with_query(StoredGraph(Location(graph)), query, every, bounds, times)
    with Scratch().temporary() as staging, writer.writing(staging):
        for rows in label_tables(stored):
            writer.write(rows)
    return describe_labels(stored)


def from_dgl(
    graph: Any,
    *,
    features: Sequence[str] | str | None = None,
    label: str | None = None,
    time: str | None = None,
    edge_features: Sequence[str] | str | None = None,
    edge_label: str | None = None,
    edge_time: str | None = None,
    weight: str | None = None,
    relation: str | None = None,
    train: str | None = None,
    val: str | None = None,
    test: str | None = None,
    exclude: Sequence[str] | str = (),
) -> tuple[Any, Any]:
    """Convert a DGL graph to the `nodes` and `edges` that `partition` takes.

    Returns two tables, or a schema's two sections if the graph has several types. Tensors with usual names,
    such as `feat` and `train_mask`, are read without being named. A warning lists the others.

    Args:
        graph: A homogeneous, heterogeneous or batched `DGLGraph`.
        features: The tensors to join into the nodes' features.
        label: The tensor of the nodes' labels.
        time: The tensor of the nodes' times.
        edge_features: The tensors to join into the edges' features.
        edge_label: The tensor of the edges' labels.
        edge_time: The tensor of the edges' times.
        weight: The tensor of the edges' weights.
        relation: A tensor of the edges. Each of its values becomes a relation.
        train: The mask or the indices of the train split.
        val: The mask or the indices of the val split.
        test: The mask or the indices of the test split.
        exclude: Tensors to leave out without a warning.
    """
    names = dict(locals())

    from dist_gnn.tables.libraries.graphs import dgl_tables
    from dist_gnn.tables.libraries.tensors import reading_tensors

    del names["graph"]
    with reading_tensors(names) as reader:
        return dgl_tables(graph, reader)


def from_pyg(
    data: Any,
    *,
    features: Sequence[str] | str | None = None,
    label: str | None = None,
    time: str | None = None,
    edge_features: Sequence[str] | str | None = None,
    edge_label: str | None = None,
    edge_time: str | None = None,
    weight: str | None = None,
    relation: str | None = None,
    train: str | None = None,
    val: str | None = None,
    test: str | None = None,
    exclude: Sequence[str] | str = (),
) -> tuple[Any, Any]:
    """Convert a PyTorch Geometric graph to the `nodes` and `edges` that `partition` takes.

    Returns two tables, or a schema's two sections if the graph has several types. Tensors with usual names,
    such as `x` and `train_mask`, are read without being named. A warning lists the others.

    Args:
        data: A `Data`, `HeteroData` or `TemporalData`.
        features: The tensors to join into the nodes' features.
        label: The tensor of the nodes' labels.
        time: The tensor of the nodes' times.
        edge_features: The tensors to join into the edges' features.
        edge_label: The tensor of the edges' labels.
        edge_time: The tensor of the edges' times.
        weight: The tensor of the edges' weights.
        relation: A tensor of the edges. Each of its values becomes a relation.
        train: The mask or the indices of the train split.
        val: The mask or the indices of the val split.
        test: The mask or the indices of the test split.
        exclude: Tensors to leave out without a warning.
    """
    names = dict(locals())

    from dist_gnn.tables.libraries.graphs import pyg_tables
    from dist_gnn.tables.libraries.tensors import reading_tensors

    del names["data"]
    with reading_tensors(names) as reader:
        return pyg_tables(data, reader)


def from_ogb(folder: PathLike, *, split: str | None = None) -> tuple[Any, Any]:
    """Open an Open Graph Benchmark download as the `nodes` and `edges` that `partition` takes.

    Returns two tables, or a schema's two sections if the graph has several types. `partition` reads their
    files in pieces, and nothing is unpickled.

    Args:
        folder: The unzipped folder or URI of a node-property dataset, which holds raw/ and split/.
        split: The name of a folder in split/, if there are several.
    """
    from dist_gnn.files import Location
    from dist_gnn.tables.libraries.ogb import ogb_tables

    return ogb_tables(Location(folder), split)
