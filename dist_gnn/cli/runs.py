"""The commands that train and use models."""

from typing import Annotated, Any, Literal

from typer import Argument, Option

import dist_gnn
from dist_gnn.cli.console import show, showing_progress
from dist_gnn.cli.graphs import AsJson, Overwrite, Wait, Workers
from dist_gnn.errors import without_secrets

Run = Annotated[str, Argument(help="The output folder of `train`.")]
NewNodes = Annotated[
    list[str] | None, Option(help="A table of new nodes; TYPE=TABLE for each of several types.")
]
NewEdges = Annotated[
    list[str] | None, Option(help="Their edges, to stored nodes and each other; or RELATION=TABLE.")
]
At = Annotated[str | None, Option(help="In a graph with time: predict as of this date or number.")]
OtherGraph = Annotated[str | None, Option(help="Another stored graph with the same columns, or `none`.")]
Fanouts = Annotated[
    str | None, Option(help="Sample this many neighbours a hop, such as 15,10, instead of all.")
]


def _parsed(arguments: dict[str, Any]) -> dict[str, Any]:
    """A command's arguments as its function takes them."""
    text = arguments["fanouts"]
    try:
        fanouts = None if text is None else [int(word) for word in text.strip("[]").replace(",", " ").split()]
    except ValueError:
        raise dist_gnn.UserError(f"--fanouts {text} is not a list of numbers. Write it as 15,10.") from None
    return {name: value for name, value in arguments.items() if name != "as_json"} | {"fanouts": fanouts}


def train(
    config: Annotated[str, Argument(help="A YAML file.")],
    overrides: Annotated[list[str] | None, Argument(help="Settings as key=value.")] = None,
    overwrite: Overwrite = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check everything, and estimate disk, memory and time.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Train a model, or resume a run.

    Example: dist-gnn train configs/graphsage.yaml graph=graphs/mine output=runs/mine
    """
    with showing_progress():
        result = dist_gnn.train(config, *overrides or (), overwrite=overwrite, dry_run=dry_run)
    show(result, as_json)


def evaluate(
    run: Run,
    split: Annotated[
        Literal["test", "val", "train", "all"], Option(help="The stored nodes to score.")
    ] = "test",
    nodes: NewNodes = None,
    edges: NewEdges = None,
    baselines: Annotated[
        bool, Option("--baselines", help="Also score a linear model and a vote of the neighbours.")
    ] = False,
    graph: OtherGraph = None,
    fanouts: Fanouts = None,
    workers: Workers = 0,
    wait: Wait = None,
    as_json: AsJson = False,
) -> None:
    """Score stored nodes, or labelled new ones.

    Example: dist-gnn evaluate runs/mine --split test
    """
    with showing_progress():
        scores = dist_gnn.evaluate(**_parsed(locals()))
    show(scores, as_json)


def predict(
    run: Run,
    out: Annotated[
        str, Option(help="A Parquet file, a text file such as .csv or .tsv.gz, or a folder that ends in /.")
    ],
    nodes: NewNodes = None,
    edges: NewEdges = None,
    ids: Annotated[str | None, Option(help="A table with the ids of the stored nodes to predict.")] = None,
    pairs: Annotated[str | None, Option(help="A table of src and dst to score, for tasks on edges.")] = None,
    embeddings: Annotated[bool, Option("--embeddings", help="Add the last hidden layer.")] = False,
    top: Annotated[int | None, Option(help="Link prediction: so many destinations for each source.")] = None,
    at: At = None,
    since: Annotated[
        int | None, Option(help="Only what can have changed since this version of the graph.")
    ] = None,
    graph: OtherGraph = None,
    fanouts: Fanouts = None,
    workers: Workers = 0,
    wait: Wait = None,
) -> None:
    """Predict every stored node, some of them, or new nodes.

    Example: dist-gnn predict runs/mine --nodes new.csv --edges new_edges.csv --out labels.csv
    """
    with showing_progress():
        count = dist_gnn.predict(**_parsed(locals()))
    print(without_secrets(f"Wrote {count:,} predictions to {out}"))


def explain(
    run: Run,
    id: Annotated[str, Option(help="A stored node, or one in --nodes.")],
    nodes: NewNodes = None,
    edges: NewEdges = None,
    top: Annotated[int, Option(help="How many neighbours and columns to list.")] = 10,
    at: At = None,
    graph: OtherGraph = None,
    fanouts: Fanouts = None,
    as_json: AsJson = False,
) -> None:
    """List the neighbours and columns that moved a node's prediction most.

    Example: dist-gnn explain runs/mine --id 42
    """
    with showing_progress():
        found = dist_gnn.explain(**_parsed(locals()))
    show(found, as_json)


def serve(
    run: Run,
    host: Annotated[
        str, Option(help="The address to listen on. Any but loopback needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(help="The port to listen on.")] = 8000,
    token: Annotated[
        str | None, Option(help="The bearer token to ask for; DIST_GNN_TOKEN by default.")
    ] = None,
    graph: OtherGraph = None,
    fanouts: Fanouts = None,
    workers: Annotated[int, Option(help="Ray Serve replicas; 0 runs in this process.")] = 0,
    follow: Annotated[
        bool, Option("--follow", help="Take up new versions of the graph, and new models.")
    ] = False,
    wait: Wait = None,
) -> None:
    """Predict new nodes over HTTP.

    Example: dist-gnn serve runs/mine --port 8000
    """
    with showing_progress():
        dist_gnn.serve(**_parsed(locals()))


def report(
    runs: Annotated[list[str], Argument(help="Output folders of `train`.")],
    out: Annotated[str, Option(help="The page to write.")] = "report.html",
) -> None:
    """Write an HTML page that shows and compares runs.

    Example: dist-gnn report runs/gcn runs/graphsage --out report.html
    """
    with showing_progress():
        dist_gnn.report(*runs, out=out)
    print(without_secrets(f"Wrote {out}"))


def examples(out: Annotated[str, Option(help="The folder to fill.")] = "configs") -> None:
    """Write the example configs, for `train`.

    Example: dist-gnn examples --out configs
    """
    print(f"{out} now has {', '.join(dist_gnn.examples(out))}")
