"""Asking another machine's shard server. A question is sent at once, and gives a function that waits."""

import socket
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from dist_gnn.graph import wire
from dist_gnn.graph.interface import NodeTable
from dist_gnn.kernels.sample import Draw

ANSWER_SECONDS = 50


class Address(NamedTuple):
    host: str
    port: int
    secret: bytes  # opens each connection; only the job's workers know it


class Peer:
    """Any number of threads may ask at once. Each question under way has a connection to itself."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._idle = deque[socket.socket]()

    def neighbours(self, spans: wire.Arrays, draw: Draw, hides_nodes: bool) -> Callable[[], wire.Arrays]:
        """`spans` has `nodes`, and may have `edge_types` and `until`. The answer is a `Neighbours`."""
        return self._ask({"draw": draw, "hides_nodes": hides_nodes}, spans, {})

    def rows(self, table: NodeTable, nodes: np.ndarray, into: np.ndarray) -> Callable[[], wire.Arrays]:
        return self._ask({"table": table}, {"nodes": nodes}, {"rows": into})

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Ray Train starts the workers again after this. An OSError would pass for a fault of the disk."""
        try:
            yield
        except OSError as error:
            raise RuntimeError(
                f"The shard server on {self._address.host} gave no answer: {error}."
            ) from error

    def _connection(self) -> socket.socket:
        try:
            return self._idle.pop()
        except IndexError:
            connection = socket.create_connection(self._address[:2], ANSWER_SECONDS)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(self._address.secret)
            return connection

    def _ask(
        self, question: dict[str, Any], arrays: wire.Arrays, into: wire.Arrays
    ) -> Callable[[], wire.Arrays]:
        with self._reporting():
            connection = self._connection()
            wire.send(connection, question, arrays)

        def wait() -> wire.Arrays:
            with self._reporting():
                header, arrays = wire.receive(connection, into)
            self._idle.append(connection)
            if "error" in header:
                raise RuntimeError(f"The shard server on {self._address.host} failed.\n{header['error']}")
            return arrays

        return wait
