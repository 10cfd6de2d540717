"""Arrow's many types, brought down to a few: numbers, booleans, dates, text, and lists of them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.tables.spelling import refuse

_LISTS = pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
_SPARK_VECTOR = ["type", "size", "indices", "values"]
_UUID = r"^(.{8})(.{4})(.{4})(.{4})(.{12})$"
MAX_WIDTH = 1 << 20


def is_text(column: pa.Array) -> bool:
    return column.type in (pa.string(), pa.large_string(), pa.string_view())


def is_list(column: pa.Array) -> bool:
    return isinstance(column.type, _LISTS)


def is_number(column: pa.Array) -> bool:
    kind = column.type
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def is_date(column: pa.Array) -> bool:
    return pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)


def is_spark_vector(column: pa.Array) -> bool:
    return pa.types.is_struct(column.type) and [field.name for field in column.type] == _SPARK_VECTOR


def list_array(matrix: np.ndarray) -> pa.Array:
    offsets = np.arange(len(matrix) + 1, dtype=np.int32) * np.int32(matrix.shape[1])
    return pa.ListArray.from_arrays(offsets, pa.array(matrix.reshape(-1)))


def _lists_of(values: pa.Array, lengths: np.ndarray, like: pa.Array) -> pa.Array:
    return pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), values, mask=like.is_null())


def _lengths(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def widths(column: pa.Array) -> pa.Array:
    """The length of each list or Spark vector. Sparse vectors are not expanded."""
    if is_list(column):
        return pc.list_value_length(column)
    _, size, _, values = column.flatten()
    return pc.coalesce(size, pc.list_value_length(values))


def expanded(vectors: pa.Array) -> pa.Array:
    """Spark's vectors as lists. The sparse ones have `indices`."""
    _, _, indices, values = vectors.flatten()
    lengths = widths(vectors).fill_null(0).to_numpy().astype(np.int64)
    given = _lengths(values)
    rows = np.repeat(np.arange(len(vectors)), given)
    places = np.arange(len(rows)) - (given.cumsum() - given)[rows]
    is_sparse = np.asarray(indices.is_valid())
    refuse(is_sparse & (_lengths(indices) != given), lambda _: "has not one index for each value. Mend it.")
    places[is_sparse[rows]] = indices.flatten().to_numpy(zero_copy_only=False)
    outside = np.bincount(rows[(places < 0) | (places >= lengths[rows])], minlength=len(vectors))
    refuse(outside > 0, lambda _: "has an index outside its vector. Mend it.")
    flat = np.zeros(lengths.sum())
    flat[(lengths.cumsum() - lengths)[rows] + places] = values.flatten().to_numpy(zero_copy_only=False)
    return _lists_of(pa.array(flat), lengths, vectors)


def decoded(column: pa.Array) -> pa.Array:
    """The column in plain types: no dictionary or extension, one type for text, and a matrix as one list."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        if isinstance(kind.value_type, pa.BaseExtensionType) or pa.types.is_struct(kind.value_type):
            names = pa.array(map(str, column.dictionary.to_pylist()), pa.string())  # the bins of `pd.cut`
            return names.take(column.indices)
        return decoded(column.dictionary_decode())
    if isinstance(kind, pa.BaseExtensionType):
        return decoded(column.storage)
    if kind == pa.binary(16):
        digits = pa.array([value and value.hex() for value in column.to_pylist()], pa.string())
        return pc.replace_substring_regex(digits, _UUID, r"\1-\2-\3-\4-\5")
    if is_list(column) and isinstance(kind.value_type, _LISTS):
        inner = decoded(column.flatten())
        ends = np.append(0, _lengths(inner).cumsum())[np.append(0, _lengths(column).cumsum())]
        return _lists_of(inner.flatten(), np.diff(ends), column)
    return column.cast(pa.string()) if is_text(column) or pa.types.is_null(kind) else column
