"""Ranking the destinations, such as products, that a source, such as a user, will interact with next.

A query with LIST_DISTINCT asks for this task.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch

from dist_gnn.errors import UserError
from dist_gnn.loader.examples.examples import Examples, KeyedExamples
from dist_gnn.loader.examples.interactions import destination_type, steps_to_destination
from dist_gnn.loader.examples.labels import relation_target
from dist_gnn.loader.examples.queries.query import DEFAULT_TOP
from dist_gnn.loader.examples.queries.splits import given_labels
from dist_gnn.loader.examples.target import Target, TargetedGraph
from dist_gnn.loader.shard.local import shared
from dist_gnn.store.manifest import Manifest
from dist_gnn.tables.schema.definition import TRAIN
from dist_gnn.tasks.nodes import NodeUnit
from dist_gnn.tasks.objectives.objective import Labels
from dist_gnn.tasks.objectives.ranking import ListRanking
from dist_gnn.tasks.recommend.task import RecommendingTask
from dist_gnn.tasks.task import labelled_rows


class Rankings(RecommendingTask):
    """An example's nodes are its source, and then the destinations of its list."""

    unit = NodeUnit()
    objective_type = ListRanking
    trains_on = "nodes"
    takes_lists = True

    def _default_metric(self, is_auto: bool) -> str:
        return f"map@{self.objective.labels.top}"

    @classmethod
    def target(cls, name: str | None, graph: Manifest) -> Target:
        """The target of a run with `labels`.

        The relation may be a link in a table of events, such as purchases.item. The sources are then the
        nodes that the table's other link points to, such as the users in purchases.user.
        """
        target = relation_target(name, graph, by_labels=False)
        relation = graph.relations[target.relation]
        if not relation.is_link:
            return target
        others = [number for number in graph.links(target.node_type) if number != target.relation]
        if len(others) != 1:
            raise UserError(
                f"{relation.src} has {len(others)} other links, so the sources are unclear. Use a `query`."
            )
        return replace(target, node_type=graph.ends(others[0])[1])

    @classmethod
    def summarise_labels(cls, stored: TargetedGraph) -> Labels:
        given, manifest, query = given_labels(stored), stored.manifest, stored.target.query
        if given is None or given.times is None or not manifest.is_timed(stored.target.relation):
            raise UserError(
                "A ranking needs events with times, and a `query` or `labels` with times. "
                "Otherwise, use task=link_prediction."
            )
        is_undirected = (
            len(steps_to_destination(stored)) == 1 and stored.target_relation.direction == "undirected"
        )
        return Labels(
            examples=int((given.splits == TRAIN).sum()),
            directed=destination_type(stored) == stored.target.node_type and not is_undirected,
            top=query.top if query else DEFAULT_TOP,
        )

    def labelled(self, keyed: KeyedExamples, splits: Collection[int]) -> Examples:
        rows = labelled_rows(keyed, splits)
        sources = keyed.examples[torch.from_numpy(rows)]
        if not len(rows):
            return sources
        lists = keyed.labels.take(rows)
        sizes = lists.value_lengths().to_numpy()
        nodes = np.insert(lists.flatten().to_numpy(), sizes.cumsum() - sizes, sources.nodes.numpy())
        return replace(Examples.ragged(shared(nodes), shared(sizes + 1)), times=sources.times)
