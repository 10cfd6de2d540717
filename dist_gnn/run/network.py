"""A model with its task's head: everything that is learned."""

from torch import Tensor, nn

from dist_gnn.graph.batch import MiniBatch
from dist_gnn.models.stack import Model
from dist_gnn.tasks.examples import Examples
from dist_gnn.tasks.task import Task


class Network(nn.Module):
    def __init__(self, model: Model, task: Task) -> None:
        super().__init__()
        self.model = model
        self.task = task

    def forward(self, batch: MiniBatch, examples: Examples) -> Tensor:
        """The examples' outputs, from the batch that was sampled for their nodes."""
        return self.task(self.model(batch).outputs, examples).float()

    def weights(self) -> dict[str, Tensor]:
        return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in self.state_dict().items()}
