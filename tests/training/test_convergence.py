"""When a run stops, its learning rate, fine-tuning and calibration."""

import numpy as np
import pandas as pd
import pytest
import torch

import dist_gnn
from dist_gnn.config import TrainConfig
from dist_gnn.training.recording.progress import is_better, trend_of
from tests.support.runs import NOISILY, crashing_after, losses, matrix, predicted, train, weights

AUTO = {"train.patience": "auto", "train.schedule": "plateau", "train.weight_decay": "auto"}


@pytest.mark.parametrize(("steps", "waits"), [(1, 153), (10, 18), (10_000, 6)])
def test_short_epochs_get_more_patience(steps, waits):
    flat = [{"steps": steps, "loss": 1.0, "val_loss": 1.0, "val": 0.5}] * 200
    assert [trend_of(flat[: 1 + n], False).has_converged for n in (waits - 1, waits)] == [False, True]
    assert trend_of(flat[: 1 + waits], False).lr_factor == 1 / 8


def test_a_run_says_why_it_stopped(awkward, tmp_path):
    assert "train.epochs" in train(awkward.path, tmp_path / "a")["stopped"]
    patient = {"train.epochs": 500, "train.batch_size": 2}
    assert "train.patience" in train(awkward.path, tmp_path / "b", patient, {"train.patience": 2})["stopped"]
    assert "converged" in train(awkward.path, tmp_path / "c", patient, AUTO)["stopped"]


def test_the_schedule_ignores_epochs_and_patience(awkward, tmp_path):
    settings = NOISILY | AUTO | {"train.batch_size": 1, "train.epochs": 14, "train.patience": None}
    settings |= {"cluster.checkpoint_seconds": 30}
    whole = train(awkward.path, tmp_path / "whole", settings)
    train(awkward.path, tmp_path / "parts", settings, {"train.epochs": 6, "train.patience": 50})
    parts = train(awkward.path, tmp_path / "parts", settings)
    assert whole["epochs"][-1]["lr"] < whole["epochs"][0]["lr"] == 0.01
    np.testing.assert_allclose(losses(parts), losses(whole), rtol=1e-6)


def test_fine_tuning_keeps_its_start_if_training_does_harm(generated, trained, tmp_path):
    before = dist_gnn.inspect(trained)
    ruinous = {"train.init_from": str(trained), "model.hidden": 16, "train.lr": 5, "train.epochs": 2}
    with crashing_after(3):
        train(generated / "graph", tmp_path / "run", ruinous, {"cluster.checkpoint_seconds": 0})
    result = train(generated / "graph", tmp_path / "run", ruinous)
    assert (result["best_epoch"], result["val"], result["start_val"]) == (0, before["val"], before["val"])
    torch.testing.assert_close(weights(tmp_path / "run"), weights(trained))


def test_a_temperature_mends_an_overconfident_model_and_keeps_its_labels(generated, tmp_path):
    rash = {"train.lr": 0.5, "model.dropout": 0, "model.layers": 1, "train.epochs": 3, "train.batch_size": 32}
    found = {}
    for name, calibrates in {"raw": False, "fitted": True}.items():
        train(generated / "graph", tmp_path / name, rash, {"train.calibrate": calibrates})
        found[name] = predicted(tmp_path / name, tmp_path / f"{name}.parquet").set_index("id", drop=False)
    assert found["raw"].label.equals(found["fitted"].label)
    nodes = pd.read_parquet(generated / "nodes.parquet").query("split == 'test'")
    errors = {}
    for name, rows in found.items():
        stated = matrix(rows, nodes.id).max(1)
        gaps = stated - (rows.label[nodes.id].to_numpy() == nodes.label.to_numpy())
        errors[name] = np.abs(np.bincount(np.minimum(14, (15 * stated).astype(int)), gaps)).sum() / len(nodes)
        assert dist_gnn.evaluate(tmp_path / name)["calibration_error"] == pytest.approx(
            errors[name], abs=1e-4
        )
    assert errors["fitted"] < errors["raw"]


def test_weights_that_only_decay_never_become_subnormal(awkward, tmp_path):
    nodes = awkward.nodes.assign(
        features=[row * np.float32([0, 1, 1, 1, 1, 1]) for row in awkward.nodes.features]
    )
    dist_gnn.partition(nodes.assign(split="train"), awkward.edges, tmp_path / "graph")
    settings = {"model.layers": 1, "train.weight_decay": 0.01, "train.batch_size": 1, "train.epochs": 25}
    train(tmp_path / "graph", tmp_path / "run", settings)
    assert weights(tmp_path / "run")["model.layers.0.linear.weight"][:, 0].abs().min() == 0


def test_a_score_without_a_loss_that_only_creeps_ends_the_run():
    creeping = [{"steps": 25, "loss": 1 / n, "val_loss": None, "val": 0.2 + n / 10**4} for n in range(1, 14)]
    assert not trend_of(creeping[:-1], False).has_converged
    assert trend_of(creeping, False).has_converged


def test_a_score_that_differs_only_by_rounding_is_no_better():
    config = TrainConfig(metric="map@3")
    assert not is_better(0.06642512077294686, 0.06642512077294685, config)
    assert is_better(0.066426, 0.066425, config)
