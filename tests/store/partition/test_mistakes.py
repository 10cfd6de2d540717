import numpy as np
import pandas as pd
import pytest

import dist_gnn
from tests.support import graphs
from tests.support.runs import mistake

NODES, EDGES = graphs.five().nodes, graphs.five().edges


def with_features(row):
    return NODES.assign(features=[*NODES.features[:3], row, NODES.features[4]])


@pytest.mark.parametrize(
    ("nodes", "edges", "words"),
    [
        ("missing.csv", EDGES, ["missing.csv", "does not exist"]),
        (NODES.rename(columns={"id": "key"}), EDGES, ["'id'", "'key'", "--id-column"]),
        (NODES, EDGES.rename(columns={"dst": "to"}), ["'dst'", "--dst-column"]),
        (NODES.assign(id=list("abcdd")), EDGES, ["duplicate", "'d'"]),
        (NODES.assign(id=["a", "b", None, "d", "e"]), EDGES, ["row 3", "empty"]),
        (NODES[:4], EDGES, ["3 edges", "'e'", "--drop-unknown"]),
        (with_features(np.float32([1, np.nan, 2])), EDGES, ["'d'", "nan", "features"]),
        (with_features(np.float32([1, np.inf, 2])), EDGES, ["'d'", "inf"]),
        (with_features(np.float32([1, 2])), EDGES, ["'d'", "2 numbers instead of 3"]),
        (with_features(None), EDGES, ["'d'", "empty"]),
        (NODES.assign(split="trian"), EDGES, ["'trian'", "train, val, test"]),
        (NODES, EDGES.assign(weight=[1, 1, 0, 1, 1, 1, 1, 1]), ["row 3", "positive"]),
        (
            NODES,
            pd.DataFrame({"src": ["a", "b"], "dst": ["b", "a"], "label": [1, 2]}),
            ["another label", "'a'"],
        ),
        (NODES[:0], EDGES, ["no rows"]),
    ],
)
def test_bad_tables_are_refused_with_their_cause_and_nothing_is_written(tmp_path, nodes, edges, words):
    with mistake(*words):
        dist_gnn.partition(nodes, edges, tmp_path / "graph")
    assert not (tmp_path / "graph").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"parts": 6}, ["--parts", "5 nodes"]),
        ({"parts": 0}, ["--parts"]),
        ({"memory": "hashes"}, ["--memory", "2GB"]),
        ({"label_column": "topic"}, ["'topic'", "--label-column"]),
        ({"exclude": "colour"}, ["'colour'", "--exclude"]),
        ({"assignment": pd.DataFrame({"id": list("abcd"), "part": 0})}, ["no part", "'e'"]),
    ],
)
def test_bad_flags_are_refused(tmp_path, options, words):
    with mistake(*words):
        dist_gnn.partition(NODES, EDGES, tmp_path / "graph", **options)


def test_a_graph_is_replaced_only_when_asked_and_only_by_a_good_one(tmp_path):
    before = dist_gnn.partition(NODES, EDGES, tmp_path, parts=3)
    with mistake("--overwrite"):
        dist_gnn.partition(NODES, EDGES[:2], tmp_path)
    with mistake("unknown ids"):
        dist_gnn.partition(NODES[:2], EDGES, tmp_path, overwrite=True)
    assert dist_gnn.inspect(tmp_path).items() >= before.items()
    assert dist_gnn.partition(NODES, EDGES[:2], tmp_path, overwrite=True)["edges"] == 4
    assert [path.name for path in tmp_path.glob("*/part-*")] == ["part-00000"]


def test_other_files_are_never_replaced(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with mistake("thesis.tex"):
        dist_gnn.partition(NODES, EDGES, tmp_path, overwrite=True)
