"""Named arrays as raw files in a folder, which are memory-mapped for reading."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

_LAYOUT = "arrays.json"

Arrays = dict[str, np.ndarray]


def mapped(path: Path, dtype: DTypeLike, row_shape: tuple[int, ...] = ()) -> np.ndarray:
    """Memory-maps a file as a read-only array. The number of rows follows from the file's size."""
    rows = path.stat().st_size // (np.dtype(dtype).itemsize * math.prod(row_shape))
    if rows == 0:
        return np.empty((0, *row_shape), dtype)
    return np.asarray(np.memmap(path, dtype, "r", shape=(rows, *row_shape)))


def write_arrays(folder: Path, chunks: Iterable[Mapping[str, np.ndarray]]) -> None:
    """Appends each array of each chunk to the file that has the array's name.

    It uses ordinary writes, which raise an error on a full disk. A write to a memory map would crash there.
    """
    layout = {}
    for chunk in chunks:
        for name, array in chunk.items():
            layout[name] = (array.dtype.str, array.shape[1:])
            with open(folder / name, "ab") as file:
                file.write(np.ascontiguousarray(array).data)
    (folder / _LAYOUT).write_text(json.dumps(layout))


def joined_arrays(chunks: Iterable[Mapping[str, np.ndarray]]) -> Arrays:
    """The chunks' arrays, concatenated by name in memory."""
    by_name = dict[str, list[np.ndarray]]()
    for chunk in chunks:
        for name, array in chunk.items():
            by_name.setdefault(name, []).append(array)
    return {name: np.concatenate(arrays) for name, arrays in by_name.items()}


def open_arrays(folder: Path) -> dict[str, np.ndarray]:
    """The arrays that `write_arrays` wrote to a folder, mapped read-only."""
    layout = json.loads((folder / _LAYOUT).read_text())
    return {name: mapped(folder / name, dtype, tuple(shape)) for name, (dtype, shape) in layout.items()}
