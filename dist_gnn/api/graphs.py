"""Making graphs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

from dist_gnn.api import PathLike, TableLike
from dist_gnn.api.prediction import cluster_of
from dist_gnn.errors import UserError, suggestion

if TYPE_CHECKING:
    from dist_gnn.files import Location
    from dist_gnn.partitioning.stages import Stages


def within(flag: str, value: float | None, least: float, most: float = float("inf")) -> None:
    if value is not None and not least <= value <= most:
        bounds = f"at least {least:,}" if most == float("inf") else f"from {least:,} to {most:,}"
        raise UserError(f"{flag} is {value}, but must be {bounds}.")


def _one_of(flag: str, value: str | None, *choices: str) -> None:
    if value is not None and value not in choices:
        raise UserError(f"{flag} cannot be {value!r}. {suggestion(value, choices)}")


@contextmanager
def open_stages(
    out: "Location", question: object, memory: str, scratch: PathLike | None, workers: int, wait: float | None
) -> Iterator["Stages"]:
    """For partitioning into `out`. An interrupted command's stages are kept if it had the same `question`."""
    import pyarrow as pa

    from dist_gnn import __version__
    from dist_gnn.partitioning.options import LEAST_TASK_MEMORY, parse_memory
    from dist_gnn.partitioning.stages import Stages, open_spill
    from dist_gnn.runtime import task_pool
    from dist_gnn.store.scratch import digest

    budget = parse_memory(memory)
    threads = min(pa.cpu_count(), budget // LEAST_TASK_MEMORY)
    with (
        task_pool(cluster_of(workers, wait), threads, "dist_gnn.partitioning.partition") as pool,
        open_spill(out, None if scratch is None else str(scratch), is_shared=workers > 0) as spill,
    ):
        yield Stages(pool, spill, budget if workers else budget // threads, digest(__version__, question))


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
    """Write `nodes.parquet` and `edges.parquet` of a graph with communities and skewed degrees.

    `edges` defaults to ten rows a node. With `new_nodes`, that many later arrivals go to
    `new_nodes.parquet` and `new_edges.parquet`.
    """
    from dist_gnn.files import Location
    from dist_gnn.partitioning.generate import Recipe, generate_tables

    within("--nodes", nodes, 1, 2**31 - 2)
    within("--train-fraction", train_fraction, 0, 1)
    for flag, value in {
        "--features": features,
        "--classes": classes,
        "--community-size": community_size,
    }.items():
        within(flag, value, 1)
    for flag, amount in {"--edges": edges, "--new-nodes": new_nodes, "--seed": seed}.items():
        within(flag, amount, 0)
    folder = Location(out)
    for name in [
        "nodes.parquet",
        "edges.parquet",
        *(["new_nodes.parquet", "new_edges.parquet"] if new_nodes else []),
    ]:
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
    dates: Literal["dmy", "mdy"] | None = None,
    workers: int = 0,
    wait: float | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Build a stored graph from a node table and an edge table, or from a schema.

    The arguments are the flags of `dist-gnn partition --help`. `schema` may also be a mapping, or be given
    as its two sections, `nodes` and `edges`. Returns the graph's sizes, cut and balance.
    """
    arguments = dict(locals())

    from dist_gnn.files import Location
    from dist_gnn.partitioning.options import MAX_PARTS, Options
    from dist_gnn.partitioning.sources import open_sources
    from dist_gnn.runtime import refuse_uploaded_folder
    from dist_gnn.store.reader import StoredGraph
    from dist_gnn.store.summary import describe_graph
    from dist_gnn.store.writer import GraphWriter
    from dist_gnn.tables.flags import TABLE_FLAGS, refuse_table_flags, schema_of_flags
    from dist_gnn.tables.schema_file import is_schema_section, read_schema

    within("--parts", parts, 1, MAX_PARTS)
    _one_of("--merge", merge, "max", "sum")
    _one_of("--direction", direction, "undirected", "forward", "both")
    _one_of("--dtype", dtype, "float32", "float16")
    _one_of("--decimal", decimal, ".", ",")
    _one_of("--dates", dates, "dmy", "mdy")
    if out is None:
        raise UserError("Say where the graph goes, with `out`.")
    if drop_unknown and add_unknown:
        raise UserError("--drop-unknown and --add-unknown contradict each other. Keep one.")
    if schema is None and is_schema_section(nodes):
        schema = {"nodes": arguments.pop("nodes"), "edges": arguments.pop("edges") or {}}
    flags = {name: arguments.get(name, default) for name, default in TABLE_FLAGS.items()}
    described = schema_of_flags(flags) if schema is None else read_schema(schema)
    if schema is not None:
        refuse_table_flags(flags)
    if text_model and not any(own.text for own in (*described.nodes.values(), *described.edges.values())):
        raise UserError("--text-model has no column to read. Name some with --text, or `text` in the schema.")
    options = Options(parts, merge, drop_unknown, add_unknown, decimal, dates, dtype == "float16", text_model)
    location = Location(out)
    refuse_uploaded_folder(location)
    writer = GraphWriter.for_partition(location, overwrite)
    sources = open_sources(described, schema is None, graphs, assignment)
    with open_stages(location, (options, sources.stamp), memory, scratch, workers, wait) as stages:
        from dist_gnn.partitioning.partition import partition_tables

        partition_tables(stages, sources, options, writer)
    return describe_graph(StoredGraph(writer.location))


def from_dgl(graph: Any) -> tuple[Any, Any]:
    """The `nodes` and `edges` of a DGL graph, for `partition`: two tables, or a schema's two sections."""
    from dist_gnn.tables.libraries import dgl_tables

    return dgl_tables(graph)


def from_pyg(data: Any) -> tuple[Any, Any]:
    """The same, of a PyTorch Geometric `Data` or `HeteroData`."""
    from dist_gnn.tables.libraries import pyg_tables

    return pyg_tables(data)
