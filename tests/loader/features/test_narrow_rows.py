"""Rows of 8 or 16 bits, and sparse rows: what they take, and that every path reads the same values."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_allclose

import dist_gnn
from dist_gnn.kernels.aggregate import aggregate
from dist_gnn.kernels.linear import linear
from dist_gnn.kernels.narrow import NarrowRows, text_entries, text_entries_torch
from dist_gnn.kernels.row_format import RowFormat
from dist_gnn.loader.features.statistics import Tally, encoder_from
from dist_gnn.tables.cells.text import hashed
from dist_gnn.tables.schema.definition import Feature
from tests.support.graphs import Tables, awkward
from tests.support.runs import EXACTLY, losses, matrix, models, predicted, train

WORDS = "the quick brown fox jumps over a lazy dog".split()  # noqa: SIM905


def with_columns(kind, seed=0, count=400):
    """A graph whose nodes have two numbers, and mostly categories or text."""
    tables, random = awkward(seed, count), np.random.default_rng(seed)
    nodes = tables.nodes.drop(columns="features").assign(a=random.normal(size=count), b=random.random(count))
    for column in range({"categories": 12, "both": 2}.get(kind, 0)):
        nodes[f"c{column}"] = [f"v{value}" for value in random.integers(150, size=count)]
    if kind in ("text", "both"):
        nodes["about"] = [" ".join(random.choice(WORDS, random.integers(5))) for _ in range(count)]
    return Tables(nodes, tables.edges.drop(columns="features"))


def store(tables, path, **options):
    return tables.store(path, text="about" if "about" in tables.nodes else (), **options).path


@pytest.fixture(scope="module", params=["numbers", "categories", "text", "both"])
def columns(request, tmp_path_factory):
    tables = with_columns(request.param)
    return request.param, tables, store(tables, tmp_path_factory.mktemp("narrow") / "graph", parts=3)


@pytest.mark.parametrize("bits", [32, 16, 8])
def test_stored_rows_widen_to_the_dense_inputs_and_a_first_layer_reads_them_alike(bits):
    given = {
        Feature("kind", "category"): pa.array(["b", None, "a", "b", "c"]),
        Feature("features", "list", 2): pa.FixedSizeListArray.from_arrays(
            np.arange(10, dtype="f") / 4 - 1, 2
        ),
        Feature("about", "text", 300): pa.array(["a fox", None, "", "dog dog dog", "z " * 999]),
    }
    tallies = [Tally(feature) for feature in given]
    tallies[0].add(pa.array(["a", "b"]))
    encoder = encoder_from(tallies).for_shards(bits == 16, [1 / 16] * 2 if bits == 8 else None)
    stored = encoder.encode(pa.record_batch({each.stored_name: values for each, values in given.items()}))
    rows = NarrowRows(torch.from_numpy(stored), encoder.row_format)
    one_hot = [[0, 1], [0, 0], [1, 0], [0, 1], [0, 0]]
    pieces = one_hot, np.arange(10).reshape(5, 2) / 4 - 1, hashed(list(given.values())[2], 300)
    expected = torch.from_numpy(np.hstack(pieces)).float()
    assert stored[0].nbytes == pytest.approx(bits // 4 + 2 + 300, abs=3)
    assert_allclose(rows.widened(), expected, atol=1e-6)
    weight = torch.randn(3, 304, requires_grad=True)
    assert_allclose(
        *(torch.autograd.grad(linear(x, weight).square().sum(), weight)[0] for x in (rows, expected)),
        atol=1e-4,
    )
    indptr, indices = torch.tensor([0, 3, 3, 5]).int(), torch.tensor([4, 0, 1, 3, 0]).int()
    for weights in (None, torch.rand(5)):
        assert_allclose(*(aggregate(indptr, indices, x, "sum", weights) for x in (rows, expected)), atol=1e-5)


def test_both_forms_find_a_texts_entries():
    counts = (
        (torch.rand(9, 40, generator=torch.Generator().manual_seed(0)) ** 6 * 9)
        .byte()
        .index_fill_(0, torch.tensor([3]), 0)
    )
    torch.testing.assert_close(text_entries(counts), text_entries_torch(counts))


def test_an_aggregate_of_any_size_keeps_its_digits_at_8_bits():
    row_format = RowFormat(4, 8, (1 / 16,) * 4).repeated(2)
    rows = (
        np.random.default_rng(0).normal(size=(50, 8)).astype("f") * np.logspace(-4, 6, 50, dtype="f")[:, None]
    )
    found = NarrowRows(torch.from_numpy(row_format.stored(rows)), row_format).widened().numpy()
    assert (np.abs(found - rows).max(1) < np.abs(rows).max(1) / 200).all()


@models(
    "graphsage",
    "gcn",
    "gcn,norm=mean",
    "chebnet",
    "graphsage,aggregator=max",
    "gcn,residual=true",
    "graphsage,residual=identity,label_inputs=true,embeddings=true",
)
def test_sparse_rows_train_and_predict_as_dense_ones(tmp_path, monkeypatch, model):
    for kind in ("categories", "both"):
        graph = store(with_columns(kind), tmp_path / kind)
        found = []
        for widest in (256, 10**6):
            monkeypatch.setattr("dist_gnn.loader.features.encoder._WIDEST_DENSE", widest)
            run = tmp_path / f"{kind}-{widest}"
            result = train(graph, run, EXACTLY, model, {"train.epochs": 2, "train.lr": 0.001})
            found.append((losses(result), np.stack(predicted(run, tmp_path / "all.parquet").scores)))
        for sparse, dense in zip(*found, strict=True):
            assert_allclose(sparse, dense, atol=1e-4)


def test_at_8_bits_new_rows_updates_and_machines_round_alike(columns, on_machines, tmp_path):
    _, tables, graph = columns
    settings = EXACTLY | {"model.feature_bits": 8, "train.inductive": True}
    result = train(graph, tmp_path / "run", settings)
    with on_machines(1, 2):
        assert_allclose(losses(train(graph, tmp_path / "apart", settings)), losses(result), atol=1e-4)
    assert_allclose(losses(train(graph, tmp_path / "wide", EXACTLY)), losses(result), atol=0.01)
    expected = predicted(tmp_path / "run", tmp_path / "all.parquet")
    known, new = tables.without(tables.nodes.id[-30:])
    changed = known.nodes.assign(a=known.nodes.a + (known.nodes.index % 3 == 0))
    earlier = store(Tables(changed, known.edges), tmp_path / "earlier")
    dist_gnn.update(earlier, nodes=known.nodes[["id", "a"]][::3])
    as_new = dist_gnn.load(tmp_path / "run", graph=earlier).predict(new.nodes, new.edges)
    assert_allclose(matrix(as_new, new.nodes.id), matrix(expected, new.nodes.id), atol=1e-5)


def test_held_out_features_do_not_move_the_rounding(tmp_path):
    tables = with_columns("numbers")
    scrambled = tables.nodes.assign(a=tables.nodes.a.mask(tables.nodes.split.isin(["val", "test"]), 1e4))
    settings = EXACTLY | {"model.feature_bits": 8, "train.inductive": True, "model.name": "gcn"}
    runs = [
        train(store(Tables(nodes, tables.edges), tmp_path / name), tmp_path / f"{name}-run", settings)
        for name, nodes in {"plain": tables.nodes, "scrambled": scrambled}.items()
    ]
    assert_allclose(*map(losses, runs), atol=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["graphsage", "chebnet"])
def test_a_gpu_widens_as_the_cpu_does(columns, tmp_path, name):
    settings = EXACTLY | {
        "model.feature_bits": 8,
        "model.name": name,
        "sampling.fanouts": 1000,
        "train.epochs": 2,
    }
    runs = [train(columns[2], tmp_path / str(n), settings, {"cluster.gpus": n}) for n in (0, 1)]
    assert_allclose(*map(losses, runs), atol=1e-3)


@pytest.mark.parametrize(("bits", "row_bytes"), [(None, 400), (16, 200), (8, 100)])
def test_a_shard_and_the_network_take_the_rows_at_their_width(on_machines, tmp_path, bits, row_bytes):
    tables = awkward()
    nodes = tables.nodes.assign(features=list(np.random.default_rng(0).normal(size=(60, 100))))
    graph = Tables(nodes, tables.edges).store(tmp_path / "graph").path
    settings = {"model.feature_bits": bits, "sampling.cache": 0, "train.epochs": 1, "train.inductive": False}
    assert train(graph, tmp_path / "run", settings, dry_run=True)["row_bytes"]["memory"] == 60 * row_bytes
    with on_machines(1, 1):
        fetched = train(graph, tmp_path / "run", settings)["epochs"][0]["remote_bytes"]
    assert 0 < fetched <= 60 * row_bytes and fetched % row_bytes == 0


def test_many_categories_take_two_bytes_each_and_are_not_precomputed(tmp_path):
    random = np.random.default_rng(0)
    kinds = {f"c{n}": np.char.add("v", random.integers(1000, size=5000).astype(str)) for n in range(8)}
    nodes = pd.DataFrame({"id": range(5000), "label": random.integers(2, size=5000)} | kinds)
    edges = pd.DataFrame(random.integers(5000, size=(20_000, 2)), columns=["src", "dst"])
    dist_gnn.partition(nodes, edges, tmp_path / "graph", categorical=list(kinds))
    found = train(tmp_path / "graph", tmp_path / "run", {"sampling.exact_outer": True}, dry_run=True)
    assert found["disk_bytes"] - found["edge_bytes"] == 5000 * 16
