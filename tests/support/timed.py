"""Small graphs with times from 0 to 9, so with many ties, as the tables of a schema."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

import dist_gnn

# Each table's keys in a schema. Orders take their basket's time, and products have none.
PLAIN = {
    "user": {"time": "joined"},
    "follows": {"src": {"a": "user"}, "dst": {"b": "user"}, "time": "day", "features": ["stars"]},
}
TYPED = PLAIN | {
    "product": {},
    "basket": {"time": "day", "links": {"owner": "user"}},
    "order": {"time": "basket", "links": {"basket": "basket", "item": "product"}},
    "rated": {"src": {"a": "user"}, "dst": {"b": "product"}, "time": "day"},
}


@dataclass(frozen=True)
class Timed:
    tables: dict[str, pd.DataFrame]
    path: Path | None = None

    @property
    def schema(self):
        sections = {"nodes": {}, "edges": {}}
        for name, table in self.tables.items():
            sections["edges" if "src" in TYPED[name] else "nodes"][name] = TYPED[name] | {"table": table}
        return sections

    def store(self, path, **options):
        dist_gnn.partition(schema=self.schema, out=path, **{"parts": 3} | options)
        return replace(self, path=path)

    def until(self, time):
        """A link to a later row is emptied, and an edge to one is dropped."""
        tables = dict(self.tables)
        tables["user"] = users = tables["user"][~(tables["user"].joined > time)]
        for name, ends in {"follows": "ab", "rated": "a"}.items():
            if (rows := tables.get(name)) is not None:
                tables[name] = rows[~(rows.day > time) & rows[list(ends)].isin(set(users.id)).all(axis=1)]
        if "basket" in tables:
            baskets = tables["basket"].query("day <= @time")
            tables["basket"] = baskets.assign(owner=baskets.owner.where(baskets.owner.isin(users.id)))
            tables["order"] = tables["order"][tables["order"].basket.isin(baskets.id)]
        return Timed(tables)

    def labels(self):
        """Each user at up to three times."""
        random = np.random.default_rng(1)
        rows = self.tables["user"].merge(pd.DataFrame({"time": [2, 5, 6, 8, 9]}), how="cross")
        rows = rows[~(rows.joined > rows.time)].sample(frac=0.6, random_state=0)[["id", "time"]]
        splits = np.select([rows.time <= 6, rows.time == 8], ["train", "val"], "test")
        return rows.assign(label=random.choice(["ant", "bee"], len(rows)), split=splits)


def timed(kind="typed", seed=0):
    random = np.random.default_rng(seed)

    def days(count):
        return np.where(random.random(count) < 0.1, np.nan, random.integers(10, size=count))

    def rows(count, **columns):
        return pd.DataFrame({"id": random.permutation(count), "size": random.normal(size=count), **columns})

    def pairs(count, others):
        ends = {"a": random.integers(12, size=count) ** 2 // 4, "b": random.integers(others, size=count)}
        return pd.DataFrame(ends | {"day": days(count), "weight": random.uniform(0.5, 2, count)})

    users = rows(36, joined=np.minimum(days(36), days(36)), label=random.choice(["ant", "bee"], 36))
    follows = pairs(300, 34).assign(stars=random.normal(size=300))
    tables = {
        "user": users,
        "follows": follows.assign(label=1 + (follows.a + follows.b) % 2),
        "product": rows(12),
        "basket": rows(30, day=random.integers(10, size=30), owner=random.integers(34, size=30)),
        "order": rows(60, basket=random.integers(30, size=60), item=random.integers(12, size=60)),
        "rated": pairs(150, 12),
    }
    return Timed({name: tables[name] for name in (TYPED if kind == "typed" else PLAIN)})
