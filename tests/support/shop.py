"""A small graph of several tables, and its dense form."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import dist_gnn
from tests.support import dense
from tests.support.dense import degrees, linear, within

TYPES = ["order", "product", "tag", "user"]
# Each relation's table, then the column and type of each end, and its direction.
RELATIONS = {
    "follows": ("follows", "a", "user", "b", "user", "undirected"),
    "order.buyer": ("order", "id", "order", "buyer", "user", "both"),
    "order.item": ("order", "id", "order", "item", "product", "both"),
    "rated": ("rated", "user", "user", "product", "product", "both"),
    "returned": ("returned", "user", "user", "product", "product", "both"),
    "tagged": ("tagged", "product", "product", "tag", "tag", "both"),
    "viewed": ("viewed", "user", "user", "product", "product", "forward"),
}


@dataclass(frozen=True)
class Shop:
    """Ids collide across types, `tag` has no table, `returned` is empty, and three relations share types."""

    tables: dict[str, pd.DataFrame]
    path: Path | None = None
    without: tuple[str, ...] = ()  # relations

    @property
    def relations(self):
        return {name: own for name, own in RELATIONS.items() if name not in self.without}

    @property
    def schema(self):
        nodes = {name: {"table": self.tables[name]} for name in ("user", "product", "order")} | {"tag": {}}
        nodes["order"]["links"] = {"buyer": "user", "item": "product"}
        edges = {
            name: {"table": self.tables[name], "src": {a: src}, "dst": {b: dst}, "direction": direction}
            for name, (table, a, src, b, dst, direction) in self.relations.items()
            if table == name
        }
        return {"nodes": nodes, "edges": edges}

    def store(self, path, **options):
        dist_gnn.partition(schema=self.schema, out=path, **options)
        return replace(self, path=path)

    def changed(self, **tables):
        return replace(self, tables=self.tables | tables)

    def ids(self, name):
        return sorted(set(self.tables["tagged"].tag)) if name == "tag" else list(self.tables[name].id)

    def features(self, name):
        if name == "tag":
            return torch.ones(len(self.ids(name)), 1)
        return torch.tensor(np.stack(self.tables[name].features))

    def edge_types(self):
        """Each one's name, source type, destination type, matrix of weights, and edges' features."""
        for name, (table, a, src, b, dst, direction) in self.relations.items():
            rows = self.tables[table].dropna(subset=[b])
            matrix = torch.zeros(len(self.ids(dst)), len(self.ids(src)))
            features = torch.zeros(*matrix.shape, 2)
            for row in rows.to_dict("records"):
                place = self.ids(dst).index(row[b]), self.ids(src).index(row[a])
                matrix[place] = float(row.get("weight", 1))
                features[place] = torch.tensor(row["features"] if name == "rated" else [0, 0])
            yield name, src, dst, matrix + matrix.T if direction == "undirected" else matrix, features
            if direction == "both":
                yield f"{name} reversed", dst, src, matrix.T, features.transpose(0, 1)

    def rows_of(self, name):
        """Where a type's nodes are in `union`."""
        start = sum(len(self.ids(each)) for each in TYPES[: TYPES.index(name)])
        return slice(start, start + len(self.ids(name)))

    def union(self):
        a = torch.zeros([self.rows_of("user").stop] * 2)
        for _, src, dst, matrix, _ in self.edge_types():
            a[self.rows_of(dst), self.rows_of(src)] += matrix
        return a

    def apart(self, **ids):
        """The rest of the shop; and these nodes' rows, with the orders and edges that name them."""
        is_new = {
            name: table.id.isin(ids.get(name, [])) for name, table in self.tables.items() if name in TYPES
        }
        for table, a, src, b, dst, _ in RELATIONS.values():
            rows = self.tables[table]
            is_new[table] = (
                is_new.get(table, False) | rows[a].isin(ids.get(src, [])) | rows[b].isin(ids.get(dst, []))
            )
        new = {name: table[is_new[name]] for name, table in self.tables.items()}
        return (
            self.changed(**{name: table[~is_new[name]] for name, table in self.tables.items()}),
            {name: table for name, table in new.items() if name in TYPES},
            {name: table for name, table in new.items() if name not in TYPES and name not in self.without},
        )


def shop(seed=0):
    random = np.random.default_rng(seed)

    def vectors(count, width):
        return list(random.normal(size=(count, width)).astype(np.float32))

    def nodes(count, width):
        splits = [["train", "train", "val", "train", "test", None][i % 6] for i in range(count)]
        return pd.DataFrame(
            {"id": random.permutation(count), "features": vectors(count, width), "split": splits}
        )

    def pairs(count, **ends):
        return pd.DataFrame({end: random.choice(ids, count) for end, ids in ends.items()}).drop_duplicates()

    order = nodes(40, 2).drop(columns="split")
    order["buyer"] = pd.array([None if i % 9 == 0 else random.integers(34) for i in range(40)], "Int64")
    order["item"] = random.integers(12, size=40)
    follows = pairs(90, a=34, b=34).query("a < b")
    rated = pairs(160, user=34, product=14)
    tables = {
        "user": nodes(36, 5).assign(label=random.choice(["ant", "bee", "cat"], 36)),
        "product": nodes(15, 3),
        "order": order,
        "follows": follows.assign(weight=random.uniform(0.5, 2, len(follows)).astype(np.float32)),
        "rated": rated.assign(
            features=vectors(len(rated), 2), label=random.choice(["up", "down"], len(rated))
        ),
        "viewed": pairs(40, user=34, product=14),
        "returned": pairs(0, user=34, product=14),
        "tagged": pairs(20, product=14, tag=["0", "1", "red", "blue", "rare"]),
    }
    return Shop(tables)


def graphsage(shop, weights, config):
    """Each type's outputs, by the formula in `models/layers/relational.py`."""
    h = {name: shop.features(name) for name in TYPES}
    for layer in range(config.layers):
        w = within(weights, f"layers.{layer}.")
        columns = {name: [h[name]] for name in TYPES}
        later = {name: [] for name in TYPES}
        for of, (_, src, dst, a, features) in enumerate(shop.edge_types()):
            shares = a / degrees(a)[:, None]
            if config.aggregator == "mean":
                columns[dst].append(shares @ h[src])
            else:
                sent = linear(h[src], w, f"learned.{of}").relu() if config.aggregator == "pool" else h[src]
                largest = [sent[row > 0].amax(0) if row.any() else torch.zeros(sent.shape[1]) for row in a]
                columns[dst].append(torch.stack(largest))
            if edge := within(w, f"edge_messages.{of}."):
                messages = (linear(h[src], edge, "source") + linear(features, edge, "edge")).relu()
                later[dst].append((shares[:, :, None] * messages).sum(1))
        h = {
            name: linear(torch.cat(columns[name] + later[name], 1), w, f"linears.{number}")
            for number, name in enumerate(TYPES)
        }
        h = {name: rows.relu() for name, rows in h.items()} if layer + 1 < config.layers else h
    return torch.cat(list(h.values()))


def outputs(shop, weights, config):
    """Of all nodes, in the order of `union`."""
    if config.name == "graphsage":
        return graphsage(shop, weights, config)
    x = torch.cat([linear(shop.features(name), weights, f"type_maps.{of}") for of, name in enumerate(TYPES)])
    return dense.outputs(shop.union(), x, weights, config)[0]
