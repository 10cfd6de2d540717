"""Showing a query's examples to the user: the table that `dist-gnn labels` writes, and their summary."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import UserError
from dist_gnn.loader.examples.queries.examples import CHUNK_EXAMPLES
from dist_gnn.loader.examples.queries.literals import check_literals
from dist_gnn.loader.examples.queries.query import Query
from dist_gnn.loader.examples.queries.splits import given_labels
from dist_gnn.loader.examples.strays import stray_warnings
from dist_gnn.loader.examples.target import QueryLabels, TargetedGraph
from dist_gnn.store.indexes.keys import key_reader
from dist_gnn.store.reader import split_names
from dist_gnn.store.sorted_arrays import NONE
from dist_gnn.tables.cells.times import time_column, time_text
from dist_gnn.tables.cells.values import decoded
from dist_gnn.tables.schema.definition import NO_SPLIT, SPLITS, TimeKind

log = logging.getLogger("dist_gnn")

_SHOWN_CLASSES = 20


def _labelled(stored: TargetedGraph) -> Iterator[pa.RecordBatch]:
    """The examples that have a split, with `node`, `time`, `label` and `split`."""
    given = given_labels(stored)
    assert given
    for start in range(0, len(given.nodes), CHUNK_EXAMPLES):
        chunk = slice(start, start + CHUNK_EXAMPLES)
        columns = {"node": given.nodes[chunk]}
        if given.times is not None:
            columns["time"] = given.times[chunk]
        columns |= {"label": decoded(given.labels[chunk]), "split": given.splits[chunk]}
        yield pa.record_batch(columns).filter(given.splits[chunk] != NO_SPLIT)


def label_tables(stored: TargetedGraph) -> Iterator[pa.Table]:
    """What `dist-gnn labels` writes."""
    keys = key_reader(stored, stored.target.node_type)
    asked, query, kind = stored.target.labels, stored.target.query, stored.manifest.time
    assert query
    check_literals(stored, query)
    for warning in stray_warnings(stored):
        log.warning("%s", warning)
    has_splits = not (isinstance(asked, QueryLabels) and asked.at)
    are_whole = kind == "number" and not any(
        (rows["time"].to_numpy() % 1).any() for rows in _labelled(stored) if "time" in rows.schema.names
    )
    for rows in _labelled(stored):
        columns = {"id": keys(rows["node"])}
        if "time" in rows.schema.names:
            columns["time"] = (
                rows["time"].cast(pa.int64()) if are_whole else time_column(rows["time"].to_numpy(), kind)
            )
        columns["label"] = rows["label"]
        if query.listed:
            offsets = np.append(0, rows["label"].value_lengths().to_numpy().cumsum()).astype(np.int32)
            listed = key_reader(stored, query.listed.node_type or 0)(rows["label"].flatten())
            columns["label"] = pa.ListArray.from_arrays(offsets, listed)
        if has_splits:
            columns["split"] = split_names(rows["split"].to_numpy())
        yield pa.table(columns)


@dataclass
class _SplitSummary:
    """Collects the counts of one split's examples."""

    query: Query
    examples: int = 0
    classes: Counter[Any] = field(default_factory=Counter)
    total: float = 0.0  # the sum of the labels, or in a ranking the sum of the lists' lengths
    times: np.ndarray = field(default_factory=lambda: NONE)

    def add(self, rows: pa.RecordBatch) -> None:
        self.examples += len(rows)
        labels = rows["label"]
        if self.query.task == "node_classification":
            self.classes.update({row["values"]: row["counts"] for row in labels.value_counts().to_pylist()})
        else:
            self.total += (labels.value_lengths() if self.query.ranking else labels).to_numpy().sum()
        if "time" in rows.schema.names:
            self.times = np.union1d(self.times, rows["time"])

    def described(self, kind: TimeKind | None) -> dict[str, Any]:
        row: dict[str, Any] = {"examples": self.examples}
        if len(self.times):
            row["times"] = len(self.times)
            row["first"] = time_text(self.times[0], kind)
            row["last"] = time_text(self.times[-1], kind)
        if not self.classes:
            return row | {"mean": self.total / self.examples}
        shares = {}
        for label in sorted(self.classes)[:_SHOWN_CLASSES]:
            name = str(label).lower() if self.query.is_condition else label
            shares[name] = self.classes[label] / self.examples
        return row | {"shares": shares}


def describe_labels(stored: TargetedGraph) -> dict[str, Any]:
    """The task, and for each split: its size, its times, and each class's share or the labels' mean."""
    query, asked = stored.target.query, stored.target.labels
    assert query and isinstance(asked, QueryLabels)
    summaries = [_SplitSummary(query) for _ in SPLITS]
    for rows in _labelled(stored):
        for split, summary in enumerate(summaries):
            summary.add(rows.filter(pc.equal(rows["split"], split)))
    examples = [
        {"split": "all" if asked.at else name} | summary.described(stored.manifest.time)
        for name, summary in zip(SPLITS, summaries, strict=True)
        if summary.examples
    ]
    return {"task": query.task, "target": stored.target_type.name, "examples": examples}


def _split_line(row: dict[str, Any], task: str) -> str:
    """One of the `examples` of `describe_labels`, as a line for the log."""
    line = f"  {row['split']:<5} {row['examples']:>9,} examples"
    if "times" in row:
        line += f" at {row['times']:,} time(s) from {row['first']} to {row['last']}"
    if "shares" in row:
        labels = ", ".join(f"{share:.1%} {name}" for name, share in row["shares"].items())
    elif task == "ranking":
        labels = f"{row['mean']:.4g} destinations on average"
    else:
        labels = f"{row['mean']:.4g} on average"
    return f"{line}: {labels}"


def log_labels(stored: TargetedGraph) -> None:
    """Say what was understood, and refuse examples that nothing can be learned from."""
    assert stored.target.query
    check_literals(stored, stored.target.query)
    summary = describe_labels(stored)
    lines = [f"The query is {summary['task'].replace('_', ' ')} on {summary['target']}."]
    lines += [_split_line(row, summary["task"]) for row in summary["examples"]]
    log.info("\n".join(lines))
    training = next((row for row in summary["examples"] if row["split"] == "train"), None)
    if training is None:
        raise UserError(
            "The query has too few times for training, validation and a test. "
            "Shorten its window, or set train.split_times."
        )
    if len(training.get("shares", ())) == 1:
        raise UserError(
            f"Every training example has the label {next(iter(training['shares']))}. "
            "Check the query's comparisons and windows."
        )
