"""A model and its whole graph, kept open in this process to answer one question after another."""

import threading
import weakref
from contextlib import ExitStack, suppress
from dataclasses import replace

import pyarrow as pa
import torch

from dist_gnn.graph.clock import moment
from dist_gnn.graph.sampler import TooManyEdges
from dist_gnn.graph.worker import Worker, local_device
from dist_gnn.prediction.batches import Outputs
from dist_gnn.prediction.inference import Inference, one_time_of
from dist_gnn.prediction.jobs import Job
from dist_gnn.store.scratch import Scratch
from dist_gnn.tasks.links import LinkPrediction
from dist_gnn.tasks.questions import Output, Question


class Resident:
    """Questions change nothing, so any number of threads may ask. Its files are let go when it is."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._stack = ExitStack()
        weakref.finalize(self, self._stack.close)
        self._inference = self._stack.enter_context(
            job.inference(Worker(job.shard_spec.stored.scratch or Scratch(), local_device("auto")), None)
        )
        self.task = self._inference.network.task
        self.rows = job.row_reader()
        self._lock = threading.Lock()
        self._passes = list[tuple[float | None, Outputs, ExitStack]]()  # over all stored nodes, by time

    def warm_up(self) -> None:
        """Runs the model once, and makes all that later questions would need the stored files for."""
        times = moment(self.rows.times.default())[None] if self.rows.times else None
        with suppress(TooManyEdges):
            self._inference.batched.outputs_of(torch.zeros(1, dtype=torch.int32), times)
        if isinstance(self.task, LinkPrediction):
            self._inference.recommender(self._inference.batched, self._inference.batched, None)

    def inference(self, question: Question, embeddings: bool = False) -> Inference:
        return replace(self._inference, graph=question.extend(self._inference.graph), embeddings=embeddings)

    def _of_all_stored(self) -> Outputs:
        """One pass, when first needed."""
        # A new day may bring rows that were dated ahead into the past.
        time = self.rows.times.default() if self.rows.times else None
        with self._lock:
            if not self._passes or self._passes[-1][0] != time:
                stack = self._stack.enter_context(ExitStack())
                self._passes.append((time, stack.enter_context(self._inference.computed(None)), stack))
                if len(self._passes) > 2:  # requests may still be reading yesterday's
                    self._passes.pop(0)[2].close()
            return self._passes[-1][1]

    def predictions(self, question: Question, output: Output, in_one_batch: bool = False) -> pa.Table:
        """With `in_one_batch`, a large question raises `TooManyEdges` instead of taking a whole pass."""
        inference = self.inference(question, output.embeddings)
        with ExitStack() as stack:
            examples = question.asked.examples
            outputs: Outputs = inference.batched
            if not in_one_batch:
                outputs = stack.enter_context(inference.computed(examples.nodes, examples.times))
            if output.top is None:
                return pa.concat_tables(inference.predictions(outputs, question.asked))
            if output.at is None:
                stored = self._of_all_stored()
            else:
                stored = stack.enter_context(self._inference.computed(None, moment(output.at)[None]))
            sources = outputs if question.additions else stored
            recommender = inference.recommender(sources, stored, one_time_of(examples.times))
            return pa.concat_tables(recommender.tables(question.asked, output.top, question.additions))
