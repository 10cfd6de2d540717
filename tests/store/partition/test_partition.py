import numpy as np
import pandas as pd
import pytest

import dist_gnn
from tests.support import graphs, stored
from tests.support.runs import mistake


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("merge", ["max", "sum"])
def test_edges_merge_as_a_plain_loop_merges_them(tmp_path, seed, directed, merge):
    random = np.random.default_rng(seed)
    edges = pd.DataFrame(random.integers(1, 12, (150, 3)), columns=["src", "dst", "weight"])
    expected = {}
    for u, v, weight in edges.itertuples(index=False):
        for pair in [(u, v), (v, u)][: 0 if u == v else 1 if directed else 2]:
            expected[pair] = {"max": max, "sum": sum}[merge]([expected.get(pair, 0), weight])
    facts = dist_gnn.partition(
        pd.DataFrame({"id": range(14)}), edges, tmp_path, parts=3, directed=directed, merge=merge
    )
    assert stored.edges(tmp_path) == expected
    assert (facts["edges"], facts["dropped"]["self_loops"]) == (len(expected), (edges.src == edges.dst).sum())
    part = {
        key: p
        for p in range(3)
        for key in pd.read_parquet(stored.file(tmp_path, f"part-{p:05d}/nodes.parquet")).id
    }
    assert facts["edge_cut"] == pytest.approx(np.mean([part[u] != part[v] for u, v in expected]))


def test_the_graph_depends_on_neither_repeats_nor_memory(generated, tmp_path):
    nodes, edges = (pd.read_parquet(generated / f"{name}.parquet") for name in ("nodes", "edges"))
    edges = pd.concat([edges.rename(columns={"src": "dst", "dst": "src"}), *[edges] * 130])  # many buckets
    facts = dist_gnn.partition(nodes, edges, tmp_path, parts=3, memory="200MB")
    assert facts["fingerprint"] == dist_gnn.inspect(generated / "graph")["fingerprint"]


def test_parts_keep_communities_together_and_balance_bunched_training_nodes(tmp_path):
    dist_gnn.generate(8000, tmp_path, community_size=50, features=2)
    nodes = pd.read_parquet(tmp_path / "nodes.parquet")
    nodes["split"] = np.where(nodes.label == 0, "train", "test")
    facts = dist_gnn.partition(nodes, tmp_path / "edges.parquet", tmp_path / "graph", parts=4)
    assert facts["edge_cut"] < 0.13
    assert facts["balance"] < 1.05
    assert max(facts["edge_balance"], facts["training_balance"]) < 1.2


def test_given_parts_are_kept(awkward):
    given = graphs.assignment(awkward)
    for part, rows in given.groupby("part"):
        assert set(pd.read_parquet(stored.file(awkward.path, f"part-{part:05d}/nodes.parquet")).id) == set(
            rows.id
        )


def test_hashed_splits_are_60_20_20_and_survive_growth(tmp_path):
    nodes = pd.DataFrame({"id": range(4000), "label": [None, 1, 2, 3] * 1000})
    for name, rows in {"small": nodes[:1000], "large": nodes}.items():
        dist_gnn.partition(rows, pd.DataFrame({"src": [0], "dst": [1]}), tmp_path / name)
    small, large = (stored.nodes(tmp_path / name).sort_index() for name in ("small", "large"))
    assert large.split[:1000].equals(small.split)
    assert large.split.isna().equals(large.label.isna())
    assert dict(large.split.value_counts(normalize=True)) == pytest.approx(
        {"train": 0.6, "val": 0.2, "test": 0.2}, abs=0.03
    )


def test_float16_halves_the_features(tmp_path):
    tables = graphs.five().store(tmp_path / "graph", dtype="float16")
    found = np.stack(stored.nodes(tables.path).x_features.sort_index())
    assert found.dtype == np.float16
    assert (found == np.stack(tables.nodes.features).astype(np.float16)).all()
    with mistake("'a'", "float16"):
        dist_gnn.partition(
            tables.nodes.assign(features=[[1e6]] * 5), tables.edges, tmp_path / "large", dtype="float16"
        )


def test_edges_to_unknown_ids_are_dropped_on_request(tmp_path):
    tables = graphs.five()
    facts = dist_gnn.partition(tables.nodes[:4], tables.edges, tmp_path, drop_unknown=True)
    assert (facts["edges"], facts["dropped"]["unknown_ids"]) == (10, 3)


def test_cora_loads_as_its_authors_publish_it(datasets, tmp_path):
    raw = datasets / "raw/cora"
    facts = dist_gnn.partition(
        raw / "cora.content", raw / "cora.cites", tmp_path, node_header="id,...,label", edge_header="dst,src"
    )
    assert (facts["nodes"], facts["edges"], facts["features"]) == (2708, 2 * 5278, 1433)
    assert stored.nodes(tmp_path).label.nunique() == 7


def test_hashed_edge_splits_are_80_10_10_for_every_node_and_survive_growth(tmp_path):
    """A plain sum of the ends' hashes would give a node's held-out edges to two classes of neighbours."""
    edges = pd.DataFrame(
        [(hub, leaf) for hub in range(10) for leaf in range(10, 1010)], columns=["src", "dst"]
    )
    dist_gnn.partition(pd.DataFrame({"id": range(1010)}), edges, tmp_path / "small")
    grown = pd.DataFrame({"id": [*map(str, range(1010)), "new"]})
    dist_gnn.partition(grown, edges, tmp_path / "large", parts=3, directed=True)
    small, large = (stored.edges(tmp_path / name, "split") for name in ("small", "large"))
    assert all(small[int(u), int(v)] == small[int(v), int(u)] == split for (u, v), split in large.items())
    by_hub = np.array([small[pair] for pair in edges.itertuples(index=False)]).reshape(10, 1000)
    for name, share in {"train": 0.8, "val": 0.1, "test": 0.1}.items():
        assert (by_hub == name).mean(axis=1) == pytest.approx([share] * 10, abs=0.04)
    assert np.abs(np.corrcoef(by_hub == "test") - np.eye(10)).max() < 0.11


def test_long_ids_fit_the_least_memory(tmp_path):
    ids = [f"{'x' * 990}{number}" for number in range(120_000)]
    edges = pd.DataFrame({"src": ids[:1000], "dst": ids[1:1001]})
    assert dist_gnn.partition(pd.DataFrame({"id": ids}), edges, tmp_path, memory="200MB")["edges"] == 2000
