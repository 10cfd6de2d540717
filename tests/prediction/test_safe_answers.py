"""An answer is refused where it would be wrong, and users' ids stay what they were."""

import shutil
import tracemalloc
from pathlib import Path

import pandas as pd
import pytest
import torch

import dist_gnn
from dist_gnn.cli.console import show
from dist_gnn.loader.inputs.ids import IdReader
from dist_gnn.loader.inputs.node_values import NodeValues
from dist_gnn.loader.inputs.withholding import Withholding
from dist_gnn.models.embeddings import IdEmbeddings
from tests.support import graphs
from tests.support.runs import mistake, predicted, train
from tests.support.service import in_process


@pytest.mark.parametrize(
    ("options", "weights", "words"),
    [
        ({"directed": True}, {}, ["'forward'", "'undirected'"]),
        ({}, {"weight": 2}, ["weights"]),
        ({"merge": "sum"}, {}, ["--merge"]),
    ],
)
def test_a_graph_whose_edges_mean_something_else_is_refused(five, tmp_path, options, weights, words):
    train(five.path, tmp_path / "run")
    graphs.Tables(five.nodes, five.edges.assign(**weights)).store(tmp_path / "other", **options)
    with mistake(*words):
        dist_gnn.load(tmp_path / "run", graph=tmp_path / "other")


def test_so_it_is_for_a_run_of_format_1_that_still_has_its_graph(five, tmp_path):
    sample = shutil.copytree(Path(__file__).parents[1] / "formats/format-1", tmp_path / "sample")
    nodes = pd.concat(map(pd.read_parquet, sample.glob("graph/part-*/nodes.parquet"))).drop(columns="node")
    nodes = nodes.rename(columns=lambda name: name.removeprefix("x_"))
    dist_gnn.partition(nodes, five.edges, tmp_path / "other", directed=True)
    with mistake("'forward'"):
        dist_gnn.load(sample / "run", graph=tmp_path / "other")


@pytest.mark.parametrize("name", ["out.csv", "out.tsv.gz"])
def test_text_that_a_spreadsheet_would_run_stays_text(five, tmp_path, caplog, name):
    ids = dict(zip("abcde", ["=1+1", "+1", "@SUM(1)", "-x", "a=b"], strict=True))
    nodes = five.nodes.replace({"id": ids, "label": {"x": "=x", "y": "=y"}})
    train(graphs.Tables(nodes, five.edges.replace(ids)).store(tmp_path / "graph").path, tmp_path / "run")
    dist_gnn.predict(tmp_path / "run", tmp_path / name)
    rows = pd.read_csv(tmp_path / name, sep="," if "csv" in name else "\t")
    assert set(rows.id) == {"'=1+1", "'+1", "'@SUM(1)", "'-x", "a=b"}
    assert set(rows.label) <= {"'=x", "'=y"}
    assert "9 cell(s)" in caplog.text and ".parquet" in caplog.text
    assert set(predicted(tmp_path / "run", tmp_path / "out.parquet").id) == set(ids.values())


def test_negative_numbers_stay_numbers(five, tmp_path):
    ids = dict(zip("abcde", range(-5, 0), strict=True))
    tables = graphs.Tables(five.nodes.assign(id=five.nodes.id.map(ids)), five.edges.map(ids.get))
    train(tables.store(tmp_path / "graph").path, tmp_path / "run")
    dist_gnn.predict(tmp_path / "run", tmp_path / "out.csv")
    assert set(pd.read_csv(tmp_path / "out.csv").id) == set(range(-5, 0))


def test_explain_prints_ids_as_written(trained, capsys):
    found = dist_gnn.explain(trained, 1176)
    show(found)
    words = capsys.readouterr().out.split()
    assert {"1176", *(str(each["id"]) for each in found["neighbours"])} <= set(words)


def test_a_run_that_moved_with_its_graph_and_labels_finds_both(five, tmp_path):
    shutil.copytree(five.path, tmp_path / "old/graph")
    five.nodes[["id", "label", "split"]].to_csv(tmp_path / "old/labels.csv", index=False)
    result = train(tmp_path / "old/graph", tmp_path / "old/run", {"labels": str(tmp_path / "old/labels.csv")})
    (tmp_path / "old").rename(tmp_path / "new")
    assert dist_gnn.evaluate(tmp_path / "new/run")["score"] == result["test"]


def test_ids_past_the_reach_of_a_float_get_their_own_vectors():
    rows = torch.tensor([2**24, 2**24 + 1, 2**24 + 3], dtype=torch.int32)
    nodes = torch.arange(3, dtype=torch.int32)
    ids = IdReader([[]], NodeValues.from_nodes(nodes, rows), Withholding())
    embeddings = IdEmbeddings([2**24 + 3], 1)
    assert torch.equal(embeddings(ids.columns(None, 0, nodes)[0], 0), embeddings.vectors[rows])


def test_nan_in_a_request_is_a_gap_unless_it_is_text(five, tmp_path):
    graphs.Tables(five.nodes.drop(columns="features").assign(age=range(5)), five.edges).store(
        tmp_path / "graph"
    )
    train(tmp_path / "graph", tmp_path / "run")
    client = in_process(tmp_path / "run")
    with_nan, with_null = (
        client.post("/predict", content='{"nodes": [{"id": "NaN", "age": ' + gap + "}]}").json()
        for gap in ("NaN", "null")
    )
    assert (with_nan, with_nan["predictions"][0]["id"]) == (with_null, "NaN")
    assert client.post("/predict", content=b'{"nodes":[%s1]}' % (b"NaN," * 10**6)).status_code == 400


@pytest.mark.parametrize(
    "body",
    [
        b'{"nodes":[%s1]}' % (b"1," * 10**6),
        b'{"edges":[{},%s1]}' % (b"1," * 10**6),
        b'{"nodes":{"node":[%s1]}}' % (b"1," * 10**6),
        b'{"ids":[%s1]}' % (b"1.5," * 10**6),
        b"{%s}" % b",".join(b'"%d":1' % n for n in range(200_000)),
    ],
    ids=range(5),
)
def test_a_request_is_refused_at_its_first_bad_row(trained, body):
    client = in_process(trained)
    tracemalloc.start()
    try:
        assert client.post("/predict", content=body).status_code == 422
        assert tracemalloc.get_traced_memory()[1] < 4 * len(body)
    finally:
        tracemalloc.stop()
