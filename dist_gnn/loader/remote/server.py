"""Serving a shard to other machines' workers, over TCP, on a thread for each connection."""

import json
import secrets
import socket
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from dist_gnn.files.scratch import Arrays, Scratch
from dist_gnn.kernels.hardware import limit_threads
from dist_gnn.kernels.sampling.neighbours import Draw
from dist_gnn.loader.shard.local import LocalEdges, LocalRows, shared
from dist_gnn.loader.shard.shard import Shard
from dist_gnn.loader.sources import NodeTable

_ONE_WRITE = 1 << 16  # bytes that are copied together, so that the reader wakes only once


def send(connection: socket.socket, header: dict[str, Any], arrays: Arrays) -> None:
    layout = {name: (array.dtype.str, array.shape) for name, array in arrays.items()}
    text = json.dumps([header, layout]).encode()
    pieces: list[Any] = [
        len(text).to_bytes(4) + text,
        *(np.ascontiguousarray(each).reshape(-1).data for each in arrays.values()),
    ]
    is_small = sum(each.nbytes for each in arrays.values()) < _ONE_WRITE
    for piece in [b"".join(pieces)] if is_small else pieces:
        connection.sendall(piece)


def fill(connection: socket.socket, target: np.ndarray) -> np.ndarray:
    rest = target.reshape(-1).view(np.uint8).data
    while rest:
        if not (count := connection.recv_into(rest)):
            raise ConnectionError("the connection was closed")
        rest = rest[count:]
    return target


def receive(connection: socket.socket, into: Mapping[str, np.ndarray]) -> tuple[dict[str, Any], Arrays]:
    """An array that is named in `into` arrives there."""
    length = int.from_bytes(fill(connection, np.empty(4, np.uint8)).tobytes())
    header, layout = json.loads(fill(connection, np.empty(length, np.uint8)).tobytes())
    arrays = {
        name: into[name] if name in into else np.empty(shape, dtype)
        for name, (dtype, shape) in layout.items()
    }
    if any((array.dtype.str, list(array.shape)) != tuple(layout[name]) for name, array in arrays.items()):
        raise ConnectionError("its rows have another format")
    return header, {name: fill(connection, array) for name, array in arrays.items()}


ANSWER_SECONDS = 50


class Address(NamedTuple):
    host: str
    port: int
    secret: bytes  # opens each connection; only the job's workers know it


class ShardLost(RuntimeError):
    """Ray Train starts the workers again after this. An OSError would pass for a fault of the disk."""


class Peer:
    """A client of another machine's shard server. Threads may ask at once, each on its own connection."""

    def __init__(self, locate: Callable[[], Address | None], seconds: float = ANSWER_SECONDS) -> None:
        """`locate` is asked for each new connection, since a server may have been replaced."""
        self._locate = locate
        self._seconds = seconds
        self._host = "another machine"
        self._idle = deque[socket.socket]()

    def ping(self) -> int:
        """Returns the most edges that any of its spans has."""
        return int(self._ask({}, {}, {})()["largest_span"][0])

    @cached_property
    def largest_span(self) -> int:
        return self.ping()

    def neighbours(self, spans: Arrays, draw: Draw, hides_nodes: bool) -> Callable[[], Arrays]:
        """`spans` has `nodes`, and may have `edge_types` and `until`. The answer is a `Neighbours`."""
        return self._ask({"draw": draw, "hides_nodes": hides_nodes}, spans, {})

    def rows(self, table: NodeTable, nodes: np.ndarray, into: np.ndarray) -> Callable[[], Arrays]:
        return self._ask({"table": table}, {"nodes": nodes}, {"rows": into})

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.close()
            raise ShardLost(f"The shard server on {self._host} gave no answer: {error}.") from error

    def _connection(self) -> socket.socket:
        with suppress(IndexError):
            return self._idle.pop()
        if (address := self._locate()) is None:
            raise ConnectionError("it has not started yet")
        self._host = address.host
        connection = socket.create_connection(address[:2], self._seconds)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(address.secret)
        return connection

    def _ask(self, question: dict[str, Any], arrays: Arrays, into: Arrays) -> Callable[[], Arrays]:
        with self._reporting():
            connection = self._connection()
            send(connection, question, arrays)

        def wait() -> Arrays:
            with self._reporting():
                header, arrays = receive(connection, into)
            self._idle.append(connection)
            if "error" in header:
                raise RuntimeError(f"The shard server on {self._host} failed.\n{header['error']}")
            return arrays

        return wait


def listen(host: str) -> socket.socket:
    """Listen on a free port of this address, and of no other address."""
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


class ShardServer:
    """Answers other machines' workers until it is closed, or its process ends."""

    def __init__(self, host: str) -> None:
        self._listener = listen(host)
        self._address = Address(host, self._listener.getsockname()[1], secrets.token_bytes(32))
        self._connections = weakref.WeakSet[socket.socket]()
        threading.Thread(target=self._accept, name="shard-server", daemon=True).start()

    def open(self, shard: Shard, scratch: Scratch) -> Address:
        """Serve this shard from now on."""
        self._edges = {hides_nodes: LocalEdges(shard, hides_nodes) for hides_nodes in (False, True)}
        self._rows = LocalRows(shard, scratch)
        return self._address

    def close(self) -> None:
        for each in (self._listener, *self._connections):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)  # wakes the thread that waits on it

    def _accept(self) -> None:
        with self._listener, suppress(OSError):  # it was closed
            while True:
                connection, _ = self._listener.accept()
                self._connections.add(connection)
                threading.Thread(target=self._converse, args=(connection,), daemon=True).start()

    def _converse(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):  # the worker has gone
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.settimeout(ANSWER_SECONDS)
            secret = fill(connection, np.empty(len(self._address.secret), np.uint8))
            if not secrets.compare_digest(secret.tobytes(), self._address.secret):
                return
            connection.settimeout(None)
            limit_threads()
            while True:
                question, arrays = receive(connection, {})
                try:
                    answer = self._answer(question, {name: shared(array) for name, array in arrays.items()})
                except Exception:
                    send(connection, {"error": traceback.format_exc()}, {})
                else:
                    send(connection, {}, answer)

    def _answer(self, question: dict[str, Any], asked: dict[str, Tensor]) -> Arrays:
        if not question:
            return {"largest_span": np.array([max(each.largest_span for each in self._edges.values())])}
        nodes = asked["nodes"]
        if "table" in question:
            return {"rows": self._rows.read(NodeTable(*question["table"]), nodes).values().numpy()}
        found = self._edges[question["hides_nodes"]].neighbours(
            nodes, Draw(*question["draw"]), asked.get("edge_types"), asked.get("until")
        )
        return {name: tensor.numpy() for name, tensor in vars(found).items() if tensor is not None}
