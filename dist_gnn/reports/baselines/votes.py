"""Baselines that read no features: a vote of the neighbours' training labels, and label propagation."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from dist_gnn.kernels.sampling.neighbours import ALL, Draw
from dist_gnn.kernels.segments import offsets, owners
from dist_gnn.loader.clock import moment
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.inputs.known_labels import label_columns
from dist_gnn.prediction.inference import Inference
from dist_gnn.reports.baselines.sampling import MAX_VALUES, shared_sample
from dist_gnn.store.times import latest_time

_MOST_EDGES = 50_000_000  # a larger graph gets no label propagation
_MOST_ROUNDS = 100
_SETTLED = 1e-3  # propagation stops once a round changes at most this share of the nodes' labels
_PRIOR = 1e-3  # the weight of the mean label in a vote. It settles ties, and decides if nobody votes.

Predict = Callable[[Examples], Tensor]


def _voters(inference: Inference, examples: Examples) -> tuple[Tensor, Tensor]:
    """The nodes that vote, and the example that each votes on.

    A node's voters are its neighbours. If no relation joins its type to itself, they are the nodes two hops
    away. An edge's voters are its two ends.
    """
    nodes = examples.nodes
    rows = owners(examples.indptr, len(nodes))
    if not inference.network.task.takes_labels:
        return nodes, rows
    stored = inference.hosted.shard_spec.stored
    node_type = stored.target.node_type
    is_direct = any(edge_type.src == edge_type.dst == node_type for edge_type in stored.manifest.edge_types)
    fanouts = [1000] if is_direct else [32, 32]
    for fanout in fanouts:
        graph = inference.graph.as_of(None if examples.times is None else examples.times[rows])
        neighbours = graph.neighbours(nodes, Draw(fanout, repeatable=True))
        rows = rows[owners(offsets(neighbours.counts), len(neighbours.sources))]
        nodes = neighbours.sources
    is_other = nodes != examples.nodes[rows]
    return nodes[is_other], rows[is_other]


def neighbour_vote(inference: Inference, train: Examples) -> Predict:
    """Predicts an example by the sum of the training labels at nearby nodes."""
    objective = inference.network.task.objective
    width = objective.labels.input_width
    train = shared_sample(inference, train, MAX_VALUES // width)
    labels = label_columns(train.targets, width)
    sentinel = torch.tensor([2**31 - 1]).int()  # so that every search lands on a row
    known, places = torch.cat([train.nodes, sentinel]).unique(return_inverse=True)
    node_labels = labels[owners(train.indptr, len(train.nodes))]
    sums = torch.zeros(len(known), width).index_add_(0, places[:-1], node_labels)

    def predict(examples: Examples) -> Tensor:
        voters, rows = _voters(inference, examples)
        places = torch.searchsorted(known, voters)
        is_known = known[places] == voters
        votes = (_PRIOR * labels.mean(0)).repeat(len(examples), 1)
        return objective.from_votes(votes.index_add_(0, rows[is_known], sums[places[is_known]]))

    return predict


def label_propagation(inference: Inference, train: Examples) -> Predict | None:
    """Gives each node the mean of its neighbours' labels, until they settle. None if the graph is too big."""
    objective, stored = inference.network.task.objective, inference.hosted.shard_spec.stored
    width, size = objective.labels.input_width, inference.graph.size
    if stored.manifest.edges > _MOST_EDGES or size * width > MAX_VALUES:
        return None
    train = Examples.join(inference.hosted.worker.group.gather(train))
    graph = inference.graph.as_of(moment(latest_time(stored)) if stored.manifest.time else None)
    neighbours = graph.neighbours(torch.arange(size, dtype=torch.int32), ALL)
    block = neighbours.block(neighbours.sources)
    known = label_columns(train.targets, width)
    labels = shares = torch.zeros(size, width)
    for _ in range(_MOST_ROUNDS):
        labels = block.mean(labels.index_copy(0, train.nodes.long(), known))
        before, shares = shares, functional.normalize(labels, p=1, eps=1e-30)
        if ((before - shares).abs().sum(1) > 0.05).float().mean() <= _SETTLED:
            break
    return lambda examples: objective.from_votes(shares[examples.nodes] + 1e-6 * known.mean(0))
