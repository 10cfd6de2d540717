"""JSON: an object on each line, or one array of objects. A first pass finds each field's type."""

import io
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from dist_gnn.errors import UserError
from dist_gnn.files import Location
from dist_gnn.tables.formats.delimited import LONGEST_ROW
from dist_gnn.tables.formats.pieces import Expected, FileFormat, Piece
from dist_gnn.tables.formats.python_values import array_of_type

_NAME = re.compile(r"(?i)\.(jsonl|ndjson|json)(\.gz|\.bz2|\.zst)?$")
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZ": "bz2", b"\x28\xb5": "zstd"}  # by a file's first bytes
_LARGEST_ARRAY = 256 << 20  # an array is parsed whole
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]|\xed[\xa0-\xbf]")
_BATCH_BYTES = 4 << 20
_TYPES = {  # by the kinds of a field's values, in alphabetical order
    "int": pa.int64(),
    "float": pa.float64(),
    "float int": pa.float64(),
    "float long": pa.float64(),
    "float int long": pa.float64(),
    "bool": pa.bool_(),
    "": pa.null(),
}


def _unwrapped(value: dict[str, Any]) -> Any:
    """MongoDB exports an id, a date or a long number as an object with one key, such as {"$oid": "…"}."""
    is_wrapper = len(value) == 1 and next(iter(value)).startswith(("$oid", "$date", "$number", "$uuid"))
    return next(iter(value.values())) if is_wrapper else value


def _parsed(text: bytes) -> Any:
    value = json.loads(text, object_hook=_unwrapped if b'"$' in text else None)
    if _SURROGATE.search(text):
        json.dumps(value, ensure_ascii=False).encode()  # fails on half a character
    return value


def _array(file: Location, stream: io.BufferedReader) -> list[dict[str, Any]]:
    if len(text := stream.read(_LARGEST_ARRAY + 1)) > _LARGEST_ARRAY:
        raise UserError(
            f"{file} is one JSON array of over {_LARGEST_ARRAY >> 20} MB. "
            "Write one object on each line, or save the table as Parquet."
        )
    try:
        rows = _parsed(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{file}, line {error.lineno}, is not JSON ({error.msg}). "
            "Write one array of objects, or one object on each line."
        ) from None
    if not all(isinstance(row, dict) for row in rows):
        raise ValueError("its array holds more than objects")
    return rows


def _batches(file: Location) -> Iterator[list[dict[str, Any]]]:
    """The file's objects, a few megabytes at a time."""
    with file.open() as handle:
        compression = _COMPRESSIONS.get(handle.read(2))
    number = 0
    size = 0
    rows = []
    with io.BufferedReader(pa.input_stream(file.open(), compression)) as stream:
        try:
            if stream.peek(64).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"["):
                number = 1
                yield _array(file, stream)
                return
            for number, line in enumerate(iter(partial(stream.readline, LONGEST_ROW + 1), b""), 1):
                if len(line) > LONGEST_ROW:
                    raise UserError(
                        f"{file}, line {number} is over {LONGEST_ROW >> 20} MB. "
                        "Write one object on each line, or save the table as Parquet."
                    )
                if line.strip():
                    rows.append(_parsed(line))
                    if not isinstance(rows[-1], dict):
                        raise ValueError("it is no object")
                if (size := size + len(line)) >= _BATCH_BYTES:
                    yield rows
                    rows, size = [], 0
            yield rows
        except (ValueError, OSError, RecursionError) as error:
            raise UserError(
                f"{file}, line {number}, is not JSON Lines ({getattr(error, 'msg', error)}). "
                "Write one object on each line, as pandas does with orient='records' and lines=True."
            ) from None


def _kind(value: Any) -> str:
    """The name of a value's type. An integer that is too large for int64 is a `long`."""
    if type(value) is int and abs(value) >= 2**63:
        return "long" if abs(value) < 1e308 else "str"
    return type(value).__name__


def _type_of(kinds: set[str]) -> pa.DataType:
    return _TYPES.get(" ".join(sorted(kinds - {"NoneType"})), pa.string())


def _schema_and_rows(file: Location) -> tuple[pa.Schema, int]:
    """The fields' types, and the number of rows. A field of mixed types is text."""
    kinds = defaultdict[str, set[str]](set)
    item_kinds = defaultdict[str, set[str]](set)
    count = 0
    for rows in _batches(file):
        count += len(rows)
        for row in rows:
            for name, value in row.items():
                kinds[name].add(_kind(value))
                if isinstance(value, list):
                    item_kinds[name].update(map(_kind, value))
    types = {}
    for name, value_kinds in kinds.items():
        is_list = value_kinds - {"NoneType"} == {"list"}
        types[name] = pa.list_(_type_of(item_kinds[name])) if is_list else _type_of(value_kinds)
    return pa.schema(types), count


def _read(file: Location, schema: pa.Schema, places: list[int]) -> Iterator[list[pa.Array]]:
    fields = [schema.field(place) for place in places]
    for rows in _batches(file):
        yield [array_of_type([row.get(field.name) for row in rows], field.type) for field in fields]


def _open(file: Location, _: Expected) -> Piece:
    schema, rows = _schema_and_rows(file)
    # Exports quote numbers and dates, so text is read as a text file's would be.
    types = [None if kind == pa.string() else kind for kind in schema.types]
    return Piece(str(file), schema.names, types, partial(_read, file, schema), rows, omits_nulls=True)


FORMAT = FileFormat((".jsonl", ".ndjson", ".json"), _open, lambda name, _: bool(_NAME.search(name)))
