"""Torch's Adam without its class, whose first use imports torch's compiler: half a second or more."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

_FIXED = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}


class Adam:
    """Takes the steps of `torch.optim.Adam` on the CPU, and has the same state."""

    def __init__(self, parameters: Sequence[Tensor], lr: float, weight_decay: float = 0) -> None:
        self._parameters = parameters
        self.defaults = {"lr": lr, "weight_decay": weight_decay}
        self.param_groups = [dict(self.defaults)]
        self.state: dict[Tensor, dict[str, Tensor]] = {}

    @torch.no_grad()
    def step(self) -> None:
        used = [parameter for parameter in self._parameters if parameter.grad is not None]
        for parameter in used:
            if parameter not in self.state:
                moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                self.state[parameter] = {"step": torch.tensor(0.0)} | moments
        gradients: list[Any] = [parameter.grad for parameter in used]
        means, squares, steps = (
            [self.state[parameter][name] for parameter in used] for name in ("exp_avg", "exp_avg_sq", "step")
        )
        settings: dict[str, Any] = _FIXED | self.param_groups[0]
        adam(used, gradients, means, squares, [], steps, **settings)

    def state_dict(self) -> dict[str, Any]:
        numbered = enumerate(self._parameters)
        return {"state": {n: self.state[parameter] for n, parameter in numbered if parameter in self.state}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.state = {self._parameters[number]: deepcopy(state) for number, state in saved["state"].items()}
