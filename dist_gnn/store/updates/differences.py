"""Comparing a whole table with the stored one in bounded memory: by hashes, in buckets on disk."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from zlib import crc32

import numpy as np
import pyarrow as pa

from dist_gnn.store.indexes.hashes import codes_of
from dist_gnn.tables.cells.values import decoded, is_list, is_text

_BUCKET_BYTES = 8 << 20
_MOST_BUCKETS = 256  # each is an open file
_NULL = np.uint64(0x9E3779B97F4A7C15)


def mixed(values: np.ndarray, name: object) -> np.ndarray:
    """A hash of each 64-bit number, which also depends on `name`."""
    salt = np.uint64(crc32(str(name).encode()) * 0x100000001)
    return codes_of(pa.array((values.view(np.uint64) ^ salt).view(np.int64)))[:, 0]


def _bits(column: pa.Array) -> np.ndarray:
    """64 bits for each value, which are equal for equal values."""
    column = decoded(column)
    if is_list(column):  # of a fixed size
        items = _bits(column.flatten()).reshape(len(column), column.type.list_size)
        return mixed(items.ravel(), "item").reshape(items.shape) @ (
            mixed(np.arange(items.shape[1]), "place") | 1
        )
    if is_text(column):
        bits = codes_of(column.fill_null(""))[:, 0]
    elif pa.types.is_floating(column.type):
        values = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
        return np.where(np.isnan(values), _NULL, (values + 0.0).view(np.uint64))  # adding 0 turns -0 into 0
    else:
        bits = column.cast(pa.int64()).fill_null(0).to_numpy().view(np.uint64)
    return np.where(np.asarray(column.is_null()), _NULL, bits) if column.null_count else bits


def row_hashes(columns: Mapping[str, pa.Array], rows: int) -> np.ndarray:
    """A hash of each row. It is the sum of its cells' hashes, so more columns can be added later."""
    hashes = np.zeros(rows, np.uint64)
    for name, column in columns.items():
        hashes += mixed(_bits(column), name)
    return hashes


def _unmatched(hashes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Both are sorted. Of equal hashes, the later ones are left over."""
    earlier_equals = np.arange(len(hashes)) - hashes.searchsorted(hashes)
    places = others.searchsorted(hashes) + earlier_equals
    return (places >= len(others)) | (np.append(others, _NULL).take(places, mode="clip") != hashes)


def unmatched(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places of the hashes that are left on each side, once equal ones have been paired off."""
    orders = first.argsort(kind="stable"), second.argsort(kind="stable")
    first, second = first[orders[0]], second[orders[1]]
    return orders[0][_unmatched(first, second)], orders[1][_unmatched(second, first)]


def bucket_count(size: int) -> int:
    """The number of buckets for a table of so many bytes."""
    return min(_MOST_BUCKETS, max(1, math.ceil(size / _BUCKET_BYTES)))


class Buckets:
    """Rows in files, divided by a hash. Add all rows, and then go through the buckets once."""

    def __init__(self, folder: Path, schema: pa.Schema, count: int) -> None:
        folder.mkdir()
        self._schema = schema
        self._paths = [folder / str(bucket) for bucket in range(count)]
        self._files = ExitStack()
        self._writers = [self._files.enter_context(pa.ipc.new_stream(path, schema)) for path in self._paths]

    def add(self, rows: pa.RecordBatch, hashes: np.ndarray) -> None:
        buckets = (hashes % len(self._paths)).astype(np.uint8)
        rows = rows.take(buckets.argsort(kind="stable"))
        start = 0
        for writer, count in zip(self._writers, np.bincount(buckets).tolist(), strict=False):
            writer.write_batch(rows[start : start + count])
            start += count

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        self._files.close()
        for path in self._paths:
            with pa.OSFile(str(path)) as file:
                batches = list(pa.ipc.open_stream(file))
            path.unlink()
            yield pa.concat_batches([pa.RecordBatch.from_pylist([], self._schema), *batches])
