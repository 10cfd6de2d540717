"""Ids, known labels and degrees as inputs."""

import numpy as np
import pandas as pd
import pytest
import torch

import dist_gnn
from dist_gnn.prediction.predictor import Predictor
from tests.support import dense
from tests.support.graphs import Tables
from tests.support.runs import (
    EXACTLY,
    NOISILY,
    crashing_after,
    losses,
    matrix,
    mistake,
    models,
    predicted,
    train,
    weights,
)

ALL = {"model.embeddings": True, "model.label_inputs": True, "model.degree_inputs": True}
ALL |= {"model.embedding_width": 3}


@models("graphsage", "gcn", "chebnet")
def test_predictions_follow_the_dense_formula_on_inputs_made_by_hand(awkward, model, tmp_path):
    train(awkward.path, tmp_path / "run", model, ALL)
    spec = Predictor.open(tmp_path / "run").saved.model_spec
    learned = dense.within(weights(tmp_path / "run"), "model.")
    nodes = awkward.nodes
    a = dense.adjacency(awkward)
    known = (
        pd.get_dummies(nodes.label).to_numpy()
        * (nodes.split == "train").fillna(False).to_numpy(bool)[:, None]
    )
    rows = {key: row for row, key in enumerate(spec.embedded_ids[0], 1)}
    assert not rows.keys() & set(map(str, nodes.id[nodes.split.isin(["val", "test"])]))
    vectors = learned["id_embeddings.vectors"][[rows.get(str(key), 0) for key in nodes.id]]
    x = [torch.tensor(np.stack(nodes.features)), a.sum(1, keepdim=True).log1p(), torch.tensor(known), vectors]
    expected = dense.outputs(a, torch.cat(x, 1).float(), learned, spec.config.model)[0].softmax(1)
    for ids in (None, list(nodes.id)):
        found = predicted(tmp_path / "run", tmp_path / "out.parquet", ids=ids)
        np.testing.assert_allclose(matrix(found, nodes.id), expected, atol=1e-4)


@pytest.mark.parametrize("graph", ["awkward", "shop"])
def test_machines_train_as_one_process(request, graph, on_machines, tmp_path):
    path = request.getfixturevalue(graph).path
    settings = EXACTLY | ALL | {"train.calibrate": True}
    alone = train(path, tmp_path / "alone", settings)
    expected = dist_gnn.evaluate(tmp_path / "alone", baselines=True)
    with on_machines(2, 1):
        spread = train(
            path, tmp_path / "spread", settings, {"cluster.workers": 3, "cluster.replicate_edges": False}
        )
        found = dist_gnn.evaluate(tmp_path / "spread", baselines=True, workers=3)
    assert (found["baselines"], found["differences"]) == (expected["baselines"], expected["differences"])
    np.testing.assert_allclose(losses(spread), losses(alone), atol=1e-4)
    torch.testing.assert_close(
        weights(tmp_path / "spread"), weights(tmp_path / "alone"), atol=2e-3, rtol=1e-3
    )


@pytest.mark.gpu
@pytest.mark.parametrize("graph", ["awkward", "shop"])
def test_a_gpu_trains_as_the_cpu(request, graph, tmp_path):
    path = request.getfixturevalue(graph).path
    on_cpu, on_gpu = (train(path, tmp_path / str(n), EXACTLY, ALL, {"cluster.gpus": n}) for n in (0, 1))
    np.testing.assert_allclose(losses(on_gpu), losses(on_cpu), atol=1e-4)


def test_a_resumed_run_equals_an_unbroken_one(shop, tmp_path):
    settings = NOISILY | ALL | {"train.batch_size": 4}
    whole = train(shop.path, tmp_path / "whole", settings)
    with crashing_after(5):
        train(shop.path, tmp_path / "broken", settings)
    np.testing.assert_allclose(
        losses(train(shop.path, tmp_path / "broken", settings)), losses(whole), rtol=1e-6
    )
    torch.testing.assert_close(weights(tmp_path / "broken"), weights(tmp_path / "whole"))


def test_held_out_nodes_change_no_loss(awkward, tmp_path):
    is_held_out = awkward.nodes.split.isin(["val", "test"])
    rest, _ = awkward.without(awkward.nodes.id[is_held_out])
    labels = awkward.nodes.label.mask(is_held_out, np.random.default_rng(0).choice(["ant", "bee"], 60))
    scrambled = Tables(awkward.nodes.assign(label=labels), rest.edges)
    runs = [
        train(tables.path, tmp_path / str(number), EXACTLY, ALL)
        for number, tables in enumerate([awkward, scrambled.store(tmp_path / "graph")])
    ]
    np.testing.assert_allclose(*map(losses, runs), atol=1e-5)


def test_new_nodes_equal_stored_ones_and_find_their_trained_vectors(awkward, tmp_path):
    train(awkward.path, tmp_path / "run", ALL)
    rest, new = awkward.without(awkward.nodes.id[awkward.nodes.split != "train"][:12])
    graph = rest.store(tmp_path / "rest").path
    found = dist_gnn.load(tmp_path / "run", graph=graph).predict(new.nodes, new.edges)
    expected = predicted(tmp_path / "run", tmp_path / "all.parquet")
    np.testing.assert_allclose(matrix(found, new.nodes.id), matrix(expected, new.nodes.id), atol=1e-5)


def test_random_labels_stay_at_chance_in_the_training_loss(generated, tmp_path, caplog):
    nodes = pd.read_parquet(generated / "nodes.parquet", columns=["id", "split"])
    nodes["label"] = np.random.default_rng(0).integers(2, size=len(nodes))
    graph = Tables(nodes, pd.read_parquet(generated / "edges.parquet")).store(tmp_path / "graph").path
    train(graph, tmp_path / "plain", {"train.epochs": 1})
    assert "featureless.yaml" in caplog.text
    settings = {"model.label_inputs": True, "train.epochs": 15, "train.batch_size": 128, "model.dropout": 0}
    assert losses(train(graph, tmp_path / "run", settings)).min() > 0.97 * np.log(2)
    dist_gnn.evaluate(tmp_path / "run", split="train")
    assert "means nothing" in caplog.text


def test_only_the_best_connected_ids_get_vectors(awkward, tmp_path):
    train(awkward.path, tmp_path / "run", ALL, {"model.max_embeddings": 1})
    assert f'"ids": [["{awkward.nodes.id[0]}"]]' in (tmp_path / "run/model.json").read_text()
    with mistake("'nodes'", "'node'"):
        train(awkward.path, tmp_path / "other", {"model.embeddings": ["nodes"]})
