"""Folders of raw arrays that are written as streams and read through memory maps."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

_LAYOUT = "arrays.json"

Arrays = dict[str, np.ndarray]


def mapped(path: Path, dtype: DTypeLike, row_shape: tuple[int, ...] = ()) -> np.ndarray:
    """A file as a read-only array with as many rows as it holds."""
    rows = path.stat().st_size // (np.dtype(dtype).itemsize * math.prod(row_shape))
    if rows == 0:
        return np.empty((0, *row_shape), dtype)
    return np.asarray(np.memmap(path, dtype, "r", shape=(rows, *row_shape)))


def write_arrays(folder: Path, pieces: Iterable[Mapping[str, np.ndarray]]) -> None:
    """Append each piece's arrays to the files of their names. Plain writes report a full disk; maps crash."""
    layout = {}
    for piece in pieces:
        for name, array in piece.items():
            layout[name] = (array.dtype.str, array.shape[1:])
            with open(folder / name, "ab") as file:
                file.write(np.ascontiguousarray(array).data)
    (folder / _LAYOUT).write_text(json.dumps(layout))


def open_arrays(folder: Path) -> dict[str, np.ndarray]:
    layout = json.loads((folder / _LAYOUT).read_text())
    return {name: mapped(folder / name, dtype, tuple(shape)) for name, (dtype, shape) in layout.items()}
