"""The model and its optimiser, kept equal on all workers."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from dist_gnn.kernels.hardware import has_bf16, tf32
from dist_gnn.loader.batches import Step
from dist_gnn.loader.worker import Worker
from dist_gnn.run.spec import Network
from dist_gnn.tasks.task import Task
from dist_gnn.training.optimizer import build_optimizer, optimizer_tensors, restore_optimizer
from dist_gnn.training.row_adam import RowAdam

log = logging.getLogger("dist_gnn")

_DECAY_TIMES_EXAMPLES = 0.1  # the decay falls as 1 / examples, as it would under a fixed prior on the weights
_MOST_DECAY = 5e-4
_NEGLIGIBLE = 1e-25
_CLIP_EPSILON = 1e-6  # as in torch's `clip_grad_norm_`


def weight_decay(task: Task) -> float:
    given = task.config.train.weight_decay
    if given != "auto":
        return given
    return min(_MOST_DECAY, _DECAY_TIMES_EXAMPLES / max(1, task.objective.labels.examples))


class _VoteReader:
    """Reads the workers' votes for a checkpoint. On a GPU it lags one step, so the host never waits."""

    def __init__(self, votes: Tensor) -> None:
        self._votes = votes
        self._on_host = torch.zeros(1, pin_memory=votes.is_cuda)
        self._copied: torch.cuda.Event | None = None

    def any_voted(self) -> bool:
        if not self._votes.is_cuda:
            return bool(self._votes)
        if self._copied is not None:
            self._copied.synchronize()
            self._copied = None
            if self._on_host:
                return True  # this step's votes are skipped: they ask for the same checkpoint
        self._on_host.copy_(self._votes, non_blocking=True)
        self._copied = torch.cuda.current_stream(self._votes.device).record_event()
        return False


class Learner:
    """Takes the optimiser's steps, and holds all tensors that a checkpoint stores."""

    def __init__(self, network: Network, worker: Worker) -> None:
        settings = network.task.config.train
        self.best: dict[str, Tensor] = {}  # the weights of the best epoch so far
        self.start: dict[str, Tensor] = {}  # the weights that fine-tuning began with
        self._network = network
        self._worker = worker
        self._bf16 = settings.precision == "bf16"
        if self._bf16 and worker.group.any(not has_bf16(worker.device)):
            log.warning(
                "train.precision is bf16, which this hardware can only emulate slowly. Steps use fp32."
            )
            self._bf16 = False
        self._parameters = {
            name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad
        }
        # All gradients, the loss and a vote share one buffer, so a step takes one all-reduce.
        sizes = [parameter.numel() for parameter in self._parameters.values()]
        self._buffer = torch.zeros(sum(sizes) + 2, device=worker.device)
        *gradients, self._step_loss, self._votes = self._buffer.split([*sizes, 1, 1])
        self._vote_reader = _VoteReader(self._votes)
        self._gradients = {
            parameter: gradient.view_as(parameter)
            for parameter, gradient in zip(self._parameters.values(), gradients, strict=True)
        }
        self._is_whole_model = network.task.config.model.format is not None
        if not self._is_whole_model:
            for parameter, gradient in self._gradients.items():
                parameter.grad = gradient
        self._clip = settings.clip
        self._has_had_examples = False  # since the workers last agreed on their buffers
        self._averaging = settings.averaging
        self._average: dict[str, Tensor] = {}
        if self._averaging:
            self._average = {name: parameter.detach().clone() for name, parameter in self._parameters.items()}
        self._steps = 0
        self._loss = torch.zeros(1, dtype=torch.float64, device=worker.device)
        decay = weight_decay(network.task)
        embeddings = network.model.id_embeddings
        self._row_optimizer = (
            None if embeddings is None else RowAdam(embeddings, decay, worker.group, bool(self._averaging))
        )
        self._lr = settings.lr
        self._optimizer = build_optimizer(settings, list(self._parameters.values()), decay)
        self._underflows = bool(self._optimizer.defaults.get("weight_decay")) and worker.device.type == "cpu"

    def set_lr(self, lr: float) -> None:
        self._lr = lr
        for group in self._optimizer.param_groups:
            group["lr"] = lr

    def step(self, step: Step, vote: bool = False) -> bool:
        """Take one step of the optimiser on the mean loss of all workers' examples.

        `vote` asks for a checkpoint. Returns whether any worker has asked for one.
        """
        device = self._worker.device
        torch.default_generator.manual_seed(step.seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(step.seed)
        self._network.train()
        self._buffer.zero_()
        if self._is_whole_model:
            self._network.zero_grad()
        if len(step.examples):
            self._has_had_examples = True
            with tf32(device):
                with torch.autocast(device.type, torch.bfloat16, enabled=self._bf16):
                    outputs = self._network.model(step.batch).outputs
                    loss = self._network.task.training_loss(outputs, step.examples)
                (loss / step.total).backward()
            self._step_loss.copy_(loss.detach())
        self._votes.fill_(vote)
        if self._is_whole_model:
            self._sum_present_gradients()
        else:
            self._worker.group.sum(self._buffer)
        rows = row_gradients = self._buffer[:0]
        if self._row_optimizer:
            rows, row_gradients = self._row_optimizer.summed_gradients()
        if self._clip:
            self._clip_gradients(self._clip, row_gradients)
        self._optimizer.step()
        if self._underflows:
            self._round_to_zero()
        self._steps += 1
        # The moving average's decay starts at 0, so the random initial weights leave no trace in the average.
        decay = min(self._averaging, 1 - 9 / (8 + self._steps))
        if self._row_optimizer:
            self._row_optimizer.step(rows, row_gradients, self._lr, decay)
        if self._average:
            weights = [parameter.detach() for parameter in self._parameters.values()]
            torch._foreach_lerp_(list(self._average.values()), weights, 1 - decay)
        self._loss += self._step_loss
        return vote if self._worker.group.size == 1 else self._vote_reader.any_voted()

    def _sum_present_gradients(self) -> None:
        """Sum the buffer for a user's whole model, whose step may leave some parameters unused.

        A parameter that no worker used keeps the gradient None, so the optimiser skips it, as it does in the
        user's own loop. The workers count the uses on the host, which therefore never waits for a GPU.
        """
        uses = torch.tensor([parameter.grad is not None for parameter in self._gradients], dtype=torch.int32)
        for parameter, gradient in self._gradients.items():
            if parameter.grad is not None:
                gradient.copy_(parameter.grad.to_dense())
        self._worker.group.sum(self._buffer)
        counts = self._worker.group.sum(uses).tolist()
        for (parameter, gradient), count in zip(self._gradients.items(), counts, strict=True):
            parameter.grad = gradient.to(parameter.dtype) if count else None

    def _clip_gradients(self, most: float, row_gradients: Tensor) -> None:
        """Scale the summed gradients and those of the id embeddings to a joint norm of at most `most`."""
        norm = torch.hypot(self._buffer[:-2].norm(), row_gradients.norm())
        gradients = [parameter.grad for parameter in self._gradients if parameter.grad is not None]
        torch._foreach_mul_([*gradients, row_gradients], (most / (norm + _CLIP_EPSILON)).clamp(max=1))

    @torch.no_grad()
    def _round_to_zero(self) -> None:
        """Zero tiny values. Weight decay would make them subnormal, which slows a CPU many times over."""
        for parameter in self._parameters.values():
            for values in (parameter, *self._optimizer.state.get(parameter, {}).values()):
                if (
                    isinstance(values, Tensor)
                    and values.is_floating_point()
                    and values.shape == parameter.shape
                ):
                    values.copy_(values.hardshrink(_NEGLIGIBLE))

    def agree_on_buffers(self) -> None:
        """Give all workers the same stored buffers. Every worker calls this.

        Only workers that have had examples since the last call count. Floats, such as BatchNorm's statistics,
        become their mean. Other buffers, such as BatchNorm's count, become those of the first such worker.
        """
        embeddings = self._network.model.id_embeddings
        group = self._worker.group
        if group.size == 1:
            return
        trained = [rank for rank, has_had in enumerate(group.gather(self._has_had_examples)) if has_had]
        self._has_had_examples = False
        stored = self._network.state_dict()
        for name, buffer in self._network.named_buffers():
            if not trained or name not in stored or (embeddings is not None and buffer is embeddings.vectors):
                continue
            is_float = buffer.is_floating_point()
            ranks = trained if is_float else trained[:1]
            values = buffer.to(torch.float64 if is_float else torch.int64, copy=True).contiguous()
            total = group.sum(values if group.rank in ranks else values.zero_())
            buffer.copy_(total / len(ranks) if is_float else total)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside this block, the network's weights are their moving average, if `train.averaging` is on."""

        def swap() -> None:
            for name, average in self._average.items():
                self._average[name], self._parameters[name].data = self._parameters[name].data, average

        swap()
        embeddings = self._network.model.id_embeddings
        with ExitStack() as stack:
            stack.callback(swap)
            if self._averaging and embeddings and self._row_optimizer:
                stack.callback(setattr, embeddings, "vectors", embeddings.vectors)
                embeddings.vectors = self._row_optimizer.average()
            yield

    def take_loss(self) -> float:
        """The sum of all workers' losses since the last call. It waits for a GPU, so call it rarely."""
        loss = float(self._loss)
        self._loss.zero_()
        return loss

    def keep_as_best(self) -> None:
        self.best = self._network.weights()

    def state(self) -> dict[str, dict[str, Tensor]]:
        """The tensors of a checkpoint, by group and name, on the CPU."""
        row_state = self._row_optimizer.state if self._row_optimizer else {}
        return {
            "model": self._network.weights(),
            "best": self.best,
            "start": {name: tensor.clone() for name, tensor in self.start.items()},  # may alias `best`
            "average": {
                name: tensor.to("cpu", copy=True).contiguous() for name, tensor in self._average.items()
            },
            "optimizer": optimizer_tensors(self._optimizer, self._steps),
            "row_optimizer": {name: tensor.cpu() for name, tensor in row_state.items()},
        }

    def restore(self, state: dict[str, dict[str, Tensor]]) -> None:
        self._network.load_state_dict(state["model"])
        self.best = state["best"]
        self.start = state["start"]
        for name, average in self._average.items():
            average.copy_(state["average"][name])
        if self._row_optimizer:
            for name, tensor in self._row_optimizer.state.items():
                tensor.copy_(state["row_optimizer"][name])
        self._steps = restore_optimizer(self._optimizer, state["optimizer"], list(self._parameters))
