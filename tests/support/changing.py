"""A shop's tables, whose rows are inserted, changed, moved and deleted day by day.

The shop has two towns, and no link joins them. In the town `KEPT` no row is ever deleted.
"""

import numpy as np
import pandas as pd

KEPT, PRUNED = "kept", "pruned"
LINKS = {
    "agent": {},
    "product": {},
    "customer": {"agent": "agent"},
    "order": {"buyer": "customer"},
    "line": {"order": "order", "item": "product"},
    "click": {"visitor": "customer"},
}
KEYLESS = ("line", "click")
TIMES = {"order": "day", "line": "order", "click": "day"}


class ChangingShop:
    def __init__(self, seed, has_time=True):
        self.random, self.has_time = np.random.default_rng(seed), has_time
        self.day, self.made = 0, 0
        self.rows = {name: [] for name in [*LINKS, "follows"]}
        for self.day in range(6):
            self._insert(3)

    def _of(self, name, town):
        return [row for row in self.rows[name] if row["town"] == town]

    def _any(self, name, town):
        rows = self._of(name, town)
        return rows[self.random.integers(len(rows))]

    def _insert(self, count):
        for town in (KEPT, PRUNED):
            for name, links in LINKS.items():
                for _ in range(count if name in TIMES else 1):
                    self.made += 1
                    row = {"town": town, "id": f"{town}{self.made}", "day": self.day}
                    row |= {"size": self.random.normal(), "colour": self.random.choice(["red", "blue"])}
                    row |= {column: self._any(other, town)["id"] for column, other in links.items()}
                    if name == "line":
                        row["order"] = self._of("order", town)[-1]["id"]
                    self.rows[name].append(row)
            self.rows["click"].append(dict(self.rows["click"][-1]))  # two rows that nothing tells apart
            a, b = (self._any("customer", town)["id"] for _ in "ab")
            self.rows["follows"].append(
                {"town": town, "a": a, "b": b, "day": self.day, "stars": self.random.normal()}
            )

    def _change(self):
        """A row without a key cannot change or move: that deletes it, and inserts another."""
        for name, links in LINKS.items():
            for town in [PRUNED] if name in KEYLESS else [KEPT, PRUNED]:
                self._any(name, town)["size"] = self.random.choice(
                    [self.random.normal(), np.nan], p=[0.8, 0.2]
                )
                for column, other in links.items():
                    is_emptied = self.random.random() < 0.2 and column != "order"
                    self._any(name, town)[column] = None if is_emptied else self._any(other, town)["id"]
        self._any("follows", PRUNED)["stars"] = self.random.normal()

    def _delete(self, name, row):
        """An order takes its lines along, and a customer its edges. Other links are emptied."""
        self.rows[name] = [other for other in self.rows[name] if other is not row]
        if name not in ("follows", *KEYLESS):
            self.rows["line"] = [line for line in self.rows["line"] if line["order"] != row["id"]]
            self.rows["follows"] = [e for e in self.rows["follows"] if row["id"] not in (e["a"], e["b"])]
            for table, links in LINKS.items():
                for other in self.rows[table]:
                    other |= {column: None for column in links if other[column] == row["id"]}

    def next_day(self):
        self.day += 1
        self._insert(2)
        self._change()
        for name in self.rows:
            if self.random.random() < 0.4 and len(self._of(name, PRUNED)) > 3:
                self._delete(name, self._any(name, PRUNED))

    def _table(self, name):
        rows = pd.DataFrame(self.rows[name]).sample(frac=1, random_state=self.random)
        has_day = self.has_time and (TIMES.get(name) == "day" or name == "follows")
        return rows.drop(columns=["town", *["id"] * (name in KEYLESS), *["day"] * (not has_day)])

    @property
    def schema(self):
        """The tables' rows come in a new order each time."""
        nodes = {name: {"table": self._table(name), "links": links} for name, links in LINKS.items()}
        nodes |= {name: nodes[name] | {"id": "@row"} for name in KEYLESS}
        follows = {"table": self._table("follows"), "src": {"a": "customer"}, "dst": {"b": "customer"}}
        follows["features"] = ["stars"]
        if self.has_time:
            nodes |= {name: nodes[name] | {"time": column} for name, column in TIMES.items()}
            follows["time"] = "day"
        return {"nodes": nodes, "edges": {"follows": follows}}

    def customers(self, town):
        return [row["id"] for row in self._of("customer", town)]
