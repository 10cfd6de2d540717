"""Warnings about data that will spoil a model or its scores. `inspect` and `train` both print them."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from dist_gnn.errors import UserError, listed, shown
from dist_gnn.loader.examples.queries.query import model_inputs
from dist_gnn.loader.examples.queries.times import lag_warnings
from dist_gnn.loader.examples.splits import node_examples
from dist_gnn.loader.examples.strays import stray_warnings
from dist_gnn.loader.examples.target import TargetedGraph
from dist_gnn.store.manifest import Manifest
from dist_gnn.store.times import first_and_last, latest_time
from dist_gnn.tables.cells.outliers import Magnitudes
from dist_gnn.tables.cells.times import time_text
from dist_gnn.tables.schema.definition import SPLITS, Feature, Roles
from dist_gnn.tasks.objectives.classes import MAX_CLASSES
from dist_gnn.tasks.task import Task

_COMPARED_ROWS = 20_000
_WIDEST_LIST = 256
_SAMPLED_NODES = 200_000
_SAMPLED_RUNS = 4
_TINY_SPLIT = 10  # fewer labels may be equal by chance


def sampled_ranges(stored: TargetedGraph) -> list[range]:
    """All nodes of a small graph, or some runs of a large one's, so that training starts promptly."""
    nodes = range(stored.manifest.size)
    if len(nodes) <= _SAMPLED_NODES:
        return [nodes]
    return [
        nodes[start : start + _SAMPLED_NODES // _SAMPLED_RUNS]
        for start in nodes[:: len(nodes) // _SAMPLED_RUNS + 1]
    ]


def are_classes(labels: pa.Array) -> bool:
    is_integer = pa.types.is_integer(labels.type)
    return not (pa.types.is_floating(labels.type) or (is_integer and len(labels.unique()) > MAX_CLASSES))


def _leaks_label(column: pd.Series, labels: pd.Series, are_classes: bool) -> bool:
    """Whether the column alone predicts the labels. A lookup table is fitted and tested on half the rows."""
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


def _labelled_rows(
    stored: TargetedGraph, features: Sequence[Feature], runs: Sequence[range]
) -> Iterator[pa.RecordBatch]:
    """An even sample of at most about `_COMPARED_ROWS` labelled rows, with the target's labels."""
    count = sum(
        len(labels) - labels.null_count for run in runs for _, labels, *_ in node_examples(stored, [], run)
    )
    names = [feature.stored_name for feature in features]
    for run in runs if count >= 40 else ():
        for rows, labels, *_ in node_examples(stored, names, run):
            chosen = np.flatnonzero(labels.is_valid())[:: 1 + count // _COMPARED_ROWS]
            yield rows.select(names).take(chosen).append_column("label", labels.take(chosen))


def _leaking_columns(stored: TargetedGraph, runs: Sequence[range]) -> list[str]:
    features = [
        each
        for each in model_inputs(stored.manifest, stored.target.node_type, stored.target.query)
        if each.width <= _WIDEST_LIST and each.kind != "text" and not each.known_at
    ]
    batches = list(_labelled_rows(stored, features, runs)) if features else []
    if not batches or pa.types.is_list(batches[0]["label"].type):
        return []
    rows = pa.concat_batches(batches)
    has_classes = are_classes(rows["label"])
    truth = rows["label"].to_pandas()
    truth = pd.Series(pd.factorize(truth)[0]) if has_classes else truth.astype(float)
    found = []
    for feature in features:
        values = rows[feature.stored_name]
        is_list = feature.kind == "list"
        table = (
            np.asarray(values.flatten(), np.float32).reshape(len(values), -1)
            if is_list
            else values.to_pandas()
        )
        for place, column in pd.DataFrame(table).items():
            if _leaks_label(column, truth, has_classes):
                found.append(f"{feature.name}[{place}]" if is_list else feature.name)
    return found


def _outliers(stored: TargetedGraph, node_type: int, runs: Sequence[range]) -> list[str]:
    features = stored.manifest.node_types[node_type].roles.inputs
    columns = [Magnitudes(each) for each in features if each.kind in ("number", "list")]
    for run in runs if columns else ():
        for rows in stored.scan("nodes", [column.feature.stored_name for column in columns], run, node_type):
            for column in columns:
                column.add(rows[column.feature.stored_name])
    return [warning for column in columns for warning in column.warnings()]


def _has_dates(roles: Roles) -> bool:
    return any(feature.kind == "date" for feature in roles.inputs)


def _untimed_events(manifest: Manifest) -> list[str]:
    """The types and relations that look like events, but have no time.

    An event links to a timed row, or has several links, or has a link and a date.
    """
    is_timed = dict(zip(manifest.type_names, manifest.timed_types, strict=True))
    found = []
    for own in manifest.node_types:
        links = [each.dst for each in manifest.relations if each.is_link and each.src == own.name]
        is_event = len(links) > 1 or any(map(is_timed.get, links)) or (links and _has_dates(own.roles))
        found += [own.name] if is_event and not is_timed[own.name] else []
    untimed = [each for each in manifest.relations if "time" not in each.roles.names]
    return found + [each.name for each in untimed if _has_dates(each.roles)]


def data_warnings(stored: TargetedGraph, runs: Sequence[range], predicts_nodes: bool = True) -> list[str]:
    """All warnings about the data, judged from the nodes in `runs`."""
    warnings = [each for of in range(len(stored.manifest.node_types)) for each in _outliers(stored, of, runs)]
    warnings += stray_warnings(stored)
    warnings += lag_warnings(stored, latest_time(stored)) if stored.manifest.time else []
    if predicts_nodes and (leaking := _leaking_columns(stored, runs)):
        warnings.append(
            f"The column {listed(leaking)} gives the label away. "
            "Unless new nodes will have it too, leave it out with --exclude, or `exclude` in a schema."
        )
    if stored.manifest.time and (events := _untimed_events(stored.manifest)):
        warnings.append(
            f"The rows of {listed(events)} look like events, but have no time. So every example sees all of "
            "them, later ones too. Give them a `time` in the schema; it may name a link."
        )
    return warnings


def _equal_labels(
    task: type[Task], stored: TargetedGraph
) -> dict[str, tuple[object, int, tuple[float, float]]]:
    """For each split whose labels are all equal: that label, their number, and their first and last time."""
    found = dict[str, tuple[object, int, tuple[float, float]]]()
    undecided = dict(enumerate(SPLITS))
    for batch in task.unit.stored(stored, range(stored.manifest.size)):
        for code, name in list(undecided.items()):
            rows = np.flatnonzero((batch.splits == code) & np.asarray(batch.labels.is_valid()))
            if not len(rows):
                continue
            labels = batch.labels.take(rows)
            label, count, span = found.pop(name, (labels[0].as_py(), 0, (np.inf, -np.inf)))
            if labels[0].as_py() != label or not labels[1:].equals(labels[:-1]):
                del undecided[code]
                continue
            times = np.empty(0) if batch.examples.times is None else batch.examples.times.numpy()[rows]
            found[name] = (
                label,
                count + len(rows),
                first_and_last([np.array(span if span[0] <= span[1] else ()), times]),
            )
        if not undecided:
            break
    return {name: found[name] for name in SPLITS if name in found}


def equal_label_warnings(task: type[Task], stored: TargetedGraph) -> list[str]:
    """Refuses a split that can neither teach nor score a model. A tiny one only gets a warning."""
    if not (task.takes_labels or task.trains_on in ("edges", "graphs")):
        return []
    warnings = []
    for name, (label, count, (first, last)) in _equal_labels(task, stored).items():
        problem = f"All {count:,} examples of the split {name!r} have the label {shown(label)}"
        remedy = "Check the labels and the `split` column."
        if first <= last:
            problem += ", from {} to {}".format(
                *(time_text(each, stored.manifest.time) for each in (first, last))
            )
            remedy = (
                "Check whether rows are missing from those times, or move the splits with train.split_times."
            )
        remedy += " Or check the query's comparisons and windows." * bool(stored.target.query)
        problem += f", so they can {'teach' if name == 'train' else 'score'} no model. {remedy}"
        if count >= _TINY_SPLIT:
            raise UserError(problem)
        warnings += [problem] * (count > 1)
    return warnings


def unlearnable_warnings(classes: Sequence[object], training_counts: Sequence[int]) -> list[str]:
    missing = [name for name, count in zip(classes, training_counts, strict=False) if not count]
    return [f"No training example has the class {listed(missing)}, so it cannot be learned."] * bool(missing)
