"""Choosing what `model.windows` sums, over which lengths, and on which scales.

Only the edges up to the `until` of the training view are used, so that no held-out data leaks in.
"""

import logging
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from dist_gnn.errors import UserError
from dist_gnn.files.arrays import Arrays
from dist_gnn.loader.examples.queries.query import duration, duration_text
from dist_gnn.loader.examples.target import TargetedGraph
from dist_gnn.loader.features.encoder import Encoder
from dist_gnn.loader.features.quantiles import bin_edges
from dist_gnn.loader.inputs.input import TrainingData
from dist_gnn.loader.inputs.windows.prefix_sums import mapped_prefix_sums
from dist_gnn.loader.inputs.windows.sums import RelationWindows, Totals, stored_prefix_sums, totals
from dist_gnn.loader.inputs.windows.terms import Summed
from dist_gnn.store.indexes.far_sums import near
from dist_gnn.store.indexes.node_arrays import node_hashes
from dist_gnn.store.manifest import Manifest
from dist_gnn.store.time_spread import TimeSpread
from dist_gnn.tables.schema.definition import DAY, EdgeType, LinkPath, TimeKind

log = logging.getLogger("dist_gnn")

_MOST_COLUMNS = 48  # the most columns that are summed over one edge type
_MOST_CATEGORIES = 8
_SAMPLED_NODES = 2000
_MULTIPLES = (1, 2, 4, 10, 30)  # automatic lengths, as multiples of the usual time between a node's edges
_ROUND_MINUTES = (1, 5, 15, 60, 180, 360, 720)
_ROUND_WHOLE_DAYS = (1, 2, 3, 7, 14, 28, 56, 91, 182, 365, 730, 1825, 3650)
_ROUND_DAYS = np.append(np.array(_ROUND_MINUTES) / 1440, _ROUND_WHOLE_DAYS)


def _summed(encoder: Encoder, node_type: int | None) -> Iterator[Summed]:
    """What can be summed of an encoder's columns: numbers, their nulls, and each of a few categories."""
    numbers = [column for column in encoder.columns if column.feature.kind in ("number", "boolean")]
    for column in numbers:
        yield Summed(feature=column.feature, node_type=node_type)
    for column in numbers:
        if column.flags_gaps:
            yield Summed(feature=column.feature, node_type=node_type, counts_gaps=True)
    for column in encoder.columns:
        if len(column.categories) <= _MOST_CATEGORIES:
            for category in column.categories:
                yield Summed(feature=column.feature, node_type=node_type, category=category)


def _sampled_times(stored: TargetedGraph, prefix_sums: Arrays, until: float) -> dict[int, np.ndarray]:
    """For a sample of nodes: the distinct times of their edges. A hash of the keys picks the nodes."""
    nodes, indptr, times = prefix_sums["nodes"], prefix_sums["indptr"], prefix_sums["times"]
    rows = np.flatnonzero(times[indptr[:-1]] <= until)
    rows = rows[node_hashes(stored)[nodes[rows]].argsort(kind="stable")[:_SAMPLED_NODES]]
    all_times = {int(nodes[row]): times[indptr[row] : indptr[row + 1]] for row in rows}
    spread = TimeSpread.from_times(stored.manifest.time, [np.concatenate([np.empty(0), *all_times.values()])])
    sampled = {}
    for node, node_times in all_times.items():
        usual_times = node_times[spread.are_usual(node_times) & (node_times <= until)]
        if len(usual_times):
            sampled[node] = np.unique(usual_times)
    return sampled


def _auto_lengths(times_by_node: Collection[np.ndarray], kind: TimeKind | None) -> list[float]:
    """Round multiples of the usual time between a node's edges."""
    intervals = [np.ptp(times) / (len(times) - 1) for times in times_by_node if len(times) > 1]
    if not intervals:
        return []
    longest = max(times[-1] for times in times_by_node) - min(times[0] for times in times_by_node)
    lengths = np.minimum(np.median(intervals) * np.array(_MULTIPLES), longest)
    if kind == "date":
        nearest = np.abs(np.log(lengths[:, None] / DAY / _ROUND_DAYS)).argmin(1)
        return sorted(set((DAY * _ROUND_DAYS[nearest]).round().tolist()))
    return sorted({float(f"{length:.1g}") for length in lengths})


def _robust_scale(values: np.ndarray) -> float:
    """The 90th percentile of the nonzero absolute values. Unlike the maximum, it ignores outliers."""
    sizes = np.abs(values[np.abs(values) > 1e-9 * np.abs(near(values)).max(initial=0)])
    return float(np.quantile(sizes, 0.9)) if len(sizes) else 1.0


def _with_scales(windows: RelationWindows, sample: Totals) -> RelationWindows:
    """The windows, with the scales that bring a sample's totals near 1."""
    scales = [
        [_robust_scale(sums) for sums in window[: 1 + len(windows.columns)]]
        for window in sample.sums.transpose(1, 2, 0)
    ]
    centres, spreads = [], []
    for means in sample.means.reshape(-1, len(windows.columns)).T:
        means = means[~np.isnan(means)]
        centres.append(float(np.median(means)) if len(means) else 0.0)
        spreads.append(_robust_scale(np.append(means - centres[-1], 0).round(9)) / 1.5)
    return windows.model_copy(update={"scales": scales, "centres": centres, "spreads": spreads})


def _spread_times(times_by_node: Collection[np.ndarray], pause: float, until: float) -> np.ndarray:
    """A time for each node, spread evenly from its first edge to a `pause` after its last."""
    firsts, lasts = np.array([times[[0, -1]] for times in times_by_node]).reshape(-1, 2).T
    return firsts + np.linspace(0, 1, len(firsts)) * (np.minimum(lasts + pause, until) - firsts)


def _title(manifest: Manifest, edge_type: EdgeType) -> str:
    """What to call the neighbours along an edge type: by their table if that is clear, or by the relation."""
    relation = manifest.relations[edge_type.relation]
    links = [(other.src, other.dst) for other in manifest.relations if other.is_link]
    is_only_link = relation.is_link and links.count((relation.src, relation.dst)) == 1
    title = relation.src if is_only_link else relation.name
    return f"{title} (reversed)" if edge_type.is_reversed and edge_type.src == edge_type.dst else title


def _relation_windows(
    data: TrainingData, number: int, lengths: list[float], through: int | None = None
) -> RelationWindows | None:
    """The windows over the edge type of this number, which may go on `through` a second link.

    None if `lengths` is empty and no lengths can be chosen automatically.
    """
    stored, manifest = data.stored, data.stored.manifest
    edge_type = manifest.edge_types[number]
    columns = [Summed()]
    if manifest.relations[edge_type.relation].roles.features:
        columns += _summed(data.fit_edge_encoder(edge_type.relation), None)
    columns += _summed(data.encoders[edge_type.src], edge_type.src)
    columns = columns[:_MOST_COLUMNS]
    # The prefix sums cover all times, so that training can use the same files. Only the past is read here.
    until, view = data.view.until, replace(data.view, until=None)
    assert until is not None
    times = _sampled_times(stored, mapped_prefix_sums(stored, view, number, columns, None, through), until)
    lengths = lengths or _auto_lengths(times.values(), manifest.time)
    if not lengths:
        return None
    title, node_type = _title(manifest, edge_type), edge_type.dst
    if through is not None:
        title, node_type = (
            manifest.path_name(LinkPath(edge_type.relation, through)),
            manifest.ends(through)[1],
        )
    windows = RelationWindows(
        edge_type=number,
        node_type=node_type,
        through=through,
        title=title,
        lengths=lengths,
        columns=columns,
        gives_latest=True,
    )
    at = np.array([node_times[len(node_times) // 2] for node_times in times.values()])
    sample_at = partial(totals, windows, [stored_prefix_sums(stored, view, windows)], np.array(list(times)))
    windows = _with_scales(windows, sample_at(at, at))
    if bins := data.config.number_bins:
        at = _spread_times(times.values(), lengths[0], until)
        inputs = windows.scaled(sample_at(at, at)).T
        windows.bins = {
            place: edges for place, column in enumerate(inputs) if (edges := bin_edges(column, bins))
        }
    texts = ", ".join(duration_text(length, manifest.time) for length in lengths)
    log.info("The nodes of %s have windows of %s over %s.", manifest.type_names[node_type], texts, title)
    return windows


def _event_paths(manifest: Manifest, target: int) -> Iterator[LinkPath]:
    """The paths by which timed rows, such as order lines, reach the target only through another table."""
    for path in manifest.link_paths(target):
        start, middle = manifest.ends(path.first)
        is_linked = any(manifest.ends(link)[1] == target for link in manifest.links(start))
        if manifest.timed_types[start] and not is_linked and target not in (start, middle):
            yield path


def fitted_windows(data: TrainingData) -> list[RelationWindows]:
    """The windows that `model.windows` asks for, over each edge type that has times."""
    setting, manifest = data.config.windows, data.stored.manifest
    if not setting or data.view.until is None:
        if setting and setting != "auto":
            raise UserError(
                f"model.windows needs times, and {data.stored.location} has none. Leave model.windows out."
            )
        return []
    lengths = []
    if isinstance(setting, list):
        lengths = sorted({duration(text, manifest.time, "model.windows") for text in setting})
    fitted = []
    for number, edge_type in enumerate(manifest.edge_types):
        leads_to_one_node = manifest.relations[edge_type.relation].is_link and edge_type.is_reversed
        if leads_to_one_node or not manifest.is_timed(edge_type.relation):
            continue
        if windows := _relation_windows(data, number, lengths):
            fitted.append(windows)
    for path in _event_paths(manifest, data.stored.target.node_type):
        number = manifest.metagraph.edge_types_of(path.first)[0]
        if windows := _relation_windows(data, number, lengths, path.second):
            fitted.append(windows)
    return fitted
