"""What an `Inference` does for recommendations: the top K, full rankings, and pairs' histories.

Only `Inference.recommending` imports this, so other tasks never load it.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from itertools import chain

import pyarrow as pa
import torch
from torch import Tensor

from dist_gnn.kernels.sampling.neighbours import ALL
from dist_gnn.loader.clock import moment
from dist_gnn.loader.examples.examples import Examples, KeyedExamples
from dist_gnn.loader.examples.interactions import NewEdges, destination_type, steps_to_destination
from dist_gnn.loader.overlay import Additions
from dist_gnn.loader.shard.local import shared
from dist_gnn.models.base import NodeOutputs
from dist_gnn.prediction.batches import MAX_EDGES, FromBatches, Outputs, try_batches
from dist_gnn.prediction.inference import Inference
from dist_gnn.store.indexes.keys import nodes_by_key
from dist_gnn.tasks.pairs import PairTask
from dist_gnn.tasks.recommend.scores import FullRanking
from dist_gnn.tasks.recommend.top_k import Recommender, Scorer
from dist_gnn.tasks.recommend.vector_index import VectorIndex

_MOST_HELD_VALUES = 1 << 26  # limits the outputs from mini-batches, because they stay in memory


class _Patched:
    """The outputs of a pass over the stored graph, except for the nodes that a request's rows reach."""

    def __init__(self, stored: Outputs, reached: FromBatches) -> None:
        self._stored = stored
        self._reached = reached

    def outputs_of(self, nodes: Tensor, times: Tensor | None = None) -> NodeOutputs:
        is_reached = torch.isin(nodes, self._reached.nodes)
        outputs = self._stored.outputs_of(torch.where(is_reached, 0, nodes)).outputs
        outputs[is_reached.to(outputs.device)] = self._reached.outputs_of(nodes[is_reached]).outputs
        return NodeOutputs(outputs, outputs[:, :0])


class Recommending:
    def __init__(self, inference: Inference) -> None:
        assert isinstance(inference.network.task, PairTask)
        self._inference = inference
        self._task = inference.network.task
        self._stored = inference.hosted.shard_spec.stored

    def new_edges(self) -> NewEdges | None:
        """The request's edges that lead from sources to destinations."""
        if self._inference.additions is None:
            return None
        added = self._inference.additions.edges
        destinations, edge_types = added.ends()
        columns = {"src": added.sources, "dst": destinations}
        if added.times is not None:
            columns["times"] = added.times
        by_relation = {}
        for step in steps_to_destination(self._stored):
            are_wanted = edge_types == self._stored.manifest.metagraph.edge_types_of(step.relation)[0]
            by_relation[step.relation] = {
                name: values[are_wanted].numpy() for name, values in columns.items()
            }
        return by_relation

    def with_history(self, examples: Examples) -> Examples:
        """The examples with the inputs of the pair head, from the stored graph and the request's edges."""
        return self._task.with_history(self._stored, examples, self.new_edges())

    def endpoint_outputs(self, time: float | None) -> AbstractContextManager[Outputs]:
        """The outputs of all sources and destinations at one time. Every worker calls this.

        Mini-batches may replace a whole pass if most nodes are of other types, such as events.
        """
        inference, stored = self._inference, self._stored
        node_types = {stored.target.node_type, destination_type(stored)}
        count = sum(stored.manifest.nodes_by_type[node_type] for node_type in node_types)
        times = None if time is None else moment(time)[None]
        if 4 * count > stored.manifest.size or count * self._task.width > _MOST_HELD_VALUES:
            return inference.computed(None, times)
        nodes = [shared(nodes_by_key(stored, node_type)).int() for node_type in node_types]
        nodes.append(torch.arange(stored.manifest.size, inference.graph.size, dtype=torch.int32))
        return replace(inference, is_bounded=False).computed(torch.cat(nodes), times)

    def _reached_destinations(self, additions: Additions) -> Tensor | None:
        """The destinations whose outputs the new edges change. None if it takes a whole pass to find them."""
        if self._stored.manifest.directed:  # a shard knows only where messages come from
            return None
        if additions.revisions or additions.hidden:
            return None
        graph, model = self._inference.graph, self._inference.network.model
        # The first hop crosses the new edges themselves, so it changes only their ends.
        further_hops = model.hops - 1
        # But the ends' degrees and windows change too, and their neighbours read those in the first hop.
        if model.reads_degrees or any(reach != "node" for reach in self._inference.hosted.extras_read):
            further_hops += 1
        if "two hops" in self._inference.hosted.extras_read:
            further_hops += 1
        nodes = additions.edges.ends()[0].int().unique()
        for _ in range(further_hops):
            if graph.draws_over(MAX_EDGES, nodes, ALL):
                return None
            nodes = torch.cat([nodes, graph.neighbours(nodes, ALL).sources]).unique()
        return nodes[graph.types(nodes) == destination_type(self._stored)]

    def _from_kept_pass(self, sources: Tensor | None, time: float | None) -> Outputs | None:
        """The outputs of these sources and all destinations, from a cached pass, or None if none fits."""
        inference = self._inference
        if inference.passes is None or sources is None or not len(sources):
            return None
        if not inference.additions:
            return inference.passes.at(time)
        reached = self._reached_destinations(inference.additions)
        if reached is None:
            return None
        changed = try_batches(
            inference.batched_at(time), inference.hosted, torch.cat([sources, reached]).unique()
        )
        return None if changed is None else _Patched(inference.passes.at(time), changed)

    def _scorer(self, outputs: Outputs) -> Scorer:
        def vectors(nodes: Tensor) -> Tensor:
            return outputs.outputs_of(nodes).outputs

        return Scorer(lambda nodes: self._task.as_source(vectors(nodes)), vectors, self._task.pair_head)

    def recommender(self, time: float | None) -> Recommender:
        return Recommender(self._stored, self._task, time)

    def index(self, outputs: Outputs, time: float | None) -> VectorIndex:
        """An index of the destinations that exist at that time, for --approximate."""
        return self.recommender(time).index(self._scorer(outputs))

    @contextmanager
    def top(
        self,
        chunks: Iterable[KeyedExamples],
        sources: Tensor | None,
        time: float | None,
        count: int,
        is_approximate: bool,
    ) -> Iterator[Iterator[pa.Table]]:
        """Tables of the best `count` destinations for the sources in `chunks`. Every worker calls this.

        `sources` has the chunks' nodes, or is None if the chunks may hold any stored node.
        """
        passes = self._inference.passes
        kept = self._from_kept_pass(sources, time)
        with self.endpoint_outputs(time) if kept is None else nullcontext(kept) as outputs:
            index = None
            if is_approximate:
                index = passes.index(time) if passes else self.index(outputs, time)
            recommender, scorer, new = self.recommender(time), self._scorer(outputs), self.new_edges()
            yield chain.from_iterable(
                recommender.tables(chunk, scorer, count, new, index) for chunk in chunks
            )

    def outputs_for_scoring(self, examples: Examples) -> AbstractContextManager[Outputs]:
        """The outputs that `scorer_at` and these examples need. Every worker calls this."""
        if self._task.objective.labels.has_times:  # `scorer_at` computes its vectors anew for each time
            return nullcontext(self._inference.in_batches(self._inference.batched))
        return self._inference.computed(None, examples.times)

    @contextmanager
    def scorer_at(self, outputs: Outputs, time: float | None) -> Iterator[Scorer]:
        """The network as of that time. `outputs` come from `outputs_for_scoring`."""
        if self._task.objective.labels.has_times:
            with self.endpoint_outputs(time) as outputs_then:
                yield self._scorer(outputs_then)
        else:
            yield self._scorer(outputs)

    def full_ranking(
        self, examples: Examples, splits: Collection[int], most_sources: int | None
    ) -> FullRanking:
        worker = self._inference.hosted.worker
        return FullRanking(self._stored, self._task, worker, examples, splits, most_sources)
