"""The graph depends on the rows alone: not on how the work is cut up, nor on where it was interrupted."""

import ctypes
import os
import pickle
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import dist_gnn
from dist_gnn.events import listening
from dist_gnn.store.partition import stages
from dist_gnn.store.partition.shuffle import order_of
from dist_gnn.tables.source import Table
from tests.support import stored
from tests.support.runs import Crash, mistake


@contextmanager
def in_small_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stages, "LEAST_CHUNK", 1)
        yield


@contextmanager
def crashing_in(stage):
    def watch(event):
        if stage in event.activity:
            raise Crash

    with listening(watch), pytest.raises(Crash):
        yield


def messy(seed):
    """Repeats in both directions, with nulls in their labels and splits, and a hub."""
    random = np.random.default_rng(seed)
    ids = np.array([f"n{'é' * (i % 11)}{i}" for i in range(400)]) if seed % 2 else random.permutation(400) - 9
    nodes = pd.DataFrame(
        {"id": ids, "size": random.normal(size=400), "label": random.choice(["a", "b"], 400)}
    )
    ends = random.integers(20, size=(3000, 2)) + 20 * random.integers(19, size=(3000, 1))
    ends[:300, 0] = 0
    edges = pd.DataFrame(
        {"src": ids[ends[:, 0]], "dst": ids[ends[:, 1]], "weight": random.uniform(0.1, 9, 3000)}
    )
    edges["label"] = np.where(random.random(3000) < 0.4, None, (ends.sum(1) % 3).astype(str))
    edges["split"] = np.where(random.random(3000) < 0.4, None, np.array(["train", "val"])[ends.sum(1) % 2])
    edges["features"] = list(random.integers(2, size=(3000, 2)).astype(np.float32))
    return nodes, edges


@pytest.mark.parametrize(("seed", "options"), [(0, {}), (1, {"directed": True}), (2, {"merge": "sum"})])
def test_chunks_threads_and_order_change_nothing_and_columns_merge_as_in_pandas(tmp_path, seed, options):
    nodes, edges = messy(seed)
    whole = dist_gnn.partition(nodes, edges, tmp_path / "whole", parts=3, **options)
    for name, rows in {"nodes": nodes, "edges": edges}.items():
        rows.sample(frac=1, random_state=0).to_parquet(tmp_path / name, row_group_size=70, index=False)
    tasks = []
    with in_small_chunks(), listening(tasks.append):
        cut_up = dist_gnn.partition(
            tmp_path / "nodes", tmp_path / "edges", tmp_path / "cut", parts=3, **options
        )
    assert cut_up == whole
    assert min(max(e.total for e in tasks if stage in e.activity) for stage in stages.STAGES) > 3
    if not options.get("directed"):
        edges = pd.concat([edges, edges.rename(columns={"src": "dst", "dst": "src"})])
    groups = edges[edges.src != edges.dst].groupby(["src", "dst"])
    graph = tmp_path / "cut"
    assert stored.edges(graph) == pytest.approx(groups.weight.agg(options.get("merge", "max")).to_dict())
    for name in ("label", "split"):
        found = {pair: value for pair, value in stored.edges(graph, name).items() if pd.notna(value)}
        assert found == groups[name].first().dropna().to_dict()
    greatest = {pair: max(map(tuple, lists)) for pair, lists in groups.features}
    assert {pair: tuple(row) for pair, row in stored.edges(graph, "x_features").items()} == greatest


def test_rows_keep_their_numbers_in_a_table_that_is_read_in_portions(tmp_path):
    nodes = pd.DataFrame({"place": np.arange(500.0)})
    edges = pd.DataFrame({"src": range(499), "dst": range(1, 500)})
    (tmp_path / "nodes").mkdir()
    for start in (0, 250):
        nodes[start : start + 250].to_parquet(tmp_path / f"nodes/{start}", row_group_size=40, index=False)
    with in_small_chunks():
        dist_gnn.partition(tmp_path / "nodes", edges, tmp_path / "graph", id_column="@row")
        assert stored.nodes(tmp_path / "graph").x_place.to_dict() == nodes.place.to_dict()
        edges.loc[[400, 450], "dst"] = [777, 778]
        edges.to_parquet(tmp_path / "edges", row_group_size=40)
        with mistake("2 edges", "'777', '778'", "row 401"):
            dist_gnn.partition(nodes, tmp_path / "edges", tmp_path / "other", id_column="@row")


def test_a_portion_of_a_table_in_memory_travels_without_the_rest():
    first, *_ = Table(pa.table({"id": np.arange(100_000)}), "node", {"id": ""}).subtables(["id"], 1000)
    packed = pickle.dumps(first)
    assert len(packed) < 10_000
    assert next(pickle.loads(packed).chunks([])).columns["id"].to_pylist() == list(range(1000))


@pytest.mark.parametrize("done", range(len(stages.STAGES)))
def test_a_command_that_is_run_again_keeps_the_finished_stages(generated, tmp_path, caplog, done):
    arguments = generated / "nodes.parquet", generated / "edges.parquet", tmp_path / "graph"
    options = {"parts": 3, "scratch": tmp_path / "scratch"}
    with in_small_chunks(), crashing_in(stages.STAGES[done]):
        dist_gnn.partition(*arguments, **options)
    caplog.set_level("INFO", "dist_gnn")
    facts = dist_gnn.partition(*arguments, **options, memory="300MB")
    assert caplog.text.count("was done before") == done
    assert facts["fingerprint"] == dist_gnn.inspect(generated / "graph")["fingerprint"]
    assert list((tmp_path / "scratch").iterdir()) == []


@pytest.mark.parametrize("change", ["table", "option", "spill"])
def test_no_stage_is_kept_after_a_change(five, tmp_path, caplog, change):
    five.nodes.to_parquet(tmp_path / "nodes")
    five.edges.to_parquet(tmp_path / "edges")
    arguments = tmp_path / "nodes", tmp_path / "edges", tmp_path / "graph"
    with crashing_in("sorting"):
        dist_gnn.partition(*arguments, scratch=tmp_path / "scratch")
    if change == "table":
        five.edges[:4].to_parquet(tmp_path / "edges")
    if change == "spill":  # as after a power cut
        os.truncate(next(tmp_path.glob("scratch/*/ready/*/neighbours-0")), 0)
    caplog.set_level("INFO", "dist_gnn")
    facts = dist_gnn.partition(*arguments, scratch=tmp_path / "scratch", directed=change == "option")
    assert "was done before" not in caplog.text
    assert facts["edges"] == (16 if change == "spill" else 8)


def test_order_of_is_a_stable_argsort():
    keys = np.random.default_rng(0).integers(2**64, size=300, dtype=np.uint64).repeat(3)
    keys = np.random.default_rng(1).permutation(np.concatenate([keys, keys >> 33, keys << 33]))
    assert (order_of(keys) == np.argsort(keys, kind="stable")).all()


def test_partitioning_leaves_the_c_librarys_generator_alone(generated, tmp_path):
    """Ray's threads draw from it too, so whatever used it here would not repeat."""
    libc = ctypes.CDLL(None)
    libc.srand(1)
    expected = [libc.rand() for _ in range(200)]
    libc.srand(1)
    dist_gnn.partition(generated / "nodes.parquet", generated / "edges.parquet", tmp_path, parts=3)
    assert libc.rand() in expected
