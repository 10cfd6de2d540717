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

from dist_gnn.files.arrays import Arrays
from dist_gnn.files.scratch import Scratch
from dist_gnn.kernels.hardware import limit_threads
from dist_gnn.kernels.sampling.neighbours import Draw
from dist_gnn.loader.shard.local import LocalEdges, LocalRows, shared
from dist_gnn.loader.shard.shard import Shard
from dist_gnn.loader.sources import NodeTable

_ONE_WRITE = 1 << 16  # a message of fewer bytes is sent in one write, so that the reader wakes only once


def send(connection: socket.socket, header: dict[str, Any], arrays: Arrays) -> None:
    """Send one message: the length of a JSON text, that text, and then each array's bytes.

    The text holds the header, and the arrays' types and shapes.
    """
    layout = {name: (array.dtype.str, array.shape) for name, array in arrays.items()}
    text = json.dumps([header, layout]).encode()
    buffers: list[Any] = [len(text).to_bytes(4) + text]
    buffers += [np.ascontiguousarray(array).reshape(-1).data for array in arrays.values()]
    if sum(array.nbytes for array in arrays.values()) < _ONE_WRITE:
        buffers = [b"".join(buffers)]
    for buffer in buffers:
        connection.sendall(buffer)


def fill(connection: socket.socket, target: np.ndarray) -> np.ndarray:
    """Read from the connection until `target` is full, and return it."""
    rest = target.reshape(-1).view(np.uint8).data
    while rest:
        if not (count := connection.recv_into(rest)):
            raise ConnectionError("the connection was closed")
        rest = rest[count:]
    return target


def receive(connection: socket.socket, into: Mapping[str, np.ndarray]) -> tuple[dict[str, Any], Arrays]:
    """The next message's header and arrays. An array that `into` names is read into that buffer."""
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
_STOP_SECONDS = 2


class Address(NamedTuple):
    host: str
    port: int
    secret: bytes  # opens each connection; only the job's workers know it


class ShardLost(RuntimeError):
    """Another machine's shard server gave no answer. Ray Train then starts the workers again.

    It is not an OSError, because that would be mistaken for a fault of the disk.
    """


class Peer:
    """A client of another machine's shard server. Threads may ask at once, each on its own connection."""

    def __init__(self, locate: Callable[[], Address | None], seconds: float = ANSWER_SECONDS) -> None:
        """`locate` is asked for each new connection, since a server may have been replaced."""
        self._locate = locate
        self._seconds = seconds
        self._host = "another machine"
        self._idle = deque[socket.socket]()

    def ping(self) -> int:
        """Check that the server answers. Returns a bound on the number of edges in a span of its shard."""
        return int(self._ask({}, {}, {})()["largest_span"][0])

    @cached_property
    def largest_span(self) -> int:
        return self.ping()

    def neighbours(self, spans: Arrays, draw: Draw, hides_nodes: bool) -> Callable[[], Arrays]:
        """Ask for a draw. Returns a function that waits for the fields of a `Neighbours`.

        `spans` has `nodes`, and may have `edge_types` and `until`.
        """
        return self._ask({"draw": draw, "hides_nodes": hides_nodes}, spans, {})

    def rows(self, table: NodeTable, nodes: np.ndarray, into: np.ndarray) -> Callable[[], Arrays]:
        """Ask for the nodes' rows. Returns a function that waits until they are in `into`."""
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

    def _ask(self, request: dict[str, Any], arrays: Arrays, into: Arrays) -> Callable[[], Arrays]:
        """Send a request. Returns a function that waits for the answer's arrays."""
        with self._reporting():
            connection = self._connection()
            send(connection, request, arrays)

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
        self._threads = weakref.WeakKeyDictionary[socket.socket, threading.Thread]()
        self._start(self._accept, self._listener)

    def open(self, shard: Shard, scratch: Scratch) -> Address:
        """Serve this shard from now on."""
        self._edges = {hides_nodes: LocalEdges(shard, hides_nodes) for hides_nodes in (False, True)}
        self._rows = LocalRows(shard, scratch)
        return self._address

    def close(self) -> None:
        """End the threads. One that still freed a tensor while Python exits would abort the process."""
        self._stop(self._listener)
        for connection in list(self._threads):
            self._stop(connection)

    def _start(self, serve: Callable[[socket.socket], None], connection: socket.socket) -> None:
        thread = threading.Thread(target=serve, args=(connection,), name="shard-server", daemon=True)
        self._threads[connection] = thread
        thread.start()

    def _stop(self, connection: socket.socket) -> None:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)  # wakes the thread that waits on it
        # The wait is bounded, because on macOS a shutdown does not wake `accept`.
        self._threads[connection].join(_STOP_SECONDS)

    def _accept(self, listener: socket.socket) -> None:
        with listener, suppress(OSError):  # it was closed
            while True:
                self._start(self._serve_connection, listener.accept()[0])

    def _serve_connection(self, connection: socket.socket) -> None:
        """Check a new connection's secret, and then answer its requests until it closes."""
        with connection, suppress(OSError):  # the worker has gone
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.settimeout(ANSWER_SECONDS)
            secret = fill(connection, np.empty(len(self._address.secret), np.uint8))
            if not secrets.compare_digest(secret.tobytes(), self._address.secret):
                return
            connection.settimeout(None)
            limit_threads()
            while True:
                request, arrays = receive(connection, {})
                try:
                    answer = self._answer(request, {name: shared(array) for name, array in arrays.items()})
                except Exception:
                    send(connection, {"error": traceback.format_exc()}, {})
                else:
                    send(connection, {}, answer)

    def _answer(self, request: dict[str, Any], tensors: dict[str, Tensor]) -> Arrays:
        if not request:
            return {"largest_span": np.array([max(edges.largest_span for edges in self._edges.values())])}
        nodes = tensors["nodes"]
        if "table" in request:
            return {"rows": self._rows.read(NodeTable(*request["table"]), nodes).values().numpy()}
        neighbours = self._edges[request["hides_nodes"]].neighbours(
            nodes, Draw(*request["draw"]), tensors.get("edge_types"), tensors.get("until")
        )
        return {name: tensor.numpy() for name, tensor in vars(neighbours).items() if tensor is not None}
