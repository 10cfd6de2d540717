"""What a run predicts: the task that its labels ask for, and the graph with that target."""

from collections import Counter
from collections.abc import Iterator

import pyarrow as pa

from dist_gnn.config import Config
from dist_gnn.loader.examples.target import TargetedGraph
from dist_gnn.store.manifest import GRAPH_INDEX, Manifest
from dist_gnn.tables.schema.definition import TRAIN
from dist_gnn.tasks import task_type
from dist_gnn.tasks.objectives.classes import MAX_CLASSES
from dist_gnn.tasks.task import labelled_rows

_FEW_VALUES = 20
_REGRESSIONS = {"node_classification": "node_regression", "graph_classification": "graph_regression"}


def training_labels(stored: TargetedGraph, task: str) -> Iterator[pa.Array]:
    for chunk in task_type(task).unit.stored_examples(stored, range(stored.manifest.size)):
        yield chunk.labels.take(labelled_rows(chunk, [TRAIN]))


def task_by_place(config: Config, graph: Manifest) -> str:
    """The task for the table that has the labels, were they classes."""
    labelled = [table.name for table in graph.tables if "label" in table.roles.names]
    if config.labels or config.target in graph.type_names:
        return "node_classification"
    if config.target in [relation.name for relation in graph.relations]:
        return "edge_classification" if config.target in labelled else "link_prediction"
    if any(name in graph.type_names for name in labelled):
        return "node_classification"
    if GRAPH_INDEX in graph.base.files:
        return "graph_classification"
    return "edge_classification" if labelled else "node_classification"


def _are_quantities(chunks: Iterator[pa.Array]) -> bool:
    """Whether the labels have fractions, or are many whole numbers with gaps, unlike the codes of classes."""
    counts = Counter[float]()
    for labels in chunks:
        if not len(labels):
            continue
        if not (pa.types.is_integer(labels.type) or pa.types.is_floating(labels.type)):
            return False
        values, times = labels.value_counts().flatten()
        counts.update(dict(zip(values.to_pylist(), times.to_pylist(), strict=True)))
        if len(counts) > MAX_CLASSES:
            return True
    if len(counts) > 2 and any(value % 1 for value in counts):
        return True
    return len(counts) > _FEW_VALUES and max(counts) - min(counts) >= len(counts) and 1 in counts.values()


def task_by_values(stored: TargetedGraph, task: str) -> str:
    """This task, or its regression if the training labels are quantities."""
    is_regression = task in _REGRESSIONS and _are_quantities(training_labels(stored, task))
    return _REGRESSIONS[task] if is_regression else task
