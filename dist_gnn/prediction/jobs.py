"""What `predict`, `drift` and `evaluate` run on each worker, whether in this process or on a cluster."""

import logging
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from dist_gnn.files.output_folder import Claim
from dist_gnn.loader.worker import Worker
from dist_gnn.prediction.drift.measuring import sample_size
from dist_gnn.prediction.drift.reference import Drift
from dist_gnn.prediction.drift.watching import Sample, drift_of_all
from dist_gnn.prediction.entities import digest
from dist_gnn.prediction.inference import Inference, share_of
from dist_gnn.prediction.predictor import Predictor
from dist_gnn.prediction.requests import Request
from dist_gnn.prediction.scoring import score, scored_network
from dist_gnn.tables import prediction_folder
from dist_gnn.tables.schema.definition import NO_SPLIT

log = logging.getLogger("dist_gnn")


@contextmanager
def _answers(
    predictor: Predictor, inference: Inference, request: Request, tell: Callable[[Drift], None]
) -> Iterator[Iterator[pa.Table]]:
    """This worker's share of the answer. Once it has been read, the first worker is told of its drift."""
    model_spec, reference, group = (
        predictor.saved.model_spec,
        predictor.reference,
        inference.hosted.worker.group,
    )
    sample = Sample(model_spec, max(1, sample_size(model_spec) // group.size))
    inference = replace(inference.for_request(request), watch=sample.add if reference else None)
    with inference.answers(request) as tables:
        yield tables
    if reference:
        own = sample.measured(inference.graph, predictor.stored.manifest.size)
        if found := drift_of_all(reference, model_spec, own, group):
            tell(found)


def _predictions(
    predictor: Predictor, inference: Inference, request: Request
) -> AbstractContextManager[Iterator[pa.Table]]:
    def warn(found: Drift) -> None:
        if found.warning and request.since is None:  # updates reach mostly the nodes with many edges
            log.warning("%s", found.warning)

    return _answers(predictor, inference, request, warn)


def drift(predictor: Predictor, request: Request, worker: Worker) -> Drift | None:
    """The drift of the request's examples, on the first worker."""
    found = list[Drift]()
    with (
        predictor.hosted(worker) as inference,
        _answers(predictor, inference, request, found.append) as tables,
        worker.group.together(),
    ):
        deque(tables, 0)
    return next(iter(found), None)


def predict(predictor: Predictor, request: Request, worker: Worker) -> None:
    """Sends tables of predictions to the process that started the job.

    Workers take turns, so that the rows' order does not depend on timing.
    """
    with predictor.hosted(worker) as inference, _predictions(predictor, inference, request) as tables:
        worker = inference.hosted.worker
        for position in range(worker.group.size):
            with worker.group.together():
                if position == worker.position:
                    for table in tables:
                        worker.send(table)


def predict_into(claim: Claim, predictor: Predictor, request: Request, worker: Worker) -> dict[str, int]:
    """Replaces the predictions in a claimed folder. Returns the number of rows in each new file."""
    group = worker.group
    with group.together():
        claim.rejoin()
    with predictor.hosted(worker) as inference, _predictions(predictor, inference, request) as tables:
        worker = inference.hosted.worker
        with group.together():
            # Predict one table now, so that a bad request fails before the old predictions are removed.
            first_tables = list(islice(tables, 1))
        if not group.any(bool(first_tables)):
            return {}
        with group.together():
            if group.rank == 0:
                prediction_folder.clear(claim)
        with group.together(), worker.scratch.temporary() as staging:
            written = prediction_folder.write_share(
                claim, worker.position, chain(first_tables, tables), predictor.metadata(), staging
            )
    return dict(sorted(pair for files in group.gather(written) for pair in files.items()))


def evaluate(
    predictor: Predictor,
    splits: Collection[int],
    request: Request,
    baselines: Callable[..., dict[str, Any]] | None,
    worker: Worker,
    *,
    is_compared: bool = False,
) -> dict[str, Any]:
    """The scores of the request's labelled new nodes, or else of the stored examples in `splits`.

    A run that `is_compared` with another also gets the `digest` of its examples.
    """
    task = predictor.saved.model_spec.task()
    stored = predictor.shard_spec.stored.using(worker.scratch)
    with worker.group.together():
        if request.keyed is None:
            examples = task.scored_examples(stored, worker.share(stored.manifest.size), splits)
        else:
            examples = task.labelled(share_of(request.keyed, worker), [NO_SPLIT])
    if not worker.group.total(len(examples)):
        return {"count": 0}
    with predictor.for_scoring().hosted(worker) as inference:
        inference = inference.for_request(request)
        with scored_network(inference, examples) as model:
            scores = score(inference, model, examples, splits, ranking_baselines=True, interval=True)
        if is_compared:
            scores["digest"] = digest(inference, examples)
        comparison = baselines(inference, examples, splits, scores) if baselines else {}
        # The comparison's entries are listed first, and replace any entry of `scores` with the same name.
        return comparison | scores | comparison
