"""Measuring the drift of the examples that a job or a server predicts."""

import threading
from collections import deque
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.graph import Graph
from dist_gnn.loader.worker import Group
from dist_gnn.prediction.drift.histograms import Values
from dist_gnn.prediction.drift.measuring import (
    SCORES,
    Measured,
    ends_of,
    learns_links,
    measure,
    never_failing,
    sample_size,
    score_numbers,
)
from dist_gnn.prediction.drift.reference import Drift, Reference
from dist_gnn.prediction.requests import Request
from dist_gnn.run.spec import ModelSpec

_KEPT_REQUESTS = 256
_KEPT_BYTES = 32 << 20


class Sample:
    """A uniform sample of the examples that pass by, with their scores."""

    def __init__(self, model_spec: ModelSpec, size: int) -> None:
        self._model_spec = model_spec
        self._size = size
        self._random = np.random.default_rng(0)
        self._kept: tuple[np.ndarray, Examples, np.ndarray] | None = None  # the lowest draws, and their rows

    def add(self, examples: Examples, predictions: pa.Table | None = None) -> None:
        with never_failing():
            is_of_links = learns_links(self._model_spec)
            if not len(examples) or (is_of_links and len(examples.nodes) > len(examples)):
                return
            draws = self._random.random(len(examples))
            is_full = self._kept and len(self._kept[0]) == self._size
            rows = np.flatnonzero(draws < (self._kept[0].max() if self._kept and is_full else 1))
            if not len(rows):
                return
            draws, examples = draws[rows], examples[torch.from_numpy(rows)]
            has_scores = predictions is not None and not is_of_links
            scores = score_numbers(predictions, rows) if has_scores else np.empty((len(rows), 0))
            if self._kept:
                draws, scores = np.append(self._kept[0], draws), np.vstack([self._kept[2], scores])
                examples = Examples.join([self._kept[1], examples])
            rows = np.argsort(draws)[: self._size]
            self._kept = draws[rows], examples[torch.from_numpy(rows)], scores[rows]

    def measured(self, graph: Graph, first_new: int) -> Measured:
        """`graph` has the request's new nodes, whose numbers begin at `first_new`."""
        with never_failing():
            if self._kept:
                _, examples, scores = self._kept
                values, ends = measure(self._model_spec, graph, examples), ends_of(examples)
                if scores.size:
                    values[SCORES] = Values(scores, ends)
                return Measured(values, len(examples), int((ends < first_new).all(1).sum()))
        return Measured()


def drift_of_all(reference: Reference, model_spec: ModelSpec, own: Measured, group: Group) -> Drift | None:
    """The drift of all workers' examples, on the first worker. Every worker calls this."""
    pieces = group.gather(own)
    with never_failing():
        if group.rank == 0:
            return reference.compare(model_spec, Measured.join(pieces))
    return None


class Answered(NamedTuple):
    request: Request
    predictions: pa.Table
    size: int  # in bytes, roughly


class Unmeasured:
    """A server's latest answers. They are measured only when someone asks, so a request does not wait."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._answers = deque[Answered]()
        self._size = 0

    def add(self, request: Request, predictions: pa.Table, body_size: int) -> None:
        size = 4 * body_size + predictions.get_total_buffer_size()
        if request.additions:  # a short text may become a wide row
            size += sum(table.nbytes for table in request.additions.rows.tables)
        with self._lock:
            self._answers.append(Answered(request, predictions, size))
            self._size += size
            while len(self._answers) > _KEPT_REQUESTS or (
                self._size > _KEPT_BYTES and len(self._answers) > 1
            ):
                self._size -= self._answers.popleft().size

    def taken(self) -> list[Answered]:
        with self._lock:
            answers, self._answers, self._size = list(self._answers), deque(), 0
        return answers


class Recent:
    """The values of the last examples that one model was asked about."""

    def __init__(self, model_spec: ModelSpec) -> None:
        self._model_spec = model_spec
        self._size = sample_size(model_spec)
        self._pieces = deque[Measured]()
        self._examples = 0
        self._numbers = count(1)

    def add(self, answered: Answered, graph: Graph, first_new: int) -> None:
        """`graph` has the request's new rows."""
        assert answered.request.keyed
        sample = Sample(self._model_spec, self._size // 4)  # so that no one request fills the window
        sample.add(answered.request.keyed.examples, answered.predictions)
        piece = sample.measured(graph, first_new)
        if not piece.examples:
            return
        apart = next(self._numbers) << 32  # every request gives its new nodes the same numbers
        values = {
            key: Values(numbers, np.where(nodes < first_new, nodes, nodes.astype(np.int64) + apart))
            for key, (numbers, nodes) in piece.values.items()
        }
        self._pieces.append(replace(piece, values=values))
        self._examples += piece.examples
        while self._examples > self._size:
            self._examples -= self._pieces.popleft().examples

    def drift(self, reference: Reference) -> Drift:
        return reference.compare(self._model_spec, Measured.join(self._pieces))
