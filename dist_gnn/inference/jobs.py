"""What `predict` and `evaluate` run on each worker, whether in this process or on a cluster."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dist_gnn.config import fanouts_for
from dist_gnn.files import Location, PathLike
from dist_gnn.graph.extended import Additions, ExtendedGraph
from dist_gnn.graph.worker import Worker, mount
from dist_gnn.inference.layerwise import layerwise
from dist_gnn.inference.new_nodes import NewNodes, RowReader
from dist_gnn.inference.outputs import Inference
from dist_gnn.inference.saved import SavedModel
from dist_gnn.store.key_index import KeyIndex
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.shard import ShardSpec
from dist_gnn.tables.features import list_array

_MESSAGE_ROWS = 16_384


@dataclass(frozen=True)
class Job:
    """A model, and the graph to apply it to."""

    saved: SavedModel
    spec: ShardSpec
    fanouts: list[int]

    @classmethod
    def open(cls, run: PathLike, graph: PathLike | None, fanouts: Sequence[int] | int | None) -> "Job":
        saved = SavedModel.read(Location(run))
        stored = saved.own_graph() if graph is None else StoredGraph(Location(graph))
        given = -1 if fanouts is None else fanouts if isinstance(fanouts, int) else list(fanouts)
        return cls(
            saved, saved.card.shard_spec(stored), fanouts_for(saved.card.build().hops, given, "--fanouts")
        )

    def reader(self, folder: Path) -> RowReader:
        return RowReader(
            self.spec.stored.manifest, KeyIndex(self.spec.stored), self.saved.card.encoder, folder
        )

    def numbers_of(self, new: NewNodes) -> Tensor:
        return self.spec.stored.manifest.nodes + torch.arange(len(new.keys), dtype=torch.int32)

    def rows(self, keys: pa.Array, results: Sequence[Tensor]) -> pa.Table:
        """Predictions as users get them."""
        columns = {"id": keys} | self.saved.card.task().predictions(results[0])
        if len(results) > 1:
            columns["embedding"] = list_array(results[1].contiguous().numpy())
        return pa.table(columns, metadata=self.saved.metadata())

    def schema(self, key_type: pa.DataType, embeddings: bool) -> pa.Schema:
        results = [torch.empty(0, self.saved.card.task().outputs), torch.empty(0, 1)]
        return self.rows(pa.array([], key_type), results[: 1 + embeddings]).schema

    @contextmanager
    def inference(
        self, worker: Worker, additions: Additions | None = None, hidden: bool = False
    ) -> Iterator[Inference]:
        with mount(self.spec, worker) as mounted:
            graph = mounted.view(training=False)
            graph = graph if additions is None else ExtendedGraph(graph, additions)
            yield Inference(self.saved.model(worker.device), graph, mounted, self.fanouts, hidden)


def _send_in_turn(worker: Worker, tables: Iterable[pa.Table]) -> None:
    """One worker after another, so that the rows' order does not depend on timing."""
    for position in range(worker.group.size):
        with worker.group.together():
            for table in tables if position == worker.position else ():
                worker.send(table)


def predict_all(job: Job, embeddings: bool, worker: Worker) -> None:
    """Sends every stored node's prediction."""
    stored = job.spec.stored
    with (
        job.inference(worker) as inference,
        layerwise(inference.model, inference.graph, inference.mounted, job.fanouts, embeddings) as read,
    ):
        batches = stored.scan("nodes", ["id"], worker.span(stored.manifest.nodes))
        pieces = (
            batch.slice(s, _MESSAGE_ROWS) for batch in batches for s in range(0, len(batch), _MESSAGE_ROWS)
        )
        _send_in_turn(
            worker, (job.rows(p["id"], read(torch.tensor(p["node"].to_numpy()).int())) for p in pieces)
        )


def predict_some(
    job: Job, keys: pa.Array, nodes: np.ndarray, additions: Additions | None, embeddings: bool, worker: Worker
) -> None:
    """Sends the predictions of these nodes, in their order."""
    share = worker.span(len(nodes))
    wanted, places = torch.from_numpy(nodes[share.start : share.stop]).int().unique(return_inverse=True)
    with job.inference(worker, additions, embeddings) as inference:
        results = [values[places] for values in inference.of(wanted)]
    batches = job.rows(keys[share.start : share.stop], results).to_batches(_MESSAGE_ROWS)
    _send_in_turn(worker, map(pa.table, batches))


def evaluate(job: Job, which: Collection[int] | NewNodes, worker: Worker) -> dict[str, Any]:
    """The scores of some splits of the stored nodes, or of labelled new nodes."""
    task, stored = job.saved.card.task(), job.spec.stored
    with worker.group.together():
        if isinstance(which, NewNodes):
            examples = task.labelled(job.numbers_of(which), which.labels)
            share = worker.span(len(examples))
            examples, additions = examples[share.start : share.stop], which.additions
        else:
            examples, additions = task.examples(stored, worker.span(stored.manifest.nodes), which), None
    if not sum(worker.group.gather(len(examples))):
        return {"count": 0}
    with job.inference(worker, additions) as inference:
        scores = task.scores(inference.of(examples.nodes)[0], examples.targets, worker.group, brief=False)
    return {"metric": task.metric, "score": scores[task.metric]} | scores
