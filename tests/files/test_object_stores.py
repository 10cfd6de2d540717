import io
import os
import signal
import time

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dist_gnn
from dist_gnn.errors import Outage
from dist_gnn.files import Location
from tests.support import graphs
from tests.support.runs import NOISILY, losses, mistake, train
from tests.support.stores import Spell, failing_proxy, gcs

pytestmark = pytest.mark.server
FIVE = graphs.five()


@pytest.mark.slow
def test_an_outage_longer_than_arrows_patience_is_waited_out(s3):
    Location(s3("waited/nodes.parquet")).write(FIVE.nodes.to_parquet())
    spell = Spell("GET", "nodes.parquet", 8)
    with failing_proxy(s3, spell) as uri:
        assert dist_gnn.partition(uri("waited/nodes.parquet"), FIVE.edges, s3("waited/graph"))["nodes"] == 5
    assert time.monotonic() > spell.end


@pytest.mark.slow
def test_a_lasting_outage_is_no_mistake_and_costs_one_restart(s3, awkward, tmp_path, monkeypatch):
    monkeypatch.setenv("DIST_GNN_RETRY_SECONDS", "0")
    Location(s3("lasting/nodes.parquet")).write(FIVE.nodes.to_parquet())
    with failing_proxy(s3, Spell("GET", "nodes", 99)) as uri, pytest.raises(Outage, match="Is the store up"):
        dist_gnn.partition(uri("lasting/nodes.parquet"), FIVE.edges, tmp_path / "graph")
    with failing_proxy(s3, Spell("PUT", "epoch-0000002", 6.5)) as uri:
        result = train(awkward.path, uri("lasting/run"), NOISILY, {"train.epochs": 2})
    assert result["restarts"] == 1
    assert result["restart_causes"][0]["cause"].startswith("Outage")
    assert_allclose(losses(result), losses(train(awkward.path, tmp_path / "calm", NOISILY))[:2])


def test_an_interrupted_upload_leaves_a_whole_object(s3):
    signals = []

    def interrupt(method, path):
        if "partNumber=1" in path and not signals:  # on a busy machine, Arrow sends a part again
            signals.append(path)
            os.kill(os.getpid(), signal.SIGINT)

    Location(s3("large")).write(b"old")
    with failing_proxy(s3, interrupt) as uri, pytest.raises(KeyboardInterrupt):
        Location(uri("large")).write(bytes(30 << 20))
    assert Location(s3("large")).info().size in (len(b"old"), 30 << 20)


def test_predictions_too_large_for_one_object_go_on_in_more(s3, trained, monkeypatch):
    monkeypatch.setattr("dist_gnn.tables.output.LARGEST_OBJECT", 1000)
    dist_gnn.predict(trained, s3("parts/labels.csv"))
    files = Location(s3("parts")).files()
    assert len(files) > 1
    rows = [pd.read_csv(io.BytesIO(Location(s3(f"parts/{name}")).read())) for name in files]
    assert sorted(pd.concat(rows).id) == list(range(3000))


def test_no_secret_is_stored_or_printed(s3, caplog):
    def keyed(name):
        return s3(f"keyed/{name}").replace("://", "://test:hunter2@")

    caplog.set_level("INFO", "dist_gnn")
    FIVE.store(keyed("graph"))
    train(keyed("graph"), keyed("run"), {"train.epochs": 1})
    dist_gnn.predict(keyed("run"), keyed("labels.parquet"))
    with pytest.raises(dist_gnn.UserError) as caught:
        dist_gnn.predict(keyed("run"), keyed("other.csv"), nodes=keyed("missing.csv"))
    assert "hunter2" not in caplog.text + str(caught.value) + str(dist_gnn.inspect(keyed("run")))
    folder = Location(s3("keyed"))
    assert [name for name in folder.files() if b"hunter2" in (folder / name).read()] == []


@pytest.mark.slow
def test_graphs_and_runs_are_replaced_and_guarded_on_gcs():
    with gcs() as (uri, fail):
        FIVE.store(uri("graph"), parts=3)
        FIVE.store(uri("graph"), parts=1, overwrite=True)
        assert len(Location(uri("graph")).files()) == 5
        train(uri("graph"), uri("run"), {"train.epochs": 2})
        assert len(train(uri("graph"), uri("run"), {"train.epochs": 1}, overwrite=True)["epochs"]) == 1
        assert not [name for name in Location(uri("run")).files() if name[0] == "." or "0000003" in name]
        fail(method="GET", word="alt=media", seconds=3)
        assert dist_gnn.predict(uri("run"), uri("taken/deep/labels.csv")) == 5
        with mistake("deep/labels.csv"):
            FIVE.store(uri("taken"), overwrite=True)


def test_a_graph_on_a_store_stays_whole_until_its_successor_is(s3, awkward, monkeypatch):
    monkeypatch.setenv("DIST_GNN_RETRY_SECONDS", "0")
    FIVE.store(s3("replaced"))
    with failing_proxy(s3, Spell("PUT", "part-00001/nodes", 99)) as uri, pytest.raises(Outage):
        awkward.store(uri("replaced"), parts=2, overwrite=True)
    assert dist_gnn.inspect(s3("replaced"))["nodes"] == 5
    awkward.store(s3("replaced"), parts=2, overwrite=True)
    assert dist_gnn.inspect(s3("replaced"))["nodes"] == 60
    assert len(Location(s3("replaced")).files()) == 7
