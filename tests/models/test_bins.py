"""`model.number_bins`, against the inputs that it stands for."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import dist_gnn
from dist_gnn.loader.features import quantiles
from dist_gnn.models import LAYERS
from dist_gnn.models.bins import NumberBins
from tests.support.graphs import Tables
from tests.support.runs import EXACTLY, matrix, predicted, train, weights

BINS = {"model.number_bins": 8}
LEARNING = EXACTLY | {"model.hidden": 16, "train.epochs": 60, "train.lr": 0.03}


def striped(values):
    return np.sin(12 * values) > 0


@pytest.fixture(scope="module")
def stripes(tmp_path_factory):
    """The labels flip several times as a number grows. The edges are random."""
    random = np.random.default_rng(0)
    nodes = pd.DataFrame(
        {"id": range(600), "x": random.random(600) * 2, "flag": random.integers(2, size=600)}
    )
    nodes = nodes.assign(label=striped(nodes.x), split=np.resize(["train", "train", "val", "test"], 600))
    edges = pd.DataFrame({"src": range(599), "dst": range(1, 600), "amount": random.random(599) * 2})
    edges["label"] = striped(edges.amount)
    return Tables(nodes, edges).store(tmp_path_factory.mktemp("stripes") / "graph", edge_features="amount")


def test_the_embedding_is_a_linear_map_of_ramps_and_has_its_gradient():
    torch.manual_seed(0)
    edges = {0: [-1.0, -0.5, 0.25, 0.25, 2.0], 2: [0.5, 0.5, 1.0, 3.0, 3.0]}
    bins, x = NumberBins(edges, 5), 2 * torch.randn(50, 3)
    for weight in bins.parameters():
        torch.nn.init.normal_(weight)

    def dense(x):
        out = 0
        for number, (column, listed) in enumerate(edges.items()):
            ends, repeats = torch.tensor(listed).unique(return_counts=True)
            ramps = ((x[:, column, None] - ends[:-1]) / ends.diff()).clamp(0, 1)
            peaks = torch.stack(
                [torch.tensor(np.interp(x[:, column], ends, one)) for one in np.eye(len(ends))], 1
            )
            out = out + ramps @ (bins.ramp_scale * bins.ramps[number, : len(ends) - 1])
            out = out + (peaks.float() * (repeats > 1)) @ bins.points[number, : len(ends)]
        return out

    actual, expected = bins(x), dense(x) - dense(torch.zeros(1, 3))
    torch.testing.assert_close(actual, expected)
    gradients = [
        torch.autograd.grad(out.square().sum(), [bins.ramps, bins.points]) for out in (actual, expected)
    ]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


def test_the_edges_are_the_quantiles_of_the_training_rows(stripes, tmp_path):
    train(stripes.path, tmp_path, BINS, {"train.epochs": 1})
    flag, x = json.loads((tmp_path / "model.json").read_text())["encoders"]["node"]["columns"]
    expected = stripes.nodes.query("split == 'train'").x.quantile(np.linspace(0, 1, 9))
    assert np.array(x["bin_edges"]) * x["spread"] + x["mean"] == pytest.approx(list(expected), abs=0.02)
    assert flag["bin_edges"] == []


def test_only_a_common_value_is_listed_twice():
    numbers = np.concatenate([np.full(250, 2.0), np.full(249, 3.0), np.arange(4.0, 8)])
    assert quantiles.bin_edges(numbers, 4) == [2, 2, 3, 7]


def test_a_sample_does_not_depend_on_the_chunks(monkeypatch):
    monkeypatch.setattr(quantiles, "_SAMPLED_ROWS", 10)
    hashes = np.random.default_rng(0).permutation(100)
    for size in (3, 100):
        chunks = (quantiles.Sample(part, part[:, None] / 2) for part in np.array_split(hashes, size))
        assert sorted(quantiles.sampled(chunks, 1).numbers[:, 0]) == [number / 2 for number in range(10)]


@pytest.mark.parametrize(
    "settings",
    [{}, {"task": "edge_classification"}],
    ids=["nodes", "edges"],
)
def test_bins_learn_thresholds_that_a_standardised_number_does_not(stripes, tmp_path, settings):
    scores = [
        train(stripes.path, tmp_path / str(bins), LEARNING, settings, {"model.number_bins": bins})["test"]
        for bins in (False, 32)
    ]
    assert scores[0] < 0.7 < 0.85 < scores[1]


WHOLE = {
    "model.name": "torch_geometric.nn:GraphSAGE",
    "model.format": "pyg",
    "model.args": {
        "in_channels": "@inputs",
        "hidden_channels": 4,
        "num_layers": 2,
        "out_channels": "@outputs",
    },
}
MODELS = {name: {"model.name": name} for name in LAYERS if name != "spectral"}
MODELS |= {"edge inputs": {"model.edge_inputs": True}, "whole": WHOLE}


@pytest.mark.parametrize("name", MODELS)
def test_every_model_learns_its_bins_and_bins_new_rows_as_stored_ones(stripes, tmp_path, name):
    rest, new = stripes.without([3, 7])
    rest = rest.store(tmp_path / "rest", edge_features="amount")
    train(rest.path, tmp_path / "run", BINS, MODELS[name], {"train.epochs": 1})
    ramps = [weight for key, weight in weights(tmp_path / "run").items() if key.endswith("ramps")]
    assert len(ramps) == {"mpnn": 3, "edge inputs": 3}.get(name, 1) and all(map(torch.any, ramps))
    as_new = predicted(tmp_path / "run", tmp_path / "new.parquet", nodes=new.nodes, edges=new.edges)
    stored = predicted(tmp_path / "run", tmp_path / "all.parquet", graph=stripes.path)
    np.testing.assert_allclose(matrix(as_new, [3, 7]), matrix(stored, [3, 7]), atol=1e-5)


def test_the_effects_of_a_linear_model_with_bins_add_up_to_its_prediction(stripes, tmp_path):
    nodes = stripes.nodes.assign(label=np.sin(12 * stripes.nodes.x)).drop(columns="flag")
    mean = nodes.query("split == 'train'").x.mean()
    graph = Tables(nodes, stripes.edges[["src", "dst"]]).store(tmp_path / "graph")
    linear = {"task": "node_regression", "model.name": "chebnet", "model.order": 0, "model.layers": 1}
    train(graph.path, tmp_path / "run", LEARNING, linear, {"model.number_bins": 64})
    model = dist_gnn.load(tmp_path / "run")
    at_mean = model.predict(nodes=pd.DataFrame({"id": [1000], "x": [mean]})).label[0]
    for node in (1, 2, 3):
        (column,) = model.explain(node)["columns"]
        assert column["effect"] == pytest.approx(model.predict(ids=[node]).label[0] - at_mean, abs=2e-3)
