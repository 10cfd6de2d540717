"""From a request's body to its answer. It takes a network and a graph, and no other worker."""

import weakref
from contextlib import ExitStack

from dist_gnn.graph.local import LocalEdges, LocalRows
from dist_gnn.graph.whole import Graph
from dist_gnn.inference.batched import Batched
from dist_gnn.inference.jobs import Job
from dist_gnn.serving.messages import RequestParser
from dist_gnn.store.scratch import Scratch
from dist_gnn.store.shard import open_shard
from dist_gnn.workers.worker import local_device


class Answerer:
    """A request changes nothing here, so any number of threads may call `answer`."""

    def __init__(self, job: Job) -> None:
        scratch = Scratch()
        stack = ExitStack()
        weakref.finalize(self, stack.close)
        shard = stack.enter_context(open_shard(job.shard_spec, job.shard_spec.all_nodes, scratch))
        self._graph = Graph(LocalEdges(shard, job.view.hides_nodes), LocalRows(shard, scratch))
        self._fanouts = job.fanouts
        self._device = local_device("auto")
        self._network = job.saved.network(self._device)
        self._rows = job.row_reader()
        self._parser = RequestParser(self._rows, self._network.task.unit)

    def answer(self, body: bytes) -> str:
        task = self._network.task
        request = self._parser.parse(body)
        question = task.unit.read(request.inputs, self._rows, task.config.task)
        assert question is not None
        graph = question.extend(self._graph)  # with the new nodes and edges, for this request only
        batched = Batched(self._network.model, graph, self._fanouts, self._device)
        outputs = batched.outputs_of(question.asked.examples.nodes)
        predictions = task.prediction_table(question.asked, outputs, embeddings=False)
        return request.reply(predictions, task.objective.labels.classes)
