"""OGB downloads, in the four layouts that the `ogb` package reads."""

import numpy as np
import pandas as pd
import pytest

import dist_gnn
from dist_gnn.api.graphs import from_ogb
from dist_gnn.tables.source import Table, stamp_of
from tests.support import stored

COUNT = 23
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(COUNT, 6)).astype(np.float32)
Y = np.where(np.arange(COUNT) < 20, np.arange(COUNT) % 3, np.nan)[:, None]
YEARS = 2000 + np.arange(COUNT)[:, None]
ENDS = np.stack([np.arange(COUNT - 2), np.arange(1, COUNT - 1)])  # the last node has no edge
WRITES = np.array([[0, 1, 1, 3], [5, 5, 6, 22]])
SPLITS = {"train": [7, 0, 3], "valid": [19], "test": [4, 11]}


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr("dist_gnn.tables.formats.matrices.BATCH_BYTES", 8 * 16)


def csv(file, values):
    file.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(values).to_csv(file.with_name(f"{file.name}.csv.gz"), header=False, index=False)


def write_splits(folder):
    for name, nodes in SPLITS.items():
        csv(folder / name, nodes)


def write_edges(folder, ends):
    csv(folder / "edge", ends.T)
    csv(folder / "num-edge-list", [ends.shape[1]])


def plain_csv(root):
    write_edges(root / "raw", ENDS)
    for name, values in {
        "num-node-list": [COUNT],
        "node-feat": X,
        "node-label": Y,
        "node_year": YEARS,
    }.items():
        csv(root / "raw" / name, values)
    write_splits(root / "split/time")


def plain_binary(root, order="C", save=np.savez_compressed, **changed):
    (root / "raw").mkdir()
    arrays = {"edge_index": ENDS, "node_feat": X, "node_year": YEARS, "num_nodes_list": [COUNT]} | changed
    save(root / "raw/data.npz", **{name: np.asarray(values, order=order) for name, values in arrays.items()})
    save(root / "raw/node-label.npz", node_label=Y.astype(np.float32))
    write_splits(root / "split/time")


def typed_csv(root):
    csv(root / "raw/num-node-dict", [["author", "paper"], [5, COUNT]])
    csv(root / "raw/triplet-type-list", [["author", "writes", "paper"], ["paper", "cites", "paper"]])
    write_edges(root / "raw/relations/author___writes___paper", WRITES)
    write_edges(root / "raw/relations/paper___cites___paper", ENDS)
    csv(root / "raw/node-feat/paper/node-feat", X)
    csv(root / "raw/node-feat/paper/node_year", YEARS)
    csv(root / "raw/node-label/paper/node-label", Y)
    write_splits(root / "split/time/paper")


def typed_binary(root):
    (root / "raw").mkdir()
    archives = {
        "num_nodes_dict": {"author": [5], "paper": [COUNT]},
        "edge_index_dict": {"author___writes___paper": WRITES, "paper___cites___paper": ENDS},
        "node_feat_dict": {"paper": X},
        "node_year": {"paper": YEARS},
        "node-label": {"paper": Y},
    }
    for name, arrays in archives.items():
        np.savez_compressed(root / f"raw/{name}.npz", **arrays)
    write_splits(root / "split/time/paper")


def rows_of(source):
    table = Table(source, "", {})
    chunks = [
        pd.DataFrame({name: values.to_pylist() for name, values in chunk.columns.items()}, dtype=object)
        for chunk in table.chunks(table.columns)
    ]
    return pd.concat(chunks, ignore_index=True), len(chunks)


def check_papers(nodes, edges):
    rows, chunks = rows_of(nodes)
    assert chunks > 2
    assert list(rows.id) == list(range(COUNT)) and list(rows.year) == list(YEARS[:, 0])
    assert (np.stack(rows.features).astype(np.float32) == X).all()
    assert list(map(repr, rows.label)) == [repr(node % 3 if node < 20 else None) for node in range(COUNT)]
    assert rows.split.dropna().to_dict() == {
        node: name.replace("valid", "val") for name, nodes in SPLITS.items() for node in nodes
    }
    assert rows_of(edges)[0][["src", "dst"]].to_numpy().tolist() == ENDS.T.tolist()


@pytest.mark.parametrize(
    ("write", "options"),
    [(plain_csv, {}), (plain_binary, {}), (plain_binary, {"order": "F"}), (plain_binary, {"save": np.savez})],
)
def test_a_download_is_read_in_pieces(tmp_path, write, options):
    write(tmp_path, **options)
    check_papers(*from_ogb(tmp_path))


@pytest.mark.parametrize("write", [typed_csv, typed_binary])
def test_a_download_with_types_gives_a_schema(tmp_path, write):
    write(tmp_path)
    nodes, edges = from_ogb(tmp_path)
    check_papers(nodes["paper"]["table"], edges["cites"]["table"])
    assert (edges["writes"]["src"], edges["writes"]["dst"]) == ("author", "paper")
    assert rows_of(edges["writes"]["table"])[0].to_numpy().tolist() == WRITES.T.tolist()
    assert dist_gnn.partition(nodes, edges, tmp_path / "graph")["nodes"] == COUNT + 5


def test_the_graph_has_the_downloads_rows(tmp_path):
    plain_binary(tmp_path)
    dist_gnn.partition(*from_ogb(tmp_path), tmp_path / "graph", directed=True)
    nodes = stored.nodes(tmp_path / "graph").sort_index()
    assert (np.stack(nodes.x_features) == X).all()
    assert set(stored.edges(tmp_path / "graph")) == set(map(tuple, ENDS.T.tolist()))
    assert dist_gnn.partition(*from_ogb(tmp_path), tmp_path / "timed", time_column="year")["nodes"] == COUNT


def test_several_labels_and_edge_features_are_read_as_in_proteins(tmp_path):
    plain_csv(tmp_path)
    (tmp_path / "raw/node-feat.csv.gz").unlink()
    csv(tmp_path / "raw/node-label", (X > 0).astype(int))
    csv(tmp_path / "raw/edge-feat", X[:-2, :2])
    nodes, edges = from_ogb(tmp_path)
    assert list(rows_of(nodes)[0].label) == [list(np.flatnonzero(row > 0)) for row in X]
    assert (np.stack(rows_of(edges)[0].features).astype(np.float32) == X[:-2, :2]).all()
    assert dist_gnn.partition(nodes, edges, tmp_path / "graph")["edges"] == 2 * ENDS.shape[1]


def test_partitioning_resumes_only_while_the_files_are_the_same(tmp_path):
    plain_csv(tmp_path)
    before = stamp_of(from_ogb(tmp_path)[0])
    assert stamp_of(from_ogb(tmp_path)[0]) == before
    csv(tmp_path / "split/time/valid", [19, 18, 17])
    assert stamp_of(from_ogb(tmp_path)[0]) != before


def only_a_pickle(root):
    for file in (root / "split/time").iterdir():
        file.unlink()
    (root / "split/time/split_dict.pt").write_bytes(b"pickle")


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-40])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: (root / "raw/edge.csv.gz").unlink(), "no OGB download"),
        (lambda root: (root / "raw/node-label.csv.gz").unlink(), "no labels of nodes"),
        (lambda root: csv(root / "raw/num-node-list", [10, 13]), "holds 2 graphs"),
        (lambda root: csv(root / "raw/node-feat", X[:-1]), "has 22 rows instead of 23"),
        (lambda root: csv(root / "raw/node-feat", np.vstack([X, X])), "has 46 rows instead of 23"),
        (lambda root: csv(root / "raw/num-edge-list", [16]), "has 21 rows instead of 16"),
        (lambda root: cut_short(root / "raw/node-feat.csv.gz"), "Cannot read .*node-feat"),
        (lambda root: csv(root / "split/time/test", [-1]), "lists node -1"),
        (lambda root: csv(root / "split/time/test", [7]), "node 7, which is in another split"),
        (lambda root: write_splits(root / "split/random"), "Choose one with split="),
        (only_a_pickle, "is a pickle"),
    ],
)
def test_a_damaged_download_is_refused(tmp_path, damage, message):
    plain_csv(tmp_path)
    damage(tmp_path)
    with pytest.raises(dist_gnn.UserError, match=message):
        dist_gnn.partition(*from_ogb(tmp_path), tmp_path / "graph")


def test_an_array_of_objects_is_not_unpickled(tmp_path):
    plain_binary(tmp_path, node_feat=X.astype(object))
    with pytest.raises(dist_gnn.UserError, match="values of type object"):
        from_ogb(tmp_path)
