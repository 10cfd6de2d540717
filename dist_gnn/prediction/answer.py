"""From a request's body to its answer."""

from typing import Any

import torch

from dist_gnn.prediction.jobs import Job
from dist_gnn.prediction.messages import RequestParser
from dist_gnn.prediction.resident import Resident


class Answerer:
    """A request changes nothing here, so any number of threads may call `answer`."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.versions: dict[str, Any] = {
            "graph_version": job.shard_spec.stored.manifest.latest.number,
            "model": job.saved.name,
        }
        self._resident = Resident(job)
        self._parser = RequestParser(self._resident.rows, self._resident.task.unit)

    def warm_up(self) -> None:
        """So that the first request neither waits, nor finds a fault."""
        self._resident.warm_up()

    @torch.inference_mode()
    def answer(self, body: bytes) -> str:
        task = self._resident.task
        request = self._parser.parse(body)
        question = task.read(request.inputs, self._resident.rows)
        assert question is not None
        predictions = self._resident.predictions(question, request.inputs.output, in_one_batch=True)
        return request.reply(predictions, task.objective.labels.classes, question.warnings)
