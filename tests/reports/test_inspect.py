import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dist_gnn
from tests.support import dense, graphs
from tests.support.runs import crashing_after, mistake, train


def test_the_five_node_graph_is_described_as_worked_by_hand(five):
    facts = dist_gnn.inspect(five.path, spectrum=True)
    assert facts["degrees"] == {"mean": 3.2, "median": 3, "max": 4}
    assert (facts["homophily"], facts["isolated_nodes"], facts["inductive_edges"]) == (2 / 8, 0, 6)
    assert facts["per_class"] == [
        {"class": "x", "train": 1, "val": 1, "test": 1},
        {"class": "y", "train": 2, "val": 0, "test": 0},
    ]
    assert (facts["components"], facts["smoothness"], facts["warnings"]) == (1, 6 * 2, [])


def test_what_will_hurt_training_is_named(generated, tmp_path):
    assert dist_gnn.inspect(generated / "graph")["warnings"] == []
    nodes = pd.read_parquet(generated / "nodes.parquet").drop(columns="features")
    noise = np.random.default_rng(0).random(len(nodes))
    nodes = nodes.assign(
        noise=noise, fee=nodes.label + noise / 2, kind=nodes.label.map("k{}".format), day=pd.Timestamp(0)
    )
    nodes["split"] = np.where((nodes.label > 0) & (nodes.id < 300), "train", "test")
    dist_gnn.partition(nodes, generated / "edges.parquet", tmp_path)
    leak, missing, sparse = dist_gnn.inspect(tmp_path)["warnings"]
    assert ("class 0," in missing, "'fee', 'kind' gives" in leak, "train.inductive" in sparse) == (
        True,
        True,
        True,
    )


@pytest.mark.parametrize("count", [60, 700])
def test_the_spectrum_equals_the_dense_laplacians(tmp_path, count):
    tables = graphs.awkward(count=count).store(tmp_path)
    a, facts, spectrum = (
        dense.adjacency(tables),
        dist_gnn.inspect(tmp_path, spectrum=True),
        dist_gnn.spectrum(tmp_path),
    )
    values, rows = np.linalg.eigvalsh(dense.laplacian(a)), pd.Index(tables.nodes.id).get_indexer(spectrum.ids)
    assert_allclose([*facts["lowest_eigenvalues"], facts["lambda_max"]], [*values[:8], values[-1]], atol=1e-4)
    plain = (a.sum(1).diag() - a).numpy()
    assert facts["components"] == (np.linalg.eigvalsh(plain.astype(float)) < 1e-4).sum()
    assert_allclose(spectrum.laplacian(normalized=False).toarray(), plain[rows][:, rows], rtol=1e-5)
    signal = np.random.default_rng(0).normal(size=count)
    assert_allclose(spectrum.inverse_fourier(spectrum.fourier(signal)), signal, atol=1e-9)
    filtered = spectrum.inverse_fourier(spectrum.eigenvalues * spectrum.fourier(signal))
    assert_allclose(filtered, dense.laplacian(a).numpy()[rows][:, rows] @ signal, atol=1e-4)


def test_a_graph_without_edges_or_labels_is_described_and_a_directed_one_has_no_spectrum(tmp_path):
    tables = graphs.Tables(pd.DataFrame({"id": range(600)}), pd.DataFrame({"src": [], "dst": []}))
    facts = dist_gnn.inspect(tables.store(tmp_path / "bare").path, spectrum=True)
    assert (facts["isolated_nodes"], facts["components"], facts["homophily"]) == (600, 600, None)
    with mistake("is directed"):
        dist_gnn.spectrum(tables.store(tmp_path / "directed", directed=True).path)


def test_a_run_says_whether_it_is_running_interrupted_or_finished(five, tmp_path):
    seen = []
    with crashing_after(3):
        train(five.path, tmp_path, on_epoch=lambda _: seen.append(dist_gnn.inspect(tmp_path)))
    seen.append(dist_gnn.inspect(tmp_path))
    train(five.path, tmp_path)
    seen.append(dist_gnn.inspect(tmp_path))
    assert [(facts["status"], len(facts["epochs"])) for facts in seen] == [
        ("running", 1),
        ("running", 2),
        ("interrupted", 2),
        ("finished", 4),
    ]
    assert sum(seen[-1]["seconds"].values()) == pytest.approx(
        sum(e["train_seconds"] for e in seen[-1]["epochs"]), abs=1e-4
    )


def test_a_dry_run_estimates_and_leaves_the_output_alone(generated, tmp_path):
    settings = {"cluster.scratch": str(tmp_path / "scratch")}
    estimate = train(generated / "graph", tmp_path / "run", settings, dry_run=True)
    assert not (tmp_path / "run").exists()
    assert estimate["steps"] == train(generated / "graph", tmp_path / "run", settings)["epochs"][0]["steps"]
    shard = sum(path.stat().st_size for path in (tmp_path / "scratch").glob("*/ready/*"))
    assert estimate["disk_bytes"] == pytest.approx(shard, rel=0.01)
