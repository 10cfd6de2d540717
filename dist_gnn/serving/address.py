"""Where a server may listen."""

import ipaddress
import socket

from dist_gnn.errors import UserError

TOKEN_VARIABLE = "DIST_GNN_TOKEN"


def listening(host: str, port: int, token: str | None) -> socket.socket:
    """A bound socket. Any address but loopback needs a token."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not token and not ipaddress.ip_address(address[0]).is_loopback:
            raise UserError(
                f"Others can reach {host}, so it needs a token. Set {TOKEN_VARIABLE}, or give --token."
            )
        listener = socket.create_server((address[0], port), family=family)
    except (OSError, OverflowError) as error:
        raise UserError(
            f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # or each answer waits 40 ms for an ACK
    return listener
