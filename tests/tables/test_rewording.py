"""Messages are put in the terms of a schema or a request, but users' values stay as written."""

import pandas as pd
import pytest

import dist_gnn
from dist_gnn.errors import shown
from tests.support.runs import mistake
from tests.support.service import in_process

CELLS = ["--text", "it's --nodes. Or --id-column.", "\"'\\ or --edge-header", "a. --top --exclude " * 9]


@pytest.mark.parametrize("cell", CELLS)
def test_an_error_about_a_schemas_table_quotes_the_cell(cell, tmp_path):
    rows = pd.DataFrame({"id": [*range(20), cell], "size": [*range(20), cell], "boss": 0})
    rows.to_csv(tmp_path / "u.csv", index=False)
    schema = {"nodes": {"u": {"table": tmp_path / "u.csv", "links": {"boss": "u"}}}}
    with mistake(f"(id {shown(cell)})", f"holds {shown(cell)}", "nodes.u.categorical size"):
        dist_gnn.partition(schema=schema, out=tmp_path / "graph")


def test_an_error_about_a_request_quotes_the_cell(trained):
    client = in_process(trained)
    for cell in CELLS:
        assert shown(cell) in str(*client.post("/predict", json={"ids": [cell]}).json().values())
