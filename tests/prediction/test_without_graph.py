"""Predicting with `--graph none`."""

import shutil

import numpy as np
import pandas as pd
import pytest

import dist_gnn
from tests.support.runs import matrix, mistake, predicted, train


@pytest.mark.parametrize("kind", ["plain", "typed"])
def test_a_run_alone_predicts_self_contained_tables(kind, awkward, shop, tmp_path):
    tables = {"plain": awkward, "typed": shop}[kind]
    shutil.copytree(tables.path, tmp_path / "graph")
    train(tmp_path / "graph", tmp_path / "run", {"model.embeddings": True, "model.degree_inputs": True})
    expected = predicted(tmp_path / "run", tmp_path / "all.parquet")
    shutil.rmtree(tmp_path / "graph")
    everything = {name: shop.ids(name) for name in ("user", "product", "order")}
    nodes, edges = (awkward.nodes, awkward.edges) if kind == "plain" else shop.apart(**everything)[1:]
    dist_gnn.predict(tmp_path / "run", tmp_path / "out.csv", nodes=nodes, edges=edges, graph="none")
    found = pd.read_csv(tmp_path / "out.csv")
    np.testing.assert_allclose(
        found[["score_ant", "score_bee", "score_cat"]], matrix(expected, found.id), atol=1e-5
    )
    with mistake("--graph none", "--nodes"):
        dist_gnn.predict(tmp_path / "run", tmp_path / "out.csv", graph="none")
