"""Warnings about data that will spoil a model or its scores. `inspect` and `train` both print them."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy

from dist_gnn.errors import listed
from dist_gnn.loader.examples.queries.query import model_inputs
from dist_gnn.loader.examples.queries.times import lag_warnings
from dist_gnn.loader.examples.splits import node_examples
from dist_gnn.loader.examples.strays import stray_warnings
from dist_gnn.loader.examples.target import TargetedGraph
from dist_gnn.store.manifest import Manifest
from dist_gnn.store.times import latest_time
from dist_gnn.tables.cells.outliers import Magnitudes
from dist_gnn.tables.schema.definition import Feature, Roles

MAX_CLASSES = 5000
_COMPARED_ROWS = 20_000
_LEAST_COMPARED_ROWS = 40
_WIDEST_LIST = 256
_SAMPLED_NODES = 200_000
_SAMPLED_RANGES = 4


def sampled_ranges(stored: TargetedGraph) -> list[range]:
    """All nodes of a small graph, or some ranges of a large one's, so that training starts promptly."""
    nodes = range(stored.manifest.size)
    if len(nodes) <= _SAMPLED_NODES:
        return [nodes]
    starts = nodes[:: len(nodes) // _SAMPLED_RANGES + 1]
    return [nodes[start : start + _SAMPLED_NODES // _SAMPLED_RANGES] for start in starts]


def are_classes(labels: pa.Array) -> bool:
    """Whether the labels look like classes, and not like numbers to regress on."""
    is_integer = pa.types.is_integer(labels.type)
    return not (pa.types.is_floating(labels.type) or (is_integer and len(labels.unique()) > MAX_CLASSES))


def _leaks_label(column: pd.Series, labels: pd.Series, are_classes: bool) -> bool:
    """Whether the column alone predicts the labels.

    For classes, a lookup table is fitted on half the rows and tested on the other half.
    For numbers, the correlation decides.
    """
    is_number = pd.api.types.is_numeric_dtype(column)
    if not are_classes:
        return (
            is_number
            and min(column.nunique(), labels.nunique()) > 1
            and abs(column.astype(float).corr(labels)) > 0.995
        )
    if column.nunique() > len(column) / 10 and (is_number or pd.api.types.is_datetime64_any_dtype(column)):
        column = column.rank() * min(200, len(column) // 10) // len(column)
    values = pd.factorize(column, use_na_sentinel=False)[0]
    truth = pd.factorize(labels)[0]
    votes = scipy.sparse.csr_array(
        (np.ones(len(values[::2])), (values[::2], truth[::2])), (values.max() + 1, truth.max() + 1)
    )
    if votes.max(axis=1).sum() < 0.98 * votes.sum():  # it fails even on the rows that it was fitted to
        return False
    error = 1 - (np.ravel(votes.argmax(axis=1))[values[1::2]] == truth[1::2]).mean()
    majority_error = 1 - np.bincount(truth).max() / len(truth)
    return bool(error < min(0.02, 0.1 * majority_error))


def _sampled_rows(
    stored: TargetedGraph, features: Sequence[Feature], ranges: Sequence[range]
) -> Iterator[pa.RecordBatch]:
    """An even sample of at most about `_COMPARED_ROWS` labelled rows, with the target's labels."""
    count = 0
    for nodes in ranges:
        count += sum(len(labels) - labels.null_count for _, labels, *_ in node_examples(stored, [], nodes))
    if count < _LEAST_COMPARED_ROWS:
        return
    names = [feature.stored_name for feature in features]
    for nodes in ranges:
        for rows, labels, *_ in node_examples(stored, names, nodes):
            chosen = np.flatnonzero(labels.is_valid())[:: 1 + count // _COMPARED_ROWS]
            yield rows.select(names).take(chosen).append_column("label", labels.take(chosen))


def _leaking_columns(stored: TargetedGraph, ranges: Sequence[range]) -> list[str]:
    """The names of the feature columns, or of entries of list columns, that give the label away."""
    features = [
        feature
        for feature in model_inputs(stored.manifest, stored.target.node_type, stored.target.query)
        if feature.width <= _WIDEST_LIST and feature.kind != "text" and not feature.known_at
    ]
    batches = list(_sampled_rows(stored, features, ranges)) if features else []
    if not batches or pa.types.is_list(batches[0]["label"].type):
        return []
    rows = pa.concat_batches(batches)
    has_classes = are_classes(rows["label"])
    truth = rows["label"].to_pandas()
    truth = pd.Series(pd.factorize(truth)[0]) if has_classes else truth.astype(float)
    leaking = []
    for feature in features:
        values = rows[feature.stored_name]
        is_list = feature.kind == "list"
        if is_list:
            table = np.asarray(values.flatten(), np.float32).reshape(len(values), -1)
        else:
            table = values.to_pandas()
        for place, column in pd.DataFrame(table).items():
            if _leaks_label(column, truth, has_classes):
                leaking.append(f"{feature.name}[{place}]" if is_list else feature.name)
    return leaking


def _outlier_warnings(stored: TargetedGraph, node_type: int, ranges: Sequence[range]) -> list[str]:
    features = stored.manifest.node_types[node_type].roles.inputs
    columns = [Magnitudes(feature) for feature in features if feature.kind in ("number", "list")]
    if not columns:
        return []
    names = [column.feature.stored_name for column in columns]
    for nodes in ranges:
        for rows in stored.scan("nodes", names, nodes, node_type):
            for column in columns:
                column.add(rows[column.feature.stored_name])
    return [warning for column in columns for warning in column.warnings()]


def _has_dates(roles: Roles) -> bool:
    return any(feature.kind == "date" for feature in roles.inputs)


def _untimed_events(manifest: Manifest) -> list[str]:
    """The types and relations that look like events, but have no time.

    An event links to a timed row, or has several links, or has a link and a date. The last two do not count
    if timed rows link to it, as orders do to a customer or a product.
    """
    is_timed = dict(zip(manifest.type_names, manifest.timed_types, strict=True))
    links = [relation for relation in manifest.relations if relation.is_link]
    names = []
    for table in manifest.node_types:
        linked = [link.dst for link in links if link.src == table.name]
        is_subject = any(link.dst == table.name and is_timed[link.src] for link in links)
        joins = len(linked) > 1 or (linked and _has_dates(table.roles))
        is_event = any(map(is_timed.get, linked)) or (joins and not is_subject)
        if is_event and not is_timed[table.name]:
            names.append(table.name)
    for relation in manifest.relations:
        if "time" not in relation.roles.names and _has_dates(relation.roles):
            names.append(relation.name)
    return names


def data_warnings(stored: TargetedGraph, ranges: Sequence[range], predicts_nodes: bool = True) -> list[str]:
    """All warnings about the data, judged from the nodes in `ranges`."""
    warnings = []
    for node_type in range(len(stored.manifest.node_types)):
        warnings += _outlier_warnings(stored, node_type, ranges)
    warnings += stray_warnings(stored)
    if stored.manifest.time:
        warnings += lag_warnings(stored, latest_time(stored))
    if predicts_nodes and (leaking := _leaking_columns(stored, ranges)):
        warnings.append(
            f"The column {listed(leaking)} gives the label away. "
            "Unless new nodes will have this column too, leave it out with --exclude, "
            "or `exclude` in a schema."
        )
    if stored.manifest.time and (events := _untimed_events(stored.manifest)):
        warnings.append(
            f"The rows of {listed(events)} look like events, but have no time. So every example sees all of "
            "these rows, even those from its future. Give the table a `time` in the schema. "
            "A `time` may name a link, to use the time of the linked row."
        )
    return warnings


def unlearnable_warnings(classes: Sequence[object], training_counts: Sequence[int]) -> list[str]:
    """A warning that names the classes without training examples, if there are any."""
    missing = [name for name, count in zip(classes, training_counts, strict=False) if not count]
    if not missing:
        return []
    return [f"No training example has the class {listed(missing)}, so it cannot be learned."]
