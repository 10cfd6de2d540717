"""Joining the examples of several parts."""

from dataclasses import replace

import numpy as np
import torch

from dist_gnn.loader.examples.examples import Examples


def test_a_part_without_examples_joins_those_with_features():
    nothing = Examples.from_columns(np.empty(0))
    edges = replace(Examples.from_columns(np.arange(3), np.arange(3)), features=torch.ones(3, 2))
    assert Examples.join([nothing, edges, nothing]).features.equal(edges.features)
    assert len(Examples.join([nothing, edges[:0]])) == 0
