"""Hiding some nodes' known labels and ids in each epoch, so that the model learns to do without them."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from dist_gnn.kernels.hashing import scramble

WITHHELD_TARGETS = 0.5  # the share of the predicted type's labels and ids that each epoch withholds
WITHHELD_IDS = 0.1  # the share of other types' ids that each epoch withholds


def chances(hashes: Tensor, nodes: Tensor, seed: int) -> Tensor:
    """A number from 0 to 1 for each node, which follows from the hash of its key and from the seed."""
    return scramble(hashes[nodes] - seed) / 2**31


@dataclass(frozen=True)
class Withholding:
    """The default withholds nothing, as in scoring and prediction."""

    hashes: Tensor | None = None  # the hash of each node's key
    predicted_type: int | None = None  # in a task on nodes
    seed: int | None = None  # the epoch's seed
    # `hashes` on each device, so that all inputs share one copy.
    _copies: dict[torch.device, Tensor] = field(default_factory=dict)

    def on_device(self, device: torch.device) -> "Withholding":
        if self.hashes is None:
            return self
        if device not in self._copies:
            self._copies[device] = self.hashes.to(device)
        return replace(self, hashes=self._copies[device])

    def applied(self, columns: Tensor, node_type: int, nodes: Tensor) -> Tensor:
        """`columns`, with zeros in the rows of the nodes that this epoch withholds."""
        if self.seed is None or self.hashes is None:
            return columns
        share = WITHHELD_TARGETS if node_type == self.predicted_type else WITHHELD_IDS
        is_kept = chances(self.hashes, nodes, self.seed) >= share
        return columns * is_kept[:, None]
