"""What a run predicts: the task that its labels ask for, and the graph with that target."""

import logging
from collections import Counter
from collections.abc import Iterator

import pyarrow as pa

from dist_gnn.config import Config
from dist_gnn.files import Location
from dist_gnn.loader.examples.target import TargetedGraph
from dist_gnn.store.graph_files import split_version
from dist_gnn.store.manifest import GRAPH_INDEX, Manifest
from dist_gnn.tables.schema.definition import TRAIN
from dist_gnn.tasks import task_type
from dist_gnn.tasks.data_checks import MAX_CLASSES
from dist_gnn.tasks.metrics import METRICS
from dist_gnn.tasks.objectives.classes import Classes
from dist_gnn.tasks.task import labelled_rows

log = logging.getLogger("dist_gnn")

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


def _asks_for_classes(config: Config) -> bool:
    train = config.train
    metric = METRICS.get(train.metric or "")
    is_class_metric = metric is not None and Classes.outcome_type in metric.outcome_types
    return bool(is_class_metric or train.class_weights or train.threshold or train.calibrate)


def _number_counts(chunks: Iterator[pa.Array]) -> Counter[float]:
    """How often each label occurs, until there are too many for classes. Empty unless they are numbers."""
    counts = Counter[float]()
    for labels in filter(len, chunks):
        is_number = pa.types.is_integer(labels.type) or pa.types.is_floating(labels.type)
        if not is_number or len(counts) > MAX_CLASSES:
            break
        values, times = labels.value_counts().flatten()
        counts.update(dict(zip(values.to_pylist(), times.to_pylist(), strict=True)))
    return counts


def _are_quantities(counts: Counter[float]) -> bool:
    """Whether the labels have fractions, or are many whole numbers with gaps, unlike the codes of classes."""
    if len(counts) > MAX_CLASSES or (len(counts) > 2 and any(value % 1 for value in counts)):
        return True
    return len(counts) > _FEW_VALUES and max(counts) - min(counts) >= len(counts) and 1 in counts.values()


def _has_same_labels(config: Config, earlier: Config) -> bool:
    """Whether two runs read their labels from the same place, in any version of the graph."""

    def place(run: Config) -> tuple[object, ...]:
        graph, _ = split_version(Location(run.graph))
        return str(graph), run.target, run.labels and str(Location(run.labels)), run.query

    return place(config) == place(earlier)


def task_by_values(config: Config, stored: TargetedGraph, source: Config | None) -> str:
    """The config's task, or its regression if the labels are quantities. `source` is `train.init_from`."""
    regression = _REGRESSIONS.get(config.task)
    if regression is None or _asks_for_classes(config):
        return config.task
    if source and source.task in (config.task, regression) and _has_same_labels(config, source):
        return source.task
    counts = _number_counts(training_labels(stored, config.task))
    if _are_quantities(counts):
        return regression
    if len(counts) > _FEW_VALUES // 2:
        log.info("The labels make %d classes. If they are counts, give task=%s.", len(counts), regression)
    return config.task
