"""Seeded properties of reading, on random tables."""

import random
import re
from itertools import pairwise

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest

import dist_gnn
from dist_gnn.tables.source import Table

AWKWARD = ["x", "é", ",", ";", '"', "'", " ", "\n", "#", "\\", "|"]


def random_rows(chance, count=30, letters=AWKWARD):
    def word():
        return "w" + "".join(chance.choices(letters, k=chance.randrange(4))) + "w"

    def sometimes(value):
        return value if chance.random() < 0.85 else None

    kinds = ['say "so", then', *(word() for _ in range(3))]
    return [
        {
            "id": f"{word()}{row}",
            "size": sometimes(round(chance.uniform(-2000, 2000), 3)),
            "day": sometimes(f"2024-{chance.randint(1, 12):02d}-{chance.randint(1, 28):02d}"),
            "kind": kinds[row % 4],
            "label": sometimes(chance.choice(kinds)),
        }
        for row in range(count)
    ]


def as_spark_writes(rows, path):
    def cell(value):
        text = "" if value is None else str(value)
        return '"' + re.sub(r'(["\\])', r"\\\1", text) + '"' if re.search('[",\n]', text) else text

    path.write_text("".join(",".join(map(cell, row)) + "\n" for row in [rows[0], *map(dict.values, rows)]))


WRITERS = [
    lambda rows, path: pd.DataFrame(rows).to_csv(path, index=False),
    lambda rows, path: pd.DataFrame(rows).to_csv(path, index=False, sep="\t"),
    lambda rows, path: pyarrow.csv.write_csv(pa.Table.from_pylist(rows), path),
    lambda rows, path: pd.DataFrame(rows).to_parquet(path),
    as_spark_writes,
]


@pytest.mark.parametrize("seed", range(4))
def test_any_writer_order_and_cut_into_files_give_one_graph(tmp_path, seed):
    chance = random.Random(seed)
    nodes = random_rows(chance)
    edges = [{"src": chance.choice(nodes)["id"], "dst": chance.choice(nodes)["id"]} for _ in range(60)]
    expected = dist_gnn.partition(pd.DataFrame(nodes), pd.DataFrame(edges), tmp_path / "graph")["fingerprint"]
    for number, write in enumerate(WRITERS):
        folders = [tmp_path / f"{name}-{number}" for name in ("nodes", "edges")]
        for folder, rows in zip(folders, (nodes, edges), strict=True):
            folder.mkdir()
            chance.shuffle(rows)
            cuts = sorted(chance.sample(range(1, len(rows)), chance.randrange(4)))
            for start, stop in pairwise([0, *cuts, len(rows)]):
                write(rows[start:stop], folder / f"part-{start}")
        assert dist_gnn.partition(*folders, tmp_path / f"graph-{number}")["fingerprint"] == expected, number


def cells(path):
    table = Table(path, "node", {"id": ""})
    return [row for chunk in table.chunks(table.columns) for row in pa.table(chunk.columns).to_pylist()]


@pytest.mark.parametrize("write", [WRITERS[0], WRITERS[2], as_spark_writes], ids=["pandas", "arrow", "spark"])
def test_an_edit_to_one_line_is_an_error_or_changes_only_its_row(tmp_path, write):
    chance, path, outcomes = random.Random(0), tmp_path / "nodes.csv", set()
    write(random_rows(chance, 12, [letter for letter in AWKWARD if letter != "\n"]), path)
    lines, before = path.read_text().splitlines(), cells(path)
    for _ in range(300):
        row = chance.randrange(len(before))
        line, at = lines[row + 1], chance.randrange(len(lines[row + 1]) + 1)
        edited = line[:at] + chance.choice(["", '"', ",", "\\", "#", "7"]) + line[at + chance.randrange(2) :]
        path.write_text("\n".join([*lines[: row + 1], edited, *lines[row + 2 :]]) + "\n")
        try:
            after = cells(path)
        except dist_gnn.UserError:
            outcomes.add("error")
            continue
        outcomes.add("read")
        assert after[:row] + after[row + 1 :] == before[:row] + before[row + 1 :], edited
    assert outcomes == {"error", "read"}
