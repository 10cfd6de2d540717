"""Using a trained model."""

import logging
import os
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from dist_gnn.api import PathLike, TableLike
from dist_gnn.errors import UserError, suggestion

if TYPE_CHECKING:
    from dist_gnn.config import ClusterConfig
    from dist_gnn.files import Location
    from dist_gnn.prediction.jobs import Job
    from dist_gnn.prediction.predictor import Predictor

log = logging.getLogger("dist_gnn")
Fanouts = Sequence[int] | int | None
_RESTARTS = 3


def cluster_of(workers: int, wait: float | None, restarts: int = 0) -> "ClusterConfig":
    """From --workers and --wait. A job that sends rows cannot restart, as they could not be taken back."""
    from dist_gnn.config import ClusterConfig

    if workers < 0:
        raise UserError(f"--workers is {workers}. Give 0 to run in this process, or a number of Ray workers.")
    if wait is not None and not 0 <= wait < float("inf"):
        raise UserError(f"--wait is {wait}. Give a number of seconds, 0 or more.")
    return ClusterConfig(workers=workers, max_failures=restarts, wait_seconds=wait)


def _opened(run: PathLike, graph: PathLike | None, fanouts: Fanouts, workers: int) -> "Job":
    from dist_gnn.prediction.jobs import Job

    job = Job.open(run, graph, fanouts)
    if workers and job.shard_spec.stored.is_blank:
        raise UserError("--graph none runs in this process. Leave --workers out.")
    return job


def evaluate(
    run: PathLike,
    *,
    split: Literal["test", "val", "train", "all"] = "test",
    nodes: TableLike | None = None,
    edges: TableLike | None = None,
    baselines: bool = False,
    graph: PathLike | None = None,
    fanouts: Fanouts = None,
    workers: int = 0,
    wait: float | None = None,
) -> dict[str, Any]:
    """Score a split of what is stored or, with `nodes` and `edges`, labelled new nodes.

    `baselines` adds the scores of two simple models, and whether the run beats them.
    """
    from dist_gnn.prediction import jobs
    from dist_gnn.reports.baselines import beside_baselines
    from dist_gnn.runtime import runner
    from dist_gnn.tables.schema import NO_SPLIT, SPLITS

    splits = {name: [code] for code, name in enumerate(SPLITS)} | {"all": [NO_SPLIT, *range(len(SPLITS))]}
    if split not in splits:
        raise UserError(f"--split cannot be {split!r}. {suggestion(split, splits)}")
    job = _opened(run, graph, fanouts, workers)
    task = job.saved.model_spec.task()
    question = task.read_labelled(task.unit.inputs(job.shard_spec.stored, nodes, edges), job.row_reader())
    for warning in question.warnings if question else ():
        log.warning("%s", warning)
    job = job if question and not baselines else job.with_labels()
    if task.config.model.label_inputs and split in ("train", "all") and not question:
        log.warning("The training labels are this model's inputs, so its score on them means nothing.")
    with runner(cluster_of(workers, wait)) as start:
        scores = start(
            partial(jobs.evaluate, job, splits[split], question, beside_baselines if baselines else None),
            print,
        )
    if not scores["count"]:
        where = (
            "among the new nodes"
            if question
            else f"in the split {split!r} of {job.shard_spec.stored.location}"
        )
        raise UserError(f"Nothing {where} has a label to score. Choose another --split, or add labels.")
    if scores.get("beats_baselines") is False:
        log.warning("%s", scores["verdict"])
    return scores


def _check_replaceable(out: "Location", inputs: Sequence[TableLike | None]) -> None:
    from dist_gnn.runtime import refuse_uploaded_folder
    from dist_gnn.store.run_folder import is_run_file
    from dist_gnn.store.writer import is_graph_file
    from dist_gnn.tables.pieces import data_files

    target = out.resolved()
    refuse_uploaded_folder(target)
    if not target.exists():
        return
    if not (target.info().is_file or target.is_folder()):
        raise UserError(f"{out} is a device. Give --out a file name, ending in .parquet or .csv.")
    paths = [str(table) for table in inputs if isinstance(table, str | os.PathLike)]
    files = [file.resolved() for path in paths for file in data_files(path).values()]
    if any(target.uri in (file.uri, file.parent.uri) for file in files):
        raise UserError(f"--out {out} is also an input. Choose another name.")
    if is_graph_file(target) or is_run_file(target):
        raise UserError(f"--out {out} is a file of a stored graph or run. Choose another name.")


def predict(
    run: PathLike,
    out: PathLike,
    *,
    nodes: TableLike | None = None,
    edges: TableLike | None = None,
    ids: TableLike | None = None,
    pairs: TableLike | None = None,
    embeddings: bool = False,
    top: int | None = None,
    at: Any = None,
    since: int | None = None,
    graph: PathLike | None = None,
    fanouts: Fanouts = None,
    workers: int = 0,
    wait: float | None = None,
) -> int:
    """Write predictions for new `nodes`, stored `ids`, `pairs`, or else everything. Returns their number.

    `out` is a file, or a folder if it ends in / or is one. `top` asks link prediction for each source's
    best destinations. In a graph with time, `at` is the time to predict at. `since` keeps only the
    predictions that can have changed since that version of the graph.
    """
    import numpy as np

    from dist_gnn.files import Location
    from dist_gnn.prediction import jobs
    from dist_gnn.runtime import runner
    from dist_gnn.store.scratch import Scratch
    from dist_gnn.tables.output import TableWriter
    from dist_gnn.tables.output_folder import PredictionFolder, finish, keep_if_whole
    from dist_gnn.tasks.questions import Output

    target = Location(out)
    job = _opened(run, graph, fanouts, workers)
    task = job.saved.model_spec.task()
    stored = job.shard_spec.stored
    output = Output.of(stored, embeddings, top, at)._replace(since=since)
    inputs = task.unit.inputs(stored, nodes, edges, ids, pairs, output)
    if since is not None:
        stored.manifest_at(since)
        if any(table is not None for table in inputs.tables):
            raise UserError(
                "--since chooses among what is stored. Leave out --nodes, --edges, --ids and --pairs."
            )
    _check_replaceable(target, inputs.tables)
    is_folder = str(out).partition("?")[0].endswith("/") or target.is_folder()
    writer = None if is_folder else TableWriter(target, job.saved.metadata())
    reader = job.row_reader()
    question = task.read(inputs, reader)
    warnings = question.warnings if question else ()
    if question is None and reader.times and output.at is not None:
        warnings = reader.times.outside_warnings(np.array([output.at]))
    for warning in warnings:
        log.warning("%s", warning)
    if question is None and job.shard_spec.stored.is_blank:
        raise UserError("With --graph none, nothing is stored. Give the rows in --nodes and --edges.")

    def checked(rows: int) -> int:
        if not rows and question is None and (top, at, since) == (None, None, None):
            raise UserError(f"{job.shard_spec.stored.location} has no edges to predict. Give --pairs.")
        return rows

    if writer:
        with Scratch().temporary() as staging, writer.writing(staging):
            with runner(cluster_of(workers, wait)) as start:
                start(partial(jobs.predict, job, question, inputs.output), writer.write)
            return checked(writer.rows)
    folder = PredictionFolder(target)
    folder.check_usable()
    folder.check_store()
    with runner(cluster_of(workers, wait, _RESTARTS)) as start, folder.claimed(keep_if_whole) as claim:
        files = start(partial(jobs.predict_into, claim, job, question, inputs.output), print)
        rows = checked(sum(files.values()))
        finish(claim, files)
    return rows


def load(run: PathLike, *, graph: PathLike | None = None, fanouts: Fanouts = None) -> "Predictor":
    """A run's model, ready to predict in this process."""
    from dist_gnn.prediction.jobs import Job
    from dist_gnn.prediction.predictor import Predictor

    return Predictor(Job.open(run, graph, fanouts))


def explain(
    run: PathLike,
    id: int | str,
    *,
    nodes: TableLike | None = None,
    edges: TableLike | None = None,
    top: int = 10,
    at: Any = None,
    graph: PathLike | None = None,
    fanouts: Fanouts = None,
) -> dict[str, Any]:
    """A node's prediction, and the `neighbours` and `columns` that moved it most. It may be in `nodes`."""
    return load(run, graph=graph, fanouts=fanouts).explain(id, nodes, edges, top=top, at=at)


def serve(
    run: PathLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    graph: PathLike | None = None,
    fanouts: Fanouts = None,
    workers: int = 0,
    follow: bool = False,
    wait: float | None = None,
) -> None:
    """Answer `POST /predict` until interrupted. `token` defaults to the variable `DIST_GNN_TOKEN`.

    With `follow`, new versions of the graph and new models at `run` are taken up as they come.
    """
    import uvicorn

    from dist_gnn.files import Location
    from dist_gnn.prediction.app import TOKEN_VARIABLE, build_app, listening
    from dist_gnn.prediction.live import Live

    token = token or os.environ.get(TOKEN_VARIABLE)
    if workers:  # a mistake shows before Ray starts
        _opened(run, graph, fanouts, workers)
    with listening(host, port, token) as listener:
        host, port = listener.getsockname()[:2]
        if cluster_of(workers, wait).workers == 0:
            app = build_app(Live(run, graph, fanouts), token, follow)
            log.info("Serving on http://%s:%d; /docs describes it.", host, port)
            return uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
    from dist_gnn.runtime.serve import serve_replicas

    graph = None if graph is None else Location(graph).uri
    serve_replicas(workers, wait, host, port, Location(run).uri, graph, fanouts, token, follow)
