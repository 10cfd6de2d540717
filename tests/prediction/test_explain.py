"""`explain` names the neighbours and columns that moved a prediction."""

import numpy as np
import pandas as pd
import pytest

import dist_gnn
from tests.support.graphs import Tables
from tests.support.runs import mistake, train


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Each case has five neighbours. Only its witness has a `signal`, whose sign is the label."""
    folder = tmp_path_factory.mktemp("planted")
    random = np.random.default_rng(0)
    signs = random.choice([-1, 1], 300)
    cases = [f"case {n}" for n in range(300)]
    others = [f"{kind} {n}" for kind in ("witness", "a", "b", "c", "d") for n in range(300)]
    nodes = pd.DataFrame({"id": cases + others, "noise": random.normal(size=1800)})
    nodes["signal"] = np.concatenate([np.zeros(300), signs, np.zeros(1200)])
    nodes["label"] = [*np.where(signs > 0, "yes", "no"), *[None] * 1500]
    tables = Tables(nodes, pd.DataFrame({"src": cases * 5, "dst": others})).store(folder / "graph")
    train(tables.path, folder / "run", {"train.epochs": 30, "train.batch_size": 32, "model.hidden": 16})
    return tables, folder / "run"


def test_explain_ranks_the_planted_neighbour_and_its_column_first(planted):
    model = dist_gnn.load(planted[1])
    found = [model.explain(f"case {n}") for n in range(30)]
    assert sum(each["neighbours"][0]["id"] == f"witness {n}" for n, each in enumerate(found)) >= 27
    assert (
        sum(
            (each["columns"][0]["column"], each["columns"][0]["of"]) == ("signal", "neighbours")
            for each in found
        )
        >= 27
    )
    assert {row["hops"] for row in found[0]["neighbours"]} == {1}


def test_a_new_node_is_explained_as_a_stored_one(planted, tmp_path):
    tables, run = planted
    rest, new = tables.without(["case 7", "witness 7"])
    found = dist_gnn.explain(
        run, "case 7", nodes=new.nodes, edges=new.edges, graph=rest.store(tmp_path / "g").path
    )
    expected = dist_gnn.explain(run, "case 7")
    pd.testing.assert_frame_equal(
        *(pd.DataFrame(each["neighbours"]) for each in (found, expected)), atol=1e-4
    )
    with mistake("nobody", "not in the graph"):
        dist_gnn.explain(run, "nobody")


def test_the_effects_on_a_typed_graph_name_real_rows_and_add_up(shop, tmp_path):
    train(shop.path, tmp_path / "run", {"model.embeddings": ["tag"], "model.degree_inputs": True})
    found = dist_gnn.explain(tmp_path / "run", shop.ids("user")[0], top=1000)
    assert all(row["id"] in shop.ids(row["type"]) for row in found["neighbours"])
    of_nodes = found["own_effect"] + sum(row["effect"] for row in found["neighbours"])
    assert of_nodes == pytest.approx(sum(row["effect"] for row in found["columns"]), abs=1e-4)
    assert {"features[0]", "(degree)", "(id)"} <= {row["column"] for row in found["columns"]}
