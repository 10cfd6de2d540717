"""Graphs and runs as each released format stored them. The samples are never written again."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import yaml
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import dist_gnn
from dist_gnn.files.location import Location
from dist_gnn.store.reader import StoredGraph
from tests.support import graphs, stored
from tests.support.history import content
from tests.support.runs import NOISILY, crashing_after, logged, matrix, mistake, predicted, train


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*")), ids=lambda path: path.name)
def sample(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "sample")


def test_a_stored_run_predicts_what_it_did(sample, tmp_path):
    expected = pd.read_csv(sample / "predictions.csv", converters={"scores": json.loads})
    found = predicted(sample / "run", tmp_path / "now.parquet", graph=sample / "graph")
    assert_allclose(matrix(found, expected.id), matrix(expected, expected.id), atol=1e-5)
    assert (dist_gnn.inspect(sample / "graph")["edges"], dist_gnn.inspect(sample / "run")["status"]) == (
        16,
        "finished",
    )


def test_a_stored_run_goes_on_from_its_checkpoint(sample):
    before, places = logged(sample / "run"), [f"graph={sample / 'graph'}", f"output={sample / 'run'}"]
    epochs = dist_gnn.train(sample / "run/config.yaml", *places, "train.epochs=3")["epochs"]
    assert (epochs[:2], len(epochs)) == (before, 3)


def test_a_stored_run_goes_on_with_the_defaults_that_it_stored(sample):
    settings = yaml.safe_load((sample / "run/config.yaml").read_text())
    stored_value = settings["train"].pop("inductive")
    dist_gnn.train(settings, f"graph={sample / 'graph'}", f"output={sample / 'run'}", "train.epochs=3")
    assert yaml.safe_load((sample / "run/config.yaml").read_text())["train"]["inductive"] == stored_value


def test_a_stored_run_stays_whole_while_it_is_replaced(sample, tmp_path):
    before = predicted(sample / "run", tmp_path / "out.parquet", graph=sample / "graph")
    with crashing_after(3):
        train(sample / "graph", sample / "run", NOISILY, {"train.batch_size": 1}, overwrite=True)
    assert_frame_equal(predicted(sample / "run", tmp_path / "out.parquet", graph=sample / "graph"), before)
    assert train(sample / "graph", sample / "run", NOISILY, {"train.batch_size": 1})["restarts"] == 1


@pytest.mark.parametrize("name", ["graph/manifest.json", "run/model.json", "run/snapshot.json"])
def test_a_later_format_asks_for_an_upgrade(sample, name):
    name = next(sample.glob(name.replace("/", "/files-*/")), name)
    if not (sample / name).exists():
        (sample / name).write_text("{}")
    (sample / name).write_text(json.dumps(json.loads((sample / name).read_text()) | {"format": 999}))
    with mistake("999", "Upgrade"):
        dist_gnn.load(sample / "run", graph=sample / "graph")


def test_links_of_format_1_keep_their_splits_scores_and_epochs(tmp_path):
    """The figures are the first release's."""
    sample = shutil.copytree(Path(__file__).with_name("links-in-format-1"), tmp_path / "sample")
    scores = dist_gnn.evaluate(sample / "run")
    assert [scores[name] for name in ("count", "roc_auc", "mrr")] == pytest.approx(
        [5, 0.5632, 0.246029], abs=1e-5
    )
    places = [f"graph={sample / 'graph'}", f"output={sample / 'run'}"]
    resumed = dist_gnn.train(sample / "run/config.yaml", *places, "train.epochs=2")
    assert resumed["epochs"][1]["loss"] == pytest.approx(1.376653, abs=1e-5)


def test_edges_get_the_splits_that_format_2_gave_them(tmp_path):
    sample = Path(__file__).with_name("format-2") / "graph"
    assert stored.edges(graphs.five().store(tmp_path).path, "split") == stored.edges(sample, "split")


def test_a_typed_and_timed_graph_of_three_versions_predicts_what_it_did(tmp_path):
    sample = shutil.copytree(Path(__file__).with_name("versions-in-format-2"), tmp_path / "sample")
    expected = pd.read_csv(sample / "predictions.csv", converters={"scores": json.loads})
    found = predicted(sample / "run", tmp_path / "now.parquet", graph=sample / "graph")
    assert sorted(found.id) == sorted(expected.id)
    assert_allclose(matrix(found, expected.id), matrix(expected, expected.id), atol=1e-5)
    assert dist_gnn.update(sample / "graph", compact=True)["version"] == 4


def test_a_run_that_is_tied_to_format_2s_node_numbers_predicts_and_resumes_as_it_did(tmp_path, caplog):
    """Its graph is updated, and it has `labels` and a spectral basis. The loss is that release's."""
    sample = shutil.copytree(Path(__file__).with_name("spectral-in-format-2"), tmp_path / "sample")
    expected = pd.read_csv(sample / "predictions.csv", converters={"scores": json.loads})
    found = predicted(sample / "run", tmp_path / "now.parquet")
    assert_allclose(matrix(found, expected.id), matrix(expected, expected.id), atol=1e-5)
    assert dist_gnn.evaluate(sample / "run")["count"] == 3
    assert "has changed" not in caplog.text
    places = [
        f"{key}={sample / name}"
        for key, name in {"graph": "graph", "output": "run", "labels": "labels.csv"}.items()
    ]
    resumed = dist_gnn.train(sample / "run/config.yaml", *places, "train.epochs=3")
    assert resumed["epochs"][2]["loss"] == pytest.approx(0.686681, abs=1e-5)


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-3", "spectral-in-format-2"])
def test_a_stored_graph_takes_updates_and_keeps_its_versions(name, tmp_path):
    graph = shutil.copytree(Path(__file__).with_name(name) / "graph", tmp_path / "graph")
    before, version = content(graph), dist_gnn.inspect(graph)["version"]
    ids = next(StoredGraph(Location(graph)).scan("nodes", ["id"]))["id"]
    for key in ids[:2]:
        dist_gnn.update(graph, remove_nodes={"id": [key.as_py()]})
    after = content(graph)
    assert content(f"{graph}@{version}") == before != after
    dist_gnn.update(graph, compact=True)
    assert content(graph) == after


def test_a_graph_that_needs_a_later_part_of_its_format_asks_for_an_upgrade(tmp_path):
    graph = shutil.copytree(Path(__file__).with_name("format-3") / "graph", tmp_path / "graph")
    manifest = json.loads((graph / "manifest.json").read_text())
    (graph / "manifest.json").write_text(json.dumps(manifest | {"needs": ["history"]}))
    with mistake("'history'", "Upgrade"):
        dist_gnn.inspect(graph)


@pytest.mark.parametrize(("name", "loss"), [("timed", 0.677316), ("labelled", 0.682248)])
def test_every_extra_input_of_format_3_predicts_and_resumes_as_it_did(name, loss, tmp_path):
    """Ages, windows, degrees and ids, and then known labels. The losses are that release's."""
    sample = shutil.copytree(Path(__file__).with_name("inputs-in-format-3") / name, tmp_path / "sample")
    expected = pd.read_csv(sample / "predictions.csv", converters={"scores": json.loads})
    found = predicted(sample / "run", tmp_path / "now.parquet")
    assert_allclose(matrix(found, expected.id), matrix(expected, expected.id), atol=1e-5)
    places = [f"graph={sample / 'graph'}", f"output={sample / 'run'}"]
    resumed = dist_gnn.train(sample / "run/config.yaml", *places, "train.epochs=2")
    assert resumed["epochs"][1]["loss"] == pytest.approx(loss, abs=1e-5)
    assert json.loads((sample / "run/model.json").read_text())["format"] == 4
    assert dist_gnn.evaluate(sample / "run")["score"] == resumed["test"]


def test_the_inputs_keep_their_order_in_a_sorted_model_json_and_a_later_one_asks_for_an_upgrade(tmp_path):
    sample = shutil.copytree(Path(__file__).with_name("format-4"), tmp_path / "sample")
    file = next(sample.glob("run/files-*/model.json"))
    content = json.loads(file.read_text())
    del content["crc32"]
    file.write_text(json.dumps(content | {"inputs": dict(reversed(content["inputs"].items()))}))
    test_a_stored_run_predicts_what_it_did(sample, tmp_path)
    file.write_text(json.dumps(content | {"inputs": {"horoscope": {}}}))
    with mistake("'horoscope'", "Upgrade"):
        dist_gnn.load(sample / "run")


def test_a_stored_whole_model_passes_the_check_of_its_code_predicts_and_resumes(tmp_path):
    sample = shutil.copytree(Path(__file__).with_name("format-4"), tmp_path / "sample")
    expected = pd.read_csv(sample / "whole-predictions.csv", converters={"scores": json.loads})
    found = predicted(sample / "whole-run", tmp_path / "now.parquet")
    assert_allclose(matrix(found, expected.id), matrix(expected, expected.id), atol=1e-5)
    places = [f"graph={sample / 'graph'}", f"output={sample / 'whole-run'}"]
    assert len(dist_gnn.train(sample / "whole-run/config.yaml", *places, "train.epochs=3")["epochs"]) == 3


def test_links_that_ended_in_the_base_and_in_an_update_predict_what_they_did(tmp_path):
    """The run has windows along a path of two links."""
    sample = shutil.copytree(Path(__file__).with_name("moved-links-in-format-4"), tmp_path / "sample")
    expected = pd.read_csv(sample / "predictions.csv")
    for _ in ("as stored", "compacted"):
        asked = {"graph": sample / "graph", "ids": expected[["id", "time"]]}
        found = predicted(sample / "run", tmp_path / "now.parquet", **asked)
        assert_allclose(found.label, expected.label, atol=1e-5)
        dist_gnn.update(sample / "graph", compact=True)
