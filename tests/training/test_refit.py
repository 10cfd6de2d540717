"""`train.refit` and `train.averaging`."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import dist_gnn
from tests.support.runs import EXACTLY, NOISILY, crashing_after, losses, mistake, train, weights

REFIT = {"train.refit": True}


def stored(path, splits):
    random = np.random.default_rng(0)
    nodes = pd.DataFrame({"id": range(60), "features": list(random.normal(size=(60, 3)))})
    nodes = nodes.assign(label=nodes.features.str[0] > 0, split=np.resize(splits, 60))
    edges = pd.DataFrame(random.integers(60, size=(200, 2)), columns=["src", "dst"]).drop_duplicates()
    dist_gnn.partition(nodes, edges, path, parts=2)
    return path


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return stored(tmp_path_factory.mktemp("refit") / "graph", ["train", "train", "train", "val", "test"])


def assert_same_weights(run, other):
    torch.testing.assert_close(weights(run), weights(other), atol=1e-4, rtol=0)


@pytest.mark.parametrize("inputs", [{}, {"model.label_inputs": True, "train.averaging": 0.9}])
def test_it_scores_as_usual_and_keeps_the_model_of_a_graph_without_held_out_labels(graph, tmp_path, inputs):
    usual = train(graph, tmp_path / "usual", EXACTLY, inputs)
    result = train(graph, tmp_path / "run", EXACTLY, inputs, REFIT)
    assert [result[key] for key in ("val", "test")] == [usual[key] for key in ("val", "test")]
    assert result["refit"] == {"epochs": usual["best_epoch"]}
    whole = stored(tmp_path / "whole", ["train"])
    train(whole, tmp_path / "all", EXACTLY, inputs, {"train.epochs": usual["best_epoch"]})
    assert_same_weights(tmp_path / "run", tmp_path / "all")
    ours, theirs = (dist_gnn.load(tmp_path / name).predict(ids=[0, 3, 4]) for name in ("run", "all"))
    assert_allclose(np.stack(ours["scores"]), np.stack(theirs["scores"]), atol=1e-4)


def test_a_crash_in_either_training_and_more_epochs_change_nothing(graph, tmp_path):
    settings = NOISILY | REFIT | {"train.averaging": 0.9}
    whole = train(graph, tmp_path / "whole", settings)
    train(graph, tmp_path / "run", settings, {"train.epochs": 2})
    for steps in (3, 8 + 4):  # two epochs have ten steps
        with crashing_after(steps):
            train(graph, tmp_path / "run", settings)
    assert_allclose(losses(train(graph, tmp_path / "run", settings)), losses(whole), rtol=1e-5)
    assert_same_weights(tmp_path / "run", tmp_path / "whole")


def test_workers_change_nothing(graph, tmp_path, on_machines):
    settings = EXACTLY | REFIT | {"train.averaging": 0.9, "model.residual": "identity"}
    train(graph, tmp_path / "one", settings)
    with on_machines(2, 1):
        train(graph, tmp_path / "three", settings, {"cluster.workers": 3})
    assert_same_weights(tmp_path / "one", tmp_path / "three")


@pytest.mark.parametrize("task", ["node_classification", "link_prediction", "embedding"])
def test_labels_that_it_has_seen_give_no_score(graph, tmp_path, task):
    train(graph, tmp_path / "run", REFIT, {"task": task})
    with mistake("train.refit", "inspect"):
        dist_gnn.evaluate(tmp_path / "run")
    dist_gnn.report(tmp_path / "run", out=tmp_path / "page.html")
    assert "has seen the test labels" in (tmp_path / "page.html").read_text()
    result = train(graph, tmp_path / "next", {"task": task, "train.init_from": tmp_path / "run"})
    assert "flatter" in result["warnings"][-1]


def test_the_kept_weights_are_the_moving_average(tmp_path):
    graph = stored(tmp_path / "graph", ["train"])
    expected = {}
    for steps in (1, 2, 3):
        train(graph, tmp_path / "plain", EXACTLY, {"train.epochs": steps})
        share = max(0.85, 9 / (8 + steps))
        expected = {
            name: share * own + (1 - share) * expected.get(name, 0)
            for name, own in weights(tmp_path / "plain").items()
        }
    train(graph, tmp_path / "run", EXACTLY, {"train.epochs": 3, "train.averaging": 0.15})
    torch.testing.assert_close(weights(tmp_path / "run"), expected)
