"""Each task, held to the equalities that apply to it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import dist_gnn
from tests.support import graphs
from tests.support.covering import in_turn
from tests.support.runs import EXACTLY, NOISILY, crashing_after, losses, predicted, train, weights

SETTINGS = {
    "several labels": {"train.class_weights": "balanced"},
    "node_regression": {"train.metric": "rmse"},
    "link_prediction": {"train.negatives": 2},
    "embedding": {"model.clusters": 3},
    "edge_classification": {"model.name": "mpnn"},
    "graph_classification": {"model.readout": "max"},
    "graph_regression": {"model.readout": "sum"},
}


@dataclass
class Case:
    name: str
    tables: graphs.Tables
    options: dict

    @property
    def settings(self):
        return {"task": self.name.replace("several labels", "node_classification")} | SETTINGS[self.name]

    def stored(self, path, tables=None, **options):
        return (tables or self.tables).store(path, **self.options | options).path


@pytest.fixture(params=SETTINGS)
def case(request):
    name, tables, random = request.param, graphs.awkward(), np.random.default_rng(0)
    if name.startswith("graph"):
        tables, labels = graphs.molecules()
        return Case(name, tables, {"graphs": labels})
    labels = {
        "several labels": [random.permutation(4)[: i % 4] for i in range(60)],
        "node_regression": random.normal(50, 9, 60),
    }
    splits = np.resize(["train", "train", "val", "train", "test", None, "train"], len(tables.edges))
    edges = tables.edges.assign(label=random.integers(3, size=len(splits)), split=splits)
    return Case(name, graphs.Tables(tables.nodes.assign(label=labels.get(name, 0)), edges), {})


def numbers(predictions):
    """Sorted by key."""
    rows = predictions.sort_values([name for name in ("id", "src", "dst") if name in predictions])
    return np.vstack(rows[next(name for name in ("scores", "score", "embedding", "label") if name in rows)])


def test_any_layout_trains_scores_and_predicts_as_one_process(case, on_machines, tmp_path):
    asked = {"pairs": case.tables.edges} if case.name == "link_prediction" else {}
    alone = train(case.stored(tmp_path / "one", parts=1), tmp_path / "alone", case.settings, EXACTLY)
    with on_machines(2, 1):
        together = train(
            case.stored(tmp_path / "four", parts=4), tmp_path / "together", case.settings, EXACTLY
        )
        scores = dist_gnn.evaluate(tmp_path / "together")
        shared = predicted(tmp_path / "together", tmp_path / "shared.parquet", **asked)
    assert_allclose(losses(together), losses(alone), rtol=1e-4, atol=1e-4)
    assert [together["test"], scores["score"]] == pytest.approx([alone["test"]] * 2, abs=2e-3)
    lone = predicted(tmp_path / "alone", tmp_path / "lone.parquet", **asked)
    assert_allclose(numbers(shared), numbers(lone), rtol=1e-3, atol=1e-4)
    assert dist_gnn.predict(tmp_path / "alone", tmp_path / "lone.csv", **asked) == len(
        pd.read_csv(tmp_path / "lone.csv")
    )


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "workers_per_machine"), in_turn(SETTINGS, [(2, 1), (1,)]), indirect=["case"], ids=str
)
def test_gpus_train_score_and_predict_as_the_cpu_does(case, on_machines, tmp_path, workers_per_machine):
    whole, options = case.tables, {}
    if case.name.startswith("graph"):
        rest, new = whole.without(whole.nodes.id[whole.nodes.graph.isin(["g0", "g1"])])
        options = {"graphs": case.options["graphs"][2:]}
    else:
        rest, new = whole.without(whole.nodes.id[[0, 7, 8, 59]])
    asked = {"nodes": new.nodes, "edges": new.edges}
    asked |= {"pairs": whole.edges} if case.name in ("link_prediction", "edge_classification") else {}
    graph, outcomes = case.stored(tmp_path / "graph", rest, **options), []
    for gpus, layout in enumerate([(1,), workers_per_machine]):
        run = tmp_path / f"run-{gpus}"
        with on_machines(*layout, gpus=gpus):
            result = train(graph, run, case.settings, EXACTLY)
            score = dist_gnn.evaluate(run)["score"]
            # Both predict with the CPU's weights, so that the predictions differ only by device.
            outcomes.append(
                [losses(result), score, numbers(predicted(tmp_path / "run-0", run / "new.parquet", **asked))]
            )
            if case.name != "link_prediction":
                outcomes[-1].append(numbers(predicted(tmp_path / "run-0", run / "stored.parquet")))
    for on_cpu, on_gpus in zip(*outcomes, strict=True):
        assert_allclose(on_gpus, on_cpu, rtol=1e-3, atol=2e-3)


def test_a_run_that_crashed_and_resumed_equals_one_that_did_not(case, tmp_path):
    graph = case.stored(tmp_path / "graph")
    calm = train(graph, tmp_path / "calm", case.settings, NOISILY)
    with crashing_after(4):
        train(graph, tmp_path / "rough", case.settings, NOISILY)
    assert_allclose(losses(train(graph, tmp_path / "rough", case.settings, NOISILY)), losses(calm), rtol=1e-9)
    torch.testing.assert_close(weights(tmp_path / "rough"), weights(tmp_path / "calm"), rtol=0, atol=0)


def scrambled(case):
    """Everything that the task must hide from training is changed."""
    nodes, edges = case.tables.nodes, case.tables.edges
    if case.name.startswith("graph"):
        table = case.options["graphs"]
        hidden = nodes.graph.isin(table.id[table.split != "train"])
        return graphs.Tables(
            nodes.assign(mass=nodes.mass.mask(hidden, 99)), edges[~edges.src.isin(nodes.id[hidden])]
        )
    held_out = edges.split.isin(["val", "test"])
    if case.name == "edge_classification":
        return graphs.Tables(nodes, edges.assign(label=edges.label.mask(held_out, edges.label.shift(1))))
    if case.name in ("link_prediction", "embedding"):
        return graphs.Tables(nodes, edges[~held_out])
    hidden = nodes.split.isin(["val", "test"])
    changed = nodes.assign(
        features=nodes.features * np.where(hidden, -9, 1),
        label=nodes.label.mask(hidden, nodes.label.shift(1)),
    )
    return graphs.Tables(changed, case.tables.without(nodes.id[hidden])[0].edges)


def test_training_is_blind_to_what_is_held_out(case, tmp_path):
    before = train(case.stored(tmp_path / "before"), tmp_path / "a", case.settings, EXACTLY)
    after = train(case.stored(tmp_path / "after", scrambled(case)), tmp_path / "b", case.settings, EXACTLY)
    assert_allclose(losses(after), losses(before), rtol=1e-4, atol=1e-4)
    assert len({dist_gnn.inspect(tmp_path / name)["fingerprint"] for name in ("before", "after")}) == 2


def test_new_nodes_are_predicted_as_on_a_graph_that_contains_them(case, tmp_path):
    whole, options, asked = case.tables, {}, {}
    if case.name.startswith("graph"):
        rest, new = whole.without(whole.nodes.id[whole.nodes.graph.isin(["g0", "g1"])])
        options = {"graphs": case.options["graphs"][2:]}
    else:
        whole = graphs.Tables(whole.nodes, whole.edges.assign(split="train"))
        rest, new = whole.without(whole.nodes.id[[0, 7, 8, 59]])
        asked = {"pairs": whole.edges[::3]} if case.name in ("link_prediction", "edge_classification") else {}
    train(case.stored(tmp_path / "rest", rest, **options), tmp_path / "run", case.settings)
    as_new = predicted(tmp_path / "run", tmp_path / "new.parquet", nodes=new.nodes, edges=new.edges, **asked)
    as_stored = predicted(
        tmp_path / "run", tmp_path / "all.parquet", graph=case.stored(tmp_path / "whole", whole), **asked
    )
    assert_allclose(
        numbers(as_new),
        numbers(as_stored if asked else as_stored[as_stored.id.isin(as_new.id)]),
        rtol=1e-4,
        atol=1e-4,
    )
