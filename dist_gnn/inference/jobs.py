"""What `predict` and `evaluate` run on each worker, whether in this process or on a cluster."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from dist_gnn.columns import NO_SPLIT
from dist_gnn.config import fanouts_for
from dist_gnn.errors import UserError
from dist_gnn.files import Location, PathLike
from dist_gnn.inference.outputs import Inference
from dist_gnn.inference.questions import Question, QuestionReader
from dist_gnn.run.saved import SavedModel
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.shard import ShardSpec
from dist_gnn.workers.hosting import host_shard
from dist_gnn.workers.worker import Worker


@dataclass(frozen=True)
class Job:
    """A model, and the graph to apply it to."""

    saved: SavedModel
    shard_spec: ShardSpec
    fanouts: list[int]

    @classmethod
    def open(
        cls, run: PathLike, graph: PathLike | None, fanouts: Sequence[int] | int | None, predicting: bool
    ) -> "Job":
        saved = SavedModel.read(Location(run))
        stored, model = (
            saved.own_graph() if graph is None else StoredGraph(Location(graph)),
            saved.model_spec.build().model,
        )
        if model.tied_to_graph and stored.manifest.fingerprint != saved.model_spec.fingerprint:
            raise UserError(
                "This model is built from its own graph's eigenvectors. "
                f"Train it again for {stored.location}."
            )
        given = -1 if fanouts is None else fanouts if isinstance(fanouts, int) else list(fanouts)
        return cls(
            saved,
            saved.model_spec.shard_spec(stored, predicting),
            fanouts_for(model.hops, given, "--fanouts"),
        )

    def reader(self) -> QuestionReader:
        return QuestionReader(self.saved.model_spec, self.shard_spec)

    @contextmanager
    def inference(
        self, worker: Worker, question: Question | None, hidden: bool = False
    ) -> Iterator[Inference]:
        with host_shard(self.shard_spec, worker) as hosted:
            graph = hosted.view(training=False)
            graph = graph if question is None else question.extend(graph)
            yield Inference(self.saved.network(worker.device), graph, hosted, self.fanouts, hidden)


def predict(job: Job, question: Question | None, embeddings: bool, worker: Worker) -> None:
    """Sends the predictions that were asked for, or else those of everything stored."""
    stored = job.shard_spec.stored
    with job.inference(worker, question, embeddings) as inference:
        if question is None:
            wanted, batches = (
                None,
                inference.network.task.subjects(stored, worker.span(stored.manifest.nodes), keyed=True),
            )
        else:
            own = question.share(worker)
            wanted, batches = own.examples.nodes, iter([own])
        with inference.reading(wanted) as read:
            for position in range(
                worker.group.size
            ):  # in turn, so that the rows' order does not depend on timing
                with worker.group.together():
                    for subjects in batches if position == worker.position else ():
                        for table in inference.predictions(read, subjects):
                            worker.send(table)


def evaluate(job: Job, splits: Collection[int], question: Question | None, worker: Worker) -> dict[str, Any]:
    """The scores of labelled new nodes, or else of some splits of what is stored."""
    task, stored = job.saved.model_spec.task(), job.shard_spec.stored
    with worker.group.together():
        if question is None:
            examples = task.for_scoring(
                stored, task.examples(stored, worker.span(stored.manifest.nodes), splits)
            )
        else:
            examples = task.labelled(question.share(worker), [NO_SPLIT])
    if not sum(worker.group.gather(len(examples))):
        return {"count": 0}
    with job.inference(worker, question) as inference:
        return task.scores(inference.outputs(examples), examples, worker.group)
