"""What `update --sync` counts, and what it refuses."""

import pandas as pd
import pytest

import dist_gnn
from tests.support.history import content
from tests.support.runs import command, mistake

USERS = pd.DataFrame({"id": list("abcd"), "age": [20.0, 30.0, 40.0, 50.0]})
VISITS = pd.DataFrame({"user": list("aabbc"), "minutes": [1.0, 1.0, 2.0, 3.0, 4.0]})


def schema(users=USERS, visits=VISITS):
    visit = {"table": visits, "id": "@row", "links": {"user": "user"}}
    return {"nodes": {"user": {"table": users}, "visit": visit}}


@pytest.fixture
def graph(tmp_path):
    dist_gnn.partition(schema=schema(), out=tmp_path / "graph")
    return tmp_path / "graph"


def counts(result):
    return [tuple(result[how][name] for how in ("added", "changed", "removed")) for name in ("user", "visit")]


def test_each_table_gets_its_counts_and_one_of_two_equal_rows_can_go(graph):
    users = pd.DataFrame({"id": list("abce"), "age": [21.0, 30.0, 40.0, 60.0]})
    visits = pd.DataFrame({"user": list("cbbae"), "minutes": [4.0, 3.0, 2.0, 1.0, 9.0]})
    result = dist_gnn.update(graph, schema=schema(users, visits), sync=True)
    assert (result["version"], counts(result)) == (2, [(1, 1, 1), (1, 0, 1)])


def test_the_same_rows_in_another_order_make_no_version(graph):
    result = dist_gnn.update(graph, schema=schema(USERS[::-1], VISITS[::-1]), sync=True)
    assert (result["version"], counts(result)) == (1, [(0, 0, 0), (0, 0, 0)])


@pytest.mark.parametrize(
    ("tables", "words", "way_out"),
    [
        ({"visits": VISITS[:2]}, ["3 of the 5", "--force"], {"force": True}),
        ({"users": USERS[1:]}, ["'a'", "--drop-unknown"], {"drop_unknown": True}),
        ({"users": USERS[["id"]]}, ["'age'"], None),
        ({"users": pd.concat([USERS, USERS[:1]])}, ["'a'"], None),
    ],
    ids=["over half", "still named", "a lost column", "a repeated id"],
)
def test_a_doubtful_table_is_refused_and_changes_nothing(graph, tables, words, way_out):
    before = content(graph)
    with mistake(*words):
        dist_gnn.update(graph, schema=schema(**tables), sync=True)
    assert content(graph) == before
    if way_out:
        assert dist_gnn.update(graph, schema=schema(**tables), sync=True, **way_out)["version"] == 2


def test_the_command_syncs_with_files(graph, tmp_path):
    USERS[:3].to_csv(tmp_path / "users.csv", index=False)
    (tmp_path / "schema.yaml").write_text("nodes: {user: {table: users.csv}}")
    done = command("update", graph, "--schema", tmp_path / "schema.yaml", "--sync")
    assert ["user", "0", "0", "1"] in [line.split() for line in done.stdout.splitlines()]
