import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn import metrics

import dist_gnn
from dist_gnn.config import build_config
from dist_gnn.files.scratch import Scratch
from dist_gnn.kernels.sampling.neighbours import ALL
from dist_gnn.loader.hosting import host_shard
from dist_gnn.loader.worker import Worker
from dist_gnn.tables.schema.definition import TRAIN
from dist_gnn.training.planning.plan import make_plan
from tests.support import dense, graphs, stored
from tests.support.runs import EXACTLY, losses, matrix, mistake, predicted, train, weights


def scored(tmp_path, labels, settings):
    """The scores of the test nodes, and their labels and predictions."""
    tables = graphs.awkward(count=200)
    nodes = tables.nodes.assign(label=labels)
    train(graphs.Tables(nodes, tables.edges).store(tmp_path / "graph").path, tmp_path / "run", settings)
    test = nodes[nodes.split == "test"]
    return (
        dist_gnn.evaluate(tmp_path / "run"),
        test.label,
        predicted(tmp_path / "run", tmp_path / "out.parquet", ids=test),
    )


@pytest.mark.parametrize("classes", [2, 4])
def test_class_scores_equal_scikit_learns(tmp_path, classes):
    scores, truth, found = scored(
        tmp_path, np.random.default_rng(0).integers(classes, size=200), {"train.epochs": 20}
    )
    chances, one_hot = np.stack(found.scores), np.eye(classes)[truth]
    columns = slice(1, 2) if classes == 2 else slice(None)
    expected = {
        "accuracy": metrics.accuracy_score(truth, found.label),
        "macro_f1": metrics.f1_score(truth, found.label, average="macro"),
        "roc_auc": metrics.roc_auc_score(one_hot[:, columns], chances[:, columns]),
        "average_precision": metrics.average_precision_score(one_hot[:, columns], chances[:, columns]),
        "majority_baseline": truth.value_counts(normalize=True).max(),
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert scores["confusion"] == metrics.confusion_matrix(truth, found.label).tolist()
    assert_allclose(
        [row["recall"] for row in scores["per_class"]], metrics.recall_score(truth, found.label, average=None)
    )


def test_scores_of_several_labels_equal_scikit_learns(tmp_path):
    hot = np.random.default_rng(0).random((200, 3)) < 0.5
    scores, truth, found = scored(tmp_path, [np.array(list("xyz"))[row] for row in hot], {})
    truth, guessed = (
        np.array([[name in row for name in "xyz"] for row in rows]) for rows in (truth, found.label)
    )
    assert (guessed == (np.stack(found.scores) > 0.5)).all()
    assert scores["score"] == pytest.approx(metrics.f1_score(truth, guessed, average="micro"))
    assert scores["roc_auc"] == pytest.approx(metrics.roc_auc_score(truth, np.stack(found.scores)))


def test_regression_scores_equal_scikit_learns_in_the_labels_unit(tmp_path):
    values = 1e6 + 1000 * np.stack(graphs.awkward(count=200).nodes.features)[:, 0].astype(float)
    settings = {"task": "node_regression", "train.metric": "mae", "train.epochs": 80, "model.dropout": 0}
    scores, truth, found = scored(tmp_path, values, settings)
    expected = [
        f(truth, found.label)
        for f in (metrics.r2_score, metrics.root_mean_squared_error, metrics.mean_absolute_error)
    ]
    assert [scores[name] for name in ("r2", "rmse", "mae")] == pytest.approx(expected, rel=1e-4)
    assert scores["r2"] > 0.8


def test_class_weights_scale_each_examples_loss(awkward, tmp_path):
    settings = EXACTLY | {
        "train.class_weights": "balanced",
        "train.epochs": 1,
        "train.lr": 1e-12,
        "train.inductive": False,
    }
    result, rows = (
        train(awkward.path, tmp_path / "run", settings),
        awkward.nodes[awkward.nodes.split == "train"],
    )
    chances = matrix(predicted(tmp_path / "run", tmp_path / "out.parquet"), rows.id)
    each = -np.log(chances[np.arange(len(rows)), rows.label.map(result["classes"].index)])
    assert losses(result)[0] == pytest.approx(
        pd.Series(each).groupby(rows.label.values).mean().mean(), rel=1e-4
    )


@pytest.mark.parametrize("directed", [False, True])
def test_held_out_and_target_edges_carry_no_messages_in_either_direction(tmp_path, directed):
    tables = graphs.awkward()
    edges = tables.edges.assign(split=np.resize(["train", "train", "test"], len(tables.edges)))
    back = edges.rename(columns={"src": "dst", "dst": "src"}).assign(split="train")[: len(edges) * directed]
    graphs.Tables(tables.nodes, pd.concat([edges, back])).store(tmp_path / "graph", directed=directed)
    config = build_config(
        {"graph": tmp_path / "graph", "output": tmp_path / "run", "task": "link_prediction"}
    )
    plan, ids, nodes = (
        make_plan(config, False),
        stored.nodes(tmp_path / "graph").index,
        torch.arange(60).int(),
    )

    def named(sources, destinations):
        return {frozenset(pair) for pair in zip(ids[sources], ids[destinations], strict=True)}

    task, graph = plan.model_spec.task(), plan.shard_spec.stored
    targets, view = task.epoch(graph, task.examples(graph, range(60), [TRAIN]), 1)
    targets = targets[targets.targets.sum(1) == 0]  # the others only meet their reverses
    with host_shard(plan.shard_spec, Worker(Scratch(), torch.device("cpu"))) as hosted:
        found = hosted.graph(view).neighbours(nodes, ALL)
    messages, aimed = (
        named(found.sources, nodes.repeat_interleave(found.counts)),
        named(*targets.nodes.view(-1, 2).T),
    )
    assert aimed
    assert not messages & aimed
    assert messages | aimed == {
        frozenset([edge.src, edge.dst]) for edge in edges.itertuples() if edge.split == "train"
    }


def test_a_links_score_is_the_sigmoid_of_a_product_on_all_stored_edges(tmp_path):
    tables = graphs.awkward()
    edges = tables.edges.assign(split=np.resize(["train", "val", "test"], len(tables.edges)))
    train(
        graphs.Tables(tables.nodes, edges).store(tmp_path / "graph").path,
        tmp_path / "run",
        {"task": "link_prediction"},
    )
    a, model = (
        dense.adjacency(graphs.Tables(tables.nodes, edges)),
        build_config({"graph": "-", "output": "-"}).model,
    )
    z, _ = dense.outputs(a, dense.features(tables), dense.within(weights(tmp_path / "run"), "model."), model)
    pairs = pd.DataFrame({"src": tables.nodes.id[:30].values, "dst": tables.nodes.id[30:].values})
    found = predicted(tmp_path / "run", tmp_path / "out.parquet", pairs=pairs)
    assert found[["src", "dst"]].equals(pairs)
    assert_allclose(found.score, (z[:30] * z[30:]).sum(1).sigmoid(), atol=1e-5)
    with mistake("--pairs"):
        dist_gnn.predict(tmp_path / "run", tmp_path / "all.parquet")


def test_embeddings_cluster_by_community_without_labels(tmp_path):
    dist_gnn.generate(600, tmp_path, classes=3, community_size=200)
    nodes = pd.read_parquet(tmp_path / "nodes.parquet")
    dist_gnn.partition(nodes[["id", "features"]], tmp_path / "edges.parquet", tmp_path / "graph")
    settings = {"task": "embedding", "model.clusters": 3, "model.name": "gcn", "train.epochs": 15}
    train(tmp_path / "graph", tmp_path / "run", settings)
    assert (
        metrics.adjusted_rand_score(
            nodes.label, dist_gnn.load(tmp_path / "run").predict(ids=nodes.id).cluster
        )
        > 0.9
    )


@pytest.mark.parametrize("readout", ["sum", "mean", "max"])
def test_a_graphs_label_comes_from_its_readout(tmp_path, readout):
    tables, labels = graphs.molecules()
    tables = graphs.Tables(tables.nodes.assign(features=[[mass] for mass in tables.nodes.mass]), tables.edges)
    train(
        tables.store(tmp_path / "graph", graphs=labels, parts=3).path,
        tmp_path / "run",
        {"task": "graph_classification", "model.readout": readout},
    )
    w, model = weights(tmp_path / "run"), build_config({"graph": "-", "output": "-"}).model
    z, _ = dense.outputs(
        dense.adjacency(tables), dense.features(tables).float(), dense.within(w, "model."), model
    )
    pooled = torch.tensor(
        pd.DataFrame(z.numpy()).groupby(tables.nodes.graph.values).agg(readout).loc[labels.id].values
    )
    expected = dense.linear(dense.linear(pooled, w, "task.head.0").relu(), w, "task.head.2").softmax(1)
    assert_allclose(
        matrix(predicted(tmp_path / "run", tmp_path / "out.parquet"), labels.id), expected, atol=1e-5
    )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"task": "node_regression"}, ["needs numbers"]),
        ({"task": "edge_classification"}, ["no training edges"]),
        ({"task": "graph_classification"}, ["--graphs"]),
        ({"train.class_weights": [1, 2]}, ["train.class_weights", "'cat'"]),
        ({"model.name": "spectral", "model.eigenvectors": 4}, ["train.inductive=false"]),
        ({"model.name": "spectral"}, ["model.eigenvectors", "60 nodes"]),
        ({"model.name": "gat", "model.heads": 3}, ["model.heads"]),
        ({"model.name": "nowhere.layers:Net"}, ["nowhere"]),
        ({"model.name": "os:system"}, ["subclass of torch.nn.Module"]),
    ],
)
def test_a_task_or_model_that_does_not_fit_says_why(awkward, tmp_path, settings, words):
    with mistake(*words):
        train(awkward.path, tmp_path, settings)


def test_the_spectral_model_refuses_new_nodes_other_graphs_and_large_ones(awkward, tmp_path):
    settings = {"model.name": "spectral", "model.eigenvectors": 4, "train.inductive": False}
    train(awkward.path, tmp_path / "run", settings)
    with mistake("eigenvectors", "new nodes"):
        dist_gnn.load(tmp_path / "run").predict(awkward.nodes[:1].assign(id=-1))
    with mistake("its own graph"):
        dist_gnn.load(tmp_path / "run", graph=graphs.awkward(1).store(tmp_path / "other").path)
    dist_gnn.partition(pd.DataFrame({"id": range(10_001), "label": 1}), awkward.edges, tmp_path / "large")
    with mistake("at most 10,000"):
        train(tmp_path / "large", tmp_path / "refused", settings)


def test_edges_labelled_0_are_not_links(tmp_path, caplog):
    tables = graphs.awkward()
    edges = tables.edges[["src", "dst"]].assign(label=np.arange(len(tables.edges)) % 4 > 0).astype(int)
    results = []
    for name, rows in {"all": edges, "true": edges[edges.label == 1]}.items():
        graph = graphs.Tables(tables.nodes, rows).store(tmp_path / name, parts=1)
        train(graph.path, tmp_path / f"{name}-run", EXACTLY, {"task": "link_prediction"})
        results.append(dist_gnn.evaluate(tmp_path / f"{name}-run", split="all")["count"])
    assert results[0] == results[1]
    assert "label 0 are left out" in caplog.text
    own, other = (
        dist_gnn.load(tmp_path / "all-run", graph=tmp_path / name).predict(pairs=edges)
        for name in ("all", "true")
    )
    assert_allclose(own.score, other.score, atol=1e-5)
