"""The equalities hold for every pair of choices that change the data's path.

`DIST_GNN_PAIRS_SEED` draws other cases and other tables.
"""

import os
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dist_gnn
from dist_gnn.config import KEYS
from dist_gnn.prediction.predictor import Predictor
from tests.support.covering import Covering, pairs_in
from tests.support.runs import EXACTLY, losses, predicted, train
from tests.support.simulated_gpu import any_gpu
from tests.support.world import DAYS, World

SEED = int(os.environ.get("DIST_GNN_PAIRS_SEED", 0))
NO_YES = (False, True)
MORE_THAN_ANY_DEGREE = 500

FACTORS = {
    # The tables.
    "types": ("one", "several"),
    "ids": ("integers", "text"),
    "inputs": ("numbers", "lists", "categories", "dates", "none"),
    "rows": ("dense", "sparse categories", "sparse text"),
    "dtype": ("float32", "float16"),
    "direction": ("undirected", "forward", "both"),
    "weights": ("none", "max", "sum"),
    "times": ("none", "nodes", "edges", "both"),
    "clock": ("numbers", "dates"),
    "history": ("none", "versions", "late values", "both"),
    "updates": ("added", "corrected", "removed", "compacted"),
    # The question.
    "asked": ("after a change", "in the past"),
    "task": (
        "node_classification",
        "node_regression",
        "edge_classification",
        "link_prediction",
        "embedding",
        "ranking",
    ),
    "target": ("within a type", "between types"),
    "labels": NO_YES,
    "query": NO_YES,
    "train.split_times": NO_YES,
    "train.every": NO_YES,
    "train.inductive": ("auto", True, False),
    "train.link_loss": ("binary", "ranking"),
    "train.refit": NO_YES,
    # The model's inputs.
    "model.name": ("graphsage", "gcn", "chebnet", "mpnn"),
    "model.format": (None, "pyg", "dgl"),
    "model.aggregator": ("mean", "max"),
    "model.layers": (2, 1),
    "model.residual": NO_YES,
    "model.feature_bits": (32, 16, 8),
    "model.input_dropout": (0, 1e-9),  # takes dropout's path, and drops nothing
    "model.edge_features": (True, False),
    "model.edge_inputs": NO_YES,
    "model.embeddings": NO_YES,
    "model.label_inputs": NO_YES,
    "model.degree_inputs": (False, True, "scaled"),
    "model.number_bins": (False, 4),
    "model.windows": (False, "auto", "given"),
    "model.repeats": NO_YES,
    # How they are fetched.
    "sampling.method": ("neighbour", "labor", "latest"),
    "sampling.fanouts": (MORE_THAN_ANY_DEGREE, -1, 2),
    "sampling.eval_fanouts": (None, 3),
    "sampling.exact_outer": NO_YES,
    "sampling.cache": (0, 0.5),
    "kernels": ("dgl", "torch"),
    "train.precision": ("fp32", "bf16"),
    "cluster.workers": (0, 2),  # each on a machine of its own
    "cluster.replicate_edges": (True, False),
    "cluster.gpus": (0, 1),
    "cluster.gpu_features": (1, 0.5),
}
TIMED = {"times": ("nodes", "edges", "both")}
NODE_TIMES = {"times": ("nodes", "both")}
ON_NODES = {"task": ("node_classification", "node_regression")}
WHOLE = {"model.name": ("graphsage",), "model.aggregator": ("mean",), "model.edge_inputs": (False,)}
NEEDS = {
    ("model.format", "pyg"): WHOLE,
    ("model.format", "dgl"): WHOLE | {"cluster.gpus": (0,)},
    ("clock", "dates"): TIMED,
    ("asked", "in the past"): TIMED,
    ("history", "versions"): NODE_TIMES,
    ("history", "late values"): NODE_TIMES | {"inputs": ("numbers", "lists", "categories", "dates")},
    ("history", "both"): NODE_TIMES | {"inputs": ("numbers", "lists", "categories", "dates")},
    ("task", "ranking"): {"query": (True,), "times": ("edges", "both")},
    ("target", "between types"): {
        "types": ("several",),
        "task": ("edge_classification", "link_prediction", "ranking"),
    },
    ("labels", True): ON_NODES | {"query": (False,)},
    ("query", True): {"task": (*ON_NODES["task"], "ranking")},
    ("train.split_times", True): {"times": ("nodes", "both")},
    ("train.every", True): {"query": (True,), "times": ("edges", "both")},
    ("train.link_loss", "ranking"): {"task": ("link_prediction", "embedding")},
    ("model.aggregator", "max"): {"model.name": ("graphsage",)},
    ("model.edge_inputs", True): {"model.name": ("graphsage",)},
    ("model.label_inputs", True): ON_NODES | {"times": ("none",)},
    ("model.windows", "auto"): TIMED,
    ("model.windows", "given"): TIMED,
    ("model.repeats", True): {"task": ("link_prediction", "ranking")},
    ("sampling.method", "latest"): TIMED,
    ("sampling.cache", 0.5): {"cluster.workers": (2,)},
    ("cluster.replicate_edges", False): {"cluster.workers": (2,)},
    ("cluster.gpu_features", 0.5): {"cluster.gpus": (1,)},
}
# Their other values are slow, or blunt a check.
RARE = ["types", "model.windows", "train.refit", "train.precision", "sampling.fanouts"]
RARE += ["cluster.workers", "cluster.gpus"]
SAME_PATH = {
    "where things are": ["graph", "output", "cluster.scratch"],
    "sizes": [
        "model.args",
        "model.hidden",
        "model.embedding_width",
        "model.max_embeddings",
        "train.batch_size",
        "train.negatives",
    ],
    "arithmetic on rows that were read, which test_plain.py compares with the dense formula": [
        *["model.dropout", "model.gate", "model.layer_norm", "model.norm", "model.order", "model.lambda_max"],
        *[
            "model.edge_weights",
            "model.heads",
            "model.tolerance",
            "model.max_hops",
            "model.eigenvectors",
            "model.dense_layers",
        ],
    ],
    "the optimiser": [
        *["seed", "train.epochs", "train.lr", "train.schedule", "train.weight_decay", "train.patience"],
        *["train.averaging", "train.class_weights", "train.init_from"],
        *["train.optimizer", "train.optimizer_args", "train.clip", "train.loss"],
    ],
    "what is made of the outputs": [
        "model.readout",
        "model.clusters",
        "train.metric",
        "train.calibrate",
        "train.threshold",
    ],
    "the cluster's care": [
        "cluster.cpus",
        "cluster.max_failures",
        "cluster.wait_seconds",
        "cluster.checkpoint_seconds",
    ],
}
CASES = Covering(FACTORS, NEEDS, RARE).cases(SEED)
NEW_USERS = [2, 9, 17, 24, 42]  # none is in the training split, since a request brings no labels
CHANGED = [1, 4, 7]
TOP = 50  # all destinations, so that ties do not matter


def test_every_setting_is_a_factor_or_is_said_to_leave_the_path_alone():
    listed = [name for name in FACTORS if "." in name or name in KEYS]
    assert sorted(listed + [name for names in SAME_PATH.values() for name in names]) == sorted(KEYS)


def test_every_possible_pair_of_values_is_in_a_case():
    def needed(chosen):
        """The values that `NEEDS` leaves to each factor."""
        left = {name: {chosen[name]} if name in chosen else set(values) for name, values in FACTORS.items()}
        for (name, value), needs in [*NEEDS.items()] * 2:
            for other, allowed in needs.items() if left[name] == {value} else ():
                left[other] &= set(allowed)
        return left

    assert all(all(needed(case).values()) for case in CASES)
    covered = set().union(*map(pairs_in, CASES))
    for first, second in combinations(FACTORS, 2):
        for pair in product(product([first], FACTORS[first]), product([second], FACTORS[second])):
            assert frozenset(pair) in covered or not all(needed(dict(pair)).values()), pair


def question(world, folder):
    """The settings that say what is predicted."""
    case = world.case
    settings = {
        "train.every": world.duration(1) if case["train.every"] else None,
        "train.split_times": [world.time(6), world.time(9)] if case["train.split_times"] else None,
    }
    if case["query"]:
        window = "0, 2, days" if case["clock"] == "dates" else "0, 2"
        label = {
            "node_classification": f"COUNT(follows.* WHERE follows.stars > 0, {window}) > 0",
            "node_regression": f"SUM(follows.stars, {window})",
            "ranking": f"LIST_DISTINCT({relation_of(case)}.b, {window}) RANK TOP 3",
        }[case["task"]]
        label = label if case["times"] in ("edges", "both") else "user.label"
        return settings | {"query": f"PREDICT {label} FOR EACH user"}
    if case["labels"]:
        rows = world.apart(NEW_USERS)[0].tables["user"][["id", "label", "split"]].drop_duplicates("id")
        if case["times"] != "none":
            rows = pd.concat(rows.merge(world.as_of(day).users()).assign(time=day) for day in (2, 5, 7, 10))
        settings["labels"] = folder / "labels.parquet"
        world.spelled(rows).to_parquet(settings["labels"])
    target = "user" if case["task"] in ON_NODES["task"] else relation_of(case)
    return settings | {"task": case["task"], "target": target}


def relation_of(case):
    if case["target"] == "within a type":
        return "follows"
    return (
        "order.item" if case["task"] == "link_prediction" and case["times"] in ("none", "nodes") else "rated"
    )


def settings_of(world, folder):
    settings = EXACTLY | {name: value for name, value in world.case.items() if "." in name}
    settings |= {"train.epochs": 2, "model.embedding_width": 3}
    settings["train.weight_decay"] = 1e-3  # or Adam takes a full step on a gradient that is only rounding
    if settings["model.windows"] == "given":
        settings["model.windows"] = [world.duration(2), world.duration(5)]
    if library := settings["model.format"]:
        settings["model.name"] = f"tests.support.whole_models:Any{library.title()}"
        settings["model.args"] = {name: f"@{name}" for name in ("inputs", "metadata", "outputs")}
        settings["model.args.num_layers"] = settings["model.layers"]
    return settings | question(world, folder)


def lived(world, random, path):
    """A graph in two parts that came to hold the world's tables by updates."""
    kind, first, updates = world.case["updates"], world, []
    if kind in ("added", "compacted"):
        first, new = world.apart(NEW_USERS)
        updates.append(new.given())
    if kind in ("corrected", "compacted"):
        first, right = first.with_mistakes(random)
        updates += [right.given() | {"correct": True}] if right.tables else []
    if kind in ("removed", "compacted"):
        first, removals = first.with_intruders()
        updates.append(removals)
    first.store(path, parts=2)
    for update in updates:
        dist_gnn.update(path, **update)
    if kind == "compacted":
        dist_gnn.update(path, compact=True)
    return path


def values(rows):
    """The numbers of each prediction, by what it is about."""
    column = next(name for name in ("scores", "score", "embedding", "label") if name in rows)
    return dict(zip(map(tuple, rows.filter(["id", "src", "dst"]).to_numpy()), rows[column], strict=True))


def assert_same(actual, expected):
    assert expected and actual.keys() == expected.keys()
    assert_allclose([actual[key] for key in expected], list(expected.values()), atol=1e-4, rtol=2e-4)


@dataclass(frozen=True)
class Trial:
    """A case's run, with the graph that was updated and the one that was partitioned afresh."""

    world: World
    folder: Path
    run: Path
    graph: Path
    fresh: Path

    def at(self, day):
        return {} if self.world.case["times"] == "none" else {"at": self.world.time(day)}

    def answers(self, graph, about, day=DAYS, **new_rows):
        """Mini-batches predict the users of the world `about`, or some of its pairs."""
        task, relation = about.case["task"], relation_of(about.case)
        asked = {"ids": about.spelled(about.users())} | ({"top": TOP} if task == "ranking" else {})
        if task in ("link_prediction", "edge_classification"):
            asked = {"pairs": about.pairs(relation)}
        return values(dist_gnn.load(self.run, graph=graph).predict(**new_rows, **asked, **self.at(day)))

    def everything(self, **options):
        """One pass over the graph predicts all nodes, or ranks all destinations."""
        top = {"top": TOP} if self.world.case["task"] in ("link_prediction", "ranking") else {}
        return predicted(self.run, self.folder / "out.parquet", **top, **options)


def check_training_equals_the_plainest_way(trial, settings, result):
    """That is one part without updates, on one CPU, with dense rows and all neighbours."""
    plain = {"cluster.workers": 0, "cluster.gpus": 0, "train.precision": "fp32", "train.refit": False}
    plain["model.input_dropout"] = 0
    if settings["sampling.fanouts"] != 2:
        plain |= {"sampling.method": "neighbour", "sampling.fanouts": -1, "sampling.exact_outer": False}
    elif settings["sampling.method"] != "latest":
        return  # random draws depend on the parts
    with pytest.MonkeyPatch.context() as patch:
        if settings["model.feature_bits"] == 32:  # fewer bits round a category only if it is stored densely
            patch.setattr("dist_gnn.loader.features.encoder._WIDEST_DENSE", 10**6)
        expected = train(trial.fresh, trial.folder / "plain", settings, plain)
    tolerance = 2e-4 if settings["train.precision"] == "fp32" else 0.05
    assert_allclose(losses(result), losses(expected), rtol=tolerance, atol=tolerance)


def check_a_pass_equals_batches_of_the_fresh_graph(trial, whole):
    if trial.world.case["task"] != "link_prediction":
        return assert_same(values(whole), trial.answers(trial.fresh, trial.world))
    some = whole[::7]
    alone = dist_gnn.load(trial.run, graph=trial.fresh).predict(pairs=some[["src", "dst"]], **trial.at(DAYS))
    assert_same(values(some), values(alone))


def check_a_request_equals_the_stored_rows(trial):
    rest, new = trial.world.apart(NEW_USERS)
    actual, expected = (
        trial.answers(f"{trial.graph}@1", rest, **new.given()),
        trial.answers(trial.fresh, rest),
    )
    if trial.world.case["task"] == "ranking":  # only stored destinations are offered
        expected = {key: expected[key] for key in expected.keys() & actual.keys()}
    assert_same({key: actual[key] for key in expected}, expected)


def check_a_prediction_sees_what_was_known_by_its_time(trial, changed):
    day, known = (DAYS, changed) if changed.case["asked"] == "after a change" else (5, trial.world.as_of(5))
    then = known.store(trial.folder / "then", parts=1)
    assert_same(trial.answers(trial.graph, known, day), trial.answers(then, known, day))


def check_since_gives_every_prediction_that_changed(trial, random):
    """A correction moves no time, so that no node is listed only because it has aged."""
    before = values(trial.everything())
    _, changes = trial.world.with_other_values(random, [40], is_late=False)
    change = {"user": changes.given()["nodes"]["user"]}
    version = dist_gnn.update(trial.graph, nodes=change, correct=bool(trial.at(0)))["made_version"] - 1
    assert_same(before | values(trial.everything(since=version)), values(trial.everything()))


def numbered(number):
    """A case's number as a parameter of pytest's, with a name and marks."""
    case = CASES[number]
    words = [str(number), *(case[name] for name in ("task", "types", "times", "history", "rows"))]
    is_slow = case["cluster.workers"] or case["cluster.gpus"]
    return pytest.param(
        number, id="-".join(words).replace(" ", "_"), marks=pytest.mark.slow if is_slow else ()
    )


@pytest.mark.parametrize("number", [numbered(number) for number in range(len(CASES))])
def test_the_equalities_hold(number, request, monkeypatch, tmp_path):
    case, random = CASES[number], np.random.default_rng([SEED, number])
    print({name: value for name, value in case.items() if value != FACTORS[name][0]})
    monkeypatch.setenv("DIST_GNN_KERNELS", case["kernels"])
    world = World.drawn(case, random)
    graphs = lived(world, random, tmp_path / "graph"), world.store(tmp_path / "fresh", parts=1)
    trial, settings = Trial(world, tmp_path, tmp_path / "run", *graphs), settings_of(world, tmp_path)

    machines = nullcontext()
    if case["cluster.workers"]:
        machines = request.getfixturevalue("on_machines")(1, 1, gpus=case["cluster.gpus"])
    with machines, any_gpu() if case["cluster.gpus"] else nullcontext():
        result = train(trial.graph, trial.run, settings)
        whole = None if case["task"] == "edge_classification" else trial.everything(**trial.at(DAYS))
    encoder = Predictor.open(trial.run).saved.model_spec.encoders["user"]
    assert encoder.is_sparse == (case["rows"] != "dense")

    check_training_equals_the_plainest_way(trial, settings, result)
    if whole is not None:
        check_a_pass_equals_batches_of_the_fresh_graph(trial, whole)
    reads_all_labels = case["train.refit"] and case["model.label_inputs"]  # and a request brings none
    if case["updates"] == "added" and not reads_all_labels:
        check_a_request_equals_the_stored_rows(trial)
    if not case["train.refit"]:  # a refitted model has seen the test set
        assert dist_gnn.evaluate(trial.run)["score"] == pytest.approx(result["test"], abs=5e-3)

    changed, changes = world.as_of(DAYS).with_other_values(random, CHANGED)
    if changes.tables:
        dist_gnn.update(trial.graph, **changes.given(), **trial.at(DAYS))
    check_a_prediction_sees_what_was_known_by_its_time(trial, changed)
    if "user" in changes.tables and whole is not None and "id" in whole:
        check_since_gives_every_prediction_that_changed(trial, random)
