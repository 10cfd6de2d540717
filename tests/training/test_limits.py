"""A setting that cannot work is refused at once, and one that does not apply is pointed out."""

import json
import os

import pytest

from dist_gnn.config import LIMITS
from tests.support.runs import command, losses, mistake, train
from tests.support.timed import timed


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model.hidden": 10**6}, ["model.hidden", "16,384"]),
        ({"train.negatives": 10**9}, ["train.negatives", "10,000"]),
        ({"model.layers": 10**5}, ["model.layers", 256]),
        ({"model.order": 10**5}, ["model.order", 64]),
        ({"model.embedding_width": 10**7}, ["model.embedding_width", "4,096"]),
        ({"seed": 2**64}, ["seed"]),
        ({"model.hidden": 16384, "model.layers": 256}, ["parameters", "200,000,000"]),
        ({"task": "link_prediction", "train.metric": "recall@1001"}, ["from 1 to 1000"]),
        ({"task": "link_prediction", "train.metric": "ndcg@0"}, ["from 1 to 1000"]),
    ],
    ids=range(9),
)
def test_a_setting_past_its_limit_names_the_limit(five, tmp_path, settings, words):
    with mistake(*words):
        train(five.path, tmp_path / "run", settings)
    assert not (tmp_path / "run").exists()


def test_each_relation_counts_towards_the_models_size(shop, tmp_path):
    with mistake("parameters", "200,000,000"):
        train(shop.path, tmp_path, {"model.hidden": 8192, "model.layers": 3})


def test_a_stored_run_that_is_past_a_limit_still_resumes(five, tmp_path, monkeypatch):
    train(five.path, tmp_path)
    monkeypatch.setitem(LIMITS, "model.hidden", 4)
    assert len(train(five.path, tmp_path, {"train.epochs": 5})["epochs"]) == 5


@pytest.mark.slow
def test_bf16_on_a_processor_without_it_is_fp32_with_a_notice(five, tmp_path):
    expected = train(five.path, tmp_path / "fp32")
    words = [tmp_path / "fp32/config.yaml", f"output={tmp_path / 'bf16'}", "train.precision=bf16", "--json"]
    done = command("train", *words, env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"})
    assert "Steps use fp32" in done.stderr
    assert losses(json.loads(done.stdout)) == pytest.approx(losses(expected), abs=1e-5)


def test_a_run_says_that_exact_outer_does_not_apply(five, tmp_path, caplog):
    train(five.path, tmp_path / "plain", {"sampling.exact_outer": True})
    assert "does not apply" not in caplog.text
    train(timed("plain").store(tmp_path / "graph").path, tmp_path / "timed", {"sampling.exact_outer": True})
    assert "sampling.exact_outer does not apply" in caplog.text
