"""The baselines of tasks that score links: a linear model, popularity, and each source's history."""

from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from dist_gnn.loader.clock import moment
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.shard.local import shared
from dist_gnn.prediction.inference import Inference
from dist_gnn.prediction.scoring import ScoredModel
from dist_gnn.reports.baselines.linear import fitted_linear_model
from dist_gnn.tasks.recommend.baselines import baseline_scorers
from dist_gnn.tasks.recommend.history import History
from dist_gnn.tasks.recommend.top_k import Scorer


def _pair_logits(scorer: Scorer, history: History, examples: Examples) -> Tensor:
    """The logit of each example's source with each of the example's destinations."""
    if not len(examples):
        return torch.empty(0, 1)
    nodes = examples.nodes.view(len(examples), -1)
    sources, destinations = (
        scorer.source_vectors(nodes[:, 0])[:, None],
        scorer.destination_vectors(nodes[:, 1:]),
    )
    products = (sources * destinations).sum(2)
    if scorer.pair_head is None or examples.times is None:
        return products
    inputs = shared(history.pair_inputs(nodes.numpy(), examples.times.numpy()))
    return torch.where(inputs.any(2), scorer.pair_head(sources, destinations, inputs), products)


def link_baselines(inference: Inference, train: Examples) -> dict[str, ScoredModel]:
    """The fitted baselines by name.

    If the metric ranks all destinations, only `linear` is returned, because `score` computes the others.
    """
    task, stored = inference.network.task, inference.hosted.shard_spec.stored
    linear = fitted_linear_model(inference, train)

    def linear_at(time: float | None) -> nullcontext[Scorer]:
        vectors = partial(linear.vectors, times=None if time is None else moment(time))
        return nullcontext(Scorer(vectors, vectors))

    baselines = {"linear": ScoredModel(linear.outputs, linear_at)}
    if not task.ranks_all_destinations:
        history = History(stored, task.objective.labels)
        for name, scorer in baseline_scorers(stored, task.objective.labels).items():
            baselines[name] = ScoredModel(partial(_pair_logits, scorer, history))
    return baselines
