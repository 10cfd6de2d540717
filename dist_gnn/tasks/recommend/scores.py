"""The metrics that rank all destinations: recall@K, ndcg@K and map@K."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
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
from dist_gnn.loader.worker import Group, Worker
from dist_gnn.store.indexes.node_arrays import node_hashes
from dist_gnn.store.sorted_arrays import NONE, among, union
from dist_gnn.tasks.metrics.intervals import MODEL, Estimate, estimated
from dist_gnn.tasks.metrics.metric import SHARE
from dist_gnn.tasks.objectives.ranking import cutoff_of
from dist_gnn.tasks.recommend.baselines import baseline_scorers
from dist_gnn.tasks.recommend.packed import packed, source_rows, within
from dist_gnn.tasks.recommend.sampler import sources_and_pairs
from dist_gnn.tasks.recommend.top_k import Best, KnownPairs, Recommender, Scorer
from dist_gnn.tasks.task import Task

_METRICS = ("recall", "ndcg", "map")
_MOST_SAMPLED_TIMES = 4  # few, because all destinations' vectors are computed anew for each time


@dataclass(frozen=True)
class _Round:
    """One worker's sources that are ranked at one time."""

    at: float | None
    sources: np.ndarray
    true: np.ndarray | None = None  # packed and sorted; None stands for the sources' links in the splits


class _Totals:
    """Adds up one scorer's metrics over sources."""

    def __init__(self, task: Task, separates_repeats: bool) -> None:
        """With `separates_repeats`, repeated and new destinations are also ranked apart from each other."""
        self._metric = task.metric
        self._cutoffs = sorted({cutoff_of(task.metric) or 10, task.objective.labels.top or 10, 10, 20})
        self._names = [f"{name}@{cutoff}" for cutoff in self._cutoffs for name in _METRICS]
        self._kinds = ["all", "repeats", "new"] if separates_repeats else ["all"]
        self._sums = torch.zeros(len(self._kinds), 1 + len(self._names), dtype=torch.float64)
        self._sources = [NONE]  # those that have a true pair
        self._values = [torch.empty(0).double()]  # the run's metric for each of them

    def add(
        self,
        recommender: Recommender,
        scorer: Scorer,
        sources: np.ndarray,
        known: KnownPairs,
        true: np.ndarray,
    ) -> None:
        """Ranks all destinations for some sources, and judges the rankings by the `true` packed pairs."""
        count = self._cutoffs[-1]
        repeats, new = recommender.best(scorer, known, count)
        are_repeats, _ = among(true, known.pairs)
        by_kind = {
            "all": (repeats.merged(new, count), true),
            "repeats": (repeats, true[are_repeats]),
            "new": (new, true[~are_repeats]),
        }
        terms = [self._terms(*by_kind[kind], recommender.destinations) for kind in self._kinds]
        self._sums += torch.stack([by_source.sum(1) for by_source in terms])
        self._sources.append(sources[np.unique(source_rows(true))])
        self._values.append(terms[0][1 + self._names.index(self._metric)].clone())

    def _terms(self, best: Best, true: np.ndarray, destinations: Tensor) -> Tensor:
        """A column for each source that has a true pair: a 1, and then each metric."""
        counts = torch.bincount(shared(source_rows(true)), minlength=len(best.logits))
        pairs = packed(np.arange(len(counts))[:, None], destinations[best.places].numpy())
        hits = shared(among(pairs.reshape(-1), true)[0]).view(pairs.shape) & (best.logits > -torch.inf)
        hits, counts = hits[counts > 0].double(), counts[counts > 0]
        ranks = torch.arange(1, self._cutoffs[-1] + 1).double()
        gains = 1 / (ranks + 1).log2()
        terms = [torch.ones_like(counts)]
        for cutoff in self._cutoffs:
            top, most_hits = hits[:, :cutoff], counts.clamp(max=cutoff)
            width = top.shape[1]
            recall = top.sum(1) / counts
            ndcg = top @ gains[:width] / gains.cumsum(0)[most_hits - 1]
            average_precision = (top * top.cumsum(1) / ranks[:width]).sum(1) / most_hits
            terms += [recall, ndcg, average_precision]
        return torch.stack(terms)

    def means(self, group: Group) -> dict[str, Any]:
        """The means over all workers' sources. Every worker calls this."""
        scores: dict[str, Any] = {}
        for kind, sums in zip(self._kinds, group.sum(self._sums.clone()), strict=True):
            sources = int(sums[0])
            values = (sums[1:] / sources).tolist() if sources else [None] * len(self._names)
            means = dict(zip(self._names, values, strict=True))
            if kind == "all":
                scores |= {"score": means[self._metric], **means, "sources": sources}
            else:
                scores[kind] = {self._metric: means[self._metric], "sources": sources}
        return scores

    def estimate(self, stored: TargetedGraph, group: Group) -> Estimate:
        """The run's metric with its variation among the sources. Every worker calls this."""
        entities = shared(node_hashes(stored)[np.concatenate(self._sources)])
        score, values = self.means(group)["score"], torch.cat(self._values)
        return estimated(score, SHARE, entities, [values], lambda drawn: float(drawn.mean()), group)


@dataclass(frozen=True)
class FullRanking:
    """Judges a scorer by ranking all destinations for the sources of some splits."""

    stored: TargetedGraph
    task: Task
    worker: Worker
    examples: Examples  # this worker's share of the splits
    splits: Collection[int]
    most_sources: int | None = None  # if given, a sample of about this many sources is ranked

    def _are_sampled(self, sources: Tensor, total_sources: float) -> Tensor:
        """A mask that keeps about `most_sources` of `total_sources`, by the hashes of the sources' keys."""
        assert self.most_sources is not None
        return chances(shared(node_hashes(self.stored)), sources, 0) * total_sources < self.most_sources

    def _link_sources(self) -> np.ndarray:
        """This worker's share of the sources that have edges in the splits."""
        stored, worker = self.stored, self.worker
        nodes = worker.share(stored.manifest.size)

        def read() -> np.ndarray:
            chunks = [NONE]
            for rows, splits in split_edges(stored, [], nodes, stored.target_edge_type):
                chunks.append(union(rows["src"].to_numpy()[np.isin(splits, list(self.splits))]))
            return union(*chunks)

        key = ("sources", stored.target.relation, stored.target.split_times, tuple(self.splits), nodes)
        by_worker = worker.group.gather(stored.remembered(key, read))
        sources = torch.from_numpy(np.unique(np.concatenate(by_worker))).int()
        if self.most_sources is not None:
            sources = sources[self._are_sampled(sources, len(sources))]
        share = worker.share(len(sources))
        return sources[share.start : share.stop].numpy()

    def _link_round(self, example_times: np.ndarray) -> _Round:
        """Links are ranked once, at the start of their split, so that the model sees none of them."""
        at = min(self.worker.group.gather(example_times.min(initial=np.inf)))
        if not self.task.objective.labels.has_times or at == np.inf:
            at = self.task.default_time(self.stored) if self.stored.manifest.time else None
        return _Round(at, self._link_sources())

    def _list_rounds(self, example_times: np.ndarray) -> Iterator[_Round]:
        """Lists are ranked at each of their times, or at a few times if the sources are sampled."""
        group = self.worker.group
        times = union(*group.gather(np.unique(example_times)))
        sources_per_time = group.total(len(self.examples)) / max(1, len(times))
        if self.most_sources is not None and len(times):
            most_times = min(len(times), _MOST_SAMPLED_TIMES)
            count = int(np.clip(round(self.most_sources / sources_per_time), 1, most_times))
            times = times[np.linspace(len(times) - 1, 0, count).round().astype(int)]
        for time in times:
            examples = self.examples[shared(example_times == time)]
            if self.most_sources is not None:
                examples = examples[self._are_sampled(examples.nodes[examples.indptr[:-1]], sources_per_time)]
            sources, true = sources_and_pairs(examples)
            yield _Round(float(time), sources, union(true))

    def _rounds(self) -> Iterator[_Round]:
        times = np.empty(0) if self.examples.times is None else self.examples.times.numpy()
        if self.task.takes_lists:
            yield from self._list_rounds(times)
        else:
            yield self._link_round(times)

    def _slices(
        self, recommender: Recommender, ranked: _Round
    ) -> Iterator[tuple[np.ndarray, KnownPairs, np.ndarray]]:
        """For each slice of a round: its sources, the pairs that are known, and the true pairs to find."""
        for rows in recommender.slices(ranked.sources):
            sources = ranked.sources[rows]
            if ranked.true is None:
                interactions = recommender.history.read(sources)
                are_known = interactions["splits"] < min(self.splits)
                are_true = np.isin(interactions["splits"], list(self.splits)) & interactions["are_links"]
                true = union(packed(interactions["rows"], interactions["destinations"])[are_true])
            else:
                interactions = recommender.interactions(sources)
                are_known = recommender.are_seen(interactions)
                true = within(ranked.true, rows)
            known = recommender.known_pairs(sources, interactions, are_known)
            if not self.task.objective.labels.repeats:
                true = true[~among(true, known.pairs)[0]]
            yield sources, known, true

    def scores(
        self,
        scorer_at: Callable[[float | None], AbstractContextManager[Scorer]],
        brief: bool,
        baselines: bool,
        estimates: bool,
    ) -> dict[str, Any]:
        """The metrics over all workers' sources. Every worker calls this.

        `scorer_at` gives the model as of a time. `brief` leaves out the scores of repeats and new pairs.
        `baselines` adds the scores of `baseline_scorers`, which share the reading of the histories.
        `estimates` adds an `Estimate` for the model and for each of those.
        """
        labels, group = self.task.objective.labels, self.worker.group
        totals = _Totals(self.task, separates_repeats=labels.repeats and not brief)
        baseline_totals = defaultdict[str, _Totals](lambda: _Totals(self.task, separates_repeats=False))
        for ranked in self._rounds():
            recommender = Recommender(self.stored, self.task, ranked.at)
            others = baseline_scorers(self.stored, labels, recommender) if baselines else {}
            with scorer_at(ranked.at) as scorer:
                for sources, known, true in self._slices(recommender, ranked):
                    totals.add(recommender, scorer, sources, known, true)
                    for name, other in others.items():
                        baseline_totals[name].add(recommender, other, sources, known, true)
        scores = totals.means(group)
        if baselines:
            scores["baselines"] = {name: sums.means(group)["score"] for name, sums in baseline_totals.items()}
        if estimates:
            by_name = {MODEL: totals, **baseline_totals}
            scores["estimates"] = {name: sums.estimate(self.stored, group) for name, sums in by_name.items()}
        return scores
