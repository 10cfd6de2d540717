"""Messages on a socket: a JSON header, and then named arrays as they lie in memory. Nothing is pickled."""

import json
import socket
from collections.abc import Mapping
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]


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
