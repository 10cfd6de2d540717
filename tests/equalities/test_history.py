"""An example sees the values that were known by its time, whatever came later."""

import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dist_gnn
from dist_gnn.prediction.predictor import Predictor
from tests.support.runs import EXACTLY, losses, matrix, mistake, predicted, train


def flights(seed, count=60):
    """Up to three versions of each flight. Times are whole numbers, so many are tied."""
    random = np.random.default_rng(seed)
    rows = pd.DataFrame(
        {"id": random.integers(count, size=2 * count), "day": random.integers(10, size=2 * count)}
    )
    rows = rows.drop_duplicates()
    count = len(rows)
    return rows.assign(
        size=random.normal(size=count),
        colour=random.choice(["red", "blue"], count),
        landed=np.where(random.random(count) < 0.2, np.nan, rows.day + random.integers(4, size=count)),
        delay=random.normal(size=count),
        plane=rows.id % 8,
    )


def store(path, rows, known_at=True, **options):
    planes = pd.DataFrame({"id": range(8), "seats": np.arange(8.0)})
    flight = {"table": rows, "time": "day", "links": {"plane": "plane"}}
    flight |= {"known_at": {"landed": ["delay"]}} if known_at else {"exclude": ["landed"]}
    dist_gnn.partition(
        schema={"nodes": {"plane": {"table": planes}, "flight": flight}}, out=path, **{"parts": 3} | options
    )
    return path


def as_of(rows, time):
    """Each flight's latest version by then, at its first day, without what was not yet known."""
    known = rows[rows.day <= time].sort_values("day")
    known = known.assign(day=known.groupby("id").day.transform("min")).drop_duplicates("id", keep="last")
    return known.assign(delay=known.delay.where(known.landed <= time), landed=known.day)


def fitted(graph, folder, settings=None):
    labels = pd.DataFrame({"id": range(8)}).merge(pd.DataFrame({"time": [3, 5, 6]}), how="cross")
    labels.assign(label=np.arange(24) % 2, split="train").to_csv(folder.parent / "labels.csv", index=False)
    return train(
        graph,
        folder,
        EXACTLY,
        {"model.windows": [1, 4], "target": "plane", "labels": folder.parent / "labels.csv"},
        settings or {},
    )


def scores(run, **options):
    return matrix(predicted(run, run.parent / "out.parquet", **options), range(8))


def test_predicting_at_a_time_sees_the_table_as_it_was_then(tmp_path):
    rows = flights(0)
    fitted(store(tmp_path / "graph", rows), tmp_path / "run")
    for time in (2, 5, 9, 12):
        then = store(tmp_path / f"then-{time}", as_of(rows, time))
        assert_allclose(
            scores(tmp_path / "run", at=time), scores(tmp_path / "run", at=time, graph=then), atol=1e-5
        )


def test_a_changed_row_with_sparsely_stored_categories_is_predicted_before_and_after(tmp_path):
    rows = flights(0, 600).drop_duplicates("id").assign(colour=lambda rows: "c" + (rows.id % 400).astype(str))
    graph, run = store(tmp_path / "graph", rows, known_at=False), tmp_path / "run"
    fitted(graph, run, {"train.epochs": 1})
    assert Predictor.open(run).saved.model_spec.encoders["flight"].is_sparse
    before = scores(run, at=5)
    dist_gnn.update(graph, nodes={"flight": rows[["id"]][:1].assign(colour="c1")}, at=20)
    assert_allclose(scores(run, at=5), before, atol=1e-6)
    rows.loc[0, "colour"] = "c1"
    fresh = store(tmp_path / "fresh", rows, known_at=False)
    assert_allclose(scores(run, at=20), scores(run, at=20, graph=fresh), atol=1e-5)


def test_training_and_its_encoders_know_nothing_later(tmp_path):
    rows = flights(3)
    is_late = ~(rows.landed <= 6)
    scrambled = rows.assign(delay=rows.delay + 100 * is_late, size=rows["size"] + 100 * (rows.day > 6))
    ours, theirs = (
        fitted(store(tmp_path / name, each), tmp_path / f"{name}-run")
        for name, each in {"a": rows, "b": scrambled}.items()
    )
    assert_allclose(losses(ours), losses(theirs), atol=1e-6)


def test_updates_and_compaction_leave_the_past_alone(tmp_path):
    rows = flights(1)
    early = rows[rows.day <= 6]
    graph = store(tmp_path / "graph", early.assign(landed=early.landed.where(early.landed <= 6)))
    run = tmp_path / "run"
    fitted(graph, run)
    before = [scores(run, at=time) for time in (4, 6)]
    landed = (
        as_of(rows, 6)[["id"]]
        .merge(early.sort_values("day").drop_duplicates("id", keep="last"))
        .query("landed > 6")
    )
    dist_gnn.update(graph, nodes={"flight": landed[["id", "landed", "delay"]]})
    dist_gnn.update(
        graph, nodes={"flight": rows[rows.day > 6], "plane": pd.DataFrame({"id": [1], "seats": [50.0]})}
    )
    assert scores(run)[1] != pytest.approx(scores(run, graph=f"{graph}@1", at=12)[1])
    latest = scores(run)
    for _ in ("updated", "compacted"):
        assert_allclose([scores(run, at=time) for time in (4, 6)], before, atol=1e-5)
        assert_allclose(scores(run), latest, atol=1e-5)
        dist_gnn.update(graph, compact=True)


def test_versions_come_the_same_way_by_partition_update_and_request(tmp_path):
    rows = flights(4)
    is_new = rows.id >= 40
    run = tmp_path / "run"
    fitted(store(tmp_path / "whole", rows), run)
    graph = store(tmp_path / "graph", rows[~is_new])
    ids = pd.DataFrame({"id": range(8)})
    asked = [scores(run, graph=graph, nodes={"flight": rows[is_new]}, ids=ids, at=time) for time in (4, 8)]
    dist_gnn.update(graph, nodes={"flight": rows[is_new]})
    for time, answer in zip((4, 8), asked, strict=True):
        assert_allclose(answer, scores(run, at=time), atol=1e-5)
        assert_allclose(scores(run, graph=graph, at=time), scores(run, at=time), atol=1e-5)


def test_at_says_when_a_change_is_known_and_a_correction_holds_for_all_versions(tmp_path):
    rows = flights(5)
    graph, run = store(tmp_path / "graph", rows), tmp_path / "run"
    fitted(graph, run)
    before = scores(run, at=19)
    dist_gnn.update(graph, nodes={"flight": rows[["id"]].drop_duplicates().assign(size=3.0)}, at=20)
    assert_allclose(scores(run, at=19), before)
    assert_allclose(
        scores(run, at=20), scores(run, at=20, graph=store(tmp_path / "a", rows.assign(size=3.0))), atol=1e-5
    )
    dist_gnn.update(
        graph, nodes={"flight": rows[["id"]].drop_duplicates().assign(colour="red")}, correct=True
    )
    assert_allclose(
        scores(run, at=5),
        scores(run, at=5, graph=store(tmp_path / "b", rows.assign(colour="red"))),
        atol=1e-5,
    )


def test_a_removal_erases_all_versions_and_an_unchanged_row_adds_none(tmp_path):
    rows = flights(6).drop_duplicates("id")
    graph = store(tmp_path / "graph", rows)
    dist_gnn.update(graph, nodes={"flight": rows})
    assert not list(graph.rglob("history*"))
    dist_gnn.update(graph, nodes={"flight": rows[:1].assign(size=7.0)})
    assert list(graph.rglob("history*"))
    dist_gnn.update(graph, remove_nodes={"flight": rows[:1]}, compact=True)
    assert not list(graph.rglob("history*"))


def test_a_versions_link_exists_from_that_version_on(tmp_path):
    rows = flights(7)
    run = tmp_path / "run"
    fitted(store(tmp_path / "graph", rows), run)
    moved = store(tmp_path / "moved", rows.assign(plane=rows.plane.where(rows.day <= 5, 0)))
    assert_allclose(scores(run, at=5, graph=moved), scores(run, at=5), atol=1e-5)
    assert abs(scores(run, at=9, graph=moved) - scores(run, at=9)).max() > 1e-3


def test_explain_blames_no_value_that_came_later(tmp_path):
    rows = flights(9)
    fitted(store(tmp_path / "graph", rows), tmp_path / "run")
    then = store(tmp_path / "then", as_of(rows, 5))
    ours, theirs = (
        dist_gnn.explain(tmp_path / "run", 3, at=5, graph=each)["columns"] for each in (None, then)
    )
    assert [each["effect"] for each in ours] == pytest.approx([each["effect"] for each in theirs], abs=1e-5)


@pytest.mark.parametrize("how", ["known_at", "no known_at", "update", "correct"])
def test_a_planted_leak_is_found_only_if_the_past_is_rewritten(how, tmp_path):
    random = np.random.default_rng(0)
    answer = random.integers(2, size=600)
    rows = pd.DataFrame(
        {"id": range(600), "day": np.arange(600), "label": answer, "plane": np.arange(600) % 8}
    )
    rows = rows.assign(landed=rows.day + 1, delay=answer if "known_at" in how else random.random(600))
    graph = store(tmp_path / "graph", rows, known_at=how == "known_at")
    if "known_at" not in how:
        dist_gnn.update(graph, nodes={"flight": rows[["id"]].assign(delay=answer)}, correct=how == "correct")
    result = train(graph, tmp_path / "run", {"train.epochs": 30, "train.lr": 0.05, "model.dropout": 0})
    assert result["test"] > 0.97 if how in ("no known_at", "correct") else 0.35 < result["test"] < 0.65


def test_mistakes_name_their_cause(tmp_path):
    rows = flights(0)
    with mistake("duplicate ids", "and time"):
        store(tmp_path / "a", pd.concat([rows, rows[:1]]))
    with mistake("differ in 'label'", "`labels`"):
        store(tmp_path / "a", rows.assign(label=rows.day))
    with mistake("dates", "numbers", "'landed'"):
        store(tmp_path / "a", rows.assign(landed=pd.Timestamp("2024-01-01")))
    with mistake("--correct", "--at"):
        dist_gnn.update(store(tmp_path / "a", rows), nodes={"flight": rows}, at=30, correct=True)


def window_columns(rows):
    columns = {"size": rows["size"], "delay": rows.delay, "delay is empty": rows.delay.isna()}
    return columns | {f"colour = {name}": rows.colour == name for name in ("red", "blue")}


@pytest.mark.parametrize("seed", range(2))
def test_windows_are_those_of_pandas_and_explain_shows_them(seed, tmp_path):
    rows = flights(seed)
    fitted(store(tmp_path / "graph", rows), tmp_path / "run")
    model = dist_gnn.load(tmp_path / "run")
    checked = 0
    for plane, time in [(0, 2), (1, 5), (2, 9), (3, 11)]:
        own = as_of(rows, time).query("plane == @plane")
        expected = {
            "flight: time since the first": time - own.day.min(),
            "flight: time since the last": time - own.day.max(),
        }
        for name, values in window_columns(own[own.day == own.day.max()]).items():
            expected[f"flight: latest {name}"] = values.astype(float).mean()
        for length in (1, 4):
            recent = own[own.day > time - length]
            expected[f"flight: count in the last {length}"] = len(recent)
            expected[f"flight: count of distinct times in the last {length}"] = recent.day.nunique()
            expected[f"flight: distinct times over count in the last {length}"] = recent.day.nunique() / max(
                1, len(recent)
            )
            for (name, values), how in itertools.product(window_columns(recent).items(), ("sum", "mean")):
                expected[f"flight: {how} of {name} in the last {length}"] = values.astype(float).agg(how)
        causes = model.explain(plane, top=1000, at=time)["columns"]
        for cause in (each for each in causes if each["of"] == "own"):
            assert cause["value"] == pytest.approx(
                (expected | {"seats": plane})[cause["column"]], abs=1e-4
            ), cause
            checked += 1
    assert checked > 30
