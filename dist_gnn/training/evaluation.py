"""The scores of a run: sampled validation after each epoch, and the best model's final scores."""

from typing import Any

import torch
from torch import Tensor

from dist_gnn.columns import TEST, VAL
from dist_gnn.config import fanouts_for
from dist_gnn.inference.inference import Inference
from dist_gnn.run.network import Network
from dist_gnn.tasks.examples import Examples
from dist_gnn.training.feed import Feed
from dist_gnn.workers.hosting import HostedShard


class Evaluator:
    """Every worker makes one, and calls the same methods."""

    def __init__(self, network: Network, hosted: HostedShard, feed: Feed) -> None:
        self._network = network
        self._task = network.task
        self._hosted = hosted
        self._feed = feed
        stored = hosted.shard_spec.stored
        self._val, self._test = (
            Examples.join([self._task.scored_examples(stored, run, [split]) for run in hosted.share])
            for split in (VAL, TEST)
        )

    def _score(self, outputs: Tensor, examples: Examples) -> float | None:
        return self._task.scores(outputs, examples, self._hosted.worker.group, brief=True)["score"]

    @torch.no_grad()
    def validate(self) -> float | None:
        self._network.eval()
        outputs = [self._network(batch, examples) for batch, examples in self._feed.validation(self._val)]
        return self._score(torch.cat(outputs), self._val)

    def conclude(self) -> dict[str, Any]:
        """Lets the task fit what it has left to fit, and returns the final scores."""
        worker = self._hosted.worker
        given = self._task.config.sampling.eval_fanouts or -1
        fanouts = fanouts_for(self._network.model.hops, given, "sampling.eval_fanouts")
        graph = self._hosted.graph(self._task.scoring_view)
        inference = Inference(self._network.eval(), graph, self._hosted, fanouts)

        def outputs_of(nodes: Tensor) -> Tensor:
            share = worker.span(len(nodes))
            own = nodes[share.start : share.stop]
            with inference.computed(own) as outputs:
                pieces = dict(worker.group.gather((worker.position, outputs.outputs_of(own).outputs.cpu())))
            return torch.cat([pieces[position] for position in sorted(pieces)])

        self._task.conclude(self._hosted.shard_spec.stored, outputs_of)
        outputs = inference.example_outputs(Examples.join([self._val, self._test]))
        return {
            "metric": self._task.metric,
            "val": self._score(outputs[: len(self._val)], self._val),
            "test": self._score(outputs[len(self._val) :], self._test),
        }
