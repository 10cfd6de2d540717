import io

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dist_gnn
from dist_gnn.files import Location
from tests.support import graphs
from tests.support.runs import NOISILY, crashing_after, losses, mistake, train

pytestmark = pytest.mark.server


def test_tables_graphs_runs_and_predictions_live_on_s3(s3, tmp_path):
    tables = graphs.awkward()
    tables = graphs.Tables(tables.nodes, tables.edges.drop(columns="features")).store(
        tmp_path / "graph", parts=2
    )
    Location(s3("export/nodes/part-0.parquet")).write(tables.nodes.to_parquet())
    for place, rows in enumerate([tables.edges[:9], tables.edges[9:]]):
        Location(s3(f"export/edges {place}.csv")).write(rows.to_csv(index=False).encode())
    facts = dist_gnn.partition(s3("export/nodes"), s3("export/edges*.csv"), s3("graph"), parts=2)
    assert dist_gnn.inspect(s3("graph")) == dist_gnn.inspect(tables.path)
    assert facts["fingerprint"] == dist_gnn.inspect(tables.path)["fingerprint"]
    with mistake("--overwrite"):
        dist_gnn.partition(tables.nodes, tables.edges, s3("graph"))
    with crashing_after(6):
        train(s3("graph"), s3("run"), NOISILY)
    result = train(s3("graph"), s3("run"), NOISILY)
    assert result["restarts"] == 1
    assert_allclose(losses(result), losses(train(tables.path, tmp_path / "run", NOISILY)))
    dist_gnn.predict(s3("run"), s3("labels.parquet"))
    assert set(pd.read_parquet(io.BytesIO(Location(s3("labels.parquet")).read())).id) == set(tables.nodes.id)
    assert len(train(s3("graph"), s3("run"), {"train.epochs": 1}, overwrite=True)["epochs"]) == 1
