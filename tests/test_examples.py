"""The scripts in examples/, on the shop's tables. Ray Train's is in tests/runtime/test_example.py."""

import runpy

import pandas as pd
import pytest
from sklearn.metrics import precision_recall_curve

import dist_gnn
from examples import shop
from tests.support.manual import ROOT

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def _desk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    shop.write(folder, user_count=600)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.syspath_prepend(ROOT / "examples")  # as when Python runs a script
        dist_gnn.partition(
            "users.csv", "follows.csv", "graphs/mine", id_column="user", label_column="churned"
        )
        yield


@pytest.fixture
def example(_desk):
    """`example("pyg_loop")` is the function `main` of that script."""
    return lambda name: runpy.run_path(str(ROOT / f"examples/{name}.py"))["main"]


def test_the_pyg_script_saves_a_run_with_the_score_that_it_printed(example):
    accuracy = example("pyg_loop")("graphs/mine", "runs/pyg")
    assert accuracy > 0.72  # the commoner class has under two thirds of the users
    assert dist_gnn.evaluate("runs/pyg")["accuracy"] == pytest.approx(accuracy)


@pytest.mark.parametrize("name", ["dgl_loop", "lightning_loop"])
def test_the_script_beats_the_commoner_class(example, name):
    assert example(name)("graphs/mine") > 0.72


def test_the_typed_and_timed_model_learns_who_lapses(example):
    dist_gnn.schema("events.sqlite", "events.yaml")
    dist_gnn.partition(schema="events.yaml", out="graphs/events")
    assert example("typed_and_timed")("graphs/events", epochs=1) > 0.7


def test_the_focal_run_reports_its_own_metric(example):
    result = example("focal_loss")("graphs/mine", "users.csv", "runs/focal", epochs=10)
    users = pd.read_csv("users.csv").set_index("user")
    with dist_gnn.open_graph("runs/focal") as graph:
        ids = [key for batch in graph.loader("test") for key in graph.ids(batch.n_id[: batch.batch_size])]
    scores = [row[1] for row in dist_gnn.load("runs/focal").predict(ids=ids).scores]
    precision, recall, _ = precision_recall_curve(users.churned[ids], scores)
    assert 0 < result["test"] == pytest.approx(recall[precision >= 0.8].max())
