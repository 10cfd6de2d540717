"""Values as other programs write them. Each is read as it was meant, or refused by name."""

import json
import zipfile
from dataclasses import replace
from datetime import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dist_gnn
from dist_gnn.files.location import Location
from dist_gnn.loader.examples.labels import read_labels
from dist_gnn.loader.examples.target import Target, TargetedGraph
from dist_gnn.loader.features.statistics import Tally, encoder_from
from dist_gnn.store.old_formats import current_manifest
from dist_gnn.store.reader import StoredGraph
from dist_gnn.tables.cells.features import as_feature
from dist_gnn.tables.cells.times import time_text
from dist_gnn.tables.rows import convert
from dist_gnn.tables.schema.definition import Feature, Roles
from dist_gnn.tables.schema.evidence import gather_evidence
from dist_gnn.tables.schema.kinds import describe_features
from dist_gnn.tables.source import Table
from tests.support.manual import ROOT
from tests.support.runs import mistake, predicted, train

EDGES = pd.DataFrame({"src": [1], "dst": [2]})
EVENING = datetime(2023, 4, 18, 21, 12, 40)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def column(graph, name, type_index=0):
    rows = pa.Table.from_batches(
        StoredGraph(Location(graph)).scan("nodes", ["id", name], type_index=type_index)
    )
    return rows.sort_by("id")[name].to_pylist()


def text_file(folder, values):
    pd.DataFrame({"id": range(1, len(values) + 1), "x": values}).to_csv(folder / "nodes.csv", index=False)
    return folder / "nodes.csv"


def read(folder, values):
    """A text file's column, in the kind and the format that its values show."""
    table = Table(text_file(folder, values), "the nodes", {"id": ""})
    evidence = gather_evidence(table, ["x"])
    (feature,) = describe_features(table, evidence)
    feature = replace(feature, spelling=evidence["x"].formats.get(feature.kind))
    (chunk,) = table.chunks(["x"])
    return convert(chunk, Roles(features=(feature,)))["x_x"].to_pylist()


def partitioned(folder, values, **options):
    """The values that `partition` stores of a text file's column."""
    dist_gnn.partition(text_file(folder, values), EDGES, folder / "graph", overwrite=True, **options)
    return column(folder / "graph", "x_x")


@pytest.mark.parametrize(
    ("cells", "meant"),
    [
        (["Tue Apr 18 21:12:40 UTC 2023", "13/01/2024"], [EVENING, datetime(2024, 1, 13)]),
        (["2,5", "1.250"], [2.5, 1250]),
        (["yes", "No"], [True, False]),
        (["3.2.10", "3.14.11"], ["3.2.10", "3.14.11"]),
        (["[1, 2]", "{3,4}"], [[1, 2], [3, 4]]),
    ],
    ids=["date", "number", "boolean", "category", "list"],
)
def test_partition_stores_each_kind_as_it_is_read(tmp_path, cells, meant):
    assert partitioned(tmp_path, cells) == read(tmp_path, cells) == meant


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("2023/04/18 09:12:40 PM", EVENING),
        ("4/18/2023 9:12:40 p.m.", EVENING),
        ("18.04.2023, 21:12:40", EVENING),
        ("2023-04-18 21:12:40 GMT", EVENING),
        ("2023-04-18 17:12:40 EDT", EVENING),
        ("2023-04-18 23:12:40 Europe/Paris", EVENING),
        ("2023-04-18T23:12:40+02:00[Europe/Paris]", EVENING),
        ("2023-04-18 14:12:40.000 -0700", EVENING),
        ("2023-04-18 23:12:40 +0200 CEST", EVENING),
        ("Tue, 18 Apr 2023 22:12:40 +0100", EVENING),
        ("Tue Apr 18 21:12:40 UTC 2023", EVENING),
        ("Tue Apr 18 21:12:40 2023", EVENING),
        ("Tue Apr 18 2023 23:12:40 GMT+0200 (Central European Summer Time)", EVENING),
        ("18/Apr/2023:21:12:40 +0000", EVENING),
        ("April 18th, 2023 at 9:12:40 PM", EVENING),
        ("18-APR-23", datetime(2023, 4, 18)),
        ("2023-04-18 12:05 AM", datetime(2023, 4, 18, 0, 5)),
        ("12/31/2023 10:15:30.123", datetime(2023, 12, 31, 10, 15, 30, 123000)),
        ("9999-12-31 23:59:59.9999999", datetime.max),
        ("2024-01", datetime(2024, 1, 1)),
        ("Jan 2024", datetime(2024, 1, 1)),
        ("4/23/61", datetime(1961, 4, 23)),
        ("4/23/05", datetime(2005, 4, 23)),
        ("99-12-30", datetime(1999, 12, 30)),
        ("0000-00-00 00:00:00", None),
    ],
)
def test_a_date_is_read_as_it_was_meant(tmp_path, text, meant):
    assert read(tmp_path, [text, "2020-01-02", "2020-01-03T04:05"]) == [
        meant,
        datetime(2020, 1, 2),
        datetime(2020, 1, 3, 4, 5),
    ]


@pytest.mark.parametrize(
    "text", ["2023-04-18 21:12 IST", "2023-02-30", "2023-04-18 25:00", "2023-04-18 13:00 PM"]
)
def test_an_impossible_date_or_an_unclear_zone_is_refused(tmp_path, text):
    with mistake(text, "not a date"):
        read(tmp_path, [text, "2020-01-02", "2020-01-03"])


def test_three_short_numbers_need_their_order(tmp_path):
    with mistake("23-12-30", "--dates", "ymd"):
        partitioned(tmp_path, ["23-12-30", "24-01-15"])
    assert partitioned(tmp_path, ["23-12-30", "24-01-15"], dates="ymd")[0] == datetime(2023, 12, 30)
    assert partitioned(tmp_path, ["23-12-30", "24-01-15"], dates="dmy")[0] == datetime(2030, 12, 23)


@pytest.mark.parametrize(
    "values",
    [
        ["3.2.10", "3.14.11"],
        ["10.12.11", "10.15.0"],
        ["6.1.7601", "6.2.9200"],
        ["1-2-10", "2-3-11"],
    ],
)
def test_codes_stay_as_they_are_written(tmp_path, values):
    assert read(tmp_path, values) == values


def test_numbers_that_are_declared_categories_stay_as_they_are_written(tmp_path):
    assert partitioned(tmp_path, ["1,000", "1"], categorical="x") == ["1,000", "1"]


@pytest.mark.parametrize("placeholder", ["9999-12-31", "2099-01-01", "1900-01-01"])
def test_a_placeholder_date_does_not_flatten_the_others(placeholder):
    days = pd.date_range("2020-01-01", periods=900).strftime("%Y-%m-%d").tolist()
    dates = pa.array(days + [placeholder] * 1200).cast(pa.timestamp("us"))
    tally = Tally(Feature("x", "date"))
    tally.add(dates)
    encoded = encoder_from([tally]).encode(pa.record_batch({"x_x": dates}))
    assert (encoded[:900, 0].mean(), encoded[:900, 0].std()) == pytest.approx((0, 1), abs=1e-4)
    assert encoded[:, 1].tolist() == [0] * 900 + [1] * 1200
    assert abs(encoded[-1, 0]) == 3


def test_sparks_far_dates_do_not_wrap_around(tmp_path):
    dates = [datetime(9999, 12, 31), datetime(1, 1, 1)]
    pq.write_table(
        pa.table({"id": [1, 2], "x": dates}), tmp_path / "nodes.parquet", use_deprecated_int96_timestamps=True
    )
    dist_gnn.partition(tmp_path / "nodes.parquet", EDGES, tmp_path / "graph")
    assert column(tmp_path / "graph", "x_x") == dates


def test_all_columns_of_mixed_kinds_are_named_at_once(tmp_path):
    nodes = write(tmp_path / "nodes.csv", "id,zip,flat\n1,10115,1\n2,80331,2b\n3,SW1A,3\n")
    with mistake("'SW1A'", "'2b'", "--categorical flat,zip"):
        dist_gnn.partition(nodes, EDGES, tmp_path / "graph")


@pytest.mark.parametrize("key", ["4.000000000000001e+18", "1.23457E+11", "4.0E18", "9107199254740992.0"])
def test_an_id_that_a_float_has_rounded_is_refused(tmp_path, key):
    (chunk,) = Table(write(tmp_path / "edges.csv", f"src,dst\n1,{key}\n"), "the edges", {}).chunks(["dst"])
    with mistake(key, "no exact id"):
        convert(chunk, Roles({"dst": "dst"}))


@pytest.mark.parametrize("key", ['"12,000"', "12.000"])
def test_an_id_with_a_thousands_mark_is_not_the_id_before_it(tmp_path, key):
    with mistake(key.strip('"'), "unknown"):
        dist_gnn.partition(
            {"id": [1, 12, 12000]}, write(tmp_path / "edges.csv", f"src,dst\n1,{key}\n"), tmp_path / "graph"
        )


def test_a_zipped_table_is_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "edges.csv.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("edges.csv", "src,dst\n1,2\n2,3\n")
        archive.writestr("__MACOSX/._edges.csv", "\0")
    assert dist_gnn.partition(edges=tmp_path / "edges.csv.zip", out=tmp_path / "graph")["edges"] == 4


@pytest.mark.parametrize("log", ["_delta_log/0.json", ".hoodie/x", "metadata/v1.metadata.json"])
@pytest.mark.parametrize("path", ["", "data/day=1", "data/day=1/0.parquet", "**/*.parquet"])
def test_no_part_of_a_table_that_keeps_removed_rows_is_read(tmp_path, log, path):
    write(tmp_path / "table" / log, "{}")
    (tmp_path / "table/data/day=1").mkdir(parents=True)
    EDGES.to_parquet(tmp_path / "table/data/day=1/0.parquet")
    with mistake("removed rows" if path or "hoodie" in log else "Cannot read"):
        Table(tmp_path / "table" / path, "the edges", {})


@pytest.mark.parametrize(
    "keys",
    [
        {"src": {"P.id": "p"}, "dst": {"P.id": "p"}},
        {"header": "a,b,at", "src": {"a": "p"}, "dst": {"b": "p"}},
    ],
)
def test_the_ends_of_an_edge_may_share_a_name(tmp_path, keys):
    table = write(tmp_path / "knows.csv", "P.id|P.id|at\n1|2|5\n2|3|6\n")
    schema = {"nodes": {"p": None}, "edges": {"knows": keys | {"table": table, "time": "at"}}}
    assert dist_gnn.partition(schema=schema, out=tmp_path / "graph")["edges"] == 4
    assert dist_gnn.update(tmp_path / "graph", edges=write(table, "P.id|P.id|at\n1|4|7\n"))["edges"] == 6


def test_quotes_in_unquoted_tab_separated_text_are_letters(tmp_path):
    titles = ['"Go" she said', '"Heroes"', '"Half', 'The 12" mix']
    nodes = write(
        tmp_path / "nodes.tsv", "id\tx\n" + "".join(f"{n}\t{title}\n" for n, title in enumerate(titles))
    )
    dist_gnn.partition(nodes, EDGES, tmp_path / "graph", text="x")
    assert column(tmp_path / "graph", "x_x") == titles


@pytest.mark.parametrize(
    "tags", [["[1, 2]", "[2]"], [[1, 2], [2]], ["{1,2}", "2"], ["['a', 'b']", "{b}"]], ids=str
)
def test_a_link_that_holds_several_ids_makes_an_edge_for_each(tmp_path, tags):
    post = {"table": pa.table({"id": [1, 2], "tags": tags}), "links": {"tags": "tag"}}
    summary = dist_gnn.partition(schema={"nodes": {"post": post, "tag": None}}, out=tmp_path / "graph")
    assert (summary["nodes"], summary["edges"]) == (4, 6)


def test_a_warning_about_a_schemas_table_names_its_keys(tmp_path, caplog):
    users = pd.DataFrame({"id": [1, 2], "shop_id": [7, 8]})
    dist_gnn.partition(
        schema={"nodes": {"user": {"table": users}}, "edges": {"e": {"table": EDGES}}}, out=tmp_path / "graph"
    )
    assert "nodes.user.exclude" in caplog.text and "--" not in caplog.text


class TestLaterTables:
    def shop(self, folder, placed, **order):
        """Users, and their orders at these times."""
        orders = pd.DataFrame(
            {
                "id": range(len(placed)),
                "placed": placed,
                "total": 1.5,
                "buyer": np.arange(len(placed)) % 4,
                "coupon": None,
            }
        )
        orders.drop(columns="id" if order.get("id") else []).to_csv(folder / "orders.csv", index=False)
        users = pd.DataFrame(
            {"id": range(4), "age": range(4), "label": ["True", "False"] * 2, "split": "train"}
        )
        order |= {
            "table": folder / "orders.csv",
            "time": "placed",
            "links": {"buyer": "user", "coupon": "coupon"},
        }
        nodes = {"user": {"table": users}, "order": order, "coupon": None}
        dist_gnn.partition(schema={"nodes": nodes}, out=folder / "graph", dates="mdy")
        return folder / "graph"

    def test_labels_ids_and_at_spell_dates_as_the_graph_does(self, tmp_path):
        graph = self.shop(tmp_path, ["01/03/2024", "01/10/2024"])
        labels = write(
            tmp_path / "labels.csv", "id,time,label,split\n0,02/01/2024,1,train\n1,02/01/2024,0,train\n"
        )
        assert (
            time_text(
                read_labels(str(labels), TargetedGraph(StoredGraph(Location(graph)), Target(2))).times[0],
                "date",
            )
            == "2024-02-01"
        )
        train(graph, tmp_path / "run", {"labels": str(labels)})
        loaded = dist_gnn.load(tmp_path / "run")
        answers = [
            loaded.predict(ids=[0], at="2024-02-01"),
            loaded.predict(ids=[0], at="02/01/2024"),
            loaded.predict(ids=labels),
        ]
        assert all(answer.scores[0] == pytest.approx(answers[0].scores[0], abs=1e-6) for answer in answers)

    @pytest.mark.parametrize(
        ("placed", "name"), [(["2024-01-03", "2024-01-10"], "when"), ([1, 2], "timestamp")]
    )
    def test_times_under_another_name_are_not_ignored(self, tmp_path, placed, name):
        graph = self.shop(tmp_path, placed)
        table = write(tmp_path / "labels.csv", f"id,{name},label\n0,{placed[0]},1\n")
        with mistake(repr(name), "'time'"):
            train(graph, tmp_path / "run", {"labels": str(table)})
        train(graph, tmp_path / "run")
        with mistake(repr(name), "'time'"):
            predicted(tmp_path / "run", tmp_path / "out.parquet", ids=table)

    @pytest.mark.parametrize(("ours", "theirs"), [(1, 1000), (1000, 1)])
    def test_seconds_and_milliseconds_do_not_mix(self, tmp_path, ours, theirs):
        times = np.array([1_704_000_000, 1_706_000_000])
        graph = self.shop(tmp_path, times * ours)
        with mistake("do not overlap"):
            train(
                graph,
                tmp_path / "run",
                {"labels": str(write(tmp_path / "l.csv", f"id,time,label\n0,{times[0] * theirs},1\n"))},
            )
        with mistake("do not overlap"):
            dist_gnn.update(graph, nodes={"order": pd.DataFrame({"id": [0, 1], "placed": times * theirs})})
        with mistake("do not overlap"):
            nodes, edges = pd.DataFrame({"id": [1, 2], "t": times * ours}), EDGES.assign(t=times[0] * theirs)
            dist_gnn.partition(nodes, edges, tmp_path / "other", time_column="t", edge_time_column="t")

    def test_an_update_keeps_the_letter_case_of_the_classes(self, tmp_path):
        graph = self.shop(tmp_path, [1, 2])
        dist_gnn.update(
            graph, nodes=write(tmp_path / "today.csv", "id,age,label\n4,1,true\n5,1,FALSE\n6,1,0\n")
        )
        assert column(graph, "label", type_index=2) == ["True", "False"] * 3 + ["False"]

    def test_a_type_without_nodes_takes_the_kind_of_its_first_ids(self, tmp_path):
        graph = self.shop(tmp_path, [1, 2])
        train(graph, tmp_path / "run", {"model.embeddings": True})
        dist_gnn.update(
            graph,
            nodes={"order": write(tmp_path / "today.csv", "id,placed,total,buyer,coupon\n2,3,1,0,SPRING\n")},
        )
        for _ in range(2):
            assert column(graph, "id") == ["SPRING"]
            assert len(predicted(tmp_path / "run", tmp_path / "out.parquet")) == 4
            dist_gnn.update(graph, compact=True)

    def test_rows_without_ids_are_numbered_after_all_earlier_ones(self, tmp_path):
        graph = self.shop(tmp_path, [1, 2], id="@row")
        today = {"order": write(tmp_path / "today.csv", "placed,total,buyer,coupon\n3,1,0,\n4,1,1,\n")}
        train(graph, tmp_path / "run")
        asked = predicted(tmp_path / "run", tmp_path / "out.parquet", nodes=today, ids=[0])
        dist_gnn.update(graph, nodes=today)
        assert predicted(tmp_path / "run", tmp_path / "out.parquet", ids=[0]).scores[0] == pytest.approx(
            asked.scores[0], abs=1e-6
        )
        with mistake("--key"):
            dist_gnn.update(graph, nodes=today)
        with mistake("'id'"):
            dist_gnn.update(graph, remove_nodes=today)
        dist_gnn.update(graph, remove_nodes={"order": pd.DataFrame({"id": [3]})}, compact=True)
        dist_gnn.update(graph, nodes=today, key="again")
        assert column(graph, "id", type_index=1) == [0, 1, 2, 4, 5]


@pytest.mark.parametrize("values", [["13/01/2024", "01/14/2024"], ["2,5", "2.5"]])
def test_a_column_has_one_format(tmp_path, values):
    with mistake("row", "as this column's are"):
        read(tmp_path, values)


def test_a_placeholder_in_a_named_zone_is_a_date(tmp_path):
    values = [f"{day} America/New_York" for day in ("2024-01-31 09:30", "9999-12-31 23:59:59")] + [
        "9999-12-31 23:59 EST"
    ]
    assert read(tmp_path, values) == [
        datetime(2024, 1, 31, 14, 30),
        datetime(9999, 12, 31, 23, 59, 59),
        datetime.max,
    ]


def test_true_and_false_are_two_classes_in_any_letter_case(tmp_path):
    nodes = write(tmp_path / "nodes.csv", "id,label\n1,True\n2,false\n3,true\n4,False\n")
    dist_gnn.partition(nodes, EDGES, tmp_path / "graph")
    assert column(tmp_path / "graph", "label") == ["True", "False"] * 2


def test_numbered_rows_with_an_id_of_their_own_are_changed_by_their_number(tmp_path):
    graph = tmp_path / "graph"
    dist_gnn.partition({"id": [1, 2, 3], "x": [5, 6, 7]}, EDGES, graph, id_column="@row")
    dist_gnn.update(graph, nodes=[{"id": 1, "x": 8}])
    dist_gnn.update(graph, nodes=[{"@row": 1, "x": 0}, {"@row": 0, "x": 1}], remove_nodes=[{"id": 2}])
    assert (column(graph, "id"), column(graph, "x_x")) == ([0, 1, 3], [1, 0, 8])


def test_an_old_graphs_new_rows_are_read_as_its_stored_ones_were():
    content = json.loads((ROOT / "tests/formats/format-2/graph/manifest.json").read_text())
    content["node_types"][0]["roles"]["features"] = [
        {"name": "a", "kind": "date"},
        {"name": "b", "kind": "category"},
    ]
    date, category = current_manifest(content).node_types[0].roles.features
    dates = as_feature(pa.array(["4/23/61", "4/23/75 10:40", "2024-01-31"]), date).to_pylist()
    assert [value.year for value in dates] == [2061, 1975, 2024]
    assert as_feature(pa.array(["1,000", "1,500"]), category).to_pylist() == ["1", "1,500"]
