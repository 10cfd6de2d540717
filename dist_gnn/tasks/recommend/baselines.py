"""The two recommenders that need no training: `popularity` and `history`."""

import numpy as np
import torch
from torch import Tensor

from dist_gnn.loader.examples.target import TargetedGraph
from dist_gnn.loader.shard.local import shared
from dist_gnn.tables.schema.definition import NO_TIME, TRAIN
from dist_gnn.tasks.objectives.objective import Labels
from dist_gnn.tasks.recommend.history import History, decayed, recency
from dist_gnn.tasks.recommend.top_k import Recommender, Scorer


def _popularity(stored: TargetedGraph, labels: Labels, recommender: Recommender | None) -> Tensor:
    """Each node's number of training links, or its decayed number of links as of the recommender's time."""
    counts = np.zeros(stored.manifest.size)
    for interactions in History(stored, labels).everything():
        are_counted = interactions["are_links"]
        weights: np.ndarray | float = 1.0
        if recommender and labels.has_times:
            are_counted = are_counted & recommender.are_seen(interactions)
            weights = decayed(recommender.at - interactions["times"][are_counted], labels.time_unit)
        else:
            are_counted = are_counted & (interactions["splits"] == TRAIN)
            if labels.has_times:  # an edge without a time is no training example
                are_counted &= interactions["times"] > NO_TIME
        np.add.at(counts, interactions["destinations"][are_counted], weights)
    return shared(counts).float()


def baseline_scorers(
    stored: TargetedGraph, labels: Labels, recommender: Recommender | None = None
) -> dict[str, Scorer]:
    """The baselines by name. Give the `recommender` if they are to rank all destinations at its time.

    `history` needs times. It puts a source's earlier destinations first, by recency, and then popular ones.
    """
    counts = _popularity(stored, labels, recommender)
    shares = counts / (1 + counts.max())  # below 1, so any pair with a history scores higher

    def ones(nodes: Tensor) -> Tensor:
        return torch.ones(len(nodes), 1)

    def popularity(nodes: Tensor) -> Tensor:
        return shares[nodes, None]

    scorers = {"popularity": Scorer(ones, popularity)}
    if labels.has_times:
        scorers["history"] = Scorer(ones, popularity, lambda _, __, inputs: 1 + recency(inputs))
    return scorers
