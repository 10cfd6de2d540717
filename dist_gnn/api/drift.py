"""Comparing today's data with training's."""

import logging
from functools import partial
from typing import Any

from dist_gnn.api import Fanouts, PathLike, TableLike, Tables, cluster_of
from dist_gnn.api.prediction import _opened
from dist_gnn.errors import UserError

log = logging.getLogger("dist_gnn")


def drift(
    run: PathLike,
    *,
    nodes: Tables = None,
    edges: Tables = None,
    changed: Tables = None,
    ids: TableLike | None = None,
    pairs: TableLike | None = None,
    at: Any = None,
    since: int | None = None,
    graph: PathLike | None = None,
    fanouts: Fanouts = None,
    workers: int = 0,
    wait: float | None = None,
) -> dict[str, Any]:
    """Measure how far the stored nodes, some of them, or new nodes have moved from those of training.

    Example: dist-gnn drift runs/mine --nodes new.csv --edges new_edges.csv

    Returns the population stability index of the `columns` by name, of the `degree` and of the `scores`.
    `drifted` names those that are over 0.25 and beyond chance. `count` examples were compared.

    Args:
        run: The output folder of `train`.
        nodes: A table of new nodes, or TYPE=TABLE for each of several types.
        edges: A table of new edges, among new and stored nodes, or RELATION=TABLE.
        changed: A table of other values for stored rows, or TYPE=TABLE. Nothing is stored.
        ids: A table with the ids of the stored nodes to compare.
        pairs: A table of src and dst, for edge classification.
        at: In a graph with time: compare the graph as of this date or number.
        since: Only the nodes whose predictions can have changed since this version of the graph.
        graph: A stored graph with the same columns, to use instead of the run's. `none` uses only new rows.
        fanouts: Sample this many neighbours a hop, such as 15,10, instead of all.
        workers: The number of Ray workers; 0 runs in this process.
        wait: Seconds to wait for room on the cluster; 900 by default.
    """
    from dist_gnn.prediction import jobs
    from dist_gnn.prediction.requests import RawRequest
    from dist_gnn.runtime import runner

    predictor = _opened(run, graph, fanouts, workers)
    if predictor.reference is None:
        raise UserError(
            f"{run} does not hold the distributions of its training. They are written when `train` finishes, "
            "and older versions and `graph.save` write none. Train the model again, with --overwrite."
        )
    recommends = predictor.saved.model_spec.task().recommends
    if recommends and pairs is not None:
        raise UserError("A run that recommends compares nodes, not pairs. Give them in --ids or --nodes.")
    request = predictor.reader().read(
        RawRequest(nodes, edges, ids, pairs, embeddings=recommends, at=at, since=since, changed=changed)
    )
    for warning in request.warnings:
        log.warning("%s", warning)
    if request.keyed is None and predictor.stored.is_blank:
        raise UserError("With --graph none, nothing is stored. Give the rows in --nodes and --edges.")
    with runner(cluster_of(workers, wait)) as start:
        found = start(partial(jobs.drift, predictor, request), print)
    if not (found and found.count):
        raise UserError("There is nothing to compare with training. Choose other nodes.")
    return found.facts()
