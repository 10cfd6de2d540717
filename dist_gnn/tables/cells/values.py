"""Testing and converting the Arrow types of a column: to text, integers, ids, splits and weights."""

import unicodedata
import uuid
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import listed, shown
from dist_gnn.tables.cells.parsing import BadValue, parse, refuse, with_null_words_removed
from dist_gnn.tables.schema.definition import NO_SPLIT, TEST, TRAIN, VAL

_LISTS = pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
_TEXT_TYPES = {kind.id for kind in (pa.string(), pa.large_string(), pa.string_view())}
_SPARK_VECTOR = ["type", "size", "indices", "values"]
_UUID = r"^(.{8})(.{4})(.{4})(.{4})(.{12})$"
_ROUNDED = (  # a float too large to hold every integer, as programs write it
    r"^-?(\d(\.\d+[eE]\+?|[eE]\+)(1[5-9]|[23]\d)|\d(\.\d+)?E\+\d\d|(9[1-9]\d{14}|90[1-9]\d{13}|\d{17,})\.0)$"
)
MAX_WIDTH = 1 << 20
SPLIT_WORDS = {"train": TRAIN, "training": TRAIN, "test": TEST, "testing": TEST}
SPLIT_WORDS |= dict.fromkeys(["val", "valid", "validation", "dev"], VAL)


def is_text(column: pa.Array) -> bool:
    return column.type.id in _TEXT_TYPES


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
    """A matrix as a column with one list for each row."""
    offsets = np.arange(len(matrix) + 1, dtype=np.int32) * np.int32(matrix.shape[1])
    return pa.ListArray.from_arrays(offsets, pa.array(matrix.reshape(-1)))


def _lists_of(values: pa.Array, lengths: np.ndarray, like: pa.Array) -> pa.Array:
    """`values` cut into lists of these lengths, with null wherever `like` is null."""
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
    """Spark's vectors as lists of numbers. A sparse vector's other places are zeros."""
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


def _bytes_as_text(value: bytes | None) -> str | None:
    """Text that lacks its mark as UTF-8. Other bytes become hex digits, grouped if they may be a UUID."""
    if value is None:
        return None
    with suppress(UnicodeDecodeError):
        if (text := value.decode()).isprintable() or len(value) != 16:
            return text
    return str(uuid.UUID(bytes=value)) if len(value) == 16 else value.hex()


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
    if kind in (pa.binary(), pa.large_binary()):
        return pa.array(map(_bytes_as_text, column.to_pylist()), pa.string())
    if pa.types.is_duration(kind):  # in seconds, as intervals are
        return pc.divide(
            column.cast(pa.duration("us"), safe=False).cast(pa.int64()).cast(pa.float64(), safe=False), 1e6
        )
    if pa.types.is_interval(kind):
        seconds = (
            span and (30 * span.months + span.days) * 86_400 + span.nanoseconds / 1e9
            for span in column.to_pylist()
        )
        return pa.array(seconds, pa.float64())
    if is_list(column) and isinstance(kind.value_type, _LISTS):
        inner = decoded(column.flatten())
        ends = np.append(0, _lengths(inner).cumsum())[np.append(0, _lengths(column).cumsum())]
        return _lists_of(inner.flatten(), np.diff(ends), column)
    return column.cast(pa.string()) if is_text(column) or pa.types.is_null(kind) else column


def as_text(column: pa.Array) -> pa.Array:
    """The column as text, with null for an empty value."""
    column = decoded(column)
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column.cast(pa.float64()))
    try:
        text = column.cast(pa.string())
    except pa.ArrowException:
        raise BadValue(0, f"has the type {column.type}. Use numbers or text.", "--exclude {}") from None
    return pc.if_else(pc.equal(text, ""), None, text)


def without_nulls(text: pa.Array) -> pa.Array:
    """Turns \\N, which databases write for null, into null. Words such as NA or none are kept."""
    return pc.if_else(pc.equal(text, r"\N"), None, text)


def as_integers(column: pa.Array) -> pa.Array:
    """Reads text as int64. 7, 7.0 and R's 1e+05 are integers. A column that is not text stays as it is.

    Codes such as 007 become null. So do 12,000 and 12.000, which may mean twelve or twelve thousand.
    """
    if not is_text(column):
        return column
    try:
        numbers = column.cast(pa.int64())
        if numbers.cast(pa.string()).equals(column):
            return numbers
    except pa.ArrowInvalid:
        pass
    digits = pc.struct_field(pc.extract_regex(column, r"^(?P<n>0|-?[1-9]\d{0,18})(?:[.,](?:00?|0{4,}))?$"), 0)
    size = pc.utf8_ltrim(digits, "-")
    fits = pc.or_(pc.less(pc.utf8_length(size), 19), pc.less_equal(size, str(2**63 - 1)))
    integers = pc.if_else(fits, digits, None).cast(pa.int64())
    # Excel's 1.23457E+11, with a capital, has lost digits.
    is_scientific = pc.match_substring_regex(column, r"^-?\d(\.\d+)?e\+(0\d|1[0-4])$")
    if is_scientific.true_count:
        numbers = pc.if_else(is_scientific, column, None).cast(pa.float64())
        whole = pc.if_else(pc.equal(numbers, pc.floor(numbers)), numbers, None)
        integers = pc.coalesce(integers, whole.cast(pa.int64()))
    return integers


def _refuse_rounded(keys: pa.Array) -> None:
    """Refuses long ids that a program has held as floats, and so written without their last digits."""
    letters = (keys.buffers()[2] or pa.py_buffer(b"")).to_pybytes()
    if b"." in letters or b"+" in letters:  # far quicker than the pattern
        refuse(
            pc.match_substring_regex(keys, _ROUNDED),
            lambda row: f"holds {keys[row]}, a float that is no exact id. Export ids as integers or text.",
        )


def as_keys(column: pa.Array, allow_empty: bool = False) -> pa.Array:
    """Ids as int64 or text."""
    if column.type == pa.int64() and not column.null_count:
        return column
    column = decoded(column)
    if pa.types.is_nested(column.type):
        raise BadValue(
            0, f"has the type {column.type}, but an id is one number or text. Give each id its own row."
        )
    if pa.types.is_floating(column.type):
        values = column.to_numpy(zero_copy_only=False)
        exact = 2.0 ** (np.finfo(values.dtype).nmant + 1)
        refuse(
            (values > np.floor(values)) | (np.abs(values) >= exact),
            lambda row: f"holds {values[row]}, a float that is no exact id. Export ids as integers or text.",
        )
        column = pa.array(values.astype(np.float64), from_pandas=True).cast(pa.int64())
    elif pa.types.is_decimal(column.type):  # a warehouse's NUMBER
        with suppress(pa.ArrowInvalid):
            column = column.cast(pa.decimal256(76, 0))
            column = column.cast(pa.int64())
    if pa.types.is_integer(column.type) and (pc.max(column).as_py() or 0) < 2**63:
        keys = column.cast(pa.int64())
    else:
        keys = as_text(column)
        _refuse_rounded(keys)
    if keys.null_count and not allow_empty:
        refuse(keys.is_null(), lambda _: "is empty. Every row needs it.")
    return keys


def keys_like(keys: pa.Array, key_type: pa.DataType) -> pa.Array:
    """The keys converted to `key_type`, with null where that type cannot hold a key."""
    return as_integers(keys) if pa.types.is_integer(key_type) else keys.cast(pa.string())


def as_splits(column: pa.Array) -> np.ndarray:
    """Each row's split as a code, from words such as `train` and `valid`."""
    words = pc.utf8_lower(with_null_words_removed(as_text(column)))
    places = pc.index_in(words, pa.array(list(SPLIT_WORDS)))
    refuse(
        pc.and_(words.is_valid(), places.is_null()),
        lambda row: f"holds {shown(column[row].as_py())}. A split is train, val, test or empty.",
    )
    return np.array([*SPLIT_WORDS.values(), NO_SPLIT], np.int8)[places.fill_null(-1).to_numpy()]


def as_kind(column: pa.Array, kind: str, text_format: str | None) -> pa.Array:
    """The column as numbers, booleans or dates. Text is parsed, and a column of that type is kept."""
    column = decoded(column)
    is_typed = {"number": is_number(column), "date": is_date(column), "boolean": False}[kind]
    if is_typed or (pa.types.is_boolean(column.type) and kind != "date"):
        return column
    return parse(as_text(column), kind, text_format)


def as_weights(column: pa.Array, decimal: str | None) -> np.ndarray:
    """The column as positive float32 numbers. `decimal` is the decimal mark of text, if it is known."""
    numbers = as_kind(column, "number", decimal).cast(pa.float64(), safe=False)
    weights = numbers.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
    refuse(
        ~(np.isfinite(weights) & (weights > 0)),
        lambda row: (
            f"holds {shown(column[row].as_py())}. Weights are positive numbers: mend or drop that edge."
        ),
    )
    return weights


def composed(text: pa.Array) -> pa.Array:
    """The text in Unicode's NFC, so that é is one letter however it was typed."""
    if pc.all(pc.string_is_ascii(text)).as_py() is not False:
        return text
    distinct = text.unique().drop_null()
    forms = [unicodedata.normalize("NFC", word) for word in distinct.to_pylist()]
    return pa.array(forms, pa.string()).take(pc.index_in(text, distinct))


def places_among(values: pa.Array, known: pa.Array) -> pa.Array:
    """Each value's index in `known`, or null. Unicode forms and surrounding spaces make no difference."""
    places = pc.index_in(values, known)
    if is_text(values) and places.null_count > values.null_count:
        loose = (pc.utf8_trim_whitespace(composed(text)) for text in (values, known))
        places = pc.coalesce(places, pc.index_in(*loose))
    return places


def twin_warnings(words: Iterable[str], what: str) -> list[str]:
    """A warning about values such as `Paris` and `paris.`, which may be meant as the same value."""
    forms: dict[str, set[str]] = {}
    for word in (unicodedata.normalize("NFC", word) for word in words):
        forms.setdefault(unicodedata.normalize("NFKC", word).casefold().strip(" ."), set()).add(word)
    twins = sorted(sorted(alike) for alike in forms.values() if len(alike) > 1)
    if not twins:
        return []
    return [f"{what} has {listed(twins[0])}, which count as different. If they are one, spell them alike."]


def link_keys(column: pa.Array) -> pa.Array:
    """A foreign key's ids, and null where a row has none. Databases write that as \\N."""
    keys = as_keys(column, allow_empty=True)
    return without_nulls(keys) if is_text(keys) else keys


def are_null_keys(keys: pa.Array) -> np.ndarray:
    """Which keys are empty, or a word such as NA. Such a link means no edge, unless a node has that id."""
    return np.asarray((with_null_words_removed(keys) if is_text(keys) else keys).is_null())
