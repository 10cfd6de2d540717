"""A query's examples: their times, labels and splits.

Each machine computes them from the stored graph into its scratch folder, and maps them from there.
"""

import logging
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import UserError
from dist_gnn.files.scratch import Arrays, Scratch, digest
from dist_gnn.loader.examples.queries.literals import check_literals
from dist_gnn.loader.examples.queries.parser import parse_query
from dist_gnn.loader.examples.queries.query import Query, QueryColumn, duration
from dist_gnn.loader.examples.queries.times import example_times, labelled_until
from dist_gnn.loader.examples.queries.values import EVENTUALLY, RowsAt, pass_where
from dist_gnn.loader.examples.strays import stray_warnings
from dist_gnn.loader.examples.target import GivenLabels, QueryLabels, Target, TargetedGraph
from dist_gnn.store.history import later_rows
from dist_gnn.store.indexes.keys import key_reader, nodes_by_key
from dist_gnn.store.indexes.node_arrays import mapped_arrays, node_times
from dist_gnn.store.reader import StoredGraph, split_codes, split_names
from dist_gnn.store.sorted_arrays import NONE
from dist_gnn.store.timeline import Timeline
from dist_gnn.tables.cells.splits import hashed_splits
from dist_gnn.tables.cells.times import one_time, time_column, time_text
from dist_gnn.tables.cells.values import decoded, is_list, is_number, is_text
from dist_gnn.tables.schema.definition import NO_SPLIT, NO_TIME, SPLITS, TEST, TimeKind

log = logging.getLogger("dist_gnn")

_CELLS = 1 << 18  # entities × times, at once
_MOST_EXAMPLES = 10**9
_EXAMPLE_BYTES = 33  # its node, time, close, value and split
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
) -> TargetedGraph:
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
    if times and times[-1] + query.horizon > (latest := labelled_until(TargetedGraph(stored), query)):
        raise UserError(
            f"The window at {time_text(times[-1], manifest.time)} has not closed: the rows end at "
            f"{time_text(latest, manifest.time)}. "
            f"Ask for {time_text(latest - query.horizon, manifest.time)} or earlier."
        )
    spacing = None if every is None else duration(every, manifest.time, "train.every")
    labels = QueryLabels(query.text, spacing, times, (bounds[0], bounds[1]) if bounds else None)
    return TargetedGraph(stored, Target(query.entity, query.relation, labels=labels, query=query))


def _has_times(stored: StoredGraph, query: Query) -> bool:
    return bool(query.horizon) or stored.manifest.timed_types[query.entity]


def _check_size(stored: TargetedGraph, query: Query, grid: np.ndarray) -> None:
    """Refuses more examples than can be trained on or stored, before any is written."""
    scratch = stored.scratch or Scratch()
    count = stored.manifest.nodes_by_type[query.entity] * len(grid)
    if count <= min(_MOST_EXAMPLES, shutil.disk_usage(scratch.root).free / _EXAMPLE_BYTES):
        return
    entities = np.sort(nodes_by_key(stored, query.entity))
    cells = np.unique(np.random.default_rng(0).integers(len(entities) * len(grid), size=_CELLS // 64))
    found = _at_cells(stored, query, entities[cells // len(grid)], grid[cells % len(grid)])
    count = round(count * np.count_nonzero(~np.isnan(found["values"])) / len(cells))
    if count > _MOST_EXAMPLES or not scratch.makes_room(count * _EXAMPLE_BYTES):
        raise UserError(
            f"The query would make about {count:,} examples at {len(grid):,} times, which take "
            f"{count * _EXAMPLE_BYTES / 1e9:,.1f} GB of disk. The limit is {_MOST_EXAMPLES:,} examples, and "
            f"{scratch.root} has {shutil.disk_usage(scratch.root).free / 1e9:,.1f} GB free. "
            "Space them out with train.every, or narrow them with WHERE."
        )


def _classes(stored: TargetedGraph, query: Query) -> pa.Array | None:
    """The values of a predicted category."""
    field = query.target
    if not isinstance(field, QueryColumn) or field.is_numeric:
        return None
    found = set[str]()
    later = later_rows(stored, query.entity, [field.name]) if field.name != "label" else ()
    for rows in chain(stored.scan("nodes", [field.name], type_index=query.entity), later):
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


def _at_cells(stored: TargetedGraph, query: Query, nodes: np.ndarray, times: np.ndarray) -> Arrays:
    """The labels of those of these sorted entities that exist and pass WHERE at their times."""
    exist = node_times(stored)[nodes] <= times
    nodes, times = nodes[exist], times[exist]
    passes = pass_where(stored, query, nodes, times)
    nodes, times = nodes[passes], times[passes]
    found = {"nodes": nodes, "times": times, "closes": times + query.horizon}
    if query.ranking:  # a value is the size of a list, and an empty list is no example
        sizes, listed = RowsAt(stored, nodes, times).lists(query.ranking)
        return found | {"values": np.where(sizes, sizes, np.nan), "listed": listed}
    return found | {"values": RowsAt(stored, nodes, times).value(query.target)}


def _of_windows(stored: TargetedGraph, query: Query, grid: np.ndarray) -> Iterator[Arrays]:
    _check_size(stored, query, grid)
    step = max(1, _CELLS // len(grid))
    for rows in stored.scan("nodes", [], type_index=query.entity):
        for start in range(0, len(rows), step):
            entities = rows["node"].to_numpy()[start : start + step]
            yield _at_cells(stored, query, entities.repeat(len(grid)), np.tile(grid, len(entities)))


def _of_columns(stored: TargetedGraph, query: Query, classes: pa.Array | None) -> Iterator[Arrays]:
    """An example whose label is known by its own time would see it, and is left out."""
    is_timed = stored.manifest.timed_types[query.entity]
    has_splits = "split" in stored.target_type.roles.names
    for rows in stored.scan("nodes", ["id", "split"], type_index=query.entity):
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


def _by_time(examples: Arrays) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The examples' distinct times, the number of examples at each, and whether their labels differ."""
    found = pa.concat_tables(
        pa.table({"times": piece["times"], "values": piece["values"].astype(float)})
        .group_by("times")
        .aggregate([("values", each) for each in ("count", "min", "max")])
        for piece in _pieces(examples)
    )
    totals = [("values_count", "sum"), ("values_min", "min"), ("values_max", "max")]
    found = found.group_by("times").aggregate(totals).sort_by("times")
    counts, least, most = (found[f"{name}_{how}"].to_numpy() for name, how in totals)
    return found["times"].to_numpy(), counts, least < most


def _default_bounds(examples: Arrays, query: Query, kind: TimeKind | None) -> tuple[float, float]:
    """The first times of val and test."""
    times, counts, differ = _by_time(examples)
    if not query.horizon:
        are_usual = Timeline.of(kind, (piece["times"] for piece in _pieces(examples))).are_usual(times)
        return _fifths(times[are_usual], counts[are_usual], 0)
    bounds = _fifths(times, counts, query.horizon)
    splits = np.searchsorted(bounds, times[differ], side="right")
    if len(splits) >= len(SPLITS) > len(set(splits)) and not query.ranking:  # one lies in a quiet gap
        return _fifths(times[differ], counts[differ], query.horizon)
    return bounds


def _fifths(times: np.ndarray, counts: np.ndarray, horizon: float) -> tuple[float, float]:
    """Of the examples that the gaps between the splits leave, val and test each get about a fifth."""
    before = np.append(0, counts.cumsum())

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


def _examples(stored: TargetedGraph, query: Query, asked: QueryLabels) -> tuple[Arrays, pa.Array | None]:
    classes = stored.remembered(("classes", query.text), lambda: _classes(stored, query))
    dtype = bool if query.is_condition else np.float64 if classes is None else np.int32
    grid = np.array(asked.at or example_times(stored, query, asked.every)) if query.horizon else NONE

    def pieces(stored: TargetedGraph) -> Iterator[Arrays]:
        yield {"nodes": NONE}
        found = _of_windows(stored, query, grid) if query.horizon else _of_columns(stored, query, classes)
        for piece in found:
            is_example = ~np.isnan(piece["values"])
            piece |= {name: values[is_example] for name, values in piece.items() if name != "listed"}
            yield piece | {"values": piece["values"].astype(dtype)}

    examples = mapped_arrays(stored, f"examples-{digest(query, grid.tobytes())}", pieces)
    if not len(examples["nodes"]):
        cause = " A row whose label is known by its own time is none." * any(
            each.known_at for each in query.fields
        )
        raise UserError(
            "The query has no examples: "
            f"no {stored.target_type.name} both passes WHERE and has a label.{cause}"
        )
    return examples, classes


def split_bounds(stored: TargetedGraph) -> tuple[float, float] | None:
    """The first times of val and test. None unless a query's examples are split by time."""
    query, asked = stored.target.query, stored.target.labels
    if query is None or not isinstance(asked, QueryLabels) or asked.at:
        return None
    examples, _ = _examples(stored, query, asked)
    if asked.split_times or "splits" in examples:
        return asked.split_times
    return stored.remembered(
        ("bounds", asked), lambda: _default_bounds(examples, query, stored.manifest.time)
    )


def given_labels(stored: TargetedGraph) -> GivenLabels | None:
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

        def pieces(_: TargetedGraph) -> Iterator[Arrays]:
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


def _labelled(stored: TargetedGraph) -> Iterator[pa.RecordBatch]:
    """The examples that have a split, with `node`, `time`, `label` and `split`."""
    given = given_labels(stored)
    assert given
    for start in range(0, len(given.nodes), _CELLS):
        own = slice(start, start + _CELLS)
        columns = {"node": given.nodes[own]} | ({} if given.times is None else {"time": given.times[own]})
        columns |= {"label": decoded(given.labels[own]), "split": given.splits[own]}
        yield pa.record_batch(columns).filter(given.splits[own] != NO_SPLIT)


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
        if query.ranking and query.ranking.field:
            offsets = np.append(0, rows["label"].value_lengths().to_numpy().cumsum()).astype(np.int32)
            listed = key_reader(stored, query.ranking.field.node_type or 0)(rows["label"].flatten())
            columns["label"] = pa.ListArray.from_arrays(offsets, listed)
        yield pa.table(columns | ({"split": split_names(rows["split"].to_numpy())} if has_splits else {}))


def describe_labels(stored: TargetedGraph) -> dict[str, Any]:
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


def log_labels(stored: TargetedGraph) -> None:
    """Say what was understood, and refuse examples that nothing can be learned from."""
    assert stored.target.query
    check_literals(stored, stored.target.query)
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
