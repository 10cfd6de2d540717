"""No setting is ignored in silence."""

import pytest
import torch

from dist_gnn import UserError
from dist_gnn.models import LAYERS
from tests.support import graphs
from tests.support.manual import ROOT
from tests.support.runs import mistake, train, weights

OWN = {
    "aggregator": "max",
    "norm": "mean",
    "order": 1,
    "lambda_max": 1.5,
    "heads": 2,
    "tolerance": 0.3,
    "max_hops": 2,
    "eigenvectors": 3,
}


def unused(caplog, graph, output, settings):
    caplog.set_level("INFO", "dist_gnn")
    train(graph, output, settings, {"train.epochs": 1})
    return {line.split()[0] for line in caplog.messages if "has no effect" in line}


@pytest.mark.parametrize("name", LAYERS)
def test_a_model_names_the_settings_that_the_manual_gives_to_other_models(awkward, tmp_path, caplog, name):
    rows = [
        line.split("|")
        for line in (ROOT / "docs/reference/models.md").read_text().splitlines()
        if line[:3] == "| `"
    ]
    (own,) = [cells[3] for cells in rows if f"`{name}`" in cells[1]]
    settings = {f"model.{key}": value for key, value in OWN.items()}
    found = unused(caplog, awkward.path, tmp_path, settings | {"model.name": name, "train.inductive": False})
    assert found == {f"model.{key}" for key in OWN if f"`{key}`" not in own}


SPECTRAL = {"model.name": "spectral", "model.eigenvectors": 3, "train.inductive": False}
LEFTOVERS = {
    "model.embedding_width": 8,
    "model.max_embeddings": 9,
    "model.windows": "auto",
    "model.repeats": True,
    "model.readout": "max",
    "model.clusters": 2,
    "train.calibrate": True,
    "train.threshold": "auto",
    "train.negatives": 2,
    "train.link_loss": "ranking",
    "train.inductive": True,
}


@pytest.mark.parametrize(
    ("task", "used"),
    [
        ("node_classification", "train.calibrate train.inductive"),
        ("link_prediction", "model.repeats train.negatives train.link_loss"),
        ("embedding", "model.clusters train.negatives train.link_loss"),
    ],
)
def test_a_task_names_the_settings_of_other_tasks(awkward, tmp_path, caplog, task, used):
    assert (
        unused(caplog, awkward.path, tmp_path, LEFTOVERS | {"task": task}) == LEFTOVERS.keys() - used.split()
    )


@pytest.mark.parametrize(
    ("model", "ignored"),
    [
        ({"model.name": "fixed_point"}, {"model.layers": 3}),
        ({"model.layers": 1}, {"model.layer_norm": True, "model.dropout": 0.1}),
        ({"model.name": "chebnet", "model.order": 0}, {"sampling.fanouts": 3, "sampling.method": "labor"}),
    ],
)
def test_a_setting_that_is_said_to_have_no_effect_has_none(awkward, tmp_path, caplog, model, ignored):
    assert unused(caplog, awkward.path, tmp_path / "with", model | ignored) == ignored.keys()
    train(awkward.path, tmp_path / "without", model, {"train.epochs": 1})
    torch.testing.assert_close(weights(tmp_path / "with"), weights(tmp_path / "without"))


@pytest.mark.parametrize("task", ["node_regression", "link_prediction"])
def test_class_weights_without_classes_are_refused(tmp_path, task):
    tables = graphs.five()
    graphs.Tables(tables.nodes.assign(label=range(5)), tables.edges).store(tmp_path / "graph")
    with mistake("train.class_weights is for classification"):
        train(tmp_path / "graph", tmp_path / "run", {"task": task, "train.class_weights": "balanced"})


@pytest.mark.parametrize("task", ["link_prediction", "embedding"])
def test_spectral_on_links_blames_the_task_and_not_a_setting(awkward, tmp_path, task):
    with pytest.raises(UserError, match=f"{task} must hide the edges") as caught:
        train(awkward.path, tmp_path, SPECTRAL | {"task": task})
    assert "train.inductive" not in str(caught.value)
