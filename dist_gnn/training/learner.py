"""The model and its optimiser, kept equal on all workers."""

import time

import torch
from torch import Tensor

from dist_gnn.run.model_spec import ModelSpec
from dist_gnn.training.feed import Step
from dist_gnn.training.spectrum import SharedSpectrum
from dist_gnn.workers.hosting import HostedShard


class Learner:
    def __init__(self, model_spec: ModelSpec, hosted: HostedShard) -> None:
        worker = hosted.worker
        self.network, self.waiting_seconds = model_spec.build().to(worker.device), 0.0
        self.best: dict[str, Tensor] = {}
        self._hosted, self._worker, self._halved = hosted, worker, model_spec.config.train.precision == "bf16"
        self._parameters = {
            name: each for name, each in self.network.named_parameters() if each.requires_grad
        }
        # All gradients and the loss share one buffer, so a step takes one all-reduce.
        sizes = [parameter.numel() for parameter in self._parameters.values()]
        self._buffer = torch.zeros(sum(sizes) + 1, device=worker.device)
        for parameter, gradient in zip(
            self._parameters.values(), self._buffer[:-1].split(sizes), strict=True
        ):
            parameter.grad = gradient.view_as(parameter)
        settings = model_spec.config.train
        self._optimizer = torch.optim.Adam(
            self._parameters.values(),
            lr=settings.lr,
            weight_decay=settings.weight_decay,
            fused=worker.device.type == "cuda" or None,
        )

    def begin(self, inherited: dict[str, Tensor]) -> None:
        self.network.load_state_dict(inherited, strict=False)
        spectrum = SharedSpectrum(self._hosted.view(training=True), self._worker)
        for layer in self.network.model.stack:
            layer.calibrate(spectrum)

    def step(self, step: Step) -> Tensor:
        """Descend the mean loss of all workers' examples. Returns the sum of their losses."""
        device = self._worker.device
        torch.default_generator.manual_seed(step.seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(step.seed)
        self.network.train()
        self._buffer.zero_()
        if len(step.examples):
            with torch.autocast(device.type, torch.bfloat16, enabled=self._halved):
                outputs = self.network(step.batch, step.examples)
            loss = self.network.task.objective.loss(outputs, step.examples.targets)
            (loss / step.total).backward()
            self._buffer[-1] = loss.detach()
        started = time.perf_counter()
        self._worker.group.sum(self._buffer)
        self.waiting_seconds += time.perf_counter() - started
        self._optimizer.step()
        return self._buffer[-1].double()

    def state(self) -> dict[str, dict[str, Tensor]]:
        moments = {
            f"{name}/{kind}": tensor.cpu().contiguous()
            for name, parameter in self._parameters.items()
            for kind, tensor in self._optimizer.state[parameter].items()
        }
        return {"model": self.network.weights(), "best": self.best, "optimizer": moments}

    def restore(self, state: dict[str, dict[str, Tensor]]) -> None:
        self.network.load_state_dict(state["model"])
        self.best = state["best"]
        moments: dict[int, dict[str, Tensor]] = {}
        for key, tensor in state["optimizer"].items():
            name, _, kind = key.rpartition("/")
            moments.setdefault(list(self._parameters).index(name), {})[kind] = tensor
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})
