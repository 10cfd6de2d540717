import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import dist_gnn
from tests.support import graphs
from tests.support.runs import matrix, mistake, predicted, train


@pytest.fixture(scope="module")
def everything(trained, tmp_path_factory):
    return predicted(trained, tmp_path_factory.mktemp("all") / "all.parquet", embeddings=True)


@pytest.fixture(scope="module")
def later(generated):
    return graphs.Tables(*(pd.read_parquet(generated / f"new_{name}.parquet") for name in ("nodes", "edges")))


@pytest.mark.parametrize("ids", [[7, 3, 7], list(range(2999, 0, -2)), []], ids=["few", "many", "none"])
def test_listed_nodes_get_the_whole_graphs_answers_in_their_order(
    trained, everything, on_machines, tmp_path, ids
):
    (tmp_path / "ids.csv").write_text("".join(f"{key}\n" for key in ["id", *ids]))
    with on_machines(1, 2):
        found = predicted(trained, tmp_path / "out.parquet", ids=tmp_path / "ids.csv", embeddings=True)
    assert list(found.id) == ids
    for column in ["scores", "embedding"] if ids else []:
        assert_allclose(np.stack(found[column]), matrix(everything, ids, column), atol=1e-4)


def test_a_file_names_its_classes_and_run_and_csv_holds_the_same(trained, everything, tmp_path):
    dist_gnn.predict(trained, tmp_path / "out.parquet")
    metadata = pq.read_schema(tmp_path / "out.parquet").metadata
    assert (json.loads(metadata[b"classes"]), metadata[b"run"].decode()) == ([0, 1, 2, 3], str(trained))
    dist_gnn.predict(trained, tmp_path / "out.csv")
    text = pd.read_csv(tmp_path / "out.csv", converters={"scores": json.loads})
    assert text[["id", "label"]].equals(everything[["id", "label"]])
    assert_allclose(np.stack(text.scores), np.stack(everything.scores), atol=1e-6)


def test_fanouts_are_approximate_and_repeatable(trained, everything, tmp_path):
    first, second = (
        matrix(predicted(trained, tmp_path / "out.parquet", fanouts=[5, 5]), everything.id) for _ in range(2)
    )
    assert (first == second).all()
    assert 1e-3 < np.abs(first - np.stack(everything.scores)).mean() < 0.1


def test_new_nodes_get_the_same_answers_by_every_way(trained, later, on_machines, tmp_path, monkeypatch):
    expected = dist_gnn.load(trained).predict(later.nodes, later.edges)
    with on_machines(2, 1):
        shared = predicted(trained, tmp_path / "shared.parquet", nodes=later.nodes, edges=later.edges)
    monkeypatch.setattr("dist_gnn.prediction.batches.MAX_EDGES", 10)
    by_layers = predicted(trained, tmp_path / "layers.parquet", nodes=later.nodes, edges=later.edges)
    for found in (shared, by_layers):
        assert_allclose(np.stack(found.scores), np.stack(expected.scores), atol=1e-5)
    back_test = dist_gnn.evaluate(trained, nodes=later.nodes, edges=later.edges)
    assert back_test["score"] == (expected.label == later.nodes.label).mean()


@pytest.mark.parametrize("merge", ["max", "sum"])
def test_repeated_new_edges_merge_as_stored_ones(tmp_path, merge):
    tables = graphs.awkward()
    again = tables.edges.rename(columns={"src": "dst", "dst": "src"}).assign(
        weight=1.25, features=tables.edges.features[::-1].values
    )
    loops = tables.edges.assign(dst=tables.edges.src)
    whole = graphs.Tables(tables.nodes, pd.concat([tables.edges, again, loops])).store(
        tmp_path / "whole", merge=merge
    )
    rest, new = whole.without(tables.nodes.id[:4])
    train(rest.store(tmp_path / "rest", merge=merge).path, tmp_path / "run", {"model.name": "mpnn"})
    as_new = dist_gnn.load(tmp_path / "run").predict(new.nodes, new.edges)
    as_stored = dist_gnn.load(tmp_path / "run", graph=whole.path).predict(ids=new.nodes.id)
    assert_allclose(np.stack(as_new.scores), np.stack(as_stored.scores), atol=1e-4)


def test_a_hub_with_a_million_neighbours_is_exact(tmp_path):
    count = 1_000_001
    nodes = pa.table(
        {
            "id": np.arange(count),
            "x": np.arange(count) % 2,
            "label": pa.array([1, 2, 1], pa.int8()).take(
                pa.array(np.arange(count), mask=np.arange(count) > 2)
            ),
        }
    )
    for name, size in {"small": 3, "large": count}.items():
        edges = pa.table({"src": np.arange(1, size), "dst": np.zeros(size - 1, int)})
        dist_gnn.partition(
            nodes[:size].append_column("split", pa.repeat("train", size)), edges, tmp_path / name, parts=1
        )
    train(tmp_path / "small", tmp_path / "run")
    small = predicted(tmp_path / "run", tmp_path / "small.parquet")
    large = predicted(tmp_path / "run", tmp_path / "large.parquet", graph=tmp_path / "large")
    assert_allclose(matrix(large, [0, 1, count - 1]), matrix(small, [0, 1, 2]), atol=2e-3)  # the same means


def test_the_predictor_serves_threads_and_either_kind_of_table(trained, later):
    predictor = dist_gnn.load(trained)

    def one(row):
        return predictor.predict(
            later.nodes[row : row + 1], later.edges[later.edges.src == later.nodes.id[row]]
        ).scores[0]

    with ThreadPoolExecutor(8) as pool:
        assert_allclose(list(pool.map(one, range(50))), list(map(one, range(50))), atol=1e-6)
    assert isinstance(predictor.predict(pa.Table.from_pandas(later.nodes)), pa.Table)
    assert len(predictor.predict(later.nodes[:0])) == 0
    assert predictor.classes == [0, 1, 2, 3]


def test_a_moved_run_finds_a_graph_that_moved_with_it_or_asks_for_it(tmp_path):
    train(graphs.five().store(tmp_path / "old/graph").path, tmp_path / "old/run")
    before = dist_gnn.evaluate(tmp_path / "old/run", split="all")
    shutil.move(tmp_path / "old", tmp_path / "new")
    assert dist_gnn.evaluate(tmp_path / "new/run", split="all") == before
    shutil.move(tmp_path / "new/run", tmp_path / "alone")
    with mistake("--graph"):
        dist_gnn.load(tmp_path / "alone")
    assert dist_gnn.evaluate(tmp_path / "alone", split="all", graph=tmp_path / "new/graph") == before


def test_mistakes_are_named_and_leave_the_old_file(trained, later, five, tmp_path):
    out = tmp_path / "out.csv"
    out.write_text("old")
    for options, words in [
        ({"nodes": later.nodes.assign(id=range(50))}, ["id 0", "already stored"]),
        ({"nodes": later.nodes.assign(id=-1)}, ["duplicate", "-1"]),
        ({"nodes": later.nodes.assign(features=[[1, 2]] * 50)}, ["2 numbers instead of 16"]),
        ({"nodes": later.nodes.assign(features=[[3e38] * 16] * 50), "edges": later.edges}, ["overflow"]),
        ({"nodes": later.nodes, "edges": later.edges.assign(weight=2)}, ["the graph has none"]),
        ({"nodes": later.nodes[["id"]]}, ["no column 'features'"]),
        ({"nodes": later.nodes[:1], "edges": later.edges}, ["3001", "unknown id"]),
        ({"changed": later.nodes, "ids": [1]}, ["not in the graph", "--nodes"]),
        ({"changed": pd.DataFrame({"id": [1], "other": [2]}), "ids": [1]}, ["changes nothing", "features"]),
        ({"edges": later.edges}, ["--nodes"]),
        ({"ids": pd.DataFrame({"id": [-5]})}, ["-5", "not in the graph"]),
        ({"pairs": later.edges}, ["--pairs", "nodes"]),
        ({"graph": five.path}, ["other feature columns", "width 3", "width 16"]),
        ({"fanouts": [1, 2, 3]}, ["--fanouts", "2 hops"]),
    ]:
        with mistake(*words):
            dist_gnn.predict(trained, out, **options)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out.csv", "old")]


@pytest.mark.parametrize(("name", "separator"), [("out.tsv", "\t"), ("out.csv.gz", ","), ("OUT.CSV", ",")])
def test_the_name_decides_the_format(trained, everything, tmp_path, name, separator):
    dist_gnn.predict(trained, tmp_path / name)
    assert pd.read_csv(tmp_path / name, sep=separator).label.equals(everything.label)
    with mistake("out.xlsx", ".parquet"):
        dist_gnn.predict(trained, tmp_path / "out.xlsx")


def test_new_rows_are_read_as_the_graphs_were(tmp_path):
    (tmp_path / "nodes.txt").write_text("a;1,500;01/02/2024;x\nb;2,500;03/04/2024;y\nc;3,500;05/06/2024;x\n")
    flags = {"node_header": "id,size,day,label", "decimal": ",", "dates": "mdy"}
    dist_gnn.partition(tmp_path / "nodes.txt", graphs.five().edges[:1], tmp_path / "graph", **flags)
    train(tmp_path / "graph", tmp_path / "run")
    predictor = dist_gnn.load(tmp_path / "run")
    (tmp_path / "new.txt").write_text("f;3,500;05/06/2024\n")
    assert_allclose(predictor.predict(tmp_path / "new.txt").scores[0], predictor.predict(ids=["c"]).scores[0])


@pytest.mark.parametrize("fanouts", [None, 2])
def test_a_rows_prediction_is_the_same_alone_as_among_unconnected_rows(tmp_path, fanouts):
    islands = [graphs.awkward(seed) for seed in range(3)]
    nodes, edges = (
        pd.concat(frame.assign(**{c: frame[c] + 1000 * i for c in ids}) for i, frame in enumerate(frames))
        for frames, ids in [
            ([t.nodes for t in islands], ["id"]),
            ([t.edges for t in islands], ["src", "dst"]),
        ]
    )
    hubs = list(nodes.id[::60])
    rest, new = graphs.Tables(nodes, edges).without(hubs)
    train(rest.store(tmp_path / "graph").path, tmp_path / "run")
    predictor = dist_gnn.load(tmp_path / "run", fanouts=fanouts)
    together = predictor.predict(new.nodes, new.edges)
    for hub in hubs:
        _, own = new.without([hub])
        assert_allclose(
            predictor.predict(own.nodes, own.edges).scores[0], matrix(together, [hub])[0], atol=1e-6
        )
    ids = list(rest.nodes.id[::9])
    alone = [predictor.predict(ids=[key]).scores[0] for key in ids]
    everything = predicted(tmp_path / "run", tmp_path / "all.parquet", fanouts=fanouts)
    assert_allclose(alone, matrix(everything, ids), atol=1e-5)
