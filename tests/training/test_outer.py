"""A precomputed first layer gives what taking all neighbours gives, and is made only where it can be."""

import shutil
from contextlib import contextmanager

import pytest
import torch
from numpy.testing import assert_allclose

import dist_gnn
from dist_gnn.config import build_config
from dist_gnn.files.scratch import Scratch
from dist_gnn.loader.sampler import Sampler
from dist_gnn.loader.sources import FEATURES
from dist_gnn.loader.worker import Worker
from dist_gnn.training.planning.plan import make_plan
from dist_gnn.training.setup import set_up
from tests.equalities.test_plain import CORE, models
from tests.support import graphs
from tests.support.runs import EXACTLY, NOISILY, SMALL, crashing_after, losses, train, weights

OUTER = {"sampling.exact_outer": True}


@contextmanager
def parts_of(tables, folder, *settings):
    config = build_config(SMALL, {"graph": tables.path, "output": folder / "run"}, *settings)
    with set_up(make_plan(config, False), Worker(Scratch(folder / "scratch"), torch.device("cpu"))) as parts:
        yield parts


def tables_in(folder):
    return {path: path.stat().st_mtime_ns for path in (folder / "scratch").glob("*/ready/aggregated")}


@models(
    *CORE,
    *["gcn,norm=mean", "gcn,layers=1", "gcn,residual=true", "gcn,gate=true,layers=3", "polynomial"],
    *["chebnet,order=1", "chebnet,order=3,residual=true", "chebnet,layers=1"],
    *["graphsage,aggregator=max", "graphsage,gate=true", "graphsage,layers=3,layer_norm=true"],
)
@pytest.mark.parametrize("directed", [False, True])
def test_it_equals_all_neighbours_in_outputs_and_gradients_in_both_views(tmp_path, model, directed):
    tables = graphs.awkward().store(tmp_path / "graph", directed=directed)
    model = model | ({"model.lambda_max": 1.7} if directed else {})
    nodes = torch.arange(60, dtype=torch.int32)
    with parts_of(tables, tmp_path, model, EXACTLY) as parts:
        network, task, feed = parts.network.model, parts.network.task, parts.feed
        for reach, view in [(feed.training, task.training_view), (feed.scoring, task.scoring_view)]:
            graph = parts.hosted.graph(view)
            samplers = reach.sampler(graph), Sampler(graph, [-1] * network.hops, network.reads_table)
            short, long = (sampler.sample(nodes, 0) for sampler in samplers)
            assert len(short.blocks) == len(long.blocks) - network.stack[0].hops
            outputs = [network(batch).outputs for batch in (short, long)]
            gradients = [torch.autograd.grad(out.sin().sum(), list(network.parameters())) for out in outputs]
            torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)
            torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
        assert feed.training.table != feed.scoring.table


@pytest.mark.parametrize(
    ("settings", "sampled", "is_precomputed"),
    [
        ({"model.layers": 3}, [15, 10, 5], False),
        ({"model.layers": 3} | OUTER, [15, 10], True),
        ({"model.name": "chebnet"} | OUTER, [15, 10], True),
        ({"sampling.fanouts": [4, 3]} | OUTER, [4], True),
        ({"sampling.fanouts": [4, -1]}, [4], True),
        ({"sampling.fanouts": [4, 3, 2, -1], "model.name": "chebnet"}, [4, 3, 2, -1], False),
        ({"model.input_dropout": 0.1} | OUTER, [15, 10], False),
        ({"model.aggregator": "pool"} | OUTER, [15, 10], False),
        ({"model.name": "gat"} | OUTER, [15, 10], False),
        ({"task": "link_prediction"} | OUTER, [15, 10], False),
        ({"task": "embedding", "sampling.fanouts": -1}, [-1, -1], False),
        ({"model.name": "chebnet", "model.order": 0} | OUTER, [], False),
    ],
)
def test_it_is_made_only_where_it_can_be(awkward, tmp_path, settings, sampled, is_precomputed):
    with parts_of(awkward, tmp_path, settings) as parts:
        for reach in (parts.feed.training, parts.feed.scoring):
            assert (reach.fanouts, reach.table != FEATURES) == (sampled, is_precomputed)
    assert len(tables_in(tmp_path)) == 2 * is_precomputed


def test_later_runs_share_it_only_if_it_is_the_same_for_them(awkward, tmp_path):
    def after(settings):
        with parts_of(awkward, tmp_path, OUTER, {"model.name": "chebnet"}, settings):
            return tables_in(tmp_path)

    assert after({}) == after({"model.hidden": 5, "model.layers": 3, "seed": 1, "model.residual": True})
    others = [{"model.lambda_max": 1.5}, {"model.name": "polynomial"}, {"model.order": 1}]
    assert [len(after(settings)) for settings in others] == [4, 6, 8]


def test_the_stored_config_keeps_the_fanouts_for_a_model_that_cannot_precompute(awkward, tmp_path):
    train(awkward.path, tmp_path, OUTER)
    assert dist_gnn.config.parse_yaml((tmp_path / "config.yaml").read_text(), "")["sampling"]["fanouts"] == [
        15,
        10,
    ]


def test_a_full_disk_costs_time_and_changes_no_result(awkward, tmp_path, monkeypatch, caplog):
    roomy = train(awkward.path, tmp_path / "roomy", EXACTLY)
    usage = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    full = train(awkward.path, tmp_path / "full", EXACTLY, {"cluster.scratch": tmp_path / "scratch"})
    assert "no room for the precomputed first layer" in caplog.text
    assert not tables_in(tmp_path)
    assert_allclose(losses(full), losses(roomy), atol=1e-5)


@models(*CORE)
def test_a_resumed_run_precomputes_as_it_did_at_first(awkward, tmp_path, model):
    settings = model | NOISILY | OUTER | {"cluster.scratch": tmp_path / "scratch"}
    train(awkward.path, tmp_path / "calm", settings)
    with crashing_after(5):
        train(awkward.path, tmp_path / "rough", settings)
    shutil.rmtree(tmp_path / "scratch")
    assert train(awkward.path, tmp_path / "rough", settings)["restarts"] == 1
    torch.testing.assert_close(weights(tmp_path / "rough"), weights(tmp_path / "calm"), rtol=0, atol=0)
