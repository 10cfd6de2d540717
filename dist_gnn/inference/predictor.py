"""A model and its graph, kept open in this process."""

import weakref
from contextlib import ExitStack
from typing import Any

import pyarrow as pa

from dist_gnn.errors import UserError
from dist_gnn.inference.inference import Inference
from dist_gnn.inference.jobs import Job
from dist_gnn.store.scratch import Scratch
from dist_gnn.tables.source import Source
from dist_gnn.workers.hosting import host_shard
from dist_gnn.workers.worker import Worker, local_device


class Predictor:
    """What `dist_gnn.load` returns. Calls change nothing, so any number of threads may make them."""

    def __init__(self, job: Job) -> None:
        worker = Worker(Scratch(), local_device("auto"))
        stack = ExitStack()
        self._hosted = stack.enter_context(host_shard(job.shard_spec, worker))
        weakref.finalize(self, stack.close)
        self._job = job
        self._rows = job.row_reader()
        self._network = job.saved.network(worker.device)
        self._graph = self._hosted.graph(job.view)

    @property
    def classes(self) -> list[Any]:
        """In the order of `scores`."""
        return list(self._job.saved.model_spec.labels.classes)

    def predict(
        self,
        nodes: Source | None = None,
        edges: Source | None = None,
        *,
        ids: Source | None = None,
        pairs: Source | None = None,
        embeddings: bool = False,
    ) -> Any:
        """Predictions for new `nodes`, stored `ids` or `pairs`, in their order.

        Arrow tables give an Arrow table. Anything else gives a pandas DataFrame; `ids` may be a list.
        `nodes` and `edges` may be mappings from the names of types and relations to tables.
        """
        task = self._network.task
        inputs = task.unit.inputs(self._job.shard_spec.stored, nodes, edges, ids, pairs, embeddings)
        as_arrow = any(isinstance(table, pa.Table) for table in (*dict(inputs.nodes).values(), ids, pairs))
        question = task.read(inputs, self._rows)
        if question is None:
            raise UserError("Give nodes, ids or pairs. For the whole graph, use dist_gnn.predict.")
        graph = question.extend(self._graph)
        inference = Inference(self._network, graph, self._hosted, self._job.fanouts, embeddings)
        with inference.computed(question.asked.examples.nodes) as outputs:
            table = pa.concat_tables(inference.predictions(outputs, question.asked))
        return table.replace_schema_metadata(self._job.saved.metadata()) if as_arrow else table.to_pandas()
