"""`serve --log`: answers wait in a bounded list, and a thread writes them as Parquet every few seconds.

A file appears whole or not at all, and never changes. Its name has a random part, so servers may share a
folder.
"""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from torch import Tensor

from dist_gnn.files import Location
from dist_gnn.prediction.predictor import Predictor
from dist_gnn.prediction.requests import Request
from dist_gnn.tables.cells.times import time_column
from dist_gnn.tables.schema.definition import TimeKind

log = logging.getLogger("dist_gnn")

T = TypeVar("T")

_MARKER = "_answers"  # readers of Parquet skip a name that begins with an underscore
_KEYS = ("id", "src", "dst")
_ANSWER_BYTES = 4096  # what an answer's objects take, besides their buffers
_EARLY_SHARE = 0.25  # the writer wakes early once this share of the room is taken
_COMPLAINT_SECONDS = 60
_CLOSE_SECONDS = 10


@dataclass(frozen=True)
class LogSettings:
    folder: Location
    with_features: bool = False
    seconds: float = 2  # between two writes
    room: int = 64 << 20  # the most bytes of answers that are held, including those being written


class _Answer(NamedTuple):
    """What a request hands over. It holds no predictor, so a replaced graph can be freed."""

    table: pa.Table
    microseconds: int
    model: str
    graph_version: int
    has_changes: bool
    time_kind: TimeKind | None
    times: Tensor | None
    body: bytes | None


def _by_schema(items: Iterable[T], table_of: Callable[[T], pa.Table]) -> list[list[T]]:
    """The items, in groups whose tables have the same columns. Hashing a schema would be far slower."""
    groups = list[tuple[pa.Schema, list[T]]]()
    for item in items:
        schema = table_of(item).schema
        for known, group in groups:
            if known.equals(schema):
                group.append(item)
                break
        else:
            groups.append((schema, [item]))
    return [group for _, group in groups]


def _rows(answers: Sequence[_Answer], prefix: str) -> pa.Table:
    """The log's rows for answers that have the same columns. Their requests' names begin with `prefix`."""
    tables, microseconds, models, versions, have_changes, kinds, times, bodies = zip(*answers, strict=True)
    table = pa.concat_tables(tables).combine_chunks()
    sizes = np.array([len(one) for one in tables])
    owners = np.repeat(np.arange(len(sizes)), sizes)
    # One request may send an id as a number and the next as text, so the log has text.
    columns = {name: table[name].cast(pa.string()) for name in table.column_names if name in _KEYS}
    if kinds[0]:
        by_row = [
            one.numpy() if len(one) == size else np.resize(one.numpy(), size)  # a top K has one time
            for one, size in zip(times, sizes, strict=True)
        ]
        columns["time"] = time_column(np.concatenate(by_row), kinds[0])
    answered = [name for name in table.column_names if name not in (*_KEYS, "time")]
    columns |= {name: table[name] for name in answered if name != "embedding" or len(answered) == 1}
    by_request = {
        "answered_at": pa.array(microseconds, pa.timestamp("us", "UTC")),
        "model": pa.array(models),
        "graph_version": pa.array(versions),
        "has_changes": pa.array(have_changes),
        "request": pa.array([f"{prefix}-{number}" for number in range(len(sizes))]),
    }
    columns |= {name: values.take(owners) for name, values in by_request.items()}
    if bodies[0] is not None:
        is_later_row = np.diff(owners, prepend=-1) == 0
        texts = pa.array([body.decode(errors="replace") for body in bodies])
        columns["body"] = texts.take(pa.array(owners, mask=is_later_row))
    return pa.table(columns)


class AnswerLog:
    """Keeps a server's answers. `count` is told of the rows that were "written" or "dropped"."""

    def __init__(self, settings: LogSettings, count: Callable[[str, int], None]) -> None:
        self._settings = settings
        self._count = count
        self._lock = threading.Lock()  # never held while writing
        self._waiting = list[_Answer]()
        self._bytes = 0
        self._dropped = 0
        self._complained_at = -np.inf
        self._is_due = threading.Event()
        self._has_ended = False
        self._writer = threading.Thread(None, self._keep_writing, "answer-log", daemon=True)
        for outcome in ("written", "dropped"):
            count(outcome, 0)

    def start(self) -> None:
        self._writer.start()

    def close(self) -> None:
        """Write what waits. A folder that hangs does not keep the server from stopping."""
        self._has_ended = True
        self._is_due.set()
        self._writer.join(_CLOSE_SECONDS)
        if self._writer.is_alive():
            log.error("%s does not respond, so the last answers are not logged.", self._settings.folder)
        if self._dropped:
            log.error("The log in %s lacks %s rows.", self._settings.folder, f"{self._dropped:,}")

    def add(
        self, predictor: Predictor, request: Request, table: pa.Table, body: bytes, has_changes: bool
    ) -> None:
        """Hand an answer to the writer, or drop it if there is no room. This never waits for the folder."""
        settings, manifest = self._settings, predictor.stored.manifest
        times = request.keyed.examples.times if request.keyed else None
        answer = _Answer(
            table,
            time.time_ns() // 1000,
            predictor.saved.name,
            manifest.latest.number,
            has_changes,
            None if times is None else manifest.time,
            times,
            body if settings.with_features else None,
        )
        size = _ANSWER_BYTES + table.get_total_buffer_size() + len(answer.body or b"")
        with self._lock:
            if has_room := self._bytes + size <= settings.room:
                self._waiting.append(answer)
                self._bytes += size
        if not has_room:
            self._drop(len(table), f"Answers come faster than {settings.folder} takes them.")
        elif self._bytes > _EARLY_SHARE * settings.room:
            self._is_due.set()

    def _drop(self, rows: int, reason: str) -> None:
        """Count lost rows, and say so at most once a minute."""
        self._count("dropped", rows)
        now = time.monotonic()
        with self._lock:
            self._dropped += rows
            if now < self._complained_at + _COMPLAINT_SECONDS:
                return
            self._complained_at = now
        log.error(
            "%s The log has dropped %s rows. Requests are still answered.", reason, f"{self._dropped:,}"
        )

    def _keep_writing(self) -> None:
        try:  # so that a wrong folder shows before the first request
            (self._settings.folder / _MARKER).write(b"")
        except Exception as error:
            log.error("%s Until then, answers are not logged.", error)
        is_last = False
        while not is_last:
            self._is_due.wait(self._settings.seconds)
            self._is_due.clear()
            is_last = self._has_ended
            self._flush()

    def _flush(self) -> None:
        with self._lock:
            answers, self._waiting, size = self._waiting, [], self._bytes
        unwritten = sum(len(answer.table) for answer in answers)
        try:
            # With --follow, the next graph may have another kind of time.
            tables = [
                _rows([answer for answer in group if answer.time_kind == kind], uuid.uuid4().hex[:16])
                for group in _by_schema(answers, lambda answer: answer.table)
                for kind in {answer.time_kind for answer in group}
            ]
            for alike in _by_schema(filter(len, tables), lambda table: table):
                table = pa.concat_tables(alike)
                self._write(table)
                self._count("written", len(table))
                unwritten -= len(table)
        except Exception as error:  # whatever it is, the next batch is tried
            self._drop(unwritten, str(error))
        with self._lock:
            self._bytes -= size

    def _write(self, table: pa.Table) -> None:
        content = pa.BufferOutputStream()
        pq.write_table(table, content, compression="zstd")
        name = f"{datetime.now(UTC):%Y-%m-%d/%H/%M%S}-{uuid.uuid4().hex[:16]}.parquet"
        (self._settings.folder / name).write(content.getvalue().to_pybytes())
