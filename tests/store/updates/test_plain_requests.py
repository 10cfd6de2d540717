"""A request to a graph without times pays nothing for the graphs that have them."""

import sys
from pathlib import Path

import pandas as pd

from dist_gnn.files import Location
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.updates.delta import Delta, ReadFeatures, row_reader


def test_a_plain_delta_runs_no_code_for_times_or_revisions(five):
    stored = StoredGraph(Location(five.path))
    nodes = pd.DataFrame({"id": ["f", "g"], "features": [[1.0, 2.0, 3.0]] * 2})
    edges = pd.DataFrame({"src": ["f", "g", "f"], "dst": ["a", "f", "a"]})
    entered = set()
    sys.setprofile(lambda frame, *_: entered.add(frame.f_code.co_filename))
    try:
        reader = row_reader(stored)
        delta = Delta(stored, read=ReadFeatures([], [["x_features"]]))
        delta.add([(0, reader.nodes(0, nodes))], [(0, reader.edges(0, edges))])
        delta.resolve()
    finally:
        sys.setprofile(None)
    assert len(delta.changes[0].after) == 4
    files = {Path(name).name for name in entered if "dist_gnn/store/" in name}
    assert "delta_edges.py" in files
    assert not files & {"delta_revisions.py", "history.py", "as_of.py", "times.py", "time_spread.py"}
