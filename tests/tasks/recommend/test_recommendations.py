import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import dist_gnn
from dist_gnn.files.scratch import Scratch
from dist_gnn.loader.inputs.ids import row_columns
from dist_gnn.loader.worker import Worker
from dist_gnn.models.embeddings import IdEmbeddings
from dist_gnn.tasks.recommend import top_k as recommend
from dist_gnn.training.row_adam import RowAdam
from tests.support.runs import mistake, predicted, train
from tests.support.service import in_process

SETTINGS = {"task": "link_prediction", "train.link_loss": "ranking", "train.negatives": 4}
SETTINGS |= {"model.embeddings": True, "model.embedding_width": 4, "train.metric": "recall@5"}


@pytest.fixture(scope="module")
def rated(tmp_path_factory):
    """The ratings, a run on them, and every pair with its score and split."""
    folder = tmp_path_factory.mktemp("rated")
    random = np.random.default_rng(0)
    users = pd.DataFrame({"id": range(30), "age": random.normal(size=30)})
    items = pd.DataFrame({"id": [f"i{n}" for n in range(25)], "price": random.normal(size=25)})
    pairs = pd.merge(users.id.rename("src"), items.id.rename("dst"), how="cross")
    edges = pairs.sample(300, random_state=0).assign(split=np.resize(["train"] * 3 + ["val", "test"], 300))
    schema = {
        "nodes": {"user": {"table": users}, "item": {"table": items}},
        "edges": {"rated": {"table": edges, "src": "user", "dst": "item"}},
    }
    dist_gnn.partition(schema=schema, out=folder / "graph", parts=3)
    train(folder / "graph", folder / "run", SETTINGS)
    scored = dist_gnn.load(folder / "run").predict(pairs=pairs).merge(edges, how="left")
    return edges, folder / "run", scored.sort_values(["src", "score"], ascending=[True, False])


def recall_and_ndcg(scored, count):
    found = []
    for _, own in scored[~scored.split.isin(["train", "val"])].groupby("src"):
        hits = (own.split == "test").to_numpy(bool, na_value=False)
        gains = 1 / np.log2(np.arange(len(hits)) + 2)
        if hits.any():
            ideal = gains[: min(count, hits.sum())].sum()
            found.append((hits[:count].sum() / hits.sum(), (hits * gains)[:count].sum() / ideal))
    return np.mean(found, 0)


@pytest.mark.parametrize("count", [3, 100])
def test_the_top_are_the_best_pairs_without_an_edge(rated, count, tmp_path, monkeypatch):
    _, run, scored = rated
    monkeypatch.setattr(recommend, "_MOST_DESTINATIONS", 7)
    expected = scored[scored.split.isna()].groupby("src").head(count).reset_index(drop=True)
    found = predicted(run, tmp_path / "top.parquet", top=count).sort_values(
        ["src", "rank"], ignore_index=True
    )
    pd.testing.assert_frame_equal(found.drop(columns="rank"), expected.drop(columns="split"), atol=1e-5)
    assert list(found["rank"]) == list(found.groupby("src").cumcount() + 1)


def test_metrics_rank_all_destinations_but_earlier_splits(rated, tmp_path):
    edges, run, scored = rated
    graph = shutil.copytree(run.parent / "graph", tmp_path / "graph")
    dist_gnn.update(graph, remove_edges=edges[edges.split != "train"])  # scoring sees only the training edges
    scored = dist_gnn.load(run, graph=graph).predict(pairs=scored[["src", "dst"]]).merge(edges, how="left")
    scored = scored.sort_values(["src", "score"], ascending=[True, False])
    scores = dist_gnn.evaluate(run, baselines=True)
    assert [scores["score"], scores["ndcg@5"]] == pytest.approx(recall_and_ndcg(scored, 5))
    assert dist_gnn.inspect(run)["test"] == pytest.approx(scores["score"])
    counts = scored.dst.map(scored[scored.split == "train"].dst.value_counts()).fillna(0)
    bounds = [
        recall_and_ndcg(scored.assign(n=counts + tie * (scored.split == "test")).sort_values("n")[::-1], 5)[0]
        for tie in (-0.5, 0.5)
    ]
    assert bounds[0] <= scores["baselines"]["popularity"] <= bounds[1]


def test_machines_recommend_and_score_as_one_process(rated, on_machines, tmp_path):
    run = rated[1]
    alone = predicted(run, tmp_path / "alone.parquet", top=4)
    score = dist_gnn.evaluate(run)["score"]
    with on_machines(2, 1):
        pd.testing.assert_frame_equal(
            predicted(run, tmp_path / "spread.parquet", top=4, workers=3), alone, atol=1e-5
        )
        assert dist_gnn.evaluate(run, workers=3)["score"] == pytest.approx(score)


def test_http_recommends_for_stored_and_new_sources(rated, tmp_path):
    run = rated[1]
    client = in_process(run)
    answer = client.post("/predict", json={"ids": [4, 2], "top": 3}).json()["predictions"]
    expected = predicted(run, tmp_path / "top.parquet", ids=[4, 2], top=3)
    pd.testing.assert_frame_equal(pd.DataFrame(answer), expected, atol=1e-5)
    new = {"nodes": [{"id": 99, "age": 0.5}], "edges": [{"src": 99, "dst": "i3"}], "top": 100}
    answer = client.post("/predict", json=new).json()["predictions"]
    assert {row["dst"] for row in answer} == {f"i{n}" for n in range(25)} - {"i3"}
    assert client.post("/predict", json={"ids": [4], "top": 0}).status_code == 422


def test_the_embeddings_of_link_prediction_give_its_scores(awkward, trained, tmp_path):
    train(awkward.path, tmp_path / "run", {"task": "link_prediction"})
    vectors = predicted(tmp_path / "run", tmp_path / "z.parquet", embeddings=True).set_index("id").embedding
    top = predicted(tmp_path / "run", tmp_path / "top.parquet", top=2)
    logits = (np.stack(vectors[top.src]) * np.stack(vectors[top.dst])).sum(1)
    np.testing.assert_allclose(top.score, 1 / (1 + np.exp(-logits)), atol=1e-5)
    pairs = {frozenset(pair) for pair in zip(top.src, top.dst, strict=True)}
    assert min(map(len, pairs)) == 2
    assert pairs.isdisjoint(map(frozenset, zip(awkward.edges.src, awkward.edges.dst, strict=True)))
    with mistake("--top", "link_prediction"):
        dist_gnn.predict(trained, tmp_path / "no.csv", top=2)


def test_the_average_of_id_vectors_is_that_of_all_steps():
    embeddings = IdEmbeddings([6], 2)
    optimizer = RowAdam(embeddings, 0, Worker(Scratch(), torch.device("cpu")).group, averages=True)
    expected = embeddings.vectors.clone()
    for step, decay in enumerate([0, 0.3, 0.5, 0.9, 0.9, 0.9, 0.9]):
        embeddings(row_columns(torch.tensor([1 + step % 2, 1 + step % 5])), 0).square().sum().backward()
        optimizer.step(*optimizer.summed_gradients(), 0.1, decay)
        expected.lerp_(embeddings.vectors, 1 - decay)
    assert not torch.allclose(expected, embeddings.vectors, atol=0.01)
    torch.testing.assert_close(optimizer.average(), expected)


def test_an_index_finds_nearly_the_exact_top_with_exact_scores(tmp_path):
    random = np.random.default_rng(0)
    nodes = {
        name: {"table": pd.DataFrame({"id": range(count), "features": list(random.normal(size=(count, 16)))})}
        for name, count in {"user": 20, "item": 5000}.items()
    }
    edges = pd.DataFrame({"src": random.integers(20, size=400), "dst": random.integers(5000, size=400)})
    schema = {"nodes": nodes, "edges": {"rated": {"table": edges, "src": "user", "dst": "item"}}}
    dist_gnn.partition(schema=schema, out=tmp_path / "graph")
    train(tmp_path / "graph", run := tmp_path / "run", SETTINGS | {"model.hidden": 16, "train.epochs": 1})
    exact = predicted(run, tmp_path / "exact.parquet", top=10)
    found = predicted(run, tmp_path / "found.parquet", top=10, approximate=True)
    both = exact.merge(found, on=["src", "dst"])
    assert len(found) == 200 and len(both) >= 190 and found.merge(edges).empty
    np.testing.assert_allclose(both.score_x, both.score_y, atol=1e-5)
    answer = in_process(run).post("/predict", json={"ids": [7], "top": 10, "approximate": True}).json()
    assert [row["dst"] for row in answer["predictions"]] == list(found[found.src == 7].dst)
    with mistake("--approximate", "--top"):
        dist_gnn.load(run).predict(pairs=edges, approximate=True)
