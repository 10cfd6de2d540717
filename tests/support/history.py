"""Random updates, and the tables that they result in, worked out by pandas."""

import numpy as np
import pandas as pd
import pyarrow as pa

import dist_gnn
from dist_gnn.files import Location
from dist_gnn.loader.examples.splits import split_edges
from dist_gnn.loader.examples.target import TargetedGraph
from dist_gnn.store.indexes.keys import key_index, nodes_by_key
from dist_gnn.store.reader import StoredGraph

FOLLOWS = {"src": {"a": "user"}, "dst": {"b": "user"}, "features": ["stars"]}
TYPED = {
    "user": {},
    "basket": {"links": {"owner": "user", "coupon": "coupon"}},
    "order": {"links": {"basket": "basket"}},
    "coupon": None,
    "follows": FOLLOWS,
    "likes": {"src": {"a": "user"}, "dst": {"b": "coupon"}},
}
TIMES = {"user": "day", "basket": "day", "order": "basket", "follows": "day"}
KINDS = {
    "plain": {"user": {}, "follows": FOLLOWS},
    "directed": {"user": {}, "follows": FOLLOWS | {"direction": "forward", "split": "share"}},
    "summed": {"user": {}, "follows": FOLLOWS | {"direction": "both", "split": "share"}},
    "typed": TYPED,
    "timed": TYPED | {name: TYPED[name] | {"time": column} for name, column in TIMES.items()},
}


class History:
    def __init__(self, kind, seed):
        self.kind = kind
        self.described = KINDS[kind]
        self.random = np.random.default_rng(seed)
        self.tables = {}
        for name in self.described:
            if name != "coupon":
                self.tables[name] = (
                    self._edges(name, 90) if self._is_edges(name) else self._rows(name, range(30))
                )

    def _is_edges(self, name):
        return name in ("follows", "likes")

    def _ids(self, name, count):
        if name == "coupon":
            return np.array([f"c{n}" for n in self.random.geometric(0.08, count)], object)
        return self.random.choice(self.tables[name].id, count)

    def _rows(self, name, numbers):
        count = len(numbers)
        rows = pd.DataFrame({"id": [f"u{n}" for n in numbers] if name == "user" else list(numbers)})
        rows["size"] = self.random.normal(size=count)
        rows["vector"] = list(self.random.normal(size=(count, 2)).astype(np.float32))
        if name == "user":
            rows["label"] = self.random.choice(np.array(["ant", "bee", "ant", None]), count)
        if self.described[name].get("time") == "day":
            rows["day"] = self.random.integers(6, size=count)
        for column, other in self.described[name].get("links", {}).items():
            rows[column] = pd.array(self._ids(other, count)).astype(
                "Int64" if other == "basket" else "string"
            )
            rows.loc[self.random.random(count) < 0.15, column] = None
        return rows

    def _edges(self, name, count):
        rows = pd.DataFrame(
            {"a": self._ids("user", count), "b": self._ids(self.described[name]["dst"]["b"], count)}
        )
        if name == "likes":
            return rows[: count // 4]
        rows["stars"] = self.random.normal(size=count)
        if self.kind != "plain":
            rows["weight"] = self.random.integers(1, 9, count) / 4
        if self.kind == "timed":
            rows["day"] = self.random.integers(6, size=count)
        if "split" in self.described[name]:
            order = [2 * int(a[1:]) + int(b[1:]) for a, b in zip(rows.a, rows.b, strict=True)]
            rows["share"] = np.array(["train", "train", "train", "val", "test"])[np.array(order) % 5]
        return rows

    def store(self, path, parts):
        schema = {"nodes": {}, "edges": {}}
        for name, own in self.described.items():
            own = own if own is None else own | {"table": self.tables[name]}
            schema["edges" if self._is_edges(name) else "nodes"][name] = own
        dist_gnn.partition(
            schema=schema, out=path, parts=parts, merge="sum" if self.kind == "summed" else "max"
        )
        return path

    def _remove_nodes(self, name, ids):
        for table, own in self.described.items():
            if (rows := self.tables.get(table)) is None:
                continue
            ends = {**own.get("src", {}), **own.get("dst", {})} or {"id": table}
            rows = rows[
                ~rows[[column for column in ends if ends[column] == name]].isin(list(ids)).any(axis=1)
            ].copy()
            for column, other in own.get("links", {}).items():
                rows.loc[rows[column].isin(ids) & (other == name), column] = None
            self.tables[table] = rows

    def _remove_edges(self, name):
        rows = self.tables[name]
        keys = ["a", "b", *["day"] * ("day" in rows and self.random.random() < 0.5)]
        gone = rows.sample(min(4, len(rows)), random_state=self.random)[keys]
        is_undirected = name == "follows" and "direction" not in self.described[name]
        ways = [gone, gone.rename(columns={"a": "b", "b": "a"})[keys]][: 1 + is_undirected]
        self.tables[name] = rows[
            ~pd.MultiIndex.from_frame(rows[keys]).isin(pd.MultiIndex.from_frame(pd.concat(ways)))
        ]
        return gone

    def _put_rows(self, name):
        """Ids come from a small range, so many are stored, and some were removed."""
        rows = self._rows(name, self.random.choice(45, 6, replace=False))
        stored = self.tables[name].set_index("id")
        if self.random.random() < 0.5:
            columns = self.random.choice(rows.columns[1:], 2, replace=False)
            rows = rows[rows.id.isin(stored.index)][["id", *columns]]
        given = rows.set_index("id")
        kept = stored.drop(columns=given.columns).reindex(given.index)
        self.tables[name] = pd.concat(
            [stored[~stored.index.isin(given.index)], given.join(kept)]
        ).reset_index()
        return rows

    def next_update(self):
        """The arguments of `update`. The tables are then as it leaves them."""
        given = {"nodes": {}, "edges": {}, "remove_nodes": {}, "remove_edges": {}}
        names = [name for name in self.tables if not self._is_edges(name)]
        relations = [name for name in self.tables if self._is_edges(name)]
        for name in (name for name in relations if self.random.random() < 0.6):
            given["remove_edges"][name] = self._remove_edges(name)
        for name in (name for name in names if self.random.random() < 0.6):
            ids = np.unique(self._ids(name, 2))
            if (
                name == "basket" and self.kind == "timed"
            ):  # no table could say that its orders keep their time
                ids = np.setdiff1d(ids, self.tables["order"].basket.dropna().to_numpy(int))
            given["remove_nodes"][name] = pd.DataFrame({"id": ids})
            self._remove_nodes(name, ids)
        for name in names:
            given["nodes"][name] = self._put_rows(name)
        for name in (name for name in relations if self.random.random() < 0.8):
            given["edges"][name] = self._edges(name, 30)
            self.tables[name] = pd.concat([self.tables[name], given["edges"][name]])
        return given


def content(path, keyless=()):
    """All that a graph holds, by the users' ids. It also checks the counts and the index of keys.

    The rows of `keyless` types are named by their cells. Their edges' splits, which follow from the rows'
    numbers, are left out.
    """
    stored = TargetedGraph(StoredGraph(Location(path)))
    manifest = stored.manifest
    names = {}
    found = []
    for of, own in enumerate(manifest.node_types):
        rows = [
            row
            for rows in stored.scan("nodes", stored.schema("nodes", of).names, type_index=of)
            for row in rows.to_pylist()
        ]
        by_key = sorted((row["id"], row["node"]) for row in rows)
        assert list(nodes_by_key(stored, of)) == [node for _, node in by_key]
        index = key_index(stored, of)
        assert list(index.find(pa.array([key for key, _ in by_key], index.type))) == [
            node for _, node in by_key
        ]
        assert len(rows) == manifest.nodes_by_type[of]
        if own.name in keyless:
            rows = [row | {"id": repr(row | {"id": None, "node": None})} for row in rows]
        names |= {row["node"]: (own.name, row["id"]) for row in rows}
        found += [row | {"node": own.name} for row in rows]
    assert sorted(names) == np.flatnonzero(stored.are_alive()).tolist()
    assert manifest.latest.training_nodes == sum(row["split"] == "train" for row in found)
    for of, count in enumerate(manifest.edges_by_type):
        columns = [name for name in stored.schema("edges", of).names if "split" not in name]
        before = len(found)
        for rows, splits in split_edges(stored, columns, range(manifest.size), of):
            for row, split in zip(rows.to_pylist(), splits, strict=True):
                ends = {end: names[row[end]] for end in ("src", "dst")}
                split = None if any(end[0] in keyless for end in ends.values()) else split
                found.append({name: row[name] for name in columns} | ends | {"of": of, "split": split})
        assert len(found) - before == count
    return sorted(repr(sorted(row.items())) for row in found)
