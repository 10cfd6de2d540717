"""Serving a shard to other machines' workers, over TCP, on a thread for each connection."""

import json
import secrets
import socket
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from dist_gnn.graph.interface import NodeTable
from dist_gnn.graph.local import LocalEdges, LocalRows, shared
from dist_gnn.graph.shard import Shard
from dist_gnn.kernels.hardware import limit_threads
from dist_gnn.kernels.sample import Draw
from dist_gnn.store.scratch import Arrays, Scratch


def send(connection: socket.socket, header: dict[str, Any], arrays: Arrays) -> None:
    layout = {name: (array.dtype.str, array.shape) for name, array in arrays.items()}
    text = json.dumps([header, layout]).encode()
    connection.sendall(len(text).to_bytes(4) + text)
    for array in arrays.values():
        connection.sendall(np.ascontiguousarray(array).reshape(-1).data)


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
    return header, {name: fill(connection, array) for name, array in arrays.items()}


ANSWER_SECONDS = 50


class Address(NamedTuple):
    host: str
    port: int
    secret: bytes  # opens each connection; only the job's workers know it


class Peer:
    """A client of another machine's shard server. Threads may ask at once, each on its own connection."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._idle = deque[socket.socket]()

    def neighbours(self, spans: Arrays, draw: Draw, hides_nodes: bool) -> Callable[[], Arrays]:
        """`spans` has `nodes`, and may have `edge_types` and `until`. The answer is a `Neighbours`."""
        return self._ask({"draw": draw, "hides_nodes": hides_nodes}, spans, {})

    def rows(self, table: NodeTable, nodes: np.ndarray, into: np.ndarray) -> Callable[[], Arrays]:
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

    def _ask(self, question: dict[str, Any], arrays: Arrays, into: Arrays) -> Callable[[], Arrays]:
        with self._reporting():
            connection = self._connection()
            send(connection, question, arrays)

        def wait() -> Arrays:
            with self._reporting():
                header, arrays = receive(connection, into)
            self._idle.append(connection)
            if "error" in header:
                raise RuntimeError(f"The shard server on {self._address.host} failed.\n{header['error']}")
            return arrays

        return wait


def listen(host: str) -> socket.socket:
    """Listen on a free port of this address, and of no other address."""
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


class ShardServer:
    """Answers other machines' workers for as long as its process lives."""

    def __init__(self, host: str) -> None:
        self._listener = listen(host)
        self._address = Address(host, self._listener.getsockname()[1], secrets.token_bytes(32))
        threading.Thread(target=self._accept, name="shard-server", daemon=True).start()

    def open(self, shard: Shard, scratch: Scratch) -> Address:
        """Serve this shard from now on."""
        self._edges = {hides_nodes: LocalEdges(shard, hides_nodes) for hides_nodes in (False, True)}
        self._rows = LocalRows(shard, scratch)
        return self._address

    def _accept(self) -> None:
        while True:
            connection, _ = self._listener.accept()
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
        nodes = asked["nodes"]
        if "table" in question:
            return {"rows": self._rows.read(NodeTable(*question["table"]), nodes).as_stored().numpy()}
        found = self._edges[question["hides_nodes"]].neighbours(
            nodes, Draw(*question["draw"]), asked.get("edge_types"), asked.get("until")
        )
        return {name: tensor.numpy() for name, tensor in vars(found).items() if tensor is not None}
