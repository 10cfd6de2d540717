"""Dates as numbers, JSON's habits and blobs give the values that they stand for."""

import gzip
import json
import uuid

import duckdb
import pandas as pd
import pyarrow as pa
import pytest

import dist_gnn
from tests.support import stored
from tests.support.runs import mistake

DAYS = ["1999-12-31", "2024-01-31", "2024-02-29"]
SECONDS = [946598400, 1706659200, 1709164800]


def nodes_of(folder, table, order=None, **keys):
    """The stored rows of a table whose column `to` links to other rows of it."""
    row = {"table": table, "links": {"to": "row"}} | keys
    dist_gnn.partition(schema={"nodes": {"row": row}}, out=folder / "graph", dates=order)
    return stored.nodes(folder / "graph").sort_index()


def times_of(folder, cells, **options):
    rows = pd.DataFrame({"id": range(len(cells)), "at": cells, "to": 0})
    return list(pd.to_datetime(nodes_of(folder, rows, time="at", **options).time, unit="us"))


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        ([19991231, 20240131, 20240229], {}),
        ([19991231.0, 20240131.0, 20240229.0], {}),
        (["19991231", "20240131", "20240229"], {}),
        (["19991231.0", "20240131.0", "20240229.0"], {}),  # as pandas saves a column that has gaps
        ([991231, 240131, 240229], {"order": "ymd"}),
        (["1999-12-31", "1706659200", "2024-02-29"], {}),
        ([f"{day} 01:00:00 +0100 CET m=+0.25" for day in DAYS], {}),
    ],
)
def test_a_time_is_read_as_the_date_that_it_stands_for(cells, options, tmp_path):
    assert times_of(tmp_path, cells, **options) == list(pd.to_datetime(DAYS))


def test_times_in_two_units_are_refused(tmp_path):
    with mistake("different units", "`dates`"):
        times_of(tmp_path, [SECONDS[1], 1000 * SECONDS[2]])


@pytest.mark.parametrize(
    "cells",
    [
        SECONDS,
        [1000 * SECONDS[0], 10**6 * SECONDS[1], 10**9 * SECONDS[2]],
        [2451543.5, 2460340.5, 2460369.5],  # SQLite's Julian days
    ],
)
def test_numbers_that_a_schema_calls_dates_are_dates_in_any_unit(cells, tmp_path):
    assert times_of(tmp_path, cells, dates=["at"]) == list(pd.to_datetime(DAYS))


ROWS = [{"id": 1, "size": "1.5", "to": [2, 3]}, {"id": 2, "size": 2, "to": [3]}, {"id": 3, "size": "N/A"}]
LINES = "\n".join(map(json.dumps, ROWS))


@pytest.mark.parametrize(
    "files",
    [
        {"rows.json": json.dumps(ROWS, indent=2).encode()},
        {"rows.json": json.dumps(ROWS).encode("utf-8-sig")},
        {"rows.json.gz": gzip.compress(json.dumps(ROWS).encode())},
        {"rows.json": LINES.encode()},
        {"rows.json": LINES.replace('"id": 1', '"id": {"$numberLong": "1"}').encode()},
        {"rows.jsonl": LINES.replace("[2, 3]", '"[2 3]"').replace("[3]", '"[3]"').encode()},
        {f"{number}.jsonl": json.dumps(row).encode() for number, row in enumerate(ROWS)},
    ],
    ids=["array", "with a BOM", "gzip", "lines", "MongoDB", "NumPy's lists", "a key in some files"],
)
def test_json_gives_the_same_rows_however_it_was_saved(files, tmp_path):
    (tmp_path / "rows").mkdir()
    for name, content in files.items():
        (tmp_path / "rows" / name).write_bytes(content)
    found = nodes_of(tmp_path, tmp_path / "rows")
    assert list(found.index) == [1, 2, 3]
    assert found.x_size.dropna().to_dict() == {1: 1.5, 2: 2}
    assert {tuple(sorted(pair)) for pair in stored.edges(tmp_path / "graph")} == {(1, 2), (1, 3), (2, 3)}


def test_a_mistake_in_a_json_array_is_named_by_its_line(tmp_path):
    (tmp_path / "rows.json").write_text('[\n{"id": 1, "to": 2},\n{"id": 2 "to": 1}\n]')
    with mistake("rows.json, line 3", "delimiter"):
        nodes_of(tmp_path, tmp_path / "rows.json")


def test_keys_that_are_blobs_become_text_and_stay_distinct(tmp_path):
    key = uuid.UUID("123e4567-e89b-12d3-a456-426614174000")
    keys = {key.bytes: str(key), "é".encode(): "é", b"\xff\x00": "ff00"}
    rows = pa.table({"id": list(keys), "to": [key.bytes, None, b"\xff\x00"]})
    assert set(nodes_of(tmp_path, rows).index) == set(keys.values())


def test_an_interval_is_a_number_of_seconds(tmp_path):
    sql = "FROM (VALUES (1, INTERVAL 90 MINUTE, 2), (2, INTERVAL '1 month 2 days', 1)) t(id, wait, \"to\")"
    found = nodes_of(tmp_path, duckdb.sql(sql).to_arrow_table())
    assert list(found.x_wait) == [5400, 32 * 86_400]
