"""Small graphs as tables, the same graphs whole in PyG and DGL, and a model for each library."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch_geometric import nn as pyg
from torch_geometric.data import HeteroData

import dist_gnn
from dist_gnn.kernels.backend import import_dgl

dgl = import_dgl()

KINDS = ["plain", "typed", "timed", "typed and timed"]
CLASSES = ["ant", "bee", "cat"]
WIDTHS = {"user": 4, "product": 3}
FOLLOWS = "user", "follows", "user"
RATED = "user", "rated", "product"
REV_RATED = "product", "rev_rated", "user"


@dataclass(frozen=True)
class World:
    """Users who follow each other, and may rate products. `labels` has one row for each example."""

    tables: dict[str, pd.DataFrame]
    labels: pd.DataFrame
    folder: Path | None = None

    @property
    def is_typed(self):
        return "product" in self.tables

    @property
    def is_timed(self):
        return "time" in self.labels

    @property
    def settings(self):
        return {"labels": str(self.folder / "labels.parquet"), "target": "user"}

    def store(self, folder):
        def section(name, time, **keys):
            return {"table": self.tables[name], **keys} | (
                {"time": time} if time in self.tables[name] else {}
            )

        nodes = {name: section(name, "joined") for name in WIDTHS if name in self.tables}
        edges = {
            name: section(name, "day", src={"a": src}, dst={"b": dst}, direction=direction)
            for (src, name, dst), direction in [(FOLLOWS, "undirected"), (RATED, "both")]
            if name in self.tables
        }
        dist_gnn.partition(schema={"nodes": nodes, "edges": edges}, out=folder / "graph", parts=3)
        self.labels.to_parquet(folder / "labels.parquet")
        return replace(self, folder=folder)

    def open(self, settings=()):
        return dist_gnn.open_graph(self.folder / "graph", self.settings | dict(settings))

    def whole(self, time=np.inf, hidden=()):
        """The graph as of `time`, without the edges of the `hidden` users. Nodes are in the tables' order."""
        data, users = HeteroData(), self.tables["user"]
        absent = {*hidden, *(users.id[users.joined > time] if self.is_timed else ())}
        for name in WIDTHS.keys() & self.tables.keys():
            data[name].x = torch.tensor(np.stack(self.tables[name].features))
        for src, name, dst in [FOLLOWS, RATED][: 1 + self.is_typed]:
            rows = self.tables[name]
            rows = rows[~rows.a.isin(absent) & ~rows.b.isin(absent if dst == "user" else ())]
            rows = rows[rows.day <= time] if self.is_timed else rows
            ends = torch.stack([self.places(rows.a, src), self.places(rows.b, dst)])
            values = {
                "edge_weight": torch.tensor(rows.weight.to_numpy()),
                "edge_attr": torch.tensor(np.reshape(list(rows.features), (-1, 2))).float(),
            }
            if name == "follows":
                doubled = {key: torch.cat([value, value]) for key, value in values.items()}
                data[FOLLOWS].update(doubled | {"edge_index": torch.cat([ends, ends.flip(0)], 1)})
            else:
                data[RATED].update(values | {"edge_index": ends})
                data[REV_RATED].update(values | {"edge_index": ends.flip(0)})
        return data

    def places(self, ids, name="user"):
        return torch.tensor(pd.Index(self.tables[name].id).get_indexer(ids))


def world(kind, seed=0):
    random = np.random.default_rng(seed)

    def vectors(count, width):
        return list(random.normal(size=(count, width)).astype(np.float32))

    def edges(count, others):
        ends = {"a": random.integers(13, size=count) ** 2 // 4, "b": random.integers(others, size=count)}
        rows = pd.DataFrame(ends).drop_duplicates()
        weights = random.uniform(0.5, 2, len(rows)).astype(np.float32)
        days = random.integers(10, size=len(rows))
        return rows.assign(weight=weights, features=vectors(len(rows), 2), day=days)

    users = pd.DataFrame(
        {"id": random.permutation(48), "features": vectors(48, 4), "joined": random.integers(7, size=48)}
    )
    tables = {"user": users, "follows": edges(260, 45).query("a < b")}
    if "typed" in kind:  # the two types' ids collide
        tables |= {
            "product": pd.DataFrame({"id": range(12), "features": vectors(12, 3)}),
            "rated": edges(90, 11),
        }
    if "timed" in kind:  # a user is an example at several times
        labels = users.merge(pd.DataFrame({"time": [3, 6, 8, 9]}), how="cross").query("joined <= time")
        labels = labels.groupby("time").head(12)[["id", "time"]]
        labels["split"] = labels.time.map({3: "train", 6: "train", 8: "val", 9: "test"})
    else:
        tables = {
            name: rows.drop(columns=["joined", "day"], errors="ignore") for name, rows in tables.items()
        }
        labels = users[["id"]].assign(split=np.resize(["train", "val", "train", "test", "train", None], 48))
        labels = labels.dropna()
    return World(tables, labels.assign(label=random.choice(CLASSES, len(labels))))


class PlainPyG(torch.nn.Module):
    """Like the other models, it reads only the stored features, and not the columns that time adds."""

    def __init__(self, aggr="add"):
        super().__init__()
        self.first = pyg.GraphConv(4, 5, aggr)
        self.second = pyg.TransformerConv(5, 3, edge_dim=2)

    def forward(self, x, edge_index, edge_weight, edge_attr):
        return self.second(self.first(x[:, :4], edge_index, edge_weight).tanh(), edge_index, edge_attr)


class TypedPyG(torch.nn.Module):
    def __init__(self):
        super().__init__()
        names = FOLLOWS, RATED, REV_RATED
        self.first = pyg.HeteroConv(
            {name: pyg.GraphConv((WIDTHS[name[0]], WIDTHS[name[2]]), 5) for name in names}
        )
        self.second = pyg.HeteroConv({name: pyg.TransformerConv(5, 3, edge_dim=2) for name in names})

    def forward(self, x_dict, edge_index_dict, edge_weight_dict, edge_attr_dict):
        h = {name: x[:, : WIDTHS[name]] for name, x in x_dict.items()}
        h = self.first(h, edge_index_dict, edge_weight_dict=edge_weight_dict)
        h = {name: rows.tanh() for name, rows in h.items()}
        return self.second(h, edge_index_dict, edge_attr_dict=edge_attr_dict)["user"]


class PlainDGL(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = dgl.nn.SAGEConv(4, 5, "mean")
        self.second = dgl.nn.SAGEConv(5, 3, "mean")

    def forward(self, blocks, x):
        h = self.first(blocks[0], x[:, :4], blocks[0].edata["weight"]).tanh()
        return self.second(blocks[1], h, blocks[1].edata["features"][:, 0].contiguous())


class TypedDGL(torch.nn.Module):
    def __init__(self):
        super().__init__()
        names = FOLLOWS, RATED, REV_RATED
        first = {name: dgl.nn.SAGEConv((WIDTHS[src], WIDTHS[dst]), 5, "mean") for src, name, dst in names}
        self.first = dgl.nn.HeteroGraphConv(first)
        self.second = dgl.nn.HeteroGraphConv({name: dgl.nn.SAGEConv(5, 3, "mean") for _, name, _ in names})

    def forward(self, blocks, x):
        weights = {name: {"edge_weight": blocks[0].edges[name].data["weight"]} for name in blocks[0].etypes}
        h = self.first(
            blocks[0], {name: rows[:, : WIDTHS[name]] for name, rows in x.items()}, mod_kwargs=weights
        )
        return self.second(blocks[1], {name: rows.tanh() for name, rows in h.items()})["user"]


def new_model(is_typed, format):
    torch.manual_seed(0)
    return {"pyg": [PlainPyG, TypedPyG], "dgl": [PlainDGL, TypedDGL]}[format][is_typed]()


def _pyg_outputs(model, data):
    if isinstance(data, HeteroData):
        return model(data.x_dict, data.edge_index_dict, data.edge_weight_dict, data.edge_attr_dict)
    return model(data.x, data.edge_index, data.edge_weight, data.edge_attr)


def on_whole_graph(model, data):
    """Each user's outputs, from the model's own library alone."""
    is_typed = len(data.node_types) > 1
    if isinstance(model, PlainPyG | TypedPyG):
        return _pyg_outputs(model, data if is_typed else data.to_homogeneous())
    graph = dgl.heterograph(
        {name: tuple(index) for name, index in data.edge_index_dict.items()},
        {name: len(x) for name, x in data.x_dict.items()},
    )
    for name in data.edge_types:
        graph.edges[name].data.update({"weight": data[name].edge_weight, "features": data[name].edge_attr})
    return model([graph, graph], data.x_dict if is_typed else data["user"].x)


def seeds_of(batch):
    """The node numbers, labels and times of a batch's seeds, in either format."""
    if isinstance(batch, tuple):
        _, nodes, blocks = batch
        is_typed = isinstance(nodes, dict)
        values = blocks[-1].dstnodes["user"].data if is_typed else blocks[-1].dstdata
        return nodes["user"] if is_typed else nodes, values.get("label"), values.get("time")
    nodes = batch["user"] if isinstance(batch, HeteroData) else batch
    labels = nodes.y[: nodes.batch_size] if "y" in nodes else None
    return nodes.n_id[: nodes.batch_size], labels, nodes.get("seed_time")


def on_batch(model, batch):
    """The seeds' outputs."""
    if isinstance(batch, tuple):
        return model(batch[2], batch[2][0].srcdata["features"])
    return _pyg_outputs(model, batch)[: len(seeds_of(batch)[0])]


def listed(graph, batches):
    """Each batch's ids."""
    return [graph.ids(seeds_of(batch)[0]) for batch in batches]
