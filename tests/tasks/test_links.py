"""What a link model's scores mean."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dist_gnn
from tests.support import graphs
from tests.support.manual import ROOT
from tests.support.runs import predicted, train
from tests.support.service import in_process

LINKS = {"task": "link_prediction"}


def test_predictions_use_every_stored_link_whatever_its_split(awkward, tmp_path):
    graph = graphs.Tables(awkward.nodes, awkward.edges[:50]).store(tmp_path / "graph").path
    train(graph, tmp_path / "run", LINKS)
    dist_gnn.update(graph, edges=awkward.edges[50:])
    trained = graphs.Tables(awkward.nodes, awkward.edges.assign(split="train")).store(tmp_path / "all").path
    ours, theirs = (
        predicted(tmp_path / "run", tmp_path / "top.parquet", top=3, graph=each).sort_values(["src", "rank"])
        for each in (graph, trained)
    )
    assert_allclose(ours.score, theirs.score, atol=1e-5)


@pytest.mark.parametrize(
    ("direction", "name"),
    [
        ("forward", "gcn"),
        pytest.param("both", "gcn", marks=pytest.mark.slow),
        pytest.param("both", "graphsage", marks=pytest.mark.slow),
    ],
)
def test_true_edges_outscore_their_reverses(direction, name, tmp_path):
    """Edges run from low ids to high ones, within groups."""
    random = np.random.default_rng(0)
    ends = np.sort(random.integers(60, size=(3000, 2)) * 5 + random.integers(5, size=(3000, 1)))
    edges = pd.DataFrame(ends[ends[:, 0] < ends[:, 1]], columns=["src", "dst"]).drop_duplicates()
    nodes = pd.DataFrame({"id": range(300), "age": np.arange(300) + random.normal(0, 5, 300)})
    nodes["group"] = (nodes.id % 5).map("g{}".format)
    dist_gnn.partition(nodes, edges[200:], tmp_path / "graph", direction=direction)
    places = [
        f"graph={tmp_path / 'graph'}",
        f"output={tmp_path / 'run'}",
        "cluster.workers=0",
        "train.epochs=60",
    ]
    dist_gnn.train(ROOT / "configs/link_prediction.yaml", *places, f"model.name={name}")
    model = dist_gnn.load(tmp_path / "run")
    true = model.predict(pairs=edges).score
    reverse = model.predict(pairs=edges.rename(columns={"src": "dst", "dst": "src"})).score
    assert min((true > reverse)[:200].mean(), (true > reverse)[200:].mean()) > 0.7  # unseen, and stored

    top = model.predict(ids=[7], top=5)
    assert_allclose(top.score, model.predict(pairs=top[["src", "dst"]]).score, atol=1e-5)
    sources, destinations = (model.predict(ids=top[end], embeddings=True) for end in ("src", "dst"))
    logits = (np.stack(sources.embedding) * np.stack(destinations.dst_embedding)).sum(1)
    assert_allclose(top.score, 1 / (1 + np.exp(-logits)), atol=1e-5)


def test_a_label_of_0_among_three_is_a_link_in_recall_too(awkward, tmp_path):
    found = []
    for first in (0, 1):
        edges = awkward.edges.assign(label=first + np.arange(len(awkward.edges)) % 3)
        graph = graphs.Tables(awkward.nodes, edges).store(tmp_path / f"graph-{first}").path
        train(graph, tmp_path / f"run-{first}", LINKS, {"train.metric": "recall@20"})
        scores = dist_gnn.evaluate(tmp_path / f"run-{first}")
        found.append([scores["score"], scores["sources"]])
    assert found[0] == pytest.approx(found[1])


@pytest.mark.parametrize("day", [9, 12])
def test_a_new_sources_edges_at_the_latest_time_count(awkward, tmp_path, day):
    edges = awkward.edges[["src", "dst"]].assign(day=np.arange(len(awkward.edges)) % 10)
    graphs.Tables(awkward.nodes, edges).store(tmp_path / "graph", edge_time_column="day")
    train(tmp_path / "graph", tmp_path / "run", LINKS)
    new = awkward.nodes[:1][["features"]].assign(id=5000)
    its_edges = pd.DataFrame({"src": 5000, "dst": awkward.nodes.id[1:4], "day": day})
    model = dist_gnn.load(tmp_path / "run")
    just_after = predicted(
        tmp_path / "run", tmp_path / "top.parquet", nodes=new, edges=its_edges, top=3, at=day + 1e-6
    )
    found = predicted(tmp_path / "run", tmp_path / "top.parquet", nodes=new, edges=its_edges, top=3)
    assert_allclose(found.score, just_after.score, atol=1e-5)
    body = {
        "nodes": [{"id": 5000, "features": new.features[0].tolist()}],
        "edges": its_edges.to_dict("records"),
        "top": 3,
    }
    served = pd.DataFrame(in_process(tmp_path / "run").post("/predict", json=body).json()["predictions"])
    assert_allclose(served.score, model.predict(new, its_edges, top=3).score, atol=1e-5)
    assert not np.allclose(served.score, model.predict(new, its_edges, top=3, at=day).score, atol=1e-4)
