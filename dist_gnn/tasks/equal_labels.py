"""Refusing a split whose labels are all equal."""

from typing import NamedTuple

import numpy as np

from dist_gnn.errors import UserError, shown
from dist_gnn.loader.examples.target import TargetedGraph
from dist_gnn.store.times import first_and_last
from dist_gnn.tables.cells.times import time_text
from dist_gnn.tables.schema.definition import SPLITS
from dist_gnn.tasks.task import Task, labelled_rows

_TINY_SPLIT = 10  # in a split with fewer examples than this, all labels may be equal by chance


class _EqualLabels(NamedTuple):
    label: object
    examples: int
    times: tuple[float, ...]  # the first and the last; empty if the examples have no times


def _equal_labels(task: type[Task], stored: TargetedGraph) -> dict[str, _EqualLabels]:
    """The splits whose labels are all equal, by name. Reading stops once every split's labels vary."""
    equal = dict[str, _EqualLabels]()
    undecided = dict(enumerate(SPLITS))
    for chunk in task.unit.stored_examples(stored, range(stored.manifest.size)):
        for code, name in list(undecided.items()):
            rows = labelled_rows(chunk, [code])
            if not len(rows):
                continue
            labels = chunk.labels.take(rows)
            so_far = equal.pop(name, _EqualLabels(labels[0].as_py(), 0, ()))
            if labels[0].as_py() != so_far.label or not labels[1:].equals(labels[:-1]):
                del undecided[code]
                continue
            times = np.empty(0) if chunk.examples.times is None else chunk.examples.times.numpy()[rows]
            first, last = first_and_last([np.array(so_far.times), times])
            extremes = (first, last) if first <= last else ()
            equal[name] = _EqualLabels(so_far.label, so_far.examples + len(rows), extremes)
        if not undecided:
            break
    return {name: equal[name] for name in SPLITS if name in equal}


def equal_label_warnings(task: type[Task], stored: TargetedGraph) -> list[str]:
    """Refuses a split whose labels are all equal. If the split is tiny, it only gets a warning."""
    if not (task.takes_labels or task.trains_on in ("edges", "graphs")):
        return []
    warnings = []
    for name, (label, count, times) in _equal_labels(task, stored).items():
        problem = f"All {count:,} examples of the split {name!r} have the label {shown(label)}"
        remedy = "Check the labels and the `split` column."
        if times:
            first, last = (time_text(time, stored.manifest.time) for time in times)
            problem += f", from {first} to {last}"
            remedy = (
                "Check whether rows are missing from those times, or move the splits with train.split_times."
            )
        if stored.target.query:
            remedy += " Or check the query's comparisons and windows."
        problem += f", so they can {'teach' if name == 'train' else 'score'} no model. {remedy}"
        if count >= _TINY_SPLIT:
            raise UserError(problem)
        if count > 1:
            warnings.append(problem)
    return warnings
