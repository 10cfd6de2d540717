"""Small graphs as pandas tables."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

import dist_gnn


@dataclass(frozen=True)
class Tables:
    nodes: pd.DataFrame
    edges: pd.DataFrame
    path: Path | None = None  # of the stored graph

    def store(self, path, **options):
        dist_gnn.partition(self.nodes, self.edges, path, **options)
        return replace(self, path=path)

    def without(self, ids):
        """The rest of the graph, and these nodes with their edges."""
        leaving, touching = self.nodes.id.isin(ids), self.edges.src.isin(ids) | self.edges.dst.isin(ids)
        return (
            Tables(self.nodes[~leaving], self.edges[~touching]),
            Tables(self.nodes[leaving], self.edges[touching]),
        )


def five():
    nodes = pd.DataFrame(
        {
            "id": list("abcde"),
            "features": list(np.random.default_rng(5).normal(size=(5, 3)).astype(np.float32)),
            "label": list("xyxyx"),
            "split": ["train", "train", "val", "train", "test"],
        }
    )
    pairs = ["ab", "ad", "ae", "bc", "bd", "be", "cd", "de"]
    return Tables(nodes, pd.DataFrame(map(list, pairs), columns=["src", "dst"]))


def awkward(seed=0, count=60):
    """The first node is a hub, and the last four are isolated."""
    random = np.random.default_rng(seed)
    ids = random.permutation(1000)[:count]
    nodes = pd.DataFrame(
        {
            "id": ids,
            "features": list(random.normal(size=(count, 6)).astype(np.float32)),
            "label": random.choice(["ant", "bee", "cat"], count),
            "split": [["train", "train", "val", "train", "test", None][i % 6] for i in range(count)],
        }
    )
    pairs = {(0, other) for other in range(1, count - 15)}
    pairs |= {tuple(sorted(random.choice(count - 4, 2, replace=False))) for _ in range(count + 20)}
    ends = ids[np.array(sorted(pairs))]
    flipped = random.random(len(ends)) < 0.5
    ends[flipped] = ends[flipped, ::-1]
    weights = random.uniform(0.5, 2, len(ends)).astype(np.float32)
    features = list(random.normal(size=(len(ends), 2)).astype(np.float32))
    return Tables(
        nodes, pd.DataFrame({"src": ends[:, 0], "dst": ends[:, 1], "weight": weights, "features": features})
    )


def assignment(tables):
    """Four parts, of which the second has no training nodes."""
    nodes = tables.nodes
    others = np.resize([0, 2, 3], len(nodes))
    return pd.DataFrame({"id": nodes.id, "part": np.where(nodes.split.isin(["val", "test"]), 1, others)})


def molecules(seed=0, count=24):
    """Rings and chains of four to eight nodes, and the table of those graphs."""
    random, nodes, edges = np.random.default_rng(seed), [], []
    for graph in range(count):
        names = [f"{graph}-{place}" for place in range(random.integers(4, 9))]
        nodes += [{"id": name, "graph": f"g{graph}", "mass": random.normal(graph % 2)} for name in names]
        edges += list(zip(names, names[1:] + names[: graph % 2], strict=False))
    splits = np.resize(["train", "train", "train", "val", "test"], count)
    graphs = pd.DataFrame(
        {"id": [f"g{graph}" for graph in range(count)], "label": np.arange(count) % 2, "split": splits}
    )
    return Tables(
        pd.DataFrame(nodes).sample(frac=1, random_state=0), pd.DataFrame(edges, columns=["src", "dst"])
    ), graphs
