"""The same rows through `partition`, `update`, `predict`, `load` and HTTP: all refuse them, or all agree."""

import json
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dist_gnn
from dist_gnn.events import listening
from tests.support.covering import in_turn
from tests.support.history import KINDS, History
from tests.support.runs import predicted, train
from tests.support.service import in_process, shard

TASKS = {
    "classes": {"model.name": "gcn"},
    "embeddings": {"model.edge_inputs": True, "model.degree_inputs": True},
    "numbers": {"task": "node_regression"},
    "pairs": {"task": "link_prediction", "target": "follows"},
    "top": {"task": "link_prediction", "target": "follows", "model.name": "gcn"},
    "edges": {"task": "edge_classification", "target": "follows"},
    "vectors": {"task": "embedding", "target": "follows"},
}
OPTIONS = {"embeddings": {"embeddings": True}, "top": {"top": 3}}


def cell(table, column, value):
    def change(tables, random):
        rows = tables[table].astype({column: object})
        rows.iat[random.integers(len(rows)), rows.columns.get_loc(column)] = value
        return tables | {table: rows}

    return table, column, change


def without(table, column, instead=None):
    def change(tables, _):
        rows = tables[table]
        return tables | {
            table: rows.rename(columns={column: instead}) if instead else rows.drop(columns=column)
        }

    return table, column, change


def twice(table):
    return table, None, lambda tables, _: tables | {table: pd.concat([tables[table], tables[table][:1]])}


GOOD = [
    ("user", None, lambda tables, _: tables),
    cell("user", "size", None),
    cell("user", "size", "NA"),
    cell("user", "size", " 1.5e0"),
    cell("user", "day", None),
    cell("basket", "owner", None),
    cell("basket", "coupon", "never seen"),
    without("user", "size", " SIZE"),
    twice("follows"),
]
BAD = [
    cell("user", "size", "large"),
    cell("user", "size", "inf"),
    cell("user", "vector", "[1, 2, 3]"),
    cell("user", "id", None),
    cell("user", "day", "soon"),
    cell("basket", "owner", "nobody"),
    cell("follows", "b", "nobody"),
    cell("follows", "b", None),
    cell("follows", "stars", "many"),
    cell("follows", "weight", -1),
    cell("follows", "day", "soon"),
    without("user", "size"),
    without("user", "day"),
    without("user", "day", "dya"),
    without("follows", "day"),
    without("basket", "owner"),
    twice("user"),
]


def save(rows, file):
    file.parent.mkdir(exist_ok=True, parents=True)
    rows.to_csv(file, index=False)
    return str(file)


class Case:
    """A graph from CSV files, a run on it, and new users with their edges."""

    def __init__(self, kind, task, folder):
        self.task = task
        self.folder = folder
        self.history = history = History(kind, seed=list(TASKS).index(task))
        stored = {name: self._plain(name, rows) for name, rows in history.tables.items()}
        self.new = {"user": history._rows("user", range(100, 104)), "follows": history._edges("follows", 12)}
        self.ids = list(self.new["user"].id)
        self.new["follows"]["a"] = self.ids * 3
        self.new["follows"].loc[:1, "b"] = self.ids[0]  # a self-loop, and an edge between new nodes
        if "share" in self.new["follows"]:
            self.new["follows"]["share"] = "train"
        if "basket" in stored:
            self.new["basket"] = history._rows("basket", range(100, 102)).assign(owner=self.ids[:2])
        self.new = {name: self._plain(name, rows) for name, rows in self.new.items()}
        for name, rows in stored.items():
            save(rows, folder / name / "stored.csv")
        self.partition(folder / "graph")
        train(folder / "graph", folder / "run", TASKS[task], {"train.epochs": 1})
        self.loaded = dist_gnn.load(folder / "run")
        self.client = in_process(folder / "run")
        directory = {}
        self.shards = [shard(folder / "run", number, 2, directory) for number in range(2)]

    def _plain(self, name, rows):
        if "vector" in rows:
            rows = rows.assign(vector=[json.dumps(vector.tolist()) for vector in rows.vector])
        if name == "user" and self.task == "numbers":
            rows = rows.assign(label=rows["size"].round(2))
        if name == "follows" and self.task == "edges":
            rows = rows.assign(
                label=[(int(a[1:]) + int(b[1:])) % 2 for a, b in zip(rows.a, rows.b, strict=True)]
            )
        return rows

    def partition(self, out):
        schema = {"nodes": {}, "edges": {}}
        for name, entry in KINDS[self.history.kind].items():
            if entry is not None:
                entry = entry | {"table": str(self.folder / name)}
            schema["edges" if entry and "src" in entry else "nodes"][name] = entry
        merge = "sum" if self.history.kind == "summed" else "max"
        dist_gnn.partition(schema=schema, out=out, parts=2, merge=merge, overwrite=True)

    def ways(self, tables, at):
        """For each way in, a function that gives its answer."""
        folder = self.folder
        run, out = folder / "run", folder / "out.parquet"
        options = OPTIONS.get(self.task, {}) | ({} if at is None else {"at": at})
        pairs = [{"a": user, "b": other} for user in self.ids for other in ("u1", "u2")]
        about_pairs = (
            {"pairs": [pair | {"stars": 1} for pair in pairs]} if self.task in ("pairs", "edges") else {}
        )
        files = {name: save(rows, folder / name / "new.csv") for name, rows in tables.items()}

        def given(form):
            nodes = {name: form(name) for name in tables if name != "follows"}
            return {"nodes": nodes, "edges": {"follows": form("follows")}}

        def stored_in(graph):
            asked = options | (about_pairs or {"ids": self.ids})
            if self.task != "top":
                return predicted(run, out, graph=graph, **asked)
            # A request ranks only the nodes that were stored before it.
            ranked = predicted(run, out, graph=graph, **asked | {"top": 7})
            return ranked[~ranked.dst.isin(self.ids)].groupby("src").head(3)

        def partitioned():
            self.partition(folder / "afresh")
            return stored_in(folder / "afresh")

        def updated():
            shutil.rmtree(folder / "updated", ignore_errors=True)
            dist_gnn.update(shutil.copytree(folder / "graph", folder / "updated"), **given(files.get))
            return stored_in(folder / "updated")

        def records(name):
            return json.loads(tables[name].to_json(orient="records", double_precision=15))

        def served(client):
            answer = client.post("/predict", json=given(records) | options | about_pairs)
            if answer.status_code == 422:
                raise dist_gnn.UserError(answer.text)
            return pd.DataFrame(answer.json()["predictions"])

        return {
            "partition": partitioned,
            "update": updated,
            "predict": lambda: predicted(run, out, **given(files.get), **options, **about_pairs),
            "load": lambda: self.loaded.predict(**given(records), **options, **about_pairs),
            "HTTP": partial(served, self.client),
            "shards": partial(served, self.shards[list(TASKS).index(self.task) % 2]),
        }

    def changed(self, changes, random):
        """The new tables after each change that applies to them."""
        for table, column, change in changes:
            if table in self.new and column in (None, *self.new[table].columns):
                yield (table, column), change(self.new, random)


def numbers(answer):
    columns = [name for name in ("scores", "score", "embedding", "value") if name in answer] or ["label"]
    return np.hstack([np.stack(answer[name]).reshape(len(answer), -1) for name in columns])


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind == "timed" else pytest.mark.slow) for kind in KINDS]
)
def test_all_ways_refuse_a_bad_cell(kind, tmp_path):
    case = Case(kind, "classes", tmp_path)
    for what, tables in case.changed(BAD, np.random.default_rng(0)):
        for name, answer in case.ways(tables, None).items():
            with pytest.raises(dist_gnn.UserError):
                answer()
                pytest.fail(f"{name} took the bad {what}")


OTHER_TASKS = [task for task in TASKS if task != "classes"]
KINDS_AND_TASKS = [(kind, "classes") for kind in ("plain", "directed", "typed", "timed")]
KINDS_AND_TASKS += [(kind, task) for task, kind in in_turn(OTHER_TASKS, ["plain", "directed"])]
KINDS_AND_TASKS += [
    pytest.param(kind, task, marks=pytest.mark.slow) for kind in ("typed", "timed") for task in OTHER_TASKS
]


@pytest.mark.parametrize(("kind", "task"), KINDS_AND_TASKS)
def test_all_ways_give_one_answer(kind, task, tmp_path):
    case = Case(kind, task, tmp_path)
    random = np.random.default_rng(list(TASKS).index(task))
    changes = list(case.changed(GOOD, random))
    places = range(len(changes))
    # "plain" has the fewest columns and "timed" has them all, so these two take every change.
    if task != "classes" or kind not in ("plain", "timed"):
        places = random.choice(places, 2, replace=False)
    for place in places:
        what, tables = changes[place]
        at = 7 if kind == "timed" and place % 2 else None
        answers = {name: answer() for name, answer in case.ways(tables, at).items()}
        first = answers["partition"]
        for name, answer in answers.items():
            assert list(answer.iloc[:, 0]) == list(first.iloc[:, 0]), (name, what)
            assert_allclose(numbers(answer), numbers(first), atol=1e-4, err_msg=f"{name}, {what}")


def test_a_sampled_request_draws_what_its_update_will(tmp_path):
    case = Case("summed", "classes", tmp_path)
    given = {"nodes": case.new["user"], "edges": case.new["follows"]}
    asked = dist_gnn.load(tmp_path / "run", fanouts=2).predict(**given)
    dist_gnn.update(tmp_path / "graph", **given)
    stored = dist_gnn.load(tmp_path / "run", fanouts=2).predict(ids=case.ids)
    assert_allclose(numbers(asked), numbers(stored), atol=1e-6)


def test_empty_lists_ask_for_nothing(tmp_path):
    case = Case("timed", "top", tmp_path)
    assert len(case.loaded.predict(ids=[], top=2)) == 0
    assert len(case.loaded.predict({"basket": []}, {"follows": []}, ids=["u1"], top=2)) == 2
    with pytest.raises(dist_gnn.UserError, match="Give new rows"):
        dist_gnn.predict(tmp_path / "run", tmp_path / "out.parquet", nodes=[], top=2)
    with pytest.raises(dist_gnn.UserError, match="not in the graph"):
        case.loaded.predict(ids=["u1", 2**64], top=2)


def test_a_ranking_takes_one_pass_for_each_time(tmp_path):
    case = Case("timed", "top", tmp_path)
    passes = []
    with listening(lambda event: passes.append(event.done == 0)):
        for at in (7, 8, 7, 8):
            case.loaded.predict(ids=["u1"], top=2, at=at)
            case.loaded.predict(case.new["user"][:1], case.new["follows"][:1].assign(b="u1"), top=2, at=at)
    assert sum(passes) == 2
