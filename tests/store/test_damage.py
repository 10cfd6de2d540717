"""What we stored is checked before it is trusted."""

import os
import random
import shutil

import numpy as np
import pytest

import dist_gnn
from dist_gnn.files import Location
from dist_gnn.store.reader import StoredGraph
from tests.support import graphs
from tests.support.runs import mistake, train


def scores(predictor, ids):
    return np.stack(predictor.predict(ids=ids).scores)


@pytest.mark.parametrize("name", ["model.json", "model.safetensors"])
def test_a_flipped_bit_in_a_model_is_reported_or_harmless(trained, tmp_path, name):
    shutil.copytree(trained, tmp_path / "run")
    data, chance, reported = (trained / name).read_bytes(), random.Random(0), 0
    expected = dist_gnn.load(trained).predict(ids=range(20)).to_json()
    for _ in range(60):
        flipped = bytearray(data)
        flipped[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        next(tmp_path.glob(f"run/files-*/{name}")).write_bytes(flipped)
        try:
            assert dist_gnn.load(tmp_path / "run").predict(ids=range(20)).to_json() == expected
        except dist_gnn.UserError as error:
            reported += f"{name} is damaged" in str(error)
    assert reported > 50


@pytest.mark.parametrize("array", ["features", "sources", "indptr", "arrays.json", "nodes"])
@pytest.mark.parametrize(
    "damage",
    [lambda path: os.truncate(path, 8), lambda path: path.write_bytes(bytes(path.stat().st_size)), os.remove],
    ids=["cut", "zeroed", "removed"],
)
def test_a_damaged_shard_is_built_again(trained, tmp_path, monkeypatch, array, damage):
    monkeypatch.setenv("DIST_GNN_SCRATCH", str(tmp_path))
    expected = scores(dist_gnn.load(trained), range(50))
    path = min(tmp_path.glob(f"*/ready/{array}"))
    damage(path)
    assert (scores(dist_gnn.load(trained), range(50)) == expected).all()


def test_an_open_graph_never_mixes_two_contents(tmp_path):
    old = graphs.awkward().store(tmp_path / "graph", parts=2)
    train(old.path, tmp_path / "run")
    expected = scores(dist_gnn.load(tmp_path / "run"), old.nodes.id)
    predictor, reader = dist_gnn.load(tmp_path / "run"), StoredGraph(Location(old.path))
    graphs.awkward(seed=1).store(old.path, parts=2, overwrite=True)
    assert (scores(predictor, old.nodes.id) == expected).all()
    with mistake("replaced"):
        list(reader.scan("nodes", ["id"]))
    dist_gnn.report(tmp_path / "run", out=tmp_path / "report.html")
    assert "has changed since" in (tmp_path / "report.html").read_text()
