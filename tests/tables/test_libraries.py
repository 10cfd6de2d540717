import numpy as np
import pandas as pd
import pytest
import torch

import dist_gnn
from dist_gnn.files import Location
from dist_gnn.kernels.backend import import_dgl
from dist_gnn.store.reader import StoredGraph
from tests.support import stored
from tests.support.runs import mistake

pytestmark = pytest.mark.filterwarnings("ignore")
ENDS = torch.tensor([[0, 1, 2], [1, 2, 0]])


def pyg(**fields):
    from torch_geometric.data import Data

    return Data(**{"x": torch.ones(4, 2), "edge_index": ENDS} | fields)


def test_dgl_and_pyg_graphs_convert(tmp_path):
    x, y, weight = torch.rand(4, 2), torch.tensor([5, 6, 5, 6]), torch.tensor([1.0, 2, 3])
    masks = {"train_mask": y == 5, "test_mask": torch.arange(4) == 1}
    graph = import_dgl().graph(tuple(ENDS), num_nodes=4)
    graph.ndata.update({"feat": x, "label": y} | masks)
    graph.edata["weight"] = weight
    converted = {
        "dgl": dist_gnn.from_dgl(graph),
        "pyg": dist_gnn.from_pyg(pyg(x=x, y=y, edge_weight=weight, **masks)),
    }
    for name, tables in converted.items():
        dist_gnn.partition(*tables, tmp_path / name, directed=True)
        nodes = stored.nodes(tmp_path / name).sort_index()
        assert stored.edges(tmp_path / name) == {(0, 1): 1, (1, 2): 2, (2, 0): 3}
        assert list(nodes.label) == y.tolist()
        assert list(nodes.split.fillna("-")) == ["train", "test", "train", "-"]
        assert (np.stack(nodes.x_features) == x.numpy()).all()


@pytest.mark.parametrize(
    ("fields", "column", "expected"),
    [
        ({"y": torch.tensor([1, float("nan"), 2, 3])}, "label", [1, None, 2, 3]),
        ({"y": torch.eye(4)[:, :2]}, "label", [[0], [1], [], []]),
        ({"train_mask": torch.tensor([3, 1])}, "split", ["", "train", "", "train"]),
        (
            {"train_idx": torch.tensor([3, 1, 0]), "valid_idx": [2]},
            "split",
            ["train", "train", "val", "train"],
        ),
        ({"time": torch.tensor([4, 3, 2, 1])}, "time", [4, 3, 2, 1]),
        ({"x": torch.ones(4, 1, dtype=torch.bfloat16)}, "features", [[1]] * 4),
        ({"edge_attr": torch.empty(3, 0)}, "id", [0, 1, 2, 3]),
    ],
)
def test_other_forms_of_tensor_are_read(fields, column, expected):
    assert dist_gnn.from_pyg(pyg(**fields))[0][column].to_pylist() == expected


def test_arguments_name_other_tensors_and_those_left_over_are_named(caplog):
    graph = import_dgl().graph(tuple(ENDS), num_nodes=4)
    graph.ndata.update({"feature": torch.ones(4, 1), "pos": torch.zeros(4, 2), "year": torch.arange(4)})
    graph.edata["w"] = torch.tensor([1.0, 2, 3])
    assert dist_gnn.from_dgl(graph)[0]["features"].to_pylist() == [[1]] * 4
    assert "'pos' of the nodes, 'year' of the nodes, 'w' of the edges." in caplog.text
    caplog.clear()
    nodes, edges = dist_gnn.from_dgl(graph, features=["pos", "feature"], weight="w", exclude="year")
    assert (nodes["features"].to_pylist(), edges["weight"].to_pylist()) == ([[0, 0, 1]] * 4, [1, 2, 3])
    assert not caplog.text
    with mistake("time names 'yaer'", "Did you mean 'year'?"):
        dist_gnn.from_dgl(graph, time="yaer")
    dist_gnn.from_pyg(pyg(edge_label_index=ENDS[:, :1], edge_label=torch.ones(1), edge_type=ENDS[0]))
    assert all(f"'{name}' of the edges" in caplog.text for name in ("edge_label", "edge_type"))


def test_times_reach_the_graph_as_if_flags_had_named_them(tmp_path):
    from torch_geometric.data import TemporalData

    def fingerprint(nodes, edges, **flags):
        return dist_gnn.partition(nodes, edges, tmp_path, overwrite=True, **flags)["fingerprint"]

    nodes = pd.DataFrame({"id": range(4), "features": [[1.0, 1.0]] * 4, "time": [1, 2, 3, 4]})
    edges = pd.DataFrame({"src": ENDS[0], "dst": ENDS[1], "time": [5, 6, 7]})
    flags = {"directed": True, "edge_time_column": "time"}
    times = torch.tensor([5, 6, 7])
    both = dist_gnn.from_pyg(pyg(time=torch.arange(1, 5), edge_time=times))
    assert fingerprint(*both) == fingerprint(nodes, edges, time_column="time", **flags)
    assert fingerprint(*dist_gnn.from_pyg(pyg(time=times))) == fingerprint(nodes.iloc[:, :2], edges, **flags)
    assert dist_gnn.from_pyg(TemporalData(*ENDS, t=times))[1]["time"].to_pylist() == [5, 6, 7]


@pytest.mark.parametrize(
    ("weights", "direction"),
    [
        ({(0, 1): 1, (1, 2): 1}, "forward"),
        ({(0, 1): 1, (1, 0): 2}, "forward"),
        ({(0, 1): 2, (1, 0): 2}, "undirected"),
    ],
)
def test_edges_keep_their_direction(weights, direction, tmp_path):
    from torch_geometric.data import HeteroData

    ends, weight = torch.tensor(list(weights)).T, torch.tensor(list(weights.values()))
    graph = import_dgl().graph(tuple(ends))
    graph.edata["weight"] = weight
    typed = HeteroData({("user", "follows", "user"): {"edge_index": ends, "edge_weight": weight}})
    plain = dist_gnn.from_pyg(pyg(edge_index=ends, edge_weight=weight))
    for tables in (plain, dist_gnn.from_dgl(graph), dist_gnn.from_pyg(typed)):
        dist_gnn.partition(*tables, tmp_path, overwrite=True)
        assert stored.edges(tmp_path) == weights
        assert StoredGraph(Location(tmp_path)).manifest.relations[0].direction == direction
    dist_gnn.partition(*plain, tmp_path, overwrite=True, direction="undirected")
    assert (1, 0) in stored.edges(tmp_path)


def test_a_batch_keeps_its_graphs():
    from torch_geometric.data import Batch

    dgl = import_dgl()
    for nodes, _ in [
        dist_gnn.from_pyg(Batch.from_data_list([pyg(), pyg()])),
        dist_gnn.from_dgl(dgl.batch([dgl.graph(tuple(ENDS), num_nodes=4)] * 2)),
    ]:
        assert nodes["graph"].to_pylist() == [0] * 4 + [1] * 4


def test_what_has_no_table_is_refused_by_name():
    with mistake("y has 3 columns", "y[:, 0]"):
        dist_gnn.from_pyg(pyg(y=torch.rand(4, 3)))
    with mistake("adj_t"):
        dist_gnn.from_pyg(pyg(edge_index=None, adj_t=torch.eye(4).to_sparse()))


def test_the_bins_of_pandas_are_categories(tmp_path):
    nodes = pd.DataFrame({"id": range(4), "age": pd.cut([5, 15, 25, 7], [0, 10, 30])})
    dist_gnn.partition(nodes, pd.DataFrame({"src": [0], "dst": [1]}), tmp_path)
    assert stored.nodes(tmp_path).x_age.nunique() == 2


def test_heterogeneous_graphs_convert_and_a_reversed_copy_becomes_the_way_back(tmp_path):
    from torch_geometric.data import HeteroData
    from torch_geometric.transforms import ToUndirected

    x, y, stars = torch.rand(4, 2), torch.tensor([5, 6, 5, 6]), torch.rand(3, 1)
    data = HeteroData()
    data["user"].update({"x": x, "y": y, "train_mask": y > 0})
    data["user", "rates", "film"].update({"edge_index": ENDS, "edge_attr": stars})
    data["user", "follows", "user"].edge_index = ENDS[:, :2]
    data["film"].num_nodes = 3
    edges = {
        ("user", "rates", "film"): tuple(ENDS),
        ("film", "rev_rates", "user"): tuple(ENDS.flip(0, 1)),
        ("user", "follows", "user"): ([0, 1, 1, 2], [1, 2, 0, 1]),
    }
    graph = import_dgl().heterograph(edges, {"user": 4, "film": 3})
    graph.nodes["user"].data.update({"feat": x, "label": y, "train_mask": y > 0})
    graph.edges["rates"].data["feat"] = stars
    from_dgl_graph = dist_gnn.partition(*dist_gnn.from_dgl(graph), tmp_path / "dgl")
    of_pyg = dist_gnn.partition(*dist_gnn.from_pyg(ToUndirected()(data)), tmp_path / "pyg")
    assert from_dgl_graph["fingerprint"] == of_pyg["fingerprint"]
    assert [list(row.values()) for row in from_dgl_graph["types"]] == [
        ["film", 3, 0, None],
        ["user", 4, 2, "label"],
    ]
    assert [list(row.values()) for row in from_dgl_graph["relations"]] == [
        ["follows", "user", "user", "undirected", 4, 0, None],
        ["rates", "user", "film", "both", 6, 1, None],
    ]
