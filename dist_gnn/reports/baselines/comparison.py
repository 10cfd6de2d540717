"""What a model should beat: a linear model, boosted trees, and the training labels of nearby nodes."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dist_gnn.kernels.hashing import scramble
from dist_gnn.kernels.sampling.neighbours import ALL, Draw
from dist_gnn.kernels.segments import offsets, owners
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.examples.interactions import meetings
from dist_gnn.loader.inputs.clock import moment
from dist_gnn.loader.inputs.known_labels import label_columns
from dist_gnn.loader.shard.local import shared
from dist_gnn.prediction.inference import Inference
from dist_gnn.reports.baselines.linear import LinearModel
from dist_gnn.reports.baselines.trees import Trees
from dist_gnn.store.indexes.node_arrays import node_hashes
from dist_gnn.store.times import latest_time
from dist_gnn.tables.schema.definition import TRAIN, VAL
from dist_gnn.tasks.objectives.ranking import cutoff_of
from dist_gnn.tasks.pair_training import PairTraining
from dist_gnn.tasks.recommend.history import WIDTH, pair_inputs, recency
from dist_gnn.tasks.recommend.scores import Tally, contests, rounds
from dist_gnn.tasks.recommend.top_k import Scorer
from dist_gnn.training.recording.progress import is_better

_MAX_VALUES = 1 << 26  # in the features that the linear model is fitted to, and in the labels that vote
_MOST_FITTED = 50_000
_PIECE_NODES = 2048
_MOST_NEGATIVES = 20
_MOST_EDGES = 50_000_000  # that labels are propagated over
_MOST_ROUNDS = 100
_SETTLED = 1e-3  # the share of labels that a round may still change
_PRIOR = 1e-3  # the weight of the mean label in a vote. It settles ties, and decides if nobody votes.

Predict = Callable[[Examples], Tensor]


def _own_examples(inference: Inference, split: int) -> Examples:
    stored = inference.hosted.shard_spec.stored
    return inference.network.task.examples(
        stored, inference.hosted.worker.span(stored.manifest.size), [split]
    )


def _sample(inference: Inference, own: Examples, nodes: int) -> Examples:
    """A sample of all workers' examples with about `nodes` nodes in all, chosen by a hash of their ids."""
    group = inference.hosted.worker.group
    hashes = shared(node_hashes(inference.hosted.shard_spec.stored))[own.nodes]
    sums = hashes.new_zeros(len(own)).index_add_(0, owners(own.indptr, len(hashes)), hashes)
    sums += 0 if own.times is None else own.times.view(torch.int64)
    is_chosen = scramble(sums) / 2**31 * group.total(len(own.nodes)) < nodes
    pieces, keys = zip(*group.gather((own[is_chosen], sums[is_chosen])), strict=True)
    return Examples.join(pieces)[torch.cat(keys).argsort(stable=True)]


def _linear(inference: Inference, train: Examples) -> LinearModel:
    task = inference.network.task
    spec = inference.hosted.shard_spec
    nodes = min(_MOST_FITTED, _MAX_VALUES // max(encoder.width for encoder in spec.encoders))
    train, val = (_sample(inference, own, nodes) for own in (train, _own_examples(inference, VAL)))
    if isinstance(task, PairTraining):
        complete = task.with_negatives(spec.stored, 0, min(_MOST_NEGATIVES, task.config.train.negatives))
        train, val = complete(train), complete(val)
    graph = replace(inference.graph, extras=())
    model = LinearModel(
        task, graph.as_of(moment(task.default_time(spec.stored)) if graph.clock else None), train
    )
    model.fit(train, val)
    return model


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
    own = stored.target.node_type
    is_direct = any(each.src == each.dst == own for each in stored.manifest.edge_types)
    for fanout in [1000] if is_direct else [32, 32]:
        graph = inference.graph.as_of(None if examples.times is None else examples.times[rows])
        found = graph.neighbours(nodes, Draw(fanout, repeatable=True))
        rows = rows[owners(offsets(found.counts), len(found.sources))]
        nodes = found.sources
    is_other = nodes != examples.nodes[rows]
    return nodes[is_other], rows[is_other]


def _vote(inference: Inference, train: Examples) -> Predict:
    objective = inference.network.task.objective
    width = objective.labels.input_width
    train = _sample(inference, train, _MAX_VALUES // width)
    labels = label_columns(train.targets, width)
    known, places = torch.cat([train.nodes, torch.tensor([2**31 - 1]).int()]).unique(return_inverse=True)
    sums = torch.zeros(len(known), width).index_add_(
        0, places[:-1], labels[owners(train.indptr, len(train.nodes))]
    )

    def predict(examples: Examples) -> Tensor:
        voters, rows = _voters(inference, examples)
        places = torch.searchsorted(known, voters)
        is_known = known[places] == voters
        votes = (_PRIOR * labels.mean(0)).repeat(len(examples), 1)
        return objective.from_votes(votes.index_add_(0, rows[is_known], sums[places[is_known]]))

    return predict


def _propagation(inference: Inference, train: Examples) -> Predict | None:
    """Each node takes the mean of its neighbours' labels, until they settle.

    None if the graph is too large.
    """
    objective, stored = inference.network.task.objective, inference.hosted.shard_spec.stored
    width, size = objective.labels.input_width, inference.graph.size
    if stored.manifest.edges > _MOST_EDGES or size * width > _MAX_VALUES:
        return None
    train = Examples.join(inference.hosted.worker.group.gather(train))
    graph = inference.graph.as_of(moment(latest_time(stored)) if stored.manifest.time else None)
    found = graph.neighbours(torch.arange(size, dtype=torch.int32), ALL)
    block = found.block(found.sources)
    known = label_columns(train.targets, width)
    labels = torch.zeros(size, width)
    for _ in range(_MOST_ROUNDS):
        before, labels = labels, block.mean(labels.index_copy(0, train.nodes.long(), known))
        shares = [functional.normalize(each, p=1, eps=1e-30) for each in (before, labels)]
        if ((shares[0] - shares[1]).abs().sum(1) > 0.05).float().mean() <= _SETTLED:
            break
    return lambda examples: objective.from_votes(shares[1][examples.nodes] + 1e-6 * known.mean(0))


def _trees(inference: Inference, train: Examples) -> Predict | None:
    widths = sum(encoder.width for encoder in inference.hosted.shard_spec.encoders)
    nodes = min(_MOST_FITTED, _MAX_VALUES // (2 * widths))
    train, val = (_sample(inference, own, nodes) for own in (train, _own_examples(inference, VAL)))
    if inference.network.task.objective.labels.several or len(train.targets.unique()) < 2:
        return None
    return Trees(inference, train, val).outputs


def _popularity(inference: Inference, train: Examples) -> Tensor:
    """The number of training edges that end at each node."""
    stored = inference.hosted.shard_spec.stored
    ends = train.nodes if stored.target_relation.direction == "undirected" else train.nodes[1::2]
    return inference.hosted.worker.group.sum(torch.bincount(ends, minlength=stored.manifest.size)).float()


def _ranking_score(
    inference: Inference, linear: LinearModel, examples: Examples, splits: Collection[int]
) -> float | None:
    task, worker = inference.network.task, inference.hosted.worker
    tally = Tally(task, kinds_apart=False)
    for ranked in rounds(inference.hosted.shard_spec.stored, task, examples, splits, worker, None):
        recommender = inference.recommender(ranked.at)
        vectors = partial(linear.vectors, times=None if ranked.at is None else moment(ranked.at))
        for context, true in contests(task, recommender, ranked, splits):
            tally.add(recommender, Scorer(vectors, vectors), context, true)
    return tally.scores(worker)["score"]


def _scores(inference: Inference, examples: Examples, splits: Collection[int]) -> dict[str, float | None]:
    task = inference.network.task
    train = _own_examples(inference, TRAIN)
    if task.takes_lists or not inference.hosted.worker.group.total(len(train)):
        return {}
    linear = _linear(inference, train)

    def score(predict: Predict) -> float | None:
        outputs = torch.cat([predict(examples[rows]) for rows in examples.slices(_PIECE_NODES)])
        return task.scores(outputs, examples, inference.hosted.worker.group, brief=True)["score"]

    if not isinstance(task, PairTraining):
        found: dict[str, Predict | None] = {"linear": linear.outputs, "neighbours": _vote(inference, train)}
        if task.takes_labels:
            found["propagation"] = None if task.objective.labels.has_times else _propagation(inference, train)
            found["trees"] = _trees(inference, train)
        return {name: score(predict) for name, predict in found.items() if predict}
    if cutoff_of(task.metric):  # the other baselines came with the model's scores
        return {"linear": _ranking_score(inference, linear, examples, splits)}
    counts = _popularity(inference, train)
    width = int(examples.sizes[0]) if len(examples) else 2

    def popularity(some: Examples) -> Tensor:
        return counts[some.nodes.view(-1, width)[:, 1:]]

    def history(some: Examples) -> Tensor:
        labels, stored = task.objective.labels, inference.hosted.shard_spec.stored
        nodes, times = (
            some.nodes.view(-1, width).numpy(),
            np.asarray([] if some.times is None else some.times),
        )
        inputs = pair_inputs(meetings(stored), nodes, times, labels.time_unit, labels.false_links, None)
        own = shared(inputs).unflatten(1, (-1, WIDTH))
        return torch.where(own.any(2), 1 + recency(own), popularity(some) / (1 + counts.max()))

    scores = {"linear": score(linear.outputs), "popularity": score(popularity)}
    return scores | ({"history": score(history)} if task.objective.labels.has_times else {})


def beside_baselines(
    inference: Inference, examples: Examples, splits: Collection[int], found: dict[str, Any]
) -> dict[str, Any]:
    """`baselines`, `beats_baselines` and a `verdict` on the model's scores. Every worker calls this."""
    config = inference.network.task.config.train
    score = found["score"]
    scores = _scores(inference, examples, splits) | found.get("baselines", {})
    scores = {name: own for name, own in scores.items() if own is not None}
    if score is None or not scores:
        verdict = "There are no baselines: they need the graph's training examples, and a score to compare."
        return {"baselines": {}, "beats_baselines": None, "verdict": verdict}
    titles = {
        "linear": "a linear model on the features alone",
        "neighbours": "a vote of the neighbours' training labels",
        "propagation": "label propagation",
        "trees": "boosted trees",
        "popularity": "popularity",
        "history": "each source's own recent destinations",
    }
    unbeaten = [
        f"{titles[name]} ({own:.4f})" for name, own in scores.items() if not is_better(score, own, config)
    ]
    verdict = f"does not beat {', nor '.join(unbeaten)}" if unbeaten else "beats every baseline"
    verdict = f"The model ({config.metric} {score:.4f}) {verdict}."
    return {"verdict": verdict, "baselines": scores, "beats_baselines": not unbeaten}
