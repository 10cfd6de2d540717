"""One shard of a server that divides its graph over several machines.

Each shard of that prediction server is like a worker that never trains. Unlike workers, the shards come and
go one at a time. So they form no process group, and find each other through a directory of addresses.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from dist_gnn.files.scratch import digest
from dist_gnn.loader.hosting import HostedShard
from dist_gnn.loader.remote.client import Machines, RemoteRows
from dist_gnn.loader.remote.server import Address, Peer, ShardServer
from dist_gnn.loader.shard.builder import open_shard
from dist_gnn.loader.shard.local import LocalRows
from dist_gnn.loader.shard.ranges import even_shares
from dist_gnn.loader.shard.spec import ShardSpec
from dist_gnn.loader.sources import NodeRows, NodeTable, RowSource
from dist_gnn.loader.worker import Worker

_ANSWER_SECONDS = 10


@dataclass(frozen=True)
class ShardRole:
    """Which shard a process serves, and how shards publish and look up their addresses."""

    number: int
    count: int
    host: str  # the address at which the other shards reach this machine
    publish: Callable[[str, bytes], object]
    look_up: Callable[[str], bytes | None]

    def _key(self, spec: ShardSpec, number: int) -> str:
        """Names the version and encoding, so that no request mixes two versions or two encodings."""
        return digest(spec.stored.manifest.fingerprint, spec.features_key, spec.edges_key, self.count, number)

    def announce(self, spec: ShardSpec, address: Address) -> None:
        self.publish(self._key(spec, self.number), json.dumps([*address[:2], address.secret.hex()]).encode())

    def locate(self, spec: ShardSpec, number: int) -> Address | None:
        if not (entry := self.look_up(self._key(spec, number))):
            return None
        host, port, secret = json.loads(entry)
        return Address(host, port, bytes.fromhex(secret))


@dataclass(frozen=True)
class _LocalPasses:
    """Reads features from all shards, but keeps the rows of a pass over the whole graph on this machine.

    A ranking needs such a pass, and each machine makes it alone.
    """

    features: RowSource
    passes: LocalRows

    def read(self, table: NodeTable, nodes: Tensor) -> NodeRows:
        return (self.passes if table.is_temporary else self.features).read(table, nodes)


@contextmanager
def host_one_shard(spec: ShardSpec, worker: Worker, role: ShardRole) -> Iterator[HostedShard]:
    """Map this shard and serve it. The other shards need not be running until a request reads from them."""
    spec = replace(spec, stored=spec.stored.using(worker.scratch))
    manifest = spec.stored.manifest
    shares = (
        even_shares(nodes, [1] * role.count) for nodes in (range(manifest.base.size), manifest.new_nodes)
    )
    owned = [old | new for old, new in zip(*shares, strict=True)]
    with ExitStack() as stack:
        shard = stack.enter_context(open_shard(spec, owned[role.number], worker.scratch))
        server = stack.enter_context(closing(ShardServer(role.host)))
        role.announce(spec, server.open(shard, worker.scratch))
        peers = {
            number: stack.enter_context(closing(Peer(partial(role.locate, spec, number), _ANSWER_SECONDS)))
            for number in range(role.count)
            if number != role.number
        }
        machines = Machines(role.number, owned, peers)
        features = RemoteRows(LocalRows(shard, worker.scratch), machines, {})
        passes = LocalRows(replace(shard, nodes=spec.all_nodes), worker.scratch)
        yield HostedShard(worker, spec, machines, passes, _LocalPasses(features, passes))
