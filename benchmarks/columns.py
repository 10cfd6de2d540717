"""Plain graphs with ordinary columns, and boosted trees on them as a reference."""

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import r2_score, roc_auc_score
from workload import datasets


def _with_splits(nodes):
    splits = np.random.default_rng(0).choice(["train", "val", "test"], len(nodes), p=[0.6, 0.2, 0.2])
    return nodes.assign(split=splits)


def _pairs(rows, by):
    """An edge for each two ids that share the columns `by`."""
    pairs = rows.merge(rows, on=by)[["id_x", "id_y"]].set_axis(["src", "dst"], axis=1)
    return pairs[pairs.src < pairs.dst].drop_duplicates()


def published(name):
    return [pd.read_parquet(datasets() / name / f"{table}.parquet") for table in ("nodes", "edges")]


def teams():
    """Small: seasons of baseball teams, each joined to its franchise's next. The label is attendance."""
    rows = pd.read_parquet(datasets() / "baseball/Teams.parquet").query("attendance > 0")
    rows = rows.assign(id=np.arange(len(rows)), label=np.log(rows.attendance.astype(float)))
    columns = ["id", "label", "yearID", "lgID", "Rank", "W", "L", "R", "RA", "HR", "SB", "ERA", "BPF"]
    seasons = pd.concat([rows, rows.assign(yearID=rows.yearID + 1)])[["id", "franchID", "yearID"]]
    return _with_splits(rows[columns]), _pairs(seasons, ["franchID", "yearID"])


def players():
    """High degrees: baseball players since 1980, joined to their team-mates. The label is home runs."""
    people = pd.read_parquet(datasets() / "baseball/People.parquet").rename(columns={"playerID": "id"})
    batting = pd.read_parquet(datasets() / "baseball/Batting.parquet").rename(columns={"playerID": "id"})
    batting = batting[batting.groupby("id").yearID.transform("min") >= 1980]
    careers = batting.groupby("id").agg(label=("HR", "sum"), debut=("yearID", "min"), steals=("SB", "sum"))
    nodes = people[["id", "birthYear", "weight", "height", "bats", "throws"]].join(careers, "id", "inner")
    nodes["label"] = np.log1p(nodes.label.astype(float))
    return _with_splits(nodes), _pairs(batting[["id", "teamID", "yearID"]], ["teamID", "yearID"])


def twitch():
    """Streamers and their friends. The label is the logarithm of their views."""
    rows = pd.read_csv(datasets() / "raw/twitch-engb/target.csv")
    nodes = rows[["days", "mature", "partner"]].assign(id=rows.new_id, label=np.log1p(rows.views))
    edges = pd.read_csv(datasets() / "raw/twitch-engb/edges.csv").set_axis(["src", "dst"], axis=1)
    return _with_splits(nodes), edges


def trees(nodes, edges):
    """The test score of the better by validation: on own columns, or with the degree and the neighbours'."""
    nodes = nodes.set_index("id")
    own = pd.get_dummies(nodes.drop(columns=["label", "split"])).astype(float)
    ends, others = pd.concat([edges.src, edges.dst]), pd.concat([edges.dst, edges.src])
    neighbours = own.loc[others].groupby(ends.to_numpy())
    joined = [own, neighbours.mean(), neighbours.max(), neighbours.min(), neighbours.size()]
    labels = {split: nodes.label[nodes.split == split] for split in ("train", "val", "test")}
    is_regression = nodes.label.dtype == float
    scores = []
    for columns in (own, pd.concat(joined, axis=1)):
        rows = {split: columns.loc[values.index].to_numpy() for split, values in labels.items()}
        estimator = HistGradientBoostingRegressor if is_regression else HistGradientBoostingClassifier
        model = estimator(learning_rate=0.05, max_iter=2000, early_stopping=True, n_iter_no_change=30)
        model.fit(rows["train"], labels["train"], X_val=rows["val"], y_val=labels["val"])
        metric, predict = (
            (r2_score, model.predict) if is_regression else (roc_auc_score, model.decision_function)
        )
        scores.append([metric(labels[split], predict(rows[split])) for split in ("val", "test")])
    return max(scores)
