"""`train.loss`: a user's function from outputs and labels to one loss for each example."""

import torch
from torch import Tensor

from dist_gnn.tasks.users_code import Call, described

_CONTRACT = (
    "It must take (outputs, labels), and return a tensor with one loss for each example, "
    "as torch's losses do with reduction='none'."
)


def users_losses(name: str, outputs: Tensor, labels: Tensor) -> Tensor:
    """Each example's loss. The function is not called without examples."""
    count = len(outputs)
    if not count:
        return outputs.new_zeros(0)
    call = Call("train.loss", name, _CONTRACT, outputs=outputs, labels=labels)
    with torch.autocast(outputs.device.type, enabled=False):
        losses = call.result()
    if not isinstance(losses, Tensor) or losses.numel() != count:
        raise call.mistake(f"returned {described(losses)}, and not {count} losses")
    if outputs.requires_grad and not losses.requires_grad:
        raise call.mistake("returned losses that have no gradient")
    return losses.reshape(count)
