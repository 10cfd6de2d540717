"""A query's examples: their times, labels and splits.

Each machine computes them from the stored graph into its scratch folder, and maps them from there.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import UserError
from dist_gnn.store.history import later_rows
from dist_gnn.store.key_index import key_reader
from dist_gnn.store.node_arrays import mapped_arrays, node_times
from dist_gnn.store.query_values import EVENTUALLY, RowsAt, pass_where, scan_events
from dist_gnn.store.reader import StoredGraph, split_codes, split_names
from dist_gnn.store.scratch import Arrays, digest
from dist_gnn.store.sorted_arrays import NONE
from dist_gnn.store.target import GivenLabels, QueryLabels, Target
from dist_gnn.store.times import end_of_today, first_and_last, latest_among, latest_time, time_span
from dist_gnn.tables.masks import hashed_splits
from dist_gnn.tables.query import Query, QueryColumn, duration
from dist_gnn.tables.query_parser import parse_query
from dist_gnn.tables.schema import NO_SPLIT, NO_TIME, SPLITS, TEST
from dist_gnn.tables.times import one_time, time_column, time_text
from dist_gnn.tables.values import decoded, is_list, is_number, is_text

log = logging.getLogger("dist_gnn")

_CELLS = 1 << 18  # entities × times, at once
_MOST_TIMES = 100_000
_MOST_CLASSES = 5000
_HELD_OUT_SHARE = 0.2  # for validation, and for the test


def read_query(text: str, stored: StoredGraph) -> Query:
    def label_kind(of: int) -> str:
        labels = pa.nulls(0, stored.schema("nodes", of).field("label").type)
        kinds = {"list": is_list(labels), "number": is_number(labels), "category": is_text(labels)}
        return next((kind for kind, fits in kinds.items() if fits), "boolean")

    return stored.remembered(("query", text), lambda: parse_query(text, stored.manifest, label_kind))


def asking(
    stored: StoredGraph,
    text: str,
    every: str | None = None,
    split_times: Sequence[Any] | None = None,
    at: Sequence[Any] | None = None,
) -> StoredGraph:
    """The graph with this query's examples as its labels. The other arguments are as the user gave them."""
    manifest = stored.manifest
    query = read_query(text, stored)
    if not query.horizon and (every is not None or at is not None):
        raise UserError(
            "A column is predicted at each row's own time, so it takes neither --at nor train.every."
        )
    bounds = split_times and tuple(one_time(each, manifest, "train.split_times") for each in split_times)
    if bounds and (len(bounds) != 2 or bounds[0] > bounds[1] or not _has_times(stored, query)):
        raise UserError(
            "train.split_times needs examples with times, and two times: the first val and the first test."
        )
    times = None if at is None else tuple(sorted({one_time(each, manifest, "--at") for each in at}))
    if times and times[-1] + query.horizon > (latest := latest_time(stored)):
        raise UserError(
            f"The window at {time_text(times[-1], manifest.time)} has not closed: the graph ends at "
            f"{time_text(latest, manifest.time)}. "
            f"Ask for {time_text(latest - query.horizon, manifest.time)} or earlier."
        )
    spacing = None if every is None else duration(every, manifest.time, "train.every")
    labels = QueryLabels(query.text, spacing, times, (bounds[0], bounds[1]) if bounds else None)
    return stored.targeting(Target(query.entity, query.relation, labels=labels, query=query))


def _has_times(stored: StoredGraph, query: Query) -> bool:
    return bool(query.horizon) or stored.manifest.timed_types[query.entity]


def example_times(stored: StoredGraph, query: Query, every: float | None) -> np.ndarray:
    """Back from the last time whose window is complete.

    A table that ends before the graph does sets that time.
    """
    kind = stored.manifest.time
    first, last = np.inf, np.inf
    for events in {each.events for each in query.aggregates}:
        ends = [
            (first_and_last([times])[0], latest_among([times], end_of_today(kind)))
            for rows in scan_events(stored, events, range(stored.manifest.size))
            for times in [rows["at"].to_numpy()]
        ]
        first = min([first, *(start for start, _ in ends)])
        last = min(last, latest_among([np.array([stop for _, stop in ends])], end_of_today(kind)))
    every = every or query.horizon - min(each.start for each in query.aggregates)
    if last - query.horizon < first:
        raise UserError("The rows that the query counts span less than its window. Shorten the window.")
    count = int((last - query.horizon - first) / every) + 1
    if count > _MOST_TIMES:
        raise UserError(
            f"From {time_text(first, kind)} on, there would be examples at {count:,} times, and the limit is "
            f"{_MOST_TIMES:,}. Space them out with train.every."
        )
    return last - query.horizon - every * np.arange(count)[::-1]


def _classes(stored: StoredGraph, query: Query) -> pa.Array | None:
    """The values of a predicted category."""
    field = query.target
    if not isinstance(field, QueryColumn) or field.is_numeric:
        return None
    found = set[str]()
    later = later_rows(stored, query.entity, [field.name]) if field.name != "label" else ()
    for rows in chain(stored.scan("nodes", [field.name], of=query.entity), later):
        found.update(rows[field.name].unique().drop_null().to_pylist())
        if len(found) > _MOST_CLASSES:
            raise UserError(
                f"The predicted column has over {_MOST_CLASSES:,} values. Compare it with one instead."
            )
    return pa.array(sorted(found), pa.string())


def _class_numbers(classes: Sequence[str], column: pa.Array) -> np.ndarray:
    return (
        pc.index_in(column, pa.array(classes, pa.string())).cast(pa.float64()).to_numpy(zero_copy_only=False)
    )


def _of_windows(stored: StoredGraph, query: Query, grid: np.ndarray) -> Iterator[Arrays]:
    step = max(1, _CELLS // len(grid))
    for rows in stored.scan("nodes", [], of=query.entity):
        for start in range(0, len(rows), step):
            entities = rows["node"].to_numpy()[start : start + step]
            nodes, times = entities.repeat(len(grid)), np.tile(grid, len(entities))
            exist = node_times(stored)[nodes] <= times
            nodes, times = nodes[exist], times[exist]
            passes = pass_where(stored, query, nodes, times)
            nodes, times = nodes[passes], times[passes]
            found = {"nodes": nodes, "times": times, "closes": times + query.horizon}
            if query.ranking:  # a value is the size of a list, and an empty list is no example
                sizes, listed = RowsAt(stored, nodes, times).lists(query.ranking)
                yield found | {"values": np.where(sizes, sizes, np.nan), "listed": listed}
            else:
                yield found | {"values": RowsAt(stored, nodes, times).value(query.target)}


def _of_columns(stored: StoredGraph, query: Query, classes: pa.Array | None) -> Iterator[Arrays]:
    """An example whose label is known by its own time would see it, and is left out."""
    is_timed = stored.manifest.timed_types[query.entity]
    has_splits = "split" in stored.target_type.roles.names
    for rows in stored.scan("nodes", ["id", "split"], of=query.entity):
        nodes = rows["node"].to_numpy()
        final = RowsAt(stored, nodes, np.full(len(nodes), EVENTUALLY))
        times = node_times(stored)[nodes] if is_timed else final.times
        if classes is None:
            values = final.value(query.target)
        else:
            values = final.column(query.fields[0], partial(_class_numbers, classes.to_pylist()))
        closes = times
        for field in (each for each in query.fields if each.known_at and is_timed):
            guard = QueryColumn(str(field.known_at), "time", query.entity)
            closes = np.fmax(closes, final.column(guard))
            values[RowsAt(stored, nodes, times).column(guard) <= times] = np.nan
        values[(times == NO_TIME) | ~pass_where(stored, query, nodes, times)] = np.nan
        found = {"nodes": nodes, "times": times, "closes": closes, "values": values}
        if has_splits:
            found["splits"] = split_codes(rows["split"])
        elif not is_timed:
            found["splits"] = hashed_splits(rows["id"].cast(pa.string()), rows["id"])
        yield found


def _pieces(arrays: Arrays) -> Iterator[Arrays]:
    for start in range(0, len(arrays["nodes"]), _CELLS):
        yield {name: values[start : start + _CELLS] for name, values in arrays.items()}


def _default_bounds(examples: Arrays, horizon: float) -> tuple[float, float]:
    """The first times of val and test. Of the examples that the gaps leave, each gets about a fifth."""
    found = [np.unique(piece["times"], return_counts=True) for piece in _pieces(examples)]
    times, places = np.unique(np.concatenate([own for own, _ in found]), return_inverse=True)
    before = np.append(0, np.bincount(places, np.concatenate([counts for _, counts in found])).cumsum())

    def stop_before(first: int) -> int:
        """The end of the examples whose windows close by the time at `first`."""
        return min(first, int((times + horizon).searchsorted(times[first], side="right")))

    def start_of(stop: int, count: float) -> int:
        return max(0, min(stop - 1, int(np.abs(before - (before[stop] - count)).argmin())))

    kept = before[-1]
    for _ in range(5):
        test = start_of(len(times), _HELD_OUT_SHARE * kept)
        val = start_of(stop_before(test), _HELD_OUT_SHARE * kept)
        kept = (
            kept
            + before[-1]
            - before[test]
            + before[stop_before(test)]
            - before[val]
            + before[stop_before(val)]
        ) / 2
    return float(times[val]), float(times[test])


def _examples(stored: StoredGraph, query: Query, asked: QueryLabels) -> tuple[Arrays, pa.Array | None]:
    classes = stored.remembered(("classes", query.text), lambda: _classes(stored, query))
    dtype = bool if query.is_condition else np.float64 if classes is None else np.int32

    def pieces(stored: StoredGraph) -> Iterator[Arrays]:
        yield {"nodes": NONE}
        if query.horizon:
            found = _of_windows(
                stored, query, np.array(asked.at) if asked.at else example_times(stored, query, asked.every)
            )
        else:
            found = _of_columns(stored, query, classes)
        for piece in found:
            is_example = ~np.isnan(piece["values"])
            piece |= {name: values[is_example] for name, values in piece.items() if name != "listed"}
            yield piece | {"values": piece["values"].astype(dtype)}

    today = (
        end_of_today(stored.manifest.time)
        if query.horizon and time_span(stored)[1] > latest_time(stored)
        else None
    )
    examples = mapped_arrays(stored, f"examples-{digest(query, asked.every, asked.at, today)}", pieces)
    if not len(examples["nodes"]):
        cause = " A row whose label is known by its own time is none." * any(
            each.known_at for each in query.fields
        )
        raise UserError(
            "The query has no examples: "
            f"no {stored.target_type.name} both passes WHERE and has a label.{cause}"
        )
    return examples, classes


def split_bounds(stored: StoredGraph) -> tuple[float, float] | None:
    """The first times of val and test. None unless a query's examples are split by time."""
    query, asked = stored.target.query, stored.target.labels
    if query is None or not isinstance(asked, QueryLabels) or asked.at:
        return None
    examples, _ = _examples(stored, query, asked)
    if asked.split_times or "splits" in examples:
        return asked.split_times
    return stored.remembered(("bounds", asked), lambda: _default_bounds(examples, query.horizon))


def given_labels(stored: StoredGraph) -> GivenLabels | None:
    """The labels that replace the stored ones.

    An example whose window reaches into a later split has no split.
    """
    query, asked = stored.target.query, stored.target.labels
    if not isinstance(asked, QueryLabels):
        return asked
    assert query

    def labels() -> GivenLabels:
        examples, classes = _examples(stored, query, asked)
        bounds = split_bounds(stored)

        def pieces(_: StoredGraph) -> Iterator[Arrays]:
            for piece in _pieces(examples):
                if bounds is None:
                    yield {"splits": piece.get("splits", np.full(len(piece["nodes"]), TEST, np.int8))}
                    continue
                splits = np.searchsorted(bounds, piece["times"], side="right").astype(np.int8)
                splits[piece["closes"] > np.array([*bounds, np.inf])[splits]] = NO_SPLIT
                yield {"splits": splits}

        name = f"splits-{digest(query, asked, bounds, len(examples['nodes']), examples['times'][-1])}"
        values = pa.array(examples["values"])
        if query.ranking:
            offsets = np.append(0, examples["values"].cumsum()).astype(np.int64)
            values = pa.LargeListArray.from_arrays(offsets, examples["listed"])
        return GivenLabels(
            examples["nodes"],
            values if classes is None else pa.DictionaryArray.from_arrays(values, classes),
            mapped_arrays(stored, name, pieces)["splits"],
            has_splits=True,
            times=examples["times"] if _has_times(stored, query) else None,
        )

    return stored.remembered(asked, labels)


def _labelled(stored: StoredGraph) -> Iterator[pa.RecordBatch]:
    """The examples that have a split, with `node`, `time`, `label` and `split`."""
    given = given_labels(stored)
    assert given
    for start in range(0, len(given.nodes), _CELLS):
        own = slice(start, start + _CELLS)
        columns = {"node": given.nodes[own]} | ({} if given.times is None else {"time": given.times[own]})
        columns |= {"label": decoded(given.labels[own]), "split": given.splits[own]}
        yield pa.record_batch(columns).filter(given.splits[own] != NO_SPLIT)


def label_tables(stored: StoredGraph) -> Iterator[pa.Table]:
    """What `dist-gnn labels` writes."""
    keys = key_reader(stored, stored.target.node_type)
    asked, query, kind = stored.target.labels, stored.target.query, stored.manifest.time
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
        if query and query.ranking and query.ranking.field:
            offsets = np.append(0, rows["label"].value_lengths().to_numpy().cumsum()).astype(np.int32)
            listed = key_reader(stored, query.ranking.field.node_type or 0)(rows["label"].flatten())
            columns["label"] = pa.ListArray.from_arrays(offsets, listed)
        yield pa.table(columns | ({"split": split_names(rows["split"].to_numpy())} if has_splits else {}))


def describe_labels(stored: StoredGraph) -> dict[str, Any]:
    """The task, and for each split: its size, its times, and each class's share or the labels' mean."""
    query, asked = stored.target.query, stored.target.labels
    assert query and isinstance(asked, QueryLabels)
    has_classes = query.task == "node_classification"
    counts = [Counter[Any]() for _ in SPLITS]
    sums, times = np.zeros(len(SPLITS)), [NONE] * len(SPLITS)
    for rows, split in (
        (rows.filter(pc.equal(rows["split"], split)), split)
        for rows in _labelled(stored)
        for split in range(len(SPLITS))
    ):
        found = (
            rows["label"].value_counts().to_pylist()
            if has_classes
            else [{"values": None, "counts": len(rows)}]
        )
        counts[split].update({each["values"]: each["counts"] for each in found})
        values = rows["label"].value_lengths() if query.ranking else rows["label"]
        sums[split] += 0 if has_classes else values.to_numpy().sum()
        times[split] = np.union1d(times[split], rows["time"] if "time" in rows.schema.names else NONE)
    examples = []
    for name, own, total, at in zip(SPLITS, counts, sums, times, strict=True):
        if count := own.total():
            row: dict[str, Any] = {"split": "all" if asked.at else name, "examples": count}
            if len(at):
                row |= {"times": len(at)} | {
                    end: time_text(at[place], stored.manifest.time)
                    for end, place in (("first", 0), ("last", -1))
                }
            shares = {
                str(label).lower() if query.is_condition else label: own[label] / count
                for label in sorted(own)[:20]
            }
            examples.append(row | ({"shares": shares} if has_classes else {"mean": total / count}))
    return {"task": query.task, "target": stored.target_type.name, "examples": examples}


def log_labels(stored: StoredGraph) -> None:
    """Say what was understood, and refuse examples that nothing can be learned from."""
    found = describe_labels(stored)
    lines = [f"The query is {found['task'].replace('_', ' ')} for each {found['target']}."]
    mean_of = " destinations" * (found["task"] == "ranking") + " on average"
    for row in found["examples"]:
        when = f" at {row['times']:,} time(s) from {row['first']} to {row['last']}" if "times" in row else ""
        shares = ", ".join(f"{share:.1%} {name}" for name, share in row.get("shares", {}).items())
        lines.append(
            f"  {row['split']:<5} {row['examples']:>9,} examples{when}: "
            f"{shares or format(row['mean'], '.4g') + mean_of}"
        )
    log.info("\n".join(lines))
    training = next((row for row in found["examples"] if row["split"] == "train"), None)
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
