"""What `train` chooses when it is given only a graph and an output."""

import logging

import numpy as np
import pandas as pd
import pytest
import yaml

import dist_gnn
from dist_gnn.config import AUTO_KEYS, build_config, flatten
from dist_gnn.models import LAYERS
from dist_gnn.training.planning import recipe
from dist_gnn.training.planning.plan import make_plan
from tests.support import graphs
from tests.support.runs import command, mistake, weights
from tests.support.searches import FIXED

COUNT = 120
RANDOM = np.random.default_rng(0)
NODES = pd.DataFrame({"id": range(COUNT), "label": np.arange(COUNT) % 3})
EDGES = pd.DataFrame({"src": np.arange(600) % COUNT, "dst": RANDOM.integers(COUNT, size=600)})
NUMBERS = {"size": RANDOM.random(COUNT)}
VECTORS = {"features": list(RANDOM.random((COUNT, 40)))}


def stored(folder, columns=NUMBERS, edges=EDGES, **options):
    dist_gnn.partition(NODES.assign(**columns), edges, folder / "graph", **options)
    return folder / "graph"


def chosen(graph, settings={}):  # noqa: B006
    config = build_config({"graph": graph, "output": graph.with_name("run")}, settings)
    return flatten(make_plan(config, overwrite=False).model_spec.config.model_dump())


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        (np.arange(COUNT) % 2 == 0, "node_classification"),
        (np.resize(["a", "b", "c"], COUNT), "node_classification"),
        (np.arange(COUNT) % 30, "node_classification"),
        (np.arange(COUNT) % 3 * 1.0, "node_classification"),
        (np.resize([0.5, 1.5], COUNT), "node_classification"),
        (RANDOM.random(COUNT), "node_regression"),
        (RANDOM.geometric(0.02, COUNT), "node_regression"),
    ],
    ids=["flags", "names", "codes", "whole floats", "two fractions", "fractions", "counts"],
)
def test_the_task_follows_the_labels(tmp_path, labels, task):
    assert chosen(stored(tmp_path, NUMBERS | {"label": labels}))["task"] == task


def test_the_task_follows_the_table_that_has_the_labels(tmp_path):
    tables, labels = graphs.molecules()
    nodes = tables.nodes.drop(columns=["label", "split"], errors="ignore")
    dist_gnn.partition(nodes, tables.edges, tmp_path / "graphs", graphs=labels)
    assert chosen(tmp_path / "graphs")["task"] == "graph_classification"
    dist_gnn.partition(NODES[["id"]], EDGES.assign(label=(EDGES.src + EDGES.dst) % 2), tmp_path / "edges")
    assert chosen(tmp_path / "edges")["task"] == "edge_classification"


def test_floats_that_are_said_to_be_classes_get_a_warning(tmp_path, caplog):
    graph = stored(tmp_path, NUMBERS | {"label": np.arange(COUNT) % 12 / 7})
    assert "different floats" not in caplog.text
    assert chosen(graph, {"task": "node_classification"})["task"] == "node_classification"
    assert "12 different floats" in caplog.text


@pytest.mark.parametrize(
    ("columns", "options", "expected"),
    [
        (
            NUMBERS,
            {},
            {"model.number_bins": 128, "model.residual": "identity", "sampling.exact_outer": False},
        ),
        ({"city": np.resize(["Oslo", "Rome"], COUNT)}, {}, {"model.number_bins": False}),
        (VECTORS, {}, {"model.name": "gcn", "model.number_bins": False, "sampling.exact_outer": True}),
        ({}, {}, {"model.embeddings": True, "model.label_inputs": True}),
        (
            NUMBERS | {"day": np.arange(COUNT)},
            {"time_column": "day"},
            {"model.windows": "auto", "sampling.method": "latest", "model.label_inputs": False},
        ),
    ],
    ids=["numbers", "categories", "vectors", "nothing", "time"],
)
def test_the_recipe_follows_the_columns_and_warns_of_no_choice(tmp_path, caplog, columns, options, expected):
    graph = stored(tmp_path, columns, **options)
    caplog.clear()
    with caplog.at_level(logging.INFO, "dist_gnn"):
        dist_gnn.train({"graph": graph, "output": tmp_path / "run"}, "train.epochs=1")
    settings = flatten(yaml.safe_load((tmp_path / "run/config.yaml").read_text()))
    assert {key: settings[key] for key in expected} == expected
    assert "Chose task=node_classification model." in caplog.text
    assert "no effect" not in caplog.text and "does not apply" not in caplog.text


def test_a_named_model_gets_its_own_formula_and_a_given_setting_is_kept(tmp_path):
    graph = stored(tmp_path)
    named = chosen(graph, {"model.name": "gcn", "train.lr": 0.5})
    assert [named[f"model.{key}"] for key in ("residual", "layer_norm", "dense_layers")] == [False, False, 0]
    assert (named["train.lr"], named["model.number_bins"]) == (0.5, 128)
    assert chosen(graph, {"model.number_bins": False})["model.number_bins"] is False


def test_the_word_auto_is_the_same_as_no_setting(tmp_path):
    graph = stored(tmp_path, VECTORS)
    own_meaning = {"model.embeddings", "model.windows"}
    assert chosen(graph, dict.fromkeys(set(AUTO_KEYS) - own_meaning, "auto")) == chosen(graph)


def test_a_run_keeps_its_settings_when_the_recipe_changes(tmp_path, monkeypatch):
    graph = stored(tmp_path)
    dist_gnn.train({"graph": graph, "output": tmp_path / "whole"}, "train.epochs=2")
    dist_gnn.train({"graph": graph, "output": tmp_path / "run"}, "train.epochs=1")
    monkeypatch.setitem(recipe._ON_COLUMNS, "model.hidden", 7)
    dist_gnn.train({"graph": graph, "output": tmp_path / "run"}, "train.epochs=2")
    whole = weights(tmp_path / "whole")
    assert all(weight.equal(whole[name]) for name, weight in weights(tmp_path / "run").items())
    with mistake("model.hidden was 128 and is now 7"):
        dist_gnn.train({"graph": graph, "output": tmp_path / "run"}, "model.hidden=7")


def test_a_search_keeps_its_settings_when_the_recipe_changes(tmp_path, monkeypatch):
    words = f"graph={stored(tmp_path)}", f"output={tmp_path / 'run'}", *FIXED, "train.epochs=1"
    result = dist_gnn.tune(*words, minutes=60)
    monkeypatch.setitem(recipe._ON_COLUMNS, "model.number_bins", 7)
    assert dist_gnn.tune(*words, minutes=60) == result


def test_a_finished_run_names_the_limit_that_stopped_it(tmp_path, caplog):
    graph = stored(tmp_path)
    for limit in ("epochs", "patience"):
        with caplog.at_level(logging.INFO, "dist_gnn"):
            for _ in range(2):
                dist_gnn.train({"graph": graph, "output": tmp_path / limit, f"train.{limit}": 1})
        assert f"{limit} is already finished. Raise train.{limit}" in caplog.text


def test_another_task_in_the_same_output_is_refused_as_such(tmp_path):
    run = {"graph": stored(tmp_path), "output": tmp_path / "run", "train.epochs": 1}
    dist_gnn.train(run)
    with mistake("task was", "--overwrite"):
        dist_gnn.train(run, "task=node_regression")


def test_fine_tuning_takes_the_model_and_the_task_of_its_source(tmp_path):
    graph = stored(tmp_path)
    words = "train.epochs=1", "model.name=graphsage", "model.aggregator=max", "task=node_regression"
    dist_gnn.train({"graph": graph, "output": tmp_path / "old"}, *words)
    settings = chosen(graph, {"train.init_from": tmp_path / "old"})
    assert (settings["model.aggregator"], settings["model.residual"]) == ("max", False)
    assert settings["task"] == "node_regression"


@pytest.mark.parametrize(
    "setting", [{"train.metric": "accuracy"}, {"train.class_weights": "balanced"}, {"train.calibrate": True}]
)
def test_a_setting_for_classes_keeps_codes_from_being_taken_for_quantities(tmp_path, setting):
    graph = stored(tmp_path, NUMBERS | {"label": np.arange(COUNT) % 50 * 10})
    assert chosen(graph)["task"] == "node_regression"
    assert chosen(graph, setting)["task"] == "node_classification"


def test_whole_numbers_that_may_be_counts_get_a_hint(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "dist_gnn"):
        chosen(stored(tmp_path, NUMBERS | {"label": np.arange(COUNT) % 12}))
    assert "12 classes. If they are counts, give task=node_regression" in caplog.text


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"sampling.fanouts": [5, 5, 5]}, {"model.layers": 3}),
        (
            {"sampling.fanouts": [30], "train.link_loss": "ranking", "task": "link_prediction"},
            {"model.layers": 1},
        ),
        (
            {"sampling.eval_fanouts": [5, 5], "train.link_loss": "ranking", "task": "link_prediction"},
            {"model.layers": 2},
        ),
        ({"sampling.exact_outer": True}, {"model.number_bins": False, "model.degree_inputs": False}),
    ],
    ids=str,
)
def test_the_model_fits_the_sampling_that_is_given(tmp_path, settings, expected):
    settings = chosen(stored(tmp_path), settings)
    assert {key: settings[key] for key in expected} == expected


@pytest.mark.parametrize("name", LAYERS)
def test_every_model_trains_on_numbers_by_its_name_alone(tmp_path, name):
    run = {"graph": stored(tmp_path), "output": tmp_path / "run", "model.name": name}
    run |= {"model.eigenvectors": 16} if name == "spectral" else {}
    assert np.isfinite(dist_gnn.train(run, "train.epochs=1", "train.inductive=false")["epochs"][0]["loss"])


def test_the_command_needs_no_file_and_starts_no_ray(tmp_path):
    done = command("train", f"graph={stored(tmp_path)}", f"output={tmp_path / 'run'}", "train.epochs=1")
    assert done.returncode == 0 and "Chose " in done.stderr, done.stderr
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["cluster"]["workers"] == 0
