"""A graph after any series of updates is the graph partitioned afresh from the resulting tables.

test_pairs.py trains and predicts on such graphs.
"""

import pytest

import dist_gnn
from tests.support.history import KINDS, History, content


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_any_series_of_updates_equals_partitioning_afresh(kind, seed, tmp_path):
    history = History(kind, seed)
    graph = history.store(tmp_path / "graph", parts=3)
    for step in range(6):
        dist_gnn.update(graph, **history.next_update(), correct=True, compact=history.random.random() < 0.2)
        if step % 3 == 2:
            assert content(graph) == content(history.store(tmp_path / f"fresh-{step}", parts=1))
