"""The tables of a case of test_pairs.py. Their changes and their past are worked out by pandas."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

import dist_gnn

SIZES = {"user": 44, "product": 10, "order": 50}
ENDS = {"follows": {"a": "user", "b": "user"}, "rated": {"a": "user", "b": "product"}}
LINKS = {"order": {"buyer": "user", "item": "product", "coupon": "coupon"}}  # coupons have no table
DAYS = 12  # so many times are tied
_ROLES = {"id", "day", "seen", "label", "split", *LINKS["order"]}
_WORDS = ["red", "green", "tea", "cup", "old", "fast", "river"]


def _features(case, random, count, is_wide):
    numbers = random.normal(size=(count, 3)).astype(np.float32)
    has_value = random.random(count) > 0.15
    columns = {
        "numbers": {"size": np.where(has_value, numbers[:, 0], np.nan), "is_big": numbers[:, 1] > 0},
        "lists": {"features": list(numbers)},
        "categories": {"kind": np.where(has_value, random.choice(_WORDS[:3], count), None)},
        "dates": {
            "born": pd.to_datetime(np.where(has_value, random.integers(900, size=count), np.nan), unit="D")
        },
        "none": {},
    }[case["inputs"]]
    if is_wide and case["rows"] == "sparse categories":
        columns |= {f"kind{n}": random.integers(200, size=count).astype(str) for n in range(18)}
    if is_wide and case["rows"] == "sparse text":
        columns["title"] = [" ".join(random.choice(_WORDS, 3)) for _ in range(count)]
    return pd.DataFrame(columns, index=range(count))


@dataclass(frozen=True)
class World:
    """Its tables have whole days and numbers as ids. `spelled` gives them as the case's user has them."""

    case: dict
    tables: dict

    @classmethod
    def drawn(cls, case, random):
        names = ["user", "follows"] if case["types"] == "one" else [*SIZES, *ENDS]
        empty = cls(case, {})
        return cls(
            case, {name: (empty._edges if name in ENDS else empty._nodes)(name, random) for name in names}
        )

    def _nodes(self, name, random):
        count, history = SIZES[name], self.case["history"]
        rows = pd.DataFrame({"id": range(count)})
        if name == "user":
            is_number = self.case["task"] == "node_regression"
            rows["label"] = random.normal(size=count) if is_number else np.resize(["ant", "bee"], count)
            rows["split"] = np.resize(["train", "train", "val", "train", "test"], count)
        for column, other in LINKS.get(name, {}).items():
            links = pd.Series(random.integers(SIZES.get(other, 5), size=count), dtype="Int64")
            rows[column] = links.mask(random.random(count) < 0.1)
        if name != "product" and self.case["times"] in ("nodes", "both"):
            rows["day"] = random.integers(DAYS, size=count) * (random.random(count) < 0.7)
            if history in ("versions", "both"):
                again = rows.sample(count // 2, replace=True, random_state=random)
                again["day"] = np.minimum(again.day + random.integers(1, 6, len(again)), DAYS - 1)
                rows = pd.concat([rows, again]).drop_duplicates(["id", "day"], ignore_index=True)
            if history in ("late values", "both"):
                rows["seen"] = (rows.day + random.integers(4, size=len(rows))).where(lambda day: day < DAYS)
        return rows.join(_features(self.case, random, len(rows), name == "user"))

    def _edges(self, name, random, count=220):
        """User 0 is a hub, a path leads from user 40 down to user 35, and later users have no edges."""
        rows = pd.DataFrame({"a": random.integers(36, size=count) * (random.random(count) < 0.85)})
        rows["b"] = random.integers(36 if name == "follows" else SIZES["product"], size=count)
        if name == "follows":
            rows.loc[count - 5 :, ["a", "b"]] = [(user + 1, user) for user in range(35, 40)]
        rows["stars"] = random.normal(size=count)
        rows["label"] = np.where((rows.a + rows.b) % 3, "good", "bad")
        if self.case["weights"] != "none":
            rows["weight"] = random.integers(1, 9, count) / 4
        if self.case["times"] in ("edges", "both"):
            rows["day"] = np.where(rows.a < 36, random.integers(DAYS, size=count), DAYS - 1)
        return rows

    def _late(self, rows):
        """The features that are known only once the row is `seen`."""
        return [name for name in rows if name not in _ROLES][:2] if "seen" in rows else []

    def keys(self, numbers):
        return numbers if self.case["ids"] == "integers" else "k" + pd.Series(numbers).astype("string")

    def time(self, days):
        if self.case["clock"] == "numbers":
            return days
        return pd.Timestamp("2024-01-01") + pd.to_timedelta(days, unit="D")

    def duration(self, days):
        return f"{days} days" if self.case["clock"] == "dates" else str(days)

    def users(self):
        return self.tables["user"][["id"]].drop_duplicates()

    def pairs(self, relation):
        """Some of the relation's edges, as a prediction asks for them."""
        if relation in ENDS:
            rows = self.tables[relation].query("a != b")[["a", "b", "stars"]]
        else:
            rows = self.tables["order"][["id", "item"]].dropna().set_axis(["a", "b"], axis=1)
        return self.spelled(rows.drop_duplicates(["a", "b"])[:60]).rename(columns={"a": "src", "b": "dst"})

    def spelled(self, rows):
        keys = {name: self.keys(rows[name]) for name in ("id", "a", "b", *LINKS["order"]) if name in rows}
        return rows.assign(
            **keys, **{name: self.time(rows[name]) for name in ("day", "seen", "time") if name in rows}
        )

    def given(self):
        """The `nodes` and `edges` of an update or a request."""
        return {
            what: {
                name: self.spelled(rows) for name, rows in self.tables.items() if name in names and len(rows)
            }
            for what, names in {"nodes": SIZES, "edges": ENDS}.items()
        }

    def store(self, path, parts):
        schema = {"nodes": {"coupon": {}} if "order" in self.tables else {}, "edges": {}}
        for name, rows in self.tables.items():
            own = {"table": self.spelled(rows)} | ({"time": "day"} if "day" in rows else {})
            if name in ENDS:
                own |= {"src": {"a": "user"}, "dst": {"b": ENDS[name]["b"]}, "features": ["stars"]}
                own |= {"direction": self.case["direction"]} if name == "follows" else {}
            else:
                own["links"] = LINKS.get(name, {})
                own["features"] = [each for each in rows if each not in _ROLES]
                own["categorical"] = [each for each in rows if each.startswith("kind")]
                own["text"] = ["title"] * ("title" in rows)
                own |= {"known_at": {"seen": self._late(rows)}} if self._late(rows) else {}
            schema["edges" if name in ENDS else "nodes"][name] = own
        merge = "sum" if self.case["weights"] == "sum" else "max"
        dist_gnn.partition(schema=schema, out=path, parts=parts, merge=merge, dtype=self.case["dtype"])
        return path

    def _each(self, change):
        return replace(self, tables={name: change(name, rows) for name, rows in self.tables.items()})

    def apart(self, users):
        """The rest; and these users with their edges and orders."""

        def touches(name, rows):
            ends = ENDS.get(name) or LINKS.get(name) or {"id": name}
            return rows[[each for each in ends if ends[each] == "user"]].isin(users).any(axis=1)

        return (
            self._each(lambda name, rows: rows[~touches(name, rows)]),
            self._each(lambda name, rows: rows[touches(name, rows)]),
        )

    def with_other_values(self, random, ids, is_late=True):
        """These nodes of each type have other features, in all their versions. Also gives just those."""
        tables, changes = dict(self.tables), {}
        for name, rows in self.tables.items():
            if name in SIZES and len((new := _features(self.case, random, len(ids), name == "user")).columns):
                changes[name] = new.assign(id=ids, **{"seen": DAYS} if "seen" in rows and is_late else {})
                kept = rows[rows.id.isin(ids)].drop(columns=changes[name].columns.drop("id"))
                changed = kept.merge(changes[name])
                tables[name] = pd.concat([rows[~rows.id.isin(ids)], changed], ignore_index=True)
        return replace(self, tables=tables), replace(self, tables=changes)

    def with_mistakes(self, random):
        """Some nodes of one version have wrong features. Also gives the right ones."""
        nodes = [rows for name, rows in self.tables.items() if name in SIZES]
        ids = [key for key in range(10) if all((rows.id == key).sum() == 1 for rows in nodes)]
        wrong, changes = self.with_other_values(random, ids, is_late=False)
        return wrong, changes._each(lambda name, rows: self.tables[name].merge(rows[["id"]])[list(rows)])

    def with_intruders(self):
        """Further users and edges, and the arguments of the update that removes them."""
        users, follows = self.tables["user"], self.tables["follows"]
        extra = users[users.id < 2].assign(id=lambda rows: rows.id + 100)
        # User 43 has no other edges that the removal could take.
        edges = follows[:12].assign(a=np.resize([100, 101, 43], 12), b=np.arange(12) % 2, label="good")
        tables = self.tables | {"user": pd.concat([users, extra]), "follows": pd.concat([follows, edges])}
        return replace(self, tables=tables), {
            "remove_nodes": {"user": self.spelled(extra[["id"]].drop_duplicates())},
            "remove_edges": {"follows": self.spelled(edges.query("a == 43")[["a", "b"]].drop_duplicates())},
        }

    def as_of(self, time):
        """What was known by then, without any history. A link to a later row is empty."""
        users = self.tables["user"]
        users = set(users.id[users.day <= time] if "day" in users else users.id)

        def then(name, rows):
            rows = rows[rows.day <= time] if "day" in rows else rows
            if name in ENDS:
                return rows[rows.a.isin(users) & (rows.b.isin(users) | (name == "rated"))]
            if "day" in rows:
                rows = rows.sort_values("day")
                rows = rows.assign(day=rows.groupby("id").day.transform("min")).drop_duplicates(
                    "id", keep="last"
                )
            if "seen" in rows:  # a `features` list can have no gap, so it stays late
                rows = rows.assign(seen=rows.day.where(rows.seen <= time))
            return rows.assign(buyer=rows.buyer.where(rows.buyer.isin(users))) if name == "order" else rows

        return self._each(then)
