"""The metrics that rank all destinations, and the baselines that stand beside them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.examples.splits import split_edges
from dist_gnn.loader.examples.target import TargetedGraph
from dist_gnn.loader.inputs.withholding import chances
from dist_gnn.loader.shard.local import shared
from dist_gnn.loader.worker import Worker
from dist_gnn.store.indexes.node_arrays import node_hashes
from dist_gnn.store.sorted_arrays import NONE, among, union
from dist_gnn.tables.schema.definition import TRAIN
from dist_gnn.tasks.objectives.ranking import cutoff_of
from dist_gnn.tasks.recommend.candidates import true_destinations
from dist_gnn.tasks.recommend.history import decayed, pairs_of, recency
from dist_gnn.tasks.recommend.top_k import Best, Context, Recommender, Scorer
from dist_gnn.tasks.task import Task

_METRICS = ("recall", "ndcg", "map")
_MOST_LIMITED_TIMES = 4  # each takes all destinations' vectors anew


@dataclass(frozen=True)
class Round:
    """One worker's sources that are ranked at one time."""

    at: float | None
    sources: np.ndarray
    true: np.ndarray | None = None  # sorted `pairs_of`; None stands for their edges in the scored splits


def _sources_of_links(
    stored: TargetedGraph, splits: Collection[int], worker: Worker, limit: int | None
) -> Tensor:
    """This worker's share of the sources that have edges in these splits; of about `limit` of them."""
    nodes = worker.span(stored.manifest.size)

    def read() -> np.ndarray:
        edges = split_edges(stored, [], nodes, stored.target_edge_type)
        return union(
            NONE, *(union(rows["src"].to_numpy()[np.isin(own, list(splits))]) for rows, own in edges)
        )

    own = stored.remembered(
        ("sources", stored.target.relation, stored.target.split_times, tuple(splits), nodes), read
    )
    sources = torch.from_numpy(np.unique(np.concatenate(worker.group.gather(own)))).int()
    if limit is not None:
        sources = sources[chances(shared(node_hashes(stored)), sources, 0) * len(sources) < limit]
    share = worker.span(len(sources))
    return sources[share.start : share.stop]


def rounds(
    stored: TargetedGraph,
    task: Task,
    examples: Examples,
    splits: Collection[int],
    worker: Worker,
    limit: int | None,
) -> Iterator[Round]:
    """Every worker calls this. A `limit` keeps about so many sources, at a few times."""
    own = np.empty(0) if examples.times is None else examples.times.numpy()
    if not task.takes_lists:  # links are ranked at the start of their split, so that none of them is seen
        at = min(worker.group.gather(own.min(initial=np.inf)))
        if not task.objective.labels.has_times or at == np.inf:
            at = task.default_time(stored) if stored.manifest.time else None
        yield Round(at, _sources_of_links(stored, splits, worker, limit).numpy())
        return
    times = union(*worker.group.gather(np.unique(own)))
    size = worker.group.total(len(examples)) / max(1, len(times))
    if limit is not None and len(times):
        count = int(np.clip(round(limit / size), 1, min(len(times), _MOST_LIMITED_TIMES)))
        times = times[np.linspace(len(times) - 1, 0, count).round().astype(int)]
    for time in times:
        some = examples[shared(own == time)]
        if limit is not None:
            some = some[chances(shared(node_hashes(stored)), some.nodes[some.indptr[:-1]], 0) * size < limit]
        sources, rows, destinations = true_destinations(some)
        yield Round(float(time), sources, union(pairs_of(rows, destinations)))


def popularity(stored: TargetedGraph, task: Task, recommender: Recommender) -> Tensor:
    """Each node's training edges. With times, its meetings so far, of which the recent count most."""
    labels = task.objective.labels
    counts = np.zeros(stored.manifest.size)
    for met in recommender.meetings.everything():
        if labels.has_times:
            own = recommender.are_links(met) & recommender.are_seen(met)
            weights = decayed(recommender.at - met["times"][own], labels.time_unit)
            np.add.at(counts, met["destinations"][own], weights)
        else:
            np.add.at(counts, met["destinations"][recommender.are_links(met) & (met["splits"] == TRAIN)], 1)
    return shared(counts).float()


def simple_scorers(stored: TargetedGraph, task: Task, recommender: Recommender) -> dict[str, Scorer]:
    """`history` puts a source's own destinations first, by their decayed counts, and then the popular."""
    counts = popularity(stored, task, recommender)
    shares = counts / (1 + counts.max())
    ends = (lambda nodes: torch.ones(len(nodes), 1)), (lambda nodes: shares[nodes, None])
    found = {"popularity": Scorer(*ends)}
    if task.objective.labels.has_times:
        found["history"] = Scorer(*ends, lambda _, __, inputs: 1 + recency(inputs))
    return found


class Tally:
    """Adds up one scorer's metrics over sources. `kinds_apart` also ranks repeats and new ones alone."""

    def __init__(self, task: Task, kinds_apart: bool) -> None:
        self._metric = task.metric
        self.cutoffs = sorted({cutoff_of(task.metric) or 10, task.objective.labels.top or 10, 10, 20})
        self._names = [f"{name}@{each}" for each in self.cutoffs for name in _METRICS]
        self._kinds = ["all", *["repeats", "new"] * kinds_apart]
        self._sums = torch.zeros(len(self._kinds), 1 + len(self._names), dtype=torch.float64)

    def add(self, recommender: Recommender, scorer: Scorer, context: Context, true: np.ndarray) -> None:
        again, others = recommender.best(scorer, context, self.cutoffs[-1])
        are_repeats = among(true, context.known)[0]
        kinds = [(again.merged(others, self.cutoffs[-1]), true), (again, true[are_repeats])]
        for sums, (best, own) in zip(self._sums, [*kinds, (others, true[~are_repeats])], strict=False):
            sums += self._terms(best, recommender.destinations, own)

    def _terms(self, best: Best, destinations: Tensor, true: np.ndarray) -> Tensor:
        counts = torch.bincount(shared(true >> 32), minlength=len(best.logits))
        pairs = pairs_of(np.arange(len(counts))[:, None], destinations[best.places].numpy())
        hits = shared(among(pairs.reshape(-1), true)[0]).view(pairs.shape) & (best.logits > -torch.inf)
        hits, counts = hits[counts > 0].double(), counts[counts > 0]
        ranks = torch.arange(1, self.cutoffs[-1] + 1).double()
        gains = 1 / (ranks + 1).log2()
        terms = [torch.ones_like(counts)]
        for cutoff in self.cutoffs:
            top, most = hits[:, :cutoff], counts.clamp(max=cutoff)
            width = top.shape[1]
            ndcg = top @ gains[:width] / gains.cumsum(0)[most - 1]
            terms += [top.sum(1) / counts, ndcg, (top * top.cumsum(1) / ranks[:width]).sum(1) / most]
        return torch.stack(terms).sum(1)

    def scores(self, worker: Worker) -> dict[str, Any]:
        """The means over all workers' sources. Every worker calls this."""
        found = {}
        for kind, sums in zip(self._kinds, worker.group.sum(self._sums.clone()), strict=True):
            means = (sums[1:] / sums[0]).tolist() if sums[0] else [None] * len(self._names)
            found[kind] = dict(zip(self._names, means, strict=True)) | {"sources": int(sums[0])}
        overall = found.pop("all")
        apart = {kind: {name: own[name] for name in (self._metric, "sources")} for kind, own in found.items()}
        return {"score": overall[self._metric]} | overall | apart


def contests(
    task: Task, recommender: Recommender, ranked: Round, splits: Collection[int]
) -> Iterator[tuple[Context, np.ndarray]]:
    """A round's sources in slices: what is known of them, and the true pairs."""
    for some in recommender.slices(ranked.sources):
        sources = ranked.sources[some]
        met = recommender.meetings.of(sources)
        if ranked.true is None:
            context = recommender.context(sources, met, met["splits"] < min(splits))
            are_true = np.isin(met["splits"], list(splits)) & recommender.are_links(met)
            true = union(pairs_of(met["rows"], met["destinations"])[are_true])
        else:
            context = recommender.context(sources, met, recommender.are_seen(met))
            true = ranked.true[slice(*ranked.true.searchsorted([some.start << 32, some.stop << 32]))]
            true = true - (some.start << 32)
        yield context, true if task.objective.labels.repeats else true[~among(true, context.known)[0]]
