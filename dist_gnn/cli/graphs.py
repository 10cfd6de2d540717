"""The commands that make and describe graphs. Their parameters are named as the functions' are."""

from typing import Annotated, Literal

from typer import Argument, Option

import dist_gnn
from dist_gnn.cli.console import show, showing_progress
from dist_gnn.errors import without_secrets

Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is already there.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Workers = Annotated[int, Option(help="Ray workers; 0 runs in this process.")]
Wait = Annotated[float | None, Option(help="Seconds to wait for room on the cluster; 900 by default.")]


def generate(
    nodes: Annotated[int, Option(help="Number of nodes.")],
    out: Annotated[str, Option(help="Folder for nodes.parquet and edges.parquet.")],
    edges: Annotated[int | None, Option(help="Edge rows; ten a node by default.")] = None,
    features: Annotated[int, Option(help="Features a node.")] = 32,
    classes: Annotated[int, Option(help="Number of classes.")] = 8,
    community_size: Annotated[int, Option(help="Nodes a community.")] = 500,
    train_fraction: Annotated[
        float, Option(help="Share of training nodes; val and test get a third as many each.")
    ] = 0.6,
    new_nodes: Annotated[
        int, Option(help="Later arrivals, for new_nodes.parquet and new_edges.parquet.")
    ] = 0,
    seed: Annotated[int, Option(help="Seeds everything.")] = 0,
    overwrite: Overwrite = False,
) -> None:
    """Write the tables of a synthetic graph.

    Example: dist-gnn generate --nodes 20000 --out data/demo
    """
    dist_gnn.generate(**locals())
    print(without_secrets(f"Wrote the tables of {nodes:,} nodes to {out}"))


def partition(
    out: Annotated[str, Option(help="Folder or URI for the stored graph.")],
    nodes: Annotated[str | None, Option(help="The node table: a file, folder, glob or URI.")] = None,
    edges: Annotated[str | None, Option(help="The edge table.")] = None,
    schema: Annotated[str | None, Option(help="A YAML file that describes several tables instead.")] = None,
    graphs: Annotated[str | None, Option(help="A table of id, label and split, for tasks on graphs.")] = None,
    parts: Annotated[
        int | None, Option(help="Number of parts; 8 by default, fewer for a tiny graph.")
    ] = None,
    directed: Annotated[bool, Option("--directed", help="Messages flow only from src to dst.")] = False,
    direction: Annotated[
        Literal["undirected", "forward", "both"] | None,
        Option(help="forward is --directed; both lets a model tell the two ways apart."),
    ] = None,
    merge: Annotated[Literal["max", "sum"], Option(help="How the weights of repeated edges merge.")] = "max",
    drop_unknown: Annotated[bool, Option("--drop-unknown", help="Drop edges to unknown ids.")] = False,
    add_unknown: Annotated[
        bool, Option("--add-unknown", help="Make a node without features of each unknown id.")
    ] = False,
    memory: Annotated[str, Option(help="Memory for sorts and buffers; with --workers, each one's.")] = "2GB",
    scratch: Annotated[str | None, Option(help="Local folder for what does not fit in memory.")] = None,
    dtype: Annotated[
        Literal["float32", "float16"], Option(help="float16 halves stored features.")
    ] = "float32",
    assignment: Annotated[str | None, Option(help="A table of id and part, made elsewhere.")] = None,
    id_column: Annotated[
        str, Option(help="The nodes' ids. @index is pandas' saved index, and @row the row's number.")
    ] = "id",
    label_column: Annotated[str | None, Option(help="The nodes' labels; 'label' by default.")] = None,
    split_column: Annotated[str | None, Option(help="train, val or test; 'split' by default.")] = None,
    graph_column: Annotated[str | None, Option(help="Each node's graph; 'graph' by default.")] = None,
    src_column: Annotated[str, Option(help="Where edges start.")] = "src",
    dst_column: Annotated[str, Option(help="Where edges end.")] = "dst",
    weight_column: Annotated[str | None, Option(help="The edges' weights; 'weight' by default.")] = None,
    time_column: Annotated[str | None, Option(help="When each node came: dates or numbers.")] = None,
    edge_time_column: Annotated[str | None, Option(help="When each edge came.")] = None,
    features: Annotated[str | None, Option(help="Use only these feature columns: a,b,c.")] = None,
    exclude: Annotated[str, Option(help="Leave out these columns: a,b,c.")] = "",
    categorical: Annotated[str, Option(help="Treat these columns as categories: a,b,c.")] = "",
    text: Annotated[str, Option(help="Read these columns as language: a,b,c.")] = "",
    text_model: Annotated[
        str | None, Option(help="Embed them with this sentence-transformers model or folder.")
    ] = None,
    edge_features: Annotated[str | None, Option(help="The edges' feature columns: a,b,c.")] = None,
    node_header: Annotated[
        str | None, Option(help="Column names, if the node files have none: id,...,label.")
    ] = None,
    edge_header: Annotated[
        str | None, Option(help="Column names, if the edge files have none: src,dst.")
    ] = None,
    decimal: Annotated[
        Literal[".", ","] | None, Option(help="The decimal mark, where it is ambiguous.")
    ] = None,
    dates: Annotated[
        Literal["dmy", "mdy"] | None, Option(help="The order of dates, where it is ambiguous.")
    ] = None,
    workers: Workers = 0,
    wait: Wait = None,
    overwrite: Overwrite = False,
) -> None:
    """Build a stored graph from a node table and an edge table, or from a schema of several.

    Example: dist-gnn partition --nodes nodes.csv --edges edges.csv --out graphs/mine
    """
    with showing_progress():
        facts = dist_gnn.partition(**locals())
    show(facts)


def update(
    graph: Annotated[str, Argument(help="A stored graph.")],
    nodes: Annotated[list[str] | None, Option(help="New or changed rows; TYPE=TABLE for each type.")] = None,
    edges: Annotated[list[str] | None, Option(help="New edges; or RELATION=TABLE.")] = None,
    remove_nodes: Annotated[list[str] | None, Option(help="A table of ids; or TYPE=TABLE.")] = None,
    remove_edges: Annotated[list[str] | None, Option(help="A table of pairs; or RELATION=TABLE.")] = None,
    key: Annotated[str | None, Option(help="A name for this update. A name seen before is skipped.")] = None,
    drop_unknown: Annotated[bool, Option("--drop-unknown", help="Skip rows that name unknown ids.")] = False,
    compact: Annotated[
        bool, Option("--compact", help="Balance the parts again, and erase earlier versions.")
    ] = False,
    parts: Annotated[int | None, Option(help="With --compact: another number of parts.")] = None,
    memory: Annotated[str, Option(help="With --compact: as in `partition`.")] = "2GB",
    scratch: Annotated[str | None, Option(help="Local folder for what does not fit in memory.")] = None,
    workers: Workers = 0,
    wait: Wait = None,
    as_json: AsJson = False,
) -> None:
    """Make a stored graph's next version.

    Example: dist-gnn update graphs/mine --nodes today.csv --edges todays_edges.csv --remove-nodes left.csv
    """
    arguments = {name: value for name, value in locals().items() if name != "as_json"}
    with showing_progress():
        facts = dist_gnn.update(**arguments)
    show(facts, as_json)


def inspect(
    path: Annotated[str, Argument(help="A stored graph or a run.")],
    spectrum: Annotated[
        bool, Option("--spectrum", help="Add eigenvalues, components and smoothness.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Describe a graph or a run.

    Example: dist-gnn inspect graphs/mine
    """
    show(dist_gnn.inspect(path, spectrum=spectrum), as_json)
