"""Drift: what it names, what it leaves alone, and that it never gets in a prediction's way."""

import math
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

import dist_gnn
from dist_gnn.cli.main import app
from dist_gnn.prediction.drift.histograms import Histogram, Values, indexes
from tests.support.runs import train
from tests.support.service import in_process

STORED = 1500
NEW = 400


def rows(seed, first, count):
    random = np.random.default_rng(seed)
    nodes = pd.DataFrame(
        {
            "id": np.arange(first, first + count),
            "amount": random.normal(50, 10, count),
            "age": random.exponential(5, count),
            "flag": random.integers(0, 2, count).astype(float),
            "country": random.choice(["de", "fr", "it", "es"], count, p=[0.4, 0.3, 0.2, 0.1]),
            "vector": random.normal(size=(count, 6)).tolist(),
        }
    )
    return nodes.assign(label=(nodes.amount + random.normal(0, 10, count) > 50).astype(int))


def arrivals(seed):
    """New nodes like the stored ones, with as many edges."""
    random = np.random.default_rng(seed + 1000)
    nodes = rows(seed, STORED, NEW).drop(columns="label")
    sources = nodes.id.repeat(random.poisson(8, NEW)).to_numpy()
    return nodes, pd.DataFrame({"src": sources, "dst": random.integers(0, STORED, len(sources))})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drift")
    ends = np.random.default_rng(1).integers(0, STORED, (4 * STORED, 2))
    edges = pd.DataFrame(ends, columns=["src", "dst"]).assign(fee=np.arange(len(ends)) % 7 / 2)
    dist_gnn.partition(rows(0, 0, STORED), edges[["src", "dst"]], folder / "graph", parts=2)
    dist_gnn.partition(
        rows(0, 0, STORED), edges.assign(label=ends.sum(1) % 2), folder / "paid", edge_features=["fee"]
    )
    train(folder / "graph", folder / "run", {"train.inductive": True})
    return folder / "run"


def test_the_index_is_the_textbook_one():
    def histogram(counts):
        codes = np.arange(len(counts)).repeat(counts)[:, None]
        return Values(codes, np.arange(len(codes)).repeat(2).reshape(-1, 2))

    then = Histogram.fitted(histogram([50_000, 50_000]))
    expected = (0.8 - 0.5) * math.log(0.8 / 0.5) + (0.2 - 0.5) * math.log(0.2 / 0.5)
    assert indexes(then, then.of(histogram([80_000, 20_000]))) == pytest.approx([expected], abs=1e-3)


@pytest.mark.parametrize("count", [1, 10, 40, NEW])
def test_nodes_like_those_of_training_have_not_drifted(run, count):
    nodes, edges = arrivals(count)
    found = dist_gnn.drift(run, nodes=nodes[:count], edges=edges[edges.src < STORED + count])
    assert (found["count"], found["drifted"]) == (count, [])
    assert set(found["columns"]) == {"amount", "age", "flag", "country", "vector"}


def test_the_stored_nodes_have_not_drifted_though_training_saw_few_of_their_edges(run, tmp_path, caplog):
    found = dist_gnn.drift(run)
    assert max(found["degree"], found["scores"], *found["columns"].values()) < 0.1
    dist_gnn.predict(run, tmp_path / "all.parquet")
    assert not caplog.text


SHIFTS = {
    "amount": lambda nodes: nodes.amount + 10,
    "age": lambda nodes: nodes.age + 5,
    "vector": lambda nodes: [[*vector[:5], vector[5] + 1] for vector in nodes.vector],
    "country": lambda nodes: nodes.country.replace("es", "de"),
    "flag": lambda nodes: nodes.flag.where(nodes.index % 2 == 0),
}


@pytest.mark.parametrize("name", SHIFTS)
def test_the_shifted_column_is_named(run, name):
    nodes, edges = arrivals(2)
    found = dist_gnn.drift(run, nodes=nodes.assign(**{name: SHIFTS[name]}), edges=edges)
    assert set(found["drifted"]) - {"scores"} == {name}
    assert found["columns"][name] > 0.25


def test_new_nodes_without_edges_shift_the_degree(run):
    assert set(dist_gnn.drift(run, nodes=arrivals(3)[0])["drifted"]) - {"scores"} == {"degree"}


@pytest.mark.parametrize("out", ["out.parquet", "folder/"])
def test_predict_warns_of_drift(run, tmp_path, caplog, out):
    nodes, edges = arrivals(4)
    dist_gnn.predict(run, f"{tmp_path}/{out}", nodes=nodes.assign(amount=nodes.amount + 30), edges=edges)
    assert "the column 'amount'" in caplog.text and "the scores" in caplog.text
    assert "degree" not in caplog.text


@pytest.mark.slow
def test_several_machines_find_the_same(run, tmp_path, on_machines):
    nodes, edges = arrivals(5)
    nodes = nodes.assign(amount=nodes.amount + 10)
    with on_machines(2, 1):
        train(run.parent / "graph", tmp_path, {"train.inductive": True, "cluster.workers": 3})
        found = dist_gnn.drift(tmp_path, nodes=nodes, edges=edges, workers=3)
    alone = dist_gnn.drift(run, nodes=nodes, edges=edges)
    assert found["columns"] == pytest.approx(alone["columns"], abs=1e-3)
    assert (found["count"], found["degree"]) == (NEW, pytest.approx(alone["degree"], abs=1e-3))


def test_the_command_prints_a_row_for_each_column(run):
    lines = CliRunner().invoke(app, ["drift", str(run)]).output.splitlines()
    assert {"degree", "scores", "drifted", "amount", "country"} <= {line.split()[0] for line in lines if line}


def gauges(client, name):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families if family.name == name for sample in family.samples]
    return {sample.labels["column"] or sample.labels["of"]: sample.value for sample in samples}


def test_metrics_have_the_drift_of_recent_requests(run):
    nodes, edges = arrivals(6)
    with in_process(run) as client:
        assert gauges(client, "dist_gnn_drift") == {}
        for node in nodes.assign(age=nodes.age + 5)[:60].to_dict("records"):
            body = {"nodes": [node], "edges": edges[edges.src == node["id"]].to_dict("records")}
            assert "warnings" not in client.post("/predict", json=body).json()
        drifted = gauges(client, "dist_gnn_drifted")
        assert {name for name, value in drifted.items() if value} - {"scores"} == {"age"}
        assert gauges(client, "dist_gnn_drift")["age"] > 0.25


def test_one_node_that_is_asked_for_again_and_again_is_no_drift(run):
    with in_process(run) as client:
        for _ in range(30):
            client.post("/predict", json={"ids": [7]})
        assert set(gauges(client, "dist_gnn_drifted").values()) == {0}


def test_a_value_far_outside_trainings_range_gets_a_warning(run, caplog):
    node = arrivals(7)[0].to_dict("records")[0]
    expected = "The column 'flag' has the value 9999, but training saw about 0 to 1."
    with in_process(run) as client:
        for body in ({"nodes": [node | {"flag": 9999}]}, {"changed": [{"id": 3, "flag": 9999}], "ids": [3]}):
            (warning,) = client.post("/predict", json=body).json()["warnings"]
            assert warning.startswith(expected)
        assert "warnings" not in client.post("/predict", json={"nodes": [node | {"flag": None}]}).json()
    dist_gnn.load(run).predict([node | {"vector": [0, 0, -1e4, 0, 0, 0]}])
    assert "The column 'vector' has the value -10000" in caplog.text


def test_edge_classification_compares_the_pairs_own_columns(run, tmp_path, caplog):
    train(run.parent / "paid", tmp_path, {"task": "edge_classification", "train.epochs": 1})
    pairs = pd.DataFrame(np.random.default_rng(8).integers(0, STORED, (NEW, 2)), columns=["src", "dst"])
    pairs = pairs[pairs.src != pairs.dst]
    assert "edge.fee" in dist_gnn.drift(tmp_path, pairs=pairs.assign(fee=500.0))["drifted"]
    assert "'edge.fee' has the value 500" in caplog.text
    assert dist_gnn.drift(tmp_path)["drifted"] == []


def test_link_prediction_compares_only_columns(run, tmp_path):
    train(run.parent / "graph", tmp_path, {"task": "link_prediction", "train.epochs": 1})
    nodes, edges = arrivals(9)
    found = dist_gnn.drift(tmp_path, nodes=nodes.assign(age=nodes.age + 5), edges=edges)
    assert (found["drifted"], found["degree"], found["scores"]) == (["age"], None, None)


def test_an_older_run_says_that_it_lacks_the_distributions(tmp_path):
    sample = shutil.copytree(Path(__file__).parents[1] / "formats/format-4", tmp_path / "sample")
    with pytest.raises(dist_gnn.UserError, match="does not hold the distributions"):
        dist_gnn.drift(sample / "run", graph=sample / "graph")
    places = f"graph={sample / 'graph'}", f"output={sample / 'run'}"
    dist_gnn.train(sample / "run/config.yaml", *places, "train.epochs=3")
    assert dist_gnn.drift(sample / "run", graph=sample / "graph")["drifted"] == []


def test_damaged_distributions_fail_no_prediction(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    for file in copy.rglob("distributions.safetensors"):
        file.write_bytes(b"damaged")
    assert dist_gnn.predict(copy, tmp_path / "out.parquet", graph=run.parent / "graph") == STORED
