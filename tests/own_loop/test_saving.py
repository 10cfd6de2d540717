"""`graph.save`: every command takes its run, and it refuses a run that would not be the user's model."""

import runpy
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch_geometric.nn import GCN, PNA, GraphSAGE, to_hetero

import dist_gnn
from tests.own_loop.worlds import PlainPyG, on_whole_graph
from tests.support.runs import mistake, train, weights
from tests.support.service import in_process

ARGS = {"in_channels": 4, "hidden_channels": 6, "num_layers": 2, "out_channels": 3, "aggr": "max"}
SETTINGS = {"model.format": "pyg", "model.args": ARGS, "sampling.fanouts": [3, 3]}
SCRIPT = """
from tests.own_loop.worlds import PlainPyG

class Mine(PlainPyG):
    pass

{guard}
    graph.save(Mine(), run, {{"model.format": "pyg", "sampling.fanouts": [2, 2]}})
"""


@pytest.fixture(scope="module")
def graph(worlds):
    with worlds["plain"].open() as opened:
        yield opened


def test_every_command_takes_a_saved_run(graph, worlds, tmp_path):
    world, model, run = worlds["plain"], GraphSAGE(**ARGS), tmp_path / "run"
    random_state = torch.get_rng_state()
    graph.save(model, run, SETTINGS)
    assert torch.equal(torch.get_rng_state(), random_state)
    about = dist_gnn.inspect(run)
    assert (about["status"], about["model"]) == ("finished", "torch_geometric.nn:GraphSAGE")
    whole = world.whole().to_homogeneous()
    expected = model(whole.x, whole.edge_index).softmax(1)[world.places([9, 2])].detach()
    loaded = dist_gnn.load(run)
    assert_allclose(np.stack(loaded.predict(ids=[9, 2]).scores), expected, atol=1e-5)
    with in_process(run) as client:
        rows = client.post("/predict", json={"ids": [9, 2]}).json()["predictions"]
    assert_allclose([row["scores"] for row in rows], expected, atol=1e-5)
    # The model reads no edge features, so a new node's edges need none.
    new = loaded.predict([{"id": 99, "features": [0.0] * 4}], [{"a": 99, "b": 9, "weight": 1.0}])
    assert list(new.id) == [99]
    dist_gnn.report(run, out=tmp_path / "report.html")

    settings = world.settings | SETTINGS | {"model.name": about["model"], "model.hidden": 256}
    settings |= {"train.epochs": 1, "train.lr": 1e-9}
    train(world.folder / "graph", tmp_path / "more", settings, {"train.init_from": str(run)})
    torch.testing.assert_close(weights(tmp_path / "more"), weights(run))
    with mistake("--overwrite"):
        train(world.folder / "graph", run, settings)


def test_a_regression_predicts_the_models_own_outputs(worlds, tmp_path):
    world, args = worlds["plain"], ARGS | {"out_channels": 1}
    world.labels.assign(label=np.arange(40) * 10.0).to_parquet(tmp_path / "labels.parquet")
    model, whole = GraphSAGE(**args), world.whole().to_homogeneous()
    with world.open({"labels": tmp_path / "labels.parquet", "task": "node_regression"}) as graph:
        graph.save(model, tmp_path / "run", SETTINGS | {"model.args": args})
    expected = model(whole.x, whole.edge_index)[world.places([9, 2]), 0].detach()
    assert_allclose(dist_gnn.load(tmp_path / "run").predict(ids=[9, 2]).label, expected, atol=1e-5)


def test_a_run_is_replaced_only_when_asked(graph, worlds, tmp_path):
    first, second = PlainPyG(), PlainPyG()
    graph.loader("train", [2, 2], format="pyg")
    graph.save(first, tmp_path)
    before = weights(tmp_path)
    with mistake("overwrite=True"):
        graph.save(second, tmp_path)
    torch.testing.assert_close(weights(tmp_path), before)
    graph.save(torch.compile(second, backend="eager"), tmp_path, overwrite=True)
    expected = on_whole_graph(second, worlds["plain"].whole()).softmax(1)[worlds["plain"].places([9])]
    assert_allclose(np.stack(dist_gnn.load(tmp_path).predict(ids=[9]).scores), expected.detach(), atol=1e-5)


def test_arguments_may_hold_tensors_and_tuples(graph, tmp_path):
    args = {"in_channels": 4, "hidden_channels": 4, "num_layers": 2, "out_channels": 3}
    args |= {"aggregators": ("mean",), "scalers": ["amplification"], "deg": torch.tensor([1, 5, 2])}
    graph.save(PNA(**args), tmp_path, SETTINGS | {"model.args": args})
    assert len(dist_gnn.load(tmp_path).predict(ids=[9])) == 1


def test_a_run_that_would_not_be_the_model_is_refused(graph, worlds, tmp_path):
    model = GraphSAGE(**ARGS)
    for settings, words in [
        ({"model.args": ARGS | {"hidden_channels": 7}}, "size mismatch"),
        ({"model.args": ARGS | {"aggr": "mean"}}, "computes something else"),
        ({"model.args": {}}, "GraphSAGE()"),
        ({"model.format": None}, "model.format"),
        ({"model.feature_bits": 8}, "Give that setting to open_graph"),
        ({"train.calibrate": True}, "train.calibrate"),
    ]:
        with mistake(words):
            graph.save(model, tmp_path, SETTINGS | settings)
    with mistake("calls to_hetero in its __init__"):
        graph.save(to_hetero(model, worlds["typed"].whole().metadata()), tmp_path, SETTINGS)
    assert not list(tmp_path.iterdir())


def test_a_class_in_a_script_is_named_by_the_script_if_that_can_be_imported(graph, tmp_path, monkeypatch):
    def run_script(guard):
        (tmp_path / "my_script.py").write_text(SCRIPT.format(guard=guard))
        runpy.run_path(str(tmp_path / "my_script.py"), {"graph": graph, "run": tmp_path / "run"}, "__main__")

    with mistake("cannot be imported"):
        run_script("if __name__ == '__main__':")
    monkeypatch.syspath_prepend(tmp_path)
    with mistake("would run the whole script again"):
        run_script("if True:")
    run_script("if __name__ == '__main__':")
    assert dist_gnn.inspect(tmp_path / "run")["model"] == "my_script:Mine"
    assert "my_script" not in sys.modules
    assert len(dist_gnn.load(tmp_path / "run").predict(ids=[9])) == 1
    del sys.modules["my_script"]


def test_a_run_says_that_it_passes_edge_weights_and_can_leave_them_out(awkward, tmp_path, caplog):
    with dist_gnn.open_graph(awkward.path) as opened:
        args = {"in_channels": opened.num_features, "hidden_channels": len(opened.classes), "num_layers": 1}
        model = GCN(**args, normalize=False)
        settings = {
            "model.format": "pyg",
            "model.args": args | {"normalize": False},
            "sampling.fanouts": [-1],
        }
        opened.save(model, tmp_path / "with", settings)
        assert "will pass edge_weight" in caplog.text
        opened.save(model, tmp_path / "without", settings | {"model.edge_weights": False})
        (batch,) = opened.loader("val", [-1], format="pyg")
        ids = opened.ids(batch.n_id[: batch.batch_size])
    for run, edge_weight in {"with": batch.edge_weight, "without": None}.items():
        expected = model(batch.x, batch.edge_index, edge_weight)[: batch.batch_size].softmax(1).detach()
        assert_allclose(np.stack(dist_gnn.load(tmp_path / run).predict(ids=ids).scores), expected, atol=1e-5)


def test_seeds_that_see_their_labels_cannot_be_shuffled_for_training(awkward):
    with dist_gnn.open_graph(awkward.path, {"model.label_inputs": True}) as opened, mistake("its answers"):
        opened.loader("all", [2], shuffle=True)


def test_fine_tuning_starts_from_a_saved_regression_as_it_was(five, tmp_path):
    nodes = five.nodes.assign(label=[130.5, 150, 110, 140, 120], split=["train"] * 3 + ["val"] * 2)
    dist_gnn.partition(nodes, five.edges, tmp_path / "graph")
    task = {"task": "node_regression", "model.format": "pyg", "sampling.fanouts": [-1], "train.metric": "mae"}
    with dist_gnn.open_graph(tmp_path / "graph", task) as opened:
        args = {"in_channels": opened.num_features, "hidden_channels": 1, "num_layers": 1}
        opened.save(GraphSAGE(**args), tmp_path / "saved", {"model.args": args})
    tuning = task | {"model.name": "torch_geometric.nn:GraphSAGE", "train.init_from": tmp_path / "saved"}
    result = train(
        tmp_path / "graph", tmp_path / "next", tuning, {"model.args": args | {"in_channels": "@inputs"}}
    )
    assert result["start_val"] == pytest.approx(dist_gnn.evaluate(tmp_path / "saved", split="val")["mae"])
    with mistake("the same model"):
        train(tmp_path / "graph", tmp_path / "other", tuning, {"model.args": args | {"aggr": "max"}})


def test_drop_last_leaves_only_full_batches(graph):
    sizes = [batch.batch_size for batch in graph.loader("train", [2], 7, format="pyg")]
    dropping = graph.loader("train", [2], 7, format="pyg", drop_last=True)
    assert sizes[-1] < 7
    assert [batch.batch_size for batch in dropping] == sizes[:-1] == [7] * len(dropping)
