"""A user's whole PyG or DGL model in our loop."""

import sys

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from torch_geometric.nn import GraphSAGE

import dist_gnn
from dist_gnn.kernels.backend import import_dgl
from dist_gnn.prediction.predictor import Predictor
from tests.support import graphs
from tests.support.runs import crashing_after, losses, matrix, mistake, predicted, train, weights
from tests.support.service import in_process, request

MINE = "tests.support.whole_models"
SIZES = {"inputs": "@inputs", "outputs": "@outputs"}
BASIC = {"in_channels": "@inputs", "out_channels": "@outputs", "hidden_channels": 6, "num_layers": 2}


def whole(name, args, library="pyg", fanouts=(-1, -1)):
    name = name if ":" in name else f"{MINE}:{name}"
    model = {"model.name": name, "model.format": library, "model.args": args}
    return model | {"sampling.fanouts": list(fanouts), "train.epochs": 2}


SAGE = whole("torch_geometric.nn:GraphSAGE", BASIC)


def whole_graph_scores(run, tables, is_weighted=False):
    """What the run's module gives on the whole graph, in PyG."""
    ids = pd.Index(tables.nodes.id)
    ends = np.stack([ids.get_indexer(tables.edges.src), ids.get_indexer(tables.edges.dst)])
    arguments = [
        torch.tensor(np.stack(tables.nodes.features)).float(),
        torch.tensor(np.hstack([ends, ends[::-1]])),
    ]
    if is_weighted:
        arguments.append(torch.tensor(np.tile(tables.edges.weight, 2)).float())
    return Predictor.open(run).saved.network().model.module(*arguments).softmax(1)


@pytest.fixture(scope="module")
def simple(tmp_path_factory):
    """A hub, isolated nodes and weights, and no repeated edge or loop."""
    random = np.random.default_rng(0)
    nodes = pd.DataFrame(
        {"id": range(80), "features": list(random.normal(size=(80, 3))), "label": np.arange(80) % 3}
    )
    pairs = np.vstack([random.integers(76, size=(90, 2)), np.column_stack([np.zeros(60, int), range(60)])])
    pairs = np.unique(np.sort(pairs[pairs[:, 0] != pairs[:, 1]]), axis=0)
    edges = pd.DataFrame(pairs, columns=["src", "dst"]).assign(weight=random.uniform(0.5, 2, len(pairs)))
    return graphs.Tables(nodes, edges).store(tmp_path_factory.mktemp("simple") / "graph", parts=2)


@pytest.mark.parametrize(
    ("settings", "is_weighted"),
    [
        (SAGE, False),
        (whole("torch_geometric.nn:GAT", BASIC | {"heads": 2}), False),
        (
            whole(
                "torch_geometric.nn:PNA",
                BASIC
                | {
                    "aggregators": ["mean", "max"],
                    "scalers": ["amplification"],
                    "deg": torch.tensor([1, 5, 3]),
                },
            ),
            False,
        ),
        (whole("Normed", SIZES), True),
    ],
    ids=["GraphSAGE", "GAT", "PNA", "Normed"],
)
def test_predictions_equal_the_module_on_the_whole_graph(simple, tmp_path, settings, is_weighted):
    result = train(simple.path, tmp_path / "run", settings)
    scores = matrix(predicted(tmp_path / "run", tmp_path / "all.parquet"), simple.nodes.id)
    assert_allclose(scores, whole_graph_scores(tmp_path / "run", simple, is_weighted), atol=1e-5)
    assert dist_gnn.evaluate(tmp_path / "run")["score"] == result["test"]
    assert not [warning for warning in result["warnings"] if "batch" in warning]


def test_training_equals_a_plain_pyg_loop(simple, tmp_path):
    nodes = simple.nodes.assign(split="train")
    graphs.Tables(nodes, simple.edges).store(tmp_path / "graph")
    result = train(tmp_path / "graph", tmp_path / "run", SAGE, {"train.epochs": 3, "train.lr": 0.01})
    torch.manual_seed(0)
    model = GraphSAGE(3, 6, 2, 3)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    ends = simple.edges[["src", "dst"]].to_numpy().T
    x, edge_index = (
        torch.tensor(np.stack(nodes.features)).float(),
        torch.tensor(np.hstack([ends, ends[::-1]])),
    )
    expected = []
    for _ in range(3):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x, edge_index), torch.tensor(nodes.label))
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    assert_allclose(losses(result), expected, atol=1e-5)


def test_a_hub_is_exact_while_it_fits_and_is_sampled_beyond(simple, tmp_path, monkeypatch, caplog):
    train(simple.path, tmp_path / "run", SAGE)
    expected = whole_graph_scores(tmp_path / "run", simple).numpy()
    monkeypatch.setattr("dist_gnn.prediction.batches._MAX_FEATURE_VALUES", 32 * 300)
    assert_allclose(
        matrix(predicted(tmp_path / "run", tmp_path / "a.parquet"), range(80)), expected, atol=1e-5
    )
    assert "too many" not in caplog.text
    monkeypatch.setattr("dist_gnn.prediction.batches._MAX_FEATURE_VALUES", 32 * 40)
    sampled = matrix(predicted(tmp_path / "run", tmp_path / "b.parquet"), range(80))
    assert "over 40 edges" in caplog.text
    assert_allclose(sampled[76:], expected[76:], atol=1e-5)
    assert not np.allclose(sampled[0], expected[0], atol=1e-5)


@pytest.mark.parametrize("settings", [SAGE, whole("Blocks", SIZES, "dgl")], ids=["pyg", "dgl"])
def test_new_nodes_are_served_explained_and_fine_tuned(generated, tmp_path, settings):
    run = tmp_path / "run"
    first = train(generated / "graph", run, settings, {"sampling.fanouts": [5, 5], "train.lr": 0.05})
    new = {name: generated / f"new_{name}.parquet" for name in ("nodes", "edges")}
    expected = predicted(run, tmp_path / "new.parquet", **new)
    answer = in_process(run).post("/predict", json=request(generated)).json()
    assert_allclose([row["scores"] for row in answer["predictions"]], np.stack(expected.scores), atol=1e-5)
    explained = dist_gnn.load(run).explain(expected.id[0], **new, top=1000)
    assert {neighbour["hops"] for neighbour in explained["neighbours"]} == {1, 2}
    tuned = train(
        generated / "graph", tmp_path / "next", settings, {"train.init_from": run, "train.epochs": 1}
    )
    assert tuned["start_val"] == pytest.approx(first["val"])


@pytest.mark.parametrize(
    "settings",
    [
        whole("Hetero", {"metadata": "@metadata", "outputs": "@outputs"}),
        whole("TypedBlocks", SIZES | {"metadata": "@metadata"}, "dgl", [-1]),
    ],
    ids=["pyg", "dgl"],
)
def test_a_typed_model_learns_and_answers_alike_in_any_batch(shop, tmp_path, settings):
    result = train(shop.path, tmp_path / "run", settings, {"target": "user", "train.epochs": 4})
    assert losses(result)[-1] < losses(result)[0]
    together = predicted(tmp_path / "run", tmp_path / "all.parquet")
    alone = dist_gnn.load(tmp_path / "run").predict(ids=list(together.id[:1]))
    assert_allclose(alone.scores[0], together.scores[0], atol=1e-5)


def test_edge_features_reach_a_model_that_names_them(awkward, tmp_path, caplog):
    settings = whole("WithEdges", SIZES | {"edge_inputs": "@edge_inputs"}, fanouts=[-1])
    train(awkward.path, tmp_path / "run", settings)
    assert "ignores the edges" not in caplog.text
    train(awkward.path, tmp_path / "other", SAGE)
    assert "ignores the edges" in caplog.text


def test_machines_and_a_crash_change_nothing(simple, on_machines, tmp_path):
    alone = train(simple.path, tmp_path / "alone", SAGE, {"train.batch_size": 16})
    with on_machines(1, 1):
        shared = train(simple.path, tmp_path / "shared", SAGE, {"train.batch_size": 16})
    assert_allclose(losses(shared), losses(alone), atol=1e-5)
    assert shared["test"] == alone["test"]
    normed = whole("Normed", SIZES, fanouts=[3, 3]) | {
        "train.batch_size": 16,
        "cluster.checkpoint_seconds": 0,
    }
    train(simple.path, tmp_path / "calm", normed)
    with crashing_after(4):
        train(simple.path, tmp_path / "crashed", normed)
    train(simple.path, tmp_path / "crashed", normed)
    torch.testing.assert_close(weights(tmp_path / "crashed"), weights(tmp_path / "calm"))


def test_links_are_predicted_and_ranked(simple, tmp_path):
    train(simple.path, tmp_path / "run", SAGE, {"task": "link_prediction", "model.hidden": 4})
    top = dist_gnn.load(tmp_path / "run").predict(ids=[1], top=3)
    pairs = dist_gnn.load(tmp_path / "run").predict(pairs=top[["src", "dst"]])
    assert_allclose(top.score, pairs.score, atol=1e-5)


def test_answers_that_depend_on_the_batch_are_named(simple, tmp_path):
    result = train(simple.path, tmp_path / "run", whole("torch_geometric.nn:GCN", BASIC))
    assert [warning for warning in result["warnings"] if "depend on the other nodes in the batch" in warning]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (whole("Blocks", SIZES), ["model(x, edge_index)", "x is tensor(", "model.format"]),
        (whole("Normed", SIZES, "dgl"), ["model(blocks, x)", "DGLBlock"]),
        (whole("Normed", {"inputs": "@inputs"}), ["Normed(inputs=3)", "outputs", "model.args"]),
        (whole("Normed", SIZES | {"outputs": 7}), ["7)", "3 columns", "@outputs"]),
        (whole("Normed", SIZES | {"inputs": "@input"}), ["@input", "Did you mean '@inputs'"]),
        (whole("Normed", SIZES) | {"model.format": None, "model.args": {}}, ["model.format"]),
        (whole("Normed", SIZES) | {"sampling.fanouts": 5}, ["sampling.fanouts as a list"]),
        (whole("os:system", {"command": "true"}), ["not a subclass of torch.nn.Module"]),
    ],
)
def test_a_mistake_shows_the_call(simple, tmp_path, settings, words):
    with mistake(*words):
        train(simple.path, tmp_path / "run", settings)
    assert not (tmp_path / "run").exists()


CODE = """
from torch import nn
from torch_geometric.nn import SAGEConv

class Net(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.layer = SAGEConv(inputs, outputs, aggr="mean")

    def forward(self, x, edge_index):
        return self.layer(x, edge_index)
"""


def test_code_that_answers_otherwise_is_refused_and_the_copy_never_runs(simple, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def edit(code):
        (tmp_path / "edited.py").write_text(code)
        sys.modules.pop("edited", None)

    edit(CODE)
    settings = whole("edited:Net", SIZES, fanouts=[-1])
    train(simple.path, tmp_path / "run", settings)
    assert (tmp_path / "run/model_source.py").read_text() == CODE
    (tmp_path / "run/model_source.py").write_text("raise SystemExit")
    edit(f"# Only a comment is new.{CODE}")
    dist_gnn.load(tmp_path / "run")
    edit(CODE.replace('"mean"', '"max"'))
    with mistake("has changed", "model_source.py"):
        dist_gnn.load(tmp_path / "run")
    with mistake("has changed"):
        train(simple.path, tmp_path / "run", settings, {"train.epochs": 3})
    with mistake("has changed"):
        train(simple.path, tmp_path / "next", settings, {"train.init_from": tmp_path / "run"})


def test_a_list_of_layers_whose_code_changed_is_refused_too(simple, tmp_path, monkeypatch):
    train(simple.path, tmp_path / "run", {"model.name": "tests.support.own_model:Sage", "train.epochs": 1})
    dgl = import_dgl()
    forward = dgl.nn.SAGEConv.forward
    monkeypatch.setattr(dgl.nn.SAGEConv, "forward", lambda *arguments: 2 * forward(*arguments))
    with mistake("has changed"):
        dist_gnn.load(tmp_path / "run")
