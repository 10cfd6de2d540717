"""JSON Lines: an object on each line. A first pass finds each field's type from all its values."""

import io
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from dist_gnn.errors import UserError
from dist_gnn.files import Location
from dist_gnn.tables.formats.delimited import LONGEST_ROW

_NAME = re.compile(r"(?i)\.(jsonl|ndjson|json)(\.gz|\.bz2|\.zst)?$")
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]|\xed[\xa0-\xbf]")
_BATCH_BYTES = 4 << 20
_TYPES = {
    "int": pa.int64(),
    "float": pa.float64(),
    "float int": pa.float64(),
    "float long": pa.float64(),
    "float int long": pa.float64(),
    "bool": pa.bool_(),
    "": pa.null(),
}


def is_json_lines(file: Location) -> bool:
    return bool(_NAME.search(file.name))


def _batches(file: Location) -> Iterator[list[dict[str, Any]]]:
    compression = _COMPRESSIONS.get(Path(file.name).suffix.lower())
    number = 0
    size = 0
    rows = []
    with io.BufferedReader(pa.input_stream(file.open(), compression)) as stream:
        try:
            for number, line in enumerate(iter(partial(stream.readline, LONGEST_ROW + 1), b""), 1):
                if len(line) > LONGEST_ROW:
                    raise UserError(
                        f"{file}, line {number} is over {LONGEST_ROW >> 20} MB. "
                        "Write one object on each line, or save the table as Parquet."
                    )
                if line.strip():
                    rows.append(json.loads(line))
                    if not isinstance(rows[-1], dict):
                        raise ValueError("it is no object")
                    if _SURROGATE.search(line):
                        json.dumps(rows[-1], ensure_ascii=False).encode()  # fails on half a character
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
    if type(value) is int and abs(value) >= 2**63:
        return "long" if abs(value) < 1e308 else "str"
    return type(value).__name__


def _type_of(kinds: set[str]) -> pa.DataType:
    return _TYPES.get(" ".join(sorted(kinds - {"NoneType"})), pa.string())


def json_schema(file: Location) -> tuple[pa.Schema, int]:
    """The fields' types, and the number of rows. A field of mixed types is text."""
    kinds, of_items = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
    count = 0
    for rows in _batches(file):
        count += len(rows)
        for name, value in (pair for row in rows for pair in row.items()):
            kinds[name].add(_kind(value))
            if isinstance(value, list):
                of_items[name].update(map(_kind, value))
    are_lists = {name for name, own in kinds.items() if own - {"NoneType"} == {"list"}}
    types = {
        name: pa.list_(_type_of(of_items[name])) if name in are_lists else _type_of(kinds[name])
        for name in kinds
    }
    return pa.schema(types), count


def _typed(value: Any, kind: pa.DataType) -> Any:
    if value is None:
        return None
    if pa.types.is_list(kind):
        return [_typed(item, kind.value_type) for item in value]
    if kind == pa.float64():  # Arrow refuses to round a large integer
        return float(value)
    return json.dumps(value) if kind == pa.string() and not isinstance(value, str) else value


def read_json(file: Location, schema: pa.Schema, places: list[int]) -> Iterator[list[pa.Array]]:
    for rows in _batches(file):
        columns = []
        for field in map(schema.field, places):
            values = [row.get(field.name) for row in rows]
            try:
                columns.append(pa.array(values, field.type))
            except (pa.ArrowException, TypeError, OverflowError):
                columns.append(pa.array([_typed(value, field.type) for value in values], field.type))
        yield columns
