import pytest
import torch

from dist_gnn.loader.examples.target import View
from dist_gnn.loader.sources import FEATURES
from tests.support.batches import opened


def test_features_come_from_the_table_of_their_type(shop):
    with opened(shop, {"target": "user"}) as (_, hosted, _, nodes):
        graph = hosted.graph(View())
        rows = graph.inputs(FEATURES, nodes)
        for node_type, table in enumerate(rows.tables):
            assert torch.equal(graph.features(node_type, nodes[rows.types == node_type]), table)
        with pytest.raises(AssertionError, match="use `features`"):
            graph.values(FEATURES, nodes)
