"""A synthetic graph with communities and skewed degrees, written as a stream."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dist_gnn.files import Location
from dist_gnn.tables.cells.values import list_array
from dist_gnn.tables.schema.definition import SPLITS

_INSIDE = 0.9  # the share of edges that stay in their community
_SIGNAL = 1.5  # the norm of a class's mean features; each feature's noise has a deviation of 1


@dataclass(frozen=True)
class Recipe:
    nodes: int
    edges: int
    features: int
    classes: int
    community_size: int
    train_fraction: float
    new_nodes: int
    seed: int


class _Graph:
    """Nodes are places on a line, which is cut into communities. The nodes' ids are shuffled."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.random = np.random.default_rng(recipe.seed)
        self.size = max(1, min(recipe.community_size, recipe.nodes // recipe.classes))
        self.ids = self.random.permutation(np.arange(recipe.nodes, dtype=np.int32))
        self.mass = np.concatenate([[0], np.cumsum(self.random.lognormal(0, 1, recipe.nodes))])
        centres = self.random.standard_normal((recipe.classes, recipe.features), np.float32)
        self.centres = _SIGNAL * centres / np.linalg.norm(centres, axis=1, keepdims=True)

    def draw(self, low: np.ndarray | float, high: np.ndarray | float, count: int) -> np.ndarray:
        """Draws places in proportion to their random weights, between two values of the cumulative `mass`."""
        points = self.random.uniform(low, high, count)
        order = np.argsort(points)  # sorted look-ups stay in the cache
        places = np.empty(count, np.int64)
        places[order] = np.searchsorted(self.mass, points[order], "right") - 1
        return np.minimum(places, self.recipe.nodes - 1)

    def partners(self, places: np.ndarray) -> np.ndarray:
        """The id of a random neighbour for each place, most often from the same community."""
        inside = self.random.random(len(places)) < _INSIDE
        first = places // self.size * self.size
        low = self.mass[first]
        high = self.mass[np.minimum(first + self.size, self.recipe.nodes)]
        partners = self.draw(np.where(inside, low, 0), np.where(inside, high, self.mass[-1]), len(places))
        return self.ids[partners].astype(np.int64)

    def rows(self, ids: np.ndarray, places: np.ndarray) -> pa.Table:
        labels = places // self.size % self.recipe.classes
        noise = self.random.standard_normal((len(ids), self.recipe.features), np.float32)
        return pa.table({"id": ids, "features": list_array(noise + self.centres[labels]), "label": labels})

    def node_rows(self) -> Iterator[pa.Table]:
        places = np.argsort(self.ids).astype(np.int32)
        train = self.recipe.train_fraction
        val = min(train / 3, (1 - train) / 2)
        step = max(1, (4 << 20) // self.recipe.features)
        for start in range(0, self.recipe.nodes, step):
            chosen = places[start : start + step].astype(np.int64)
            codes = np.searchsorted([train, train + val, train + 2 * val], self.random.random(len(chosen)))
            rows = self.rows(np.arange(start, start + len(chosen)), chosen)
            yield rows.append_column("split", pa.array([*SPLITS, None]).take(codes))

    def edge_rows(self) -> Iterator[pa.Table]:
        for start in range(0, max(1, self.recipe.edges), 1 << 20):
            places = self.draw(0, self.mass[-1], min(1 << 20, self.recipe.edges - start))
            yield pa.table({"src": self.ids[places].astype(np.int64), "dst": self.partners(places)})


def _write(file: Location, tables: Iterator[pa.Table]) -> None:
    first = next(tables)
    with file.writing() as draft, pq.ParquetWriter(draft, first.schema, use_dictionary=["split"]) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def generate_tables(recipe: Recipe, out: Location) -> None:
    """Write a synthetic graph's tables, and those of its new nodes if the recipe has any."""
    graph = _Graph(recipe)
    _write(out / "nodes.parquet", graph.node_rows())
    _write(out / "edges.parquet", graph.edge_rows())
    if recipe.new_nodes:
        ids = recipe.nodes + np.arange(recipe.new_nodes)
        places = graph.random.integers(recipe.nodes, size=recipe.new_nodes)
        degree = max(1, recipe.edges // recipe.nodes)
        edges = pa.table({"src": ids.repeat(degree), "dst": graph.partners(places.repeat(degree))})
        _write(out / "new_nodes.parquet", iter([graph.rows(ids, places)]))
        _write(out / "new_edges.parquet", iter([edges]))
