"""Frozen records of tensors."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch


@dataclass(frozen=True)
class Tensors:
    def to(self, device: torch.device) -> Self:
        """A copy with every tensor on the device, also those in lists and inner records."""

        def moved(value: Any) -> Any:
            if isinstance(value, list):
                return [moved(item) for item in value]
            if isinstance(value, torch.Tensor):
                return value.to(device, non_blocking=device.type == "cuda")  # only an upload need not wait
            return value.to(device) if isinstance(value, Tensors) else value

        return replace(self, **{field.name: moved(getattr(self, field.name)) for field in fields(self)})
