"""A user's loss, metric and optimiser, the cosine schedule and clipping."""

import sys

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn import metrics

import dist_gnn
from dist_gnn.config import build_config, parse_overrides
from dist_gnn.files import Location
from dist_gnn.run.folder import read_run
from dist_gnn.run.spec import ModelSpec
from dist_gnn.training.optimizer import restore_optimizer
from tests.support import recipes
from tests.support.runs import (
    EXACTLY,
    NOISILY,
    crashing_after,
    logged,
    losses,
    matrix,
    mistake,
    predicted,
    train,
    weights,
)

MINE = "tests.support.recipes"
WHOLE = {
    "model.name": f"{MINE}:Awkward",
    "model.format": "dgl",
    "model.args": {"outputs": "@outputs"},
    "sampling.fanouts": [-1],
}
RECIPE = {
    "train.loss": f"{MINE}:focal",
    "train.metric": f"{MINE}:improbability",
    "train.optimizer": "torch.optim:SGD",
    "train.optimizer_args": {"momentum": 0.9},
    "train.lr": 0.5,
    "train.weight_decay": 0.01,
    "train.schedule": "cosine",
    "train.clip": 0.1,
}


def with_labels(tables, folder, **columns):
    """The setting `labels`, and its table: the labelled nodes, with these columns."""
    table = tables.nodes[["id", "label", "split"]].assign(**columns).dropna(subset="split")
    table.to_parquet(folder / "labels.parquet")
    return {"labels": str(folder / "labels.parquet")}, table


def weighed(tables, folder):
    return with_labels(tables, folder, weight=np.random.default_rng(0).uniform(0, 5, len(tables.nodes)))


def test_training_equals_a_plain_loop(awkward, tmp_path):
    labels, table = weighed(awkward, tmp_path)
    result = train(awkward.path, run := tmp_path / "run", EXACTLY, WHOLE, RECIPE, labels)

    model = read_run(Location(run), ModelSpec.read).build().model.module.train()
    rows = table[table.split == "train"]
    x = torch.tensor(np.stack(awkward.nodes.features[rows.index]))
    y, w = torch.tensor(pd.Categorical(rows.label).codes).long(), torch.tensor(rows.weight.to_numpy())
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
    for entry in result["epochs"]:
        optimizer.zero_grad()
        loss = (recipes.focal(model(None, x), y) * w).sum() / w.sum()
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1 or entry["epoch"] > 1
        assert_allclose([entry["loss"], entry["lr"]], [loss.item(), *schedule.get_last_lr()], rtol=1e-5)
        optimizer.step()
        schedule.step()
        if entry["epoch"] == result["best_epoch"]:
            stored = {name.removeprefix("model.module."): value for name, value in weights(run).items()}
            torch.testing.assert_close(stored, dict(model.state_dict()))
    assert result["best_epoch"] == 1 + np.argmax([entry["val"] for entry in result["epochs"]])


@pytest.mark.parametrize(
    "model", [{"model.embeddings": True, "train.averaging": 0.5}, pytest.param(WHOLE, marks=pytest.mark.slow)]
)
def test_several_workers_equal_one_process(awkward, on_machines, tmp_path, model):
    settings = EXACTLY | model | RECIPE | weighed(awkward, tmp_path)[0]
    alone = train(awkward.path, tmp_path / "alone", settings)
    with on_machines(2, 1):
        together = train(awkward.path, tmp_path / "together", settings, {"cluster.workers": 3})
    assert_allclose(losses(together), losses(alone), rtol=1e-4)
    assert_allclose(together["test"], alone["test"], rtol=1e-4)
    torch.testing.assert_close(weights(tmp_path / "together"), weights(tmp_path / "alone"), atol=1e-4, rtol=0)


def test_a_worker_without_examples_does_not_dilute_the_buffers(five, on_machines, tmp_path):
    labels, _ = with_labels(five, tmp_path, split=["train", "val", "val", "val", "test"])
    settings = WHOLE | labels | {"model.args.normalises": True, "train.inductive": False, "train.epochs": 1}
    train(five.path, tmp_path / "alone", settings)
    with on_machines(2, 1):
        train(five.path, tmp_path / "together", settings, {"cluster.workers": 3})
    alone, together = (
        {name: value for name, value in weights(tmp_path / run).items() if "running" in name or "num" in name}
        for run in ("alone", "together")
    )
    assert together["model.module.norm.num_batches_tracked"] == 1
    torch.testing.assert_close(together, alone)


@pytest.mark.parametrize(
    "settings",
    [
        {"train.optimizer": "torch.optim:SGD", "train.averaging": 0.9},
        RECIPE | WHOLE | {"model.args.normalises": True},
        {"train.optimizer": f"{MINE}:Counting"},
        *(
            pytest.param(
                {"train.optimizer": f"torch.optim:{name}", "train.weight_decay": 0.01}, marks=pytest.mark.slow
            )
            for name in ["AdamW", "RMSprop", "NAdam", "Adagrad"]
        ),
    ],
    ids=lambda settings: settings["train.optimizer"],
)
def test_a_run_resumes_with_its_optimisers_state(awkward, tmp_path, caplog, settings):
    caplog.set_level("INFO", "dist_gnn")
    settings = NOISILY | settings | {"train.epochs": 2}
    whole = train(awkward.path, tmp_path / "whole", settings)
    with crashing_after(3):
        train(awkward.path, tmp_path / "resumed", settings)
    resumed = train(awkward.path, tmp_path / "resumed", settings)
    assert "Resuming at epoch 1, step 2" in caplog.text
    assert_allclose(losses(resumed), losses(whole), rtol=1e-9)
    torch.testing.assert_close(weights(tmp_path / "resumed"), weights(tmp_path / "whole"), rtol=0, atol=0)


def test_adams_state_is_read_from_an_earlier_checkpoint():
    optimizer = torch.optim.Adam([first := torch.zeros(2), second := torch.zeros(1)])
    tensors = {"b/step": torch.tensor(7.0), "a/step": torch.tensor(7.0), "a/exp_avg": torch.ones(2)}
    assert restore_optimizer(optimizer, tensors, ["a", "b"]) == 7
    assert optimizer.state[first]["exp_avg"].tolist() == [1, 1] and optimizer.state[second]["step"] == 7


def test_an_argument_may_be_written_with_an_exponent():
    words = ["graph=g", "output=o", "train.optimizer_args={eps: 1e-8, betas: [9e-1, 0.95], mode: e1}"]
    config = build_config(parse_overrides(words))
    assert config.train.optimizer_args == {"eps": 1e-8, "betas": [0.9, 0.95], "mode": "e1"}


def test_more_epochs_follow_the_longer_cosine(five, tmp_path):
    for epochs in (2, 4):
        train(five.path, tmp_path, {"train.schedule": "cosine", "train.lr": 1, "train.epochs": epochs})
    assert_allclose([entry["lr"] for entry in logged(tmp_path)], [1, 0.5, 0.5, 0.5 - 0.5**1.5])


SEVERAL = [[["a"], ["a", "b"], ["c"], ["b", "c"], ["b"]][row % 5] for row in range(60)]
COUNTS = np.arange(60) % 7 * 3


@pytest.mark.parametrize(
    ("loss", "label", "settings"),
    [
        ("cross_entropy", COUNTS, {"train.class_weights": "balanced"}),
        ("binary", SEVERAL, {}),
        ("squared", COUNTS, {"task": "node_regression"}),
    ],
)
def test_the_built_in_loss_can_be_written_by_hand(awkward, tmp_path, loss, label, settings):
    labels, table = with_labels(awkward, tmp_path, label=label)
    built_in = train(awkward.path, tmp_path / "built-in", labels, settings)
    by_hand = train(awkward.path, tmp_path / "by-hand", labels, settings, {"train.loss": f"{MINE}:{loss}"})
    unit = table[table.split == "train"].label.var(ddof=0) if loss == "squared" else 1
    assert_allclose(losses(by_hand), unit * losses(built_in), rtol=1e-4)


@pytest.mark.parametrize(
    ("metric", "built_in", "label", "task"),
    [
        ("average_precision_score", "average_precision", COUNTS > 8, "node_classification"),
        ("roc_auc_score", "roc_auc", np.minimum(np.arange(60) // 2, 9), "node_classification"),
        ("roc_auc_score", "roc_auc", SEVERAL, "node_classification"),
        ("r2_score", "r2", COUNTS, "node_regression"),
        ("roc_auc_score", "roc_auc", None, "link_prediction"),
    ],
    ids=["two classes", "absent classes", "several", "numbers", "links"],
)
def test_scikit_learns_metrics_equal_the_built_in_ones(awkward, tmp_path, metric, built_in, label, task):
    labels = {} if label is None else with_labels(awkward, tmp_path, label=label)[0]
    settings = {"task": task, "train.metric": (name := f"sklearn.metrics:{metric}"), "train.epochs": 1}
    result = train(awkward.path, tmp_path / "run", labels, settings)
    scores = dist_gnn.evaluate(tmp_path / "run")
    assert scores["metric"] == name
    assert_allclose([scores["score"], scores[name], result["test"]], scores[built_in], rtol=1e-5)


def test_a_metric_gets_the_labels_as_they_were_given(awkward, tmp_path):
    labels, _ = with_labels(awkward, tmp_path, label=COUNTS)
    settings = {"task": "node_regression", "train.metric": f"{MINE}:lowest_label", "train.epochs": 1}
    assert train(awkward.path, tmp_path / "run", labels, settings)["test"] == 0


def test_only_scoring_imports_the_metric_and_only_training_the_rest(awkward, tmp_path, monkeypatch):
    sources = {
        "train.loss": "from tests.support.recipes import focal as it",
        "train.optimizer": "from torch.optim import AdamW as it",
        "train.metric": "from tests.support.recipes import improbability as it",
    }
    modules = {key: key.replace(".", "_") for key in sources}
    for key, module in modules.items():
        (tmp_path / f"{module}.py").write_text(sources[key])
    monkeypatch.syspath_prepend(tmp_path)
    train(awkward.path, run := tmp_path / "run", {key: f"{module}:it" for key, module in modules.items()})
    for module in modules.values():
        del sys.modules[module]

    test = awkward.nodes[awkward.nodes.split == "test"]
    scores = matrix(predicted(run, tmp_path / "out.parquet"), test.id)
    dist_gnn.load(run).predict(ids=list(test.id))
    dist_gnn.inspect(run)
    dist_gnn.explain(run, int(test.id.iloc[0]))
    assert not sys.modules.keys() & modules.values()

    evaluated = dist_gnn.evaluate(run, baselines=True)
    dist_gnn.report(run, out=tmp_path / "report.html")
    assert sys.modules.keys() & modules.values() == {"train_metric"}
    del sys.modules["train_metric"]
    assert_allclose(evaluated["score"], metrics.log_loss(test.label, scores), rtol=1e-5)
    assert min(evaluated["baselines"].values()) > 0.5
    assert f"train_metric:it {evaluated['score']:.4f}" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"train.loss": "focal"}, ["module:name"]),
        ({"train.loss": f"{MINE}:fokal"}, ["Cannot import train.loss", "fokal"]),
        ({"train.loss": "torch.nn.functional:cross_entropy"}, ["(outputs: float32", "shape ()", "'none'"]),
        ({"train.loss": f"{MINE}:detached"}, ["no gradient"]),
        ({"train.loss": f"{MINE}:focal", "task": "link_prediction"}, ["classification and regression"]),
        ({"train.metric": f"{MINE}:one_argument"}, ["one_argument(labels: int64 array", "TypeError"]),
        ({"train.metric": f"{MINE}:by_example"}, ["returned int64 array", "one number"]),
        ({"train.metric": "sklearn.metrics:f1_score"}, ["probabilities"]),
        ({"train.optimizer": "builtins:print"}, ["subclass of torch.optim.Optimizer"]),
        ({"train.optimizer": "torch.optim:LBFGS"}, ["LBFGS.step()", "closure"]),
        ({"train.optimizer": f"{MINE}:Unstorable"}, ["Generator", "cannot store"]),
        ({"train.optimizer_args": {"momentum": 0.9}}, ["Adam(parameters, lr=0.01, momentum=0.9)"]),
        ({"train.optimizer_args": {"lr": 0.1}}, ["train.lr"]),
        ({"model.args": {"heads": 2}}, ["model.args", "model.format"]),
        ({"model.format": "pyg", "sampling.fanouts": [2]}, ["module:Class"]),
    ],
)
def test_a_mistake_is_explained_before_training_begins(awkward, tmp_path, settings, words):
    with mistake(*words):
        train(awkward.path, tmp_path / "run", settings)
    assert not list(tmp_path.glob("run/*"))


def test_a_whole_model_names_the_settings_of_our_layers(awkward, tmp_path, caplog):
    ours = {"model.layers": 3, "model.dropout": 0.1, "model.residual": True, "model.edge_inputs": True}
    train(awkward.path, tmp_path, WHOLE, ours, {"train.epochs": 1})
    named = [line.split()[0] for line in caplog.messages if "has no effect" in line]
    assert sorted(named) == sorted([*ours, "model.hidden"])


@pytest.mark.slow
def test_tune_and_report_take_a_whole_model_with_a_recipe(awkward, tmp_path):
    config = WHOLE | RECIPE | {"graph": str(awkward.path), "output": str(tmp_path / "run")}
    config |= {"sampling.fanouts": [2], "train.epochs": 2, "cluster.workers": 0, "cluster.gpus": 0}
    fixed = ["train.lr=0.5", "train.averaging=0", "train.batch_size=64", "model.label_inputs=false"]
    result = dist_gnn.tune(config, *fixed, "model.embeddings=false", minutes=60)
    changes = {trial["change"].partition("=")[0] for trial in result["trials"]}
    assert {"more inputs", "sampling.fanouts", "train.weight_decay"} <= changes
    assert not [change for change in changes if change.startswith("model.")]
    assert {trial["ended"] for trial in result["trials"]} == {"finished"}
    assert_allclose([entry["lr"] for entry in result["epochs"]], [0.5, 0.25])
    dist_gnn.report(tmp_path / "run", out=tmp_path / "report.html")
    assert f"improbability {result['test']:.4f}" in (tmp_path / "report.html").read_text()
