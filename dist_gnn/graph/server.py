"""Serving a shard to other machines' workers, over TCP, on a thread for each connection."""

import secrets
import socket
import threading
import traceback
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from dist_gnn.graph import wire
from dist_gnn.graph.interface import NodeTable
from dist_gnn.graph.local import LocalEdges, LocalRows, shared
from dist_gnn.graph.peer import ANSWER_SECONDS, Address
from dist_gnn.kernels.sample import Draw
from dist_gnn.kernels.threads import limit_threads
from dist_gnn.store.scratch import Scratch
from dist_gnn.store.shard import Shard


def listen(host: str) -> socket.socket:
    """On a free port of this address, and of no other."""
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


class ShardServer:
    """It lasts as long as its process."""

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
            secret = wire.fill(connection, np.empty(len(self._address.secret), np.uint8))
            if not secrets.compare_digest(secret.tobytes(), self._address.secret):
                return
            connection.settimeout(None)
            limit_threads()
            while True:
                question, arrays = wire.receive(connection, {})
                try:
                    answer = self._answer(question, {name: shared(array) for name, array in arrays.items()})
                except Exception:
                    wire.send(connection, {"error": traceback.format_exc()}, {})
                else:
                    wire.send(connection, {}, answer)

    def _answer(self, question: dict[str, Any], asked: dict[str, Tensor]) -> wire.Arrays:
        nodes = asked["nodes"]
        if "table" in question:
            return {"rows": self._rows.read(NodeTable(*question["table"]), nodes).as_stored().numpy()}
        found = self._edges[question["hides_nodes"]].neighbours(
            nodes, Draw(*question["draw"]), asked.get("edge_types"), asked.get("until")
        )
        return {name: tensor.numpy() for name, tensor in vars(found).items() if tensor is not None}
