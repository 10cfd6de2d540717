"""One layer per file. A new model is one more line below."""

from dist_gnn.config import ModelConfig
from dist_gnn.errors import UserError, suggestion
from dist_gnn.models.chebnet import ChebNet
from dist_gnn.models.gcn import GCN
from dist_gnn.models.graphsage import GraphSAGE
from dist_gnn.models.layer import Layer
from dist_gnn.models.stack import Model

LAYERS: dict[str, type[Layer]] = {
    "chebnet": ChebNet,
    "gcn": GCN,
    "graphsage": GraphSAGE,
}


def build_model(config: ModelConfig, inputs: int, outputs: int) -> Model:
    if config.name not in LAYERS:
        raise UserError(f"Unknown model.name {config.name!r}. {suggestion(config.name, LAYERS)}")
    return Model(LAYERS[config.name], inputs, outputs, config)
