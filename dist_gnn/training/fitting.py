"""Fitting the feature encoder to the rows that training may see."""

from collections.abc import Callable
from functools import partial

import numpy as np

from dist_gnn.columns import Feature
from dist_gnn.pool import Pool, Threads
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.splits import hidden_nodes
from dist_gnn.store.view import View
from dist_gnn.tables.encoder import Encoder, Tally

TASK_VALUES = 1 << 26  # about a second's work


def _tally(stored: StoredGraph, features: list[Feature], share: tuple[range, np.ndarray]) -> list[Tally]:
    nodes, bits = share
    visible = np.unpackbits(bits) == 0
    tallies = [Tally(feature) for feature in features]
    for rows in stored.scan("nodes", [feature.stored_name for feature in features], nodes):
        rows = rows.filter(visible[rows["node"].to_numpy() - nodes.start])
        for tally in tallies:
            tally.add(rows[tally.feature.stored_name])
    return tallies


def fit_encoder(stored: StoredGraph, view: View, workers: Callable[[], Pool]) -> Encoder:
    """`workers` is called only if there is work for several. The result does not depend on them."""
    tallies = [Tally(feature) for feature in stored.manifest.node_roles.features]
    if needy := [tally for tally in tallies if not tally.feature.as_is]:
        features = [tally.feature for tally in needy]
        hidden = hidden_nodes(stored, view)
        step = max(1, TASK_VALUES // sum(feature.width for feature in features))
        runs = [range(len(hidden))[start : start + step] for start in range(0, len(hidden), step)]
        shares = [(run, np.packbits(hidden[run.start : run.stop])) for run in runs]
        pool = workers() if len(shares) > 1 else Threads(1)
        for found in pool.map(partial(_tally, stored, features), shares):
            for tally, its_share in zip(needy, found, strict=True):
                tally.absorb(its_share)
    return Encoder.of(tallies)
