"""Rankings from a query, and links that repeat, against plain pandas."""

import shutil
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import dist_gnn
from dist_gnn.prediction.predictor import Predictor
from dist_gnn.store.indexes.keys import key_reader, nodes_by_key
from dist_gnn.tables.schema.definition import TRAIN
from dist_gnn.tasks.objectives.objective import Labels
from dist_gnn.tasks.recommend import sampler
from dist_gnn.tasks.recommend.history import History
from tests.support.runs import EXACTLY, NOISILY, crashing_after, losses, mistake, predicted, train, weights
from tests.support.service import in_process

QUERY = "PREDICT LIST_DISTINCT(order.item, 0, 7) RANK TOP 3 FOR EACH user"
MODEL = {"model.layers": 1, "model.embeddings": "auto", "model.degree_inputs": True, "model.windows": "auto"}
RANKING = MODEL | {"query": QUERY}
LINKS = MODEL | {"task": "link_prediction", "train.link_loss": "ranking", "train.metric": "map@3"}
USERS = pd.DataFrame({"id": range(24), "age": np.arange(24) % 7})


def draw_orders(seed=0, count=700, items=30):
    """Most orders are of a user's three favourites. The last items appear only late."""
    random = np.random.default_rng(seed)
    users, days = random.integers(22, size=count), np.append(70, random.integers(71, size=count - 1))
    favourites = random.integers(items // 2, size=(22, 3))[users, random.integers(3, size=count)]
    others = random.integers(items // 2 + days * items // 140)
    items = np.where(random.random(count) < 0.7, favourites, others)
    rows = {"user": users, "item": [f"i{n}" for n in items], "day": days, "total": random.random(count)}
    return pd.DataFrame(rows).drop_duplicates(["user", "item", "day"], ignore_index=True)


ORDERS = draw_orders()


def store(path, form, orders=ORDERS, users=USERS, parts=3):
    schema = {"nodes": {"user": {"table": users}, "item": {}}}
    own = {"table": orders, "time": "day", "features": ["total"]}
    ends = [{"user": "user"}, {"item": "item"}]
    if form in ("type", "baskets"):
        if form == "baskets":
            own["table"] = orders.groupby(["user", "day"], as_index=False).agg({"item": list, "total": "sum"})
        schema["nodes"]["order"] = own | {"id": "@row", "links": ends[0] | ends[1]}
    else:
        src, dst = ends[:: -1 if form == "backwards" else 1]
        schema["edges"] = {"order": own | {"src": src, "dst": dst}}
    dist_gnn.partition(schema=schema, out=path, parts=parts)
    return path


def as_rows(form, orders):
    return {"nodes" if form == "type" else "edges": {"order": orders}}


@pytest.fixture(scope="module")
def shops(tmp_path_factory):
    """A function from the events' form to that form, the settings, the graph and a run. Each is made once."""

    @cache
    def make(form):
        folder = tmp_path_factory.mktemp("rankings")
        settings = (LINKS if form == "links" else RANKING) | {"train.epochs": 2}
        train(store(folder / "graph", form), folder / "run", settings)
        return form, settings, folder / "graph", folder / "run"

    return make


@pytest.fixture
def shop(request, shops):
    return shops(request.param)


def forms(*names):
    """Runs a test on the `shop` of each of these forms."""
    return pytest.mark.parametrize("shop", names, indirect=True)


def same(found, expected):
    found, expected = (each.sort_values(["src", "rank"], ignore_index=True) for each in (found, expected))
    pd.testing.assert_frame_equal(found, expected, atol=1e-4, check_dtype=False)


def between(start, stop):
    return ORDERS[(ORDERS.day > start) & (ORDERS.day <= stop)]


@pytest.mark.parametrize("form", ["type", "baskets", "relation", "backwards"])
def test_the_lists_equal_those_from_pandas(form, tmp_path):
    is_updated = form != "baskets"
    graph = store(tmp_path / "graph", form, ORDERS[:400] if is_updated else ORDERS)
    if is_updated:
        dist_gnn.update(graph, **as_rows(form, ORDERS[400:]))
    query = QUERY.replace("order.item", "order.item WHERE order.total > 0.2" if is_updated else "order.item")
    dist_gnn.labels(graph, query, tmp_path / "lists.parquet", at=[0, 20, 63])
    found = pd.read_parquet(tmp_path / "lists.parquet")
    expected = {
        (user, time): sorted(set(own.item))
        for time in (0, 20, 63)
        for user, own in between(time, time + 7).query(f"total > {0.2 * is_updated}").groupby("user")
    }
    assert {(row.id, row.time): list(row.label) for row in found.itertuples()} == expected


def metrics(ranked, true, count):
    found = []
    for user, own in true.groupby("user").item.agg(set).items():
        hits = np.array([item in own for item in ranked[ranked.src == user].dst[:count]], float)
        ranks, most = np.arange(1, len(hits) + 1), min(count, len(own))
        ideal = (1 / np.log2(np.arange(most) + 2)).sum()
        found.append(
            (
                hits.sum() / len(own),
                hits @ (1 / np.log2(ranks + 1)) / ideal,
                hits @ (hits.cumsum() / ranks) / most,
            )
        )
    return np.mean(found, 0)


@forms("type", "relation", "backwards", "links")
def test_the_metrics_and_baselines_equal_those_from_pandas(shop, tmp_path):
    form, _, _, run = shop
    if form == "links":
        model_spec = Predictor.open(run).saved.model_spec
        at, unit = model_spec.split_times[1], model_spec.labels.time_unit
        past, true, scores = between(-1, at - 1), between(at - 1, 99), dist_gnn.evaluate(run)
    else:
        at, unit = 60, Predictor.open(run).saved.model_spec.labels.time_unit
        past, true, scores = between(-1, at), between(at, at + 7), dist_gnn.evaluate(run, at=at)
    ranked = predicted(run, tmp_path / "all.parquet", at=at, top=100)
    assert_allclose([scores[f"{name}@3"] for name in ("recall", "ndcg", "map")], metrics(ranked, true, 3))
    by_user = [metrics(ranked, own, 3)[2] for _, own in true.groupby("user")]
    expected_interval = stats.ttest_1samp(by_user, 0).confidence_interval()
    assert_allclose(scores["interval"], expected_interval, atol=0.2 * np.ptp(expected_interval))
    known = set(zip(past.user, past.item, strict=True))
    for kind, is_known in {"repeats": True, "new": False}.items():
        own, wanted = (
            rows[[(pair in known) == is_known for pair in zip(*rows.to_numpy().T[:2], strict=True)]]
            for rows in (ranked, true)
        )
        assert scores[kind]["map@3"] == pytest.approx(metrics(own, wanted, 3)[2])
    past = past.assign(weight=0.5 ** ((at - past.day) / unit / 8))
    pairs = ranked.assign(popularity=ranked.dst.map(past.groupby("item").weight.sum()))
    pairs = pairs.join(past.groupby(["user", "item"]).weight.sum(), on=["src", "dst"])
    for name, keys in {"history": ["weight", "popularity"], "popularity": ["popularity"]}.items():
        expected = metrics(pairs.sort_values(keys, ascending=False), true, 3)[2]
        assert scores["baselines"][name] == pytest.approx(expected, abs=0.01)  # there are ties
    assert set(dist_gnn.inspect(run)["test_baselines"]) == {"history", "popularity"}
    assert "verdict" in dist_gnn.evaluate(run, baselines=True)


@forms("type", "backwards", "links")
def test_nothing_after_t_moves_a_recommendation_as_of_t(shop, tmp_path):
    form, _, _, run = shop
    earlier = store(tmp_path / "graph", form, between(-1, 30), parts=2)
    assert set(between(-1, 30).item) < set(ORDERS.item)
    found = predicted(run, tmp_path / "all.parquet", at=30, top=100)
    same(found, predicted(run, tmp_path / "earlier.parquet", at=30, top=100, graph=earlier))
    assert set(found.dst) == set(between(-1, 30).item)


@forms("type", "relation", "links")
def test_nothing_after_the_training_examples_moves_training(shop, tmp_path):
    form, settings, graph, _ = shop
    settings = settings | EXACTLY | {"train.split_times": [42, 56]}
    later = draw_orders(seed=1, items=40).query("day > 42")
    other = store(tmp_path / "graph", form, pd.concat([between(-1, 42), later]), parts=2)
    found = [losses(train(each, tmp_path / each.parent.name, settings)) for each in (graph, other)]
    assert_allclose(*found, rtol=1e-4)


@forms("type", "relation", "backwards", "links")
def test_a_new_source_gets_what_it_would_get_once_stored(shop, tmp_path):
    form, _, graph, run = shop
    users = pd.DataFrame({"id": [77], "age": [3]})
    orders = pd.DataFrame({"user": 77, "item": ["i2", "i2", "i9"], "day": [61, 68, 70], "total": 0.5})
    rows = as_rows(form, orders)
    rows["nodes"] = rows.get("nodes", {}) | {"user": users}
    dist_gnn.update(updated := shutil.copytree(graph, tmp_path / "graph"), **rows)
    asked = {"ids": [77, 5]} | ({"top": 3} if form == "links" else {})  # a ranking needs no `top`
    expected = predicted(run, tmp_path / "stored.parquet", graph=updated, **asked)
    assert list(expected.groupby("src").size()) == [3, 3]
    asked["ids"] = [5]
    same(predicted(run, tmp_path / "new.parquet", **rows, **asked), expected)
    same(dist_gnn.load(run).predict(**rows, **asked), expected)
    body = {field: {name: own.to_dict("records") for name, own in rows[field].items()} for field in rows}
    same(pd.DataFrame(in_process(run).post("/predict", json=body | asked).json()["predictions"]), expected)


@forms("type", "links")
def test_a_new_destination_is_recommended_once_stored(shop, tmp_path):
    form, _, graph, run = shop
    orders = pd.DataFrame({"user": [1], "item": ["novel"], "day": [70], "total": 0.5})
    assert "novel" not in set(dist_gnn.load(run).predict(**as_rows(form, orders), ids=[1, 2], top=100).dst)
    dist_gnn.update(updated := shutil.copytree(graph, tmp_path / "graph"), **as_rows(form, orders))
    found = dist_gnn.load(run, graph=updated).predict(ids=[1, 2], top=100)
    assert set(found[found.dst == "novel"].src) == {1, 2}


@forms(
    "type", pytest.param("backwards", marks=pytest.mark.slow), pytest.param("links", marks=pytest.mark.slow)
)
def test_any_layout_trains_and_scores_as_one_process(shop, on_machines, tmp_path):
    form, settings, graph, _ = shop
    if form == "backwards":
        settings = settings | {"model.repeats": False}
    settings = settings | EXACTLY | {"train.batch_size": 50}
    alone = train(graph, tmp_path / "alone", settings)
    with on_machines(2, 1):
        spread = train(graph, tmp_path / "spread", settings | {"cluster.workers": 3})
    assert_allclose(losses(spread), losses(alone), rtol=1e-4)
    assert spread["test"] == pytest.approx(alone["test"], abs=1e-3)
    assert spread["test_baselines"] == pytest.approx(alone["test_baselines"])


@forms("type", "links")
def test_a_recommender_is_reported_estimated_refitted_and_fine_tuned(shop, tmp_path):
    _, settings, graph, run = shop
    dist_gnn.report(run, out=tmp_path / "report.html")
    assert "test of the baseline: history" in (tmp_path / "report.html").read_text()
    assert train(graph, tmp_path / "dry", settings, dry_run=True)["train_seconds"] > 0
    more = {"train.init_from": str(run), "train.refit": True, "train.epochs": 1, "train.calibrate": True}
    result = train(graph, tmp_path / "next", settings | more)
    assert result["start_val"] == pytest.approx(dist_gnn.inspect(run)["val"])
    assert len(dist_gnn.load(tmp_path / "next").predict(ids=[1], top=2)) == 2


@forms("type", "links")
def test_a_crashed_run_resumes_to_the_same_weights(shop, tmp_path):
    _, settings, graph, _ = shop
    settings = settings | NOISILY | {"train.batch_size": 64, "train.averaging": 0.9, "train.epochs": 3}
    train(graph, tmp_path / "whole", settings)
    with crashing_after(3):
        train(graph, tmp_path / "resumed", settings)
    train(graph, tmp_path / "resumed", settings)
    for name, expected in weights(tmp_path / "whole").items():
        assert_allclose(weights(tmp_path / "resumed")[name], expected, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("form", "target", "name"), [("type", "order.item", "csv"), ("relation", None, "parquet")]
)
def test_training_from_the_table_of_lists_equals_training_from_the_query(shops, form, target, name, tmp_path):
    graph = shops(form)[2]
    dist_gnn.labels(graph, QUERY, tmp_path / f"lists.{name}")
    table = {"task": "ranking", "target": target, "labels": str(tmp_path / f"lists.{name}")}
    query = {"query": QUERY.replace(" RANK TOP 3", "")}
    found = [train(graph, tmp_path / f"run-{len(each)}", MODEL | EXACTLY | each) for each in (query, table)]
    assert_allclose(losses(found[0]), losses(found[1]), rtol=1e-5)
    assert dist_gnn.evaluate(tmp_path / "run-3")["score"] == pytest.approx(found[0]["test"])


@pytest.mark.parametrize("loss", ["binary", "ranking"])
def test_a_pairs_score_is_the_same_in_the_top_and_alone(shops, loss, tmp_path):
    settings = {
        "task": "link_prediction",
        "train.link_loss": loss,
        "train.epochs": 10,
        "train.batch_size": 64,
    }
    result = train(shops("relation")[2], tmp_path / "run", MODEL | settings)
    model = dist_gnn.load(tmp_path / "run")
    for at in (None, 33):
        top = model.predict(ids=[0, 3, 23], top=100, at=at)
        assert_allclose(model.predict(pairs=top[["src", "dst"]], at=at).score, top.score, atol=1e-5)
    baselines = dist_gnn.evaluate(tmp_path / "run", baselines=True)["baselines"]
    assert min(result["test"], baselines["history"]) > baselines["popularity"] + 0.05


def test_links_that_all_repeat_have_a_score_and_repeats_can_be_barred(tmp_path):
    days = pd.DataFrame({"day": range(10), "total": 1.0})
    graph = store(
        tmp_path / "graph", "relation", ORDERS[["user", "item"]].drop_duplicates()[:40].merge(days, "cross")
    )
    assert train(graph, tmp_path / "again", LINKS | {"train.metric": "recall@10"})["test"] == 1
    assert train(graph, tmp_path / "once", LINKS | {"model.repeats": False})["test"] is None
    top = predicted(tmp_path / "once", tmp_path / "top.parquet", top=100)
    assert top.merge(
        ORDERS.drop_duplicates(["user", "item"])[:40], left_on=["src", "dst"], right_on=["user", "item"]
    ).empty


@pytest.mark.parametrize(("repeated", "expected"), [(4, False), (6, True)])
def test_auto_wants_over_a_twentieth_of_repeats(repeated, expected, tmp_path):
    pairs = ORDERS.drop_duplicates(["user", "item"])
    orders = [pairs[: 100 - repeated].assign(day=1), pairs[:repeated].assign(day=2), pairs.assign(day=3)]
    graph = store(tmp_path / "graph", "relation", pd.concat(orders))
    train(graph, tmp_path / "run", LINKS | {"train.split_times": [3, 3], "train.epochs": 1})
    assert Predictor.open(tmp_path / "run").saved.model_spec.labels.repeats == expected


def test_negatives_stand_for_all_other_destinations_and_are_never_true(shops, monkeypatch):
    run = shops("type")[3]
    monkeypatch.setattr(sampler, "LEAST_RANDOM", 8)
    monkeypatch.setattr(sampler, "_HARD_NEGATIVES", 2)
    predictor = Predictor.open(run).with_labels()
    stored, task = predictor.stored, predictor.saved.model_spec.task()
    examples = task.examples(stored, range(stored.manifest.size), [TRAIN])
    examples = examples[examples.times == (at := float(examples.times.max()))]
    totals = []
    for step in range(200):
        found = task.completer(stored, 1)(examples, step)
        _, own, shared = (each.numpy() for each in found.split(found.nodes))
        rows, count, weights = (
            found.rows.numpy(),
            len(found.true_weights),
            found.random_log_weights[0].exp().numpy(),
        )
        negatives = [*zip(rows[count:], own[count:], strict=True)]
        negatives += [(row, shared[column]) for row, column in np.argwhere(weights)]
        assert len(set(negatives)) == len(negatives)
        assert set(negatives).isdisjoint(zip(rows[:count], own[:count], strict=True))
        totals.append(weights.sum(1) + np.bincount(rows[count:], found.hard_log_weights.exp(), len(found)))
    others = between(-1, at).item.nunique() - np.bincount(rows[:count], minlength=len(found))
    assert_allclose(np.mean(totals, 0), others, rtol=0.1)


def test_a_pairs_inputs_say_how_often_and_how_lately_it_met(shops):
    stored = Predictor.open(shops("type")[3]).stored
    history = History(stored, Labels(time_unit=2))
    sources = nodes_by_key(stored, stored.target.node_type)
    now = np.full(len(sources), 40.0)
    interactions = history.read(sources, until=now)
    found = history.summarise(interactions, interactions["times"] <= 40, now)
    items = key_reader(stored, stored.manifest.type_names.index("item"))(found.pairs & 0xFFFFFFFF).to_pylist()
    expected = between(-1, 40).groupby(["user", "item"]).day
    assert len(items) == len(expected)
    for user, item, inputs in zip(found.pairs >> 32, items, found.inputs, strict=True):
        ages = (40 - expected.get_group((user, item))) / 2
        visits_since = (
            between(expected.get_group((user, item)).max(), 40).query(f"user == {user}").day.nunique()
        )
        plain = [(0.5 ** (ages / 8)).sum(), len(ages), 8 * ages.min(), 8 * ages.max(), visits_since]
        assert_allclose(inputs[[2, 6, 7, 8, 11]], np.log1p(plain) / [1, 1, 2, 2, 2], rtol=1e-4)


@pytest.mark.parametrize(
    ("label", "words"),
    [
        ("LIST_DISTINCT(order.total, 0, 7)", "such as order.item"),
        ("LIST_DISTINCT(order.user, 0, 7)", "such as order.item"),
        ("COUNT(order.*, 0, 7) RANK TOP 3", "Only a list"),
        ("LIST_DISTINCT(order.item, 0, 7) RANK TOP 0", "from 1 to 1000"),
        ("LIST_DISTINCT(order.item, 0, 7) RANK TOP 2.5", "whole number"),
    ],
)
@forms("type", "backwards")
def test_a_bad_ranking_is_refused(shop, label, words, tmp_path):
    with mistake(words, "^"):
        dist_gnn.labels(shop[2], f"PREDICT {label} FOR EACH user", tmp_path / "no.csv")
