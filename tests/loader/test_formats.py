"""Mini-batches in PyG's and DGL's formats, against the whole graph in the same library."""

from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.nn import GraphConv, GraphSAGE
from torch_geometric.utils import trim_to_layer

import dist_gnn
from dist_gnn.config import build_config
from dist_gnn.files.scratch import Scratch
from dist_gnn.kernels.backend import import_dgl
from dist_gnn.loader.examples.target import View
from dist_gnn.loader.formats.dgl import dgl_blocks
from dist_gnn.loader.formats.layout import Layout
from dist_gnn.loader.formats.pyg import pyg_data
from dist_gnn.loader.graph import Graph
from dist_gnn.loader.hosting import host_shard
from dist_gnn.loader.inputs.attaching import with_time
from dist_gnn.loader.sampler import Sampling
from dist_gnn.loader.worker import Worker
from dist_gnn.store.indexes.keys import key_index
from dist_gnn.training.planning.plan import make_plan
from tests.support import graphs
from tests.support.shop import TYPES

TIMES = [3.0, 7.0]
WIDTH = 4


@dataclass(frozen=True)
class Case:
    """A stored graph, and what its tables say. Nodes count as rows of their type's table."""

    graph: Graph
    layout: Layout
    target: str
    nodes: dict  # by type: each row's number in the stored graph
    features: dict  # by type
    edges: dict  # by edge type: the edges' ends, and their values under DGL's names
    times: torch.Tensor | None = None  # of the edges

    def seeds(self, rows):
        """Rows of the target's table, each with its time. With time, every row comes at two times."""
        return [(row, time) for time in ([None] if self.times is None else TIMES) for row in rows]

    def batch(self, seeds, fanouts, expands_once):
        rows, times = zip(*seeds, strict=True)
        sampler = Sampling(fanouts, expands_once=expands_once).sampler(self.graph)
        at = None if self.times is None else torch.tensor(times).double()
        return sampler.sample(self.nodes[self.target][list(rows)].int(), 0, times=at)

    def edges_until(self, time):
        if time is None:
            return self.edges
        ((name, (ends, values)),) = self.edges.items()
        is_past = self.times <= time
        values = {key: value[is_past] for key, value in values.items()}
        return {name: (ends[:, is_past], values | {"age": (1 + (time - self.times[is_past]).log1p()) / 4})}

    def expected(self, seeds, on_whole_graph):
        outputs = {time: on_whole_graph(self.edges_until(time)) for time in {time for _, time in seeds}}
        return torch.stack([outputs[time][row] for row, time in seeds])


@contextmanager
def _opened(path, ids, target):
    settings = {"model.name": "mpnn", "target": target}  # MPNN reads the edges' features
    plan = make_plan(build_config({"graph": path, "output": path.parent / "unused"}, settings), False)
    nodes = {}
    for node_type, name in enumerate(ids):
        index = key_index(plan.shard_spec.stored, node_type)
        nodes[name] = torch.tensor(index.find(pa.array(ids[name], index.type))).long()
    with host_shard(plan.shard_spec, Worker(Scratch(), torch.device("cpu"))) as hosted:
        yield with_time(hosted, False).graph(View()), plan.model_spec.layout, target, nodes


@contextmanager
def _one_type(kind, path):
    tables = graphs.awkward()
    edges = tables.edges[["src", "dst"]] if kind == "plain" else tables.edges
    options = {"direction": "both"} if kind == "both ways" else {}
    times = None
    if kind == "timed":
        edges = edges.assign(day=np.arange(len(edges)) % 10)
        options, times = {"edge_time_column": "day"}, torch.tensor(edges.day.to_numpy()).float().repeat(2)
    dist_gnn.partition(tables.nodes, edges, path, parts=2, **options)
    rows = {key: row for row, key in enumerate(tables.nodes.id)}
    ends = torch.tensor([[rows[key] for key in edges[end]] for end in ("src", "dst")])
    values = {
        name: torch.tensor(np.stack([*edges[name]] * 2)).float()
        for name in ("weight", "features")
        if name in edges
    }
    if kind == "both ways":
        values["type"] = torch.arange(2).repeat_interleave(len(edges))
    with _opened(path, {"node": list(tables.nodes.id)}, "node") as opened:
        features = {"node": torch.tensor(np.stack(tables.nodes.features))}
        whole = {("node", "edge", "node"): (torch.cat([ends, ends.flip(0)], 1), values)}
        yield Case(*opened, features, whole, times)


@contextmanager
def _typed(shop):
    edges = {}
    for name, src, dst, matrix, features in shop.edge_types():
        relation = name.removesuffix(" reversed").replace(".", "_")
        values = {"weight": matrix[matrix > 0]} if relation == "follows" else {}
        if relation == "rated":
            values["features"] = features[matrix > 0]
        prefix = "rev_" if name.endswith(" reversed") else ""
        edges[src, prefix + relation, dst] = matrix.nonzero().T.flip(0), values
    with _opened(shop.path, {name: shop.ids(name) for name in TYPES}, "user") as opened:
        yield Case(*opened, {name: shop.features(name) for name in TYPES}, edges)


@pytest.fixture(scope="module", params=["plain", "weighted", "both ways", "timed", "typed"])
def case(request, tmp_path_factory, shop):
    path = tmp_path_factory.mktemp("formats") / "graph"
    with _typed(shop) if request.param == "typed" else _one_type(request.param, path) as opened:
        yield opened


@pytest.fixture(params=["linked", "isolated"])
def seeds(request, case):
    """The last two nodes have no edges, so all their hops are empty, and so are the other types."""
    count = len(case.nodes[case.target])
    return case.seeds([20, 3, count - 1, 11] if request.param == "linked" else [count - 1, count - 2])


def _gates(values, count):
    """A number for each edge that depends on all of its values."""
    gates = torch.ones(count)
    for name, value in values.items():
        gates = gates + (value @ torch.tensor([0.3, -0.7]) if name == "features" else value * len(name) / 5)
    return gates


def _pyg_edges(data):
    """A batch's edges as in `Case.edges`."""
    names = {"edge_weight": "weight", "edge_attr": "features", "edge_age": "age", "edge_type": "type"}
    stores = [(("node", "edge", "node"), data)] if isinstance(data, Data) else data.edge_items()
    return {
        name: (store["edge_index"], {new: store[old] for old, new in names.items() if old in store})
        for name, store in stores
    }


def _widths(case, layer, name):
    return tuple(WIDTH if layer else case.features[name[end]].shape[1] for end in (0, 2))


def _pyg_model(case):
    """Three layers of a `GraphConv` for each edge type. Given the counts of each hop, it trims."""
    torch.manual_seed(0)
    layers = [
        {name: GraphConv(_widths(case, n, name), WIDTH, "mean") for name in case.edges} for n in range(3)
    ]

    def model(x, edges, counts=None):
        ends = {name: edge_index for name, (edge_index, _) in edges.items()}
        gates = {name: _gates(values, ends[name].shape[1]) for name, (_, values) in edges.items()}
        for number, convs in enumerate(layers):
            if counts:
                x, ends, gates = trim_to_layer(number, *counts, x, ends, gates)
            outputs = dict.fromkeys(x, 0)
            for name, conv in convs.items():
                outputs[name[2]] = outputs[name[2]] + conv((x[name[0]], x[name[2]]), ends[name], gates[name])
            x = {name: rows.tanh() for name, rows in outputs.items()}
        return x[case.target]

    return model


def _in_pyg(case, seeds, fanouts):
    batch = case.batch(seeds, fanouts, expands_once=True)
    data = pyg_data(batch, batch.features, case.layout)
    assert data.validate(raise_on_error=True)
    return data, {"node": data} if isinstance(data, Data) else dict(data.node_items())


def test_a_pyg_model_with_all_neighbours_equals_the_whole_graph_trimmed_or_not(case, seeds):
    model = _pyg_model(case)
    expected = case.expected(seeds, lambda edges: model(case.features, edges))
    data, nodes = _in_pyg(case, seeds, [-1] * 3)
    x, edges = {name: store["x"] for name, store in nodes.items()}, _pyg_edges(data)
    assert_close(model(x, edges)[: len(seeds)], expected)
    counts = (
        {name: store["num_sampled_nodes"] for name, store in nodes.items()},
        {name: store.num_sampled_edges for name, store in zip(edges, data.edge_stores, strict=True)},
    )
    assert_close(model(x, edges, counts)[: len(seeds)], expected)
    for name, store in nodes.items():
        rows = (store["n_id"][:, None] == case.nodes[name]).nonzero()[:, 1]
        assert_close(store["x"], case.features[name][rows])


@pytest.mark.parametrize("case", ["plain"], indirect=True)
def test_pygs_own_model_trims_by_the_counts_of_a_batch(case, seeds):
    model = GraphSAGE(6, WIDTH, 3)
    data, _ = _in_pyg(case, seeds, [2, 2, 2])
    counts = {
        "num_sampled_nodes_per_hop": data.num_sampled_nodes,
        "num_sampled_edges_per_hop": data.num_sampled_edges,
    }
    assert_close(*(model(data.x, data.edge_index, **given)[: len(seeds)] for given in (counts, {})))


def test_pygs_format_expands_each_node_once_with_the_fanout_of_its_hop(case):
    fanouts = [3, 2, 1]
    seeds = case.seeds([0, 20, 3])[:3]  # all at one time
    data, nodes = _in_pyg(case, seeds, fanouts)
    assert all(len(store["n_id"].unique()) == len(store["n_id"]) for store in nodes.values())
    whole = case.edges_until(seeds[0][1])
    for name, (ends, values) in _pyg_edges(data).items():
        store = nodes[name[2]]
        rows = (store["n_id"][:, None] == case.nodes[name[2]]).nonzero()[:, 1]
        limits = torch.tensor([*fanouts, 0]).repeat_interleave(torch.tensor(store["num_sampled_nodes"]))
        all_ends, all_values = whole[name]
        for direction in range(2):  # each has a fanout of its own
            drawn = ends[1][values.get("type", 0 * ends[1]) == direction]
            stored = all_ends[1][all_values.get("type", 0 * all_ends[1]) == direction]
            degrees = stored.bincount(minlength=len(case.nodes[name[2]]))[rows]
            assert torch.equal(drawn.bincount(minlength=len(rows)), degrees.minimum(limits))


def test_a_dgl_model_with_all_neighbours_equals_the_whole_graph(case, seeds):
    dgl = import_dgl()
    torch.manual_seed(0)
    layers = [
        {name: dgl.nn.SAGEConv(_widths(case, n, name), WIDTH, "mean") for name in case.edges}
        for n in range(3)
    ]

    def model(graphs, x):
        for convs, graph in zip(layers, graphs, strict=True):
            outputs = dict.fromkeys(x, 0)
            for name, conv in convs.items():
                edges = graph[name] if case.layout.is_typed else graph
                values = {"type" if key == dgl.ETYPE else key: value for key, value in edges.edata.items()}
                rows = x[name[0]], x[name[2]][: edges.num_dst_nodes()]
                outputs[name[2]] = outputs[name[2]] + conv(edges, rows, _gates(values, edges.num_edges()))
            x = {name: rows.tanh() for name, rows in outputs.items()}
        return x[case.target]

    def on_whole_graph(edges):
        sizes = {name: len(nodes) for name, nodes in case.nodes.items()}
        graph = dgl.heterograph({name: tuple(ends) for name, (ends, _) in edges.items()}, sizes)
        for name, (_, values) in edges.items():
            graph.edges[name].data.update(values)
        return model([graph] * 3, case.features)

    batch = case.batch(seeds, [-1] * 3, expands_once=False)
    blocks = dgl_blocks(batch, batch.features, case.layout)
    features, outputs = blocks[0].srcdata["features"], blocks[-1].dstdata[dgl.NID]
    if not case.layout.is_typed:
        features, outputs = {"node": features}, {"node": outputs}
    assert_close(model(blocks, features), case.expected(seeds, on_whole_graph))
    assert torch.equal(outputs[case.target], case.nodes[case.target][[row for row, _ in seeds]])
