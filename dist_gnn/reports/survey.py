"""What a pass over a graph's nodes and edges shows, and what in it will hurt training."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from dist_gnn.columns import NO_SPLIT, SPLITS, TRAIN, VAL
from dist_gnn.errors import listed
from dist_gnn.reports.times import describe_times
from dist_gnn.store.manifest import GRAPH_INDEX
from dist_gnn.store.reader import StoredGraph, split_codes
from dist_gnn.store.splits import labelled_nodes, node_examples
from dist_gnn.store.target import Target
from dist_gnn.tables.outliers import Magnitudes
from dist_gnn.tasks.time_splits import with_time_splits

_MAX_CLASSES = 5000
_SAMPLE = 20_000
_WIDEST_LIST = 256


def node_labels(stored: StoredGraph) -> tuple[np.ndarray, list[Any] | None]:
    """Each node's place among the classes and those classes, or its number and None. NaN for no label."""
    values = np.full(stored.manifest.nodes, np.nan)
    found = [(rows["node"].to_numpy(), labels) for rows, labels, _ in labelled_nodes(stored, [])]
    if not found or pa.types.is_list(found[0][1].type):
        return values, None
    nodes = np.concatenate([own for own, _ in found])
    labels = pa.concat_arrays([own for _, own in found])
    if pa.types.is_floating(labels.type) or (
        pa.types.is_integer(labels.type) and len(labels.unique()) > _MAX_CLASSES
    ):
        values[nodes] = labels.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        return values, None
    encoded = labels.dictionary_encode()
    values[nodes] = encoded.indices.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return values, encoded.dictionary.to_pylist()


def with_labelled_target(stored: StoredGraph) -> StoredGraph:
    """Of several types that have labels, the first is described."""
    have_labels = ["label" in each.roles.names for each in stored.manifest.node_types]
    return with_time_splits(stored.targeting(Target(int(np.argmax(have_labels)))), "nodes")


def _gives_away(column: pd.Series, labels: pd.Series, are_classes: bool) -> bool:
    """Whether a table of this column's values, made on half the rows, tells the other half's labels."""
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
    votes = sparse.csr_array(
        (np.ones(len(values[::2])), (values[::2], truth[::2])), (values.max() + 1, truth.max() + 1)
    )
    if votes.max(axis=1).sum() < 0.98 * votes.sum():  # not even on its own half
        return False
    right = (np.ravel(votes.argmax(axis=1))[values[1::2]] == truth[1::2]).mean()
    return bool(1 - right < min(0.02, 0.1 * (1 - np.bincount(truth).max() / len(truth))))


def _telling_columns(stored: StoredGraph, labels: np.ndarray, are_classes: bool) -> list[str]:
    features = [feature for feature in stored.target_type.roles.features if feature.width <= _WIDEST_LIST]
    features = [feature for feature in features if feature.kind != "text"]
    labelled = np.flatnonzero(~np.isnan(labels))
    if len(labelled) < 40 or not features:
        return []
    chosen = np.zeros(len(labels), bool)
    chosen[labelled[:: 1 + len(labelled) // _SAMPLE]] = True
    batches = stored.scan("nodes", [feature.stored_name for feature in features], of=stored.target.node_type)
    rows = pa.Table.from_batches(b.filter(chosen[b["node"].to_numpy()]) for b in batches)
    truth = pd.Series(labels[chosen])
    found = []
    for feature in features:
        values = rows[feature.stored_name].combine_chunks()
        table = (
            np.asarray(values.flatten(), np.float32).reshape(len(values), -1)
            if feature.kind == "list"
            else values.to_pandas()
        )
        for place, column in pd.DataFrame(table).items():
            if _gives_away(column, truth, are_classes):
                found.append(f"{feature.name}[{place}]" if feature.kind == "list" else feature.name)
    return found


def _outliers(stored: StoredGraph, node_type: int) -> list[str]:
    features = stored.manifest.node_types[node_type].roles.features
    columns = [Magnitudes(each) for each in features if each.kind in ("number", "list")]
    for rows in stored.scan("nodes", [column.feature.stored_name for column in columns], of=node_type):
        for column in columns:
            column.add(rows[column.feature.stored_name])
    return [warning for column in columns for warning in column.warnings()]


def survey(stored: StoredGraph) -> dict[str, Any]:
    labels, classes = node_labels(stored)
    splits = np.full(len(labels), NO_SPLIT, np.int8)
    for rows, _, own, _ in node_examples(stored, []):
        splits[rows["node"].to_numpy()] = own
    degrees = np.zeros(len(labels), np.int64)
    touched = np.zeros(len(labels), bool)
    alike = compared = visible = 0
    edge_types = range(len(stored.manifest.edge_types))
    for rows in (rows for of in edge_types for rows in stored.scan("edges", ["src"], of=of)):
        sources = rows["src"].to_numpy()
        destinations = rows["dst"].to_numpy()
        np.add.at(degrees, destinations, 1)
        touched[sources] = touched[destinations] = True
        difference = labels[sources] - labels[destinations]
        alike += int((difference == 0).sum())
        compared += int(np.isfinite(difference).sum())
        visible += int(((splits[sources] < VAL) & (splits[destinations] < VAL)).sum())
    facts: dict[str, Any] = {
        "degrees": {
            "mean": float(degrees.mean()),
            "median": int(np.median(degrees)),
            "max": int(degrees.max()),
        },
        "isolated_nodes": int((~touched).sum()),
        "homophily": alike / compared if classes and compared else None,
        "inductive_edges": visible,
        "splits": {name: int((splits == code).sum()) for code, name in enumerate(SPLITS)},
    }
    if GRAPH_INDEX in stored.manifest.base.files:
        codes = split_codes(stored.graphs()["split"])
        facts["graphs"] = {"all": len(codes)} | {
            name: int((codes == code).sum()) for code, name in enumerate(SPLITS)
        }
    warnings = [each for of in range(len(stored.manifest.node_types)) for each in _outliers(stored, of)]
    if len(stored.manifest.node_types) > 1 and "label" in stored.target_type.roles.names:
        facts["labelled_type"] = stored.target_type.name
    if classes and len(classes) <= _MAX_CLASSES:
        counts = [
            np.bincount(labels[(splits == code) & ~np.isnan(labels)].astype(int), minlength=len(classes))
            for code in range(len(SPLITS))
        ]
        order = sorted(range(len(classes)), key=classes.__getitem__)
        facts["per_class"] = [
            {"class": classes[c]} | {name: int(counts[s][c]) for s, name in enumerate(SPLITS)} for c in order
        ]
        if missing := [classes[c] for c in order if not counts[TRAIN][c]]:
            warnings.append(f"No training node has the class {listed(missing)}, so it cannot be learned.")
    if telling := _telling_columns(stored, labels, classes is not None):
        warnings.append(
            f"The column {listed(telling)} gives the label away. "
            "Unless new nodes will have it too, --exclude it."
        )
    if stored.manifest.time:
        del facts["inductive_edges"]
        facts["times"], leaks = describe_times(stored)
        warnings += leaks
    elif visible < 0.1 * stored.manifest.edges:
        warnings.append(
            f"Inductive training sees only {visible:,} of {stored.manifest.edges:,} edges. "
            "Hold out fewer nodes, or set train.inductive=false."
        )
    return facts | {"warnings": warnings}
