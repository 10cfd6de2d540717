"""Sorting more rows than fit in memory: some tasks write them into buckets, and others sort a bucket each.

Rows are sorted by their first column, an int64 with a node in its upper half. A bucket is a range of nodes.
Each writer makes one file with a block for each bucket, so every row is written once and read once.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa

from dist_gnn.store.partition.spill import Spill, joined
from dist_gnn.store.sorted_arrays import LOW_HALF


def packed(high: np.ndarray, low: np.ndarray | int) -> np.ndarray:
    """Pairs of 32-bit numbers as int64 keys."""
    pairs = np.empty((len(high), 2), "<u4")
    pairs[:, 0] = low
    pairs[:, 1] = high
    return pairs.view("<i8")[:, 0]


def unpacked(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Undoes `packed`: the high and the low numbers, without a copy."""
    pairs = keys.view("<u4")
    return pairs[1::2], pairs[::2]


def order_of(keys: np.ndarray) -> np.ndarray:
    """A stable `argsort` of 64-bit keys, as unsigned numbers.

    It uses two plain sorts, which together take a fifth of the time of NumPy's stable `argsort`.
    """
    keys = keys.view(np.uint64)
    order = _order_of_high(keys << np.uint64(32))
    return order.take(_order_of_high(keys.take(order)))


def _order_of_high(keys: np.ndarray) -> np.ndarray:
    """A stable `argsort` by the keys' upper 32 bits. It overwrites the keys."""
    keys &= ~np.uint64(LOW_HALF)
    keys |= np.arange(len(keys), dtype=np.uint32)
    keys.sort()
    return keys.astype(np.uint32)


def _sorted(rows: pa.RecordBatch, by_node_only: bool = False) -> pa.RecordBatch:
    keys = rows[0].to_numpy()
    if rows.num_columns == 1:
        return pa.record_batch([np.sort(keys)], schema=rows.schema)
    return rows.take(_order_of_high(keys.astype(np.uint64)) if by_node_only else order_of(keys))


def in_chunks(batches: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.RecordBatch]:
    """These batches' rows, cut and joined into chunks of up to `size` bytes."""
    held: list[pa.RecordBatch] = []
    room = size
    for batch in batches:
        row_bytes = max(1, batch.nbytes / max(1, len(batch)))
        while len(batch):
            count = max(1, int(room / row_bytes))
            held.append(batch[:count])
            room -= int(row_bytes * len(held[-1]))
            batch = batch[count:]
            if room < row_bytes:
                chunk = joined(held)
                held = []
                room = size
                yield chunk
    if held:
        yield joined(held)


@dataclass(frozen=True)
class BucketFile:
    file: str
    offsets: np.ndarray  # the byte at which each bucket's block starts, and then the file's size


def write_buckets(spill: Spill, file: str, rows: pa.RecordBatch, cuts: Sequence[int]) -> BucketFile:
    """Writes rows into one file of buckets. Bucket b gets the nodes from cuts[b] up to cuts[b + 1]."""
    rows = _sorted(rows, by_node_only=True)
    places = np.searchsorted(rows[0].to_numpy(), np.array(cuts, np.int64) << 32).tolist()
    with spill.writing(file) as out:
        sizes = [out.write(rows[a:b].serialize()) if a < b else 0 for a, b in pairwise(places)]
    return BucketFile(file, np.array([0, *accumulate(sizes)], np.int64))


@dataclass(frozen=True)
class Shuffle:
    """Rows that have been written into buckets. All the files' names begin with `name`."""

    name: str
    cuts: list[int]
    files: list[str]

    @classmethod
    def from_files(
        cls, spill: Spill, name: str, cuts: list[int], bucket_files: Sequence[BucketFile]
    ) -> "Shuffle":
        offsets = np.array([written.offsets for written in bucket_files], np.int64).reshape(
            len(bucket_files), len(cuts)
        )
        spill.save(f"{name}-offsets", offsets.T)
        return cls(name, cuts, [written.file for written in bucket_files])

    def bucket(self, spill: Spill, bucket: int, schema: pa.Schema) -> pa.RecordBatch:
        """One bucket's rows, sorted."""
        count = len(self.files)
        offsets = spill.load(f"{self.name}-offsets", np.int64, bucket * count, (bucket + 2) * count).tolist()
        byte_ranges = zip(self.files, offsets[:count], offsets[count:], strict=True)
        blocks = spill.read_all([(file, start, stop) for file, start, stop in byte_ranges if start < stop])
        batches = (pa.ipc.read_record_batch(block, schema) for block in blocks)
        return _sorted(joined([pa.RecordBatch.from_pylist([], schema), *batches]))
