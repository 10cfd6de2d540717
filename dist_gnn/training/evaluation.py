"""The scores of a run: sampled validation after each epoch, and the best model's final scores."""

from typing import Any

import torch
from torch import Tensor

from dist_gnn.config import Fanouts, fanouts_for
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.hosting import HostedShard
from dist_gnn.prediction.inference import Inference
from dist_gnn.run.spec import Network
from dist_gnn.tables.schema.definition import TEST, VAL
from dist_gnn.tasks.objectives.ranking import cutoff_of
from dist_gnn.training.feed import Feed

_RANKED_SOURCES = 5000  # the most sources that validation ranks against all destinations


class Evaluator:
    """Scores the model. Every worker must call the same methods, in the same order."""

    def __init__(self, network: Network, hosted: HostedShard, feed: Feed, scores: bool = True) -> None:
        """Unless it `scores`, it reads no examples."""
        self._network = network
        self._task = network.task
        self._hosted = hosted
        self._feed = feed
        stored = hosted.shard_spec.stored
        self._val = self._test = Examples.from_columns(torch.empty(0))
        if scores:
            self._val, self._test = (
                Examples.join([self._task.scored_examples(stored, run, [split]) for run in hosted.share])
                for split in (VAL, TEST)
            )

    def _inference(self, fanouts: Fanouts | None = None) -> Inference:
        """By default it computes what `evaluate` and `predict` will."""
        fanouts = fanouts or self._task.config.sampling.prediction_fanouts
        by_hop = fanouts_for(self._network.model.hops, fanouts, "sampling.eval_fanouts")
        return Inference(
            self._network.eval(), self._hosted.graph(self._task.scoring_view), self._hosted, by_hop
        )

    @torch.no_grad()
    def validate(self) -> tuple[float | None, float | None]:
        """The score and the mean loss. A metric that ranks all destinations comes without a loss."""
        group = self._hosted.worker.group
        self._network.eval()
        if cutoff_of(self._task.metric):
            sampling = self._task.config.sampling
            inference = self._inference(
                sampling.eval_fanouts or (sampling.fanouts if self._hosted.clock else -1)
            )
            with inference.for_scoring(self._val) as vectors:
                return inference.ranking(vectors, self._val, [VAL], _RANKED_SOURCES)["score"], None
        outputs = torch.cat([self._network(*step) for step in self._feed.validation(self._val)])
        scores = self._task.scores(outputs, self._val, group, brief=True)
        loss = self._task.objective.loss(outputs.cpu(), self._val.targets).double()
        loss, count = group.sum(torch.tensor([loss, len(self._val)], dtype=torch.float64))
        return scores["score"], float(loss / count) if count and loss.isfinite() else None

    def fit_task(self) -> None:
        """Let the task fit what needs the trained model's outputs, such as clusters."""
        worker = self._hosted.worker
        inference = self._inference()

        def outputs_of(nodes: Tensor) -> Tensor:
            share = worker.span(len(nodes))
            own = nodes[share.start : share.stop]
            with inference.computed(own) as outputs:
                pieces = dict(worker.group.gather((worker.position, outputs.outputs_of(own).outputs.cpu())))
            return torch.cat([pieces[position] for position in sorted(pieces)])

        self._task.conclude(self._hosted.shard_spec.stored, outputs_of)

    def conclude(self) -> dict[str, Any]:
        """Finish the task's own fitting, calibrate, and return the final scores."""
        worker = self._hosted.worker
        self.fit_task()
        inference = self._inference()
        with inference.for_scoring(Examples.join([self._val, self._test])) as outputs:
            if self._task.is_calibrated or self._task.has_threshold:
                self._task.calibrate(inference.example_outputs(outputs, self._val), self._val, worker.group)
            val = inference.scores(outputs, self._val, [VAL], brief=True)
            test = inference.scores(outputs, self._test, [TEST], brief=True)
            return {
                "metric": self._task.metric,
                "val": val["score"],
                "test": test["score"],
                **{
                    f"{split}_baselines": scores["baselines"]
                    for split, scores in (("val", val), ("test", test))
                    if "baselines" in scores
                },
                "scored": {
                    "val": worker.group.total(len(self._val)),
                    "test": worker.group.total(len(self._test)),
                },
            }
