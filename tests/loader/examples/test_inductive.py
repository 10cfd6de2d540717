"""`train.inductive`: what training sees, what is scored, and what the run says of it."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dist_gnn
from tests.support import graphs
from tests.support.runs import EXACTLY, losses, train


@pytest.fixture(scope="module")
def sparse(generated):
    """A tenth of the nodes are for training."""
    nodes, edges = (pd.read_parquet(generated / f"{name}.parquet") for name in ("nodes", "edges"))
    splits = np.random.default_rng(0).choice(["train", "val", "test"], len(nodes), p=[0.1, 0.1, 0.8])
    return graphs.Tables(nodes.assign(split=splits), edges)


def scored_ids(tables):
    """The held-out nodes with the lowest hashes, up to a fifth of the graph."""
    held_out = tables.nodes[tables.nodes.split != "train"]
    hashes = pd.util.hash_array(held_out.id.to_numpy()).view(np.int64)
    return held_out.id.iloc[hashes.argsort()[: len(tables.nodes) // 5]]


@pytest.mark.parametrize("given_apart", [False, True])
def test_auto_equals_holding_out_a_fifth_and_leaving_the_others_unlabelled(sparse, tmp_path, given_apart):
    is_kept = sparse.nodes.id.isin(scored_ids(sparse)) | (sparse.nodes.split == "train")
    by_hand = sparse.nodes.assign(
        split=sparse.nodes.split.where(is_kept), label=sparse.nodes.label.astype("Int64").where(is_kept)
    )
    graphs.Tables(by_hand, sparse.edges).store(tmp_path / "by-hand", parts=1)
    expected = train(tmp_path / "by-hand", tmp_path / "expected", EXACTLY, {"train.inductive": True})
    sparse.nodes[["id", "label", "split"]].to_csv(tmp_path / "labels.csv", index=False)
    labels = {"labels": str(tmp_path / "labels.csv")} if given_apart else {}
    result = train(sparse.store(tmp_path / "graph", parts=3).path, tmp_path / "run", EXACTLY, labels)
    assert_allclose([*losses(result), result["test"]], [*losses(expected), expected["test"]], atol=1e-4)
    assert result["scored"] == by_hand.split.value_counts().drop("train").to_dict() == expected["scored"]
    assert (result["hidden"].split()[0], expected["hidden"], result["warnings"]) == (
        "some",
        "all held-out nodes",
        [],
    )
    scores = dist_gnn.evaluate(tmp_path / "run")
    assert (scores["count"], scores["score"]) == (result["scored"]["test"], pytest.approx(result["test"]))
    assert dist_gnn.predict(tmp_path / "run", tmp_path / "all.parquet") == 3000
    assert (
        len(train(tmp_path / "graph", tmp_path / "run", EXACTLY, labels, {"train.epochs": 5})["epochs"]) == 5
    )


def test_auto_is_true_where_enough_edges_are_left(awkward, tmp_path):
    auto, true = (
        train(awkward.path, tmp_path / str(each), {"train.inductive": each}) for each in ("auto", True)
    )
    assert (list(losses(auto)), auto["scored"]) == (list(losses(true)), {"val": 10, "test": 10})


def test_train_its_result_and_the_report_say_what_inspect_warns_of(sparse, tmp_path, caplog):
    nodes = sparse.nodes.drop(columns="features").assign(fee=sparse.nodes.label * 2.5)
    graphs.Tables(nodes, sparse.edges).store(tmp_path / "graph")
    result = train(tmp_path / "graph", tmp_path / "run", {"train.inductive": True})
    dist_gnn.report(tmp_path / "run", out=tmp_path / "report.html")
    for text in (caplog.text, str(result["warnings"]), (tmp_path / "report.html").read_text()):
        assert "gives the label away" in text
        assert "Inductive training sees only 10." in text


def with_events(tables, events, path):
    schema = {
        "nodes": {
            "user": {"table": tables.nodes},
            "event": {"table": events, "time": "day", "links": {"user": "user"}},
        },
        "edges": {"follows": {"table": tables.edges, "src": "user", "dst": "user", "time": "day"}},
    }
    dist_gnn.partition(schema=schema, out=path, parts=2)
    return path


@pytest.mark.parametrize("model", ["graphsage", "gcn"])
@pytest.mark.parametrize("gpus", [0, pytest.param(1, marks=pytest.mark.gpu)])
def test_a_side_table_with_times_leaves_training_inductive(awkward, tmp_path, model, gpus):
    nodes, edges = awkward.nodes, awkward.edges.assign(day=np.arange(len(awkward.edges)) % 7)
    events = pd.DataFrame({"id": range(5), "day": range(5), "user": nodes.id[:5]})
    is_held_out = nodes.split.isin(["val", "test"])
    touches = edges.src.isin(nodes.id[is_held_out]) | edges.dst.isin(nodes.id[is_held_out])
    scrambled = graphs.Tables(
        nodes.assign(
            features=[
                row * (-9 if held else 1) for row, held in zip(nodes.features, is_held_out, strict=True)
            ]
        ),
        pd.concat([edges[~touches], edges[touches][::2].assign(day=99)]),
    )
    settings = EXACTLY | {"model.name": model, "train.inductive": True, "cluster.gpus": gpus}
    plain, other = (
        train(with_events(tables, events, tmp_path / f"graph-{name}"), tmp_path / name, settings)
        for name, tables in {"plain": graphs.Tables(nodes, edges), "other": scrambled}.items()
    )
    assert_allclose(losses(plain), losses(other), atol=1e-5)
    # Scoring sees everything, as if nothing had been held out.
    everything = with_events(
        graphs.Tables(nodes.assign(split="train"), edges), events, tmp_path / "everything"
    )
    ours, theirs = (
        dist_gnn.load(tmp_path / "plain", graph=each).predict(ids=nodes.id) for each in (None, everything)
    )
    assert_allclose(np.stack(ours.scores), np.stack(theirs.scores), atol=1e-5)
    assert plain["test"] == pytest.approx((ours.label == nodes.label)[nodes.split == "test"].mean())


def test_that_holds_on_machines_that_ask_each_other_for_edges(awkward, on_machines, tmp_path):
    events = pd.DataFrame({"id": range(5), "day": range(5), "user": awkward.nodes.id[:5]})
    graph = with_events(graphs.Tables(awkward.nodes, awkward.edges.assign(day=3)), events, tmp_path / "graph")
    alone = train(graph, tmp_path / "alone", EXACTLY)
    with on_machines(1, 1):
        spread = train(graph, tmp_path / "spread", EXACTLY, {"cluster.replicate_edges": False})
    assert_allclose([*losses(spread), spread["test"]], [*losses(alone), alone["test"]], atol=1e-4)
