"""Untidy rows mean the same to `update` as to `partition`."""

import shutil

import pandas as pd
import pytest

import dist_gnn
from tests.support.history import content
from tests.support.runs import mistake

USERS = pd.DataFrame({"id": list("abcdefgh"), "size": range(8), "label": ["x", "y"] * 4, "split": "train"})
USERS = USERS.assign(day=1, tag="t")
EDGES = pd.DataFrame({"src": ["a"], "dst": ["b"]})


def partition(out, users, edges, links):
    nodes = {"user": {"table": users, "time": "day", "exclude": [] if links else ["tag"]}}
    if links:
        nodes = {"user": nodes["user"] | {"links": {"tag": "tag"}}, "tag": {}}
    follows = {"table": edges, "src": "user", "dst": "user"}
    dist_gnn.partition(schema={"nodes": nodes, "edges": {"follows": follows}}, out=out)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("same rules")
    for links in (False, True):
        partition(folder / str(links), USERS, EDGES, links)
    return folder


@pytest.fixture(params=["partition", "update"])
def added(request, stored, tmp_path):
    """Stores two more users and an edge, in one of the two ways. Gives all that the graph then holds."""

    def add(links=False, dst="c", **columns):
        users, edges = USERS[:2].assign(**{"id": ["m", "n"]} | columns), EDGES.assign(dst=dst)
        graph = tmp_path / "graph"
        if request.param == "partition":
            partition(graph, pd.concat([USERS, users]), pd.concat([EDGES, edges]), links)
        else:
            shutil.copytree(stored / str(links), graph)
            dist_gnn.update(graph, nodes={"user": users}, edges={"follows": edges})
        return "\n".join(content(graph))

    return add


@pytest.mark.parametrize("labels", [["x", "y"], ["x", None]])
def test_revisions_with_different_labels_are_refused(added, labels):
    with mistake("differ in 'label'"):
        added(id="m", day=[2, 3], label=labels)


@pytest.mark.parametrize(("days", "split"), [([2, 3], "val"), ([3, 2], "test")])
def test_a_node_has_the_split_of_its_earliest_row(added, days, split):
    found = added(id="m", day=days, label="x", split=["val", "test"])
    assert f"('id', 'm'), ('label', 'x'), ('node', 'user'), ('split', '{split}')" in found


def test_two_rows_of_one_id_and_time_are_refused(added):
    with mistake("1 duplicate ids in column 'id': 'm'", "one row per node and time"):
        added(id="m", day=2, label="x")


@pytest.fixture(params=["partition", "update"])
def summary_with(request, tmp_path):
    """Stores two tables of users, at once or with the second as an update. Gives what that command says."""

    def store(first, second, user, others=None, **options):
        def schema(users):
            follows = {"table": EDGES, "src": "user", "dst": "user"}
            return {
                "nodes": {"user": user | {"table": users}} | (others or {}),
                "edges": {"follows": follows},
            }

        graph = tmp_path / "graph"
        if request.param == "partition":
            return dist_gnn.partition(schema=schema(pd.concat([first, second])), out=graph, **options)
        dist_gnn.partition(schema=schema(first), out=graph, **options)
        return dist_gnn.update(graph, nodes={"user": second})

    return store


def test_a_link_to_an_unknown_id_is_counted_as_dropped_and_a_null_link_is_not(summary_with):
    first = pd.DataFrame({"id": ["a", "b"], "boss": ["b", None]})
    second = pd.DataFrame({"id": list("mnopq"), "boss": ["a", "nobody", None, "NA", "q"]})
    summary = summary_with(first, second, {"links": {"boss": "user"}}, drop_unknown=True)
    assert summary["dropped"] == {"self_loops": 1, "unknown_ids": 1, "repeats": 0}


def test_na_in_a_link_is_null_if_the_linked_type_has_a_table_without_rows(summary_with):
    tags = {"table": pd.DataFrame({"id": pd.array([], "string")}), "add_unknown": True}
    first = pd.DataFrame({"id": ["a", "b"], "tag": "red"})
    second = pd.DataFrame({"id": ["m"], "tag": "NA"})
    summary = summary_with(first, second, {"links": {"tag": "tag"}}, {"tag": tags})
    assert {row["type"]: row["nodes"] for row in summary["types"]} == {"tag": 1, "user": 3}


def test_a_labelled_node_with_revisions_needs_no_split_column(summary_with):
    first = USERS.drop(columns=["split", "tag"])
    second = first[:2].assign(id="m", day=[2, 3], label="x")
    assert summary_with(first, second, {"time": "day"})["nodes"] == 9


def test_an_unknown_id_with_spaces_names_the_node_without_them(added):
    found = added(links=True, dst=" d", tag=["t ", " new"])
    assert "('dst', ('user', 'd')), ('of', 0)" in found
    assert "'t '" not in found and "('id', ' new')" in found


@pytest.mark.parametrize(
    ("columns", "notice"),
    [
        ({"id": ["m", "Total"]}, "looks like a total"),
        ({"label": ["x", "NA"]}, "counts as a class"),
        ({"label": ["x", " y"]}, "count as different"),
        ({"links": True, "tag": "NA"}, "is a tag like any other"),
    ],
)
def test_a_likely_slip_gets_a_notice(added, columns, notice, caplog):
    added(**columns)
    assert notice in caplog.text


def test_a_typed_label_is_never_a_word_for_null(added):
    assert repr(("label", r"\N")) in added(label=r"\N")
