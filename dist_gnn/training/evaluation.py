"""The scores of a run: sampled validation after each epoch, and the best model's final scores."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.hosting import HostedShard
from dist_gnn.prediction.inference import Inference, prediction_fanouts
from dist_gnn.prediction.scoring import ScoredModel, score, scored_network
from dist_gnn.run.spec import Network
from dist_gnn.tables.schema.definition import TEST, VAL
from dist_gnn.training.distributions import Distributions, SampleScores
from dist_gnn.training.feed import Feed

_RANKED_SOURCES = 5000  # the most sources that validation ranks against all destinations


class Evaluator:
    """Scores the model. Every worker must call the same methods, in the same order."""

    def __init__(self, network: Network, hosted: HostedShard, feed: Feed, scores: bool = True) -> None:
        """With `scores=False` it reads no examples, and serves only for `fit_task`."""
        self._network = network
        self._task = network.task
        self._hosted = hosted
        self._feed = feed
        self._val = self._test = Examples.from_columns(torch.empty(0))
        if scores:
            self._val, self._test = self._examples(VAL), self._examples(TEST)

    def _examples(self, split: int) -> Examples:
        stored = self._hosted.shard_spec.stored
        return Examples.join(
            [self._task.scored_examples(stored, nodes, [split]) for nodes in self._hosted.share]
        )

    def _inference(self) -> Inference:
        """The network in evaluation mode, set up to compute the same outputs as `evaluate`."""
        graph = self._hosted.graph(self._task.scoring_view)
        return Inference(self._network.eval(), graph, self._hosted, prediction_fanouts(self._network))

    @torch.no_grad()
    def validate(self) -> tuple[float | None, float | None]:
        """The validation score and mean loss after an epoch. A ranking of all destinations has no loss."""
        inference, val = self._inference(), self._val
        if self._task.ranks_all_destinations:
            # Without time, one exact pass serves all sources, so it samples only with `eval_fanouts`.
            if self._hosted.clock or self._task.config.sampling.eval_fanouts is not None:
                inference = replace(inference, fanouts=self._feed.scoring.fanouts)
            with scored_network(inference, val) as model:
                scores = score(inference, model, val, [VAL], brief=True, most_sources=_RANKED_SOURCES)
            return scores["score"], None
        outputs = torch.cat([self._network(*step) for step in self._feed.validation(val)])
        scores = score(inference, ScoredModel(lambda _: outputs), val, [VAL], brief=True)
        objective = self._task.objective
        sums = [
            objective.loss(outputs.cpu(), val),
            objective.weighted_sum(torch.ones(len(val)).double(), val),
        ]
        loss, weight = self._hosted.worker.group.sum(torch.stack(sums))
        return scores["score"], float(loss / weight) if weight and loss.isfinite() else None

    def fit_task(self) -> None:
        """Lets the task fit what needs the trained model's outputs, such as clusters."""
        worker = self._hosted.worker
        inference = self._inference()

        def node_outputs(nodes: Tensor) -> Tensor:
            rows = worker.share(len(nodes))
            share = nodes[rows.start : rows.stop]
            with inference.computed(share) as outputs:
                shares = dict(worker.group.gather((worker.position, outputs.outputs_of(share).outputs.cpu())))
            return torch.cat([shares[position] for position in sorted(shares)])

        self._task.conclude(self._hosted.shard_spec.stored, node_outputs)

    def conclude(self, sample: Distributions) -> tuple[dict[str, Any], SampleScores]:
        """Runs `fit_task`, fits the temperature and the threshold, and returns the final scores."""
        self.fit_task()
        task, inference = self._task, self._inference()
        # One pass serves only one time, so with time the training examples get their outputs apart.
        together = [] if self._hosted.clock else sample.to_score
        with scored_network(inference, Examples.join([self._val, self._test, *together])) as model:
            if task.is_calibrated or task.has_threshold:
                task.calibrate(model.outputs(self._val), self._val, self._hosted.worker.group)
            val = score(inference, model, self._val, [VAL], brief=True, ranking_baselines=True)
            test = score(inference, model, self._test, [TEST], brief=True, ranking_baselines=True)
            held_out = sample.scores(model, [self._val])
            fitted = sample.scores(model, together)
        if self._hosted.clock and sample.to_score:
            with scored_network(inference, *sample.to_score) as model:
                fitted = sample.scores(model, sample.to_score)
        result = {"metric": task.metric, "val": val["score"], "test": test["score"]}
        if task.ranks_all_destinations:
            result |= {"val_baselines": val["baselines"], "test_baselines": test["baselines"]}
        result["scored"] = {"val": val["count"], "test": test["count"]}
        return result, SampleScores(held_out, fitted)
