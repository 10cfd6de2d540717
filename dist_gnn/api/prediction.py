"""Using a trained model."""

import logging
import os
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from dist_gnn.api import Fanouts, PathLike, TableLike, Tables, check_choices, cluster_of
from dist_gnn.api.outputs import check_replaceable
from dist_gnn.errors import UserError

if TYPE_CHECKING:
    from dist_gnn.prediction.loaded import LoadedModel
    from dist_gnn.prediction.predictor import Predictor

log = logging.getLogger("dist_gnn")
_logger = log  # for the functions with an argument called `log`
_RESTARTS = 3


def _opened(run: PathLike, graph: PathLike | None, fanouts: Fanouts, workers: int) -> "Predictor":
    """The run's predictor. A blank graph cannot be used with workers."""
    from dist_gnn.prediction.predictor import Predictor

    predictor = Predictor.open(run, graph, fanouts)
    if workers and predictor.stored.is_blank:
        raise UserError("--graph none runs in this process. Leave --workers and --shards out.")
    return predictor


def _check_fair_score(predictor: "Predictor", run: PathLike, split: str, at: Any, has_new_rows: bool) -> None:
    """Refuses or warns of a score on labels that the model has seen."""
    from dist_gnn.tables.cells.times import one_time

    model_spec = predictor.saved.model_spec
    split_times = model_spec.query_splits
    if model_spec.config.train.refit and not has_new_rows:
        if at is None and predictor.stored.manifest.fingerprint == model_spec.fingerprint:
            raise UserError(
                f"With train.refit, the model of {run} was trained on all of this graph's labels. "
                f"`dist-gnn inspect {run}` has the scores from before that. Or give new examples."
            )
        log.warning(
            "With train.refit, the model was trained on all labels of its time. Only later ones test it."
        )
    elif at is not None and split_times and one_time(at, predictor.stored.manifest, "--at") < split_times[1]:
        log.warning("The model was trained or chosen on labels from after %s, so this score flatters it.", at)
    if model_spec.config.model.label_inputs and split in ("train", "all") and not has_new_rows:
        log.warning("The training labels are this model's inputs, so its score on them means nothing.")


def _evaluate_log(
    run: PathLike, graph: PathLike | None, folder: PathLike | None, labels: Any, others: dict[str, Any]
) -> dict[str, Any]:
    """`evaluate --log`. It takes none of the `others`, which are None unless the user gave them."""
    from dist_gnn.files import Location
    from dist_gnn.prediction.logged_scores import logged_scores

    if folder is None or labels is None:
        raise UserError("--log and --labels go together: a server's answers, and their labels. Give both.")
    if given := [f"--{name}" for name, value in others.items() if value is not None]:
        raise UserError(f"--log scores answers that were already given. Leave out {', '.join(given)}.")
    return logged_scores(_opened(run, graph, None, 0), Location(folder), labels)


def evaluate(
    run: PathLike,
    *,
    split: Literal["test", "val", "train", "all"] = "test",
    nodes: Tables = None,
    edges: Tables = None,
    at: Any = None,
    baselines: bool = False,
    against: PathLike | None = None,
    log: PathLike | None = None,
    labels: TableLike | None = None,
    graph: PathLike | None = None,
    fanouts: Fanouts = None,
    workers: int = 0,
    wait: float | None = None,
) -> dict[str, Any]:
    """Score a split of the stored graph, labelled new nodes, or a server's logged answers.

    Example: dist-gnn evaluate runs/mine --split test

    Returns the task's metrics, the 95% `interval` of the `score`, and the `count` of scored examples.

    Args:
        run: The output folder of `train`.
        split: The split of the stored examples to score.
        nodes: A table of new nodes with labels, to score instead of a split; or TYPE=TABLE.
        edges: A table of edges between the new nodes and any others, or RELATION=TABLE.
        at: For a run with a query: score the examples at this time, whose window has closed.
        baselines: Also score simple models, such as boosted trees, and say whether the run beats them.
        against: Another run, to score on the same examples and say whether this run beats it.
        log: The folder of `serve --log`, to score this run's answers in it instead of a split.
        labels: With --log: a table of id and label, or of src, dst and label. It may have a time too.
        graph: A stored graph with the same columns, to use instead of the run's. `none` uses only new rows.
        fanouts: Sample this many neighbours a hop, such as 15,10, instead of all.
        workers: The number of Ray workers; 0 runs in this process.
        wait: Seconds to wait for room on the cluster; 900 by default.
    """
    from dist_gnn.prediction import jobs
    from dist_gnn.prediction.requests import RawRequest
    from dist_gnn.reports.against import beside_other, comparable
    from dist_gnn.reports.baselines.comparison import beside_baselines
    from dist_gnn.runtime import runner
    from dist_gnn.tables.schema.definition import NO_SPLIT, SPLITS

    splits = {name: [code] for code, name in enumerate(SPLITS)} | {"all": [NO_SPLIT, *range(len(SPLITS))]}
    check_choices(evaluate, {"split": split})
    if log is not None or labels is not None:
        others = {"split": None if split == "test" else split, "nodes": nodes, "edges": edges, "at": at}
        others |= {"against": against, "fanouts": fanouts}
        others |= {"baselines": baselines or None, "workers": workers or None}
        return _evaluate_log(run, graph, log, labels, others)

    def scored(predictor: "Predictor", run: PathLike, baselines: bool) -> dict[str, Any]:
        request = predictor.reader().read_labelled(RawRequest(nodes, edges))
        for warning in request.warnings:
            _logger.warning("%s", warning)
        if at is not None and (request.keyed or split != "test"):
            raise UserError(
                "--at scores all stored entities at that time. Leave out --split, --nodes and --edges."
            )
        if baselines or not request.keyed:
            predictor = predictor.with_labels(at)
        _check_fair_score(predictor, run, split, at, has_new_rows=bool(request.keyed))
        job = partial(
            jobs.evaluate,
            predictor,
            splits[split],
            request,
            beside_baselines if baselines else None,
            is_compared=against is not None,
        )
        with runner(cluster_of(workers, wait)) as start:
            scores = start(job, print)
        if not scores["count"]:
            where = (
                "among the new nodes"
                if request.keyed
                else f"in the split {split!r} of {predictor.stored.location}"
            )
            raise UserError(f"Nothing {where} has a label to score. Choose another --split, or add labels.")
        if scores.get("beats_baselines") is False:
            _logger.warning("%s", scores["verdict"])
        return scores

    predictor = _opened(run, graph, fanouts, workers)
    if against is None:
        scores = scored(predictor, run, baselines)
    else:
        predictor, other = comparable(predictor, _opened(against, graph, fanouts, workers))
        other_scores = scored(other, against, baselines=False)
        scores = beside_other(predictor, scored(predictor, run, baselines), other, other_scores)
    return {name: value for name, value in scores.items() if name not in ("estimates", "digest")}


def predict(
    run: PathLike,
    out: PathLike,
    *,
    table: str | None = None,
    nodes: Tables = None,
    edges: Tables = None,
    changed: Tables = None,
    ids: TableLike | None = None,
    pairs: TableLike | None = None,
    embeddings: bool = False,
    top: int | None = None,
    approximate: bool = False,
    at: Any = None,
    since: int | None = None,
    graph: PathLike | None = None,
    fanouts: Fanouts = None,
    workers: int = 0,
    wait: float | None = None,
) -> int:
    """Predict every stored node, some of them, or new nodes.

    Example: dist-gnn predict runs/mine --nodes new.csv --edges new_edges.csv --out labels.csv

    Returns the number of predictions.

    Args:
        run: The output folder of `train`.
        out: A Parquet file, a text file such as .csv or .tsv.gz, a folder that ends in /, or a database.
        table: Write to this table of --out, which is a postgresql:// URL, or a SQLite or DuckDB file.
        nodes: A table of new nodes, or TYPE=TABLE for each of several types.
        edges: A table of new edges, among new and stored nodes, or RELATION=TABLE.
        changed: A table of other values for stored rows, or TYPE=TABLE. Nothing is stored.
        ids: A table with the ids of the stored nodes to predict.
        pairs: A table of src and dst to score, for tasks on edges.
        embeddings: Also write the last hidden layer of each prediction.
        top: For link prediction: list this many destinations for each source.
        approximate: With --top: find the destinations with an index, which is faster but may miss some.
        at: In a graph with time: predict as of this date or number.
        since: Only the predictions that can have changed since this version of the graph.
        graph: A stored graph with the same columns, to use instead of the run's. `none` uses only new rows.
        fanouts: Sample this many neighbours a hop, such as 15,10, instead of all.
        workers: The number of Ray workers; 0 runs in this process.
        wait: Seconds to wait for room on the cluster; 900 by default.
    """

    from dist_gnn.files import Location
    from dist_gnn.files.scratch import Scratch
    from dist_gnn.loader.examples.strays import has_late_strays, stray_warnings
    from dist_gnn.prediction import jobs
    from dist_gnn.prediction.requests import RawRequest
    from dist_gnn.runtime import runner
    from dist_gnn.tables.databases.addresses import is_database, without_password
    from dist_gnn.tables.output import TableWriter
    from dist_gnn.tables.prediction_folder import PredictionFolder, finish, keep_if_whole

    if table is None and is_database(str(out)):
        raise UserError(
            f"--out {without_password(str(out))} is a database. Name the table to write with --table."
        )
    predictor = _opened(run, graph, fanouts, workers)
    raw_request = RawRequest(nodes, edges, ids, pairs, embeddings, top, at, since, approximate, changed)
    reader = predictor.reader()
    writer: Any = None
    if table is not None:
        from dist_gnn.tables.databases.written import DatabaseWriter

        writer = DatabaseWriter(str(out), table, predictor.metadata())
    else:
        target = Location(out)
        new_rows = [
            rows for named in (*reader.tables(raw_request), reader.changed(raw_request)) for _, rows in named
        ]
        check_replaceable(target, [*new_rows, ids, pairs])
        if not (str(out).partition("?")[0].endswith("/") or target.is_folder()):
            writer = TableWriter(target, predictor.metadata())
    request = replace(reader.read(raw_request), with_times=table is not None)
    strays = stray_warnings(predictor.stored) if at is None and has_late_strays(predictor.stored) else []
    for warning in (*strays, *request.warnings):
        log.warning("%s", warning)
    if request.keyed is None and predictor.stored.is_blank:
        raise UserError("With --graph none, nothing is stored. Give the rows in --nodes and --edges.")

    def checked(rows: int) -> int:
        narrowing = request.keyed, request.top, at, since, predictor.stored.target.query
        if not rows and all(option is None for option in narrowing):
            raise UserError(f"{predictor.stored.location} has no edges to predict. Give --pairs.")
        return rows

    if writer:
        with Scratch().temporary() as staging, writer.writing(staging):
            with runner(cluster_of(workers, wait)) as start:
                start(partial(jobs.predict, predictor, request), writer.write)
            return checked(writer.rows)
    folder = PredictionFolder(target)
    folder.check_usable()
    folder.check_store()
    with runner(cluster_of(workers, wait, _RESTARTS)) as start, folder.claimed(keep_if_whole) as claim:
        files = start(partial(jobs.predict_into, claim, predictor, request), print)
        rows = checked(sum(files.values()))
        finish(claim, files)
    return rows


def load(run: PathLike, *, graph: PathLike | None = None, fanouts: Fanouts = None) -> "LoadedModel":
    """Open a run's model as a `LoadedModel`, which predicts and explains in this process.

    Args:
        run: The output folder of `train`.
        graph: A stored graph with the same columns, to use instead of the run's. `none` uses only new rows.
        fanouts: Sample this many neighbours a hop, such as [15, 10], instead of all.
    """
    from dist_gnn.prediction.loaded import LoadedModel
    from dist_gnn.prediction.predictor import Predictor

    return LoadedModel(Predictor.open(run, graph, fanouts))


def explain(
    run: PathLike,
    id: int | str,
    *,
    nodes: Tables = None,
    edges: Tables = None,
    destination: int | str | None = None,
    top: int = 10,
    at: Any = None,
    graph: PathLike | None = None,
    fanouts: Fanouts = None,
) -> dict[str, Any]:
    """List the neighbours and columns that moved a node's prediction, or one of its recommendations, most.

    Example: dist-gnn explain runs/mine --id 42

    Args:
        run: The output folder of `train`.
        id: The id of the node to explain: a stored node, or one in --nodes.
        nodes: A table of new nodes, or TYPE=TABLE for each of several types.
        edges: A table of edges between the new nodes and any others, or RELATION=TABLE.
        destination: For recommendations: the id of the destination to explain. The default is the best one.
        top: How many neighbours and columns to list.
        at: In a graph with time: predict as of this date or number.
        graph: A stored graph with the same columns, to use instead of the run's. `none` uses only new rows.
        fanouts: Sample this many neighbours a hop, such as 15,10, instead of all.
    """
    return load(run, graph=graph, fanouts=fanouts).explain(
        id, nodes, edges, destination=destination, top=top, at=at
    )


def serve(
    run: PathLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    graph: PathLike | None = None,
    fanouts: Fanouts = None,
    workers: int = 0,
    shards: int = 1,
    follow: bool = False,
    log: PathLike | None = None,
    log_features: bool = False,
    wait: float | None = None,
) -> None:
    """Predict new nodes over HTTP, until interrupted.

    Example: dist-gnn serve runs/mine --port 8000

    Args:
        run: The output folder of `train`.
        host: The address to listen on. Any address but loopback needs a token.
        port: The port to listen on.
        token: The bearer token that requests must send; DIST_GNN_TOKEN by default.
        graph: A stored graph with the same columns, to use instead of the run's. `none` uses only new rows.
        fanouts: Sample this many neighbours a hop, such as 15,10, instead of all.
        workers: The number of Ray Serve replicas; 0 runs in this process.
        shards: Divide the graph over this many machines of a Ray cluster. Each can answer any request.
        follow: Switch to new versions of the graph, and to new models, as they appear.
        log: Keep the answers in this folder, as Parquet, for `evaluate --log`.
        log_features: With --log: also keep each request's body, with its features.
        wait: Seconds to wait for room on the cluster; 900 by default.
    """
    import uvicorn

    from dist_gnn.files import Location
    from dist_gnn.prediction.serving.answer_log import LogSettings
    from dist_gnn.prediction.serving.app import TOKEN_VARIABLE, build_app, listening
    from dist_gnn.prediction.serving.live import Live, spare_libraries_from_collection

    token = token or os.environ.get(TOKEN_VARIABLE)
    if log_features and log is None:
        raise UserError("--log-features adds to the log. Give its folder with --log.")
    log_to = None if log is None else LogSettings(Location(log), log_features)
    if shards < 1:
        raise UserError(f"--shards is {shards}. Give 1 or more.")
    if shards > 1 and workers not in (0, shards):
        raise UserError(f"--shards {shards} starts one replica for each shard. Leave --workers out.")
    workers = shards if shards > 1 else workers
    if workers:  # a mistake shows before Ray starts
        _opened(run, graph, fanouts, workers)
    with listening(host, port, token) as listener:
        host, port = listener.getsockname()[:2]
        if cluster_of(workers, wait).workers == 0:
            spare_libraries_from_collection()
            app = build_app(Live(run, graph, fanouts), token, follow, log_to)
            _logger.info("Serving on http://%s:%d; /docs describes it.", host, port)
            settings = uvicorn.Config(app, log_level="warning", access_log=False, proxy_headers=False)
            uvicorn.Server(settings).run([listener])
            return
    from dist_gnn.runtime.serve import serve_replicas

    graph = None if graph is None else Location(graph).uri
    served = Location(run).uri, graph, fanouts
    serve_replicas(workers, shards, wait, host, port, *served, token, follow, log_to)
