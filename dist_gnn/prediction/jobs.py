"""What `predict` and `evaluate` run on each worker, whether in this process or on a cluster."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from dist_gnn.config import fanouts_for
from dist_gnn.errors import UserError
from dist_gnn.files import Location, PathLike
from dist_gnn.files.output_folder import Claim
from dist_gnn.graph.hosting import host_shard
from dist_gnn.graph.shard_spec import ShardSpec
from dist_gnn.graph.worker import Worker
from dist_gnn.models import layer_type
from dist_gnn.prediction.extra_inputs import with_inputs
from dist_gnn.prediction.inference import Inference, one_time_of
from dist_gnn.prediction.saved import SavedModel
from dist_gnn.prediction.since import Moved, moved_since
from dist_gnn.store.key_index import KeyIndex
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.scratch import Scratch
from dist_gnn.store.target import View
from dist_gnn.tables import output_folder
from dist_gnn.tables.schema import NO_SPLIT, NO_TIME
from dist_gnn.tasks.examples import KeyedExamples
from dist_gnn.tasks.new_rows import RowReader
from dist_gnn.tasks.new_times import StoredTimes
from dist_gnn.tasks.questions import Output, Question
from dist_gnn.tasks.target import read_labels
from dist_gnn.tasks.task import Task

log = logging.getLogger("dist_gnn")


@dataclass(frozen=True)
class Job:
    """A model, and the graph to apply it to."""

    saved: SavedModel
    shard_spec: ShardSpec
    view: View
    fanouts: list[int]

    @classmethod
    def open(
        cls, run: PathLike, graph: PathLike | None = None, fanouts: Sequence[int] | int | None = None
    ) -> "Job":
        saved = SavedModel.read(Location(run))
        return cls.of(saved, saved.graph(graph), fanouts)

    @classmethod
    def of(cls, saved: SavedModel, stored: StoredGraph, fanouts: Sequence[int] | int | None = None) -> "Job":
        network = saved.model_spec.build()
        if network.model.tied_to_graph and stored.manifest.fingerprint != saved.model_spec.fingerprint:
            raise UserError(
                "This model is built from its own graph's eigenvectors. "
                f"Train it again for {stored.location}."
            )
        saved.check(stored)
        view = network.task.prediction_view
        sampling = saved.model_spec.config.sampling
        if fanouts is None and sampling.method == "latest":  # they are part of the model
            fanouts = sampling.fanouts
        given = -1 if fanouts is None else fanouts if isinstance(fanouts, int) else list(fanouts)
        shard_spec = saved.model_spec.shard_spec(stored, view)
        job = cls(saved, shard_spec, view, fanouts_for(network.model.hops, given, "--fanouts"))
        return job.with_labels() if saved.model_spec.config.model.label_inputs else job

    def for_scoring(self) -> "Job":
        model_spec = self.saved.model_spec
        view = model_spec.task().scoring_view
        return replace(self, shard_spec=model_spec.shard_spec(self.shard_spec.stored, view), view=view)

    def with_labels(self) -> "Job":
        """Ready to score stored nodes against the config's `labels`, if it has them."""
        model_spec = self.saved.model_spec
        stored = self.shard_spec.stored
        if (path := model_spec.config.labels) is None or stored.target.labels or stored.is_blank:
            return self
        labels = read_labels(self.saved.located(path).uri, stored)
        if (
            stored.manifest.fingerprint == model_spec.fingerprint
            and labels.fingerprint != model_spec.labels_fingerprint
        ):
            log.warning("%s has changed since this run was trained on it.", path)
        if labels.has_unread_times:
            log.warning(
                "The times in %s are ignored, as the graph has none. So examples see the future.", path
            )
        stored = stored.targeting(replace(stored.target, labels=labels))
        return replace(self, shard_spec=model_spec.shard_spec(stored, self.view))

    def row_reader(self) -> RowReader:
        model_spec = self.saved.model_spec
        labels = model_spec.labels
        stored = self.shard_spec.stored
        return RowReader(
            self.shard_spec,
            [KeyIndex(stored, stored.scratch or Scratch(), of) for of in range(len(model_spec.encoders))],
            list(model_spec.encoders.values()),
            model_spec.message_encoders,
            model_spec.pair_encoder,
            labels_are_text=not labels.several and any(isinstance(each, str) for each in labels.classes),
            takes_new_nodes=not layer_type(model_spec.config.model.name).tied_to_graph,
            times=StoredTimes.of(stored, self.view),
        )

    @contextmanager
    def inference(
        self, worker: Worker, question: Question | None, embeddings: bool = False
    ) -> Iterator[Inference]:
        with host_shard(self.shard_spec, worker) as hosted:
            hosted = with_inputs(hosted, self.saved.model_spec)
            graph = hosted.graph(self.view)
            if question is not None:
                graph = question.extend(graph)
            yield Inference(self.saved.network(worker.device), graph, hosted, self.fanouts, embeddings)


def _share(question: Question, worker: Worker) -> KeyedExamples:
    rows = worker.span(len(question.asked.examples))
    return question.asked[rows.start : rows.stop]


def _everything(
    task: Task, stored: StoredGraph, nodes: range, output: Output, moved: Moved | None
) -> tuple[Iterator[KeyedExamples], Tensor | None]:
    """What is stored among these nodes, and the range of its times."""
    batches = task.everything(stored, nodes, output)
    has_own_times = bool(stored.manifest.time) and task.has_own_times(stored)
    if moved is not None:
        batches = (moved.among(batch, has_own_times) for batch in batches)
    if not stored.manifest.time:
        return batches, None
    latest = task.default_time(stored)
    at = latest if output.at is None and not has_own_times else output.at
    times = torch.tensor([NO_TIME, latest] if at is None else [at], dtype=torch.float64)
    return (batch.predicted_at(at, latest) for batch in batches), times


@contextmanager
def _predictions(
    job: Job, question: Question | None, output: Output, worker: Worker
) -> Iterator[tuple[Worker, Iterator[pa.Table]]]:
    """The worker in its place, and its share of what was asked for, or else of everything stored."""
    stored = job.shard_spec.stored.using(worker.scratch)
    with job.inference(worker, question, output.embeddings) as inference:
        worker = inference.hosted.worker
        if question is None:
            moved = moved_since(stored, output, inference.fanouts, job.saved.model_spec.config, worker)
            batches, times = _everything(
                inference.network.task, stored, worker.span(stored.manifest.nodes), output, moved
            )
            nodes = None
            if moved is not None:  # they may be few enough for mini-batches
                batches = iter(few := list(batches))
                nodes = torch.cat([torch.empty(0).int(), *(batch.examples.nodes for batch in few)])
        else:
            share = _share(question, worker)
            nodes = share.examples.nodes
            times = question.asked.examples.times
            batches = iter([share])
        with inference.computed(None if output.top else nodes, times) as outputs:
            tables = partial(inference.predictions, outputs)
            if output.top:
                additions = question.additions if question else None
                recommender = inference.recommender(outputs, outputs, one_time_of(times))
                tables = partial(recommender.tables, count=output.top, additions=additions)
            yield worker, chain.from_iterable(map(tables, batches))


def predict(job: Job, question: Question | None, output: Output, worker: Worker) -> None:
    """Sends the predictions. Workers take turns, so that the rows' order does not depend on timing."""
    with _predictions(job, question, output, worker) as (worker, tables):
        for position in range(worker.group.size):
            with worker.group.together():
                for table in tables if position == worker.position else ():
                    worker.send(table)


def predict_into(
    claim: Claim, job: Job, question: Question | None, output: Output, worker: Worker
) -> dict[str, int]:
    """Returns all workers' files, and their numbers of rows."""
    group = worker.group
    with group.together():
        claim.rejoin()
    with _predictions(job, question, output, worker) as (worker, tables):
        with group.together():
            first = list(islice(tables, 1))  # a mistake shows here, before anything is removed
        if not group.any(bool(first)):
            return {}
        with group.together():
            if group.rank == 0:
                output_folder.clear(claim)
        with group.together(), worker.scratch.temporary() as staging:
            own = output_folder.write_share(
                claim, worker.position, chain(first, tables), job.saved.metadata(), staging
            )
    return dict(sorted(pair for files in group.gather(own) for pair in files.items()))


def evaluate(
    job: Job,
    splits: Collection[int],
    question: Question | None,
    baselines: Callable[..., dict[str, Any]] | None,
    worker: Worker,
) -> dict[str, Any]:
    """The scores of labelled new nodes, or else of some splits of what is stored."""
    task = job.saved.model_spec.task()
    stored = job.shard_spec.stored.using(worker.scratch)
    with worker.group.together():
        if question is None:
            examples = task.scored_examples(stored, worker.span(stored.manifest.nodes), splits)
        else:
            examples = task.labelled(_share(question, worker), [NO_SPLIT])
    if not worker.group.total(len(examples)):
        return {"count": 0}
    with job.for_scoring().inference(worker, question) as inference:
        with inference.for_scoring(examples) as outputs:
            scores = inference.scores(outputs, examples, splits)
        return scores | (baselines(inference, examples, splits, scores["score"]) if baselines else {})
