"""Choosing what `model.windows` sums, over which lengths, and on which scales.

Only training's past is used.
"""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from dist_gnn.errors import UserError
from dist_gnn.files.scratch import Arrays
from dist_gnn.loader.examples.queries.query import duration, duration_text
from dist_gnn.loader.examples.target import TargetedGraph, View
from dist_gnn.loader.features.encoder import Encoder
from dist_gnn.loader.inputs.windows.prefix_sums import Summed, stored_ledger
from dist_gnn.loader.inputs.windows.sums import RelationWindows, Totals, stored_prefix_sums, totals
from dist_gnn.store.indexes.far_sums import near
from dist_gnn.store.indexes.node_arrays import node_hashes
from dist_gnn.store.timeline import Timeline
from dist_gnn.tables.schema.definition import DAY, TimeKind

log = logging.getLogger("dist_gnn")

_MOST_COLUMNS = 48  # of a relation
_MOST_CATEGORIES = 8
_SAMPLED_NODES = 2000
_MULTIPLES = (1, 2, 4, 10, 30)  # of the usual time between a node's neighbours
_ROUND_DAYS = np.array(
    [
        1 / 1440,
        1 / 288,
        1 / 96,
        1 / 24,
        1 / 8,
        1 / 4,
        1 / 2,
        1,
        2,
        3,
        7,
        14,
        28,
        56,
        91,
        182,
        365,
        730,
        1825,
        3650,
    ]
)


def _summed(encoder: Encoder | None, node_type: int | None) -> Iterator[Summed]:
    columns = encoder.columns if encoder else []
    numbers = [each for each in columns if each.feature.kind in ("number", "boolean")]
    yield from (Summed(feature=each.feature, node_type=node_type) for each in numbers)
    yield from (
        Summed(feature=each.feature, node_type=node_type, counts_gaps=True)
        for each in numbers
        if each.flags_gaps
    )
    for each in (each for each in columns if len(each.categories) <= _MOST_CATEGORIES):
        yield from (
            Summed(feature=each.feature, node_type=node_type, category=name) for name in each.categories
        )


def _sampled_times(stored: TargetedGraph, ledger: Arrays, until: float) -> dict[int, np.ndarray]:
    """The distinct times of some nodes' edges. A hash of their keys picks the nodes."""
    firsts = ledger["indptr"][:-1]
    rows = np.flatnonzero(ledger["times"][firsts] <= until)
    rows = rows[node_hashes(stored)[ledger["nodes"][rows]].argsort(kind="stable")[:_SAMPLED_NODES]]
    found = {
        int(ledger["nodes"][row]): ledger["times"][firsts[row] : ledger["indptr"][row + 1]] for row in rows
    }
    timeline = Timeline.of(stored.manifest.time, [np.concatenate([np.empty(0), *found.values()])])
    found = {node: np.unique(own[timeline.are_usual(own) & (own <= until)]) for node, own in found.items()}
    return {node: times for node, times in found.items() if len(times)}


def _auto_lengths(times: Collection[np.ndarray], kind: TimeKind | None) -> list[float]:
    gaps = [np.ptp(own) / (len(own) - 1) for own in times if len(own) > 1]
    if not gaps:
        return []
    span = max(own[-1] for own in times) - min(own[0] for own in times)
    lengths = np.minimum(np.median(gaps) * np.array(_MULTIPLES), span)
    if kind == "date":
        nearest = np.abs(np.log(lengths[:, None] / DAY / _ROUND_DAYS)).argmin(1)
        return sorted(set((DAY * _ROUND_DAYS[nearest]).round().tolist()))
    return sorted({float(f"{length:.1g}") for length in lengths})


def _large(values: np.ndarray) -> float:
    """A size that few of the values exceed, so that no outlier sets it."""
    sizes = np.abs(values[np.abs(values) > 1e-9 * np.abs(near(values)).max(initial=0)])
    return float(np.quantile(sizes, 0.9)) if len(sizes) else 1.0


def _with_scales(own: RelationWindows, found: Totals) -> RelationWindows:
    means = (
        [column[~np.isnan(column)] for column in found.means.reshape(-1, len(own.columns)).T]
        if own.columns
        else []
    )
    centres = [float(np.median(column)) if len(column) else 0.0 for column in means]
    return own.model_copy(
        update={
            "scales": [
                list(map(_large, window[: 1 + len(own.columns)])) for window in found.sums.transpose(1, 2, 0)
            ],
            "centres": centres,
            "spreads": [
                _large(np.append(column - centre, 0).round(9)) / 1.5
                for column, centre in zip(means, centres, strict=True)
            ],
        }
    )


def fitted_windows(
    given: bool | str | Sequence[str],
    stored: TargetedGraph,
    view: View,
    encoders: Sequence[Encoder],
    edge_encoder: Callable[[int], Encoder],
) -> list[RelationWindows]:
    """`given` is `model.windows`. A row's own link gets none, as it leads to only one node."""
    manifest = stored.manifest
    if not given or view.until is None:
        if given and given != "auto":
            raise UserError(f"model.windows needs times, and {stored.location} has none. Leave it out.")
        return []
    until, view = view.until, replace(view, until=None)
    lengths = (
        sorted({duration(each, manifest.time, "model.windows") for each in given})
        if isinstance(given, list)
        else []
    )
    found = []
    for of, edge_type in enumerate(manifest.edge_types):
        relation = manifest.relations[edge_type.relation]
        if not manifest.is_timed(edge_type.relation) or (relation.is_link and edge_type.is_reversed):
            continue
        columns = list(_summed(encoders[edge_type.src], edge_type.src))
        columns = [
            Summed(),
            *_summed(edge_encoder(edge_type.relation) if relation.roles.features else None, None),
            *columns,
        ]
        times = _sampled_times(stored, stored_ledger(stored, view, of, columns[:_MOST_COLUMNS], None), until)
        are_several = [
            each.src for each in manifest.relations if each.is_link and each.dst == relation.dst
        ].count(relation.src) > 1
        title = relation.src if relation.is_link and not are_several else relation.name
        own = RelationWindows(
            edge_type=of,
            node_type=edge_type.dst,
            title=title + " (reversed)" * (edge_type.is_reversed and edge_type.src == edge_type.dst),
            lengths=lengths or _auto_lengths(times.values(), manifest.time),
            columns=columns[:_MOST_COLUMNS],
        )
        if own.lengths:
            at = np.array([each[len(each) // 2] for each in times.values()])
            found.append(
                _with_scales(
                    own, totals(own, [stored_prefix_sums(stored, view, own)], np.array(list(times)), at, at)
                )
            )
            texts = ", ".join(duration_text(length, manifest.time) for length in own.lengths)
            log.info(
                "Each %s has windows of %s over %s.", manifest.type_names[own.node_type], texts, own.title
            )
    return found
