"""Writing a graph's files, each in a task of its own."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from dist_gnn.files import Location
from dist_gnn.files.scratch import Scratch
from dist_gnn.store.indexes.hashes import hashed_edge_splits
from dist_gnn.store.indexes.keys import GROUP_ROWS, write_index
from dist_gnn.store.manifest import (
    GRAPH_INDEX,
    HELD_OUT_INDEX,
    TYPE_INDEX,
    Checksum,
    Part,
    Version,
    part_file,
)
from dist_gnn.store.partition.reading.nodes import TypeNodes
from dist_gnn.store.partition.renumber import Numbering, Sorted, SortedRows
from dist_gnn.store.partition.spill import Spill
from dist_gnn.store.partition.stages import Stages
from dist_gnn.store.reader import split_names
from dist_gnn.store.writer import DataFolder
from dist_gnn.tables.cells.labels import labels_like
from dist_gnn.tables.cells.values import keys_like
from dist_gnn.tables.databases.duckdb_connection import connect
from dist_gnn.tables.schema.definition import SPLITS, Roles

_EDGE_GROUP_ROWS = 1 << 19
_EDGE_GROUP_VALUES = 1 << 22
_NODE_GROUP_VALUES = 1 << 21
_NODE_GROUP_TEXT = 16 << 20  # bytes
_UNSPILLED_KEYS = 400_000  # room for the keys that DuckDB's sort cannot spill, however long they are


@dataclass(frozen=True)
class _Task:
    spill: Spill
    folder: DataFolder
    staging: Path  # a local folder


@dataclass(frozen=True)
class _Counts:
    edges: int = 0
    cut: int = 0  # the number of edges that come from another part


def _regrouped(chunks: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.Table]:
    """Tables of exactly `rows` rows, except the last. So the files do not depend on `--memory`."""
    held = None
    for chunk in map(pa.table, chunks):
        held = chunk if held is None else pa.concat_tables([held, chunk])
        while len(held) >= rows:
            yield held[:rows].combine_chunks()
            held = held[rows:]
    if held:
        yield held.combine_chunks()


def _groups(spill: Spill, rows: Sorted, nodes: range, size: int) -> Iterator[pa.RecordBatch]:
    """These nodes' rows in order, in batches of `size`. An empty batch comes first, to give the schema."""
    schema = pa.schema(rows.row_type)
    buckets = [bucket for bucket, first in enumerate(rows.shuffle.cuts) if first in nodes]
    yield pa.RecordBatch.from_pylist([], schema)
    for group in _regrouped((rows.shuffle.bucket(spill, bucket, schema) for bucket in buckets), size):
        yield from group.to_batches()


def _feature_values(roles: Roles) -> int:
    """The number of values in a stored row's features."""
    return sum(feature.width if feature.is_vector else 1 for feature in roles.features)


def _write(task: _Task, name: str, groups: Iterator[pa.RecordBatch]) -> None:
    """Writes a file of row groups. The first of the `groups` gives only the schema."""
    with task.folder.parquet(name, next(groups).schema, task.staging) as file:
        for group in groups:
            file.write_batch(group)


def _write_nodes(
    table: str, node_type: int, nodes: TypeNodes, rows: Sorted, part: int, part_nodes: range, task: _Task
) -> _Counts:
    size = int(np.clip(_NODE_GROUP_VALUES // (1 + _feature_values(nodes.roles)), 256, 1 << 17))
    size = min(size, max(256, _NODE_GROUP_TEXT // max(1, nodes.text_bytes_a_row)))

    def stored(group: pa.RecordBatch) -> pa.RecordBatch:
        group = group.set_column(0, "node", pa.array(group["node"].to_numpy() >> 32))
        if table == "nodes":
            group = group.set_column(3, "split", split_names(group["split"].to_numpy()))
        return group

    _write(task, part_file(part, table, node_type), map(stored, _groups(task.spill, rows, part_nodes, size)))
    return _Counts()


def _split_column(codes: np.ndarray) -> pa.Array:
    return pa.DictionaryArray.from_arrays(pa.array(codes, mask=codes < 0), pa.array(SPLITS), safe=False)


def _write_edges(
    edge_type: int,
    label_type: pa.DataType,
    roles: Roles,
    rows: Sorted,
    part: int,
    part_nodes: range,
    task: _Task,
) -> _Counts:
    edges = 0
    cut = 0

    def stored(group: pa.RecordBatch) -> pa.RecordBatch:
        nonlocal edges, cut
        columns = dict(zip(group.schema.names, group.columns, strict=True))
        ends = columns.pop("ends").to_numpy()
        dst = ends >> 32
        src = ends & 0xFFFFFFFF
        edges += len(ends)
        cut += int(np.count_nonzero(src < part_nodes.start) + np.count_nonzero(src >= part_nodes.stop))
        if "split" not in columns:
            columns["split"] = hashed_edge_splits(src, dst, task.spill.mapped("node-hashes", np.uint32))
        for name in columns.keys() & {"split", "reverse_split"}:
            columns[name] = _split_column(np.asarray(columns[name]))
        if "label" in columns:
            columns["label"] = labels_like(columns["label"], label_type)
        return pa.record_batch({"dst": dst, "src": src} | columns)

    size = min(_EDGE_GROUP_ROWS, max(256, _EDGE_GROUP_VALUES // max(1, _feature_values(roles))))
    _write(
        task, part_file(part, "edges", edge_type), map(stored, _groups(task.spill, rows, part_nodes, size))
    )
    return _Counts(edges, cut)


def _write_indices(has_types: bool, has_graphs: bool, task: _Task) -> _Counts:
    spill = task.spill
    whole = {HELD_OUT_INDEX: pa.record_batch({"held_out": spill.load("node-held-out", bool)})}
    if has_types:
        whole[TYPE_INDEX] = pa.record_batch({"type": spill.load("node-types", np.int8)})
    if has_graphs:
        whole[GRAPH_INDEX] = spill.load_rows("placed-graphs")
    for name, rows in whole.items():
        _write(task, name, iter([rows, rows]))
    return _Counts()


def _write_keys(node_type: int, nodes: TypeNodes, memory: int, task: _Task) -> _Counts:
    spill = task.spill
    failures: list[BaseException] = []

    def keys() -> Iterator[pa.RecordBatch]:
        try:
            for chunk in nodes.chunks:
                numbers = spill.mapped("numbers", np.int32).take(chunk.positions(spill)).astype(np.int64)
                yield pa.record_batch(
                    {"id": keys_like(chunk.keys(spill)["id"], nodes.key_type), "node": numbers}
                )
        except Exception as error:  # DuckDB would hide the error's type, so it is raised below instead
            failures.append(error)

    schema = pa.schema({"id": nodes.key_type, "node": pa.int64()})
    if pa.types.is_string(nodes.key_type):
        memory += _UNSPILLED_KEYS * nodes.text_bytes_a_row
    with connect(task.staging, memory) as database:
        database.register("keys", pa.RecordBatchReader.from_batches(schema, keys()))
        batches = database.sql("FROM keys ORDER BY id").to_arrow_reader(GROUP_ROWS)
        write_index(task.folder, node_type, _regrouped(batches, GROUP_ROWS), nodes.key_type, task.staging)
    if failures:
        raise failures[0]
    return _Counts()


def _run_task(
    spill: Spill, folder: Location, write: Callable[[_Task], _Counts]
) -> tuple[_Counts, dict[str, Checksum]]:
    data = DataFolder(folder)
    with Scratch(spill.scratch).temporary() as staging:
        return write(_Task(spill, data, staging)), data.written


def write_files(
    stages: Stages,
    folder: Location,
    types: Sequence[TypeNodes],
    edge_types: Sequence[tuple[pa.DataType, Roles]],
    numbering: Numbering,
    rows: SortedRows,
    has_graphs: bool,
    dropped: dict[str, int],
) -> Version:
    """Writes all files of the graph. `edge_types` has each edge type's label type and roles."""
    parts = list(enumerate(map(range, numbering.bounds, numbering.bounds[1:])))
    key_tasks = [
        partial(_write_keys, node_type, nodes, stages.memory) for node_type, nodes in enumerate(types)
    ]
    edge_tasks, node_tasks = [], []
    for part in parts:
        for edge_type, (label_type, roles) in enumerate(edge_types):
            edge_tasks.append(
                partial(_write_edges, edge_type, label_type, roles, rows.edges[edge_type], *part)
            )
        for node_type, nodes in enumerate(types):
            node_tasks.append(partial(_write_nodes, "nodes", node_type, nodes, rows.nodes[node_type], *part))
            if revisions := rows.history.get(node_type):
                node_tasks.append(partial(_write_nodes, "history", node_type, nodes, revisions, *part))
    index_task = partial(_write_indices, len(types) > 1, has_graphs)
    tasks = [*key_tasks, *edge_tasks, *node_tasks, index_task]  # the slowest first
    counts, files = zip(*stages.map(_run_task, tasks, folder), strict=True)
    edge_counts = counts[len(key_tasks) : len(key_tasks) + len(edge_tasks)]
    edges = np.reshape([count.edges for count in edge_counts], (len(parts), -1))
    return Version(
        folder=folder.name,
        parts=[
            Part(nodes=len(nodes), edges=edges[part].sum(), training_nodes=numbering.training_nodes[part])
            for part, nodes in parts
        ],
        cut_edges=sum(count.cut for count in counts),
        files=dict(sorted(pair for written in files for pair in written.items())),
        dropped=dropped,
        size=numbering.bounds[-1],
        training_nodes=sum(numbering.training_nodes),
        nodes_by_type=[len(nodes) for nodes in types],
        edges_by_type=edges.sum(axis=0).tolist(),
    )
