"""Several tables: what is stored, and what is said of a mistake."""

import logging

import numpy as np
import pandas as pd
import pytest

import dist_gnn
from dist_gnn.files import Location
from dist_gnn.store.manifest import numbered
from dist_gnn.store.reader import StoredGraph
from tests.support import shop as shops
from tests.support import stored
from tests.support.runs import mistake

FILES = {
    "users.csv": "user,age,boss,churned\n1,30,,yes\n2,40,1,no\n3,50,1,no\n",
    "orders.csv": "id,buyer,city,total\n1,2,Oslo,5\n2,2.0,Rome,6\n3,NULL,\\N,7\n4,,Oslo,8\n",
    "likes.csv": "who,what,stars,kind\n1,1,2,a\n1,1,5,b\n3,4,1,a\n",
}
SCHEMA = """
nodes:
  user: {table: users.csv, id: user, label: churned, links: {boss: user}}
  order: {table: orders.csv, links: {buyer: user, city: city}}
  city:
edges:
  likes: {table: likes.csv, src: {who: user}, dst: {what: order}, features: [stars, kind]}
"""


def partition(folder, changes=None, files=None, **options):
    """`changes` replace text in the schema."""
    schema = SCHEMA
    for old, new in (changes or {}).items():
        assert old in schema
        schema = schema.replace(old, new)
    for name, text in (FILES | (files or {}) | {"graph.yaml": schema}).items():
        (folder / name).write_text(text)
    return dist_gnn.partition(schema=folder / "graph.yaml", out=folder / "graph", overwrite=True, **options)


def edges_of(graph):
    """{(relation, is reversed): its rows, with the ends' ids}"""
    manifest = StoredGraph(Location(graph)).manifest
    types = [
        stored.table(graph, numbered("nodes", node_type)) for node_type in range(len(manifest.node_types))
    ]
    ids = {node: key for rows in types for node, key in zip(rows.node, rows.id, strict=True)}
    by_relation = {}
    for number, edge_type in enumerate(manifest.edge_types):
        rows = stored.table(graph, numbered("edges", number))
        by_relation[manifest.relations[edge_type.relation].name, edge_type.is_reversed] = rows.assign(
            src=rows.src.map(ids), dst=rows.dst.map(ids)
        )
    return by_relation


def pairs(rows):
    return sorted(zip(rows.src, rows.dst, strict=True))


def test_links_become_relations_and_an_empty_cell_makes_no_edge(tmp_path):
    facts = partition(tmp_path, parts=2)
    assert [(row["type"], row["nodes"], row["features"]) for row in facts["types"]] == [
        ("city", 2, 0),
        ("order", 4, 1),
        ("user", 3, 1),
    ]
    assert facts["dropped"] == {"self_loops": 0, "unknown_ids": 0, "repeats": 1}
    edges = edges_of(tmp_path / "graph")
    assert pairs(edges["order.buyer", False]) == [(1, 2), (2, 2)]
    assert pairs(edges["order.buyer", True]) == [(2, 1), (2, 2)]
    assert pairs(edges["order.city", False]) == [(1, "Oslo"), (2, "Rome"), (4, "Oslo")]
    assert pairs(edges["user.boss", True]) == [(1, 2), (1, 3)]
    likes = edges["likes", False].sort_values("src")
    assert likes[["src", "dst", "x_kind", "x_stars"]].values.tolist() == [[1, 1, "b", 5], [3, 4, "a", 1]]


def test_the_order_of_rows_and_keys_and_the_size_of_tasks_change_nothing(shop, tmp_path, monkeypatch):
    schema = shop.changed(
        **{name: rows[::-1].reset_index(drop=True) for name, rows in shop.tables.items()}
    ).schema
    schema = {section: dict(reversed(tables.items())) for section, tables in schema.items()}
    monkeypatch.setattr("dist_gnn.store.partition.stages.LEAST_CHUNK", 1)
    summary = dist_gnn.partition(schema=schema, out=tmp_path, parts=3)
    assert summary["fingerprint"] == dist_gnn.inspect(shop.path)["fingerprint"]


def test_a_schema_of_one_type_and_relation_is_the_flags(awkward, tmp_path):
    schema = {"nodes": {"page": {"table": awkward.nodes}}, "edges": {"cites": {"table": awkward.edges}}}
    with_schema = dist_gnn.partition(schema=schema, out=tmp_path / "schema")
    assert with_schema == dist_gnn.partition(awkward.nodes, awkward.edges, tmp_path / "flags")


def test_a_graph_may_be_given_by_its_edges_alone(tmp_path):
    (tmp_path / "edges.csv").write_text("src,dst\n7,8\n8.0,9\n")
    dist_gnn.partition(edges=tmp_path / "edges.csv", out=tmp_path / "graph", direction="both")
    assert pairs(edges_of(tmp_path / "graph")["edge", True]) == [(8, 7), (9, 8)]


@pytest.mark.parametrize("unknown", [99, "x"])
def test_add_unknown_makes_nodes_without_features(tmp_path, unknown):
    nodes = pd.DataFrame(
        {"id": [1, 2], "age": [3, 4], "tags": [[1.0, 2], [3, 4]], "bio": ["a b", "c"], "label": 1}
    )
    edges = pd.DataFrame({"src": [1, 2], "dst": [unknown, unknown]})
    dist_gnn.partition(nodes, edges, tmp_path, add_unknown=True, text="bio")
    stored_nodes = stored.nodes(tmp_path)
    assert set(map(str, stored_nodes.index)) == {"1", "2", str(unknown)}
    assert stored_nodes.loc[unknown, ["label", "split", "x_age", "x_bio"]].isna().all()


def test_a_type_may_have_no_nodes(tmp_path):
    shop = shops.shop()
    shop.changed(tagged=shop.tables["tagged"][:0]).store(tmp_path / "graph")
    config = {
        "graph": tmp_path / "graph",
        "output": tmp_path / "run",
        "cluster.workers": 0,
        "train.epochs": 1,
    }
    dist_gnn.train(config)
    products = pd.DataFrame({"id": [99], "features": [np.zeros(3)]})
    new = {"nodes": {"product": products}, "edges": {"tagged": [{"product": 99, "tag": "new"}]}}
    assert list(dist_gnn.load(tmp_path / "run").predict(**new, ids=[3]).id) == [3]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"label:": "lable:"}, ["graph.yaml", "nodes.user.lable", "'label'"]),
        ({"edges:": "relations:"}, ["relations", "'edges'"]),
        ({"src:": "from:"}, ["edges.likes.from", "'src'"]),
        ({"buyer: user": "buyer: users"}, ["nodes.order.links.buyer", "'users'", "'user'"]),
        ({"what: order": "what: ordr"}, ["edges.likes.dst", "'order'"]),
        ({"buyer: user": "byer: user"}, ["nodes.order.links", "'byer'", "'buyer'"]),
        ({"id: user,": "id: usr,"}, ["nodes.user.id", "'usr'", "'user'"]),
        ({"label: churned": "label: churn"}, ["nodes.user.label", "'churned'"]),
        ({"[stars, kind]": "[star]"}, ["edges.likes.features", "'stars'"]),
        ({"who: user": "whom: user"}, ["edges.likes.src", "'who'"]),
        ({"features: [stars, kind]": "direction: forwards"}, ["edges.likes.direction", "'forward'"]),
        ({"src: {who: user}, ": ""}, ["edges.likes.src", "one column"]),
        ({"{boss: user}": "[boss]"}, ["nodes.user.links", "mapping"]),
        ({"table: users.csv": "table: user.csv"}, ["nodes.user", "user.csv", "does not exist"]),
        ({"table: likes.csv, ": ""}, ["edges.likes.table"]),
        ({"  city:": "  city: {id: name}"}, ["nodes.city.id", "nodes.city.table"]),
        ({"  city:": "  city:\n  shop:"}, ["nodes.shop", "no link or edge"]),
        ({"  city:": "  city: cities.csv"}, ["nodes.city", "table: "]),
        ({"nodes:": "nodes: ["}, ["graph.yaml", "YAML"]),
        ({"  city:": "  city:\n  city:"}, ["graph.yaml", "'city'", "twice"]),
    ],
)
def test_a_mistake_is_named_with_its_key_and_the_nearest_right_one(tmp_path, changes, words):
    with mistake(*words):
        partition(tmp_path, changes)
    assert not (tmp_path / "graph").exists()


def test_unknown_ids_are_counted_for_each_link(tmp_path):
    files = {
        "orders.csv": FILES["orders.csv"] + "5,8,Oslo,1\n6,8,Oslo,1\n7,9,Oslo,1\n",
        "users.csv": FILES["users.csv"] + "4,1,77,no\n",
    }
    with mistake(
        "order.buyer: 3 rows", "'buyer' has 2 of them: '8', '9'", "user.boss: 1 rows", "'77'", "--add-unknown"
    ):
        partition(tmp_path, files=files)
    assert partition(tmp_path, files=files, drop_unknown=True)["dropped"]["unknown_ids"] == 4
    assert partition(tmp_path, files=files, add_unknown=True)["types"][2]["nodes"] == 7


def test_flags_that_describe_a_table_cannot_go_with_a_schema(tmp_path):
    with mistake("--label-column", "schema"):
        partition(tmp_path, label_column="churned")
    with mistake("--text-model", "--text"):
        partition(tmp_path, text_model="any")
    with mistake("--label-column", "--nodes"):
        dist_gnn.partition(edges=tmp_path / "likes.csv", out=tmp_path / "graph", label_column="kind")


def test_partition_points_out_text_that_it_leaves_out_and_numbers_that_look_like_ids(tmp_path, caplog):
    rows = range(60)
    nodes = pd.DataFrame(
        {"id": rows, "bio": [f"likes pie number {i}" for i in rows], "shopId": 7, "paid": 7, "line": rows}
    )
    edges = pd.DataFrame({"src": rows, "dst": 0, "review": nodes.bio, "day": "monday"})
    with caplog.at_level(logging.WARNING):
        dist_gnn.partition(nodes, edges, tmp_path / "graph")
    bio, ids, review = caplog.messages
    assert "'bio'" in bio and "--text" in bio
    assert "'line', 'shopId' looks like an id" in ids
    assert "'review' is left out. --text" in review
    caplog.clear()
    dist_gnn.partition(
        nodes,
        edges,
        tmp_path / "quiet",
        text="bio,review",
        edge_features="review",
        exclude="line",
        categorical="shopId",
    )
    assert caplog.messages == []
