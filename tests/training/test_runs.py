import json
import shutil

import pandas as pd
import pytest
import torch
import yaml
from numpy.testing import assert_allclose

import dist_gnn
from dist_gnn.kernels.hardware import has_bf16
from dist_gnn.loader.schedule import Schedule
from dist_gnn.loader.shard.local import nodes_in
from dist_gnn.loader.shard.ranges import Ranges
from tests.support import graphs
from tests.support.runs import EXACTLY, NOISILY, logged, losses, mistake, train, weights


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model.hiden": 3}, ["'model.hiden'", "'model.hidden'"]),
        ({"train.learning_rate": 3}, ["'train.lr'"]),
        ({"epochs": 3}, ["'train.epochs'"]),
        ({"model.name": "graphsag"}, ["'graphsage'"]),
        ({"task": "node_clasification"}, ["'node_classification'"]),
        ({"train.metric": "f1"}, ["'f1'", "macro_f1"]),
        ({"train.lr": -1}, ["train.lr", "-1"]),
        ({"sampling.fanouts": [5, 5, 5]}, ["3 numbers", "2 hops"]),
        ({"sampling.fanouts": [5, 5], "model.name": "chebnet"}, ["4 hops"]),
        ({"sampling.fanouts": 0}, ["sampling.fanouts", "-1"]),
        ({"cluster.workers": [3, 2]}, ["cluster.workers", "min <= max"]),
        ({"graph": "nowhere"}, ["nowhere", "partition"]),
    ],
)
def test_a_bad_setting_is_refused_before_anything_is_written(five, tmp_path, settings, words):
    with mistake(*words):
        train(five.path, tmp_path / "run", settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_gpu_that_is_not_there_is_refused(five, tmp_path):
    with mistake("cluster.gpus", "no GPU"):
        train(five.path, tmp_path, {"cluster.gpus": 1})


@pytest.mark.parametrize("change", [{"split": "test"}, {"label": None}])
def test_a_graph_without_training_nodes_is_refused(tmp_path, change):
    tables = graphs.five()
    dist_gnn.partition(tables.nodes.assign(**change), tables.edges, tmp_path / "graph")
    with mistake("no training nodes"):
        train(tmp_path / "graph", tmp_path / "run")


def test_a_run_holds_what_the_manual_says(trained):
    result = json.loads((trained / "result.json").read_text())
    assert result["epochs"] == logged(trained)
    assert result["classes"] == [0, 1, 2, 3]
    assert result["best_epoch"] == max(result["epochs"], key=lambda entry: entry["val"])["epoch"]
    assert yaml.safe_load((trained / "config.yaml").read_text())["sampling"]["fanouts"] == [15, 10]
    assert b"loss" in next((trained / "tensorboard").iterdir()).read_bytes()


def test_a_slow_layer_is_charged_to_computing(awkward, tmp_path):
    result = train(awkward.path, tmp_path, NOISILY, {"model.name": "tests.support.own_model:Dawdling"})
    for entry in result["epochs"]:
        assert entry["train_seconds"] >= entry["computing_seconds"] >= 0.05 * entry["steps"]
        assert min(entry[f"{name}_seconds"] for name in ("sampling", "fetching")) > 0
    assert entry["waiting_seconds"] == 0  # there is no other worker


def test_a_finished_run_is_repeated_continued_or_replaced_as_asked(awkward, tmp_path):
    run, heard = tmp_path / "run", []
    first = train(awkward.path, run, NOISILY)
    assert train(awkward.path, run, NOISILY, on_epoch=heard.append) == first
    with mistake("train.lr was 0.01 and is now 0.5", "--overwrite"):
        train(awkward.path, run, NOISILY, {"train.lr": 0.5})
    longer = train(awkward.path, run, NOISILY, {"train.epochs": 6}, on_epoch=heard.append)
    assert heard == longer["epochs"][4:]
    assert longer["restarts"] == 0
    assert_allclose(
        losses(longer), losses(train(awkward.path, tmp_path / "straight", NOISILY, {"train.epochs": 6}))
    )
    assert (
        len(train(awkward.path, run, {"train.epochs": 1}, overwrite=True)["epochs"]) == len(logged(run)) == 1
    )


def test_a_graph_that_changed_under_its_name_does_not_resume(tmp_path):
    tables = graphs.five().store(tmp_path / "graph")
    train(tables.path, tmp_path / "run")
    dist_gnn.partition(tables.nodes, tables.edges[1:], tables.path, overwrite=True)
    with mistake("has changed"):
        train(tables.path, tmp_path / "run", {"train.epochs": 9})


def test_early_stopping_keeps_the_best_model(awkward, tmp_path):
    stopped = train(awkward.path, tmp_path / "stopped", EXACTLY, {"train.epochs": 200, "train.patience": 5})
    assert len(stopped["epochs"]) == stopped["best_epoch"] + 5
    train(awkward.path, tmp_path / "best", EXACTLY, {"train.epochs": stopped["best_epoch"]})
    torch.testing.assert_close(weights(tmp_path / "stopped"), weights(tmp_path / "best"))


def test_a_diverging_loss_names_the_learning_rate(awkward, tmp_path):
    with mistake("train.lr"):
        train(awkward.path, tmp_path, {"train.lr": 1e30})


def test_bf16_learns_as_well(generated, trained, tmp_path):
    halved = train(
        generated / "graph",
        tmp_path,
        {"train.batch_size": 256, "model.hidden": 16, "train.precision": "bf16"},
    )
    full = dist_gnn.inspect(trained)
    assert (list(losses(halved)) != list(losses(full))) == has_bf16(torch.device("cpu"))
    assert halved["test"] == pytest.approx(full["test"], abs=0.02)


def test_a_grown_graph_starts_from_an_earlier_model(generated, trained, tmp_path):
    for name in ("nodes", "edges"):
        (tmp_path / name).mkdir()
        shutil.copy(generated / f"{name}.parquet", tmp_path / name / "old.parquet")
    shutil.copy(generated / "new_edges.parquet", tmp_path / "edges")
    pd.read_parquet(generated / "new_nodes.parquet").assign(split="train").to_parquet(
        tmp_path / "nodes/new.parquet"
    )
    assert dist_gnn.partition(tmp_path / "nodes", tmp_path / "edges", tmp_path / "graph")["nodes"] == 3050
    warm = train(tmp_path / "graph", tmp_path / "run", {"train.init_from": str(trained), "model.hidden": 16})
    assert losses(warm)[0] < losses(dist_gnn.inspect(trained))[0] / 2
    with mistake("model.hidden=16"):
        train(tmp_path / "graph", tmp_path / "other", {"train.init_from": str(trained)})


@pytest.mark.parametrize("seed", range(5))
def test_an_epoch_visits_each_example_once_in_steps_that_ignore_the_workers(seed):
    whole = Schedule(50, Ranges.between(0, 50), 0, 1, 8, seed).epoch(1)
    assert sorted(torch.cat(whole).tolist()) == list(range(50))
    assert [len(step) for step in whole] == [8] * 6 + [2]
    apart = Ranges.union([range(13), range(40, 50)])
    places = [(apart, 0, 2), (apart, 1, 2), (Ranges(), 0, 1), (Ranges.between(13, 40), 0, 1)]
    shares = [
        [nodes_in(own)[step] for step in Schedule(50, own, local_rank, local_workers, 8, seed).epoch(1)]
        for own, local_rank, local_workers in places
    ]
    assert [sorted(torch.cat(step).tolist()) for step in zip(*shares, strict=True)] == [
        step.tolist() for step in whole
    ]
    assert whole[0].tolist() != Schedule(50, Ranges.between(0, 50), 0, 1, 8, seed).epoch(2)[0].tolist()


def test_a_layer_with_a_transposed_weight_trains_and_resumes(awkward, tmp_path):
    model = {"model.name": "tests.support.own_model:Transposed"}
    train(awkward.path, tmp_path / "run", model, {"train.epochs": 2})
    resumed, calm = (train(awkward.path, tmp_path / name, model) for name in ("run", "calm"))
    assert list(losses(resumed)) == list(losses(calm))


def test_batch_norm_on_two_workers_scores_as_the_saved_model_does(generated, on_machines, tmp_path):
    settings = {"model.name": "tests.support.own_model:Normalised", "train.epochs": 1}
    with on_machines(1, 1):
        result = train(generated / "graph", tmp_path, settings, {"train.batch_size": 512})
    assert weights(tmp_path)["model.layers.0.module.norm.running_mean"].any()
    assert dist_gnn.evaluate(tmp_path)["score"] == result["test"]
