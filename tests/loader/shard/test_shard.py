import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from dist_gnn.files import Location
from dist_gnn.files.scratch import Scratch
from dist_gnn.loader.examples.splits import visible_edges
from dist_gnn.loader.examples.target import TargetedGraph, View
from dist_gnn.loader.shard import arrays as shard_arrays
from dist_gnn.loader.shard import spec as shard_spec
from dist_gnn.loader.shard.builder import open_shard
from dist_gnn.loader.shard.ranges import Ranges
from dist_gnn.store.reader import StoredGraph
from tests.support import graphs
from tests.support.batches import opened
from tests.support.runs import EXACTLY, NOISILY, losses, train


def test_only_a_shard_with_too_many_edges_takes_wide_indices(awkward, tmp_path, monkeypatch):
    with opened(awkward, {}) as (_, hosted, _, _):
        spec = hosted.shard_spec
    manifest = spec.stored.manifest
    monkeypatch.setattr(shard_spec, "INT32_LIMIT", manifest.edges)
    for nodes, expected in [
        (spec.all_nodes, np.int64),
        (Ranges.between(0, manifest.parts[0].stop), np.int32),
    ]:
        with open_shard(spec, nodes, Scratch(tmp_path)) as found:
            assert {
                found.edges.arrays[name].dtype.type for name in ("sources", "split_indptr", "indptr")
            } == {expected}
            if expected is np.int64:
                assert spec.edges_size(nodes) == pytest.approx(found.edges.size, rel=0.02)


@pytest.mark.parametrize("settings", [EXACTLY, NOISILY, NOISILY | {"sampling.method": "labor"}])
def test_wide_indices_train_as_narrow_ones_do(awkward, tmp_path, monkeypatch, settings):
    narrow = train(awkward.path, tmp_path / "narrow", settings)
    monkeypatch.setattr(shard_spec, "INT32_LIMIT", 0)
    wide = train(awkward.path, tmp_path / "wide", settings, {"cluster.scratch": tmp_path / "scratch"})
    assert_allclose(losses(wide), losses(narrow), atol=1e-6)


def test_the_row_of_a_node_past_a_billion_does_not_overflow():
    far = 2**30 + 5
    edges = pa.record_batch({"src": pa.array([1, 2], pa.int32()), "dst": pa.array([7, far], pa.int32())})
    held_out = np.zeros(far + 1, bool)  # never touched, so it takes no memory
    held_out[2] = True
    assert shard_arrays.split_rows(edges, 7, held_out).tolist() == [0, 2 * (far - 7) + 1]


@pytest.mark.parametrize("held_out", [False, True])
@pytest.mark.parametrize("false_links", [False, True])
def test_each_field_of_a_view_hides_its_edges_whatever_the_others_say(tmp_path, held_out, false_links):
    tables = graphs.five()
    count = len(tables.edges)
    edges = tables.edges.assign(
        label=np.resize([1, 0], count), split=np.resize(["train", "train", "val"], count)
    )
    stored = StoredGraph(Location(graphs.Tables(tables.nodes, edges).store(tmp_path / "graph").path))
    stored = TargetedGraph(stored)
    view = View(hides_held_out_edges=held_out, hides_false_links=false_links)
    hidden = (held_out & (edges.split == "val")) | (false_links & (edges.label == 0))
    assert sum(map(len, visible_edges(stored, view, ["src"], range(5), 0))) == 2 * (~hidden).sum()
