"""The node and edge tables of an Open Graph Benchmark download. Its files are read only in pieces."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dist_gnn.errors import Missing, UserError, listed, suggestion
from dist_gnn.files import Location
from dist_gnn.tables.beside import FEATURES_TYPE, feature_lists
from dist_gnn.tables.formats.matrices import (
    ArrayMatrix,
    CsvMatrix,
    Matrix,
    NpyMatrix,
    all_batches,
    archive_members,
    batch_rows,
    csv_batches,
)
from dist_gnn.tables.formats.pieces import Copy, Piece
from dist_gnn.tables.libraries.tensors import label_column
from dist_gnn.tables.schema.definition import NO_SPLIT, SPLITS
from dist_gnn.tables.source import stamp_of

_SPLIT_FILES = ("train.csv.gz", "valid.csv.gz", "test.csv.gz")  # in the order of `SPLITS`
_JOINT = "___"  # between the three names of a relation
_ONLY = ""  # the name of the type and of the relation, in a graph that has one of each


class _Nodes(NamedTuple):
    size: int
    features: Matrix | None
    labels: Matrix | None
    years: Matrix | None


class _Edges(NamedTuple):
    ends: Matrix
    features: Matrix | None


_Download = tuple[dict[str, _Nodes], dict[str, _Edges]]


class _Column(NamedTuple):
    type: pa.DataType
    matrix: Matrix
    convert: Callable[[np.ndarray], pa.Array]  # from some rows of the matrix


def _only_count(counts: np.ndarray, raw: Location) -> int:
    """The number of nodes or edges, from a list that has one for each graph."""
    if counts.size != 1:
        raise UserError(
            f"{raw.parent} holds {counts.size:,} graphs. from_ogb reads node-property datasets (ogbn-…), "
            "which hold one. For the others, use from_pyg or from_dgl."
        )
    return int(counts.item())


def _whole_csv(file: Location, dtype: type) -> np.ndarray:
    """A file of counts or names, which is small."""
    if not (batches := list(csv_batches(file, dtype, batch_rows(1)))):
        raise UserError(f"{file} is empty. Download it again.")
    return np.concatenate(batches)


def _csv_if_there(file: Location, dtype: type, rows: int) -> Matrix | None:
    return CsvMatrix.open(file, dtype, rows) if file.exists() else None


def _csv_nodes(count: int, folder: Location, label_folder: Location) -> _Nodes:
    return _Nodes(
        count,
        _csv_if_there(folder / "node-feat.csv.gz", np.float32, count),
        _csv_if_there(label_folder / "node-label.csv.gz", np.float64, count),
        _csv_if_there(folder / "node_year.csv.gz", np.float64, count),
    )


def _csv_edges(folder: Location, raw: Location) -> _Edges:
    count = _only_count(_whole_csv(folder / "num-edge-list.csv.gz", np.int64), raw)
    return _Edges(
        CsvMatrix.open(folder / "edge.csv.gz", np.int64, count),
        _csv_if_there(folder / "edge-feat.csv.gz", np.float32, count),
    )


def _plain_csv(raw: Location) -> _Download:
    count = _only_count(_whole_csv(raw / "num-node-list.csv.gz", np.int64), raw)
    return {_ONLY: _csv_nodes(count, raw, raw)}, {_ONLY: _csv_edges(raw, raw)}


def _typed_csv(raw: Location) -> _Download:
    nodes = {}
    for column in _whole_csv(raw / "num-node-dict.csv.gz", str).T:
        name, count = column[0], _only_count(column[1:], raw)
        nodes[name] = _csv_nodes(count, raw / "node-feat" / name, raw / "node-label" / name)
    relations = map(_JOINT.join, _whole_csv(raw / "triplet-type-list.csv.gz", str))
    return nodes, {name: _csv_edges(raw / "relations" / name, raw) for name in relations}


def _array_if_there(file: Location, member: str) -> Matrix | None:
    return NpyMatrix.open(file, member) if file.exists() and member in archive_members(file) else None


def _array_count(file: Location, member: str) -> int:
    return _only_count(np.concatenate(list(all_batches(NpyMatrix.open(file, member)))), file.parent)


def _plain_binary(raw: Location) -> _Download:
    data = raw / "data.npz"
    nodes = _Nodes(
        _array_count(data, "num_nodes_list"),
        _array_if_there(data, "node_feat"),
        _array_if_there(raw / "node-label.npz", "node_label"),
        _array_if_there(data, "node_year"),
    )
    edges = _Edges(NpyMatrix.open(data, "edge_index").transposed(), _array_if_there(data, "edge_feat"))
    return {_ONLY: nodes}, {_ONLY: edges}


def _typed_binary(raw: Location) -> _Download:
    counts, ends = raw / "num_nodes_dict.npz", raw / "edge_index_dict.npz"
    nodes = {
        name: _Nodes(
            _array_count(counts, name),
            _array_if_there(raw / "node_feat_dict.npz", name),
            _array_if_there(raw / "node-label.npz", name),
            _array_if_there(raw / "node_year.npz", name) or _array_if_there(raw / "node_year_dict.npz", name),
        )
        for name in archive_members(counts)
    }
    edges = {
        name: _Edges(
            NpyMatrix.open(ends, name).transposed(), _array_if_there(raw / "edge_feat_dict.npz", name)
        )
        for name in archive_members(ends)
    }
    return nodes, edges


_LAYOUTS = {  # by the file in raw/ that marks each
    "edge.csv.gz": _plain_csv,
    "data.npz": _plain_binary,
    "triplet-type-list.csv.gz": _typed_csv,
    "edge_index_dict.npz": _typed_binary,
}


def _split_folder(root: Location, name: str | None) -> Location | None:
    """The folder of the named split, or of the only one. None if the download has no split."""
    files = list((root / "split").files()) if (root / "split").is_folder() else []
    names = sorted({file.partition("/")[0] for file in files if "/" in file})
    if name is None and not names:
        return None
    if name is None and len(names) > 1:
        raise UserError(f"{root} has the splits {listed(names)}. Choose one with split=.")
    if name is not None and name not in names:
        raise UserError(f"{root} has no split {name!r}. {suggestion(name, names)}")
    name = name or names[0]
    if not any(file.startswith(f"{name}/") and file.endswith(_SPLIT_FILES) for file in files):
        raise UserError(
            f"{root / 'split' / name} lacks {listed(_SPLIT_FILES)}. A split_dict.pt is a pickle, which can "
            "run code, so it is not read. If you trust it, write its three lists there with numpy.savetxt("
            "file, nodes, '%d'). With several types, put them in a folder named after their type."
        )
    return root / "split" / name


def _split_codes(folder: Location, count: int) -> np.ndarray:
    """Each node's split, in one byte."""
    codes = np.full(count, NO_SPLIT, np.int8)
    for code, name in enumerate(_SPLIT_FILES):
        for nodes in csv_batches(folder / name, np.int64, batch_rows(1)):
            if len(unknown := nodes[(nodes < 0) | (nodes >= count)]):
                raise UserError(
                    f"{folder / name} lists node {unknown[0]}, but there are {count:,}. Download it again."
                )
            if len(taken := nodes[~np.isin(codes[nodes], (NO_SPLIT, code))]):
                raise UserError(f"{folder / name} lists node {taken[0]}, which is in another split. Mend it.")
            codes[nodes] = code
    return codes


def _split_names(codes: np.ndarray) -> pa.Array:
    return pa.array(SPLITS).take(pa.array(codes[:, 0], mask=codes[:, 0] == NO_SPLIT))


def _numbers(place: int, data_type: pa.DataType, values: np.ndarray) -> pa.Array:
    return pa.array(values[:, place], from_pandas=True).cast(data_type)


def _number_column(matrix: Matrix) -> _Column:
    """A column of integers, unless it has a fraction. OGB stores classes as floats, to mark gaps by NaN."""
    has_fraction = any((np.nan_to_num(values) % 1).any() for values in all_batches(matrix))
    data_type = pa.float64() if has_fraction else pa.int64()
    return _Column(data_type, matrix, partial(_numbers, 0, data_type))


def _read(columns: list[_Column], rows: int, places: list[int]) -> Iterator[list[pa.Array]]:
    """Batches of these columns. The place after the last column stands for the rows' numbers."""
    wanted = {place: columns[place] for place in places if place < len(columns)}
    matrices = {column.matrix.name: column.matrix for column in wanted.values()}
    size = batch_rows(sum(matrix.width for matrix in matrices.values()))
    readers = (matrix.batches(range(rows), size) for matrix in matrices.values())
    for start, *batches in zip(range(0, rows, size), *readers, strict=True):
        values = dict(zip(matrices, batches, strict=True))
        arrays = {place: column.convert(values[column.matrix.name]) for place, column in wanted.items()}
        arrays[len(columns)] = pa.array(np.arange(start, min(start + size, rows)))
        yield [arrays[place] for place in places]


def _table(name: str, columns: Mapping[str, _Column], rows: int, stamp: str, has_ids: bool) -> Copy:
    for column in columns.values():
        if column.matrix.rows != rows:
            raise UserError(
                f"{column.matrix.name} has {column.matrix.rows:,} rows instead of {rows:,}. "
                "Download it again."
            )
    types = {name: column.type for name, column in columns.items()} | ({"id": pa.int64()} if has_ids else {})
    read = partial(_read, list(columns.values()), rows)
    return Copy([Piece(name, list(types), list(types.values()), read, rows)], stamp)


def _node_table(name: str, nodes: _Nodes, splits: Location | None, stamp: str) -> Copy:
    columns = {}
    if nodes.features:
        columns["features"] = _Column(FEATURES_TYPE, nodes.features, feature_lists)
    if nodes.labels and nodes.labels.width > 1:
        convert = partial(label_column, name=nodes.labels.name)
        columns["label"] = _Column(pa.list_(pa.int64()), nodes.labels, convert)
    elif nodes.labels:
        columns["label"] = _number_column(nodes.labels)
    if nodes.years:
        columns["year"] = _number_column(nodes.years)
    if splits and splits.is_folder():
        codes = ArrayMatrix(str(splits), _split_codes(splits, nodes.size))
        columns["split"] = _Column(pa.string(), codes, _split_names)
    return _table(name, columns, nodes.size, stamp, has_ids=True)


def _edge_table(edges: _Edges, stamp: str) -> Copy:
    if edges.ends.rows and edges.ends.width != 2:
        raise UserError(f"{edges.ends.name} gives an edge {edges.ends.width} ends. Download it again.")
    columns = {
        end: _Column(pa.int64(), edges.ends, partial(_numbers, place, pa.int64()))
        for place, end in enumerate(("src", "dst"))
    }
    if edges.features:
        columns["features"] = _Column(FEATURES_TYPE, edges.features, feature_lists)
    return _table(edges.ends.name, columns, edges.ends.rows, stamp, has_ids=False)


def ogb_tables(root: Location, split: str | None) -> tuple[Any, Any]:
    """A download's node table and edge table, or a schema's two sections if it has several types."""
    raw = root / "raw"
    layout = next((layout for name, layout in _LAYOUTS.items() if (raw / name).exists()), None)
    if layout is None:
        raise Missing(
            f"{root} is no OGB download: {raw} has none of {listed(_LAYOUTS)}. "
            "Give the unzipped folder that holds raw/ and split/."
        )
    nodes, edges = layout(raw)
    if not any(type_nodes.labels for type_nodes in nodes.values()):
        raise UserError(
            f"{raw} has no labels of nodes. from_ogb reads node-property datasets (ogbn-…). "
            "For the others, use from_pyg or from_dgl."
        )
    splits = _split_folder(root, split)
    stamp = repr([(folder.uri, stamp_of(folder.uri)) for folder in (raw, splits) if folder])
    if _ONLY in nodes:
        return _node_table(f"the nodes of {root}", nodes[_ONLY], splits, stamp), _edge_table(
            edges[_ONLY], stamp
        )
    types = {
        name: {"table": _node_table(f"{name} of {root}", type_nodes, splits and splits / name, stamp)}
        for name, type_nodes in nodes.items()
    }
    counts = Counter(key.split(_JOINT)[1] for key in edges)
    relations = {}
    for key, relation_edges in edges.items():
        src, name, dst = key.split(_JOINT)
        name = name if counts[name] == 1 else f"{src}_{name}_{dst}"
        relations[name] = {"table": _edge_table(relation_edges, stamp), "src": src, "dst": dst}
    return types, relations
