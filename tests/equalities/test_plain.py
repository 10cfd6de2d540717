"""The five equalities that define correctness."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import dist_gnn
from dist_gnn.loader.examples.target import View
from dist_gnn.loader.sampler import Sampler
from tests.support import dense, graphs
from tests.support.batches import opened
from tests.support.covering import in_turn
from tests.support.runs import (
    EXACTLY,
    NOISILY,
    crashing_after,
    logged,
    losses,
    matrix,
    model_settings,
    models,
    predicted,
    train,
    weights,
)

CORE = ["gcn", "chebnet,lambda_max=auto", "graphsage"]
OTHERS = [
    *["gat", "gin", "monet", "mpnn", "spatial", "nn4g", "dcnn", "dgc", "polynomial", "fixed_point"],
    "tests.support.own_model:Sage",
]
SPECTRAL = "spectral,eigenvectors=3"
SEVERAL_MACHINES = [(2, 1), (1, 1, 1)]  # the workers of each
VARIANTS = [
    "gcn,norm=mean",
    "gcn,norm=none",
    "gcn,layers=1",
    "gcn,residual=true,layer_norm=true,layers=3",
    "chebnet",
    "chebnet,order=0",
    "chebnet,order=1",
    "chebnet,order=3",
    "chebnet,gate=true",
    "chebnet,order=0,residual=true",
    "graphsage,aggregator=max",
    "graphsage,aggregator=pool",
    "graphsage,layers=3",
    "graphsage,gate=true,layers=3",
    "spatial,norm=mean",
    "spatial,norm=learned",
    "nn4g,layers=3",
    "dgc,order=0",
    "fixed_point,max_hops=9,tolerance=0.2",
]


@pytest.fixture(scope="module")
def directed(tmp_path_factory):
    return graphs.awkward(1).store(tmp_path_factory.mktemp("directed") / "graph", directed=True, parts=3)


@pytest.fixture(scope="module")
def one_part(tmp_path_factory):
    return graphs.awkward().store(tmp_path_factory.mktemp("one") / "graph", parts=1)


@models(*CORE, *OTHERS, SPECTRAL, *VARIANTS)
@pytest.mark.parametrize("name", ["five", "awkward", "directed"])
@pytest.mark.parametrize("kernels", ["dgl", "torch"])
def test_mini_batches_with_all_neighbours_equal_the_dense_formula(request, monkeypatch, model, name, kernels):
    monkeypatch.setenv("DIST_GNN_KERNELS", kernels)
    tables = request.getfixturevalue(name)
    if name == "directed":
        if model["model.name"] == "spectral":
            pytest.skip("it refuses directed graphs")
        model = model | {"model.lambda_max": 1.7}
    with opened(tables, model | EXACTLY | {"train.inductive": False}) as (network, hosted, config, nodes):
        parameters = dict(network.named_parameters())
        a, x = dense.adjacency(tables, name == "directed"), dense.features(tables)
        expected, _ = dense.outputs(a, x, parameters, config.model)
        sampler = Sampler(hosted.graph(View()), config.sampling.fanouts, network.reads_table)
        batches = [sampler.sample(seeds, 0) for seeds in nodes.split([1, 2, len(nodes) - 3])]
        actual = torch.cat([network(batch).outputs for batch in batches])
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    slope = torch.randn(actual.shape, generator=torch.Generator().manual_seed(0))
    ours, theirs = (torch.autograd.grad(out, list(parameters.values()), slope) for out in (actual, expected))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4 * max(1, *(g.abs().max() for g in theirs)))


def test_the_five_node_graph_has_the_worked_degrees(five):
    with opened(five, {}) as (_, hosted, _, nodes):
        assert (hosted.graph(View()).degrees(nodes) + 1).tolist() == [4, 5, 3, 5, 4]
        # Without c and e, a triangle is left.
        assert hosted.graph(hosted.shard_spec.view).degrees(nodes).tolist() == [2, 2, 0, 2, 0]


@models(*CORE, *OTHERS, SPECTRAL, *VARIANTS)
def test_whole_graph_prediction_equals_the_dense_formula(awkward, tmp_path, model):
    train(awkward.path, tmp_path / "run", model, {"train.inductive": False})
    config = dist_gnn.config.build_config({"graph": "-", "output": "-", "model.hidden": 8}, model).model
    logits, hidden = dense.outputs(
        dense.adjacency(awkward),
        dense.features(awkward),
        dense.within(weights(tmp_path / "run"), "model."),
        config,
    )
    actual = predicted(tmp_path / "run", tmp_path / "all.parquet", embeddings=True)
    assert_allclose(matrix(actual, awkward.nodes.id), logits.softmax(1), atol=1e-4)
    assert_allclose(matrix(actual, awkward.nodes.id, "embedding"), hidden, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "workers_per_machine"),
    [*product(CORE, [(2,), *SEVERAL_MACHINES]), *in_turn([*OTHERS, SPECTRAL], SEVERAL_MACHINES)],
    ids=str,
)
def test_any_layout_trains_as_one_part_in_one_process(
    awkward, one_part, on_machines, tmp_path, name, workers_per_machine
):
    model = model_settings(name)
    alone = train(one_part.path, tmp_path / "alone", model, EXACTLY)
    with on_machines(*workers_per_machine):
        together = train(awkward.path, tmp_path / "together", model, EXACTLY)
    assert (together["workers"], together["machines"]) == (sum(workers_per_machine), len(workers_per_machine))
    assert (together["epochs"][0]["remote_bytes"] > 0) == (
        len(workers_per_machine) > 1 and model["model.name"] != "spectral"
    )
    assert_allclose(losses(together), losses(alone), atol=1e-4)
    assert (together["val"], together["test"]) == (alone["val"], alone["test"])
    with on_machines(*workers_per_machine):
        shared = predicted(tmp_path / "together", tmp_path / "shared.parquet")
    lone = predicted(tmp_path / "alone", tmp_path / "lone.parquet")
    assert_allclose(matrix(shared, lone.id), matrix(lone, lone.id), atol=1e-4)


@models("gcn", "chebnet", "graphsage")
def test_more_workers_than_training_nodes_change_nothing(five, on_machines, tmp_path, model):
    alone = train(five.path, tmp_path / "alone", model, EXACTLY, {"train.batch_size": 2})
    with on_machines(1, 2):
        together = train(five.path, tmp_path / "together", model, EXACTLY, {"train.batch_size": 2})
    assert_allclose(losses(together), losses(alone), atol=1e-4)


@models(*CORE, *OTHERS, SPECTRAL, "graphsage,aggregator=lstm")
def test_a_run_that_crashed_and_resumed_equals_one_that_did_not(awkward, tmp_path, model):
    calm = train(awkward.path, tmp_path / "calm", model, NOISILY)
    for steps in (3, 4, 5):
        with crashing_after(steps):
            train(awkward.path, tmp_path / "rough", model, NOISILY)
    rough = train(awkward.path, tmp_path / "rough", model, NOISILY)
    assert rough["restarts"] == 3
    assert_allclose(losses(rough), losses(calm), rtol=1e-9)
    assert logged(tmp_path / "rough") == rough["epochs"]
    torch.testing.assert_close(weights(tmp_path / "rough"), weights(tmp_path / "calm"), rtol=0, atol=0)


@pytest.fixture(scope="module")
def before_and_after_scrambling(tmp_path_factory):
    """With separate columns, so that fitted statistics could leak too."""
    tables, random, folder = graphs.awkward(), np.random.default_rng(1), tmp_path_factory.mktemp("scrambled")
    nodes = tables.nodes.drop(columns="features").assign(
        size=random.normal(size=60), kind=np.resize(list("pqrst"), 60)
    )
    held_out = nodes.split.isin(["val", "test"])
    scrambled = nodes.assign(
        size=nodes["size"].where(~held_out, 1e4), kind=nodes.kind.where(~held_out, "other")
    )
    kept = tables.without(nodes.id[held_out])[0].edges
    invented = pd.DataFrame(
        {
            "src": random.choice(nodes.id[held_out], 90),
            "dst": random.choice(nodes.id, 90),
            "weight": 3.0,
            "features": [np.ones(2, np.float32)] * 90,
        }
    )
    return (
        graphs.Tables(nodes, tables.edges).store(folder / "before", parts=2),
        graphs.Tables(scrambled, pd.concat([kept, invented])).store(folder / "after", parts=2),
    )


@pytest.mark.parametrize(("name", "inductive"), [*product(CORE + OTHERS, [True]), *product(CORE, [False])])
def test_only_inductive_training_is_blind_to_held_out_nodes(
    before_and_after_scrambling, tmp_path, name, inductive
):
    model = model_settings(name)
    before, after = (
        losses(
            train(tables.path, tmp_path / tables.path.name, model, EXACTLY, {"train.inductive": inductive})
        )
        for tables in before_and_after_scrambling
    )
    assert np.allclose(before, after, rtol=0, atol=1e-4) == inductive


@pytest.fixture(scope="module", params=[False, True], ids=["undirected", "directed"])
def grown(request, tmp_path_factory):
    """The whole graph, the graph before some nodes came, and those: the hub, an isolated one and others."""
    tables, folder = graphs.awkward(2), tmp_path_factory.mktemp("grown")
    rest, new = tables.without(tables.nodes.id[[0, 2, 7, 8, 20, 33, 59]])
    return (
        tables.store(folder / "whole", directed=request.param),
        rest.store(folder / "rest", directed=request.param),
        new,
    )


@models("gcn", "chebnet", "graphsage", "graphsage,aggregator=pool", *OTHERS)
def test_new_nodes_are_predicted_as_on_a_graph_that_contains_them(grown, tmp_path, model):
    whole, rest, new = grown
    train(rest.path, tmp_path / "run", model)
    as_new = predicted(tmp_path / "run", tmp_path / "new.parquet", nodes=new.nodes, edges=new.edges)
    as_stored = predicted(tmp_path / "run", tmp_path / "all.parquet", graph=whole.path)
    assert list(as_new.id) == list(new.nodes.id)
    assert_allclose(matrix(as_new, new.nodes.id), matrix(as_stored, new.nodes.id), atol=1e-4)
