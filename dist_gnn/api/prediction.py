"""Using a trained model."""

import os
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from dist_gnn.api import PathLike, TableLike
from dist_gnn.errors import UserError, suggestion

if TYPE_CHECKING:
    from dist_gnn.config import ClusterConfig


def _cluster(workers: int) -> "ClusterConfig":
    from dist_gnn.config import ClusterConfig

    if workers < 0:
        raise UserError(f"--workers is {workers}. Give 0 to run in this process, or a number of Ray workers.")
    return ClusterConfig(workers=workers, max_failures=0)  # rows already sent could not be taken back


def _need_nodes(nodes: TableLike | None, edges: TableLike | None) -> None:
    if nodes is None and edges is not None:
        raise UserError("--edges holds the edges of new nodes, so it needs --nodes too.")


def evaluate(
    run: PathLike,
    *,
    split: Literal["test", "val", "train", "all"] = "test",
    nodes: TableLike | None = None,
    edges: TableLike | None = None,
    graph: PathLike | None = None,
    fanouts: Sequence[int] | int | None = None,
    workers: int = 0,
) -> dict[str, Any]:
    """Score a split of the stored nodes or, with `nodes` and `edges`, labelled new ones."""
    from dist_gnn.columns import NO_SPLIT, SPLITS
    from dist_gnn.inference import jobs
    from dist_gnn.runtime import runner
    from dist_gnn.store.scratch import Scratch

    _need_nodes(nodes, edges)
    splits = {name: [code] for code, name in enumerate(SPLITS)} | {"all": [NO_SPLIT, *range(len(SPLITS))]}
    if split not in splits:
        raise UserError(f"--split cannot be {split!r}. {suggestion(split, splits)}")
    job = jobs.Job.open(run, graph, fanouts)
    with Scratch().temporary() as folder:
        which = (
            splits[split] if nodes is None else job.reader(folder).new_nodes(nodes, edges, with_labels=True)
        )
    with runner(_cluster(workers)) as start:
        scores = start(partial(jobs.evaluate, job, which), print)
    if not scores["count"]:
        where = (
            f"in the split {split!r} of {job.spec.stored.location}"
            if nodes is None
            else "among the new nodes"
        )
        raise UserError(f"Nothing {where} has a label to score. Choose another --split, or add labels.")
    return scores


def predict(
    run: PathLike,
    out: PathLike,
    *,
    nodes: TableLike | None = None,
    edges: TableLike | None = None,
    ids: TableLike | None = None,
    embeddings: bool = False,
    graph: PathLike | None = None,
    fanouts: Sequence[int] | int | None = None,
    workers: int = 0,
) -> int:
    """Write predictions for all stored nodes, those in `ids` or new `nodes`, and return their number."""
    from dist_gnn.files import Location
    from dist_gnn.inference import jobs
    from dist_gnn.runtime import refuse_uploaded_folder, runner
    from dist_gnn.store.scratch import Scratch
    from dist_gnn.tables.output import table_writer

    _need_nodes(nodes, edges)
    if nodes is not None and ids is not None:
        raise UserError("--ids predicts stored nodes and --nodes new ones. Give only one of them.")
    target = Location(out)
    refuse_uploaded_folder(target)
    if any(
        isinstance(table, str | os.PathLike) and Location(table).uri == target.uri
        for table in (nodes, edges, ids)
    ):
        raise UserError(f"--out {out} is also an input. Choose another name.")
    job = jobs.Job.open(run, graph, fanouts)
    with Scratch().temporary() as folder:
        reader = job.reader(folder)
        if nodes is not None:
            new = reader.new_nodes(nodes, edges)
            keys, numbers, additions = new.keys, job.numbers_of(new).numpy(), new.additions
        elif ids is not None:
            (keys, numbers), additions = reader.stored_nodes(ids), None
    if nodes is None and ids is None:
        work, key_type, count = partial(jobs.predict_all, job), reader.index.type, reader.manifest.nodes
    else:
        work, key_type, count = (
            partial(jobs.predict_some, job, keys, numbers, additions),
            keys.type,
            len(keys),
        )
    with table_writer(target, job.schema(key_type, embeddings)) as write, runner(_cluster(workers)) as start:
        start(partial(work, embeddings), write)
    return count
