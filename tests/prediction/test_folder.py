"""Predictions into a folder."""

import json

import pandas as pd
import pyarrow as pa
from numpy.testing import assert_allclose

import dist_gnn
from dist_gnn.files import Location
from dist_gnn.tables import prediction_folder as output_folder
from tests.support.runs import matrix, mistake, predicted


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def test_all_workers_write_each_row_once_in_place_of_an_earlier_prediction(trained, on_machines, tmp_path):
    out = tmp_path / "out"
    lone = predicted(trained, tmp_path / "lone.parquet")
    for layout in [(2, 1), (1, 1)]:
        with on_machines(*layout):
            assert dist_gnn.predict(trained, f"{out}/") == 3000
        shared = pd.read_parquet(out)
        assert list(shared.id) == list(lone.id)
        assert_allclose(matrix(shared, lone.id), matrix(lone, lone.id), atol=1e-5)
        success = json.loads((out / "_SUCCESS").read_text())
        assert list(success["files"].values()) == [3000 // sum(layout)] * sum(layout)
        assert set(contents(out)) == {"_SUCCESS", *success["files"]}


def test_a_workers_rows_go_on_in_more_files(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(output_folder, "FILE_BYTES", 1)
    dist_gnn.predict(trained, tmp_path)
    assert len(contents(tmp_path)) == 4
    assert sorted(pd.read_parquet(tmp_path).id) == list(range(3000))


def test_a_mistake_leaves_the_folder_as_it_was(trained, tmp_path):
    dist_gnn.predict(trained, tmp_path, ids=pd.DataFrame({"id": [1, 2]}))
    before = contents(tmp_path)
    with mistake("is not in the graph"):
        dist_gnn.predict(trained, tmp_path, ids=pd.DataFrame({"id": [-1]}))
    with mistake("also an input"):
        dist_gnn.predict(trained, tmp_path, ids=tmp_path)
    with mistake("is a file"):
        dist_gnn.predict(trained, f"{tmp_path}/_SUCCESS/")
    (tmp_path / "part-0.parquet").write_bytes(b"mine")
    with mistake("other files", "part-0.parquet"):
        dist_gnn.predict(trained, tmp_path)
    assert contents(tmp_path) == before | {"part-0.parquet": b"mine"}


def test_a_prediction_that_was_taken_over_stops_and_leaves_nothing(trained, tmp_path):
    folder = output_folder.PredictionFolder(Location(tmp_path / "out"))
    with mistake("taken over"), folder.claimed(output_folder.keep_if_whole) as slow:
        files = output_folder.write_share(slow, 7, [pa.table({"id": [-1]})], {}, tmp_path)
        dist_gnn.predict(trained, f"{tmp_path}/out/")
        (tmp_path / "out" / next(iter(files))).write_bytes(b"an upload that lands late")
        output_folder.finish(slow, files)
    assert sorted(pd.read_parquet(tmp_path / "out").id) == list(range(3000))
    assert json.loads((tmp_path / "out/_SUCCESS").read_text())["rows"] == 3000


def test_a_folder_of_an_earlier_release_or_one_that_was_emptied_is_filled_anew(trained, tmp_path):
    pd.DataFrame({"id": [-1]}).to_parquet(tmp_path / "predictions-00003-00000.parquet")
    (tmp_path / "_SUCCESS").write_text("{}")
    for _ in range(2):
        dist_gnn.predict(trained, tmp_path)
        assert sorted(pd.read_parquet(tmp_path).id) == list(range(3000))
        for name in contents(tmp_path):
            (tmp_path / name).unlink()
