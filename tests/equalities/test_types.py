"""The five equalities, on a graph of several types and relations."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import dist_gnn
from dist_gnn.config import build_config
from dist_gnn.kernels.sampling.neighbours import Draw
from dist_gnn.loader.examples.target import View
from dist_gnn.loader.sampler import Sampler
from tests.support import dense
from tests.support import shop as shops
from tests.support.batches import opened
from tests.support.runs import (
    EXACTLY,
    NOISILY,
    crashing_after,
    losses,
    matrix,
    models,
    predicted,
    train,
    weights,
)
from tests.support.ties import assert_same_ranking

CORE = ["graphsage", "gcn", "chebnet", "graphsage,edge_inputs=true"]
VARIANTS = [
    "graphsage,aggregator=max",
    "graphsage,aggregator=pool",
    "graphsage,layers=1",
    "graphsage,layers=3",
    "gin",
    "gcn,residual=true",
]
WHOLE = {"train.inductive": False}


@models(*CORE, *VARIANTS)
@pytest.mark.parametrize("kernels", ["dgl", "torch"])
def test_mini_batches_with_all_neighbours_equal_the_dense_formula(shop, monkeypatch, model, kernels):
    monkeypatch.setenv("DIST_GNN_KERNELS", kernels)
    with opened(shop, model | EXACTLY | WHOLE) as (network, hosted, config, nodes):
        parameters = dict(network.named_parameters())
        order = torch.randperm(len(nodes), generator=torch.Generator().manual_seed(0))
        expected = shops.outputs(shop, parameters, config.model)[order]
        sampler = Sampler(hosted.graph(View()), config.sampling.fanouts, network.reads_table)
        batches = [sampler.sample(seeds, 0) for seeds in nodes[order].split([1, 0, 2, len(nodes) - 3])]
        found = torch.cat([network(batch).outputs for batch in batches])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    slope = torch.randn(found.shape, generator=torch.Generator().manual_seed(0))
    ours, theirs = (
        torch.autograd.grad(out, list(parameters.values()), slope, materialize_grads=True)
        for out in (found, expected)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4 * max(1, *(g.abs().max() for g in theirs)))


def test_graphsage_equals_pygs_hetero_conv_with_the_same_weights(tmp_path):
    from torch_geometric.nn import HeteroConv, SAGEConv

    shop = shops.shop()
    shop = shop.changed(follows=shop.tables["follows"].drop(columns="weight")).store(tmp_path / "graph")
    train(shop.path, tmp_path / "run", WHOLE)
    edges = {
        (src, name.replace(".", "_"), dst): a.nonzero().T.flip(0)
        for name, src, dst, a, _ in shop.edge_types()
    }
    h = {name: shop.features(name) for name in shops.TYPES}
    for layer in range(2):
        convs = {}
        for number, dst in enumerate(shops.TYPES):
            ours = dense.within(weights(tmp_path / "run"), f"model.layers.{layer}.linears.{number}.")
            incoming = [key for key in edges if key[2] == dst]
            own, *others = ours["weight"].split(
                [h[name].shape[1] for name in (dst, *(key[0] for key in incoming))], 1
            )
            for key, weight in zip(incoming, others, strict=True):
                convs[key] = SAGEConv((weight.shape[1], own.shape[1]), len(weight))
                shared = {"lin_r.weight": own / len(incoming), "lin_l.bias": ours["bias"] / len(incoming)}
                convs[key].load_state_dict({"lin_l.weight": weight} | shared)
        out = HeteroConv(convs, aggr="sum")(h, edges)
        h = {name: rows.relu() for name, rows in out.items()}
    found = predicted(tmp_path / "run", tmp_path / "all.parquet")
    assert_allclose(matrix(found, shop.ids("user")), out["user"].softmax(1).detach(), atol=1e-4)


def test_each_relation_has_its_own_fanout_and_a_sampled_sum_is_unbiased(shop):
    with opened(shop, WHOLE) as (_, hosted, _, nodes):
        graph = hosted.graph(View())
        values = torch.randn(graph.size, 1, generator=torch.Generator().manual_seed(0))
        draws = [graph.neighbours(nodes, Draw(2, seed)) for seed in range(600)]
    expected = torch.zeros(len(nodes))
    for _, _, dst, a, _ in shop.edge_types():
        expected[shop.rows_of(dst)] += (a > 0).sum(1).clamp(max=2)
    assert draws[0].counts.tolist() == expected.tolist()
    sums = torch.stack([found.block(found.sources).sum(values) for found in draws])
    assert ((sums.mean(0) - shop.union() @ values[nodes]).abs() <= 4.5 * sums.std(0) / 600**0.5 + 1e-4).all()


@models(*CORE, "graphsage,layers=1")
def test_whole_graph_prediction_equals_the_dense_formula(shop, tmp_path, model, monkeypatch):
    monkeypatch.setattr("dist_gnn.prediction.layerwise._EDGES_PER_NODE", 0.002)  # many chunks
    train(shop.path, tmp_path / "run", model, WHOLE)
    config = build_config({"graph": "-", "output": "-", "model.hidden": 8}, model).model
    logits = shops.outputs(shop, dense.within(weights(tmp_path / "run"), "model."), config)
    found = predicted(tmp_path / "run", tmp_path / "all.parquet", embeddings=True)
    assert sorted(found.id) == sorted(shop.ids("user"))
    assert_allclose(matrix(found, shop.ids("user")), logits[shop.rows_of("user")].softmax(1), atol=1e-4)


def test_lambda_max_is_that_of_the_union(tmp_path):
    shop = replace(shops.shop(), without=("viewed",)).store(tmp_path / "graph")
    with opened(shop, {"model.name": "chebnet", "model.lambda_max": "auto"} | WHOLE) as (network, *_):
        expected = torch.linalg.eigvalsh(dense.laplacian(shop.union()))[-1]
        torch.testing.assert_close(network.stack[0].lambda_max, expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def one_part(tmp_path_factory):
    return shops.shop().store(tmp_path_factory.mktemp("one") / "graph", parts=1)


TASKS = {
    "links": {"task": "link_prediction", "target": "rated"},
    "foreign keys": {"task": "link_prediction", "target": "order.buyer", "model.name": "gcn"},
    "edges": {"task": "edge_classification", "model.edge_inputs": True},
    "embedding": {"task": "embedding", "target": "tag"},
}
SETTINGS = {name: {"model.name": name} for name in CORE[:3]} | TASKS


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
@pytest.mark.parametrize(
    ("layout", "replicates"),
    [((2, 1), True), pytest.param((1, 1, 1), False, marks=pytest.mark.slow)],
    ids=str,
)
def test_any_layout_trains_as_one_part_in_one_process(
    shop, one_part, on_machines, tmp_path, settings, layout, replicates
):
    alone = train(one_part.path, tmp_path / "alone", settings, EXACTLY)
    pairs = (
        {"pairs": pd.DataFrame({"src": [1, 2, 3], "dst": [1, 1, 7]})}
        if "link" in settings.get("task", "")
        else {}
    )
    with on_machines(*layout):
        together = train(
            shop.path, tmp_path / "together", settings, EXACTLY, {"cluster.replicate_edges": replicates}
        )
        shared = predicted(tmp_path / "together", tmp_path / "shared.parquet", **pairs)
    assert together["epochs"][0]["remote_bytes"] > 0
    assert_allclose(losses(together), losses(alone), atol=1e-4)
    assert together["scored"] == alone["scored"]
    for split in ("val", "test"):
        if together["metric"] == "roc_auc" and together[split] is not None:
            assert_same_ranking(
                tmp_path / "together", tmp_path / "alone", [together[split], alone[split]], split
            )
        else:
            assert_allclose(together[split] or 0, alone[split] or 0, atol=1e-4)
    lone = predicted(tmp_path / "alone", tmp_path / "lone.parquet", **pairs)
    keys = [name for name in lone if name in ("id", "src", "dst")]
    ours, theirs = (np.stack(rows.sort_values(keys).iloc[:, -1]) for rows in (shared, lone))
    assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_a_run_that_crashed_and_resumed_equals_one_that_did_not(shop, tmp_path, settings):
    settings = NOISILY | settings | {"train.batch_size": 1 if "embedding" in settings.values() else 8}
    calm = train(shop.path, tmp_path / "calm", settings)
    with crashing_after(3):
        train(shop.path, tmp_path / "rough", settings)
    rough = train(shop.path, tmp_path / "rough", settings)
    assert rough["restarts"] == 1
    assert_allclose(losses(rough), losses(calm), rtol=1e-9)


@pytest.mark.gpu
@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_a_gpu_trains_and_predicts_as_the_cpu_does(shop, tmp_path, settings):
    on_cpu = train(shop.path, tmp_path / "cpu", settings, EXACTLY)
    on_gpu = train(
        shop.path, tmp_path / "gpu", settings, EXACTLY, {"cluster.gpus": 1, "cluster.gpu_features": 0.5}
    )
    assert_allclose(losses(on_gpu), losses(on_cpu), atol=1e-3)
    train(shop.path, tmp_path / "sampled", settings, NOISILY, {"cluster.gpus": 1, "train.epochs": 1})
    if settings.get("task") != "link_prediction":
        ours, theirs = (
            np.stack(predicted(tmp_path / run, tmp_path / "all.parquet").iloc[:, -1])
            for run in ("gpu", "cpu")
        )
        assert_allclose(ours, theirs, atol=1e-3)


@pytest.fixture(scope="module")
def before_and_after_scrambling(tmp_path_factory):
    """With separate columns on nodes and edges, so that fitted statistics could leak too."""
    shop = shops.shop()
    random = np.random.default_rng(1)
    users = shop.tables["user"].drop(columns="features").assign(age=random.normal(size=36))
    rated = shop.tables["rated"].assign(stars=random.normal(size=len(shop.tables["rated"])))
    held_out = users.id[users.split.isin(["val", "test"])]
    orders = shop.tables["order"]
    before = shop.changed(user=users, rated=rated)
    after = shop.changed(
        user=users.assign(age=users.age.where(~users.id.isin(held_out), 1e4)),
        rated=rated.assign(stars=rated.stars.where(~rated.user.isin(held_out), 1e4)),
        order=orders.assign(buyer=orders.buyer.fillna(held_out.iloc[0])),
        follows=shop.apart(user=held_out)[0].tables["follows"],
    )
    paths = [tmp_path_factory.mktemp(name) for name in ("before", "after")]
    for tables, path in zip((before, after), paths, strict=True):
        schema = tables.schema
        schema["edges"]["rated"]["features"] = ["stars"]
        dist_gnn.partition(schema=schema, out=path, parts=2)
    return paths


@models(*CORE)
@pytest.mark.parametrize("inductive", [True, False])
def test_only_inductive_training_is_blind_to_held_out_nodes(
    before_and_after_scrambling, tmp_path, model, inductive
):
    before, after = (
        losses(train(path, tmp_path / path.name, model, EXACTLY, {"train.inductive": inductive}))
        for path in before_and_after_scrambling
    )
    assert np.allclose(before, after, rtol=0, atol=1e-4) == inductive


def test_link_prediction_hides_an_edge_and_its_twin_in_the_target_relation_alone(tmp_path):
    shop = shops.shop()
    rated = shop.tables["rated"].drop(columns="label")
    rated["split"] = np.resize(["train", "train", "test"], len(rated))
    viewed = shop.tables["viewed"].assign(split="test")

    def trained(name, **tables):
        graph = shop.changed(**{"rated": rated, "viewed": viewed} | tables).store(tmp_path / name)
        return losses(train(graph.path, tmp_path / f"{name}-run", TASKS["links"], EXACTLY))

    whole = trained("whole")
    assert_allclose(trained("fewer", rated=rated[rated.split == "train"]), whole, atol=1e-5)
    assert not np.allclose(trained("unviewed", viewed=viewed[:0]), whole, atol=1e-4)


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    """The shop before some users, a product, their orders and a tag came; and those rows."""
    shop = shops.shop()
    tagged = pd.concat([shop.tables["tagged"], pd.DataFrame({"product": [3], "tag": ["novel"]})])
    rated = shop.tables["rated"]
    repeats = rated[rated.user == 2].assign(features=[np.float32([0.1, 9])] * int((rated.user == 2).sum()))
    shop = shop.changed(tagged=tagged, rated=pd.concat([rated, repeats]))
    rest, nodes, edges = shop.apart(user=[2, 5, 11, 35], product=[3], order=[7])
    folder = tmp_path_factory.mktemp("grown")
    return shop.store(folder / "whole"), rest.store(folder / "rest"), nodes, edges


@models(*CORE, "mpnn", "gat")
def test_new_rows_are_predicted_as_on_a_graph_that_contains_them(grown, tmp_path, model):
    whole, rest, nodes, edges = grown
    train(rest.path, tmp_path / "run", model)
    as_new = predicted(tmp_path / "run", tmp_path / "new.parquet", nodes=nodes, edges=edges, ids=[0, 1])
    as_stored = predicted(tmp_path / "run", tmp_path / "all.parquet", graph=whole.path)
    assert list(as_new.id) == [*nodes["user"].id, 0, 1]
    assert_allclose(matrix(as_new, as_new.id), matrix(as_stored, as_new.id), atol=1e-4)


def test_new_rows_are_the_same_on_two_machines_and_in_a_pass_over_the_whole_graph(
    grown, on_machines, tmp_path, monkeypatch
):
    whole, rest, nodes, edges = grown
    train(rest.path, tmp_path / "run")
    as_stored = predicted(tmp_path / "run", tmp_path / "all.parquet", graph=whole.path)
    with on_machines(1, 1):
        shared = predicted(tmp_path / "run", tmp_path / "new.parquet", nodes=nodes, edges=edges)
    monkeypatch.setattr("dist_gnn.prediction.batches.MAX_EDGES", 1)
    in_a_pass = predicted(tmp_path / "run", tmp_path / "new.parquet", nodes=nodes, edges=edges)
    for found in (shared, in_a_pass):
        assert_allclose(np.stack(found.scores), matrix(as_stored, found.id), atol=1e-4)


@pytest.mark.parametrize("task", ["links", "edges"])
def test_pairs_of_new_rows_are_scored_as_on_a_graph_that_contains_them(tmp_path, task):
    shop = shops.shop()
    shop = shop.changed(rated=shop.tables["rated"].assign(split="train"))
    rest, nodes, edges = shop.apart(user=[2, 5], product=[3])
    train(rest.store(tmp_path / "rest").path, tmp_path / "run", TASKS[task])
    pairs = pd.DataFrame({"user": [2, 3, 5], "product": [2, 3, 3], "features": [[0.5, 1.0]] * 3})
    as_new = predicted(tmp_path / "run", tmp_path / "new.parquet", nodes=nodes, edges=edges, pairs=pairs)
    whole = shop.store(tmp_path / "whole").path
    as_stored = predicted(tmp_path / "run", tmp_path / "old.parquet", graph=whole, pairs=pairs)
    assert_allclose(np.stack(as_new.iloc[:, -1]), np.stack(as_stored.iloc[:, -1]), atol=1e-4)
