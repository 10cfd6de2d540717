"""The model and its optimiser, kept equal on all workers."""

import time

import torch
from torch import Tensor

from dist_gnn.graph.worker import Worker
from dist_gnn.inference.saved import Card
from dist_gnn.sampling.sampler import MiniBatch


class Learner:
    def __init__(self, card: Card, worker: Worker) -> None:
        self.task, self.model = card.task(), card.build().to(worker.device)
        self.best: dict[str, Tensor] = {}
        self.waiting_seconds = 0.0
        self._worker, self._halved = worker, card.config.train.precision == "bf16"
        self._parameters = dict(self.model.named_parameters())
        # All gradients and the loss share one buffer, so a step takes one all-reduce.
        sizes = [parameter.numel() for parameter in self._parameters.values()]
        self._buffer = torch.zeros(sum(sizes) + 1, device=worker.device)
        for parameter, gradient in zip(
            self._parameters.values(), self._buffer[:-1].split(sizes), strict=True
        ):
            parameter.grad = gradient.view_as(parameter)
        settings = card.config.train
        self._optimizer = torch.optim.Adam(
            self._parameters.values(),
            lr=settings.lr,
            weight_decay=settings.weight_decay,
            fused=worker.device.type == "cuda" or None,
        )

    def step(self, batch: MiniBatch, targets: Tensor, total: int, seed: int) -> Tensor:
        """Descend the mean loss of `total` examples over all workers. Returns the sum of their losses."""
        device = self._worker.device
        generator = (
            torch.cuda.default_generators[torch.cuda.current_device()] if device.type == "cuda" else None
        )
        (generator or torch.default_generator).manual_seed(seed)
        self.model.train()
        self._buffer.zero_()
        if len(targets):
            with torch.autocast(device.type, torch.bfloat16, enabled=self._halved):
                outputs, _ = self.model(batch.blocks, batch.features, batch.degrees)
            loss = self.task.loss(outputs, targets.to(device, non_blocking=True))
            (loss / total).backward()
            self._buffer[-1] = loss.detach()
        started = time.perf_counter()
        self._worker.group.sum(self._buffer)
        self.waiting_seconds += time.perf_counter() - started
        self._optimizer.step()
        return self._buffer[-1].double()

    def weights(self) -> dict[str, Tensor]:
        return {name: tensor.to("cpu", copy=True) for name, tensor in self.model.state_dict().items()}

    def state(self) -> dict[str, dict[str, Tensor]]:
        moments = {
            f"{name}/{kind}": tensor.cpu()
            for name, parameter in self._parameters.items()
            for kind, tensor in self._optimizer.state[parameter].items()
        }
        return {"model": self.weights(), "best": self.best, "optimizer": moments}

    def restore(self, state: dict[str, dict[str, Tensor]]) -> None:
        self.model.load_state_dict(state["model"])
        self.best = state["best"]
        moments: dict[int, dict[str, Tensor]] = {}
        for key, tensor in state["optimizer"].items():
            name, _, kind = key.rpartition("/")
            moments.setdefault(list(self._parameters).index(name), {})[kind] = tensor
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})
